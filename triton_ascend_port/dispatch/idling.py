"""An FFN rank's wait on the host, which has no time limit and so must notice a worker that is gone."""

import contextlib
import os
import time
from pathlib import Path

import torch

from ..symmetric import CommunicationError, SymmetricBuffer
from .layout import CLOSED

_UNHURRIED = 0.2  # seconds of idling after which there is time to look at the workers' processes


def this_process() -> tuple[int, str | None]:
    return os.getpid(), _started(os.getpid())


class Lookout:
    """Watches the `[workers, micro_batches]` ready words. `processes` is each worker's `this_process`, by rank."""

    def __init__(
        self, buffer: SymmetricBuffer, ready: torch.Tensor, group: int, processes: dict[int, tuple[int, str | None]]
    ) -> None:
        self.ready, self._buffer, self._group = ready, buffer, group
        # A process in another PID namespace cannot be watched.
        self._watched = [
            (worker, rank, pid, start) for worker, (rank, (pid, start)) in enumerate(processes.items())
            if _started(pid) == start
        ]  # fmt: skip
        if ready.is_cuda:
            ready.cpu()  # loads the kernel that this takes, which later could stall behind a spin

    def wait(self, backlog: bool, limit: float) -> bool:
        """True once a claim would return at once, and False once none ever will."""
        start = time.monotonic()
        while True:
            waited = time.monotonic() - start
            # Before the flags, so that a worker that closes and then exits is not taken for lost.
            gone = [each for each in self._watched if waited >= min(_UNHURRIED, limit) and _started(each[2]) != each[3]]
            ready = self.ready.to("cpu", copy=True)
            self._buffer.poll()
            groups = ready.unflatten(0, (-1, self._group))
            if backlog or ((groups != 0).all(1) & (groups & ~CLOSED.value != 0).any(1)).any():
                return True
            if (ready == CLOSED.value).all():
                return False
            for worker, rank, *_ in gone:
                if not ready[worker, 0] & CLOSED.value:
                    self._buffer.abandon()
                    raise CommunicationError(f"attention rank {rank} exited without closing its TokenExchange")
            if waited >= limit:
                raise TimeoutError(f"no work arrived in {limit:g} s")
            time.sleep(min(waited / 100, 0.002))  # idling delays the next round by at most a hundredth of itself


def _started(pid: int) -> str | None:
    """When a live process started, which tells it from a later one with the same id."""
    with contextlib.suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if state == "Z" else fields[18]
    return None
