"""What the four legs share: how a program holds a row, and how many programs move rows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..runtime import describe, next_power_of_2


class RowPlan(NamedTuple):
    block: int  # a program holds a whole row in registers
    warps: int
    programs: int


def plan_rows(hidden: int, device: torch.device, warps_per_sm: int) -> RowPlan:
    """A thread holds 32 elements. `warps_per_sm` is what the kernel's registers allow, so that the grid is one wave."""
    sm_count = describe(device).sm_count
    block = next_power_of_2(hidden)
    warps = min(max(block // 1024, 1), 16)
    return RowPlan(block, warps, sm_count * min(max(warps_per_sm // warps, 1), 6))


@triton.jit
def lane_of(block: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """`block[lane]` of a 1-D block of integers."""
    return tl.sum(tl.where(tl.arange(0, block.shape[0]) == lane, block, 0))


@triton.jit
def scalar(given: tl.tensor) -> tl.tensor:
    """An integer that was passed by value, or in a tensor."""
    if given.dtype.is_ptr():
        return tl.load(given)
    else:
        return given


@triton.jit
def within(value: tl.tensor, count: tl.tensor) -> tl.tensor:
    return (value >= 0) & (value < count)
