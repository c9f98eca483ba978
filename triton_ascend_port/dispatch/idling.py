"""An FFN rank's wait on the host, which has no time limit and so must notice a worker that is gone."""

import time

import torch

from ..symmetric import CommunicationError, SymmetricBuffer
from .layout import CLOSED

_UNHURRIED = 0.2  # seconds of idling after which there is time to look at the workers' processes


class Lookout:
    """Watches the `[workers, micro_batches]` ready words. `ranks` is each worker's rank."""

    def __init__(self, buffer: SymmetricBuffer, ready: torch.Tensor, group: int, ranks: list[int]) -> None:
        self.ready, self._buffer, self._group, self._ranks = ready, buffer, group, ranks
        if ready.is_cuda:
            ready.cpu()  # loads the kernel that this takes, which later could stall behind a spin

    def wait(self, backlog: bool, limit: float) -> bool:
        """True once a claim would return at once, and False once none ever will."""
        start = time.monotonic()
        while True:
            waited = time.monotonic() - start
            # Before the flags, so that a worker that closes and then exits is not taken for lost.
            gone = self._buffer.exited() if waited >= min(_UNHURRIED, limit) else []
            ready = self.ready.to("cpu", copy=True)
            self._buffer.poll()
            groups = ready.unflatten(0, (-1, self._group))
            if backlog or ((groups != 0).all(1) & (groups & ~CLOSED.value != 0).any(1)).any():
                return True
            if (ready == CLOSED.value).all():
                return False
            for worker, rank in enumerate(self._ranks):
                if rank in gone and not ready[worker, 0] & CLOSED.value:
                    self._buffer.abandon()
                    raise CommunicationError(f"attention rank {rank} exited without closing its TokenExchange")
            if waited >= limit:
                raise TimeoutError(f"no work arrived in {limit:g} s")
            time.sleep(min(waited / 100, 0.002))  # idling delays the next round by at most a hundredth of itself
