"""The experts' matmul: each group of rows times its own weight, with the groups' bounds read on the device."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gemm.epilogue import Epilogue, finish_tile
from ..gemm.loop import multiply_tile
from ..gemm.operands import Corner, Matrix, as_matrix, as_vector, span, store_tile
from ..gemm.order import locate_tile
from ..gemm.plan import TilePlan, plan_tiles
from ..gemm.product import Product, as_boxes
from ..gemm.quantized import check_int8_depth
from ..runtime import Card, cdiv, describe, message_code, next_power_of_2, raise_reported, report, status_word
from ..runtime.checks import FLOATS, HALF_FLOATS, INDICES, check_dtype, check_int, check_tensor
from ..runtime.operators import register
from ..runtime.script import Layout, Script, layouts_of, stand_ins
from .rows import lane_of, within

_BAD_OFFSETS = message_code("offsets must ascend from 0 to at most the rows of x, but group {index} ends at {value}")
_BAD_LAYER = message_code("layer {value} is out of range for a weight of {index} layers")

_NAMES = "x", "weight", "offsets", "x_scale", "w_scale", "layer"


def grouped_matmul(
    x: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor,
    x_scale: torch.Tensor | None = None,
    w_scale: torch.Tensor | None = None,
    *,
    layer: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    typical_rows: int | None = None,
) -> torch.Tensor:
    """`x[offsets[g] : offsets[g + 1]] @ weight[g].T` for each group `g`, as `[rows, N]`. Other rows are undefined.

    Args:
        x: `[rows, K]`, in fp16 or bf16; or in int8, with K below 131072.
        weight: `[groups, N, K]`, in the dtype of `x`.
        offsets: int32 or int64 `[groups + 1]`, ascending from 0, on the device.
        x_scale, w_scale: for int8, float `[rows]` and `[groups, N]`. They multiply the exact int32 sums in fp32.
        layer: int32 `[1]` on the device. `weight` and `w_scale` then have a leading axis of layers, which it indexes.
        out_dtype: by default that of `x`, or bf16 for int8.
        typical_rows: the rows that a group usually has, by which tiles are chosen. By default `rows / groups`.

    Bad offsets or a bad layer make the result NaN, and are a `DeviceValueError`.
    """
    return _grouped_matmul(x, weight, offsets, x_scale, w_scale, layer, out_dtype, typical_rows)


def _result_dtype(x: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    return out_dtype or (torch.bfloat16 if x.dtype == torch.int8 else x.dtype)


def _fake(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:1], *weight.shape[-2:-1]), dtype=_result_dtype(x, others[-2]))


@register("grouped_matmul", fake=_fake)
def _grouped_matmul(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    layer: Tensor | None,
    out_dtype: torch.dtype | None,
    typical_rows: int | None,
) -> Tensor:
    tensors = x, weight, offsets, x_scale, w_scale, layer
    layouts = layouts_of(_NAMES, tensors)
    try:
        device, aligned = x.device, (x.data_ptr() | weight.data_ptr()) % 16 == 0
    except AttributeError:
        raise TypeError("x and weight must be tensors, got None") from None
    if typical_rows is not None:
        typical_rows = _bucket(check_int("typical_rows", typical_rows, 1))
    [out] = _script(layouts, aligned, out_dtype, typical_rows, device, describe(device)).run(tensors, device)
    raise_reported(device)
    return out


def _bucket(rows: int) -> int:
    return min(next_power_of_2(rows), 256)  # past that, every plan is the same


@functools.lru_cache(1024)
def _script(
    layouts: tuple[Layout | None, ...],
    aligned: bool,
    out_dtype: torch.dtype | None,
    typical_rows: int | None,
    device: torch.device,
    card: Card,
) -> Script:
    x, weight, offsets, x_scale, w_scale, layer = inputs = stand_ins(_NAMES, layouts)
    _check(*inputs)
    check_dtype("out_dtype", out_dtype := _result_dtype(x, out_dtype), FLOATS)
    (rows, k), (groups, n) = x.shape, weight.shape[-3:-1]
    # The groups fill the card together, as one wide weight would.
    plan = plan_tiles(card, typical_rows or _bucket(cdiv(rows, max(groups, 1))), n * groups, k, x.itemsize)
    most_tiles = min(rows // plan.block_m + groups, rows) * cdiv(n, plan.block_n)
    script = Script(inputs)
    script.launch(
        _grouped_kernel, (min(most_tiles, card.sm_count * plan.residents),),
        as_matrix(x), as_matrix(weight), as_matrix(script.scratch(rows, n, dtype=out_dtype)),
        Epilogue(as_vector(w_scale), as_vector(x_scale)), *(_boxes(x, weight, plan) if aligned else (None, None)),
        script.keep(status_word(device)), offsets, offsets.stride(0), layer,
        (0, *weight.stride()[:-2])[-2:], (0, 0) if w_scale is None else (0, *w_scale.stride()[:-1])[-2:],
        rows, len(weight), groups, n, k, plan.tiles, next_power_of_2(groups),
        num_warps=plan.warps, num_stages=plan.stages,
    )  # fmt: skip
    return script


def _check(
    x: Tensor, weight: Tensor, offsets: Tensor, x_scale: Tensor | None, w_scale: Tensor | None, layer: Tensor | None
) -> None:
    check_tensor("x", x, (*HALF_FLOATS, torch.int8), ("rows", "K"))
    (rows, k), stacked = x.shape, () if layer is None else ("layers",)
    if weight.dtype != x.dtype:
        raise TypeError(f"weight must have the dtype of x, {x.dtype}, got {weight.dtype}")
    if weight.ndim == 4 and layer is None:
        raise ValueError(f"weight has a leading axis of layers, {list(weight.shape)}: pass `layer`, or index it")
    if weight.ndim >= 3 and weight.shape[-2] == k != weight.shape[-1]:
        raise ValueError(f"weight must be [groups, N, {k}], as in nn.Linear, got {list(weight.shape)}: pass weight.mT")
    check_tensor("weight", weight, shape=(*stacked, "groups", "N", k))
    check_tensor("offsets", offsets, INDICES)
    if offsets.shape != (bounds := weight.shape[-3] + 1,):
        raise ValueError(
            f"offsets must have shape [{bounds}], a 0 and then each group's end, got {list(offsets.shape)}"
        )
    if layer is not None:
        check_tensor("layer", layer, (torch.int32,), (1,))
    if x.dtype == torch.int8:
        if x_scale is None or w_scale is None:
            raise TypeError("int8 operands need both x_scale [rows] and w_scale [groups, N]")
        check_int8_depth(k)
        check_tensor("x_scale", x_scale, FLOATS, (rows,))
        check_tensor("w_scale", w_scale, FLOATS, weight.shape[:-1])
    elif x_scale is not None or w_scale is not None:
        raise ValueError(f"x_scale and w_scale are for int8 operands, but x is {x.dtype}")


def _boxes(x: torch.Tensor, weight: torch.Tensor, plan: TilePlan) -> tuple:
    """For TMA, the weights are one tall matrix. A tile may take in the next group's rows, which it does not store."""
    if not (plan.boxed and weight.is_contiguous()):
        return None, None
    tall = weight.flatten(0, -2)
    return as_boxes(
        Product(as_matrix(x), as_matrix(tall), None, Epilogue(), len(tall), x.shape[1], None, None), plan, len(x)
    )


@triton.jit(do_not_specialize=["rows", "layers", "groups"])
def _grouped_kernel(
    x: Matrix,
    w: Matrix,
    out: Matrix,
    epilogue: Epilogue,
    x_box: tl.tensor | None,
    w_box: tl.tensor | None,
    status: tl.tensor,
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    layer_ptr: tl.tensor | None,
    w_strides: tl.tuple,
    w_scale_strides: tl.tuple,
    rows: tl.tensor,
    layers: tl.tensor,
    groups: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TILES: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    lane = tl.arange(0, GROUPS)
    starts = tl.load(offsets + lane * offsets_stride, lane < groups, 0)
    ends = tl.load(offsets + (lane + 1) * offsets_stride, lane < groups, 0)
    bad = (ends < starts) | (ends > rows) | ((lane == 0) & (starts != 0))
    report(status, _BAD_OFFSETS, lane, ends, bad)
    sound, layer = tl.max(bad.to(tl.int32)) == 0, tl.zeros((), tl.int64)
    if layer_ptr is not None:
        layer = tl.load(layer_ptr).to(tl.int64)
        stray = ~within(layer, layers) & (tl.max(ends) > 0)  # an empty batch has no layer to speak of
        report(status, _BAD_LAYER, layers, layer, stray)
        sound &= ~stray

    starts, ends, col_tiles = starts.to(tl.int32), ends.to(tl.int32), tl.cdiv(n, TILES.N)
    tiles = tl.cdiv(ends - starts, TILES.M) * col_tiles
    passed = tl.cumsum(tiles, 0)
    for tile in range(tl.program_id(0), tl.where(sound, tl.sum(tiles), 0), tl.num_programs(0)):
        group = tl.sum((passed <= tile).to(tl.int32))
        start, end = lane_of(starts, group), lane_of(ends, group)
        own = tile - lane_of(passed - tiles, group)
        row_tile, col_tile = locate_tile(own, tl.cdiv(end - start, TILES.M), col_tiles, TILES.BAND)
        first_row, first_col, wide = start + row_tile * TILES.M, col_tile * TILES.N, group.to(tl.int64)
        tile_rows, tile_cols = span(first_row, end, TILES.M), span(first_col, n, TILES.N)
        corner = Corner(0, first_row, (layer.to(tl.int32) * groups + group) * n + first_col)
        w_start = layer * w_strides[0] + wide * w_strides[1]
        acc = multiply_tile(
            x, w, tile_rows, tile_cols, 0, k, TILES, w_start=w_start, x_box=x_box, w_box=w_box, corner=corner
        )
        w_scale_start = layer * w_scale_strides[0] + wide * w_scale_strides[1]
        result = finish_tile(acc, epilogue, tile_rows, tile_cols, out.data.dtype.element_ty, 0, w_scale_start)
        store_tile(out, tile_rows, tile_cols, result)

    if not sound:
        for first in range(tl.program_id(0).to(tl.int64) * 1024, rows.to(tl.int64) * n, tl.num_programs(0) * 1024):
            at = first + tl.arange(0, 1024)
            tl.store(out.data + at, float("nan"), at < rows.to(tl.int64) * n)
