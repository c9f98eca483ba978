"""How tensors reach a matmul kernel, and how a tile addresses them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Matrix(NamedTuple):
    """A 2-D tensor with any strides. Activations are `[M, K]` and weights `[N, K]`."""

    data: tl.tensor
    row_stride: tl.tensor
    col_stride: tl.tensor


class Vector(NamedTuple):
    data: tl.tensor
    stride: tl.tensor  # 0 repeats one value


class Span(NamedTuple):
    """A tile's rows or columns. They need not be consecutive."""

    at: tl.tensor  # int64 [BLOCK]
    inside: tl.tensor  # [BLOCK]; nothing is read or written where this is false


class Corner(NamedTuple):
    """Where a tile of consecutive rows starts, for tensor descriptors. `layer` picks one of a stack of x."""

    layer: tl.tensor
    row: tl.tensor
    col: tl.tensor


def as_matrix(tensor: torch.Tensor) -> Matrix:
    """The last two axes of `tensor`."""
    strides = tensor.stride()
    return Matrix(tensor, strides[-2], strides[-1])


def as_vector(tensor: torch.Tensor | None) -> Vector | None:
    """The last axis of `tensor`. A single value stands for any number of them."""
    if tensor is None:
        return None
    return Vector(tensor, 0 if tensor.numel() == 1 else tensor.stride(-1))


@triton.jit
def span(start: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr) -> Span:
    """`BLOCK` consecutive indices from `start`, of which those below `end` exist."""
    at = start + tl.arange(0, BLOCK)
    return Span(at.to(tl.int64), at < end)


@triton.jit
def load_tile(matrix: Matrix, rows: Span, cols: Span, outside: tl.tensor = 0.0) -> tl.tensor:
    """`matrix[rows, cols]`."""
    return tl.load(_pointers(matrix, rows, cols), rows.inside[:, None] & cols.inside[None, :], outside)


@triton.jit
def store_tile(matrix: Matrix, rows: Span, cols: Span, tile: tl.tensor) -> None:
    """`matrix[rows, cols] = tile`, rounded to the matrix's dtype."""
    tile = tile.to(matrix.data.dtype.element_ty)
    tl.store(_pointers(matrix, rows, cols), tile, rows.inside[:, None] & cols.inside[None, :])


@triton.jit
def load_vector(vector: Vector, entries: Span, start: tl.tensor = 0) -> tl.tensor:
    """`vector[entries]`, zero outside. `start` is in elements of memory, and picks one of a stack of vectors."""
    return tl.load(vector.data + start + entries.at * vector.stride, entries.inside, 0)


@triton.jit
def _pointers(matrix: Matrix, rows: Span, cols: Span) -> tl.tensor:
    return matrix.data + rows.at[:, None] * matrix.row_stride + cols.at[None, :] * matrix.col_stride


def in_words(data: torch.Tensor) -> bool:
    """Whether a tensor of bytes can be viewed as 16-bit words along its last axis."""
    counts = data.shape[-1], data.storage_offset(), *data.stride()[:-1]
    return data.stride(-1) == 1 and not any(count % 2 for count in counts)
