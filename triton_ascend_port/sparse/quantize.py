"""Activations to int8, in one launch."""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from ..gemm.quantized import peak_magnitude, round_to_int8
from ..runtime import Card, cdiv, describe, launch, next_power_of_2, round_up
from ..runtime.checks import FLOATS, check_tensor, common_device

_LONGEST_HELD_ROW = 32768  # a longer row does not fit in registers, and is read twice


def quantize_per_token(x: torch.Tensor, smooth: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise each row of `x`, fp16, bf16 or fp32 `[..., K]`. Returns int8 `[..., K]` and fp32 scales `[...]`.

    With `v = x * smooth` (float `[K]`, optional) in fp32, `scale = max|v| / 127`, and `v / scale` is rounded to
    nearest, ties to even. A row of zeros gets the scale 1. A row with a NaN or an infinity gets that as its scale.
    """
    check_tensor("x", x, FLOATS)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., K], got []")
    if smooth is not None:
        check_tensor("smooth", smooth, FLOATS, (x.shape[-1],))
        common_device(x=x, smooth=smooth)
    return quantize_rows(x, smooth)


def quantize_rows(
    x: torch.Tensor,
    smooth: torch.Tensor | None = None,
    fixed_scale: torch.Tensor | None = None,
    zero_point: torch.Tensor | None = None,
    align: int = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`quantize_per_token` without its checks.

    `fixed_scale` and `zero_point`, one element each, make it static. The result's rows are `align`-byte aligned.
    """
    device, shape = x.device, x.shape
    m, k = math.prod(shape[:-1]), shape[-1]
    rows, pitch = x if x.ndim == 2 else x.reshape(m, k), round_up(k, align)
    quantized = torch.empty_strided((m, k), (pitch, 1), dtype=torch.int8, device=device)
    scales = torch.empty(m, dtype=torch.float32, device=device)
    options = _plan(k, describe(device))
    launch(
        quantize_kernel,
        (cdiv(m, options["ROWS"]),),
        device,
        rows,
        *rows.stride(),
        smooth,
        0 if smooth is None else smooth.stride(0),
        fixed_scale,
        zero_point,
        quantized,
        pitch,
        scales,
        m,
        k,
        **options,
    )
    return (quantized, scales) if x.ndim == 2 else (quantized.view(shape), scales.view(shape[:-1]))


@functools.lru_cache(maxsize=256)
def _plan(k: int, card: Card) -> dict[str, Any]:
    held = k <= _LONGEST_HELD_ROW
    columns = next_power_of_2(k) if held else 8192
    rows = max(1, min(64, (65536 if card.interpreted else 2048) // columns))
    return {
        "ROWS": rows,
        "COLUMNS": columns,
        "HELD": held,
        "RELEASE_NEXT": card.arch >= 90 and not card.interpreted,
        "num_warps": min(32, max(4, rows * columns // 512)),
    }


@triton.jit
def _load(
    rows: tl.tensor,
    stride: tl.tensor,
    smooth: tl.tensor | None,
    smooth_stride: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    k: tl.tensor,
) -> tl.tensor:
    at = column.to(tl.int64)
    values = tl.load(rows[:, None] + at[None, :] * stride, live[:, None] & (column < k)[None, :], 0).to(tl.float32)
    if smooth is not None:
        values *= tl.load(smooth + at * smooth_stride, column < k, 0).to(tl.float32)[None, :]
    return values


@triton.jit(do_not_specialize=["m"])
def quantize_kernel(
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    smooth: tl.tensor | None,
    smooth_stride: tl.tensor,
    fixed_scale: tl.tensor | None,
    zero_point: tl.tensor | None,
    quantized: tl.tensor,
    pitch: tl.tensor,
    scales: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HELD: tl.constexpr,
    RELEASE_NEXT: tl.constexpr,
) -> None:
    if RELEASE_NEXT:
        gdc_launch_dependents()  # the matmul may set itself up meanwhile; it waits before it reads anything
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows, live, column = x + row * row_stride, row < m, tl.arange(0, COLUMNS)

    values = _load(rows, column_stride, smooth, smooth_stride, live, column, k)
    peak = peak_magnitude(values, 1)
    if not HELD:
        for start in range(COLUMNS, k, COLUMNS):
            more = peak_magnitude(_load(rows, column_stride, smooth, smooth_stride, live, start + column, k), 1)
            peak = tl.maximum(peak, more, propagate_nan=tl.PropagateNan.ALL)

    if fixed_scale is None:
        scale = tl.div_rn(peak, 127.0)
        scale = tl.where(scale == 0, 1.0, scale)
    else:
        scale = tl.load(fixed_scale).to(tl.float32) + 0 * peak  # int8 has no NaN, so the row's scale carries it
    tl.store(scales + row, scale, live)

    for start in range(0, COLUMNS if HELD else k, COLUMNS):
        at = start + column
        if not HELD:
            values = _load(rows, column_stride, smooth, smooth_stride, live, at, k)
        steps = tl.div_rn(values, scale[:, None])
        if zero_point is not None:
            steps += tl.load(zero_point).to(tl.float32)
        targets = quantized + row[:, None] * pitch + at[None, :]
        tl.store(targets, round_to_int8(steps), live[:, None] & (at < k)[None, :])
