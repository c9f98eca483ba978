"""Memory that every rank of a group can address."""

from collections.abc import Callable
from typing import Self

import torch
import triton
import triton.language as tl

from ..runtime import launch, next_power_of_2
from ..runtime.checks import check_int
from ..runtime.launcher import in_graph_capture
from ..runtime.status import message_of
from .device import CONTROL_BYTES, EPOCH, FAULT, RANK, Peers, spread_fault
from .faults import (
    ABANDONED,
    MAX_RANKS,
    MISMATCH,
    TIMEOUT,
    CommunicationError,
    Fault,
    PeerMismatchError,
    PeerTimeoutError,
    pack_fault,
)
from .group import TIMEOUT_VARIABLE, Group, Rendezvous, resolve_group, resolve_timeout
from .memory import map_windows
from .processes import Processes, this_process
from .watch import Cause, Watched


class SymmetricBuffer(Watched):
    """`nbytes` of zeroed memory on each rank of `group`, which every rank's kernels can read and write.

    Creation is collective and blocks the host; sizes may differ between ranks. `device` defaults to the current GPU,
    or to the CPU where there is none. `timeout` is in seconds, and bounds creation and each wait of a kernel.

    Pass `peers()` to a kernel, and use the device functions of `triton_ascend_port.symmetric` on it.

    Attributes:
        rank, world: this rank, and the group's size.
        sizes: each rank's `nbytes`.
    """

    def __init__(
        self,
        nbytes: int,
        group: Group | str | None = None,
        *,
        device: torch.device | str | None = None,
        timeout: float | None = None,
    ) -> None:
        group = resolve_group(group)
        self.rank, self.world = group.rank(), check_int("the group's size", group.size(), 1, MAX_RANKS)
        self.device = resolve_device(device)
        self.timeout = resolve_timeout(timeout)
        refuse_graph_capture(self.device)

        meeting = Rendezvous(group, self.timeout)
        self.sizes: tuple[int, ...] = tuple(meeting.together(lambda: check_int("nbytes", nbytes)))
        meeting.agree(device=self.device.type)
        self._processes = Processes(meeting.together(this_process))
        # Inference mode would make tensors that refuse in-place updates outside it.
        with torch.inference_mode(False):
            padded = [CONTROL_BYTES.value + size for size in self.sizes]
            self._windows = map_windows(meeting, padded, self.device)
            control = self.control(self.rank)
            control[RANK.value] = self.rank
            table = torch.tensor([window.data_ptr() for window in self._windows], device=self.device)
        table.addressed = self._windows  # type: ignore[attr-defined]  # so that no `Peers` outlives them
        super().__init__(self.device)
        lanes = tl.constexpr(next_power_of_2(self.world))
        self._peers = Peers(control, table, self._host_fault.tensor, self.timeout, tl.constexpr(self.world), lanes)
        self.explain_mismatch: Callable[[SymmetricBuffer, Fault], str] | None = None
        # No peer may write before the zeros have landed.
        meeting.together(lambda: synchronize(self.device))
        self._watch()

    @property
    def local(self) -> torch.Tensor:
        """This rank's memory, uint8 `[nbytes]`."""
        return self.view(self.rank)

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return not self._windows

    def view(self, rank: int) -> torch.Tensor:
        """Rank `rank`'s memory, uint8 `[sizes[rank]]`. Nothing orders a torch call on it against that rank's work."""
        return self._window(rank)[CONTROL_BYTES.value :]

    def control(self, rank: int) -> torch.Tensor:
        """The int64 `[128]` in front of rank `rank`'s memory, as `device.py` lays them out."""
        return self._window(rank)[: CONTROL_BYTES.value].view(torch.int64)

    def peers(self, timeout: float | None = None) -> Peers:
        """The kernel argument for this buffer. Raises if the window is known to have faulted."""
        self._require_open()
        self.check()
        return self._peers if timeout is None else self._peers._replace(timeout=resolve_timeout(timeout))

    def set_timeout(self, timeout: float | None) -> None:
        """Set the seconds for which this rank's later kernels wait. None restores the default."""
        self.timeout = resolve_timeout(timeout)
        self._peers = self._peers._replace(timeout=self.timeout)

    def exited(self) -> list[int]:
        """The ranks whose processes have ended, of those in this PID namespace."""
        return self._processes.exited()

    def poll(self) -> None:
        """`check`, but reading the device's own fault word, for a host that waits with no kernel running."""
        if word := int(self.control(self.rank)[FAULT.value]):
            self._host_fault.write(word)
        self.check()

    def abandon(self) -> None:
        """Fault the window on every rank, because this one cannot finish what it has begun."""
        self._require_open()
        launch(_abandon_kernel, (1,), self.device, self._peers, ABANDONED, self.rank, num_warps=1)

    def disagree(self, peer: int, detail: str) -> None:
        """Fault the window on every rank and raise, because the host has found that `peer` made a different call."""
        launch(_abandon_kernel, (1,), self.device, self.peers(), MISMATCH, peer, num_warps=1)
        self._error = PeerMismatchError, f"ranks {self.rank} and {peer} made different calls: {detail}"
        self.check()

    def close(self) -> None:
        """Unmap the memory, without waiting for any peer. Graphs that use the buffer become invalid.

        A fault that nothing has raised yet is left for the next `tap.check()`.
        """
        if self.closed:
            return
        synchronize(self.device)
        self._unwatch()
        self._windows = []
        self._peers = self._peers._replace(control=None, table=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self.closed:
            raise ValueError("this SymmetricBuffer is closed")

    def _window(self, rank: int) -> torch.Tensor:
        self._require_open()
        return self._windows[check_int("rank", rank, 0, self.world - 1)]

    def _explain(self, fault: Fault) -> Cause:
        if fault.kind == TIMEOUT.value:
            cause = f"rank {fault.reporter} timed out waiting for {message_of(fault.awaited)} from rank {fault.peer}"
            if fault.peer in (exited := self.exited()):
                return PeerTimeoutError, f"{cause}, which has exited"
            if exited:  # in the middle of a call, so that the rank named may only be waiting in its turn
                return PeerTimeoutError, f"{cause}, and rank {', '.join(map(str, exited))} has exited"
            return PeerTimeoutError, f"{cause}. If that rank was only slow, raise `timeout` or {TIMEOUT_VARIABLE}"
        if fault.kind == MISMATCH.value:
            detail = f": {self.explain_mismatch(self, fault)}" if self.explain_mismatch and not self.closed else ""
            return PeerMismatchError, f"ranks {fault.reporter} and {fault.peer} made different calls{detail}"
        return CommunicationError, f"rank {fault.reporter} raised an exception in the middle of a call"


def resolve_device(device: torch.device | str | None) -> torch.device:
    """With an index, so that it compares equal to a tensor's. None means the current GPU, or the CPU without one."""
    device = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
    return torch.device(device.type)


def refuse_graph_capture(device: torch.device) -> None:
    if in_graph_capture(device):
        raise RuntimeError(
            "a window cannot be made during graph capture: make it first, with tap.prepare(group) for collectives"
        )


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@triton.jit(do_not_specialize=["peer"])
def _abandon_kernel(peers: Peers, KIND: tl.constexpr, peer: tl.tensor) -> None:
    rank = tl.load(peers.control + RANK)
    spread_fault(peers, pack_fault(KIND, 0, rank, peer, tl.load(peers.control + EPOCH)))
