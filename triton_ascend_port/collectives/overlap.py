"""Two streams, for a matmul that is a kernel of its own and so cannot share a launch with its communication.

Only events join the streams: no kernel spins on another of its own rank, so nothing hangs if the GPU runs them in turn.
"""

import contextlib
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
        self._streams = None
        if device.type == "cuda" and launches_run():
            self._streams = torch.cuda.current_stream(device), call.second_stream()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.join()

    def sharing(self) -> contextlib.AbstractContextManager[None]:
        """Plans the block's matmuls to leave the communication its SMs."""
        return assume(self._card._replace(sm_count=max(1, self._card.sm_count - self.programs)))

    @contextlib.contextmanager
    def communicating(self, *, after_matmuls: bool) -> Iterator[None]:
        """The block's launches go on the second stream. With `after_matmuls` they follow all on the first so far."""
        if self._streams is None:
            yield
            return
        first, second = self._streams
        if after_matmuls:
            second.wait_stream(first)
        with torch.cuda.stream(second):
            yield

    def join(self) -> None:
        """What comes next on the caller's stream follows all communication so far."""
        if self._streams is not None:
            self._streams[0].wait_stream(self._streams[1])
