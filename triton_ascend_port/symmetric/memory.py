"""Allocates one window a rank, and maps all of them into every rank."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from .faults import CommunicationError, PeerMismatchError
from .group import Group, LocalRank, exchange

_SHM = "/dev/shm"


class Rendezvous:
    """The steps of making one window, which every rank takes together. A step that fails on one fails on all."""

    def __init__(self, group: Group, timeout: float) -> None:
        self.group, self._timeout = group, timeout

    def together(self, step: Callable[[], Any]) -> list[Any]:
        """Run `step` here, and return every rank's result."""
        try:
            result = step()
        except Exception as error:
            with contextlib.suppress(CommunicationError):
                self._exchange(None, str(error))
            raise
        replies = self._exchange(result, None)
        for rank, (_, failure) in enumerate(replies):
            if failure is not None:
                raise CommunicationError(f"rank {rank} could not make its window: {failure}")
        return [result for result, _ in replies]

    def agree(self, **terms: Any) -> None:
        """Raise on every rank unless all give the same JSON-able terms."""
        everyone = self.together(lambda: terms)
        for rank, theirs in enumerate(everyone):
            for name in everyone[0] | theirs:
                if theirs.get(name) != everyone[0].get(name):
                    raise PeerMismatchError(
                        f"the ranks must agree on {name}: rank 0 has {everyone[0].get(name)} "
                        f"and rank {rank} has {theirs.get(name)}"
                    )

    def _exchange(self, result: Any, failure: str | None) -> list[Any]:
        return exchange(self.group, (result, failure), self._timeout, "make a window")


def map_windows(meeting: Rendezvous, sizes: list[int], device: torch.device) -> tuple[list[torch.Tensor], object]:
    """Every rank's window as zeroed bytes, and whatever else must stay alive for them to stay mapped."""
    if isinstance(meeting.group, LocalRank):
        return _map_within_process(meeting, meeting.group, sizes, device), None
    meeting.agree(**{"the host (a window cannot span machines)": socket.gethostname()})
    if device.type == "cuda":
        return _map_gpu_memory(meeting, sizes, device)
    return _map_shared_memory(meeting, sizes), None


def _map_within_process(
    meeting: Rendezvous, group: LocalRank, sizes: list[int], device: torch.device
) -> list[torch.Tensor]:
    mine = torch.zeros(sizes[group.index], dtype=torch.uint8, device=device)
    meeting.together(lambda: group.windows.update({group.index: mine}))
    windows = [group.windows.get(rank, mine) for rank in range(group.world)]
    meeting.together(lambda: None)
    del group.windows[group.index]
    return windows


def _map_gpu_memory(meeting: Rendezvous, sizes: list[int], device: torch.device) -> tuple[list[torch.Tensor], object]:
    import torch.distributed._symmetric_memory as symm_mem

    assert not isinstance(meeting.group, LocalRank)
    # torch wants one size on all ranks. Its `empty` would draw on a pool, and could hand back a released window
    # that a slow peer is still writing to.
    allocated: list[torch.Tensor] = []
    allocate = symm_mem._SymmetricMemory.empty_strided_p2p
    with torch.cuda.device(device):
        meeting.together(lambda: allocated.append(allocate((max(sizes),), (1,), torch.uint8, device).zero_()))
        handle = symm_mem.rendezvous(allocated[0], meeting.group)
    windows = [handle.get_buffer(rank, (size,), torch.uint8) for rank, size in enumerate(sizes)]
    windows[meeting.group.rank()] = allocated[0][: sizes[meeting.group.rank()]]
    return windows, handle


def _map_shared_memory(meeting: Rendezvous, sizes: list[int]) -> list[torch.Tensor]:
    """The files never have a name, so no kind of exit leaves one behind. Peers open them through /proc."""
    windows: list[torch.Tensor] = []
    with contextlib.ExitStack() as files:

        def create() -> tuple[str, int]:
            descriptor = files.enter_context(tempfile.TemporaryFile(dir=_SHM)).fileno()
            os.posix_fallocate(descriptor, 0, sizes[meeting.group.rank()])  # or a full /dev/shm is a SIGBUS later
            return f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino

        def attach() -> None:
            for (path, inode), size in zip(created, sizes, strict=True):
                if not os.path.exists(path) or os.stat(path).st_ino != inode:
                    raise OSError(f"cannot reach {path}: CPU ranks must share a user and a PID namespace")
                windows.append(torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu"))

        meeting.together(lambda: _check_room(sum(sizes)))
        created = meeting.together(create)
        meeting.together(attach)
    return windows


def _check_room(nbytes: int) -> None:
    disk = os.statvfs(_SHM)
    if nbytes > (free := disk.f_bavail * disk.f_frsize):
        raise MemoryError(f"the ranks' windows need {nbytes} bytes, but {_SHM} has {free} free")
