"""A call that repeats skips its checks and plans, and must still do all that the first call did."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import triton_ascend_port as tap
from tests.collectives import calls
from tests.collectives.calls import Rank, assert_equal
from tests.collectives.layers import EVERYTHING, activations, weights
from tests.runtime.test_script import as_addresses
from tests.support.operators import recorded_launches
from tests.support.ranks import run_ranks, settle
from triton_ascend_port.collectives.replay import Recipe
from triton_ascend_port.runtime import CARDS, assume, dry_run
from triton_ascend_port.runtime.launcher import diverted
from triton_ascend_port.symmetric import Collective, LocalRank

CPU = torch.device("cpu")


@pytest.fixture
def me():
    yield Rank(1, 4, CPU, group=(group := LocalRank(1, 4)))
    tap.release(group)


def recipes(group):
    return [each for each in Collective(group).recipes.values() if isinstance(each, Recipe)]


@pytest.mark.parametrize("m", [4, 512])
@pytest.mark.parametrize("name", EVERYTHING)
def test_calls_with_other_values_make_identical_launches(name, m, me):
    """Which is also what makes a CUDA graph of them right."""
    w, runs = weights(me), []
    for _ in range(3):
        with recorded_launches(run=False) as launches, assume(CARDS[90]):
            EVERYTHING[name](activations(me, m), w, me.group)
        runs.append(launches)
    assert runs[0]
    assert runs[0] == runs[1] == runs[2]
    assert recipes(me.group) or name in ("matmul_reduce_scatter", "sparse_row")  # turns of its shards are copies


def test_each_layout_and_option_has_launches_of_its_own(me):
    whole, dense = me.normal(8, 130), me.normal(16, 64)
    variants = [
        (whole[:4, :64].contiguous(), {}),
        (whole[:4, :64], {}),
        (whole[:4, 1:65], {}),
        (whole[:4, :128:2], {}),
        (whole[:, :64], {}),
        (whole[:4, :64], {"timeout": 7}),
        (whole[:4, :64], {"reduction": tap.Reduction("two_shot")}),
    ]

    def launched(x, options):
        with recorded_launches(run=False) as launches:
            tap.matmul_all_reduce(x, dense, me.group, **options)
        return launches

    first = [launched(*each) for each in variants]
    assert not recipes(me.group)
    assert [launched(*each) for each in variants] == first
    assert len(recipes(me.group)) == len(variants)


def test_a_repeated_call_follows_the_groups_timeout(me):
    x, timeouts = me.normal(4, 8), []
    for timeout in (5, 5, 5, 9):
        tap.prepare(me.group, device="cpu", timeout=timeout)
        with diverted(lambda kernel, grid, args, options: timeouts.append(args[0].peers.timeout)):
            tap.all_reduce(x, me.group)
    assert timeouts == [5, 5, 5, 9]


def relative(handed, tensors):
    """With each address inside one of `tensors` as its place there."""
    if isinstance(handed, tuple):
        return tuple(relative(each, tensors) for each in handed)
    for place, tensor in enumerate(tensors):
        if type(handed) is int and 0 <= handed - tensor.data_ptr() < tensor.nbytes:
            return place, handed - tensor.data_ptr()
    return handed


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "m"),
    [
        ("all_gather", 4),
        *(
            pytest.param(name, m, marks=pytest.mark.long)
            for name in ("all_gather_matmul", "column", "npu_mm_all_reduce_base", "row")
            for m in (4, 2048)
        ),
    ],
)
def test_the_driver_gets_from_a_repeat_what_it_got_from_the_first_call(name, m, me):
    w, runs = weights(me), []
    with dry_run(90) as latest:
        for _ in range(3):
            a = activations(me, m)
            results = tree_leaves(EVERYTHING[name](a, w, me.group))
            grid, function, arguments = latest[0][:3], latest[0][4], latest[0][9:]
            runs.append((grid, function, relative(as_addresses(arguments), [*vars(a).values(), *results])))
    assert not any(isinstance(each, torch.Tensor) for each in tree_leaves(arguments))
    assert runs[0] == runs[2]


def repeats(rank, world, device):
    turns = tap.Reduction(turns=2)
    steps = [
        lambda me: calls.all_gather(me, 3, 20),
        lambda me: calls.all_reduce(me, dtype=torch.float32),
        lambda me: calls.all_gather_matmul(me, 3, 8, 64, "w4", return_gathered=True),
        lambda me: calls.matmul_reduce_scatter(me, 2, 16, 32, "a8w8", bias=True),
        lambda me: calls.matmul_all_reduce(me, 4, 16, 32, "sparse", reduction=turns),  # on two streams
        lambda me: calls.matmul_all_reduce_rms_norm(me, 2, 16, 32, inplace=True),
    ]
    for seed in range(3):
        for step in steps:
            step(Rank(rank, world, device, seed))
    settle(device)
    assert len(recipes(None)) == len(steps)


@pytest.mark.ranks
def test_repeated_calls_give_the_results_of_their_own_inputs(device):
    run_ranks(repeats, 2, device)


def captured(rank, world, device):
    tap.prepare(device=device)
    w, a = weights(Rank(0, world, device)), activations(Rank(rank, world, device), 4)

    def step(a):
        return [call(a, w, None) for call in EVERYTHING.values()]

    step(a)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(a)
    for seed in (1, 2):
        new = activations(Rank(rank, world, device, seed), 4)
        for name, tensor in vars(new).items():
            getattr(a, name).copy_(tensor)
        graph.replay()
        assert_equal(results, step(new))
    settle(device)


@pytest.mark.gpu
@pytest.mark.ranks
def test_a_graph_of_every_collective_replays_with_new_inputs(device):
    run_ranks(captured, 2, device)
