"""The window that a group's token operators address."""

import weakref

import torch

from ..dispatch.send import Sender
from ..dispatch.window import Window
from ..runtime.checks import check_int
from ..symmetric import Group, SymmetricBuffer, resolve_group
from .agreement import Agreement


class OpenWindow:
    """A window, and the state that the operators on it share."""

    def __init__(self, window: Window, agreement: Agreement, links: list[torch.Tensor | None]) -> None:
        self.window, self.agreement, self.links = window, agreement, links
        self.ranks = window.tensor(range(window.buffer.world))
        self._senders: dict[tuple[int, int, int], Sender] = {}

    def sender(self, micro_batches: int, capacity: int, slots: int) -> Sender:
        shape = micro_batches, capacity, slots
        return self._senders.get(shape) or self._senders.setdefault(shape, Sender.create(self.window, *shape))

    def check_world_size(self, world_size: int) -> int:
        if check_int("world_size", world_size) != (world := self.window.buffer.world):
            raise ValueError(f"world_size must be the group's size, {world}, got {world_size}")
        return world


_windows: weakref.WeakKeyDictionary[Group, OpenWindow] = weakref.WeakKeyDictionary()
_links: dict[str, list[torch.Tensor | None]] = {}  # by the group's name, which the compiler can look up


def open_window(
    group: Group | str | None,
    nbytes: int | None = None,
    *,
    buffer: SymmetricBuffer | None = None,
    device: torch.device | str | None = None,
    timeout: float | None = None,
    check_slots: bool = False,
) -> torch.Tensor:
    """Make the window that the group's token operators address, and return this rank's share, uint8 `[nbytes]`.

    It is zeroed, and sizes may differ between ranks. Or give a `buffer` over the same group, which is used as it
    stands. Either way the call is collective, and replaces the group's last window. With `check_slots`,
    `npu_ffn_to_attention` skips and reports a row whose slot has not been combined, at the cost of a remote read.
    """
    group = resolve_group(group)
    if (nbytes is None) == (buffer is None):
        raise ValueError(f"give either nbytes or buffer, got {'neither' if buffer is None else 'both'}")
    if buffer is None:
        assert nbytes is not None
        window = Window(SymmetricBuffer(nbytes, group, device=device, timeout=timeout), check_slots)
    else:
        window = Window.over(buffer, group, check_slots, device, timeout)
    opened = OpenWindow(window, Agreement(group, window.buffer), [])
    close_window(group)
    _windows[group], _links[group.group_name] = opened, opened.links
    return window.buffer.local


def close_window(group: Group | str | None = None) -> None:
    """Let go of the group's window, if it has one, waiting for no peer. A buffer of the user's stays open."""
    group = resolve_group(group)
    if opened := _windows.pop(group, None):
        _links.pop(group.group_name, None)
        opened.window.close()


def links_of(group_name: str) -> list[torch.Tensor | None]:
    """A `link_to` for each send that was made with gradients enabled and is not yet combined, oldest first."""
    return _links.get(group_name, [])


def window_of_group(group_name: str) -> OpenWindow:
    if (opened := _windows.get(resolve_group(group_name))) is None:
        raise ValueError("group has no window: call npu.open_window(group, nbytes) on every rank first")
    return opened


def window_at(name: str, address: int, nbytes: int) -> OpenWindow:
    """The window that `address` starts, which must have at least `nbytes`."""
    address, nbytes = check_int(name, address), check_int(f"{name}_size", nbytes)
    for opened in reversed(list(_windows.values())):
        if opened.window.buffer.closed:
            continue
        local = opened.window.buffer.local
        if address == local.data_ptr():
            check_int(f"{name}_size", nbytes, 0, len(local))
            return opened
        if 0 < address - local.data_ptr() < len(local):
            raise ValueError(
                f"{name} is {address - local.data_ptr()} bytes into a window, but peers address a window from its "
                "start: pass window.data_ptr()"
            )
    raise ValueError(f"{name} must be the data_ptr() of a window from npu.open_window, got {address:#x}")
