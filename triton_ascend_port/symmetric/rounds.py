"""The device side of a collective's rounds. `channel.py` is the host side.

A round moves at most one half of the window's data, and consecutive rounds alternate between the two halves. In
every round, even an empty one, one program runs `handshake`: it sends this rank's header to every rank and waits for
everyone's. A rank can so be one round ahead of a peer and never two, and a half is free again when its turn comes,
with no reset and no barrier.

Flags are compared for equality with the round's `stamp`: the epoch, plus the count of refused calls, plus a 60-bit
digest of the header. One wait therefore shows both that data has landed and that its sender made the same call. A
flag from a different call never matches, and the spin on it ends when `handshake` faults the window.

    now = begin_round(call)
    ticket = take_ticket(tickets(call.peers))
    while ticket < items:
        if ticket == 0:
            handshake(call, now)
        ...                                     # store to round_data(...), signal(round_flags(...) + i, now.stamp)
        ticket = take_ticket(tickets(call.peers))
    end_round(call, now)
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import message_code
from .device import (
    EPOCH,
    REFUSALS,
    Peers,
    healthy,
    leave,
    local_ptr,
    my_rank,
    peer_ptr,
    signal,
    spread_fault,
    tickets,
    wait_all,
)
from .faults import MISMATCH, pack_fault

MAX_WORLD = tl.constexpr(32)
FLAG_COUNT = tl.constexpr(1 << 14)

# A half, in int64 words: a header slot for each sender, then the flags, then the data.
SLOT_WORDS = tl.constexpr(16)  # arrival flag, refusals, header words
FLAGS_AT = tl.constexpr(MAX_WORLD.value * SLOT_WORDS.value)
DATA_AT = tl.constexpr(FLAGS_AT.value + FLAG_COUNT.value)

_A_CALL = message_code("its call to the collective")


class Call(NamedTuple):
    """A round as a kernel argument, from `Collective.round`."""

    peers: Peers
    half_words: tl.tensor
    header: tuple  # of int64, the digest first


class Round(NamedTuple):
    rank: tl.tensor
    epoch: tl.tensor
    stamp: tl.tensor  # what this round's flags are set to
    half: tl.tensor  # in words from the start of a buffer


@triton.jit
def begin_round(call: Call) -> Round:
    epoch = tl.load(call.peers.control + EPOCH)
    stamp = call.header[0] + epoch + tl.load(call.peers.control + REFUSALS)
    return Round(my_rank(call.peers), epoch, stamp, (epoch & 1) * call.half_words)


@triton.jit
def round_flags(call: Call, now: Round, peer: tl.tensor = None) -> tl.tensor:
    """This round's `FLAG_COUNT` int64 flags on `peer` (a scalar or a 1-D block), or on this rank."""
    return _half(call, now, peer) + FLAGS_AT


@triton.jit
def round_data(call: Call, now: Round, DTYPE: tl.constexpr, peer: tl.tensor = None) -> tl.tensor:
    """This round's `Collective.capacity` bytes on `peer`, or on this rank."""
    return (_half(call, now, peer) + DATA_AT).to(tl.pointer_type(DTYPE))


@triton.jit
def handshake(call: Call, now: Round) -> None:
    """Work item 0 of every round: exchange headers with all ranks, and fault the window if they differ."""
    ranks = tl.arange(0, call.peers.LANES)
    real = ranks < call.peers.WORLD
    if healthy(call.peers):
        theirs = _half(call, now, tl.where(real, ranks, 0)) + now.rank * SLOT_WORDS
        tl.store(theirs + 1, tl.load(call.peers.control + REFUSALS), mask=real)
        for word in tl.static_range(len(call.header)):
            tl.store(theirs + 2 + word, call.header[word], mask=real)
        signal(theirs, now.epoch + 1, real)

        slots = _half(call, now, None) + ranks * SLOT_WORDS
        if wait_all(call.peers, slots, now.epoch + 1, real, ranks, _A_CALL):
            differs = tl.load(slots + 1, mask=real) != tl.load(call.peers.control + REFUSALS)
            for word in tl.static_range(len(call.header)):
                differs |= tl.load(slots + 2 + word, mask=real) != call.header[word]
            odd = tl.min(tl.where(real & differs, ranks, call.peers.WORLD))
            cause = pack_fault(MISMATCH, 0, now.rank.to(tl.int64), odd, now.epoch)
            spread_fault(call.peers, tl.where(odd < call.peers.WORLD, cause, 0))


@triton.jit
def end_round(call: Call, now: Round) -> None:
    """Every program of a round's last launch ends with this. Earlier launches that take tickets end with `leave`."""
    tl.store(call.peers.control + EPOCH, now.epoch + 1, mask=leave(tickets(call.peers)))


@triton.jit
def _half(call: Call, now: Round, peer: tl.tensor) -> tl.tensor:
    if peer is None:
        return local_ptr(call.peers, tl.int64) + now.half
    else:
        return peer_ptr(call.peers, peer, tl.int64) + now.half
