"""Two streams, for a matmul that is a kernel of its own and so cannot share a launch with its communication.

Only events join the streams: no kernel spins on another of its own rank, so nothing hangs if the GPU runs them in turn.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Self

import torch

from ..runtime import assume, describe, launches_run
from ..symmetric import Collective


class Overlap:
    """A block whose matmuls stay on the caller's stream, and whose communication goes on the group's second one.

    The communication gets `1 / share` of the SMs, and must allocate nothing. On the CPU all runs in order.
    """

    def __init__(self, call: Collective, device: torch.device, share: int) -> None:
        self._card = describe(device)
        self.programs = max(1, self._card.sm_count // share)
        self._call, self._device = call, device
        self._first: torch.cuda.Stream | None = None
        self._second = call.second_stream() if device.type == "cuda" else None
        self._on_second = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.join()
        del self._call  # a replay keeps the steps, and must not keep the group

    def sharing(self) -> contextlib.AbstractContextManager[None]:
        """Plans the block's matmuls to leave the communication its SMs."""
        return assume(self._card._replace(sm_count=max(1, self._card.sm_count - self.programs)))

    @contextlib.contextmanager
    def communicating(self, *, after_matmuls: bool) -> Iterator[None]:
        """The block's launches go on the second stream. With `after_matmuls` they follow all on the first so far."""
        self._call.step(functools.partial(self._fork, after_matmuls))
        try:
            yield
        finally:
            self._call.step(self._on_second.close)

    def join(self) -> None:
        """What comes next on the caller's stream follows all communication so far."""
        self._call.step(self._join)

    def _fork(self, after_matmuls: bool) -> None:
        if self._second is not None and launches_run():
            self._first = torch.cuda.current_stream(self._device)
            if after_matmuls:
                self._second.wait_stream(self._first)
            self._on_second.enter_context(torch.cuda.stream(self._second))

    def _join(self) -> None:
        if self._first is not None and self._second is not None:
            self._first.wait_stream(self._second)
            self._first = None
