"""A sparse weight's launches alternate with the communication's, and a graph's launches replay."""

import time
from functools import partial

import pytest
import torch

import triton_ascend_port as tap
from tests.collectives import calls
from tests.collectives.calls import Rank
from tests.support.ranks import run_ranks, settle
from triton_ascend_port.runtime import interleaved, launch
from triton_ascend_port.runtime.launcher import diverted
from triton_ascend_port.symmetric import LocalRank
from triton_ascend_port.symmetric.rounds import DATA_AT

RING = tap.Streaming("ring", 1, 2)


def sliced_calls(rank, world, device):
    tap.prepare(window_bytes=2 * (8 * DATA_AT.value + (64 << 10)), device=device)
    turns = tap.Reduction("two_shot", [2, 5, 5, 5, 5, 1])
    steps = [
        lambda me: calls.all_gather_matmul(me, 257, 8, 80, "sparse", return_gathered=True),  # 2 rounds
        lambda me: calls.matmul_all_reduce(me, 23, 24, 32, "sparse", bias=True, addend=True, reduction=turns),
        lambda me: calls.matmul_reduce_scatter(me, 5, 24, 32, "sparse", reduction=tap.Reduction(turns=2 * world)),
        lambda me: calls.matmul_all_reduce_rms_norm(me, 4, 24, 32, "sparse", reduction=tap.Reduction(turns=[1, 3])),
    ]
    for seed, step in enumerate(steps):
        with interleaved(seed * world + rank):
            step(Rank(rank, world, device, seed))

    x, dense = (
        torch.full((256, 32), rank + 1).to(device, torch.int8),
        tap.prune_2_4(torch.ones(8, 32).to(device).char()),
    )
    weight = dense if rank == 1 else tap.SparseWeight.from_dense(dense)  # that rank makes each round in one launch
    gathered = tap.all_gather_matmul(x, weight, x_scale=torch.tensor([0.5], device=device))
    assert torch.equal(gathered.cpu(), 8 * torch.arange(1, world + 1).repeat_interleave(256 * 8).view(-1, 8).bfloat16())
    assert (tap.matmul_all_reduce(x[:23], weight, reduction=turns) == 8 * world * (world + 1)).all()
    settle(device)


@pytest.mark.ranks
def test_a_sparse_weight_travels_in_slices_beside_a_dense_one(device):
    run_ranks(sliced_calls, 3, device)


@pytest.mark.parametrize(
    ("collective", "m", "order"),
    [
        (tap.all_gather_matmul, 512, "cmcmcmmm"),  # rank 5's last shards wrap round the end
        (partial(tap.all_gather_matmul, streaming=RING), 512, "cmmm"),  # in several launches a ring could deadlock
        (tap.all_gather_matmul, 8, "cm"),
        (tap.matmul_all_reduce, 4096, "mcmcmcmc"),
        (tap.matmul_reduce_scatter, 4096, "mcmcmcmc"),
        (tap.matmul_all_reduce, 16, "mc"),
    ],
)
def test_sparse_matmuls_alternate_with_communication(collective, m, order):
    group, names = LocalRank(5, 8), []
    x, weight = torch.empty(m, 128, dtype=torch.int8), tap.SparseWeight.from_dense(torch.zeros(8192, 128).char())
    tap.prepare(group, window_bytes=258 << 20, device="cpu")
    with diverted(lambda kernel, *_: names.append(kernel.__name__)):
        collective(x, weight, group)
    tap.release(group)
    assert "".join("m" if name.startswith("sparse") else "c" for name in names) == order


def recorded(step, device):
    """`step`'s result, and a function that replays it: a graph, or on the CPU its launches with frozen arguments."""
    if device.type == "cuda":
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return step(), graph.replay
    launches = []
    with diverted(lambda *launched: launches.append(launched)):
        result = step()
    return result, lambda: [launch(kernel, grid, device, *args, **options) for kernel, grid, args, options in launches]


def replays(rank, world, device):
    tap.prepare(device=device)
    x, eye = torch.zeros(4, 1100, dtype=torch.float16, device=device), torch.eye(16, 1100).to(device, torch.float16)
    codes, sparse = x.char(), tap.SparseWeight.from_dense(eye.char())

    def step():  # five rounds, so that each takes the other half in the next replay
        return (
            tap.all_gather_matmul(x, eye),
            tap.all_gather(x, streaming=RING)[:, :16],
            tap.matmul_all_reduce(x, eye, reduction=tap.Reduction("two_shot")),
            tap.matmul_reduce_scatter(x, eye),
            tap.matmul_all_reduce(codes, sparse, out_dtype=x.dtype, reduction=tap.Reduction(turns=2)),
        )

    results, replay = recorded(step, device)
    for seed in range(3):
        me = Rank(rank, world, device, seed)
        shards = me.integers(world, *x.shape, dtype=x.dtype)
        codes.copy_(x.copy_(shards[rank]))
        time.sleep(0.05 * (rank == seed % world))
        replay()
        settle(device)
        whole, total = shards.flatten(0, 1)[:, :16], shards.sum(0)[:, :16]
        calls.assert_equal(results, (whole, whole, total, total.chunk(world)[rank], total))
        if seed == 1:  # a refusal, and calls of other shapes, come between replays
            with pytest.raises(TypeError, match="x must be"):
                tap.all_reduce(codes)
            calls.all_reduce(me, 0)
            calls.all_gather(me, 3, 40)
    settle(device)


@pytest.mark.ranks
def test_replays_see_new_data_with_other_calls_between_them(device):
    run_ranks(replays, 2, device)
