"""Real ranks, whose programs run concurrently and are held back before each put, signal and wait in turn."""

import pytest
import torch
import torch.distributed as dist

from tests.serving.operators import OPERATORS, PROTOCOLS, opened
from tests.support.ranks import run_ranks
from tests.support.timing import AtEachStep
from triton_ascend_port.runtime.interpreter import executed_by

pytestmark = [pytest.mark.interpreter, pytest.mark.ranks]


def slow_in_turn(rank, world, device, names, stall):
    """Each rank is the slow one for a call. Nothing but the protocol keeps the others from starting the next."""
    held = set()
    for name in names:
        with opened(name, dist.group.WORLD) as operator:
            for slow in range(world):
                executor = AtEachStep(world * slow + rank, lambda at, slow=slow: at.stall(stall * (rank == slow)))
                with executed_by(executor):
                    operator.step(slow)
                held.update(function for step in executor.steps for function, _ in step if rank == slow)
            operator.step(world)
    return held


def test_each_protocol():
    held = set.union(*run_ranks(slow_in_turn, 2, torch.device("cpu"), PROTOCOLS, 0.02))
    assert {"store_tile", "_put_row", "signal", "credit", "keep_bits", "wait_until", "leave"} <= held


@pytest.mark.long
@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator_on_three_ranks(name):
    assert all("wait_until" in held for held in run_ranks(slow_in_turn, 3, torch.device("cpu"), [name], 0.1))
