"""Peers that never call, come late, exit or are killed."""

import itertools
import os
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import triton_ascend_port as tap
from tests.serving.operators import COLLECTIVES, OPERATORS, PROTOCOLS, member, opened
from tests.support.marks import quick
from tests.support.ranks import run_ranks
from tests.support.timing import AtEachStep, clock_running, held_launches
from triton_ascend_port.runtime.interpreter import executed_by
from triton_ascend_port.symmetric import host_barrier, run_local
from triton_ascend_port.symmetric.device import FAULT
from triton_ascend_port.symmetric.group import exchange
from triton_ascend_port.symmetric.processes import Processes, this_process

pytestmark = pytest.mark.interpreter

TIMEOUT, TICK = 100, 20  # seconds on the kernels' clock, which these tests drive


def cause_of(call, *args):
    with pytest.raises(tap.CommunicationError) as raised:
        call(*args)
    return raised.type, str(raised.value)


@pytest.mark.parametrize("name", quick(OPERATORS, [*PROTOCOLS, "streamed", "all_reduce_rms_norm"]))
@pytest.mark.parametrize("absent", [0, 1])
def test_a_peer_that_never_calls_is_named_within_one_timeout_and_for_good(name, absent):
    faults = []

    def main(group):
        with opened(name, group, timeout=TIMEOUT) as operator:
            faults.append(operator.buffer.control(group.rank())[FAULT.value])
            causes = [cause_of(operator.step, 0)] if group.rank() != absent else []
            host_barrier(group)
            causes += [cause_of(operator.step, seed) for seed in (1, 2)]
            host_barrier(group)
        return causes

    with clock_running(lambda: 0.02 if any(faults) else 1, TICK) as now:  # each later wait reads it twice
        [(kind, message)] = set(itertools.chain(*run_local(main, 2, "cpu")))
    assert kind is tap.PeerTimeoutError
    assert re.match(rf"rank {1 - absent} timed out waiting for \w.* from rank {absent}\. ", message)
    assert TIMEOUT < now() < 2 * TIMEOUT


@pytest.mark.parametrize("name", quick(OPERATORS, PROTOCOLS))
def test_a_faulted_rank_sends_nothing_more(name):
    def main(group):
        with opened(name, group) as operator:
            if group.rank() == 1:
                operator.buffer.abandon()
            host_barrier(group)
            if group.rank() == 0:  # whose host has not heard, so the kernels run
                before = operator.buffer.view(1).clone()
                assert "rank 1 raised an exception" in cause_of(operator.step, 0)[1]
                assert torch.equal(operator.buffer.view(1), before), "it wrote to its peer"

    run_local(main, 2, "cpu")


def test_a_fault_ends_the_waits_that_are_under_way():
    waiting, faulted = threading.Event(), threading.Event()

    def main(group):
        with opened("all_reduce", group, timeout=TIMEOUT) as operator:
            if group.rank() == 0:
                return cause_of(operator.step, 0)
            waiting.wait()
            operator.buffer.abandon()
            faulted.set()

    with clock_running(lambda: waiting.set() or faulted.is_set(), TICK) as now:
        assert "rank 1 raised an exception" in run_local(main, 2, "cpu")[0][1]
    assert now() < TIMEOUT, "the wait went on"


@pytest.mark.parametrize("name", quick(OPERATORS, PROTOCOLS[1:3]))
def test_pauses_just_under_the_timeout_change_nothing(name):
    until = [0]

    def main(group):
        with opened(name, group, timeout=TIMEOUT) as operator:
            for slow in range(2):
                host_barrier(group)
                if group.rank() == slow:
                    until[0] += TIMEOUT - TICK
                    while now() < until[0]:
                        time.sleep(0.01)
                operator.step(slow)

    with clock_running(lambda: now() < until[0], TICK) as now:
        run_local(main, 2, "cpu")


def test_a_peer_that_misses_the_first_call_is_named_at_once_by_later_ones():
    gave_up, released = threading.Event(), threading.Barrier(2)

    def main(group):
        x = torch.ones(4)
        if group.rank() == 0:
            first = cause_of(lambda: tap.all_reduce(x, group, timeout=0.05))
            assert re.search("timed out after 0.05 s waiting for rank 1", first[1])
            assert cause_of(lambda: tap.all_reduce(x, group, timeout=60)) == first
            gave_up.set()
        gave_up.wait(120)
        tap.release(group)
        released.wait(120)
        COLLECTIVES["all_reduce"](member(group))
        tap.release(group)

    run_local(main, 2, "cpu")


def test_a_fault_that_no_call_raised_outlives_its_window():
    def main(group):
        with opened("all_gather", group) as operator:
            with held_launches(torch.device("cpu")) as graph:
                tap.all_gather(torch.ones(4, dtype=torch.int32), group)  # whose zeros could pass for a result
            if group.rank() == 1:
                operator.buffer.abandon()
            host_barrier(group)
            if group.rank() == 0:
                graph[0]()

    run_local(main, 2, "cpu")
    assert "rank 1 raised an exception" in cause_of(tap.check)[1]
    tap.check()


def losing_ranks(rank, world, device, cases, folder):
    """Each case has a victim of its own. It is rank 1 of its group of three, or in the last case rank 2."""
    survivors = [0, world - 2]
    processes = Processes(exchange(dist.group.WORLD, this_process(), 120, "say who it is"))
    victims = [peer for peer in range(world) if peer not in survivors]
    groups = [dist.new_group([*survivors, victim]) for victim in victims]
    for (name, last_step), victim, group in zip(cases, victims, groups, strict=True):
        if rank not in (*survivors, victim):
            continue
        with opened(name, group, timeout=TIMEOUT) as operator:
            if rank == victim:
                die_in(operator, last_step)
            with clock_running(lambda victim=victim: victim in processes.exited(), TICK):
                survive(operator, dist.get_group_rank(group, victim))
            if victim == victims[-1]:  # beside the faulted window, which is still open
                COLLECTIVES["all_reduce"](member(dist.new_group(survivors, use_local_synchronization=True)))
                tap.check()

    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/new", 2), rank=survivors.index(rank), world_size=2)
    COLLECTIVES["all_gather"](member(dist.group.WORLD))


def die_in(operator, last_step):
    """Be killed before that put, signal or wait; with None, or if the call has fewer, exit."""
    if last_step is not None:
        with executed_by(AtEachStep(0, lambda at: len(at.steps) > last_step and os.kill(os.getpid(), signal.SIGKILL))):
            operator.step(0)
    os._exit(0)


def survive(operator, victim):
    """A call may still end well, if the victim had sent all that it needs."""
    kind, message = cause_of(lambda: [operator.step(seed) for seed in range(3)])
    assert kind is tap.PeerTimeoutError
    assert re.search(rf"timed out waiting for .*rank {victim}(, which)? has exited", message), message
    assert cause_of(operator.step, 3) == (kind, message)


def lose(cases, folder):
    world = len(cases) + 2
    victims = [*range(1, world - 2), world - 1]
    run_ranks(losing_ranks, world, torch.device("cpu"), cases, str(folder), may_die=victims)


@pytest.mark.ranks
def test_survivors_name_a_rank_that_exits_or_is_killed_mid_call_and_start_again(tmp_path):
    lose([("npu tokens", None), ("all_gather ring", 5), ("all_reduce two-shot", 12), ("TokenExchange", 9)], tmp_path)


@pytest.mark.long
@pytest.mark.ranks
@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("first", [0, 1, 2])
def test_a_rank_is_killed_at_any_step(name, first, tmp_path):
    steps = [None, *range(first, 21, 3)]
    lose([(name, step) for step in steps[3 * first + 1 :] + steps[: 3 * first + 1]], tmp_path)
