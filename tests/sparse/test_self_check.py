"""The self-check, with the PTX model standing in for a GPU."""

import pytest
import torch

from triton_ascend_port import SparseWeight
from triton_ascend_port.runtime import CARDS, describe
from triton_ascend_port.sparse import self_check as module
from triton_ascend_port.sparse.plan import plan_matmul, sparse_kernels
from triton_ascend_port.sparse.self_check import self_check, usable_kernels

from .ptx_model import modelled

CPU, H100 = torch.device("cpu"), CARDS[90]


@pytest.mark.compiles
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("arch", "kernels"), [(90, {"mma", "wgmma"}), pytest.param(80, {"mma"}, marks=pytest.mark.long)]
)
def test_sound_kernels_pass_in_silence(arch, kernels):
    with modelled(CARDS[arch]) as runs:
        assert self_check(CPU, CARDS[arch]) == kernels
    assert len(runs) == len(kernels)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("broken", "old", "new", "symptom"),
    [("wgmma", "word16, 0, 1", "word17, 0, 1", "results are wrong"), ("mma", "mma.sp::", "unknown.", "lacks unknown")],
)
def test_a_wrong_or_failing_kernel_is_reported_and_left_out(broken, old, new, symptom):
    with (
        modelled(edit=lambda ptx: ptx.replace(old, new)),
        pytest.warns(RuntimeWarning, match=f"sparse {broken} kernel failed its self-check on H100.*{symptom}"),
    ):
        usable = self_check(CPU, H100)
    assert usable == {"mma", "wgmma"} - {broken}
    assert {plan_matmul(m, 4096, 4096, H100, usable).kernel for m in (1, 64, 4096)} == usable


def test_with_no_sound_kernel_the_portable_one_runs():
    assert {plan_matmul(m, 4096, 4096, H100, frozenset()).kernel for m in (1, 4096)} == {"portable"}


def test_each_gpu_is_checked_once_and_the_cpu_never(monkeypatch):
    checked = []
    monkeypatch.setattr(module, "_verdicts", {})
    monkeypatch.setattr(module, "describe", lambda device: H100)
    monkeypatch.setattr(module, "self_check", lambda device, card: checked.append(device) or frozenset({"mma"}))
    gpus = [torch.device("cuda", index) for index in (0, 1)]
    assert [usable_kernels(device) for device in (*gpus, CPU, *gpus)] == [{"mma"}, {"mma"}, set(), {"mma"}, {"mma"}]
    assert checked == gpus


def test_a_weight_brings_the_check_to_its_device(device, monkeypatch):
    monkeypatch.setattr(module, "_verdicts", {})
    SparseWeight.zeros((4, 4), "cpu").to(device)
    assert module._verdicts[device] == sparse_kernels(describe(device))
