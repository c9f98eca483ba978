"""The dense main loop."""

# Which arguments are None follows from constants that mypy cannot see.
# mypy: disable-error-code="union-attr"

import triton
import triton.language as tl

from .decoders import Decoder, decode, load_factors, word_order
from .operands import Corner, Matrix, Span


@triton.jit
def multiply_tile(
    x: Matrix,
    w: Matrix,
    rows: Span,
    cols: Span,
    k_start: tl.tensor,
    k_end: tl.tensor,
    TILES: tl.constexpr,
    x_start: tl.tensor = 0,
    w_start: tl.tensor = 0,
    decoder: Decoder | None = None,
    w_rows: Span | None = None,
    x_box: tl.tensor | None = None,
    w_box: tl.tensor | None = None,
    corner: Corner | None = None,
) -> tl.tensor:
    """`x[rows, k_start:k_end] @ w[cols, k_start:k_end].T` in ascending K: int32 for int8 operands, otherwise fp32.

    `k_start` is a multiple of `TILES.K`, and below `k_end` unless K is 0.
    `x_start` and `w_start` are int64 offsets in elements, which pick one of a
    stack of matrices. With a `decoder`, `w` holds codes, and `w_rows` are the rows of `w` that hold `cols`. With
    the tensor descriptors `x_box` and `w_box`, TMA loads both operands from `corner`.
    """
    DTYPE: tl.constexpr = x.data.dtype.element_ty
    WORDS: tl.constexpr = w.data.dtype.element_ty.is_int16()
    PACKED: tl.constexpr = (2 if TILES.DECODED and decoder.FORMAT == "int4" else 1) * (2 if WORDS else 1)
    if not TILES.DECODED:
        w_rows = cols
    else:
        scale = load_factors(decoder.scale, cols, k_start, k_end, decoder.GROUP, TILES.K)
        offset = None
        if decoder.offset is not None:
            offset = load_factors(decoder.offset, cols, k_start, k_end, decoder.GROUP, TILES.K)
    if x_box is None:
        x_at = _first_step(x, x_start, rows, k_start, TILES.K)
        w_at = _first_step(w, w_start, w_rows, k_start // PACKED, TILES.K // PACKED)

    acc = _zeros(tl.int32 if DTYPE.is_int8() else tl.float32, TILES)
    # Always one step, masked if K is 0. Where the loop may be skipped, ptxas serialises every `wgmma` in it.
    stop = tl.maximum(k_end, k_start + 1)
    tl.assume(stop > k_start)
    for k in range(k_start, stop, TILES.K):
        if x_box is None:
            x_tile = _load_step(x_at, rows, k_end - k, TILES)
            w_tile = _load_step(w_at, w_rows, (k_end - k) // PACKED, TILES)
            x_at += TILES.K * tl.cast(x.col_stride, tl.int64)
            w_at += TILES.K // PACKED * tl.cast(w.col_stride, tl.int64)
        else:
            x_tile = x_box.load([corner.layer, corner.row, k]).reshape(TILES.M, TILES.K)
            w_tile = w_box.load([corner.col, k])
        if TILES.DECODED:
            w_tile = decode(w_tile, decoder, scale, offset, DTYPE)
        if WORDS:
            x_tile = word_order(x_tile, PACKED)
        if TILES.TRANSPOSED:
            acc = tl.dot(w_tile, x_tile.T, acc, out_dtype=acc.dtype)
        else:
            acc = tl.dot(x_tile, w_tile.T, acc, out_dtype=acc.dtype)
        if TILES.DECODED:
            # A step ahead, because loads this narrow are not pipelined; and past the fence that a reordered x needs.
            if decoder.GROUP != 0:
                scale = load_factors(decoder.scale, cols, k + TILES.K, k_end, decoder.GROUP, TILES.K)
                if decoder.offset is not None:
                    offset = load_factors(decoder.offset, cols, k + TILES.K, k_end, decoder.GROUP, TILES.K)
    if TILES.TRANSPOSED:
        acc = acc.T
    return acc


@triton.jit
def _zeros(DTYPE: tl.constexpr, TILES: tl.constexpr) -> tl.tensor:
    if TILES.TRANSPOSED:
        return tl.zeros((TILES.N, TILES.M), DTYPE)
    else:
        return tl.zeros((TILES.M, TILES.N), DTYPE)


@triton.jit
def _first_step(matrix: Matrix, start: tl.tensor, rows: Span, k: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    depth = (k + tl.arange(0, DEPTH)).to(tl.int64)
    return matrix.data + start + rows.at[:, None] * matrix.row_stride + depth[None, :] * matrix.col_stride


@triton.jit
def _load_step(at: tl.tensor, rows: Span, remaining: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    if TILES.EVEN_K:
        return tl.load(at, rows.inside[:, None], 0.0)
    else:
        return tl.load(at, rows.inside[:, None] & (tl.arange(0, at.shape[1]) < remaining)[None, :], 0.0)
