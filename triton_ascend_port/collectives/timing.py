"""Times a fused collective's phases."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..runtime.checks import check_int, check_tensor
from ..symmetric import check


class Phases(NamedTuple):
    """Microseconds for one call in each mode."""

    compute: float
    communication: float
    serial: float
    fused: float

    @property
    def overlap(self) -> float:
        """The share of the shorter phase that fusing hides."""
        return max(0.0, (self.compute + self.communication - self.fused) / min(self.compute, self.communication))


def time_phases(collective: Callable[..., Any], x: torch.Tensor, *args: Any, calls: int = 10, **options: Any) -> Phases:
    """Run `collective(x, *args, **options)`, one of the four with a matmul, in each mode, and time it on this rank.

    Collective, and it synchronises. The calls are eager, so times of small ones include the host's.
    """
    check_tensor("x", x)
    check_int("calls", calls, 1)
    if options.get("inplace"):
        raise ValueError("inplace must be False: the modes that are timed would overwrite residual with garbage")

    def finished(mode: str, count: int) -> float:
        for _ in range(count):
            collective(x, *args, **options, mode=mode)
        if x.is_cuda:
            torch.cuda.current_stream(x.device).synchronize()
        check()
        return time.perf_counter()

    times = {}
    for mode in ("fused", "serial", "communication", "compute"):
        start = finished(mode, 2)  # compiles, and brings the ranks into step
        times[mode] = (finished(mode, calls) - start) * 1e6 / calls
    return Phases(**times)
