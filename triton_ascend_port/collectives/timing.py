"""Times a fused collective's phases."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ..runtime.checks import check_tensor
from ..runtime.timer import device_time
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


def time_phases(collective: Callable[..., Any], x: torch.Tensor, *args: Any, **options: Any) -> Phases:
    """Run `collective(x, *args, **options)`, one of the four with a matmul, in each mode, and time it on this rank.

    Collective, and it synchronises. On a GPU the calls are replayed from a graph, so the host's time is left out.
    """
    check_tensor("x", x)
    if options.get("inplace"):
        raise ValueError("inplace must be False: the modes that are timed would overwrite residual with garbage")
    runs = [partial(collective, x, *args, **options, mode=mode) for mode in Phases._fields]
    phases = Phases(*(device_time(run, x.device, cold=False).median for run in runs))
    check()
    return phases
