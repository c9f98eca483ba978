"""A call takes all its memory before its first round, so that running out is a refusal and not a fault."""

import itertools
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode

import triton_ascend_port as tap
from triton_ascend_port.runtime import CARDS, assume
from triton_ascend_port.runtime.launcher import diverted
from triton_ascend_port.symmetric import LocalRank, window_of

pytestmark = pytest.mark.interpreter

TURNS = tap.Reduction(turns=8)


class LimitedMemory(TorchFunctionMode):
    def __init__(self, allocations):
        super().__init__()
        self.left = allocations

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = [arg.untyped_storage() for arg in args if isinstance(arg, torch.Tensor)]
        if isinstance(result, torch.Tensor) and not result.is_meta and result.untyped_storage() not in given:
            self.left -= 1
            if self.left < 0:
                raise torch.OutOfMemoryError
        return result


@pytest.mark.parametrize(
    ("collective", "m", "k", "sparse"),
    [
        (partial(tap.all_gather_matmul, mode="serial"), 4, 8192, False),  # K is split
        (partial(tap.matmul_all_reduce, mode="serial"), 4, 8192, False),
        (tap.all_gather_matmul, 4, 8192, False),
        (tap.all_gather_matmul, 4, 8190, True),  # and rows are copied to align them
        (tap.all_gather_matmul, 256, 1022, True),
        (partial(tap.matmul_all_reduce, reduction=TURNS, addend=torch.zeros(24, 64).bfloat16()), 24, 8190, True),
        (partial(tap.matmul_reduce_scatter, reduction=TURNS), 24, 8192, True),
    ],
)
def test_running_out_at_any_allocation_is_a_refusal(collective, m, k, sparse):
    group, x, weight = LocalRank(1, 4), torch.zeros(m, k, dtype=torch.int8), torch.zeros(64, k, dtype=torch.int8)
    weight = tap.SparseWeight.from_dense(weight) if sparse else weight
    tap.prepare(group, device="cpu")
    for allocations in itertools.count():
        launches = []
        with diverted(lambda kernel, *_, names=launches: names.append(kernel.__name__)), assume(CARDS[90]):
            try:
                with LimitedMemory(allocations):
                    collective(x, weight, group)
                break
            except torch.OutOfMemoryError:
                assert not {"gather_kernel", "reduce_kernel"} & set(launches)
                assert launches[-1] == "_refuse_kernel"
    assert allocations >= 2
    window_of(group).check()
    tap.release(group)
