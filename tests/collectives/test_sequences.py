"""Long runs of changing calls on real processes: no barrier, fresh data, a poisoned window and a late rank."""

import contextlib
import time
from functools import partial as call

import pytest
import torch

import triton_ascend_port as tap
from tests.collectives import calls
from tests.collectives.calls import Rank
from tests.support.marks import long_runs
from tests.support.ranks import run_ranks, settle
from triton_ascend_port.runtime import interleaved
from triton_ascend_port.symmetric import host_barrier, resolve_group, window_of
from triton_ascend_port.symmetric.device import EPOCH
from triton_ascend_port.symmetric.rounds import DATA_AT, TALLIES_AT

pytestmark = pytest.mark.ranks

HALF_BYTES = 8 * DATA_AT.value + (256 << 10)
ONE, TWO, RING = tap.Reduction("one_shot"), tap.Reduction("two_shot"), tap.Streaming("ring", 1, 2)
FP16 = torch.float16

EVERY_OPERATOR = [
    call(calls.matmul_all_reduce, m=5, n=70, k=40, bias=True, reduction=TWO),
    call(calls.all_gather_matmul, m=3, n=40, k=300, kind="a8w8", streaming=RING, return_gathered=True),
    call(calls.matmul_all_reduce, m=0, n=16, k=16),
    call(calls.matmul_reduce_scatter, rows_each=2, n=48, k=32, dtype=FP16),
    call(calls.matmul_all_reduce_rms_norm, m=3, n=64, k=32),
    call(calls.all_gather_matmul, m=2, n=32, k=64, bias=True),
]

GATHERS = [
    call(calls.all_gather_matmul, m=130, n=130, k=528, streaming=tap.Streaming(chunk_tiles=2, senders=1)),
    call(calls.all_gather_matmul, m=140, n=20, k=1000, kind="a8w8", streaming=tap.Streaming("ring", 3, 1)),
    call(calls.all_gather_matmul, m=1, n=20, k=1100, dtype=FP16, streaming=tap.Streaming(chunk_tiles=1, senders=7)),
    call(calls.all_gather_matmul, m=0, n=8, k=8),
    call(calls.all_gather_matmul, m=2, n=0, k=8, return_gathered=True),
    call(calls.all_gather_matmul, m=2, n=8, k=0, bias=True),
    call(calls.all_gather_matmul, m=4, n=33, k=96, kind="w4"),
    call(calls.all_gather_matmul, m=4, n=33, k=96, kind="sparse", bias=True, return_gathered=True),
    call(calls.all_gather_matmul, m=4, n=33, k=96, kind="a8w8", mode="serial"),
    lambda me: calls.all_gather(me, 17001, dtype=torch.int32),
    lambda me: calls.all_gather(me, 2, 3, 100, dtype=torch.float8_e4m3fn, streaming=RING),
    lambda me: calls.all_gather(me, 5, dtype=torch.bool),
]

REDUCTIONS = [
    call(calls.matmul_all_reduce, m=300, n=144, k=64, addend=True, reduction=tap.Reduction("two_shot", [40, 130, 130])),
    call(calls.matmul_all_reduce, m=21, n=20, k=1100, reduction=tap.Reduction("one_shot", [2, 5, 5, 1, 8])),
    call(calls.matmul_all_reduce, m=7, n=24, k=0, bias=True),
    call(calls.matmul_all_reduce, m=7, n=0, k=8),
    call(calls.matmul_all_reduce, m=9, n=40, k=64, kind="a8w8", dtype=FP16, addend=True, int8=True, reduction=TWO),
    call(calls.matmul_all_reduce, m=9, n=40, k=64, kind="sparse", bias=True, addend=True, int8=True, reduction=ONE),
    call(calls.matmul_all_reduce, m=130, n=150, k=16, kind="a8w8", int8=True, reduction=TWO),
    call(calls.matmul_all_reduce, m=9, n=40, k=72, kind="w8", bias=True),
    lambda me: calls.matmul_all_reduce(me, 9, 40, 72, mode="serial" if me.rank % 2 else "fused", reduction=TWO),
    lambda me: calls.matmul_reduce_scatter(me, 7, 30, 40, "a8w8", reduction=tap.Reduction(turns=3 * me.world)),
    call(calls.matmul_reduce_scatter, rows_each=3, n=30, k=40, kind="sparse"),
    call(calls.matmul_reduce_scatter, rows_each=0, n=30, k=40),
    call(calls.matmul_all_reduce_rms_norm, m=9, n=100, k=64, kind="w4", inplace=True, reduction=TWO),
    call(calls.matmul_all_reduce_rms_norm, m=2, n=100, k=64, kind="sparse", dtype=FP16),
    call(calls.all_reduce_rms_norm, m=2, n=8200, inplace=True),
    lambda me: calls.all_reduce(me, 16390),
    lambda me: calls.all_reduce(me, dtype=torch.float32),
]

LARGER_THAN_THE_WINDOW = [
    call(calls.matmul_all_reduce, m=300, n=256, k=16, reduction=TWO),
    call(calls.matmul_reduce_scatter, rows_each=256, n=384, k=16),
    call(calls.all_gather_matmul, m=300, n=16, k=512, kind="a8w8", return_gathered=True),
    lambda me: calls.all_gather(me, 150, 512),
]

# Some ranks own no rows.
FEWER_ROWS_THAN_RANKS = [call(calls.matmul_all_reduce_rms_norm, m=m, n=32, k=16, reduction=TWO) for m in (1, 3, 7)]


def order_of_addition(me):
    """Starting from its own rank, each would get another sum."""
    x = torch.tensor([2.0**24, 1, -(2.0**24), 1], device=me.device)[me.rank].expand(4, 256)
    for reduction in (ONE, TWO):
        assert (tap.all_reduce(x, reduction=reduction) == 1).all()


SEQUENCES = {
    1: EVERY_OPERATOR + REDUCTIONS[4:6] + GATHERS[-3:],
    2: LARGER_THAN_THE_WINDOW + EVERY_OPERATOR,
    3: [each for pair in zip(REDUCTIONS, [*GATHERS, *EVERY_OPERATOR[:5]], strict=True) for each in pair],
    4: [*FEWER_ROWS_THAN_RANKS, order_of_addition, *EVERY_OPERATOR],
    8: EVERY_OPERATOR,
}


def halves(window):
    return window.local[: 2 * HALF_BYTES].view(torch.int64).view(2, -1)


def run_sequence(rank, world, device, concurrent):
    tap.prepare(window_bytes=2 * HALF_BYTES, device=device)
    halves(window_of())[:, DATA_AT.value :] = -1
    window_of().control(rank)[EPOCH.value] = 2**32 - 3
    settle(device)
    host_barrier(resolve_group(None))

    bits = []
    for seed, step in enumerate(SEQUENCES[world]):
        if seed % 4 == 0 and rank == seed // 4 % world:
            time.sleep(0.05)
        with interleaved(seed * world + rank, delay=0.001) if concurrent else contextlib.nullcontext():
            bits.append(step(Rank(rank, world, device, seed)))
    settle(device)
    host_barrier(resolve_group(None))
    assert not halves(window_of())[:, TALLIES_AT.value : DATA_AT.value].any()
    return bits


@pytest.mark.parametrize(("world", "concurrent"), [(1, True), (2, True), (3, False), (4, True), *long_runs((8, False))])
def test_changing_calls_with_no_barrier(world, concurrent, device):
    first, *others = run_ranks(run_sequence, world, device, concurrent)
    assert all(bits == first for bits in others)
