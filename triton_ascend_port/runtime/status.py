"""How a kernel tells the host about a bad id, count, length or page number, without a synchronisation.

A report is one 64-bit word in pinned host memory, so a plain store publishes it whole, and of several racing reports
one survives. An operator calls `raise_reported` after its own launches: on the CPU that raises for this call, and
on a GPU for whichever earlier call has finished by then.
"""

import torch
import triton
import triton.language as tl

_MAX_INDEX = tl.constexpr(2**23 - 1)

_messages = [""]


class DeviceValueError(ValueError):
    """A kernel met a value that is out of range. It skipped that row or made it NaN, and touched nothing stray."""


def message_code(message: str) -> tl.constexpr:
    """Register a message at import, and return the 8-bit code by which kernels name it.

    A message for `report` may use `{index}` and `{value}`.
    """
    assert len(_messages) < 256
    _messages.append(message)
    return tl.constexpr(len(_messages) - 1)


def message_of(code: int) -> str:
    return _messages[code]


class HostWord:
    """An int64 that kernels on `device` store to, and that the host reads at no cost."""

    def __init__(self, device: torch.device) -> None:
        self.tensor = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._view = self.tensor.numpy().data

    def read(self) -> int:
        return self._view[0]

    def write(self, value: int) -> None:
        self._view[0] = value


_words: dict[torch.device, HostWord] = {}
_deferred_words: dict[torch.device, HostWord] = {}


def status_word(device: torch.device, deferred: bool = False) -> torch.Tensor:
    """The kernel argument that `report` stores to.

    A `deferred` report is passed over by other operators. It is for a call whose result a peer still depends on.
    """
    words = _deferred_words if deferred else _words
    return (words.get(device) or words.setdefault(device, HostWord(device))).tensor


@triton.jit
def report(status: tl.tensor, CODE: tl.constexpr, index: tl.tensor, value: tl.tensor, bad: tl.tensor) -> None:
    """Report message `CODE` where `bad` holds. `index`, `value` and `bad` are scalars or blocks that broadcast."""
    index = tl.minimum(tl.cast(index, tl.int64), _MAX_INDEX) & _MAX_INDEX
    value = tl.minimum(tl.maximum(tl.cast(value, tl.int64), -(2**31)), 2**31 - 1)
    word, bad = tl.broadcast((value << 32) | (index << 8) | CODE, bad)
    tl.store(status + tl.zeros_like(word), word, mask=bad)


def raise_reported(device: torch.device | None = None, deferred: bool = False) -> None:
    """Raise, once, what finished kernels have reported on `device`, or on any device."""
    words = _deferred_words if deferred else _words
    for word in words.values() if device is None else (words.get(device),):
        if word is not None and (packed := word.read()):
            word.write(0)
            index = packed >> 8 & _MAX_INDEX.value
            raise DeviceValueError(message_of(packed & 0xFF).format(index=index, value=packed >> 32))
