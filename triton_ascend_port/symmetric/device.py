"""Device functions over a `SymmetricBuffer`: address a peer, put, signal, wait, and hand out work.

A sender stores its data, then calls `signal`. A receiver calls `wait`, and reads only if that returned true.
Three rules keep a kernel from hanging:

- Number the work items in one order that all ranks share, let an item wait only on lower ones, and hand them out
  with `take_ticket`. Every lower item then belongs to a program that is running, whatever else fills the SMs.
- A lower ticket has started, not finished. Data from another program needs a flag even on the same rank, and only
  the program that `leave` names last may reset or announce anything for the launch as a whole.
- Each item checks `healthy` first. A faulted rank sends nothing more, and makes its outputs NaN.

Call all of these from the whole program, never under a condition that differs between its threads.
"""

import time
from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import interpreted_as
from ..runtime.interpreter import pause
from .faults import MAX_RANKS, TIMEOUT, pack_fault

# Each rank's window starts with a control block of int64 words. Peers write only FAULT and NOTES. Words that are
# written often have a cache line to themselves.
CONTROL_BYTES = tl.constexpr(1024)
FAULT = tl.constexpr(0)
RANK = tl.constexpr(16)
EPOCH = tl.constexpr(17)  # rounds finished
REFUSALS = tl.constexpr(18)  # calls refused
TICKETS = tl.constexpr(32)  # the two counters of `take_ticket` and `leave`
NOTES = tl.constexpr(48)  # from here on the block belongs to the protocol that uses the buffer, and to its peers
NOTE_BYTES = tl.constexpr(CONTROL_BYTES.value - 8 * NOTES.value)

_NOBODY = tl.constexpr(MAX_RANKS)


class Peers(NamedTuple):
    """A buffer as a kernel argument, from `SymmetricBuffer.peers()`."""

    control: tl.tensor  # this rank's window
    table: tl.tensor  # int64 [WORLD]: where each rank's window is mapped in this process
    host_fault: tl.tensor  # the host's copy of the fault word
    timeout: tl.tensor  # seconds
    WORLD: tl.constexpr
    LANES: tl.constexpr  # WORLD rounded up to a power of two


@triton.jit
def my_rank(peers: Peers) -> tl.tensor:
    return tl.load(peers.control + RANK).to(tl.int32)


@triton.jit
def local_ptr(peers: Peers, DTYPE: tl.constexpr) -> tl.tensor:
    """The start of this rank's buffer."""
    return (peers.control + CONTROL_BYTES // 8).to(tl.pointer_type(DTYPE))


@triton.jit
def peer_ptr(peers: Peers, peer: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The start of `peer`'s buffer. `peer` is a scalar or a 1-D block, and must lie in `0..WORLD-1`."""
    return (_control_of(peers, peer) + CONTROL_BYTES // 8).to(tl.pointer_type(DTYPE))


@triton.jit
def notes_of(start: tl.tensor) -> tl.tensor:
    """From a `local_ptr` or `peer_ptr`, that rank's `NOTE_BYTES` of zeroed space outside its buffer."""
    return start - NOTE_BYTES * 8 // start.dtype.scalar.element_ty.primitive_bitwidth


@triton.jit
def put(destination: tl.tensor, source: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Copy `count` contiguous elements, bit for bit. They are visible to a peer after the next `signal`."""
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(destination + at, tl.load(source + at, mask=at < count), mask=at < count)


@triton.jit
def signal(flag: tl.tensor, value: tl.tensor, mask: tl.tensor = None) -> None:
    """Set a flag, or a block of flags, once all that this program has stored or read is done."""
    tl.debug_barrier()  # one thread releases for all, and Triton before 3.9 does not wait for the others
    tl.atomic_xchg(flag, value, mask=mask, sem="release", scope="sys")


@triton.jit
def signal_locally(flag: tl.tensor, value: tl.tensor, mask: tl.tensor = None) -> None:
    """`signal` for other programs on this GPU alone, which spares it the system-wide fence."""
    tl.debug_barrier()
    tl.atomic_xchg(flag, value, mask=mask, sem="release", scope="gpu")


@triton.jit
def set_bits(flag: tl.tensor, bits: tl.tensor, mask: tl.tensor = None) -> tl.tensor:
    """`signal` that leaves the flag's other bits as they are. Returns what the flag held."""
    tl.debug_barrier()
    return tl.atomic_or(flag, bits, mask=mask, sem="release", scope="sys")


@triton.jit
def keep_bits(flag: tl.tensor, bits: tl.tensor, mask: tl.tensor = None) -> None:
    """`signal` that clears all of the flag but `bits`."""
    tl.debug_barrier()
    tl.atomic_and(flag, bits, mask=mask, sem="release", scope="sys")


@triton.jit
def peek(flag: tl.tensor, mask: tl.tensor = None) -> tl.tensor:
    """Read a flag, or a block of flags, with acquire order. Use the result, or Triton deletes the read."""
    return tl.atomic_add(flag, 0, mask=mask, sem="acquire", scope="sys")


@triton.jit
def wait(peers: Peers, flag: tl.tensor, value: tl.tensor, sender: tl.tensor, AWAITED: tl.constexpr) -> tl.tensor:
    """Spin until `flag == value`, and return true; or until the window faults, and return false.

    A timeout faults the window, naming rank `sender` and the `message_code` `AWAITED`.
    """
    arrived, _ = wait_until(peers, AWAITED, _probe_flag, (flag, value, sender))
    return arrived


@triton.jit
def wait_all(
    peers: Peers, flags: tl.tensor, value: tl.tensor, mask: tl.tensor, senders: tl.tensor, AWAITED: tl.constexpr
) -> tl.tensor:
    """`wait` for a block of flags in one round trip to memory. `value` and `senders` broadcast against `flags`."""
    arrived, _ = wait_until(peers, AWAITED, _probe_flags, (flags, value, mask, senders))
    return arrived


@triton.jit
def wait_until(peers: Peers, AWAITED: tl.constexpr, PROBE: tl.constexpr, arguments: tl.tuple) -> tl.tuple:
    """Spin until a condition holds or the window faults. Returns whether it holds, and what was last seen.

    `PROBE(*arguments)` peeks at flags, and returns a rank that is still awaited (negative if none is) and what it
    saw. That rank must be the same in every thread. A reduction over peeks is: one thread reads each flag, and Triton
    broadcasts what it read.
    """
    late, seen = PROBE(*arguments)
    if late >= 0:
        fault, start, turn = tl.zeros((), tl.int64), clock_ns(), tl.zeros((), tl.int32)
        while (late >= 0) & (fault == 0):
            if turn % 4 == 0:  # on every turn this would double the time that it takes to notice the flags
                fault = _poll_fault(peers, start, late, AWAITED)
            late, seen = PROBE(*arguments)
            turn += 1
        spread_fault(peers, fault)
    tl.debug_barrier()  # each flag was acquired by one thread, on behalf of all
    return late < 0, seen


@triton.jit
def healthy(peers: Peers) -> tl.tensor:
    """Whether the window has not faulted."""
    fault = peek(peers.control + FAULT)
    tl.store(peers.host_fault, fault, mask=fault != 0)
    return fault == 0


@triton.jit
def fault_flag(peers: Peers) -> tl.tensor:
    """An int32 that is 0 until the window faults. Waiting for that 0 among other flags saves `healthy` its own trip."""
    return (peers.control + FAULT).to(tl.pointer_type(tl.int32))  # the low half, which holds the kind


@triton.jit
def take_ticket(counters: tl.tensor) -> tl.tensor:
    """The next work item: 0, 1, 2, ... over the launch. `counters` points at two zeroed integers, which `leave` resets.

    `tickets(peers)` gives a pair. Launches that may overlap need a pair each.
    """
    return tl.atomic_add(counters, 1, sem="relaxed", scope="gpu").to(tl.int32)


@triton.jit
def tickets(peers: Peers) -> tl.tensor:
    return peers.control + TICKETS


@triton.jit
def leave(counters: tl.tensor, PUBLISH: tl.constexpr = False) -> tl.tensor:
    """Every program of a 1-D grid calls this once, last. True in the one that leaves after all others have finished.

    Set `PUBLISH` if that program goes on to `signal` a peer about what the others stored.
    """
    tl.debug_barrier()
    if PUBLISH:
        left = tl.atomic_add(counters + 1, 1, sem="acq_rel", scope="sys")
    else:
        left = tl.atomic_add(counters + 1, 1, sem="acq_rel", scope="gpu")
    last = left == tl.num_programs(0) - 1
    tl.store(counters + tl.arange(0, 2), 0, mask=last)
    return last


@triton.jit
def _poll_fault(peers: Peers, start: tl.tensor, sender: tl.tensor, AWAITED: tl.constexpr) -> tl.tensor:
    """One turn of a spin that began at `start`: return the fault word, and set it if the time is up.

    Each warp reads its own clock, so a branch on the time could split a program around a barrier. The time only
    chooses what one thread offers to the atomic, whose result Triton broadcasts.
    """
    cause = pack_fault(TIMEOUT, AWAITED, tl.load(peers.control + RANK), sender, tl.load(peers.control + EPOCH))
    expired = (clock_ns() - start).to(tl.float32) > peers.timeout * 1e9
    return _offer_fault(peers.control, tl.where(expired, cause, 0))


@triton.jit
def spread_fault(peers: Peers, fault: tl.tensor) -> None:
    """If `fault` is not 0, stop every rank's window with it. A window that has already stopped keeps its cause."""
    if fault != 0:
        _offer_fault(peers.control, fault)
        first = peek(peers.control + FAULT)
        tl.store(peers.host_fault, first)
        for peer in range(peers.WORLD):
            _offer_fault(_control_of(peers, peer), first)


def _host_clock_ns() -> tl.tensor:
    pause()
    return tl.full((), time.monotonic_ns(), tl.int64)


@interpreted_as(_host_clock_ns)
@triton.jit
def clock_ns() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, is_pure=False, pack=1)


@interpreted_as(lambda: None)
@triton.jit
def fence_descriptor_loads() -> None:
    """Call between a `wait` and a tensor-descriptor (TMA) load of what it waited for. Needs sm_90 or newer."""
    tl.inline_asm_elementwise("fence.proxy.async.global;", "=r", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()


@triton.jit
def _control_of(peers: Peers, peer: tl.tensor) -> tl.tensor:
    # Cast, then hint, then offset: in any other order the hint is lost, and stores become 16 bits wide.
    return tl.multiple_of(tl.load(peers.table + peer).to(tl.pointer_type(tl.int64)), 16)


@triton.jit
def _offer_fault(control: tl.tensor, fault: tl.tensor) -> tl.tensor:
    return tl.atomic_cas(control + FAULT, tl.zeros((), tl.int64), fault, sem="relaxed", scope="sys")


@triton.jit
def _probe_flag(flag: tl.tensor, value: tl.tensor, sender: tl.tensor) -> tl.tuple:
    seen = peek(flag)
    return tl.where(seen != value, tl.maximum(tl.cast(sender, tl.int32), 0), -1), seen


@triton.jit
def _probe_flags(flags: tl.tensor, value: tl.tensor, mask: tl.tensor, senders: tl.tensor) -> tl.tuple:
    lowest = tl.min(tl.where(mask & (peek(flags, mask) != value), senders, _NOBODY)).to(tl.int32)
    return tl.where(lowest < _NOBODY, tl.maximum(lowest, 0), -1), lowest
