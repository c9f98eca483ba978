"""Where a sequence's queries and keys lie, and which keys each query may see.

Every length is checked here before anything is addressed by it. The functions take one sequence or a block of them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime import message_code, report
from .arguments import Band, LengthTables, Sizes

_QUERY_STARTS = message_code("query_starts must rise from 0 to at most q's tokens; sequence {index} ends at {value}")
_KV_STARTS = message_code("kv_starts must rise from 0 to at most k's tokens; sequence {index} ends at {value}")
_QUERY_LEN = message_code("query_lens[{index}] is {value}, which is negative or more than q holds")
_KV_LEN = message_code("kv_lens[{index}] is {value}, which is negative or more than k or the page table holds")
_PREFIX_LEN = message_code("the prefix's length is {value}, which is negative or more than the prefix holds")
_FEW_ROWS = message_code("sequence {index} has {value} queries, more than the mask or the bias has rows")
_FEW_COLUMNS = message_code("sequence {index} has {value} keys, more than the mask, the bias or the scales cover")


class Sequence(NamedTuple):
    row_start: tl.tensor  # the query tokens that it must write, padding included
    row_count: tl.tensor
    query_start: tl.tensor  # its first real query among those
    query_len: tl.tensor
    kv_start: tl.tensor  # the token at which its own keys are stored
    kv_len: tl.tensor
    prefix_len: tl.tensor
    position: tl.tensor  # the column of a mask that belongs to its first own key
    faulty: tl.tensor  # a length is out of range: it reads no key, and its rows become NaN


@triton.jit
def _length(
    value: tl.tensor, limit: tl.tensor, index: tl.tensor, status: tl.tensor | None, CODE: tl.constexpr
) -> tl.tuple:
    bad = (value < 0) | (value > limit)
    if status is not None:
        report(status, CODE, index, value, bad)
    return tl.where(bad, 0, value).to(tl.int32), bad


@triton.jit
def start_of(starts: tl.tensor, index: tl.tensor, ENDS_ONLY: tl.constexpr) -> tl.tensor:
    """Where sequence `index` starts, for an index from 0 to the size of the batch."""
    if ENDS_ONLY:
        start = tl.load(starts + index - 1, mask=index > 0, other=0)
    else:
        start = tl.load(starts + index)
    return start


@triton.jit
def _span(
    starts: tl.tensor,
    ENDS_ONLY: tl.constexpr,
    limit: tl.tensor,
    index: tl.tensor,
    status: tl.tensor | None,
    CODE: tl.constexpr,
) -> tl.tuple:
    start, end = start_of(starts, index, ENDS_ONLY), start_of(starts, index + 1, ENDS_ONLY)
    bad = (start < 0) | (end < start) | (end > limit) | ((index == 0) & (start != 0))
    if status is not None:
        report(status, CODE, index, end, bad)
    return tl.where(bad, 0, start).to(tl.int32), tl.where(bad, 0, end - start).to(tl.int32), bad


@triton.jit
def _right_aligned(padding: tl.tensor, rows: tl.tensor, length: tl.tensor) -> tl.tuple:
    """The start and length of tokens that end `padding` before the last row. Those that do not fit are dropped."""
    start = rows - length - tl.minimum(tl.maximum(tl.load(padding), 0), rows).to(tl.int32)
    return tl.maximum(start, 0), tl.where(start < 0, 0, length)


@triton.jit
def locate(lengths: LengthTables, sizes: Sizes, index: tl.tensor, status: tl.tensor | None) -> Sequence:
    """Read and check the lengths of sequence `index`. Faults are reported if there is a `status`."""
    zero = tl.zeros_like(index)
    faulty = zero != 0
    row_start, row_count, query_start, query_len = zero, sizes.query_rows, zero, sizes.query_rows
    if lengths.query_starts is not None:
        row_start, query_len, faulty = _span(
            lengths.query_starts, lengths.ENDS_ONLY, sizes.query_rows, index, status, _QUERY_STARTS
        )
        row_count = tl.where((index == sizes.batch - 1) & ~faulty, sizes.query_rows - row_start, query_len)
    if lengths.query_lens is not None:
        query_len, faulty = _length(tl.load(lengths.query_lens + index), sizes.query_rows, index, status, _QUERY_LEN)
    if lengths.query_padding is not None:
        query_start, query_len = _right_aligned(lengths.query_padding, sizes.query_rows, query_len)

    kv_start, kv_len, prefix_len, position = zero, sizes.kv_rows, zero, zero
    if lengths.kv_capacities is not None:
        kv_len = tl.load(lengths.kv_capacities + index).to(tl.int32)
    if lengths.kv_starts is not None:
        kv_start, kv_len, bad = _span(lengths.kv_starts, lengths.ENDS_ONLY, sizes.kv_rows, index, status, _KV_STARTS)
        faulty |= bad
    if lengths.kv_lens is not None:
        kv_len, bad = _length(tl.load(lengths.kv_lens + index), kv_len, index, status, _KV_LEN)
        faulty |= bad
    if lengths.kv_padding is not None:
        kv_start, kv_len = _right_aligned(lengths.kv_padding, sizes.kv_rows, kv_len)
        position = kv_start
    if lengths.HAS_PREFIX:
        prefix_len = sizes.prefix_rows
        if lengths.prefix_len is not None:
            prefix_len, bad = _length(tl.load(lengths.prefix_len), sizes.prefix_rows, index, status, _PREFIX_LEN)
            faulty |= bad
        position += prefix_len

    if sizes.max_queries is not None:
        faulty |= _length(query_len, sizes.max_queries, index, status, _FEW_ROWS)[1]
    if sizes.max_positions is not None:
        end = tl.where(kv_len + prefix_len > 0, position + kv_len, 0)
        faulty |= _length(end, sizes.max_positions, index, status, _FEW_COLUMNS)[1]
    query_len = tl.where(faulty, 0, query_len)
    return Sequence(row_start, row_count, query_start, query_len, kv_start, kv_len, prefix_len, position, faulty)


@triton.jit
def visible_keys(sequence: Sequence, band: Band, query: tl.tensor, IS_PREFIX: tl.constexpr) -> tl.tuple:
    """The half-open range of own keys, or of the prefix's, that a query's band covers. Both ends rise with `query`."""
    diagonal = query
    if not band.TOP_LEFT:
        diagonal += sequence.prefix_len + sequence.kv_len - sequence.query_len
    low = tl.zeros_like(query)
    if IS_PREFIX:
        high = low + sequence.prefix_len
    else:
        high = low + sequence.kv_len
        diagonal -= sequence.prefix_len
    if band.first is not None:
        low = tl.maximum(diagonal + band.first, 0)
    if band.last is not None:
        high = tl.minimum(diagonal + band.last + 1, high)
    return low, high


class KeyRange(NamedTuple):
    start: tl.tensor  # some row of the tile sees a key in start..end
    end: tl.tensor
    open_start: tl.tensor  # every real row sees every key in open_start..open_end
    open_end: tl.tensor


@triton.jit
def tile_keys(sequence: Sequence, band: Band, block: tl.tensor, BLOCK_M: tl.constexpr, GROUP: tl.constexpr) -> KeyRange:
    """The keys that one of a sequence's row blocks visits."""
    first = tl.maximum(block * BLOCK_M // GROUP - sequence.query_start, 0)
    last = tl.minimum((block * BLOCK_M + (BLOCK_M - 1)) // GROUP - sequence.query_start, sequence.query_len - 1)
    start, open_end = visible_keys(sequence, band, first, False)
    open_start, end = visible_keys(sequence, band, last, False)
    return KeyRange(start, tl.where(first <= last, tl.maximum(end, start), start), open_start, open_end)
