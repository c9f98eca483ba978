"""The two windows of the token exchange, and what their words mean.

    attention rank   flag  int32 [micro_batches, capacity, slots]
                     data  16-bit [micro_batches, capacity, slots, pitch]            from the next multiple of 512
    FFN rank         info  int32 [workers, micro_batches, 2 + capacity * slots]      ready, layer, an entry a slot
                     inbox 16- or 8-bit [workers, micro_batches, capacity, slots, pitch]          likewise

A worker (an attention rank) waits until its record's `ready` is 0, writes rows and entries, and sets `ready`. The FFN
rank copies the rows out and then clears `ready`. It returns each row to its slot and sets that slot's flag, which
the worker clears once it has read the row. Every word goes back to 0 in each round, so no counter can wrap and a
replayed graph finds what the captured call found.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import round_up
from ..symmetric import Peers, local_ptr
from ..symmetric.device import NOTE_BYTES

# `ready` is 1 plus the number of tokens by which the message falls short of the capacity, and the receiver reads no
# entry of those. A worker that closes sets this bit for good.
CLOSED = tl.constexpr(1 << 30)

# An entry is the slot's local expert. Where slots share a row, the bits above say how many slots earlier it lies.
EXPERT_BITS = tl.constexpr(13)
EXPERT_MASK = tl.constexpr((1 << EXPERT_BITS.value) - 1)
FIRST_EMPTY = tl.constexpr(1_000_000)
EMPTY = tl.constexpr(2**31 - 1)

# A flag.
RETURNED = tl.constexpr(1)
DROPPED = tl.constexpr(2)  # the FFN rank could not take the row

# A worker's own record of a slot in flight is 0 for none, 1 + the rank that it went to, or one of these.
INACTIVE = tl.constexpr(-1)
UNROUTABLE = tl.constexpr(-2)

MAX_LOCAL_EXPERTS = 1 << EXPERT_BITS.value
MAX_SLOTS = 64
MAX_WORKERS = 256  # an FFN rank's notes hold 1 + each worker's rank, as int16
FILL_NOTE = tl.constexpr(MAX_WORKERS // 2)  # and after those the int32 of `records.py`

assert FIRST_EMPTY.value >= MAX_SLOTS * MAX_LOCAL_EXPERTS
assert NOTE_BYTES.value >= 4 * (FILL_NOTE.value + 1)


class ReturnLayout(NamedTuple):
    """An attention rank's window."""

    micro_batches: int
    capacity: int
    slots: int
    pitch: int  # elements
    data_at: int  # elements
    nbytes: int


class InboxLayout(NamedTuple):
    """An FFN rank's window."""

    workers: int
    micro_batches: int
    capacity: int
    slots: int
    pitch: int  # elements
    record: int  # int32 words
    inbox_at: int  # elements
    nbytes: int


@functools.lru_cache(256)
def return_layout(micro_batches: int, capacity: int, slots: int, pitch: int) -> ReturnLayout:
    count = _countable(micro_batches * capacity * slots)
    table = round_up(4 * count, 512)
    return ReturnLayout(micro_batches, capacity, slots, pitch, table // 2, table + 2 * count * pitch)


@functools.lru_cache(256)
def inbox_layout(workers: int, micro_batches: int, capacity: int, slots: int, pitch: int, itemsize: int) -> InboxLayout:
    count, record = _countable(workers * micro_batches * capacity * slots), 2 + capacity * slots
    table = round_up(4 * workers * micro_batches * record, 512)
    nbytes = table + itemsize * count * pitch
    return InboxLayout(workers, micro_batches, capacity, slots, pitch, record, table // itemsize, nbytes)


def least_pitch(hidden: int, int8: bool) -> int:
    """The elements that a row takes in an inbox slot. An int8 row's fp32 scale lies at the next multiple of 32."""
    return round_up(hidden, 32) + 4 if int8 else hidden


@triton.jit
def scale_bytes(row: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    """Where an int8 row's scale lies. It moves as four bytes, since the pitch need not align it."""
    return row + (HIDDEN + 31) // 32 * 32 + tl.arange(0, 4)


@triton.jit
def local_record(peers: Peers, worker: tl.tensor, micro_batch: tl.tensor, INBOX: tl.constexpr) -> tl.tensor:
    return local_ptr(peers, tl.int32) + (worker * INBOX.micro_batches + micro_batch) * INBOX.record


def _countable(slots: int) -> int:
    if slots >= 1 << 28:
        raise ValueError(f"a window must have fewer than 2^28 slots, got {slots}")
    return slots
