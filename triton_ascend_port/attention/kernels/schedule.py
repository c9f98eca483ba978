"""Shares the work out evenly, whatever the lengths.

A tile is one row block of one sequence for one KV head. The tiles lie end to end on a line, head after head, each as
long as its key blocks plus `TILE_COST`. The line is cut into one equal share for each program, so a program has whole
tiles and at most two parts of tiles, its first and its last. A second kernel merges the parts.

With lengths on the device, `schedule_kernel` lays out one head's stretch of the line as a table. Without them every
tile is given the same length, and no table is needed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Band, LengthTables, Sizes
from .sequences import locate, tile_keys

TILE_COST = tl.constexpr(1)  # loading the queries and storing the result, in key blocks
MIN_SHARE = tl.constexpr(4)  # below this, a part costs more to merge than it saves

# A table is int64: the number of tiles and one head's length, then a record for each tile, then a word per sequence.
HEADER = tl.constexpr(2)
RECORD = tl.constexpr(4)  # where the tile ends on the line, its sequence, its row block, its sequence's rows
_BLOCK = tl.constexpr(512)


class Table(NamedTuple):
    """The table of one tile height, which takes the sequences with MIN_ROWS..MAX_ROWS rows."""

    words: tl.tensor
    BLOCK_M: tl.constexpr
    BLOCK_N: tl.constexpr
    MIN_ROWS: tl.constexpr
    MAX_ROWS: tl.constexpr


class Share(NamedTuple):
    start: tl.tensor
    end: tl.tensor
    first_tile: tl.tensor
    tile_count: tl.tensor
    line: tl.tensor  # the length of the whole line
    programs: tl.tensor  # how many have a share


class Tile(NamedTuple):
    sequence: tl.tensor
    head: tl.tensor
    block: tl.tensor
    start: tl.tensor  # on the line
    length: tl.tensor
    row_count: tl.tensor  # of the sequence, when the table was made


@triton.jit(do_not_specialize=["capacity", *Sizes._fields])
def schedule_kernel(
    tables: tl.tuple,
    lengths: LengthTables,
    band: Band,
    status: tl.tensor,
    capacity: tl.tensor,
    batch: tl.tensor,
    query_rows: tl.tensor,
    kv_rows: tl.tensor,
    prefix_rows: tl.tensor,
    max_queries: tl.tensor | None,
    max_positions: tl.tensor | None,
    GROUP: tl.constexpr,
) -> None:
    for height in tl.static_range(len(tables)):
        if tl.program_id(0) == height:
            _lay_out(
                tables[height],
                lengths,
                Sizes(batch, query_rows, kv_rows, prefix_rows, max_queries, max_positions),
                band,
                status,
                capacity,
                GROUP,
            )


@triton.jit
def _count_at_most(rising: tl.tensor, count: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """How many of `count` rising values are at most each `limit`, by bisection."""
    below = tl.zeros_like(limit)
    while count > 0:
        probe = below + count // 2
        below = tl.where(tl.load(rising + probe) <= limit, below + (count + 1) // 2, below)
        count = count // 2
    return below


@triton.jit
def _lay_out(
    table: Table,
    lengths: LengthTables,
    sizes: Sizes,
    band: Band,
    status: tl.tensor,
    capacity: tl.tensor,
    GROUP: tl.constexpr,
) -> None:
    records = table.words + HEADER
    tiles_before = records + capacity * RECORD
    lanes = tl.arange(0, _BLOCK)

    tiles = tl.zeros((), tl.int64)
    for first in range(0, sizes.batch, _BLOCK):
        present = first + lanes < sizes.batch
        rows = locate(lengths, sizes, tl.minimum(first + lanes, sizes.batch - 1), status).row_count * GROUP
        mine = present & (rows >= table.MIN_ROWS) & (rows <= table.MAX_ROWS)
        counts = tl.where(mine, tl.cdiv(rows, table.BLOCK_M), 0)
        tl.store(tiles_before + first + lanes, tiles + tl.cumsum(counts, 0) - counts, mask=present)
        tiles += tl.sum(counts)
    tile_count = tl.minimum(tiles, capacity).to(tl.int32)  # only overlapping starts, already reported, make more
    tl.debug_barrier()

    length = tl.zeros((), tl.int64)
    for first in range(0, tile_count, _BLOCK):
        present = first + lanes < tile_count
        tile = tl.minimum(first + lanes, tile_count - 1)
        index = _count_at_most(tiles_before + 1, sizes.batch - 1, tile)
        block = tile - tl.load(tiles_before + index).to(tl.int32)
        sequence = locate(lengths, sizes, index, None)
        keys = tile_keys(sequence, band, block, table.BLOCK_M, GROUP)
        costs = tl.where(present, tl.cdiv(keys.end - keys.start, table.BLOCK_N) + TILE_COST, 0)
        record = records + tile * RECORD
        tl.store(record, length + tl.cumsum(costs, 0), mask=present)
        tl.store(record + 1, index, mask=present)
        tl.store(record + 2, block, mask=present)
        tl.store(record + 3, sequence.row_count, mask=present)
        length += tl.sum(costs)
    tl.store(table.words, tile_count)
    tl.store(table.words + 1, length)


@triton.jit
def my_share(table: tl.tensor | None, heads: tl.tensor, tiles: tl.tensor, tile_length: tl.tensor) -> Share:
    """This program's stretch of the line. Without a table, each head has `tiles` tiles of `tile_length`."""
    if table is not None:
        tiles, head_length = tl.load(table).to(tl.int32), tl.load(table + 1)
    else:
        head_length = tl.cast(tiles, tl.int64) * tile_length
    line = head_length * heads
    programs = tl.maximum(tl.minimum(line // MIN_SHARE, tl.num_programs(0)), 1)
    start = tl.minimum(tl.program_id(0) * line // programs, line)
    end = tl.minimum((tl.program_id(0) + 1) * line // programs, line)

    first, count = 0, 0
    if start < end:
        if table is not None:
            first_head, last_head = start // head_length, (end - 1) // head_length
            first, last = first_head.to(tl.int32) * tiles, last_head.to(tl.int32) * tiles
            for base in range(0, tiles, _BLOCK):
                tile = base + tl.arange(0, _BLOCK)
                ends = tl.load(table + HEADER + tile * RECORD, mask=tile < tiles, other=head_length)
                first += tl.sum((ends <= start - first_head * head_length).to(tl.int32))
                last += tl.sum((ends < end - last_head * head_length).to(tl.int32))
        else:
            first, last = (start // tile_length).to(tl.int32), ((end - 1) // tile_length).to(tl.int32)
        count = last - first + 1
    return Share(start, end, first, count, line, programs)


@triton.jit
def owner(share: Share, point: tl.tensor) -> tl.tensor:
    """The program whose share holds a point of the line."""
    return (((point + 1) * share.programs - 1) // share.line).to(tl.int32)


@triton.jit
def listed_tile(table: tl.tensor, number: tl.tensor) -> Tile:
    tiles = tl.load(table).to(tl.int32)
    head, tile = number // tiles, number % tiles
    record = table + HEADER + tile * RECORD
    start = tl.load(record - RECORD, mask=tile > 0, other=0)
    length = (tl.load(record) - start).to(tl.int32)
    sequence, block = tl.load(record + 1).to(tl.int32), tl.load(record + 2).to(tl.int32)
    return Tile(sequence, head, block, head * tl.load(table + 1) + start, length, tl.load(record + 3).to(tl.int32))


@triton.jit
def uniform_tile(
    number: tl.tensor, heads: tl.tensor, tiles: tl.tensor, blocks: tl.tensor, length: tl.tensor, section: tl.tensor
) -> Tile:
    """Takes (sequence, head) pairs `section` at a time, as many as fit in L2, and their longest row blocks first."""
    first_pair = number // (section * blocks) * section
    place = number - first_pair * blocks
    pairs = tl.minimum(section, heads * tiles // blocks - first_pair)
    pair = first_pair + place % pairs
    return Tile(pair // heads, pair % heads, blocks - 1 - place // pairs, tl.cast(number, tl.int64) * length, length, 0)
