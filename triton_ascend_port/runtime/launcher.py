"""The one way to launch a kernel: compiled on CUDA, interpreted on the CPU, or diverted and not run."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from triton.runtime.jit import JITFunction

from . import nested_tuples, sources
from .compiled import current_queue, run_compiled
from .interpreter import interpret

nested_tuples.mend()
sources.hasten()

Diversion = Callable[[JITFunction, Sequence[int], tuple, dict[str, Any]], Any]

DEFAULT_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns that its default will change

_diversion: ContextVar[Diversion | None] = ContextVar("diversion", default=None)
_loading = threading.Lock()


def launch(kernel: JITFunction, grid: Sequence[int], device: torch.device, /, *args: Any, **options: Any) -> None:
    """`kernel[grid](*args, **options)` on `device`, where its tensors are. An empty grid launches nothing.

    On CUDA the kernel goes on that device's current stream. On the CPU it has finished when this returns.
    """
    if 0 in grid:
        return
    options = DEFAULT_OPTIONS | options
    if diversion := _diversion.get():
        diversion(kernel, grid, args, options)
    elif device.type == "cuda":
        if device.index in (None, torch.cuda.current_device()):
            run_compiled(kernel, grid, args, options)
        else:
            with torch.cuda.device(device):
                run_compiled(kernel, grid, args, options)
    elif device.type == "cpu":
        interpret(kernel, grid, args, options)
    else:
        raise ValueError(f"tensors must be on a CUDA device or the CPU, got {device}")


def open_queue(device: torch.device) -> tuple[Any, int] | None:
    """`current_queue()`, if a launch on `device` would go straight there."""
    if diversion := _diversion.get():
        return current_queue() if diversion is run_compiled else None
    queue = current_queue() if device.type == "cuda" else None
    return queue if queue is not None and device.index in (None, queue[0]) else None


def in_graph_capture(device: torch.device) -> bool:
    """Whether a launch on `device`, which need not be the current one, would be recorded in a CUDA graph."""
    if device.type != "cuda":
        return False
    if device.index in (None, torch.cuda.current_device()):
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def launches_run() -> bool:
    """False inside `capture` or `preload`, where outputs are never written."""
    diversion = _diversion.get()
    return diversion is None or (isinstance(diversion, _Postponed) and diversion.will_run)


@dataclass(frozen=True)
class _Postponed:
    launches: list
    will_run: bool

    def __call__(self, kernel: JITFunction, grid: Sequence[int], args: tuple, options: dict[str, Any]) -> None:
        self.launches.append((kernel, grid, args, options))


def postponed(launches: list) -> contextlib.AbstractContextManager[None]:
    """Append the block's `(kernel, grid, args, options)` to `launches`, planned as if they ran now."""
    return diverted(_Postponed(launches, launches_run()))


@contextlib.contextmanager
def diverted(diversion: Diversion) -> Iterator[None]:
    token = _diversion.set(diversion)
    try:
        yield
    finally:
        _diversion.reset(token)


def preload() -> contextlib.AbstractContextManager[None]:
    """Compile this thread's launches and load them onto the current GPU, without running them.

    Loading a kernel can wait for the whole device, so ranks that share a process load everything before one spins.
    """
    return diverted(_load)


def _load(kernel: JITFunction, grid: Sequence[int], args: tuple, options: dict[str, Any]) -> None:
    with _loading:  # or every rank compiles the same kernel, and one's entry in Triton's cache can replace another's
        kernel.run(*args, grid=grid, warmup=True, **options)._init_handles()
