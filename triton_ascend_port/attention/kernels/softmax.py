"""The online softmax, and the merging of two of its results."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...gemm.quantized import round_like_int8
from .arguments import Cache, Scoring, Spec
from .cache import Slots, Source, channel_factors, token_factors
from .scores import LOG2_E, product

# A maximum starts here and not at -inf, so that a row with every key hidden never computes inf - inf.
FLOOR = tl.constexpr(-3.0e38)


class Softmax(NamedTuple):
    row_max: tl.tensor  # of the base-2 logits
    sums: tl.tensor  # of the weights: in one column, or in one for each key of a block where warps share a row
    unit: tl.tensor  # in fp16 with a scale for each value: the largest scaled weight, in which the rest is counted
    shift: tl.tensor  # what the values' per-token offsets add to every channel
    pieces: tl.tuple  # the weighted sum of the stored values, cut as they are


@triton.jit
def start_softmax(value: Cache, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> Softmax:
    pieces: tl.tuple = ()
    for _ in tl.static_range(value.format.PIECES):
        pieces += (tl.zeros((BLOCK_M, value.format.BLOCK), tl.float32),)
    zeros = tl.zeros((BLOCK_M,), tl.float32)
    sums = tl.zeros((BLOCK_M, BLOCK_N if BLOCK_M < 64 else 1), tl.float32)
    return Softmax(tl.full((BLOCK_M,), FLOOR, tl.float32), sums, zeros + 1e-30, zeros, pieces)


@triton.jit
def update_softmax(
    state: Softmax,
    scores: tl.tensor,
    factor: tl.tensor,
    values: tl.tuple,
    value: Cache,
    scoring: Scoring,
    source: Source,
    slots: Slots,
    batch: tl.tensor,
) -> Softmax:
    if scoring.SCALE_LATE:
        row_max = tl.maximum(state.row_max, tl.max(scores, 1) * factor)
        weights = tl.exp2(scores * factor - row_max[:, None])
    else:
        row_max = tl.maximum(state.row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - row_max[:, None])
    decay = tl.exp2(state.row_max - row_max)
    if state.sums.shape[1] == 1:
        sums = state.sums * decay[:, None] + tl.sum(weights, 1, keep_dims=True)
    else:
        sums = state.sums * decay[:, None] + weights

    if scoring.probability_scale is not None:
        weights = round_like_int8(weights * tl.load(scoring.probability_scale).to(tl.float32))
    unit, shift = state.unit, state.shift
    if value.format.SCALES == "slot" or value.format.SCALES == "position":
        weights *= token_factors(value.scale, source, slots, batch, value.format.SCALES)
        if values[0].dtype == tl.float16:  # in which a small weight times a small scale would underflow
            unit = tl.maximum(tl.maximum(state.unit * decay, tl.max(tl.abs(weights), 1)), 1e-30)
            weights *= (1 / unit)[:, None]
            decay = state.unit * decay / unit
        if value.offset is not None:
            offsets = token_factors(value.offset, source, slots, batch, value.format.SCALES)
            shift = shift * decay + tl.sum(weights.to(values[0].dtype) * offsets, 1)

    weights = weights.to(values[0].dtype)
    pieces: tl.tuple = ()
    for piece in tl.static_range(len(values)):
        pieces += (product(weights, values[piece], state.pieces[piece] * decay[:, None]),)
    return Softmax(row_max, sums, unit, shift, pieces)


@triton.jit
def end_softmax(state: Softmax, value: Cache, head: tl.tensor, SPEC: Spec) -> tl.tuple:
    """The normalised output and the natural log-sum-exp: 0 and -inf for a row that saw nothing."""
    row_sum = tl.sum(state.sums, 1)
    if len(state.pieces) == 1:
        out = state.pieces[0]
    elif len(state.pieces) == 2:
        out = tl.interleave(state.pieces[0], state.pieces[1])
    else:
        even, odd = tl.interleave(state.pieces[0], state.pieces[2]), tl.interleave(state.pieces[1], state.pieces[3])
        out = tl.interleave(even, odd)

    if value.format.SCALES == "head" or value.format.SCALES == "channel":
        channels = tl.arange(0, SPEC.BLOCK_V)
        if value.offset is not None:
            out += row_sum[:, None] * channel_factors(value.offset, head, channels, SPEC.VALUE_DIM)
        out *= channel_factors(value.scale, head, channels, SPEC.VALUE_DIM)
    elif value.scale is not None:
        if value.offset is not None:
            out += state.shift[:, None]
        if tl.float16 == SPEC.DTYPE:
            out *= state.unit[:, None]
    return normalized(out, row_sum), (state.row_max + tl.log2(row_sum)) * (1 / LOG2_E)


@triton.jit
def normalized(weighted: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.where((total == 0)[:, None], 0.0, weighted * (1 / total)[:, None])


@triton.jit
def combine(out: tl.tensor, lse: tl.tensor, other_out: tl.tensor, other_lse: tl.tensor) -> tl.tuple:
    """Attention over two sets of keys, from attention over each. A NaN in either spreads to the result."""
    top = tl.maximum(tl.maximum(lse, other_lse), FLOOR)
    weight, other_weight = tl.exp(lse - top), tl.exp(other_lse - top)
    total = weight + other_weight
    return normalized(out * weight[:, None] + other_out * other_weight[:, None], total), top + tl.log(total)
