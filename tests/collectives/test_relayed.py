"""Groups that cannot share a window: the same calls and the same bits, through torch.distributed."""

import datetime
import os
import socket
import subprocess
import sys
from functools import partial as call
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import triton_ascend_port as tap
from tests.collectives import calls
from tests.collectives.calls import Rank, assert_equal
from tests.collectives.layers import EVERYTHING, activations, weights
from tests.collectives.test_sequences import SEQUENCES, TWO, order_of_addition
from tests.support.ranks import run_ranks, settle
from triton_ascend_port.demos.ranks import LOOPBACK
from triton_ascend_port.runtime import capture
from triton_ascend_port.symmetric import LocalRank
from triton_ascend_port.symmetric.relay import Relay

pytestmark = pytest.mark.ranks

ROOT = Path(__file__).parents[2]

STEPS = [
    order_of_addition,
    call(calls.matmul_all_reduce, m=5, n=70, k=40, bias=True, reduction=TWO),  # the last rank owns nothing
    call(calls.matmul_all_reduce, m=3, n=40, k=64, kind="a8w8", addend=True, int8=True, reduction=TWO),
    call(calls.matmul_all_reduce, m=0, n=16, k=16, reduction=TWO),
    call(calls.matmul_all_reduce_rms_norm, m=3, n=64, k=32, inplace=True, reduction=TWO),
    call(calls.matmul_reduce_scatter, rows_each=2, n=48, k=32, kind="w4"),
    call(calls.all_gather_matmul, m=3, n=8, k=40, kind="sparse", return_gathered=True),
    lambda me: calls.all_gather(me, 5, dtype=torch.bool),
]


def against_the_reference(rank, world, device, long):
    tap.prepare(transport="distributed", device=device)
    assert tap.transport_of() == "distributed"
    with torch.inference_mode():
        bits = [step(Rank(rank, world, device, seed)) for seed, step in enumerate(SEQUENCES[world] if long else STEPS)]
    settle(device)
    return bits


@pytest.mark.parametrize(
    ("world", "long"), [(4, False), *(pytest.param(world, True, marks=pytest.mark.long) for world in SEQUENCES)]
)
def test_every_rank_gets_the_references_bits(world, long, device):
    first, *others = run_ranks(against_the_reference, world, device, long)
    assert all(bits == first for bits in others)


def against_a_window(rank, world, device):
    results = []
    for transport in ("window", "distributed"):
        tap.prepare(transport=transport, device=device)
        w, a = weights(Rank(0, world, device)), activations(Rank(rank, world, device), 2)
        results.append([each(a, w, None) for each in EVERYTHING.values()])
        settle(device)
        tap.release()
    assert_equal(*results)


def test_a_window_gives_the_same_bits_through_every_interface(device):
    run_ranks(against_a_window, 2, device)


def disagreements(rank, world, device):
    x = torch.ones(4, 8, device=device)
    with pytest.raises(tap.PeerMismatchError, match="agree on transport: rank 0 has auto and rank 1 has distributed"):
        tap.prepare(transport=("auto", "distributed")[rank], device=device)

    def after_a_refusal():
        if rank:
            with pytest.raises(TypeError, match="x must be"):
                tap.all_reduce(x.int())
        tap.all_reduce(x)

    for different, message in [
        (lambda: tap.all_reduce(x.to((torch.float16, torch.bfloat16)[rank])), "rank 1 called [^)]*bfloat16"),
        (lambda: tap.all_gather(x.view(4 >> rank, -1)), "rank 1 called [^)]*rows=2"),
        (after_a_refusal, "rank 1 alone had a call refused"),
        # NCCL would wait for its timeout.
        *[(lambda: (tap.all_reduce, tap.all_gather)[rank](x[rank:]), "rank 1 called all_gather")]
        * (dist.get_backend() == "gloo"),
    ]:
        tap.prepare(transport="distributed", device=device)
        with pytest.raises(tap.PeerMismatchError, match=message):
            settle((different(), device)[1])
        with pytest.raises(tap.PeerMismatchError, match=message):
            tap.all_reduce(x)
        tap.release()


def late_errors(rank, world, device):
    """Under NCCL the host hears of a mismatch only after the call has returned its outputs."""
    Relay.check = lambda _: None
    x = torch.ones(2, 16, dtype=(torch.float16, torch.bfloat16)[rank], device=device)
    tap.prepare(transport="distributed", device=device)
    results = [
        tap.all_gather(x),
        *tap.all_gather_matmul(x, x, return_gathered=True),
        tap.all_reduce(x),
        *tap.all_reduce_rms_norm(x, x, x[0], reduction=TWO),
        tap.matmul_reduce_scatter(x, x),
    ]
    assert all(result.isnan().all() for result in results)


def both(rank, world, device):
    disagreements(rank, world, device)
    late_errors(rank, world, device)


def test_ranks_that_disagree_get_an_error_and_nan(device):
    run_ranks(both, 2, device)


def lost_peer(rank, world, device):
    group, x = dist.new_group(timeout=datetime.timedelta(seconds=60)), torch.ones(4)
    tap.prepare(group, transport="distributed", device=device)
    dist.barrier()
    if rank:
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"[Cc]onnection"):  # gloo's own
        tap.all_reduce(x, group)
    with pytest.raises(tap.CommunicationError, match=r"rank 0 failed in the middle of a call.*[Cc]onnection"):
        tap.all_reduce(x, group)


@pytest.mark.interpreter
def test_a_lost_peer_is_an_error_and_stays_one(device):
    run_ranks(lost_peer, 2, device, may_die=[1])


def compiled_kernels(rank, world, device):
    tap.prepare(transport="distributed", device=device)
    x, scales = torch.ones(4, 64, dtype=torch.float16), (torch.ones(4),) * 2
    with capture(90) as launches:
        tap.all_gather(x)
        tap.matmul_all_reduce(x, x, wire_scales=scales, reduction=TWO, mode="communication")
    return {launch.binary.name for launch in launches}


@pytest.mark.compiles
def test_the_local_kernels_compile():
    kernels = {f"_{name}_kernel" for name in ("announce", "compare", "blank", "quantize", "total", "sum")}
    assert run_ranks(compiled_kernels, 1, torch.device("cpu")) == [kernels]


def captured(rank, world, device):
    tap.prepare(transport="distributed", device=device)
    x = torch.zeros(4, 64, dtype=torch.float16, device=device)

    def step():
        return tap.all_gather(x), tap.all_reduce(x), tap.all_reduce(x, reduction=TWO)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        results = step()
    for seed in range(3):
        shards = Rank(rank, world, device, seed).integers(world, *x.shape, dtype=x.dtype)
        x.copy_(shards[rank])
        graph.replay()
        assert_equal(results, (shards.flatten(0, 1), shards.sum(0), shards.sum(0)))
    settle(device)


@pytest.mark.gpu
def test_a_graph_replays_through_nccl(device):
    run_ranks(captured, min(torch.cuda.device_count(), 2), device)


@pytest.mark.end_to_end
def test_two_torchrun_agents_are_two_nodes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    meeting = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting]
    options = {"cwd": ROOT, "env": os.environ | LOOPBACK}
    agents = [
        subprocess.Popen([*torchrun, f"--node-rank={node}", "-m", "tests.collectives.two_nodes"], **options)
        for node in range(2)
    ]
    try:
        assert [agent.wait(300) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()


def test_the_choice_is_made_once():
    group = LocalRank(0, 2)
    assert tap.transport_of(group) is None
    with pytest.raises(ValueError, match="transport must be 'window', 'distributed' or 'auto', got 'nccl'"):
        tap.prepare(group, transport="nccl", device="cpu")
    with pytest.raises(ValueError, match=r"needs a torch\.distributed process group"):
        tap.prepare(group, transport="distributed", device="cpu")
    tap.prepare(group, device="cpu")
    assert tap.transport_of(group) == "window"
    with pytest.raises(ValueError, match=r"already has a window .* call tap\.release"):
        tap.prepare(group, transport="distributed")
    tap.release(group)
    assert tap.transport_of(group) is None
