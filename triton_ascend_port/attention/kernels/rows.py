"""Which query each row of a tile is, and which keys it sees."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Band, LengthTables, Sizes, Spec, View
from .schedule import Tile
from .sequences import KeyRange, locate, start_of, tile_keys, visible_keys

# What a row is. Rows from KEYLESS up are real queries.
ABSENT, PADDING, KEYLESS, ATTENDS = (tl.constexpr(kind) for kind in range(4))


class Rows(NamedTuple):
    """Where a tile's rows belong in the query and the output."""

    batch: tl.tensor
    token: tl.tensor
    head: tl.tensor
    kind: tl.tensor


class Sight(NamedTuple):
    """What each row of a tile may see."""

    query: tl.tensor  # its row of the mask or the bias
    low: tl.tensor
    high: tl.tensor
    faulty: tl.tensor


@triton.jit
def row_pointers(view: View, rows: Rows) -> tl.tensor:
    offsets = rows.batch.to(tl.int64) * view.strides[0] + rows.token.to(tl.int64) * view.strides[1]
    return view.data + (offsets + rows.head.to(tl.int64) * view.strides[2])


@triton.jit
def _sequence_of(token: tl.tensor, lengths: LengthTables, batch: tl.tensor) -> tl.tensor:
    # Counted, not bisected: after a bisection Triton 3.9 loads the keys 16 bits at a time.
    index = tl.zeros_like(token)
    for first in range(1, batch, 64):
        later = first + tl.arange(0, 64)
        starts = start_of(lengths.query_starts, tl.minimum(later, batch), lengths.ENDS_ONLY)
        starts = tl.where(later < batch, starts, 2**31 - 1)
        index += tl.sum((starts[None, :] <= token[:, None]).to(tl.int32), 1)
    return index


@triton.jit
def place_tile(tile: Tile, lengths: LengthTables, sizes: Sizes, band: Band, SPEC: Spec) -> tl.tuple:
    """A tile's `Sequence`, `Rows`, `Sight` and `KeyRange`."""
    row = tile.block * SPEC.BLOCK_M + tl.arange(0, SPEC.BLOCK_M)
    token = row // SPEC.GROUP
    if SPEC.IS_PREFIX:
        if lengths.query_starts is not None:
            index = _sequence_of(token, lengths, sizes.batch)
            sequence = locate(lengths, sizes, index, None)
            token -= sequence.row_start
        else:
            index = tl.minimum(token // sizes.query_rows, sizes.batch - 1)
            sequence = locate(lengths, sizes, index, None)
            token -= index * sizes.query_rows
    else:
        sequence = locate(lengths, sizes, tile.sequence, None)
        index = tl.broadcast_to(tile.sequence, (SPEC.BLOCK_M,))

    query = token - sequence.query_start
    real = (query >= 0) & (query < sequence.query_len)
    kind = tl.where(sequence.kv_len + sequence.prefix_len > 0, ATTENDS, KEYLESS)
    kind = tl.where(real, kind, tl.where((token >= 0) & (token < sequence.row_count), PADDING, ABSENT))
    low, high = visible_keys(sequence, band, query, SPEC.IS_PREFIX)
    if SPEC.IS_PREFIX:
        end = tl.max(tl.where(real, tl.maximum(high, 0), 0))
        start = tl.min(tl.where(real, tl.minimum(low, end), end))
        keys = KeyRange(start, end, tl.max(tl.where(real, low, 0)), tl.min(tl.where(real, high, end)))
    else:
        keys = tile_keys(sequence, band, tile.block, SPEC.BLOCK_M, SPEC.GROUP)

    rows = Rows(index, sequence.row_start + token, tile.head * SPEC.GROUP + row % SPEC.GROUP, kind)
    return sequence, rows, Sight(token, low, high, sequence.faulty), keys
