"""The link of a group that cannot share a window: torch.distributed moves the bytes, with its timeouts and errors.

torch.distributed cannot tell that ranks made different calls, so each round starts with an all-gather of headers,
which have one size whatever the call. A kernel compares them and sets the fault word, and the round's last kernel makes
the outputs NaN if that is set. Every rank sees the same headers, so all fault in the same round, and no host waits.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
import triton
import triton.language as tl

from ..runtime import launch, launches_run, next_power_of_2
from .buffer import synchronize
from .device import FAULT, REFUSALS
from .faults import MISMATCH, CommunicationError, Fault, PeerMismatchError, pack_fault
from .group import Group
from .header import describe_mismatch
from .rounds import SLOT_WORDS
from .watch import Cause, Watched

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before torch 2.13


class Relay(Watched):
    """`fault` is a one-element int64 tensor on the device, which is zero until the ranks' calls have differed."""

    def __init__(self, group: Group, device: torch.device, reason: str) -> None:
        super().__init__(device)
        self.rank, self.world = group.rank(), group.size()
        self.device, self.reason = device, reason
        # A rank's slot is its count of refusals and then its header, where a window's control block has that count.
        self._control = torch.zeros(REFUSALS.value + SLOT_WORDS.value, dtype=torch.int64, device=device)
        self._slots = torch.zeros(self.world, SLOT_WORDS.value, dtype=torch.int64, device=device)
        self._evidence = torch.zeros(
            2, SLOT_WORDS.value, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"
        )
        self._slot = self._control[REFUSALS.value :]
        # gloo aborts the process over sizes that differ. It waits for the GPU anyway, so the host may wait here first.
        self._waits = device.type == "cuda" and "cuda:gloo" in dist.get_backend_config(group)  # type: ignore[arg-type]
        self.fault = self._control[FAULT.value :][:1]
        synchronize(device)  # so that the zeros have landed, whichever stream comes next
        self._watch()

    def control(self, rank: int) -> torch.Tensor:
        assert rank == self.rank
        return self._control

    def handshake(self, header: tuple[int, ...], group: Group) -> None:
        """Compare headers with all ranks. Under gloo a difference is raised here, before any data moves."""
        launch(_announce_kernel, (1,), self.device, self._control, header, num_warps=1)
        self.all_gather(self._slots, self._slot, group)
        arguments = self._control, self._slots, self._evidence, self._host_fault.tensor, self.world
        launch(_compare_kernel, (1,), self.device, *arguments, next_power_of_2(self.world), num_warps=1)
        if self._waits and launches_run():
            torch.cuda.current_stream(self.device).synchronize()
        self.check()

    def all_gather(self, out: torch.Tensor, mine: torch.Tensor, group: Group) -> None:
        """Both are contiguous."""
        if out.numel() and launches_run():
            _move(_all_gather, out, mine, group=group)

    def all_to_all(self, out: torch.Tensor, source: torch.Tensor, counts: list[int], group: Group) -> None:
        """Rank `r` gets the next `counts[r]` elements of every rank's `source`. Both tensors are contiguous."""
        if source.numel() and launches_run():
            sent = [count * source.itemsize for count in counts]
            _move(dist.all_to_all_single, out, source, [sent[self.rank]] * self.world, sent, group=group)

    def abandon(self, error: BaseException) -> None:
        """This rank is out of step with the others, who learn of it from torch.distributed."""
        cause = f"rank {self.rank} failed in the middle of a call, with {type(error).__name__}: {error}"
        self._error = self._error or (CommunicationError, cause)

    def close(self) -> None:
        synchronize(self.device)
        self._unwatch()

    def _explain(self, fault: Fault) -> Cause:
        first, other = self._evidence.tolist()
        detail = describe_mismatch(fault.reporter, first, fault.peer, other)
        return PeerMismatchError, f"ranks {fault.reporter} and {fault.peer} made different calls: {detail}"


def _move(
    collective: Callable[..., object], out: torch.Tensor, source: torch.Tensor, *splits: list[int], group: Group
) -> None:
    """As bytes, which every backend takes; and as no inference tensors, which gloo's threads may not write."""
    with torch.inference_mode(False):
        collective(_bytes(out), _bytes(source), *splits, group=group)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Not a view, which would still be an inference tensor."""
    flat = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return flat.set_(tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize, (tensor.nbytes,), (1,))


@triton.jit
def _announce_kernel(control: tl.tensor, header: tl.tuple) -> None:
    for word in tl.static_range(len(header)):
        tl.store(control + REFUSALS + 1 + word, header[word])


@triton.jit(do_not_specialize=["world"])
def _compare_kernel(
    control: tl.tensor,
    slots: tl.tensor,
    evidence: tl.tensor,
    host_fault: tl.tensor,
    world: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    ranks, words = tl.arange(0, LANES), tl.arange(0, SLOT_WORDS)
    first = tl.load(slots + words)
    everyone = tl.load(slots + tl.minimum(ranks, world - 1)[:, None] * SLOT_WORDS + words[None, :])
    odd = tl.min(tl.where(everyone != first[None, :], ranks[:, None], world))
    if (odd < world) & (tl.load(control + FAULT) == 0):
        tl.store(evidence + words, first)
        tl.store(evidence + SLOT_WORDS + words, tl.load(slots + odd * SLOT_WORDS + words))
        zero = tl.zeros((), tl.int64)
        cause = pack_fault(MISMATCH, 0, zero, odd, zero)
        tl.debug_barrier()
        tl.atomic_xchg(control + FAULT, cause, sem="release", scope="sys")  # its fence puts the evidence first
        tl.store(host_fault, cause)
