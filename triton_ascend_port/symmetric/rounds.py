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

A tally is a flag that many programs set together, with no step between them and the receiver. Each `credit` adds the
amount that it delivered times a weight made from the stamp, so a tally equals its total times that weight only when
all of it has landed, from the same call, however the sender cut up the work. Tallies start a round at zero: the
program that ends the round takes the totals off again with `retire`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import interpreted_as, message_code
from .device import (
    EPOCH,
    FAULT,
    REFUSALS,
    TICKETS,
    Peers,
    healthy,
    leave,
    local_ptr,
    my_rank,
    peek,
    peer_ptr,
    signal,
    spread_fault,
    tickets,
    wait_all,
    wait_until,
)
from .faults import MISMATCH, pack_fault

MAX_WORLD = tl.constexpr(32)
FLAG_COUNT = tl.constexpr(1 << 14)
TALLY_COUNT = tl.constexpr(1 << 13)

# A half, in int64 words: a header slot for each sender, then the flags, the tallies and the data.
SLOT_WORDS = tl.constexpr(16)  # arrival flag, refusals, header words
FLAGS_AT = tl.constexpr(MAX_WORLD.value * SLOT_WORDS.value)
TALLIES_AT = tl.constexpr(FLAGS_AT.value + FLAG_COUNT.value)
DATA_AT = tl.constexpr(TALLIES_AT.value + TALLY_COUNT.value)

_FAULTED = tl.constexpr(1 << 30)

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
def round_tallies(call: Call, now: Round, peer: tl.tensor = None) -> tl.tensor:
    """This round's `TALLY_COUNT` tallies on `peer`, or on this rank."""
    return _half(call, now, peer) + TALLIES_AT


@triton.jit
def round_data(call: Call, now: Round, DTYPE: tl.constexpr, peer: tl.tensor = None) -> tl.tensor:
    """This round's `Collective.capacity` bytes on `peer`, or on this rank."""
    return (_half(call, now, peer) + DATA_AT).to(tl.pointer_type(DTYPE))


@triton.jit
def first_item(call: Call) -> "tuple[tl.tensor, tl.tensor]":
    """`take_ticket` and `healthy`, in one round trip to memory."""
    is_ticket = tl.arange(0, 2) == 0
    words = call.peers.control + tl.where(is_ticket, TICKETS, FAULT)
    read = tl.atomic_add(words, is_ticket.to(tl.int64), sem="relaxed", scope="sys")
    both = _uniform(tl.sum(tl.where(is_ticket, read.to(tl.int32), tl.where(read != 0, _FAULTED, 0))))
    if both >= _FAULTED:
        tl.store(call.peers.host_fault, peek(call.peers.control + FAULT))
    return both & (_FAULTED - 1), both < _FAULTED


@triton.jit
def next_item(call: Call, items: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    """`first_item` again, unless each of the round's `items` has a program to itself."""
    item, ok = tl.cast(items, tl.int32), tl.full((), True, tl.int1)
    if items > tl.num_programs(0):
        item, ok = first_item(call)
    return item, ok


@triton.jit
def credit(now: Round, tallies: tl.tensor, amounts: tl.tensor, mask: tl.tensor = None) -> None:
    """Add to a block of tallies, once all that this program has stored is done."""
    tl.debug_barrier()
    tl.atomic_add(tallies, _weighted(now, amounts), mask=mask, sem="release", scope="sys")


@triton.jit
def credited(now: Round, tallies: tl.tensor, totals: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Whether a block of tallies has reached its totals, without waiting. If so, what they cover may be read."""
    short = tl.max((mask & (peek(tallies, mask) != _weighted(now, totals))).to(tl.int32))
    tl.debug_barrier()
    return _uniform(short) == 0


@triton.jit
def wait_credited(
    call: Call,
    now: Round,
    tallies: tl.tensor,
    totals: tl.tensor,
    mask: tl.tensor,
    senders: tl.tensor,
    AWAITED: tl.constexpr,
) -> tl.tensor:
    """`wait_all` for a block of tallies to reach their totals."""
    # `_late_sender` takes two round trips to memory, to name the right rank. Most waits are short, and polls take one.
    arrived, polls = tl.full((), False, tl.int1), _quick_polls()
    while ~arrived & (polls > 0):
        arrived, polls = credited(now, tallies, totals, mask), polls - 1
    if not arrived:
        ended, _ = wait_until(call.peers, AWAITED, _late_sender, (call, now, tallies, totals, mask, senders))
        arrived = _uniform(ended.to(tl.int32)) != 0
    return arrived


@triton.jit
def retire(now: Round, tallies: tl.tensor, totals: tl.tensor, mask: tl.tensor) -> None:
    """Take the round's totals off a block of tallies. A credit that nobody waited for may still be on its way."""
    tl.atomic_add(tallies, -_weighted(now, totals), mask=mask, sem="relaxed", scope="sys")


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
def end_round(call: Call, now: Round) -> tl.tensor:
    """Every program of a round's last launch ends with this. Earlier launches that take tickets end with `leave`.

    True in the program that leaves last.
    """
    last = leave(tickets(call.peers))
    tl.store(call.peers.control + EPOCH, now.epoch + 1, mask=last)
    return last


@interpreted_as(lambda scalar: scalar)
@triton.jit
def _uniform(scalar: tl.tensor) -> tl.tensor:
    """Shows ptxas that a warp agrees on an int32, so that code which branches on it keeps the uniform registers."""
    return tl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [scalar], tl.int32, False, 1)


@interpreted_as(lambda: tl.full((), 1, tl.int32))  # there a quick poll only keeps the sender off the core
@triton.jit
def _quick_polls() -> tl.tensor:
    return tl.full((), 64, tl.int32)


@triton.jit
def _late_sender(
    call: Call, now: Round, tallies: tl.tensor, totals: tl.tensor, mask: tl.tensor, senders: tl.tensor
) -> "tuple[tl.tensor, tl.tensor]":
    """A sender may be late only because it waits for another rank, so one that has not made the call comes first."""
    WORLD: tl.constexpr = call.peers.WORLD
    late = tl.min(tl.where(mask & (peek(tallies, mask) != _weighted(now, totals)), senders, WORLD)).to(tl.int32)
    ranks = tl.arange(0, call.peers.LANES)
    others = (ranks < WORLD) & (ranks != now.rank)
    arrivals = peek(_half(call, now, None) + ranks * SLOT_WORDS, others)
    absent = tl.min(tl.where(others & (arrivals != now.epoch + 1), ranks, WORLD))
    return tl.where(late == WORLD, -1, tl.where(absent < WORLD, absent, late)), late


@triton.jit
def _weighted(now: Round, amounts: tl.tensor) -> tl.tensor:
    return amounts * (2 * now.stamp + 1)  # odd, so that different amounts never wrap to one value


@triton.jit
def _half(call: Call, now: Round, peer: tl.tensor) -> tl.tensor:
    if peer is None:
        return local_ptr(call.peers, tl.int64) + now.half
    else:
        return peer_ptr(call.peers, peer, tl.int64) + now.half
