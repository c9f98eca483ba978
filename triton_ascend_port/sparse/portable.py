"""The kernel in plain Triton, for the CPU and for a card that fails the self-check. It expands tiles to dense."""

import triton
import triton.language as tl

from .output import Output, store_tile
from .packing import BLOCK_WORDS, STEP, STRIP, VALUE_WORDS


@triton.jit(do_not_specialize=["m"])
def sparse_portable(
    x: tl.tensor,
    x_stride: tl.tensor,
    packed: tl.tensor,
    out: Output,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token_tiles, steps = tl.cdiv(m, TOKENS), tl.cdiv(k, STEP)
    token = tl.program_id(0) % token_tiles * TOKENS + tl.arange(0, TOKENS)
    row = tl.program_id(0) // token_tiles * ROWS + tl.arange(0, ROWS)

    # Where a block keeps each group of a row; the names are those of `packing`.
    g, fragment, h = (row % STRIP // 4)[:, None], (row // 2 % 2)[:, None], (row % 2)[:, None]
    group = tl.arange(0, STEP // 4)[None, :]
    half, c, t = group // 16, group // 8 % 2, group // 2 % 4
    block = packed + (row // STRIP).to(tl.int64)[:, None] * steps * BLOCK_WORDS
    values = block + (256 * fragment + 128 * half + 4 * (4 * g + t) + 2 * c + h)
    positions = block + (VALUE_WORDS + 4 * (4 * g + 2 * c + h) + 2 * fragment + half)
    value_shift, position_shift, is_row = 16 * (group % 2), 4 * (group % 8), (row < n)[:, None]

    column = tl.arange(0, STEP)[None, :]
    activations, is_token = x + token.to(tl.int64)[:, None] * x_stride + column, (token < m)[:, None]
    byte_shift = 8 * tl.arange(0, 4)[None, None, :]
    sums = tl.zeros([TOKENS, ROWS], tl.int32)
    for step in range(steps):
        pair = tl.load(values + step * BLOCK_WORDS, is_row, 0) >> value_shift
        nibble = tl.load(positions + step * BLOCK_WORDS, is_row, 0) >> position_shift
        word = (pair & 255) << 8 * (nibble & 3) | (pair >> 8 & 255) << 2 * (nibble & 12)
        dense = (word[:, :, None] >> byte_shift).to(tl.int8).reshape(ROWS, STEP)
        tile = tl.load(activations + step * STEP, is_token & (column < k - step * STEP), 0)
        sums = tl.dot(tile, dense.T, sums, out_dtype=tl.int32)
    store_tile(sums, token, row, out, m, n)
