"""What a long-lived process holds: memory, mappings, descriptors, threads and kernels."""

import collections
import contextlib
import gc
import os
import signal
import stat
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import triton_ascend_port as tap
from tests.collectives.test_compiled import CALLS
from tests.serving.operators import OPERATORS, PROTOCOLS, opened
from tests.support.ranks import run_ranks, settle
from triton_ascend_port.runtime import compiled
from triton_ascend_port.runtime.capturing import dry_run
from triton_ascend_port.symmetric import LocalRank, host_barrier, memory

CPU = torch.device("cpu")


def window_mappings():
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/#" in line]


def holdings():
    gc.collect()
    kinds = collections.Counter(map(type, gc.get_objects()))
    return {
        "mappings": len(window_mappings()),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": threading.active_count(),
        "tensors": kinds[torch.Tensor],
        "kernels": len(compiled._variants),
        "GPU bytes": torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0,
    }


def assert_steady(work, repeats):
    """After two runs have filled every cache, more of them hold nothing more."""
    for _ in range(2):
        work()
    before, blocks = holdings(), sys.getallocatedblocks()
    for _ in range(repeats):
        work()
    assert holdings() == before
    return sys.getallocatedblocks() - blocks


def test_a_leak_is_seen():
    kept = []
    with pytest.raises(AssertionError, match="tensors"):
        assert_steady(lambda: kept.append(torch.empty(0)), 1)


def open_use_and_close(rank, world, device, names, repeats):
    def work():
        for name in names:
            with opened(name, dist.group.WORLD, device) as operator:
                operator.step(0)
                settle(device)
                host_barrier(dist.group.WORLD)
            assert not window_mappings(), name  # though the closed objects are still alive

    gc.freeze()  # the imports' objects, which would make each count slow
    assert_steady(work, repeats)


@pytest.mark.ranks
def test_making_and_closing_windows_holds_nothing():
    run_ranks(open_use_and_close, 2, CPU, PROTOCOLS[1:], 1)


@pytest.mark.long
@pytest.mark.ranks
def test_making_and_closing_many_windows_holds_nothing(device):
    run_ranks(open_use_and_close, 2, device, list(OPERATORS), 5)


def drop_groups(rank, world, device):
    def work():
        group = dist.new_group()
        tap.all_gather(torch.ones(1), group)
        tap.npu.open_window(group, 8, device=device)
        tap.SymmetricBuffer(8, group, device=device)  # dropped, not closed
        host_barrier(dist.group.WORLD)
        dist.destroy_process_group(group)

    gc.freeze()
    assert_steady(work, 2)
    assert not window_mappings()


@pytest.mark.ranks
def test_a_destroyed_group_takes_its_windows_with_it():
    run_ranks(drop_groups, 2, CPU)


def call_many_times(rank, world, device, name, calls):
    with opened(name, dist.group.WORLD, device) as operator:
        gc.freeze()
        assert assert_steady(lambda: (operator.step(0), operator.step(1)), calls // 2) < calls
        host_barrier(dist.group.WORLD)


@pytest.mark.long
@pytest.mark.ranks
@pytest.mark.parametrize("name", PROTOCOLS)
def test_a_thousand_calls_hold_nothing(name, device):
    run_ranks(call_many_times, 2, device, name, 1000, limit=3000)


@pytest.mark.compiles
def test_thousands_of_calls_on_a_gpus_host_path_hold_nothing():
    group, meta = LocalRank(3, 8), torch.device("meta")
    sizes = {"hidden": 7168, "capacity": 512, "experts": 256, "top_k": 8, "shared_experts": 1, "micro_batches": 2}
    x, weights = torch.empty(128, 7168, dtype=torch.bfloat16, device=meta), torch.empty(128, 8, device=meta)
    y, ids = x.new_empty(1152, 7168), weights.int()

    def work():
        CALLS["norm"](group, 64)
        worker.dispatch(x, ids, layer=next(layers))
        server.reply(y, server.receive(len(y), micro_batch=0))
        worker.combine(weights)

    with dry_run(90), contextlib.ExitStack() as stack:
        worker, server = (
            stack.enter_context(tap.TokenExchange(LocalRank(rank, 8), range(4), range(4, 8), device=meta, **sizes))
            for rank in (0, 4)
        )
        stack.callback(tap.release, group)
        layers = iter(range(10**6))
        assert assert_steady(work, 1000) < 500


def in_shm():
    """The files there that this process maps or holds open."""
    targets = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    targets += [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    return {target for target in targets if target.startswith("/dev/shm/")}


def watch_creation(rank, world, device, folder):
    """A file with no name goes with its last user, however that ends. The last rank is killed while it makes one."""
    others, allocate, files = in_shm(), os.posix_fallocate, []

    def noting(descriptor, *extent):
        files.append(os.fstat(descriptor))
        allocate(descriptor, *extent)
        if rank == 1 and len(files) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    os.umask(0)
    os.posix_fallocate = noting
    with tap.SymmetricBuffer(4096, device=device):
        assert [name.endswith(" (deleted)") for name in in_shm() - others] == [True] * world
    assert (files[0].st_nlink, stat.S_IMODE(files[0].st_mode)) == (0, 0o600)

    memory.SHM = folder
    host_barrier(dist.group.WORLD)
    with pytest.raises(tap.PeerTimeoutError, match="waiting for rank 1 to make a window"):
        tap.SymmetricBuffer(4096, device=device, timeout=3)
    assert not any(folder in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())


@pytest.mark.ranks
def test_a_window_never_has_a_name_and_only_its_user_may_open_it(tmp_path):
    run_ranks(watch_creation, 2, CPU, str(tmp_path), may_die=[1])
    assert not list(tmp_path.iterdir())
