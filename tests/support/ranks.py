"""Ranks as real processes. They fork from a server that has imported torch, so starting them takes under a second."""

import faulthandler
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

import triton_ascend_port as tap
from tests.support.memory import poison_empty_tensors
from triton_ascend_port.demos.ranks import LOOPBACK, joined

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "torch", "triton_ascend_port", __name__])


def run_ranks(function, world, device, *args, limit=300, may_die=()):
    """Call the module-level `function(rank, world, device, *args)` in `world` processes of one default group.

    Returns the results, which should be plain Python values, in rank order. Fails if a rank raises, dies (unless it
    is in `may_die`, when its result is None), or is still running after `limit` seconds.
    """
    with tempfile.TemporaryDirectory() as folder:
        pipes = [_context.Pipe() for _ in range(world)]
        processes = [
            _context.Process(target=_main, args=(function, rank, world, device.type, args, folder, limit, far))
            for rank, (_, far) in enumerate(pipes)
        ]
        for process, (_, far) in zip(processes, pipes, strict=True):
            process.start()
            far.close()
        try:
            return _collect({near: rank for rank, (near, _) in enumerate(pipes)}, limit + 5, may_die)
        finally:
            for process in processes:
                process.kill()
                process.join()


def settle(device):
    """Finish this rank's kernels and raise what they reported, which on the CPU the call itself has done."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    tap.check()


def _collect(pending, limit, may_die):
    results, deadline = [None] * len(pending), time.monotonic() + limit
    while pending:
        ready = wait(list(pending), deadline - time.monotonic())
        assert ready, f"ranks {sorted(pending.values())} hung"
        for pipe in ready:
            rank = pending.pop(pipe)
            try:
                failure, results[rank] = pipe.recv()
            except EOFError:
                failure = None if rank in may_die else "it died"
            assert failure is None, f"rank {rank} failed:\n{failure}"
    return results


def _main(function, rank, world, device_type, args, folder, limit, pipe):
    faulthandler.enable()
    faulthandler.dump_traceback_later(limit, exit=True)
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(world), **LOOPBACK)
    os.environ.setdefault("TRITON_ASCEND_PORT_TIMEOUT", "120")
    poison_empty_tensors()
    torch.manual_seed(0)
    try:
        store = dist.FileStore(f"{folder}/store", world)
        with joined(cpu=device_type == "cpu", store=store, rank=rank, world_size=world) as device:
            pipe.send((None, function(rank, world, device, *args)))
            pipe.recv()  # stay for the other ranks, until killed
    except BaseException:
        pipe.send((traceback.format_exc(), None))
