"""Times a fused collective's phases."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ..runtime import preload
from ..runtime.checks import check_tensor
from ..runtime.timer import device_time
from ..symmetric import LocalRank, check, host_barrier, prepare, resolve_group
from .gather import all_gather
from .reduce import all_reduce, all_reduce_rms_norm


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
    if collective in (all_gather, all_reduce, all_reduce_rms_norm):
        raise ValueError(f"collective must be one with a matmul, which has phases, got {collective.__name__}")
    if options.get("inplace"):
        raise ValueError("inplace must be False: the modes that are timed would overwrite residual with garbage")
    runs = [partial(collective, x, *args, **options, mode=mode) for mode in Phases._fields]
    call = inspect.signature(collective).bind_partial(x, *args, **options)
    call.apply_defaults()
    group = resolve_group(call.arguments.get("group", options.get("group")))
    if isinstance(group, LocalRank) and x.is_cuda:  # loading a kernel can wait behind the spin of another thread
        prepare(group, device=x.device)
        with preload():
            for run in runs:
                run()
    meet = partial(host_barrier, group, options.get("timeout"))
    phases = Phases(*(device_time(run, x.device, cold=False, meet=meet).median for run in runs))
    meet()
    check()
    return phases
