"""Device functions for flags that carry more than "done": a wait on any condition, and flags with two writers."""

import triton
import triton.language as tl

from .device import CONTROL_BYTES, FAULT, NOTES, Peers, clock_ns, poll_fault, spread_fault

NOTE_BYTES = CONTROL_BYTES.value - 8 * NOTES.value


@triton.jit
def wait_until(peers: Peers, AWAITED: tl.constexpr, PROBE: tl.constexpr, arguments: tl.tuple) -> tl.tuple:
    """Spin until a condition holds or the window faults. Returns whether it holds, and what was last seen.

    `PROBE(*arguments)` peeks at flags, and returns a rank that is still awaited (negative if none is) and what it
    saw. The rank must come from a reduction over the peeks, so that it is the same in every thread.
    """
    late, seen = PROBE(*arguments)
    if late >= 0:
        fault, start, turn = tl.zeros((), tl.int64), clock_ns(), tl.zeros((), tl.int32)
        while (late >= 0) & (fault == 0):
            if turn % 4 == 0:  # on every turn this would double the time that it takes to notice the flags
                fault = poll_fault(peers, start, late, AWAITED)
            late, seen = PROBE(*arguments)
            turn += 1
        spread_fault(peers, fault)
    tl.debug_barrier()  # each flag was acquired by one thread, on behalf of all
    return late < 0, seen


@triton.jit
def fault_flag(peers: Peers) -> tl.tensor:
    """An int32 that is 0 until the window faults. Waiting for that 0 among other flags saves `healthy` its own trip."""
    return (peers.control + FAULT).to(tl.pointer_type(tl.int32))  # the low half, which holds the kind


@triton.jit
def set_bits(flag: tl.tensor, bits: tl.tensor, mask: tl.tensor = None) -> None:
    """`signal` that leaves the flag's other bits as they are."""
    tl.debug_barrier()
    tl.atomic_or(flag, bits, mask=mask, sem="release", scope="sys")


@triton.jit
def keep_bits(flag: tl.tensor, bits: tl.tensor, mask: tl.tensor = None) -> None:
    """`signal` that clears all of the flag but `bits`."""
    tl.debug_barrier()
    tl.atomic_and(flag, bits, mask=mask, sem="release", scope="sys")


@triton.jit
def notes_of(start: tl.tensor) -> tl.tensor:
    """From a `local_ptr` or `peer_ptr`, that rank's `NOTE_BYTES` of zeroed space outside its buffer."""
    return start - (CONTROL_BYTES - 8 * NOTES) * 8 // start.dtype.scalar.element_ty.primitive_bitwidth
