"""Each way in which a collective could hang or mix two calls, on real processes."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import triton_ascend_port as tap
from tests.support.ranks import run_ranks, settle
from tests.symmetric.gather import gather, shards
from triton_ascend_port.runtime import interleaved
from triton_ascend_port.symmetric import host_barrier, window_of
from triton_ascend_port.symmetric.device import EPOCH

pytestmark = pytest.mark.ranks


def assert_gathers(rank, world, device, count, seed=0, group=None):
    everyone = shards(world, count, seed, device)
    assert torch.equal(gather(everyone[rank], group), everyone)
    settle(device)


def settled_gather(x, **options):
    gather(x, **options)
    settle(x.device)


def changing_shapes(rank, world, device):
    tap.prepare(device=device)
    window_of().control(rank)[EPOCH.value] = 2**32 - 3  # a 32-bit epoch would wrap on the way
    for seed, count in enumerate([1500, 0, 0, 1500, 16, 2048, 0, 1, 1500, 1500]):
        if rank == seed % world:
            time.sleep(0.05)
        with interleaved(seed * world + rank, delay=0.002):
            assert_gathers(rank, world, device, count, seed)


@pytest.mark.parametrize("world", [1, 3])
def test_calls_follow_one_another_with_no_barrier(world, device):
    run_ranks(changing_shapes, world, device)


def one_rank_differs(rank, world, device, count, dtype):
    assert_gathers(rank, world, device, 64)
    x = torch.ones(count, dtype=dtype, device=device) if rank == 1 else torch.ones(64, device=device).bfloat16()
    out = x.new_zeros(world, len(x))
    with pytest.raises(tap.PeerMismatchError) as first:
        settled_gather(x, out=out)
    assert out[0 if rank == 1 else 1].isnan().all()
    with pytest.raises(tap.PeerMismatchError) as second:
        gather(x)
    assert str(second.value) == str(first.value)
    return str(first.value)


@pytest.mark.parametrize(("count", "dtype"), [(64, torch.float16), (0, torch.bfloat16)], ids=str)
def test_a_different_call_is_a_fault_that_names_both(count, dtype, device):
    for message in run_ranks(one_rank_differs, 3, device, count, dtype):
        assert f"rank 1 called toy_gather(dtype={dtype}, count={count})" in message
        assert "called toy_gather(dtype=torch.bfloat16, count=64)" in message


def refusals(rank, world, device, prepared):
    if prepared:
        tap.prepare(device=device)
        with pytest.raises(TypeError, match="x must be"):
            gather(torch.ones(8, device=device))
        assert_gathers(rank, world, device, 64)
    if rank == 1:
        with pytest.raises(TypeError, match="x must be"):
            gather(None)
    with pytest.raises(tap.PeerMismatchError, match="rank 1 alone had a call refused"):
        assert_gathers(rank, world, device, 64)


@pytest.mark.parametrize("prepared", [True, False])
def test_a_refused_call_counts(prepared, device):
    run_ranks(refusals, 2, device, prepared)


def one_rank_is_late(rank, world, device):
    assert_gathers(rank, world, device, 8192)
    x = shards(world, 8192, 1, device)[rank]
    out = x.new_zeros(world, len(x))
    if rank == 1:
        host_barrier(dist.group.WORLD)  # until the others have given up
    with pytest.raises(tap.PeerTimeoutError, match=r"timed out waiting for .* from rank 1"):
        settled_gather(x, out=out, timeout=1)
    assert out[1].isnan().all()
    if rank != 1:
        host_barrier(dist.group.WORLD)

    with pytest.raises(tap.PeerTimeoutError):
        tap.check()
    tap.release()
    assert_gathers(rank, world, device, 64)


def test_a_timeout_stops_every_rank_for_good(device):
    run_ranks(one_rank_is_late, 2, device)


def one_rank_is_killed(rank, world, device):
    assert_gathers(rank, world, device, 64)
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(tap.PeerTimeoutError, match="from rank 0"):
        settled_gather(torch.ones(64, device=device).bfloat16(), timeout=1)


def test_a_killed_rank_is_named_and_leaves_nothing_behind(device):
    before = set(os.listdir("/dev/shm"))
    run_ranks(one_rank_is_killed, 2, device, may_die=[0])
    assert set(os.listdir("/dev/shm")) <= before


def one_rank_raises_midway(rank, world, device):
    x = torch.ones(64, device=device).bfloat16()
    if rank == 1:
        with pytest.raises(KeyError):
            gather(x, fail_midway=True)
    with pytest.raises(tap.CommunicationError, match="rank 1 raised an exception in the middle of a call"):
        settled_gather(x)


def test_an_exception_between_launches_faults_the_window(device):
    run_ranks(one_rank_raises_midway, 2, device)


def groups_and_windows(rank, world, device):
    with pytest.raises(tap.PeerMismatchError, match="window_bytes: rank 0 has 1048576 and rank 1 has 2097152"):
        tap.prepare(window_bytes=(1 + rank) << 20, device=device)
    tap.prepare(window_bytes=1 << 20, device=device)
    tap.prepare()
    with pytest.raises(ValueError, match=r"already has a window of 1048576 bytes.*tap.release"):
        tap.prepare(window_bytes=2 << 20)

    pair = dist.new_group([0, 2])
    if rank == 1:
        with pytest.raises(ValueError, match="not a member"):
            tap.prepare(pair)
    else:
        assert_gathers(rank // 2, 2, device, 100, group=pair.group_name)
        assert window_of(pair) is not window_of()
    assert_gathers(rank, world, device, 100)


def test_a_window_belongs_to_its_group(device):
    run_ranks(groups_and_windows, 3, device)
