"""The kernel that consumes a stream: it multiplies the rows as they land, copies them out, or both."""

# Which arguments are None follows from constants that mypy cannot see.
# mypy: disable-error-code="union-attr"

from typing import NamedTuple

import triton
import triton.language as tl

from ..gemm.epilogue import finish_tile
from ..gemm.operands import Corner, Matrix, Vector, span, store_tile
from ..gemm.order import locate_tile
from ..gemm.product import Product, accumulate
from ..symmetric import Round, begin_round, first_item, leave, next_item, tickets
from ..symmetric.device import fence_descriptor_loads
from .blocks import unveil
from .stream import (
    Stream,
    copy_chunk,
    do_duty,
    duties,
    end_stream,
    gathered_rows,
    landed_rows,
    slot_rows,
    slot_scales,
    source_of,
    wait_for_flags,
    wait_for_rows,
)


class Gathered(NamedTuple):
    """Where the shards go, in rank order. Their rows are contiguous."""

    data: tl.tensor | None
    rank_stride: tl.tensor
    scales: tl.tensor | None
    BLANK: tl.constexpr  # what a fault leaves


@triton.jit
def gather_kernel(
    stream: Stream,
    product: Product | None,
    x_box: tl.tensor | None,
    w_box: tl.tensor | None,
    out: Matrix | None,
    gathered: Gathered,
    TILES: tl.constexpr,
    PRESET: tl.constexpr,
) -> None:
    """`product` reads the window's first half. With `PRESET` nothing is sent or awaited, and no round passes."""
    now = begin_round(stream.call)
    first_tile = 0 if PRESET else duties(stream)
    first_copy = first_tile
    if out is not None:
        first_copy += tl.cdiv(landed_rows(stream), TILES.M) * tl.cdiv(product.n, TILES.N) * TILES.SPLITS
    items = first_copy
    if gathered.data is not None:
        items += unveil(stream.chunks.count) * (unveil(stream.chunks.end_slot) - unveil(stream.chunks.first_slot))

    item, ok = first_item(stream.call)
    while tl.condition(item < items, disable_licm=True):  # hoisting every stage's set-up would spill
        if item < first_tile:
            if not PRESET:
                do_duty(stream, now, item, ok)
        elif item < first_copy:
            if out is not None:
                _multiply(stream, now, product, x_box, w_box, out, item - first_tile, ok, TILES, PRESET)
        elif gathered.data is not None:
            _copy_out(stream, now, gathered, item - first_copy, ok)
        item, ok = next_item(stream.call, items)
    if PRESET:
        leave(tickets(stream.call.peers))
    else:
        end_stream(stream, now)


@triton.jit
def _multiply(
    stream: Stream,
    now: Round,
    product: Product,
    x_box: tl.tensor | None,
    w_box: tl.tensor | None,
    out: Matrix,
    item: tl.tensor,
    ok: tl.tensor,
    TILES: tl.constexpr,
    PRESET: tl.constexpr,
) -> None:
    height = landed_rows(stream)
    row, col = locate_tile(item // TILES.SPLITS, tl.cdiv(height, TILES.M), tl.cdiv(product.n, TILES.N), TILES.BAND)
    row, col = row * TILES.M, col * TILES.N
    if not PRESET:
        ok = wait_for_rows(stream, now, row, row + TILES.M, ok)
    rows, cols = span(row, height, TILES.M), span(col, product.n, TILES.N)
    DTYPE: tl.constexpr = out.data.dtype.element_ty
    if ok:
        if x_box is not None:
            fence_descriptor_loads()
        half = now.half * (64 // product.x.data.dtype.element_ty.primitive_bitwidth)
        corner = Corner((now.epoch & 1).to(tl.int32), row, col)
        acc, whole = accumulate(product, x_box, w_box, rows, corner, item, TILES, half)
        if whole:
            tile = finish_tile(acc, product.epilogue, rows, cols, DTYPE, 2 * now.half)
            store_tile(out, gathered_rows(stream, now, rows), cols, tile)
    else:  # where K is split, no other part stores: this one never arrives
        store_tile(out, gathered_rows(stream, now, rows), cols, tl.full((TILES.M, TILES.N), float("nan"), DTYPE))


@triton.jit
def _copy_out(stream: Stream, now: Round, gathered: Gathered, item: tl.tensor, ok: tl.tensor) -> None:
    flag = unveil(stream.chunks.first_slot) * unveil(stream.chunks.count) + item
    slot, chunk = flag // unveil(stream.chunks.count), flag % unveil(stream.chunks.count)
    ok = wait_for_flags(stream, now, flag, flag + 1, ok)
    source, first = source_of(stream, now, slot).to(tl.int64), unveil(stream.chunks.first).to(tl.int64)
    copy_chunk(
        stream,
        chunk,
        Matrix(slot_rows(stream, now, slot), stream.pitch, 1),
        Matrix(gathered.data + source * gathered.rank_stride + first * stream.columns, stream.columns, 1),
        None if gathered.scales is None or stream.scales is None else Vector(slot_scales(stream, now, slot), 1),
        None if gathered.scales is None else gathered.scales + source * unveil(stream.chunks.shard) + first,
        ok,
        gathered.BLANK,
    )
