"""Whether the ranks of a group can map each other's memory, and signal through it.

Host names play no part: two containers may share one and nothing else, or differ in it and share everything.
"""

import contextlib
import ctypes
import os
import secrets
import socket
import tempfile
import weakref
from typing import Any, Literal, NamedTuple, cast, get_args

import torch

from .faults import CommunicationError
from .group import Group, LocalRank, Rendezvous

Transport = Literal["window", "distributed"]

TRANSPORT_VARIABLE = "TRITON_ASCEND_PORT_TRANSPORT"
SHM = "/dev/shm"

_SHARING_VARIABLE = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"
_PEER_ACCESS, _NATIVE_ATOMICS = 2, 3  # of CUdevice_P2PAttribute

# Groups for which windows were asked by name, so that their ranks count as one node whoever launched them.
_forced: weakref.WeakSet[Group] = weakref.WeakSet()


class _Whereabouts(NamedTuple):
    host: str
    agent: str | None  # torchrun's number for the node
    path: str  # of a file that the rank holds open
    inode: int
    token: str  # what the file holds
    folder: list[int]  # the identity of the temporary directory
    gpu: str | None  # a UUID
    gpu_index: int | None


def gpu_obstacle(first: int, second: int) -> str | None:
    """Why the GPUs with these indices in this process cannot share windows, or None if they can."""
    if first == second:
        return None
    if not _link_has(_PEER_ACCESS, first, second):
        return f"GPUs {first} and {second} have no peer access"
    if not _link_has(_NATIVE_ATOMICS, first, second):
        return f"the link between GPUs {first} and {second} has no native atomics, which signals need (NVLink has them)"
    return None


def wanted_transport(transport: str | None) -> Transport | None:
    """The argument, else the environment's. None leaves the choice to the library."""
    name = "transport" if transport is not None else TRANSPORT_VARIABLE
    given = transport if transport is not None else os.environ.get(TRANSPORT_VARIABLE) or "auto"
    if given not in ("auto", *get_args(Transport)):
        raise ValueError(f"{name} must be 'window', 'distributed' or 'auto', got {given!r}")
    return None if given == "auto" else cast(Transport, given)


def force_one_node(group: Group, forced: bool) -> None:
    (_forced.add if forced else _forced.discard)(group)


def find_obstacle(meeting: Rendezvous, device: torch.device) -> str | None:
    """Why the ranks cannot share windows, or None if they can. Collective, and the same on every rank."""
    if isinstance(meeting.group, LocalRank):
        return None
    rank = meeting.group.rank()
    with contextlib.ExitStack() as files:

        def locate() -> _Whereabouts:
            return _locate(meeting.group, device, files.enter_context(tempfile.TemporaryFile(dir=SHM)).fileno())

        everyone = [_Whereabouts(*each) for each in meeting.together(locate)]

        def look_round() -> str | None:
            for peer, theirs in enumerate(everyone):
                if peer != rank and (obstacle := _obstacle_between(everyone[rank], theirs)):
                    return (
                        f"rank {rank} (on {everyone[rank].host}) cannot map rank {peer} (on {theirs.host}): {obstacle}"
                    )
            return None

        return next(filter(None, meeting.together(look_round)), None)


def require_reach(meeting: Rendezvous, device: torch.device) -> None:
    if obstacle := find_obstacle(meeting, device):
        raise CommunicationError(
            f"this group cannot share a window, since {obstacle}. Make a group of the ranks of one node for this; "
            "only the collectives (tap.all_reduce and its kin) also work across nodes"
        )


def _locate(group: Group, device: torch.device, descriptor: int) -> _Whereabouts:
    token = secrets.token_hex(16)
    os.write(descriptor, token.encode())
    folder = os.stat(tempfile.gettempdir())
    return _Whereabouts(
        socket.gethostname(),
        None if group in _forced or wanted_transport(None) == "window" else os.environ.get("GROUP_RANK"),
        f"/proc/{os.getpid()}/fd/{descriptor}",
        os.fstat(descriptor).st_ino,
        token,
        [folder.st_dev, folder.st_ino],
        _uuid(device.index) if device.type == "cuda" else None,
        device.index,
    )


def _obstacle_between(mine: _Whereabouts, theirs: _Whereabouts) -> str | None:
    if not _can_read(theirs):
        return "they are on different machines, or in different PID namespaces, or belong to different users"
    if None not in (mine.agent, theirs.agent) and mine.agent != theirs.agent:
        return (
            f"torchrun started them as nodes {mine.agent} and {theirs.agent} ({TRANSPORT_VARIABLE}=window joins them)"
        )
    if mine.gpu_index is None or theirs.gpu_index is None:
        return None
    if mine.folder != theirs.folder:
        return "they have different temporary directories, and torch passes GPU memory through sockets there"
    visible = [_uuid(index) for index in range(torch.cuda.device_count())]
    if theirs.gpu not in visible:
        return "its GPU is hidden from this rank (give every rank the same CUDA_VISIBLE_DEVICES)"
    if mine.gpu_index == theirs.gpu_index and os.environ.get(_SHARING_VARIABLE) != "1":
        return f"both use cuda:{mine.gpu_index}, which torch allows only with {_SHARING_VARIABLE}=1"
    return gpu_obstacle(mine.gpu_index, visible.index(theirs.gpu))


def _can_read(theirs: _Whereabouts) -> bool:
    """On another machine the path may name a stranger's pipe, so nothing is opened unless it looks right."""
    try:
        status = os.stat(theirs.path)
        if (status.st_ino, status.st_size) != (theirs.inode, len(theirs.token)):
            return False
        with open(theirs.path, "rb") as file:
            return file.read() == theirs.token.encode()
    except OSError:
        return False


def _uuid(index: int) -> str:
    gpu: Any = torch.cuda.get_device_properties(index)
    return str(gpu.uuid)


def _link_has(attribute: int, first: int, second: int) -> bool:
    torch.cuda.init()
    answer = ctypes.c_int()
    if code := ctypes.CDLL("libcuda.so.1").cuDeviceGetP2PAttribute(ctypes.byref(answer), attribute, first, second):
        raise RuntimeError(f"the CUDA driver gave error {code} when asked about GPUs {first} and {second}")
    return bool(answer.value)
