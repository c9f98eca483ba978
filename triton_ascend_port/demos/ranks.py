"""Starting ranks on one machine, and joining them into a process group."""

import argparse
import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..symmetric.buffer import resolve_device
from ..symmetric.group import Group, exchange, resolve_timeout

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ


def torchrun_arguments(world: int) -> list[str]:
    """What makes `python` start `world` ranks that meet over loopback."""
    ranks = ["--nnodes=1", f"--nproc-per-node={world}", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", *ranks, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def torchrun(world: int, module: str, *args: str) -> int:
    """Run `module` as `world` ranks, and return the exit status."""
    command = [sys.executable, *torchrun_arguments(world), "-m", module, *args]
    return subprocess.call(command, env={"OMP_NUM_THREADS": "1", **LOOPBACK, **os.environ})


def highest(group: Group | None, value: float) -> float:
    """The largest `value` of any rank; with no group, this rank's. It touches no device."""
    return value if group is None else max(exchange(group, value, resolve_timeout(None), "report a measurement"))


def add_cpu_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cpu", action="store_true", help="run on the CPU even where there is a GPU")


def default_device(*, cpu: bool = False) -> torch.device:
    """Where a demo with no ranks runs."""
    return resolve_device("cpu" if cpu else None)


@contextlib.contextmanager
def joined(*, cpu: bool = False, **options: Any) -> Iterator[torch.device]:
    """Join the default process group, and yield this rank's device. `options` go to `init_process_group`.

    That is NCCL where each rank has a GPU to itself, and otherwise gloo, on shared GPUs or on the CPU.
    """
    rank, world = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    gpus = 0 if cpu else torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    if gpus >= world:
        dist.init_process_group("nccl", device_id=device, **options)
    else:
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
        dist.init_process_group("gloo", **options)
    yield device
    dist.destroy_process_group()  # not after an exception, when peers may never arrive
