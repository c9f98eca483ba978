"""The fault word: why a window stopped, packed into one int64 so that one atomic or store moves all of it."""

from typing import NamedTuple

import triton
import triton.language as tl

TIMEOUT = tl.constexpr(1)  # `reporter` gave up waiting for `awaited` from `peer`
MISMATCH = tl.constexpr(2)  # `reporter` found that `peer` made a different call
ABANDONED = tl.constexpr(3)  # `reporter` raised between the launches of one call

MAX_RANKS = 1 << 12


class CommunicationError(RuntimeError):
    """A window has faulted. That is permanent, for every rank: make a new window or group to go on."""


class PeerTimeoutError(CommunicationError):
    """A peer did not do its part in time."""


class PeerMismatchError(CommunicationError):
    """The ranks did not all make the same call."""


class Fault(NamedTuple):
    kind: int
    awaited: int  # a `message_code`
    reporter: int
    peer: int
    epoch: int  # its low 29 bits

    @classmethod
    def unpack(cls, word: int) -> "Fault":
        return cls(word & 3, word >> 2 & 0xFF, word >> 10 & 0xFFF, word >> 22 & 0xFFF, word >> 34)


@triton.jit
def pack_fault(
    KIND: tl.constexpr, AWAITED: tl.constexpr, reporter: tl.tensor, peer: tl.tensor, epoch: tl.tensor
) -> tl.tensor:
    return ((epoch & 0x1FFFFFFF) << 34) | (tl.cast(peer, tl.int64) << 22) | (reporter << 10) | (AWAITED << 2) | KIND
