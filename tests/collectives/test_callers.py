"""Where calls come from: threads, streams, other GPUs, and programs that have not set a group up."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import triton_ascend_port as tap
from tests.collectives import calls
from tests.collectives.calls import Rank, assert_equal
from tests.collectives.layers import EVERYTHING, activations, weights
from tests.support.ranks import run_ranks, settle
from triton_ascend_port.runtime.launcher import diverted
from triton_ascend_port.symmetric import LocalRank, host_barrier, run_local, window_of
from triton_ascend_port.symmetric.device import EPOCH

CPU = torch.device("cpu")


def in_a_new_thread(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def from_new_threads(rank, world, device):
    for seed in range(3):
        in_a_new_thread(calls.all_reduce, Rank(rank, world, device, seed), 8)
    settle(device)


def too_large_a_window(rank, world, device):
    with pytest.raises(MemoryError, match=r"needs? \d{16} bytes, but \S+ has \d+ free; .* smaller window_bytes"):
        tap.prepare(window_bytes=1 << 50, device=device)
    assert tap.transport_of() is None


def a_failed_start_and_then_threads(rank, world, device):
    too_large_a_window(rank, world, device)
    from_new_threads(rank, world, device)


@pytest.mark.ranks
def test_a_window_that_cannot_fit_is_refused_and_calls_then_work_from_any_thread(device):
    run_ranks(a_failed_start_and_then_threads, 2, device)


@pytest.mark.interpreter
@pytest.mark.parametrize("overlapping", [(True, True), (False, True)])
def test_a_call_while_another_thread_is_in_one_is_refused_and_counts(overlapping):
    def main(group):
        x, held = torch.ones(4), []
        tap.prepare(group, device="cpu")

        def interrupt(kernel, grid, args, options):
            if overlapping[group.rank()] and not held:
                with pytest.raises(RuntimeError, match=r"another thread is in a collective .* a group of its own"):
                    in_a_new_thread(tap.all_reduce, x, group)
            held.append((kernel, grid, args, options))

        with diverted(interrupt):
            first = tap.all_reduce(x, group)
        for kernel, grid, args, options in held:
            tap.runtime.launch(kernel, grid, CPU, *args, **options)
        assert first.tolist() == [2] * 4
        if all(overlapping):
            assert tap.all_reduce(x, group).tolist() == [2] * 4
        else:
            with pytest.raises(tap.PeerMismatchError, match="rank 1 alone had a call refused"):
                tap.all_reduce(x, group)
        host_barrier(group)
        tap.release(group)

    run_local(main, 2, "cpu")


@pytest.mark.gpu
def test_a_call_waits_for_the_one_before_on_another_stream(device):
    group, x = LocalRank(0, 1), torch.ones(4, 64, device=device)
    for _ in range(3):
        tap.all_gather(x, group)
    before, streams = int(window_of(group).control(0)[EPOCH.value]), [torch.cuda.Stream() for _ in range(2)]
    with torch.cuda.stream(streams[0]):
        torch.cuda._sleep(200_000_000)
        first = tap.all_gather(x, group)
    with torch.cuda.stream(streams[1]):
        second = tap.all_gather(x, group)
        assert int(window_of(group).control(0)[EPOCH.value]) == before + 2
        assert_equal((first, second), (x, x))
    tap.release(group)


@pytest.mark.gpu
def test_a_captured_call_waits_for_the_one_before_on_another_branch(device):
    group, x, branch = LocalRank(0, 1), torch.ones(4, 64, device=device), torch.cuda.Stream()
    tap.all_gather(x, group)
    epoch = window_of(group).control(0)[EPOCH.value]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        branch.wait_stream(trunk := torch.cuda.current_stream())
        with torch.cuda.stream(branch):
            torch.cuda._sleep(200_000_000)
            first = tap.all_gather(x, group)
        second, rounds = tap.all_gather(x, group), epoch.clone()
        trunk.wait_stream(branch)
    graph.replay()
    assert int(rounds) == 3
    assert_equal((first, second), (x, x))
    tap.release(group)


def test_a_tensor_that_only_wraps_others_is_refused_even_where_a_call_repeats():
    group, x = LocalRank(0, 1), torch.ones(4)
    for _ in range(2):
        tap.all_reduce(x, group)
    with pytest.raises(TypeError, match=r"x must be a plain tensor, got AsyncCollectiveTensor.* wait\(\)"):
        tap.all_reduce(AsyncCollectiveTensor(x), group)
    tap.release(group)


def everything_on(device):
    me = Rank(0, 1, device, group=LocalRank(0, 1))
    w, a = weights(me), activations(me, 4)
    results = [[call(a, w, me.group) for call in EVERYTHING.values()] for _ in range(3)]  # the last one is a repeat
    settle(device)
    tap.release(me.group)
    return results


@pytest.mark.gpu
def test_a_side_stream(device):
    expected = everything_on(device)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_equal(everything_on(device), expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_inputs_on_a_gpu_that_is_not_the_current_one(device):
    results = everything_on(torch.device("cuda", 1))
    torch.testing.assert_close(results, everything_on(device), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("name", EVERYTHING)
def test_without_a_process_group_the_message_says_how_to_make_one(name):
    me = Rank(0, 1, CPU)
    with pytest.raises(ValueError, match=r"start the ranks with torchrun and call .*init_process_group"):
        EVERYTHING[name](activations(me, 2), weights(me), None)
