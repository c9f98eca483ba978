"""The sum over ranks, and what becomes of it: a store, or an add and an RMSNorm."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..gemm.operands import Matrix, Span, Vector, as_matrix, as_vector, load_tile, load_vector, span, store_tile
from ..gemm.quantized import round_to_int8
from ..runtime import cdiv, launch
from .blocks import COPY_WARPS, Block, block_of

_WIDEST_ROW = 8192  # that a norm keeps in registers; a wider one is read twice


class Finish(NamedTuple):
    out: Matrix
    residual: Matrix | None = None  # added to the rounded sum
    gamma: Vector | None = None
    normed: Matrix | None = None
    eps: tl.tensor = 0.0
    partial_scale: Vector | None = None  # [N]: partial sums travel as int8 multiples of this
    sum_scale: Vector | None = None  # and their sum as multiples of this


class Stack(NamedTuple):
    """Equal matrices, one for each rank."""

    data: tl.tensor
    rank_stride: tl.tensor
    row_stride: tl.tensor
    readable: tl.tensor  # columns; more than N where that keeps loads aligned


def as_finish(
    out: torch.Tensor,
    residual: torch.Tensor | None = None,
    gamma: torch.Tensor | None = None,
    normed: torch.Tensor | None = None,
    eps: float = 0.0,
    partial_scale: torch.Tensor | None = None,
    sum_scale: torch.Tensor | None = None,
) -> Finish:
    return Finish(
        as_matrix(out),
        None if residual is None else as_matrix(residual),
        as_vector(gamma),
        None if normed is None else as_matrix(normed),
        eps,
        as_vector(partial_scale),
        as_vector(sum_scale),
    )


def norm_block(columns: int) -> Block:
    return block_of(4096, columns, _WIDEST_ROW)


def sum_stack(partials: torch.Tensor, finish: Finish, fault: torch.Tensor | None = None, summed: bool = False) -> None:
    """Sum a plain `[ranks, M, N]` tensor with contiguous rows into `finish`, with the bits of the collectives.

    The results are NaN if the word `fault` is set. With `summed`, the stack's one matrix is a sum as it travels.
    """
    ranks, m, n = partials.shape
    assert n <= 1 or partials.stride(2) == 1
    block = block_of(4096, n, 2048) if finish.gamma is None else norm_block(n)
    grid = (cdiv(m, block.ROWS.value) * cdiv(n, block.COLS.value if finish.gamma is None else max(n, 1)),)
    stack, wide = Stack(partials, partials.stride(0), partials.stride(1), n), n > block.COLS.value
    arguments = stack, finish, fault, m, n, 0 if summed else ranks, block, wide
    launch(_sum_kernel, grid, partials.device, *arguments, num_warps=COPY_WARPS)


@triton.jit
def to_wire(partial: tl.tensor, finish: Finish, cols: Span) -> tl.tensor:
    if finish.partial_scale is None:
        return partial
    else:
        # One correction rounds the quotient as a division would, at a tenth of the cost. The clamp keeps it finite.
        scale = tl.where(cols.inside, load_vector(finish.partial_scale, cols).to(tl.float32), 1.0)[None, :]
        value, inverse = partial.to(tl.float32), 1.0 / scale
        quotient = tl.clamp(value * inverse, -256.0, 256.0)
        return _to_int8(tl.fma(tl.fma(-quotient, scale, value), inverse, quotient))


@triton.jit
def sum_ranks(
    stack: Stack,
    finish: Finish,
    rows: Span,
    first_col: tl.tensor,
    n: tl.tensor,
    RANKS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """A block of the sum as it travels: added in fp32 in rank order, and rounded once. `RANKS == 0` reads a sum."""
    cols = span(first_col, stack.readable, COLS)
    at = stack.data + rows.at[:, None] * stack.row_stride + cols.at[None, :]
    mask = rows.inside[:, None] & cols.inside[None, :]
    first = tl.load(at, mask, 0.0)
    if RANKS == 0:
        return first
    else:
        total = first.to(tl.float32)
        for rank in tl.static_range(1, RANKS):
            total += tl.load(at + rank * tl.cast(stack.rank_stride, tl.int64), mask, 0.0).to(tl.float32)
        if finish.sum_scale is None:
            return total.to(first.dtype)
        else:
            real = span(first_col, n, COLS)
            old, new = load_vector(finish.partial_scale, real), load_vector(finish.sum_scale, real)
            return _to_int8(total * tl.div_rn(old.to(tl.float32), tl.where(real.inside, new.to(tl.float32), 1.0)))


@triton.jit
def blocks_across(finish: Finish, n: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """How many calls of `deliver` a row takes."""
    if finish.gamma is None:
        return tl.cdiv(n, BLOCK.COLS)
    else:
        return 1


@triton.jit
def deliver(
    stack: Stack,
    finish: Finish,
    rows: Span,
    shift: tl.tensor,
    across: tl.tensor,
    n: tl.tensor,
    ok: tl.tensor,
    RANKS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Sum block `across` of the stack's `rows` into the outputs, `shift` rows further down. NaN unless `ok`."""
    out_rows = Span(rows.at + shift, rows.inside)
    if finish.gamma is None:
        value = _value(stack, finish, rows, out_rows, across * COLS, n, ok, RANKS, COLS)
        store_tile(finish.out, out_rows, span(across * COLS, n, COLS), value)
    elif WIDE:
        squares = tl.zeros(rows.at.shape, tl.float32)
        for col in range(0, n, COLS):
            squares += _sum_of_squares(_value(stack, finish, rows, out_rows, col, n, ok, RANKS, COLS))
        for col in range(0, n, COLS):
            value = _value(stack, finish, rows, out_rows, col, n, ok, RANKS, COLS)
            cols = span(col, n, COLS)
            _store_normed(finish, out_rows, cols, value, squares, load_vector(finish.gamma, cols), n)
    else:
        cols = span(0, n, COLS)
        gamma = load_vector(finish.gamma, cols)
        value = _value(stack, finish, rows, out_rows, 0, n, ok, RANKS, COLS)
        _store_normed(finish, out_rows, cols, value, _sum_of_squares(value), gamma, n)


@triton.jit
def _value(
    stack: Stack,
    finish: Finish,
    rows: Span,
    out_rows: Span,
    first_col: tl.tensor,
    n: tl.tensor,
    ok: tl.tensor,
    RANKS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """The rounded sum plus the residual, in fp32."""
    cols = span(first_col, n, COLS)
    if finish.residual is not None:
        residual = load_tile(finish.residual, out_rows, cols)
    value = sum_ranks(stack, finish, rows, first_col, n, RANKS, COLS).to(tl.float32)
    if finish.sum_scale is not None:
        value *= load_vector(finish.sum_scale, cols).to(tl.float32)[None, :]
    if finish.residual is not None:
        value = tl.where(cols.inside[None, :], value + residual.to(tl.float32), 0.0)
    return tl.where(ok, value, float("nan"))


@triton.jit
def _store_normed(
    finish: Finish, rows: Span, cols: Span, value: tl.tensor, squares: tl.tensor, gamma: tl.tensor, n: tl.tensor
) -> None:
    inverse = tl.rsqrt(squares / n + finish.eps)
    tl.debug_barrier()  # `out` may be the residual, which another thread may not have read yet
    store_tile(finish.out, rows, cols, value)
    scaled = (value * inverse[:, None]).to(finish.out.data.dtype.element_ty)
    store_tile(finish.normed, rows, cols, scaled.to(tl.float32) * gamma.to(tl.float32)[None, :])


@triton.jit
def _sum_of_squares(value: tl.tensor) -> tl.tensor:
    """Of each row, by a fixed tree of pairs.

    The order of a plain `tl.sum` follows the layout, which follows a rank's alignment and its matmul's warps. This
    tree adds a thread's eight neighbours, then halves, and so costs the usual layout little.
    """
    ROWS: tl.constexpr = value.shape[0]
    even, odd = tl.split(tl.reshape(value, (ROWS, value.shape[1] // 2, 2)))
    total = tl.fma(even, even, odd * odd)
    for _ in tl.static_range(2):
        total = tl.sum(tl.reshape(total, (ROWS, total.shape[1] // 2, 2)), 2)
    for _ in tl.static_range(10):
        if total.shape[1] > 1:
            total = tl.sum(tl.reshape(total, (ROWS, 2, total.shape[1] // 2)), 1)
    return tl.reshape(total, (ROWS,))


@triton.jit
def _to_int8(value: tl.tensor) -> tl.tensor:
    return round_to_int8(value.to(tl.float16).to(tl.float32))  # Ascend's cast goes through fp16


@triton.jit(do_not_specialize=["m"])
def _sum_kernel(
    stack: Stack,
    finish: Finish,
    fault: tl.tensor | None,
    m: tl.tensor,
    n: tl.tensor,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    across = blocks_across(finish, n, BLOCK)
    rows = span(tl.program_id(0) // across * BLOCK.ROWS, m, BLOCK.ROWS)
    ok = True if fault is None else tl.load(fault) == 0
    deliver(stack, finish, rows, 0, tl.program_id(0) % across, n, ok, RANKS, BLOCK.COLS, WIDE)
