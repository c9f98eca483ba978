"""Symmetric buffers, and the only code that spells out memory ordering. `device.py` has the rules for kernels."""

from .buffer import SymmetricBuffer, check
from .channel import Collective, prepare, release, window_of
from .device import (
    Peers,
    healthy,
    leave,
    local_ptr,
    my_rank,
    peek,
    peer_ptr,
    put,
    signal,
    take_ticket,
    tickets,
    wait,
    wait_all,
)
from .faults import CommunicationError, PeerMismatchError, PeerTimeoutError
from .group import Group, LocalRank, host_barrier, resolve_group
from .header import Header
from .local import run_local
from .rounds import Call, Round, begin_round, end_round, handshake, round_data, round_flags

__all__ = [
    "Call",
    "Collective",
    "CommunicationError",
    "Group",
    "Header",
    "LocalRank",
    "PeerMismatchError",
    "PeerTimeoutError",
    "Peers",
    "Round",
    "SymmetricBuffer",
    "begin_round",
    "check",
    "end_round",
    "handshake",
    "healthy",
    "host_barrier",
    "leave",
    "local_ptr",
    "my_rank",
    "peek",
    "peer_ptr",
    "prepare",
    "put",
    "release",
    "resolve_group",
    "round_data",
    "round_flags",
    "run_local",
    "signal",
    "take_ticket",
    "tickets",
    "wait",
    "wait_all",
    "window_of",
]
