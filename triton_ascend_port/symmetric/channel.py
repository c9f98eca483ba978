"""The host side of collectives: one link for each group, and the bookkeeping around each call."""

import copy
import logging
import threading
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

import torch
import triton
import triton.language as tl

from ..runtime import describe, launch, raise_reported
from ..runtime.checks import check_int
from ..runtime.script import Memo
from .buffer import SymmetricBuffer, refuse_graph_capture, resolve_device
from .device import REFUSALS
from .faults import CommunicationError, Fault
from .group import Group, LocalRank, Rendezvous, forget_timeout, resolve_group, resolve_timeout
from .header import describe_mismatch
from .reach import TRANSPORT_VARIABLE, Transport, find_obstacle, force_one_node, wanted_transport
from .relay import Relay
from .rounds import DATA_AT, MAX_WORLD, SLOT_WORDS, Call
from .streams import StreamOrder

MIN_WINDOW_BYTES = 2 * (8 * DATA_AT.value + 4096)

_COUNTERS = 1 << 12
_UNLIMITED = 1 << 60  # what a relay moves in one round

_log = logging.getLogger("triton_ascend_port")


class Channel:
    """What a group's collectives share. Its link is a window of two equal halves, or else a relay."""

    def __init__(self, group: Group) -> None:
        self.rank, self.world = group.rank(), group.size()
        self.lock = threading.RLock()
        self.link: SymmetricBuffer | Relay | None = None
        self.refusals: list[None] = []  # not yet counted on the device; any thread may append
        self.recipes = Memo()  # for the operators to keep launches in, which may address the window
        self.views: dict[torch.dtype, torch.Tensor] = {}
        self.second_stream: torch.cuda.Stream | None = None

    def connect(
        self, group: Group, device: torch.device, window_bytes: int | None, transport: str | None, timeout: float | None
    ) -> SymmetricBuffer | Relay:
        """Collective, and blocks the host."""
        refuse_graph_capture(device)
        if window_bytes is None:
            window_bytes = (8 if device.type == "cpu" else 258) << 20  # 128 MiB of data in a half, and its flags
        meeting = Rendezvous(group, resolve_timeout(timeout))
        meeting.together(
            lambda: (check_int("window_bytes", window_bytes, MIN_WINDOW_BYTES), wanted_transport(transport))
        )
        meeting.agree(
            window_bytes=int(window_bytes), device=device.type, transport=wanted_transport(transport) or "auto"
        )
        self.counters = torch.zeros(_COUNTERS, dtype=torch.int32, device=device)  # before the link's synchronisation
        self.order = StreamOrder(device)  # rounds must run one after another
        if reason := _reason_to_relay(meeting, device, transport):
            _log.info("rank %d's collectives go through torch.distributed, since %s", self.rank, reason)
            self.link = Relay(group, device, reason)
            self.half_words, self.capacity = 0, _UNLIMITED
        else:
            check_int("the size of a group that shares a window", self.world, 1, MAX_WORLD.value)
            self.link = SymmetricBuffer(window_bytes, group, device=device, timeout=timeout)
            self.link.explain_mismatch = _explain_mismatch
            self.half_words = _half_words(self.link)
            self.capacity = 8 * (self.half_words - DATA_AT.value)
        return self.link

    def count_refusals(self, count: int) -> None:
        """Only between calls: every program of a round must read the same count."""
        if count and self.link is not None and not self.link.faulted:
            del self.refusals[:count]
            self.order.follow()
            launch(_refuse_kernel, (1,), self.link.device, self.link.control(self.rank), count, num_warps=1)


# By group object, not name: names start again after `destroy_process_group`.
_channels: weakref.WeakKeyDictionary[Group, Channel] = weakref.WeakKeyDictionary()


def prepare(
    group: Group | str | None = None,
    *,
    window_bytes: int | None = None,
    transport: str | None = None,
    device: torch.device | str | None = None,
    timeout: float | None = None,
) -> None:
    """Get a group ready for collectives now, as its first collective otherwise does. Collective; blocks the host.

    Args:
        group: a process group or its name; by default the default group.
        window_bytes: each rank's share of the window, by default 258 MiB on a GPU and 8 MiB on the CPU. It limits how
            much one round moves, never the size of a call.
        transport: `"window"`, which raises if the ranks cannot map each other's memory; `"distributed"`, which goes
            through torch.distributed and makes no window; or `"auto"`, a window where there can be one. By default
            `TRITON_ASCEND_PORT_TRANSPORT`, else `"auto"`. All ranks must give the same.
        device: where the inputs will be; by default the current GPU, or the CPU where there is none.
        timeout: seconds for this call, and the default for later waits on the window.
    """
    group = resolve_group(group)
    channel = _channel_of(group)
    _hold(channel)
    try:
        if (link := channel.link) is None:
            channel.connect(group, resolve_device(device), window_bytes, transport, timeout)
            channel.count_refusals(len(channel.refusals))
            return
        size = link.sizes[0] if isinstance(link, SymmetricBuffer) else None
        if (
            (size is not None and window_bytes not in (None, size))
            or (device is not None and resolve_device(device) != link.device)
            or (transport is not None and wanted_transport(transport) not in (None, transport_of(group)))
        ):
            held = "the distributed transport" if size is None else f"a window of {size} bytes"
            raise ValueError(
                f"this group already has {held} on {link.device}; "
                "call tap.release(group) on every rank before preparing another"
            )
        if timeout is not None and isinstance(link, SymmetricBuffer):
            link.set_timeout(timeout)
    finally:
        channel.lock.release()


def release(group: Group | str | None = None) -> None:
    """Free the group's window, and forget its transport and any fault.

    It waits for no peer, and invalidates graphs that hold the group's collectives.
    """
    group = resolve_group(group)
    channel = _channel_of(group)
    _hold(channel)
    try:
        forget_timeout(group)
        force_one_node(group, False)
        del _channels[group]
        channel.recipes.clear()
        if channel.link is not None:
            channel.link.close()
    finally:
        channel.lock.release()


def transport_of(group: Group | str | None = None) -> Transport | None:
    """How the group's collectives travel: `"window"` or `"distributed"`. None until `prepare` or the first of them."""
    link = _channel_of(resolve_group(group)).link
    return None if link is None else "distributed" if isinstance(link, Relay) else "window"


def window_of(group: Group | str | None = None) -> SymmetricBuffer:
    """The buffer behind a prepared group's collectives."""
    link = _channel_of(resolve_group(group)).link
    if link is None:
        raise ValueError("group has no window yet: call tap.prepare(group) on every rank first")
    if isinstance(link, Relay):
        raise _no_window(link)
    return link


class Collective:
    """Brackets one call of a collective.

        with Collective(group, timeout) as call:
            ...                                  # check the arguments
            call.open(x.device)
            ...                                  # plan with call.capacity, and allocate
            launch(kernel, grid, x.device, call.round(header), ...)

    An exception before the first `round` counts as a refusal: the group stays usable if every rank refused, and
    otherwise its next call is a mismatch, not a silent mix of two calls. One after it faults the window. A call while
    another thread is in one is refused, since nothing orders the two.
    """

    relay: Relay | None = None  # set by `open`, where the group has no window
    steps: list[Any] | None = None  # set by `rehearsal`
    started = _ordered = False

    def __init__(self, group: Group | str | None, timeout: float | None = None) -> None:
        self.group = resolve_group(group)
        self._channel = channel = _channel_of(self.group)
        self.rank, self.world, self.recipes = channel.rank, channel.world, channel.recipes
        self._timeout = timeout

    def __enter__(self) -> Self:
        _hold(self._channel, counts=True)
        self._earlier_refusals = len(self._channel.refusals)
        return self

    def open(self, device: torch.device) -> bool:
        """Find the group's link, or make it. True, unlike in a call that is only traced."""
        channel = self._channel
        if (link := channel.link) is None:
            describe(device)  # or the group would be tied to a device that no kernel runs on
            link = channel.connect(self.group, device, None, None, self._timeout)
            if isinstance(link, SymmetricBuffer):
                link.set_timeout(None)  # this call's timeout is not the group's
        if device != link.device:
            raise ValueError(
                f"the inputs are on {device}, but this group was prepared for {link.device}; move them there, or call "
                "tap.release(group) on every rank and start again"
            )
        if isinstance(link, Relay):
            resolve_timeout(self._timeout)
            link.check()
            self.relay = link
        else:
            self.peers = link.peers(self._timeout)
        if self._earlier_refusals:
            channel.count_refusals(self._earlier_refusals)
            self._earlier_refusals = 0
        self.half_bytes = 8 * channel.half_words
        self.capacity = channel.capacity  # bytes of data in one round; a multiple of 1024
        return True

    def data(self, dtype: torch.dtype) -> torch.Tensor:
        """This rank's window from the first half's data on. The second half's lies `half_bytes` further."""
        views = self._channel.views
        if dtype not in views:
            views[dtype] = window_of(self.group).local[8 * DATA_AT.value : 2 * self.half_bytes].view(dtype)
        return views[dtype]

    def counters(self) -> torch.Tensor:
        """int32 zeros for this call's launches alone, which must leave them zero."""
        self.order()
        return self._channel.counters

    def second_stream(self) -> torch.cuda.Stream:
        """A stream of high priority for part of this call, which must start from the caller's stream and rejoin it."""
        self.order()
        if self._channel.second_stream is None:
            self._channel.second_stream = torch.cuda.Stream(self._channel.counters.device, priority=-1)
        return self._channel.second_stream

    def round(self, header: tuple[int, ...]) -> Call:
        """The kernel argument of a round. `header` comes from `Header.pack`."""
        if self.relay is not None:
            raise _no_window(self.relay)
        self.order()
        self.started = True
        return Call(self.peers, self._channel.half_words, header)

    def relayed_round(self, header: tuple[int, ...]) -> Relay:
        """`round` for a group that has a relay: the ranks compare headers, and the data may follow."""
        assert self.relay is not None
        self.order()
        self.started = True
        self.relay.handshake(header, self.group)
        return self.relay

    def order(self) -> None:
        """This call's launches follow the group's earlier ones, whichever stream those were on."""
        if not self._ordered:
            self._ordered = True
            self._channel.order.follow()

    def step(self, action: Callable[[], None]) -> None:
        """Do something between two launches that a replay of them must do too."""
        if self.steps is None:
            action()
        else:
            self.steps.append(action)

    def rehearsal(self, steps: list[Any]) -> Self:
        """A copy of this opened call that touches no stream, and lists its steps instead of taking them."""
        twin = copy.copy(self)
        twin.steps, twin._ordered = steps, True
        return twin

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        channel, link = self._channel, self._channel.link
        try:
            if error is not None and not self.started:
                channel.refusals.append(None)
            elif error is not None and isinstance(link, Relay):
                link.abandon(error)
            elif error is not None and isinstance(link, SymmetricBuffer):
                link.abandon()
            if channel.refusals:
                channel.count_refusals(len(channel.refusals))
            if error is None and link is not None:
                link.check()
                raise_reported(link.device)
        finally:
            channel.lock.release()


def count_refusal(group: Group | str | None) -> None:
    """For a call that is refused before it gets as far as a `Collective`."""
    channel = _channel_of(resolve_group(group))
    channel.refusals.append(None)
    if channel.lock.acquire(blocking=False):  # or else the holder counts it
        try:
            channel.count_refusals(len(channel.refusals))
        finally:
            channel.lock.release()


def _channel_of(group: Group) -> Channel:
    return _channels.get(group) or _channels.setdefault(group, Channel(group))


def _hold(channel: Channel, counts: bool = False) -> None:
    if not channel.lock.acquire(False):
        if counts:
            channel.refusals.append(None)
        raise RuntimeError(
            "another thread is in a collective on this group; a group's calls must follow one another, in the same "
            "order on every rank. Give each thread a group of its own"
        )


def _reason_to_relay(meeting: Rendezvous, device: torch.device, transport: str | None) -> str | None:
    if isinstance(meeting.group, LocalRank):
        if transport == "distributed":
            raise ValueError("transport='distributed' needs a torch.distributed process group, got a LocalRank")
        return None
    wanted = wanted_transport(transport)
    force_one_node(meeting.group, wanted == "window")
    if wanted == "distributed":
        return f"{'transport' if transport else TRANSPORT_VARIABLE} is 'distributed'"
    if wanted == "window":
        return None
    if meeting.group.size() > MAX_WORLD.value:
        return f"it has more than {MAX_WORLD.value} ranks"
    return find_obstacle(meeting, device)


def _no_window(relay: Relay) -> CommunicationError:
    return CommunicationError(
        f"this call needs a window, and its group has none, since {relay.reason}. Use tap.all_gather and the other "
        "collectives, which work without one"
    )


def _half_words(buffer: SymmetricBuffer) -> int:
    return buffer.sizes[0] // 2048 * 128


def _explain_mismatch(buffer: SymmetricBuffer, fault: Fault) -> str:
    """Both headers are still in the window of the rank that compared them, as a faulted rank sends nothing more."""

    def slot_of(rank: int) -> list[int]:
        start = 8 * (fault.epoch % 2 * _half_words(buffer) + rank * SLOT_WORDS.value)
        return buffer.view(fault.reporter)[start:][: 8 * SLOT_WORDS.value].view(torch.int64)[1:].tolist()

    return describe_mismatch(fault.reporter, slot_of(fault.reporter), fault.peer, slot_of(fault.peer))


@triton.jit(do_not_specialize=["count"])
def _refuse_kernel(control: tl.tensor, count: tl.tensor) -> None:
    tl.atomic_add(control + REFUSALS, count, sem="relaxed", scope="gpu")
