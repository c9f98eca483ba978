"""The scratch memory of tiles that were cut between programs, and the kernel that merges them.

Each program has one record, with room for two parts. Part 0 is the start of a tile that later programs continue, and
comes with the tile's rows and its number of parts. Part 1 continues an earlier program's tile. Parts are merged in the
order of their programs, so the result is the same on every run.

The merge is a launch of its own, but for a mixed batch, where the second of the two attention launches does it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.chaining import wait_for_previous_kernel
from .arguments import Output, Spec
from .output import finish
from .rows import ABSENT, Rows
from .schedule import Share, listed_tile, owner
from .softmax import FLOOR, combine, normalized


class Scratch(NamedTuple):
    """One launch's records."""

    records: tl.tensor
    programs: tl.tensor
    BLOCK_M: tl.constexpr
    PARTS: tl.constexpr  # a merging program takes this many parts at a time,
    ROWS: tl.constexpr  # of this many rows


@triton.constexpr_function
def record_size(block_m: int, block_v: int) -> int:
    """In 32-bit words: two outputs, two log-sum-exps, the four members of `Rows`, the count, and 31 tallies."""
    return 2 * block_m * block_v + 6 * block_m + 32


@triton.jit
def _record(records: tl.tensor, program: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_V: tl.constexpr) -> tl.tuple:
    outs = records + program * record_size(BLOCK_M, BLOCK_V)
    lses = outs + 2 * BLOCK_M * BLOCK_V
    return outs, lses, lses + 2 * BLOCK_M, lses + 6 * BLOCK_M


@triton.jit
def _store_integers(pointers: tl.tensor, integers: tl.tensor) -> None:
    tl.store(pointers, tl.cast(integers, tl.int32).to(tl.float32, bitcast=True))


@triton.jit
def _load_integers(pointers: tl.tensor) -> tl.tensor:
    return tl.load(pointers).to(tl.int32, bitcast=True)


@triton.jit
def store_part(records: tl.tensor, continues: tl.tensor, rows: Rows, out: tl.tensor, lse: tl.tensor) -> None:
    BLOCK_M: tl.constexpr = out.shape[0]
    BLOCK_V: tl.constexpr = out.shape[1]
    outs, lses, members, _ = _record(records, tl.program_id(0), BLOCK_M, BLOCK_V)
    row = tl.arange(0, BLOCK_M)
    slot = continues.to(tl.int32) * BLOCK_M + row
    tl.store(outs + slot[:, None] * BLOCK_V + tl.arange(0, BLOCK_V)[None, :], out, mask=(rows.kind != ABSENT)[:, None])
    tl.store(lses + slot, lse)
    if not continues:
        for member in tl.static_range(4):
            _store_integers(members + member * BLOCK_M + row, rows[member])


@triton.jit
def store_part_count(records: tl.tensor, count: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_V: tl.constexpr) -> None:
    """Every program says into how many parts the tile that it left unfinished is cut, or 0, and clears its tallies."""
    word = tl.arange(0, 32)
    _store_integers(_record(records, tl.program_id(0), BLOCK_M, BLOCK_V)[3] + word, tl.where(word == 0, count, 0))


@triton.jit
def merge_parts_kernel(
    scratch: Scratch, output: Output, DIM: tl.constexpr, BLOCK_V: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    """The grid is (row chunks, programs)."""
    if CHAINED:
        wait_for_previous_kernel()
    _merge(scratch, tl.program_id(1), tl.program_id(0), output, DIM, BLOCK_V)


@triton.jit
def merge_both_launches(
    earlier: Scratch, own: Scratch, table: tl.tensor, share: Share, parts: tl.tensor, output: Output, SPEC: Spec
) -> None:
    """The end of a program that has cut a tile into `parts`, or 0. Nobody waits.

    The earlier launch's tiles are tall, and all programs share their merge. One of this launch's is merged by the last
    of its programs to get here, which is the one that brings its tally back to zero.
    """
    me = tl.program_id(0)
    continued = me  # the program that started the tile which this one continued, if there is one
    if share.tile_count > 0:
        continued = owner(share, listed_tile(table, share.first_tile).start)
    tl.debug_barrier()  # one thread releases the stores of all
    for turn in range(2):
        starter, change = tl.where(turn == 0, continued, me), tl.where(turn == 0, 1, 1 - parts)
        if tl.where(turn == 0, continued < me, parts > 0):
            counted = _record(earlier.records, starter % earlier.programs, earlier.BLOCK_M, SPEC.BLOCK_V)[3]
            tally = (counted + 1 + starter // earlier.programs).to(tl.pointer_type(tl.int32))
            if tl.atomic_add(tally, change, sem="acq_rel", scope="gpu") + change == 0:
                for chunk in range(own.BLOCK_M // own.ROWS):
                    _merge(own, starter, chunk, output, SPEC.VALUE_DIM, SPEC.BLOCK_V)

    CHUNKS: tl.constexpr = earlier.BLOCK_M // earlier.ROWS
    for item in range(me, earlier.programs * CHUNKS, tl.num_programs(0)):
        program = tl.cast(item, tl.int32) // CHUNKS
        _merge(earlier, program, item - program * CHUNKS, output, SPEC.VALUE_DIM, SPEC.BLOCK_V)


@triton.jit
def _merge(
    scratch: Scratch, program: tl.tensor, chunk: tl.tensor, output: Output, DIM: tl.constexpr, BLOCK_V: tl.constexpr
) -> None:
    """One chunk of the rows of the tile that `program` left unfinished."""
    M: tl.constexpr = scratch.BLOCK_M
    _, _, members, counted = _record(scratch.records, program, M, BLOCK_V)
    count = _load_integers(counted)
    if count > 0:
        row = chunk * scratch.ROWS + tl.arange(0, scratch.ROWS)
        batch, token = _load_integers(members + row), _load_integers(members + M + row)
        rows = Rows(batch, token, _load_integers(members + 2 * M + row), _load_integers(members + 3 * M + row))
        out = tl.zeros((scratch.ROWS, BLOCK_V), tl.float32)
        lse = tl.full((scratch.ROWS,), -float("inf"), tl.float32)
        for first in range(0, count, scratch.PARTS):
            merged, merged_lse = _merge_some(scratch, program, first, count, row, rows.kind != ABSENT, BLOCK_V)
            out, lse = combine(out, lse, merged, merged_lse)
        finish(output, rows, out, lse, DIM)


@triton.jit
def _merge_some(
    scratch: Scratch,
    program: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    BLOCK_V: tl.constexpr,
) -> tl.tuple:
    """Merge `PARTS` parts, unrolled so that all their loads are in flight together."""
    outs: tl.tuple = ()
    lses: tl.tuple = ()
    top = tl.full(row.shape, FLOOR, tl.float32)
    for step in tl.static_range(scratch.PARTS):
        part = first + step
        record = _record(scratch.records, program + part, scratch.BLOCK_M, BLOCK_V)
        slot, live = tl.minimum(part, 1) * scratch.BLOCK_M + row, present & (part < count)
        pointers = (record[0] + slot * BLOCK_V)[:, None] + tl.arange(0, BLOCK_V)[None, :]
        outs += (tl.load(pointers, mask=live[:, None], other=0.0),)
        lses += (tl.load(record[1] + slot, mask=live, other=-float("inf")),)
        top = tl.maximum(top, lses[step])
    weighted, total = 0.0, 0.0
    for step in tl.static_range(scratch.PARTS):
        weight = tl.exp(lses[step] - top)
        weighted += outs[step] * weight[:, None]
        total += weight
    return normalized(weighted, total), top + tl.log(total)
