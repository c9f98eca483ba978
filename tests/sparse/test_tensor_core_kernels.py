"""The `mma.sp` and `wgmma.sp` kernels, as their compiled PTX runs in the model."""

import pytest
import torch

import triton_ascend_port as tap
from tests.support.marks import quick
from triton_ascend_port.reference import sparse as reference
from triton_ascend_port.runtime import CARDS, capture
from triton_ascend_port.sparse import split_k
from triton_ascend_port.sparse.launching import launch_plan
from triton_ascend_port.sparse.matmul import sparse_matmul_into
from triton_ascend_port.sparse.plan import Plan, plan_matmul, sparse_kernels

from .problems import assert_within_one_step, random_int8, random_sparse, random_vectors
from .ptx_model import modelled, run

pytestmark = pytest.mark.compiles


def card_of(arch, sm_count):
    return CARDS[arch]._replace(sm_count=sm_count)


# Small cards make small shapes reach each branch. The plan is (kernel, tokens, rows, warps, whether K is split).
BRANCHES = [
    (90, 2, (1, 64, 2304), ("mma", 8, 32, 16, False)),
    (90, 1, (7, 100, 1100), ("mma", 8, 32, 8, False)),
    (90, 1, (3, 130, 130), ("mma", 8, 32, 4, False)),
    (90, 9, (2, 33, 2200), ("mma", 8, 32, 8, True)),
    (90, 2, (16, 96, 1152), ("mma", 16, 64, 16, False)),
    (90, 4, (9, 48, 1160), ("mma", 16, 32, 8, True)),
    (80, 2, (29, 128, 1280), ("mma", 32, 64, 8, False)),
    (100, 4, (20, 70, 300), ("mma", 32, 32, 4, False)),
    (120, 2, (40, 272, 384), ("mma", 32, 256, 4, False)),
    (90, 2, (17, 200, 1400), ("wgmma", 32, 128, 4, False)),
    (90, 1, (32, 480, 700), ("wgmma", 32, 256, 8, False)),
    (90, 3, (20, 100, 3000), ("wgmma", 32, 128, 4, True)),
    (90, 1, (60, 120, 256), ("wgmma", 64, 128, 4, False)),
    (90, 1, (50, 250, 256), ("wgmma", 64, 256, 8, False)),
    (90, 1, (100, 100, 256), ("wgmma", 128, 128, 4, False)),
    (90, 1, (250, 496, 300), ("wgmma", 128, 256, 8, False)),
    # Fewer strips than warps, and a last tile with fewer still.
    (90, 2, (30, 176, 256), ("wgmma", 32, 96, 4, False)),
    (90, 2, (128, 300, 256), ("wgmma", 128, 160, 8, False)),
]
IDS = [f"sm{arch}-{'x'.join(map(str, shape))}" for arch, _, shape, _ in BRANCHES]

# Splits of the larger tiles, which only a large K would choose.
FORCED = [
    Plan("wgmma", 32, 256, 8, splits=5, stages=8),
    Plan("wgmma", 64, 128, 4, splits=3, stages=8),
    Plan("wgmma", 64, 224, 8, splits=2, stages=7),
    Plan("wgmma", 128, 128, 4, splits=2, stages=8),
    Plan("wgmma", 128, 256, 8, splits=3, stages=6),
    Plan("mma", 8, 32, 4, splits=9, k_warps=4),
]


def exact_product(m, n, k, device="cpu"):
    x, dense = random_int8(m, k, device=device), random_sparse(n, k, device)
    sums = tap.sparse_quant_matmul(x, tap.SparseWeight.from_dense(dense), None, None, out_dtype=torch.int32)
    assert torch.equal(sums, reference.sparse_quant_matmul(x, dense, None, None, out_dtype=torch.int32))


def forced_product(plan, card, device="cpu"):
    m, n, k = plan.tokens + 3, plan.rows - 16, 1152
    x, dense = random_int8(m, k, device=device), random_sparse(n, k, device)
    sums = torch.empty(m, n, dtype=torch.int32, device=device)
    launch_plan(plan, card, x, tap.SparseWeight.from_dense(dense).packed, sums, None, None, None, None)
    assert torch.equal(sums, reference.sparse_quant_matmul(x, dense, None, None, out_dtype=torch.int32))


@pytest.mark.parametrize(("arch", "sm_count", "shape", "branch"), BRANCHES, ids=IDS)
def test_every_branch_of_the_plan_is_exact(arch, sm_count, shape, branch):
    card = card_of(arch, sm_count)
    plan = plan_matmul(*shape, card, sparse_kernels(card))
    assert (*plan[:4], plan.splits > 1) == branch
    with modelled(card, seed=sum(shape)) as runs:
        exact_product(*shape)
    assert [run.binary.name for run in runs] == [f"sparse_{plan.kernel}"]


@pytest.mark.parametrize("plan", quick(FORCED, [FORCED[0], FORCED[2], FORCED[-1]]), ids=str)
def test_every_tile_is_exact_when_k_is_split(plan):
    with modelled(card_of(90, 4)):
        forced_product(plan, card_of(90, 4))


@pytest.mark.parametrize("m", [1, 7, 16, 17])
def test_decode_sized_batches(m):
    with modelled():
        exact_product(m, 128, 128)


@pytest.mark.parametrize(("m", "dtype"), [(5, torch.bfloat16), (48, torch.bfloat16), (5, torch.half), (48, torch.half)])
def test_scales_bias_and_offset_go_on_the_right_axes(m, dtype):
    x, dense = random_int8(m, 160), random_sparse(48, 160)
    x_scale, w_scale, bias = random_vectors(m, 48)
    offset = torch.randint(-9999, 9999, (48,), dtype=torch.int32)
    with modelled():
        y = tap.sparse_quant_matmul(x, tap.SparseWeight.from_dense(dense), x_scale, w_scale, bias, dtype, offset=offset)
    assert_within_one_step(
        y, reference.sparse_quant_matmul(x, dense, x_scale, w_scale, bias, dtype, offset=offset), bias
    )


@pytest.mark.parametrize("m", [3, 19])
def test_views_are_read_and_written_in_place(m):
    wide, dense = random_int8(m, 320), random_sparse(40, 131)
    x, canvas = wide[:, 16:147], torch.zeros(m + 2, 64, dtype=torch.int32)
    expected = canvas.clone()
    expected[1:-1, 16:56] = reference.sparse_quant_matmul(x, dense, None, None, out_dtype=torch.int32)
    with modelled() as runs:
        sparse_matmul_into(canvas[1:-1, 16:56], x, tap.SparseWeight.from_dense(dense).packed)
    assert torch.equal(canvas, expected)
    assert runs[0].loaded(x)


@pytest.mark.parametrize(("m", "sm_count"), [(1, 4), (1, 32), (16, 4), (32, 2), (32, 6)])
def test_a_few_tokens_read_each_weight_byte_once_and_evict_it_first(m, sm_count):
    weight = tap.SparseWeight.from_dense(random_sparse(256, 2048))
    with modelled(card_of(90, sm_count)) as runs:
        tap.sparse_quant_matmul(random_int8(m, 2048), weight, None, None, out_dtype=torch.int32)
    assert runs[0].loaded(weight.packed) == {"evict_first": 256 * 2048 * 0.625}


def test_weights_that_are_read_again_stay_in_the_cache():
    weight = tap.SparseWeight.from_dense(random_sparse(128, 128))
    with modelled() as runs:
        tap.sparse_quant_matmul(random_int8(40, 128), weight, None, None, out_dtype=torch.int32)
    assert runs[0].loaded(weight.packed) == {"normal": 2 * weight.nbytes}


@pytest.mark.parametrize("plan", [FORCED[0], FORCED[-1]], ids=str)
def test_split_k_replays_on_any_workspace_and_leaves_no_mark(plan):
    """As a graph would: one launch on the same memory, which others use in between, or leave as it was."""
    m, n, k = 5, plan.rows - 16, 1152
    x, dense, sums = random_int8(m, k), random_sparse(n, k), torch.empty(m, n, dtype=torch.int32)
    with capture(card_of(90, 4)) as launches:
        launch_plan(plan, card_of(90, 4), x, tap.SparseWeight.from_dense(dense).packed, sums, None, None, None, None)
    workspace = launches[0].arguments["workspace"].view(torch.int64)
    for seed, garbage in enumerate([0, None, -1, plan.splits - 1, split_k.MARK - 1, split_k.MARK + 256]):
        if garbage is not None:
            workspace.fill_(garbage)
        x.random_(-128, 128)
        run(launches[0], seed=seed)
        assert torch.equal(sums, reference.sparse_quant_matmul(x, dense, None, None, out_dtype=torch.int32))
        assert not (workspace >> 8 == split_k.MARK >> 8).any()
