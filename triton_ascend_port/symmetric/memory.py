"""Allocates one window a rank, and maps all of them into every rank."""

import contextlib
import os
import tempfile

import torch

from .group import LocalRank, Rendezvous
from .reach import SHM, require_reach

_ASK_FOR_LESS = "for collectives, tap.prepare takes a smaller window_bytes"


def map_windows(meeting: Rendezvous, sizes: list[int], device: torch.device) -> list[torch.Tensor]:
    """Every rank's window as zeroed bytes. Each stays mapped for as long as any view of it lives."""
    if isinstance(meeting.group, LocalRank):
        return _map_within_process(meeting, meeting.group, sizes, device)
    require_reach(meeting, device)
    if device.type == "cuda":
        return _map_gpu_memory(meeting, sizes, device)
    return _map_shared_memory(meeting, sizes)


def _map_within_process(
    meeting: Rendezvous, group: LocalRank, sizes: list[int], device: torch.device
) -> list[torch.Tensor]:
    def allocate() -> None:
        group.windows[group.index] = torch.zeros(sizes[group.index], dtype=torch.uint8, device=device)

    meeting.together(allocate)
    windows = [group.windows.get(rank, group.windows[group.index]) for rank in range(group.world)]
    meeting.together(lambda: None)
    del group.windows[group.index]
    return windows


def _map_gpu_memory(meeting: Rendezvous, sizes: list[int], device: torch.device) -> list[torch.Tensor]:
    import torch.distributed._symmetric_memory as symm_mem

    group, windows = meeting.group, []
    assert not isinstance(group, LocalRank)

    def allocate() -> None:
        # torch wants one size on all ranks. Its `empty` would draw on a pool, and could hand back a released window
        # that a slow peer is still writing to.
        windows.append(symm_mem._SymmetricMemory.empty_strided_p2p((max(sizes),), (1,), torch.uint8, device).zero_())

    def attach() -> None:
        mapping = symm_mem.rendezvous(own := windows.pop(), group)
        for rank, size in enumerate(sizes):
            windows.append(own[:size] if rank == group.rank() else mapping.get_buffer(rank, (size,), torch.uint8))
            windows[-1].untyped_storage().mapping = mapping  # type: ignore[attr-defined]  # a peer's owns nothing

    with torch.cuda.device(device):
        meeting.together(lambda: _check_gpu_room(max(sizes), device))
        meeting.together(allocate)
        meeting.together(attach)
    return windows


def _map_shared_memory(meeting: Rendezvous, sizes: list[int]) -> list[torch.Tensor]:
    """The files never have a name, so no kind of exit leaves one behind. Peers open them through /proc."""
    windows: list[torch.Tensor] = []
    with contextlib.ExitStack() as files:

        def create() -> tuple[str, int]:
            descriptor = files.enter_context(tempfile.TemporaryFile(dir=SHM)).fileno()
            os.posix_fallocate(descriptor, 0, sizes[meeting.group.rank()])  # or a full /dev/shm is a SIGBUS later
            return f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino

        def attach() -> None:
            for rank, ((path, inode), size) in enumerate(zip(created, sizes, strict=True)):
                if not os.path.exists(path) or os.stat(path).st_ino != inode:
                    raise OSError(f"rank {rank} has gone, and its window with it")
                windows.append(torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu"))

        meeting.together(lambda: _check_room(sum(sizes)))
        created = meeting.together(create)
        meeting.together(attach)
    return windows


def _check_room(nbytes: int) -> None:
    disk = os.statvfs(SHM)
    if nbytes > (free := disk.f_bavail * disk.f_frsize):
        raise MemoryError(f"the ranks' windows need {nbytes} bytes, but {SHM} has {free} free; {_ASK_FOR_LESS}")


def _check_gpu_room(nbytes: int, device: torch.device) -> None:
    if nbytes > torch.cuda.mem_get_info(device)[0]:
        torch.cuda.empty_cache()  # a window does not come from torch's cache
    if nbytes > (free := torch.cuda.mem_get_info(device)[0]):
        raise MemoryError(f"each rank's window needs {nbytes} bytes, but {device} has {free} free; {_ASK_FOR_LESS}")
