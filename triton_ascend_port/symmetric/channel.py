"""The host side of collectives: one window for each group, and the bookkeeping around each call."""

import weakref
from types import TracebackType
from typing import Self

import torch
import triton
import triton.language as tl

from ..runtime import launch, raise_reported
from ..runtime.checks import check_int
from .buffer import SymmetricBuffer, refuse_graph_capture, resolve_device
from .device import REFUSALS
from .faults import Fault
from .group import Group, forget_timeout, resolve_group, resolve_timeout
from .header import Header
from .memory import Rendezvous
from .rounds import DATA_AT, MAX_WORLD, SLOT_WORDS, Call
from .streams import StreamOrder

MIN_WINDOW_BYTES = 2 * (8 * DATA_AT.value + 4096)

_COUNTERS = 1 << 12


class Channel:
    """A group's window, as two equal halves."""

    def __init__(self, group: Group, window_bytes: int | None, device: torch.device, timeout: float | None) -> None:
        check_int("the group's size", group.size(), 1, MAX_WORLD.value)
        refuse_graph_capture(device)
        if window_bytes is None:
            window_bytes = (8 if device.type == "cpu" else 258) << 20  # 128 MiB of data in a half, and its flags
        meeting = Rendezvous(group, resolve_timeout(timeout))
        meeting.together(lambda: check_int("window_bytes", window_bytes, MIN_WINDOW_BYTES))
        meeting.agree(window_bytes=int(window_bytes))
        self.counters = torch.zeros(_COUNTERS, dtype=torch.int32, device=device)  # before the buffer's synchronisation
        self.buffer = SymmetricBuffer(window_bytes, group, device=device, timeout=timeout)
        self.buffer.explain_mismatch = _explain_mismatch
        self.half_words = _half_words(self.buffer)
        self.views: dict[torch.dtype, torch.Tensor] = {}
        self.order = StreamOrder(device)  # rounds must run one after another
        self.second_stream: torch.cuda.Stream | None = None
        if refused := _early_refusals.pop(group, 0):
            self.count_refusals(refused)

    def count_refusals(self, count: int) -> None:
        self.order.follow()
        launch(_refuse_kernel, (1,), self.buffer.device, self.buffer.control(self.buffer.rank), count, num_warps=1)


# By group object, not name: names start again after `destroy_process_group`.
_channels: weakref.WeakKeyDictionary[Group, Channel] = weakref.WeakKeyDictionary()
_early_refusals: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()


def prepare(
    group: Group | str | None = None,
    *,
    window_bytes: int | None = None,
    device: torch.device | str | None = None,
    timeout: float | None = None,
) -> None:
    """Make the group's window for collectives now, as its first collective otherwise does. Collective; blocks the host.

    `window_bytes` is each rank's share, by default 258 MiB on a GPU and 8 MiB on the CPU. It limits how much one round
    moves, never the size of a call. `timeout` becomes the default for the group's calls.
    """
    group = resolve_group(group)
    if (channel := _channels.get(group)) is None:
        _channels[group] = Channel(group, window_bytes, resolve_device(device), timeout)
        return
    buffer = channel.buffer
    if window_bytes not in (None, buffer.sizes[0]) or (device is not None and resolve_device(device) != buffer.device):
        raise ValueError(
            f"this group already has a window of {buffer.sizes[0]} bytes on {buffer.device}; "
            "call tap.release(group) on every rank before preparing another"
        )
    if timeout is not None:
        buffer.set_timeout(timeout)


def release(group: Group | str | None = None) -> None:
    """Free the group's window, if it has one. It waits for no peer, and invalidates graphs that use the window."""
    group = resolve_group(group)
    _early_refusals.pop(group, None)
    forget_timeout(group)
    if channel := _channels.pop(group, None):
        channel.buffer.close()


def window_of(group: Group | str | None = None) -> SymmetricBuffer:
    """The buffer behind a prepared group's collectives."""
    return _channels[resolve_group(group)].buffer


class Collective:
    """Brackets one call of a collective.

        with Collective(group, timeout) as call:
            ...                                  # check the arguments
            call.open(x.device)
            ...                                  # plan with call.capacity, and allocate
            launch(kernel, grid, x.device, call.round(header), ...)

    An exception before the first `round` counts as a refusal: the group stays usable if every rank refused, and
    otherwise its next call is a mismatch, not a silent mix of two calls. One after it faults the window.
    """

    def __init__(self, group: Group | str | None, timeout: float | None = None) -> None:
        self.group = resolve_group(group)
        self.rank, self.world = self.group.rank(), self.group.size()
        self._timeout = timeout
        self._channel = _channels.get(self.group)
        self._ordered = self._started = False

    def __enter__(self) -> Self:
        return self

    def open(self, device: torch.device) -> None:
        """Find the group's window, or make it."""
        if self._channel is None:
            self._channel = _channels[self.group] = Channel(self.group, None, device, self._timeout)
            self._channel.buffer.set_timeout(None)  # this call's timeout is not the group's
        if device != self._channel.buffer.device:
            raise ValueError(f"the inputs are on {device}, but this group's window is on {self._channel.buffer.device}")
        self._peers = self._channel.buffer.peers(self._timeout)
        self._half_words = self._channel.half_words
        self.half_bytes = 8 * self._half_words
        self.capacity = 8 * (self._half_words - DATA_AT.value)  # bytes of data in one round; a multiple of 1024

    def data(self, dtype: torch.dtype) -> torch.Tensor:
        """This rank's window from the first half's data on. The second half's lies `half_bytes` further."""
        assert self._channel is not None
        views = self._channel.views
        if dtype not in views:
            views[dtype] = self._channel.buffer.local[8 * DATA_AT.value : 2 * self.half_bytes].view(dtype)
        return views[dtype]

    def counters(self) -> torch.Tensor:
        """int32 zeros for this call's launches alone, which must leave them zero."""
        assert self._channel is not None
        self._order()
        return self._channel.counters

    def second_stream(self) -> torch.cuda.Stream:
        """A stream of high priority for part of this call, which must start from the caller's stream and rejoin it."""
        assert self._channel is not None
        self._order()
        if self._channel.second_stream is None:
            self._channel.second_stream = torch.cuda.Stream(self._channel.buffer.device, priority=-1)
        return self._channel.second_stream

    def round(self, header: tuple[int, ...]) -> Call:
        """The kernel argument of a round. `header` comes from `Header.pack`."""
        self._order()
        self._started = True
        return Call(self._peers, self._half_words, header)

    def _order(self) -> None:
        if not self._ordered:
            assert self._channel is not None
            self._channel.order.follow()
            self._ordered = True

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._channel is None:
            _early_refusals[self.group] = _early_refusals.get(self.group, 0) + (error is not None)
        elif error is None:
            self._channel.buffer.check()
            raise_reported(self._channel.buffer.device)
        elif self._started:
            self._channel.buffer.abandon()
        elif not self._channel.buffer.faulted:
            self._channel.count_refusals(1)


def _half_words(buffer: SymmetricBuffer) -> int:
    return buffer.sizes[0] // 2048 * 128


def _explain_mismatch(buffer: SymmetricBuffer, fault: Fault) -> str:
    """Both headers are still in the window of the rank that compared them, as a faulted rank sends nothing more."""

    def call_of(rank: int) -> tuple[str, int]:
        start = 8 * (fault.epoch % 2 * _half_words(buffer) + rank * SLOT_WORDS.value)
        _, refusals, *words = buffer.view(fault.reporter)[start:][: 8 * SLOT_WORDS.value].view(torch.int64).tolist()
        return Header.describe(words), refusals

    (mine, my_refusals), (theirs, their_refusals) = call_of(fault.reporter), call_of(fault.peer)
    detail = f"rank {fault.reporter} called {mine} and rank {fault.peer} called {theirs}"
    if my_refusals != their_refusals:
        skipper = fault.reporter if my_refusals > their_refusals else fault.peer
        detail += f", after rank {skipper} alone had a call refused and went on"
    return detail


@triton.jit(do_not_specialize=["count"])
def _refuse_kernel(control: tl.tensor, count: tl.tensor) -> None:
    tl.atomic_add(control + REFUSALS, count, sem="relaxed", scope="gpu")
