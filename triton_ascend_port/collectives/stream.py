"""Device functions that stream every rank's shard into every rank's window, for any kernel to consume.

A round's rows land in order of arrival: this rank's own, then the previous rank's, and so on round the group. A chunk
may be read once its flag is set. Each source also has a doorbell that counts its chunks, and proves something only
when it has counted them all. The first `duties(stream)` work items move the data, and wait for no consumer:

    now = begin_round(stream.call)
    items = duties(stream) + my_items
    item, ok = first_item(stream.call)
    while item < items:
        if item < duties(stream):
            do_duty(stream, now, item, ok)
        else:
            ok = wait_for_rows(stream, now, start, end, ok)
            tile = load_landed(stream, now, rows, cols)      # make the results NaN unless ok
            ...                                              # which belong at gathered_rows(stream, now, rows)
        item, ok = next_item(stream.call, items)
    end_stream(stream, now)
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..gemm.operands import Matrix, Span, Vector, load_tile, load_vector, span, store_tile
from ..runtime import message_code
from ..symmetric import (
    Call,
    Round,
    credit,
    credited,
    end_round,
    handshake,
    leave,
    retire,
    round_data,
    round_tallies,
    tickets,
    wait_credited,
)
from .blocks import Block, unveil
from .stream_plan import TILE_COLS, TILE_ROWS, Chunks

_A_CHUNK = message_code("a chunk of the all-gather")
_FLAGS_AT_ONCE = tl.constexpr(128)


class Stream(NamedTuple):
    """One round of an all-gather as a kernel argument."""

    call: Call
    shard: Matrix
    scales: Vector | None  # one for each row of the shard
    columns: tl.tensor
    pitch: tl.tensor
    scales_at: tl.tensor  # in bytes from the start of the round's data
    chunks: Chunks
    RING: tl.constexpr
    BLOCK: Block


@triton.jit
def duties(stream: Stream) -> tl.tensor:
    """How many work items, from 0 on, must go to `do_duty`."""
    return 1 + unveil(stream.chunks.senders) + unveil(stream.chunks.count)


@triton.jit
def landed_rows(stream: Stream) -> tl.tensor:
    """How many rows this round brings, from all ranks together."""
    return unveil(stream.chunks.rows) * stream.call.peers.WORLD


@triton.jit
def do_duty(stream: Stream, now: Round, item: tl.tensor, ok: tl.tensor) -> None:
    """The handshake, then the senders, then this rank's own chunks."""
    senders, count = unveil(stream.chunks.senders), unveil(stream.chunks.count)
    first_slot = unveil(stream.chunks.first_slot)
    if item == 0:
        if first_slot == 0:
            handshake(stream.call, now)
    else:
        # Job `slot * count + chunk` fills a slot on the rank that far ahead. In a ring a chunk stays with one sender,
        # which so waits only for an earlier job of the sender with its own number.
        job = tl.where(item <= senders, tl.maximum(first_slot, 1) * count + item - 1, item - 1 - senders)
        end = tl.where(item <= senders, count * unveil(stream.chunks.end_slot), tl.where(first_slot == 0, job + 1, 0))
        while ok & (job < end):
            ok = _send_chunk(stream, now, job // count, job % count)
            if stream.RING:
                job += tl.where(job % count + senders < count, senders, count - job % count + item - 1)
                job = tl.where(item <= senders, job, end)
            else:
                job += tl.maximum(senders, 1)


@triton.jit
def wait_for_rows(stream: Stream, now: Round, start: tl.tensor, end: tl.tensor, ok: tl.tensor) -> tl.tensor:
    """Wait for the landed rows `start..end`, of which the first must exist. False if the window faulted."""
    WORLD: tl.constexpr = stream.call.peers.WORLD
    rows, count = unveil(stream.chunks.rows), unveil(stream.chunks.count)
    last = tl.minimum(end, rows * WORLD) - 1
    slots = tl.arange(0, stream.call.peers.LANES)
    doorbells = round_tallies(stream.call, now) + count * WORLD + slots
    if not credited(now, doorbells, count, (slots >= start // rows) & (slots <= last // rows)):
        across, size = _tiles_across(stream), unveil(stream.chunks.chunk_tiles)
        low = start // rows * count + start % rows // TILE_ROWS * across // size
        high = last // rows * count + ((last % rows // TILE_ROWS + 1) * across - 1) // size
        ok = wait_for_flags(stream, now, low, high + 1, ok)
    return ok


@triton.jit
def wait_for_flags(stream: Stream, now: Round, start: tl.tensor, end: tl.tensor, ok: tl.tensor) -> tl.tensor:
    """Wait for chunks `start..end`, numbered over all slots."""
    while ok & (start < end):
        flags = start + tl.arange(0, _FLAGS_AT_ONCE)
        slots = tl.minimum(flags, end - 1) // unveil(stream.chunks.count)
        sources = source_of(stream, now, tl.minimum(slots, 1) if stream.RING else slots)
        ok = wait_credited(stream.call, now, round_tallies(stream.call, now) + flags, 1, flags < end, sources, _A_CHUNK)
        start += _FLAGS_AT_ONCE
    return ok


@triton.jit
def load_landed(stream: Stream, now: Round, rows: Span, cols: Span) -> tl.tensor:
    """A tile of the landed rows, zero outside."""
    landed = round_data(stream.call, now, stream.shard.data.dtype.element_ty)
    return load_tile(Matrix(landed, stream.pitch, 1), rows, cols)


@triton.jit
def gathered_rows(stream: Stream, now: Round, rows: Span) -> Span:
    """Where landed rows belong among all shards in rank order."""
    height, at = unveil(stream.chunks.rows), rows.at.to(tl.int32)
    sources = source_of(stream, now, at // height).to(tl.int64)
    return Span(sources * unveil(stream.chunks.shard) + unveil(stream.chunks.first) + at % height, rows.inside)


@triton.jit
def end_stream(stream: Stream, now: Round) -> None:
    """Every program ends with this."""
    WORLD: tl.constexpr = stream.call.peers.WORLD
    if unveil(stream.chunks.end_slot) < WORLD:
        leave(tickets(stream.call.peers))
    elif end_round(stream.call, now):
        count = unveil(stream.chunks.count)
        for start in range(0, (count + 1) * WORLD, _FLAGS_AT_ONCE):
            at = start + tl.arange(0, _FLAGS_AT_ONCE)
            totals = tl.where(at < count * WORLD, 1, count)
            retire(now, round_tallies(stream.call, now) + at, totals, at < (count + 1) * WORLD)


@triton.jit
def source_of(stream: Stream, now: Round, slot: tl.tensor) -> tl.tensor:
    return (now.rank + stream.call.peers.WORLD - slot) % stream.call.peers.WORLD


@triton.jit
def slot_rows(stream: Stream, now: Round, slot: tl.tensor, peer: tl.tensor = None) -> tl.tensor:
    """The first row of a slot, on `peer` or on this rank."""
    landed = round_data(stream.call, now, stream.shard.data.dtype.element_ty, peer)
    return landed + tl.cast(slot * unveil(stream.chunks.rows), tl.int64) * stream.pitch


@triton.jit
def slot_scales(stream: Stream, now: Round, slot: tl.tensor, peer: tl.tensor = None) -> tl.tensor:
    return round_data(stream.call, now, tl.float32, peer) + stream.scales_at // 4 + slot * unveil(stream.chunks.rows)


@triton.jit
def copy_chunk(
    stream: Stream,
    chunk: tl.tensor,
    source: Matrix,
    target: Matrix,
    source_scales: Vector | None,
    target_scales: tl.tensor | None,
    ok: tl.tensor = None,
    BLANK: tl.constexpr = 0,
) -> None:
    """Copy one chunk of a round's rows, bit for bit, or the bits `BLANK` unless `ok`.

    Scales go with column 0, and are 1 where the source has none.
    """
    height, size, across = unveil(stream.chunks.rows), unveil(stream.chunks.chunk_tiles), _tiles_across(stream)
    start, end = chunk * size, tl.minimum((chunk + 1) * size, tl.cdiv(height, TILE_ROWS) * across)
    for tile_row in range(start // across, tl.cdiv(end, across)):
        top, bottom = tile_row * TILE_ROWS, tl.minimum((tile_row + 1) * TILE_ROWS, height)
        left = tl.maximum(start - tile_row * across, 0) * TILE_COLS
        right = tl.minimum(tl.minimum(end - tile_row * across, across) * TILE_COLS, stream.columns)
        if target_scales is not None:
            starting = span(top, tl.where(left == 0, bottom, 0), TILE_ROWS)
            scales = tl.full((TILE_ROWS,), 1.0, tl.float32)
            if source_scales is not None:
                scales = load_vector(source_scales, starting).to(tl.float32)
            if ok is not None:
                scales = tl.where(ok, scales, float("nan"))
            tl.store(target_scales + starting.at, scales, starting.inside)
        for row in range(top, bottom, stream.BLOCK.ROWS):
            for col in range(left, right, stream.BLOCK.COLS):
                rows, cols = span(row, bottom, stream.BLOCK.ROWS), span(col, right, stream.BLOCK.COLS)
                if ok is None:
                    block = load_tile(source, rows, cols)
                else:
                    DTYPE: tl.constexpr = source.data.dtype.element_ty
                    blank = tl.full((), BLANK, tl.core.get_int_dtype(DTYPE.primitive_bitwidth, True))
                    block = load_tile(source, Span(rows.at, rows.inside & ok), cols, blank.to(DTYPE, bitcast=True))
                store_tile(target, rows, cols, block)


@triton.jit
def _send_chunk(stream: Stream, now: Round, slot: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    WORLD: tl.constexpr = stream.call.peers.WORLD
    count = unveil(stream.chunks.count)
    ok = tl.full((), True, tl.int1)
    if stream.RING:
        peer = (now.rank + tl.minimum(slot, 1)) % WORLD
        if slot > 1:
            ok = wait_for_flags(stream, now, (slot - 1) * count + chunk, (slot - 1) * count + chunk + 1, ok)
            if ok:
                _forward(stream, now, slot, chunk, peer)
        else:
            _send_own(stream, now, slot, chunk, peer)
    else:
        peer = (now.rank + slot) % WORLD
        _send_own(stream, now, slot, chunk, peer)
    if ok:
        flag_and_doorbell = tl.where(tl.arange(0, 2) == 0, slot * count + chunk, count * WORLD + slot)
        credit(now, round_tallies(stream.call, now, peer) + flag_and_doorbell, 1)
    return ok


@triton.jit
def _send_own(stream: Stream, now: Round, slot: tl.tensor, chunk: tl.tensor, peer: tl.tensor) -> None:
    first = unveil(stream.chunks.first).to(tl.int64)
    copy_chunk(
        stream,
        chunk,
        Matrix(stream.shard.data + first * stream.shard.row_stride, stream.shard.row_stride, stream.shard.col_stride),
        Matrix(slot_rows(stream, now, slot, peer), stream.pitch, 1),
        None
        if stream.scales is None
        else Vector(stream.scales.data + first * stream.scales.stride, stream.scales.stride),
        None if stream.scales is None else slot_scales(stream, now, slot, peer),
    )


@triton.jit
def _forward(stream: Stream, now: Round, slot: tl.tensor, chunk: tl.tensor, peer: tl.tensor) -> None:
    copy_chunk(
        stream,
        chunk,
        Matrix(slot_rows(stream, now, slot - 1), stream.pitch, 1),
        Matrix(slot_rows(stream, now, slot, peer), stream.pitch, 1),
        None if stream.scales is None else Vector(slot_scales(stream, now, slot - 1), 1),
        None if stream.scales is None else slot_scales(stream, now, slot, peer),
    )


@triton.jit
def _tiles_across(stream: Stream) -> tl.tensor:
    return tl.maximum(tl.cdiv(stream.columns, TILE_COLS), 1)
