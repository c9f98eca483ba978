"""The dense main loop."""

import triton
import triton.language as tl

from .operands import Matrix, Span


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
) -> tl.tensor:
    """`x[rows, k_start:k_end] @ w[cols, k_start:k_end].T` in ascending K: int32 for int8 operands, otherwise fp32.

    `k_start` is a multiple of `TILES.K`. `x_start` and `w_start` are int64 offsets in elements, which pick one of a
    stack of matrices.
    """
    depth = tl.arange(0, TILES.K)
    first = (k_start + depth).to(tl.int64)
    x_at = x.data + x_start + rows.at[:, None] * x.row_stride + first[None, :] * x.col_stride
    w_at = w.data + w_start + cols.at[:, None] * w.row_stride + first[None, :] * w.col_stride
    acc = _zeros(tl.int32 if x.data.dtype.element_ty == tl.int8 else tl.float32, TILES)
    for k in range(k_start, k_end, TILES.K):
        x_tile = _load_step(x_at, rows.inside, depth < k_end - k, TILES)
        w_tile = _load_step(w_at, cols.inside, depth < k_end - k, TILES)
        if TILES.TRANSPOSED:
            acc = tl.dot(w_tile, x_tile.T, acc, out_dtype=acc.dtype)
        else:
            acc = tl.dot(x_tile, w_tile.T, acc, out_dtype=acc.dtype)
        x_at += TILES.K * tl.cast(x.col_stride, tl.int64)
        w_at += TILES.K * tl.cast(w.col_stride, tl.int64)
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
def _load_step(at: tl.tensor, inside: tl.tensor, within_k: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    if TILES.EVEN_K:
        return tl.load(at, inside[:, None], 0.0)
    else:
        return tl.load(at, inside[:, None] & within_k[None, :], 0.0)
