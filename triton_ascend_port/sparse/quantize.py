"""Activations to int8, in one launch."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gemm.quantized import divide_rows, peak_magnitude, round_to_int8
from ..runtime import Card, cdiv, describe, next_power_of_2, round_up
from ..runtime.chaining import let_next_kernel_start
from ..runtime.checks import FLOATS, check_dtype, check_tensor, common_device
from ..runtime.operators import register
from ..runtime.script import Memo, Script, layouts_of, same_start, stand_in

_LONGEST_HELD_ROW = 32768  # a longer row does not fit in registers, and is read twice
_INPUTS = ("x", "smooth", "input_scale", "input_zero_point")

_known = Memo(4096)


def quantize_per_token(x: Tensor, smooth: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Quantise each row of `x`, fp16, bf16 or fp32 `[..., K]`. Returns int8 `[..., K]` and fp32 scales `[...]`.

    With `v = x * smooth` (float `[K]`, optional) in fp32, `scale = max|v| / 127`, and `v / scale` is rounded to
    nearest, ties to even. A row of zeros gets the scale 1. A row with a NaN or an infinity gets that as its scale.
    """
    return _quantize(x, smooth, None, None, 1)


def quantize_rows(
    x: Tensor,
    smooth: Tensor | None = None,
    fixed_scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    align: int = 1,
) -> tuple[Tensor, Tensor]:
    """`fixed_scale` and `zero_point`, one element each, make it static. The result's rows are `align`-byte aligned."""
    return _quantize(x, smooth, fixed_scale, zero_point, align)


def _fake(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    quantized = x.new_empty_strided(x.shape, _padded_strides(x.shape, others[-1]), dtype=torch.int8)
    return quantized, x.new_empty(x.shape[:-1], dtype=torch.float32)


@register("quantize_per_token", fake=_fake)
def _quantize(
    x: Tensor, smooth: Tensor | None, fixed_scale: Tensor | None, zero_point: Tensor | None, align: int
) -> tuple[Tensor, Tensor]:
    layouts: Any = layouts_of(_INPUTS, (x, smooth, fixed_scale, zero_point))
    if layouts[0] is None:
        check_tensor("x", x)
    device = layouts[0][3]
    key = layouts, align, describe(device)
    if (known := _known.get(key)) is None:
        _check(x, smooth, fixed_scale, zero_point)
        shape, rows = tuple(x.shape), as_rows(x)
        m, k = rows.shape
        dtypes = tuple([layout and layout[2] for layout in layouts])
        script, at_a_time = _script(dtypes, rows.stride(), 0 if smooth is None else smooth.stride(0), k, *key[1:])
        known = script, (m, cdiv(m, at_a_time)), shape, _padded_strides(shape, align), shape[:-1]
        if is_view_of(rows, x):
            _known.keep(key, known)
        x = rows
    script, numbers, shape, strides, batch = known
    quantized = torch.empty_strided(shape, strides, dtype=torch.int8, device=device)
    scales = torch.empty(size=batch, dtype=torch.float32, device=device)
    if numbers[0]:
        script.run((x, smooth, fixed_scale, zero_point, quantized, scales), device, numbers)
    return quantized, scales


def as_rows(x: Tensor) -> Tensor:
    """`[..., K]` as `[M, K]`, which is a copy if its strides leave no other way."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def is_view_of(reshaped: Tensor | None, tensor: Tensor | None) -> bool:
    return reshaped is tensor or same_start(reshaped, tensor)


def _check(x: Tensor, smooth: Tensor | None, fixed_scale: Tensor | None, zero_point: Tensor | None) -> None:
    check_dtype("x", x.dtype, FLOATS)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., K], got []")
    if smooth is not None:
        check_tensor("smooth", smooth, FLOATS, (x.shape[-1],))
    common_device(x=x, smooth=smooth, input_scale=fixed_scale, input_zero_point=zero_point)


def _padded_strides(shape: Sequence[int], align: int) -> list[int]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = round_up(shape[axis], align) if axis == len(shape) - 1 else strides[axis] * shape[axis]
    return strides


@functools.lru_cache(maxsize=512)
def _script(
    dtypes: tuple[torch.dtype | None, ...], strides: tuple[int, ...], smooth_stride: int, k: int, align: int, card: Card
) -> tuple[Script, int]:
    """For any number of rows. Also returns how many a program takes."""
    dtypes = (*dtypes, torch.int8, torch.float32)
    inputs: list = [dtype and stand_in(index, (1,), (1,), dtype) for index, dtype in enumerate(dtypes)]
    script = Script(inputs, numbers=2)
    (x, smooth, fixed_scale, zero_point, quantized, scales), (m, programs) = inputs, script.numbers
    held = k <= _LONGEST_HELD_ROW
    columns = next_power_of_2(k) if held else 8192
    rows = max(1, min(64, (65536 if card.interpreted else 2048) // columns))
    script.launch(
        quantize_kernel,
        (programs,),
        *(x, *strides, smooth, smooth_stride, fixed_scale, zero_point, quantized, round_up(k, align), scales, m, k),
        ROWS=rows,
        COLUMNS=columns,
        HELD=held,
        RELEASE_NEXT=card.chains,
        num_warps=min(32, max(4, rows * columns // 512)),
    )
    return script, rows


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
        let_next_kernel_start()  # the matmul may set itself up meanwhile; it waits before it reads anything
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
        steps = divide_rows(values, scale, peak)
        if zero_point is not None:
            steps += tl.load(zero_point).to(tl.float32)
        targets = quantized + row[:, None] * pitch + at[None, :]
        tl.store(targets, round_to_int8(steps), live[:, None] & (at < k)[None, :])
