"""How the host hears of a fault that a kernel has met, without synchronising."""

import threading
import weakref

import torch

from ..runtime import raise_reported
from ..runtime.status import HostWord
from .faults import ABANDONED, CommunicationError, Fault

Cause = tuple[type[CommunicationError], str]

_open: "weakref.WeakSet[Watched]" = weakref.WeakSet()
_lock = threading.Lock()  # a weak set cannot be listed while another thread changes it
_unheard: list[Cause] = []  # faults of windows that closed before anything raised them


class Watched:
    """A link between ranks, whose kernels copy its fault word to the host."""

    rank: int

    def __init__(self, device: torch.device) -> None:
        self._host_fault = HostWord(device)
        self._error: Cause | None = None

    @property
    def faulted(self) -> bool:
        """Whether a fault of this window has been raised."""
        return self._error is not None

    def check(self) -> None:
        """Raise the window's fault, if a kernel has seen one. It does not synchronise."""
        if self._error or (word := self._host_fault.read()):
            self._error = self._error or self._explain(Fault.unpack(word))
            raise self._error[0](self._error[1])

    def _watch(self) -> None:
        for older in open_links():
            if older.faulted:  # the caller has heard, and moves on: `check` is silent until a kernel meets it again
                older._host_fault.write(0)
        with _lock:
            _open.add(self)

    def _unwatch(self) -> None:
        if not self.faulted and (word := self._host_fault.read()):
            fault = Fault.unpack(word)
            if (fault.kind, fault.reporter) != (ABANDONED.value, self.rank):  # that exception was the caller's own
                _unheard.append(self._explain(fault))
        with _lock:
            _open.discard(self)

    def _explain(self, fault: Fault) -> Cause:
        raise NotImplementedError


def open_links() -> list[Watched]:
    with _lock:
        return list(_open)


def check() -> None:
    """Raise what finished kernels have reported: a faulted window, or a bad value on the device.

    It does not synchronise. A graph replay runs no Python, so call this after synchronising and before using a result.
    A bad value is raised once. A fault is raised every time, until its window is closed or a new one is made.
    """
    if _unheard:
        kind, message = _unheard.pop(0)
        raise kind(message)
    for link in open_links():
        if link._host_fault.read():
            link.check()
    raise_reported(deferred=True)
    raise_reported()
