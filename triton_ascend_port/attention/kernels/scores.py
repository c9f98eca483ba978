"""From queries and a block of keys to masked logits, in base 2.

Keys are never dequantised. Their scales and offsets move onto the queries or onto the scores, which are far smaller.
"""

# Which members are present follows from constants that mypy cannot see.
# mypy: disable-error-code="union-attr"

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime import interpreted_as, message_code, report
from .arguments import Band, Cache, KeysAndValues, LengthTables, Query, Scoring, Spec, View
from .cache import Slots, Source, channel_factors, is_live, load_block, token_factors
from .rows import KEYLESS, Rows, Sight, row_pointers
from .sequences import Sequence, start_of
from .widen import as_operand

LOG2_E = tl.constexpr(1.4426950408889634)

_SHORT_TREE = message_code("the tree mask is too short: sequence {index} needs {value} elements")


class Queries(NamedTuple):
    pieces: tl.tuple  # cut as the keys are
    rope: tl.tensor
    factor: tl.tensor  # from a product to a base-2 logit: a scalar or a column
    rope_factor: tl.tensor
    shift: tl.tensor  # what the keys' offsets add: for all channels, or for each unit of a token's offset


class Tree(NamedTuple):
    start: tl.tensor  # of the sequence's square
    row_stride: tl.tensor
    first_key: tl.tensor
    faulty: tl.tensor


@triton.jit
def _load_rows(view: View, rows: Rows, channels: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    pointers = row_pointers(view, rows)[:, None] + channels.to(tl.int64)[None, :] * view.strides[3]
    return tl.load(pointers, mask=(rows.kind >= KEYLESS)[:, None] & (channels < DIM)[None, :], other=0.0)


@triton.jit
def load_queries(query: Query, kv: KeysAndValues, scoring: Scoring, rows: Rows, head: tl.tensor, SPEC: Spec) -> Queries:
    PIECES: tl.constexpr = kv.key.format.PIECES
    DIM: tl.constexpr = kv.key.format.WORDS * PIECES
    factor = scoring.scale * LOG2_E
    if query.scale is not None:
        factor *= tl.load(row_pointers(query.scale, rows), mask=rows.kind >= KEYLESS, other=0.0).to(tl.float32)[:, None]
    rope, rope_factor, shift = 0.0, factor, 0.0
    if query.rope is not None:
        rope = _load_rows(query.rope, rows, tl.arange(0, kv.rope.format.BLOCK), kv.rope.format.WORDS)
        rope = as_operand(rope, SPEC.DTYPE)

    if kv.key.format.SCALES == "head":
        factor *= tl.load(kv.key.scale.data + head * kv.key.scale.strides[2]).to(tl.float32)
    if kv.key.format.SCALES == "channel":
        # Only the ratio to the largest scale goes onto the queries, where a small scale would underflow in fp16.
        scales = channel_factors(kv.key.scale, head, tl.arange(0, kv.key.format.BLOCK * PIECES), DIM)
        peak = tl.maximum(tl.max(tl.abs(scales)), 1e-30)
        factor *= peak

    pieces: tl.tuple = ()
    for piece in tl.static_range(PIECES):
        channels = tl.arange(0, kv.key.format.BLOCK) * PIECES + piece
        q = as_operand(_load_rows(query.main, rows, channels, DIM), SPEC.DTYPE)
        if kv.key.format.SCALES == "channel":
            q = (q * (channel_factors(kv.key.scale, head, channels, DIM) / peak)).to(SPEC.DTYPE)
        if kv.key.offset is not None:
            weighted = q.to(tl.float32)
            if kv.key.format.SCALES == "head" or kv.key.format.SCALES == "channel":
                weighted *= channel_factors(kv.key.offset, head, channels, DIM)
            shift += tl.sum(weighted, 1)[:, None]
        pieces += (q,)
    return Queries(pieces, rope, factor, rope_factor, shift)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, acc: tl.tensor | None) -> tl.tensor:
    """`tl.dot`, which for fp32 keeps fp32's precision."""
    PRECISION: tl.constexpr = "tf32x3" if a.dtype == tl.float32 else None
    return tl.dot(a, b, acc, input_precision=PRECISION)


@triton.jit
def _dequantized(
    scores: tl.tensor, key: Cache, shift: tl.tensor, source: Source, slots: Slots, batch: tl.tensor
) -> tl.tensor:
    if key.format.SCALES == "slot" or key.format.SCALES == "position":
        if key.offset is not None:
            scores += shift * token_factors(key.offset, source, slots, batch, key.format.SCALES)
        scores *= token_factors(key.scale, source, slots, batch, key.format.SCALES)
    elif key.offset is not None:
        scores += shift
    return scores


@triton.jit
def score(
    queries: Queries,
    keys: tl.tuple,
    kv: KeysAndValues,
    scoring: Scoring,
    source: Source,
    slots: Slots,
    batch: tl.tensor,
    SPEC: Spec,
) -> tl.tensor:
    """The logits, but for `queries.factor` if `scoring.SCALE_LATE`."""
    scores = product(queries.pieces[0], keys[0].T, None)
    for piece in tl.static_range(1, len(keys)):
        scores = product(queries.pieces[piece], keys[piece].T, scores)
    if scoring.ROPE != "none":
        rope = load_block(kv.rope, source, slots, SPEC)[0].T
    if scoring.ROPE == "scaled" and SPEC.BLOCK_M == 64 and SPEC.BLOCK_V > 256:
        # Two warpgroups share these rows. Triton splits a product between them only if it does not feed another.
        scores = tl.fma(product(queries.rope, rope, None), 1.0, scores)
    elif scoring.ROPE == "scaled":
        scores = product(queries.rope, rope, scores)
    scores = _dequantized(scores, kv.key, queries.shift, source, slots, batch)
    if not scoring.SCALE_LATE:
        scores *= queries.factor
    if scoring.ROPE == "apart":
        scores += product(queries.rope, rope, None) * queries.rope_factor
    if scoring.softcap is not None:  # cap * tanh(score / cap)
        cap = scoring.softcap * LOG2_E
        scores = cap - 2 * cap / (tl.exp2(scores * (2 / scoring.softcap)) + 1)
    return scores


@triton.jit
def _load_plane(view: View, extent: tl.tensor, rows: Rows, sight: Sight, positions: tl.tensor) -> tl.tensor:
    # Bounded by the tensor's width rather than by the length, which would rule out vector loads.
    starts = row_pointers(view, Rows(rows.batch, rows.head, sight.query, rows.kind))
    live = (rows.kind >= KEYLESS)[:, None] & (positions < extent)[None, :]
    return tl.load(starts[:, None] + positions.to(tl.int64)[None, :] * view.strides[3], mask=live, other=0.0)


@triton.jit
def _hide(scores: tl.tensor, flags: tl.tensor, MASK_HIDES: tl.constexpr) -> tl.tensor:
    return tl.where((flags != 0) == MASK_HIDES, -float("inf"), scores)


@triton.jit
def apply_planes(scores: tl.tensor, scoring: Scoring, rows: Rows, sight: Sight, positions: tl.tensor) -> tl.tensor:
    """Add the bias and apply the full mask."""
    if scoring.bias is not None:
        scores += _load_plane(scoring.bias, scoring.extent, rows, sight, positions).to(tl.float32) * LOG2_E
    if scoring.mask is not None:
        scores = _hide(scores, _load_plane(scoring.mask, scoring.extent, rows, sight, positions), scoring.MASK_HIDES)
    return scores


@interpreted_as(lambda value: value)
@triton.jit
def _pinned(value: tl.tensor) -> tl.tensor:
    """`value`, which the compiler may not compute outside the branch that asks for it."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.int32, is_pure=False, pack=1)


@triton.jit
def apply_band(scores: tl.tensor, band: Band, sight: Sight, first: tl.tensor) -> tl.tensor:
    """Hide the keys outside each row's range, in a block that starts at key `first`."""
    first = _pinned(first)  # else LLVM flattens the caller's branch, and every block pays for the mask
    column = tl.arange(0, scores.shape[1])[None, :]
    # Two bits of a column come from the lane. The rest is then a constant, and needs no register.
    column, first = column & ~6, first + (column & 6)
    visible = column < sight.high[:, None] - first
    if band.first is not None:
        visible &= column >= sight.low[:, None] - first
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def find_tree(scoring: Scoring, lengths: LengthTables, sequence: Sequence, index: tl.tensor, status: tl.tensor) -> Tree:
    """Locate the square that masks a sequence's last keys."""
    first_key = sequence.kv_len - sequence.query_len
    if len(scoring.tree.strides) == 3:
        start = index.to(tl.int64) * scoring.tree.strides[0]
        tree = Tree(start, scoring.tree.strides[1], first_key, tl.zeros((), tl.int1))
    else:
        start = tl.zeros((), tl.int64)
        for first in range(0, index, 256):
            earlier = first + tl.arange(0, 256)
            starts = start_of(lengths.query_starts, tl.minimum(earlier, index), lengths.ENDS_ONLY).to(tl.int64)
            counts = start_of(lengths.query_starts, tl.minimum(earlier + 1, index), lengths.ENDS_ONLY) - starts
            start += tl.sum(counts * counts)
        end = start + sequence.query_len.to(tl.int64) * sequence.query_len
        faulty = (start < 0) | (end > scoring.tree_size)
        report(status, _SHORT_TREE, index, end, faulty)
        tree = Tree(start * scoring.tree.strides[0], sequence.query_len * scoring.tree.strides[0], first_key, faulty)
    return tree


@triton.jit
def apply_tree(
    scores: tl.tensor, scoring: Scoring, tree: Tree, rows: Rows, query: tl.tensor, slots: Slots
) -> tl.tensor:
    column = slots.keys - tree.first_key
    live = (rows.kind >= KEYLESS)[:, None] & (is_live(slots) & (column >= 0) & ~tree.faulty)[None, :]
    starts = scoring.tree.data + tree.start + query.to(tl.int64) * tree.row_stride
    pointers = starts[:, None] + column[None, :] * scoring.tree.strides[len(scoring.tree.strides) - 1]
    return _hide(scores, tl.load(pointers, mask=live, other=0 if scoring.MASK_HIDES else 1), scoring.MASK_HIDES)
