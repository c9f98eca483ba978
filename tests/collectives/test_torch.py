"""The collectives as torch sees them: operators with fakes, that the compiler keeps and that have no backward pass."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

import triton_ascend_port as tap
from tests.collectives.calls import Rank, assert_equal
from tests.collectives.layers import CALLS, EVERYTHING, activations, weights
from tests.support.operators import opcheck, recorded_launches
from tests.support.ranks import run_ranks, settle
from triton_ascend_port.symmetric import LocalRank

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


@pytest.fixture
def imagined():
    """Rank 1 of 2, for tests that run no launch."""
    yield Rank(1, 2, CPU, group=(group := LocalRank(1, 2)))
    tap.release(group)


@pytest.fixture
def alone(device):
    yield Rank(0, 1, device, group=(group := LocalRank(0, 1)))
    tap.release(group)


def everything(a, w, group):
    return [call(a, w, group) for call in EVERYTHING.values()]


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name, alone):
    a, w = activations(alone, 2), weights(alone)
    assert opcheck(lambda: CALLS[name](a, w, alone.group)) == [name]


@pytest.mark.parametrize("name", EVERYTHING)
def test_a_forward_pass_works_with_gradients_and_a_backward_pass_raises(name, alone):
    a, w = activations(alone, 2), weights(alone)
    expected = EVERYTHING[name](a, w, alone.group)
    sources = a.x.requires_grad_(), a.r.requires_grad_()
    results = EVERYTHING[name](a, w, alone.group)
    assert_equal(results, expected)
    for result in tree_leaves(results):
        if result.is_floating_point() and result.numel():
            with pytest.raises(RuntimeError, match="is an inference operator"):
                torch.autograd.grad(result.sum(), sources, retain_graph=True, allow_unused=True)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_one_compiled_graph_makes_the_eager_launches_at_every_size_though_no_result_is_used(backend, imagined):
    def discarding(a, w, group):
        return [[each.shape for each in tree_leaves(results)] for results in everything(a, w, group)]

    w, compiled = weights(imagined), torch.compile(discarding, backend=backend, fullgraph=True, dynamic=True)
    for m, stance in (6, "default"), (10, "fail_on_recompile"):
        a = activations(imagined, m)
        with recorded_launches(run=False) as eager:
            shapes = discarding(a, w, imagined.group)
        with recorded_launches(run=False) as launches, torch.compiler.set_stance(stance):
            assert compiled(a, w, imagined.group) == shapes
        communicating = [launch for launch in eager if "quantize" not in launch[0]]
        assert len(communicating) >= len(EVERYTHING)
        assert [launch for launch in launches if "quantize" not in launch[0]] == communicating


def block(x, w, group):
    """A result that is dropped, a residual that is written, and a group that is given in each of three ways."""
    tap.all_reduce(x)
    residual = tap.all_gather_matmul(x, w.dense, group.group_name)
    tap.matmul_all_reduce_rms_norm(tap.all_gather(x, group), w.dense, residual, w.gamma, group, inplace=True)
    return residual, w.row(x)


def compiled_ranks(rank, world, device, backend):
    """Rank 0 compiles and rank 1 does not, so any call that the compiler dropped or moved is a mismatch."""
    mine = torch.compile(block, backend=backend, fullgraph=True, dynamic=True) if rank == 0 else block
    w = weights(Rank(0, world, device))
    for seed, m in enumerate((3, 5)):
        x = activations(Rank(rank, world, device, seed), m).x
        assert_equal(mine(x, w, dist.group.WORLD), block(x, w, dist.group.WORLD))

    total = torch.compile(tap.all_reduce, backend=backend, fullgraph=True) if rank == 0 else tap.all_reduce
    for group in dist.group.WORLD, dist.new_group():  # a graph must not keep the group that it was traced with
        total(x, group)
        assert tap.transport_of(group) == "window"
    settle(device)


@pytest.mark.ranks
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_compiled_rank_keeps_step_with_an_eager_one(backend, device):
    run_ranks(compiled_ranks, 2, device, backend)


def test_a_compiled_call_writes_its_residual_follows_its_options_and_has_no_backward_pass(alone):
    def step(x, residual, eps):
        options = {"eps": eps, "inplace": True, "reduction": tap.Reduction(turns=[1, 3])}
        return tap.all_reduce_rms_norm(x, residual, gamma, alone.group, **options)

    x, gamma = alone.normal(4, 16).requires_grad_(), alone.normal(16)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    for eps in (1e-6, 0.5):
        residual = alone.normal(4, 16)
        expected, results = step(x, residual.clone(), eps), compiled(x, residual, eps)
        assert results[0] is residual
        assert_equal(results, expected)
    with pytest.raises(RuntimeError, match="is an inference operator"):
        results[1].sum().backward()


@pytest.mark.gpu
def test_the_graphs_that_the_compiler_makes_replay(alone):
    tap.prepare(alone.group, device=alone.device)
    w = weights(alone)

    def step(x, residual):
        return tap.matmul_all_reduce_rms_norm(tap.all_gather(x, alone.group), w.dense, residual, w.gamma, alone.group)

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        a = activations(alone, 4)
        assert_equal([each.clone() for each in compiled(a.x, a.r)], list(step(a.x, a.r)))
    settle(alone.device)


REFUSED = {
    r"pass weight\.T": lambda x, group: tap.matmul_all_reduce(x, x.T, group),  # by the fake
    "reduction must be": lambda x, group: tap.all_reduce(x, group, reduction="two_shot"),  # before the operator
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_call_that_is_refused_in_a_trace_says_why_and_counts(message, imagined):
    tap.prepare(imagined.group, device="cpu")
    with recorded_launches(run=False) as launches, pytest.raises(Exception, match=message):
        torch.compile(REFUSED[message], backend="aot_eager", fullgraph=True)(torch.ones(4, 8).half(), imagined.group)
    assert [launch[0] for launch in launches] == ["_refuse_kernel"]


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_that_compiled_code_catches_counts_in_every_run(message, imagined):
    def carrying_on(x):
        try:
            return REFUSED[message](x, imagined.group)
        except Exception:
            return x + 1

    if "weight" in message and torch.__version__ < "2.12":
        pytest.skip("this torch does not let compiled code catch a fake's exception")
    tap.prepare(imagined.group, device="cpu")
    compiled = torch.compile(carrying_on, backend="aot_eager", fullgraph=True)
    for count in 2, 1, 1:  # the trace cannot know that it will be caught, and counts too
        with recorded_launches(run=False) as launches:
            compiled(torch.ones(4, 8).half())
        assert [launch[0] for launch in launches] == ["_refuse_kernel"] * count
