"""Symmetric buffers, and the only code that spells out memory ordering. `device.py` has the rules for kernels."""

from .buffer import SymmetricBuffer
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
    wait_until,
)
from .faults import CommunicationError, PeerMismatchError, PeerTimeoutError
from .group import Group, LocalRank, host_barrier, resolve_group
from .header import Header
from .local import run_local
from .reach import gpu_obstacle
from .rounds import (
    Call,
    Round,
    begin_round,
    credit,
    credited,
    end_round,
    first_item,
    handshake,
    next_item,
    retire,
    round_data,
    round_flags,
    round_tallies,
    wait_credited,
)
from .watch import check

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
    "credit",
    "credited",
    "end_round",
    "first_item",
    "gpu_obstacle",
    "handshake",
    "healthy",
    "host_barrier",
    "leave",
    "local_ptr",
    "my_rank",
    "next_item",
    "peek",
    "peer_ptr",
    "prepare",
    "put",
    "release",
    "resolve_group",
    "retire",
    "round_data",
    "round_flags",
    "round_tallies",
    "run_local",
    "signal",
    "take_ticket",
    "tickets",
    "wait",
    "wait_all",
    "wait_credited",
    "wait_until",
    "window_of",
]
