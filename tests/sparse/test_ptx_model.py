"""Evidence that the model deserves trust: it agrees with outside code, and it catches planted bugs."""

import re

import pytest
import torch
import triton
import triton.language as tl
from torch.sparse._semi_structured_conversions import sparse_semi_structured_from_dense_cutlass
from triton.tools.tensor_descriptor import TensorDescriptor

import triton_ascend_port as tap
from triton_ascend_port.runtime import CARDS, capture, launch
from triton_ascend_port.sparse.launching import launch_plan
from triton_ascend_port.sparse.plan import Plan

from .problems import random_int8, random_sparse
from .ptx_model import Fault, modelled, run

pytestmark = pytest.mark.compiles

MMA = Plan("mma", tokens=8, rows=32, warps=4, splits=3, k_warps=4)
WGMMA = Plan("wgmma", tokens=32, rows=128, warps=4, splits=2, stages=2)


@triton.jit
def dense_kernel(left, right, out):
    product = tl.dot(left.load([0, 0]), right.load([0, 0]).T)
    tl.store(out + tl.arange(0, 64)[:, None] * 32 + tl.arange(0, 32)[None, :], product)


def test_it_reproduces_tritons_own_dense_wgmma():
    """That pins its swizzle, matrix descriptors and accumulator layout to code that is known to work."""
    left, right, out = random_int8(64, 128), random_int8(32, 128), torch.empty(64, 32, dtype=torch.int32)
    with capture(90) as launches:
        boxes = (TensorDescriptor.from_tensor(each, list(each.shape)) for each in (left, right))
        launch(dense_kernel, (1,), out.device, *boxes, out)
    assert "wgmma.mma_async" in launches[0].binary.ptx
    run(launches[0])
    assert torch.equal(out, left.int() @ right.int().T)


def test_the_packer_agrees_with_torchs_metadata_for_cutlass():
    dense = tap.prune_2_4(torch.randint(1, 128, (32, 128), dtype=torch.int8))
    by_fragment = dense.view(8, 2, 2, 128).permute(1, 2, 0, 3).reshape(32, 128)  # the instruction's order of rows
    theirs = sparse_semi_structured_from_dense_cutlass(by_fragment)[1].view(2, 2, 32)  # half, fragment, lane
    ours = tap.SparseWeight.from_dense(dense).packed[0, 0, 512:].view(32, 2, 2)
    assert torch.equal(ours.permute(2, 1, 0), theirs)


def outcome(plan, edit=lambda ptx: ptx, damage=lambda packed: None):
    """What goes wrong under the first schedule that shows anything."""
    x, dense = random_int8(plan.tokens - 3, 1536), random_sparse(plan.rows, 1536)
    packed = tap.SparseWeight.from_dense(dense).packed
    damage(packed)
    for seed in range(40 if plan.kernel == "mma" else 6):
        sums = torch.empty(len(x), plan.rows, dtype=torch.int32)
        try:
            with modelled(edit=edit, seed=seed):
                launch_plan(plan, CARDS[90], x, packed, sums, None, None, None, None)
        except Fault as fault:
            return str(fault)
        if not torch.equal(sums, x.int() @ dense.int().T):
            return "wrong sums"
    return "right"


def replacing(pattern, replacement):
    def edit(ptx):
        edited, count = re.subn(pattern, replacement, ptx, flags=re.S)
        assert count, f"{pattern} is not in the PTX"
        return edited

    return edit


def without_barriers(found):
    return re.sub(r"bar(rier)?\.sync[^;]*;", "", found[1]) + found[2]


RACE = "wrong sums|changed in flight|metadata|too many arrivals|deadlock"
BUGS = {
    "64-byte swizzle": (WGMMA, r"\b4611\d{15}\b", lambda found: str(int(found[0]) + 2**62), "wrong sums"),
    "second half not advanced": (WGMMA, r"(add.s64 later, \S+) 4;", r"\1 0;", "wrong sums"),
    "MMAs left in flight": (WGMMA, r"wait_group.sync.aligned 0", "wait_group.sync.aligned 1", "changed in flight"),
    "stage released early": (WGMMA, r"(mbarrier.init\S+ \S+) [^;]+", r"\1 1", RACE),
    "no waits": (WGMMA, r"mbarrier.try_wait[^;]*", "setp.eq.u32 done, 0, 0", RACE),
    "too many bytes expected": (WGMMA, r"(expect_tx\S+ _, \S+) [^;]+", r"\1 14352", "deadlock"),
    "barriers not initialised": (WGMMA, r"@first mbarrier.init[^;]*;", "", "before it was initialised"),
    "Triton took more shared memory": (WGMMA, "%dynamic_smem_size", "232448", "trap"),
    "no wait for the previous kernel": (MMA, r"griddepcontrol.wait;", "", "before the previous kernel"),
    "no barrier before the count": (MMA, r"(\.cas\..*?)(@\S+ atom\S+add)", without_barriers, "wrong sums"),
    "count never started": (MMA, r"@\S+ atom\S+cas[^;]*;", "", "wrong sums"),
    "weights not masked": (MMA, r"@\S+ (ld.global\S+evict_first)", r"\1", "out of bounds"),
}


@pytest.mark.parametrize("plan", [MMA, WGMMA], ids=lambda plan: plan.kernel)
def test_the_unedited_kernels_are_right_under_each_schedule(plan):
    assert outcome(plan) == "right"


@pytest.mark.parametrize("bug", BUGS)
def test_it_catches_a_bug_in_the_ptx(bug):
    plan, pattern, replacement, symptom = BUGS[bug]
    assert re.search(symptom, outcome(plan, edit=replacing(pattern, replacement)))


@pytest.mark.parametrize("plan", [MMA, WGMMA], ids=lambda plan: plan.kernel)
def test_it_catches_a_bug_in_the_packer(plan):
    def swap_lanes(packed):
        packed[..., 512:] = packed[..., 512:].unflatten(2, (8, 2, 2, 4)).transpose(3, 4).flatten(2)

    assert outcome(plan, damage=swap_lanes) == "wrong sums"
    assert "metadata" in outcome(plan, damage=lambda packed: packed[0, 0, 512:].zero_())
