"""Ranks as threads and streams of one process, sharing one device.

On one GPU these overlap for real, where processes only take turns, so this is the rig for races and for timing. It
says nothing about NVLink.
"""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from ..runtime import assume, describe
from .buffer import resolve_device
from .group import LocalRank


def run_local[Result](function: Callable[[LocalRank], Result], world: int, device: torch.device | str) -> list[Result]:
    """Call `function(group)` once for each of `world` ranks at the same time, and return the results in rank order.

    On a GPU each rank has its own stream and plans for its share of the SMs, so that one rank's spinning programs
    cannot keep another's from starting. Anything that waits for the whole device can still stall behind a spin:
    make windows first, rehearse the calls under `runtime.preload()`, and then meet at `host_barrier`.
    """
    device = resolve_device(device)
    card, store = describe(device), dist.HashStore()
    windows: dict[int, torch.Tensor] = {}
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # the ranks' streams do not wait for what the caller made

    def run(rank: int) -> Result:
        with contextlib.ExitStack() as stack:
            if device.type == "cuda":
                torch.cuda.set_device(device)
                stream = torch.cuda.Stream(device)
                stack.enter_context(torch.cuda.stream(stream))
                stack.callback(stream.synchronize)
                stack.enter_context(assume(card._replace(sm_count=max(1, card.sm_count // world))))
            return function(LocalRank(rank, world, store, windows))

    with ThreadPoolExecutor(world) as threads:
        return list(threads.map(run, range(world)))
