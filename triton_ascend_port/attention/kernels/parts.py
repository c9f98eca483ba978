"""The scratch memory of tiles that were cut between programs, and the kernel that merges them.

Each program has one record, with room for two parts. Part 0 is the start of a tile that later programs continue, and
comes with the tile's rows and its number of parts. Part 1 continues an earlier program's tile. Parts are merged in the
order of their programs, so the result is the same on every run.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Output
from .output import finish
from .rows import ABSENT, Rows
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
    """In 32-bit words: two outputs, two log-sum-exps, the four members of `Rows`, and the count with its padding."""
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
    """Every program says into how many parts the tile that it left unfinished is cut, or 0."""
    _store_integers(_record(records, tl.program_id(0), BLOCK_M, BLOCK_V)[3], count)


@triton.jit
def merge_parts_kernel(scratches: tl.tuple, output: Output, DIM: tl.constexpr, BLOCK_V: tl.constexpr) -> None:
    """The grid is (row chunks, programs, launches), as large as any of the launches needs."""
    for launch in tl.static_range(len(scratches)):
        if tl.program_id(2) == launch:
            _merge(scratches[launch], output, DIM, BLOCK_V)


@triton.jit
def _merge(scratch: Scratch, output: Output, DIM: tl.constexpr, BLOCK_V: tl.constexpr) -> None:
    M: tl.constexpr = scratch.BLOCK_M
    program, first_row = tl.program_id(1), tl.program_id(0) * scratch.ROWS
    if (program < scratch.programs) & (first_row < M):
        _, _, members, counted = _record(scratch.records, program, M, BLOCK_V)
        count = _load_integers(counted)
        if count > 0:
            row = first_row + tl.arange(0, scratch.ROWS)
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
