"""Gives an FFN rank's records upstream's initial value, without a barrier between that and the first send.

Both sides set a bit in one word of the FFN rank's notes, so exactly one of them finds the other's. A fill that comes
second is skipped, which is safe because a message describes all of its slots. A sender that comes second waits.
"""

import triton
import triton.language as tl

from ..runtime import launch, message_code
from ..symmetric import Peers, local_ptr, peer_ptr, wait_all
from ..symmetric.device import keep_bits, notes_of, set_bits
from .layout import EMPTY, FILL_NOTE, InboxLayout
from .window import Window

_FILLING = tl.constexpr(1)
_IN_USE = tl.constexpr(2)

_ITS_RECORDS = message_code("the setting up of its records")


def fill_records(window: Window, layout: InboxLayout) -> None:
    """Mark every entry empty, but for those of a message that is already ready."""
    words = layout.workers * layout.micro_batches * layout.record
    launch(_fill_kernel, (1,), window.device, window.buffer.peers(), words, layout.record, 4096, num_warps=8)


@triton.jit
def forestall_fill(peers: Peers, ranks: tl.tensor, mask: tl.tensor) -> None:
    """Call before first writing to the records of `ranks`, and then check that the window has not faulted."""
    notes = notes_of(peer_ptr(peers, ranks, tl.int32)) + FILL_NOTE
    set_bits(notes, _IN_USE, mask)
    wait_all(peers, notes, _IN_USE, mask, ranks, _ITS_RECORDS)


@triton.jit(do_not_specialize=["words", "record"])
def _fill_kernel(peers: Peers, words: tl.tensor, record: tl.tensor, BLOCK: tl.constexpr) -> None:
    info = local_ptr(peers, tl.int32)
    note = notes_of(info) + FILL_NOTE
    if set_bits(note, _FILLING) & _IN_USE == 0:
        for start in range(0, words, BLOCK):
            at = start + tl.arange(0, BLOCK)
            entry = (at < words) & (at % record >= 2)
            tl.store(info + at, EMPTY, tl.load(info + at - at % record, entry, 1) == 0)
    keep_bits(note, _IN_USE)
