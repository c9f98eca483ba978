"""What the plans of all collectives share: blocks to copy in, and lengths that cause no compile."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..runtime import next_power_of_2, round_up

COPY_WARPS = 8  # of a kernel with no matmul in it
# Such a kernel has an SM to itself. Unless it is told so, ptxas spills to make room for a second program.
COPY_OPTIONS = {"num_warps": COPY_WARPS, "maxnreg": 255}

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size, for copying any dtype

_ZERO, _ONES = tl.constexpr(0), tl.constexpr(-1)


class Block(NamedTuple):
    ROWS: tl.constexpr
    COLS: tl.constexpr


def block_of(elements: int, columns: int, widest: int) -> Block:
    """A block of about `elements` for rows of `columns`, at most `widest` across."""
    cols = min(next_power_of_2(max(columns, 16)), widest)
    return Block(tl.constexpr(max(elements // cols, 1)), tl.constexpr(cols))


def blank_of(dtype: torch.dtype) -> tl.constexpr:
    """The bits that a fault leaves: all ones is a NaN in every float."""
    return _ONES if dtype.is_floating_point else _ZERO


def pitch_of(columns: int) -> int:
    """The elements from one row to the next in a window, where every row is aligned."""
    return round_up(columns, 16)


def fold(shape: tuple[int, int]) -> tuple[tuple[int, int], ...]:
    """The matrices that a matrix travels as when its rows mean nothing: itself, unless it is very narrow or wide."""
    elements = shape[0] * shape[1]
    if 256 <= shape[1] <= 16384:
        return (shape,)
    if elements <= 16384:
        return ((min(elements, 1), elements),)
    rows, rest = divmod(elements, 4096)
    return ((rows, 4096), (1, rest)) if rest else ((rows, 4096),)


def cut(tensor: torch.Tensor, pieces: tuple[tuple[int, int], ...]) -> list[torch.Tensor]:
    """`tensor` as the matrices that `fold` gave."""
    if len(pieces) == 1:
        return [tensor if tensor.shape == pieces[0] else tensor.reshape(pieces[0])]
    parts = tensor.reshape(-1).split([rows * columns for rows, columns in pieces])
    return [part.view(piece) for part, piece in zip(parts, pieces, strict=True)]


def veil[Lengths: tuple](lengths: Lengths) -> Lengths:
    return type(lengths)(*(veil_length(length) for length in lengths))  # type: ignore[arg-type]


def veil_length(length: int) -> int:
    """Make a length odd and above 1.

    Triton compiles anew for a 1 or a multiple of 16, and ignores `do_not_specialize` inside a tuple.
    """
    return 2 * length + 3


@triton.jit
def unveil(length: tl.tensor) -> tl.tensor:
    return (length >> 1) - 1
