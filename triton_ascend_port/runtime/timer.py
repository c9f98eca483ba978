"""The one timer. Times are in microseconds."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

Run = Callable[[], object]

_SAMPLES = 7
_CALLS = 8  # in one sample


class Timing(NamedTuple):
    median: float
    spread: float  # from the fastest sample to the slowest


def device_time(
    run: Run, device: torch.device, *, cold: bool = True, meet: Callable[[], None] = lambda: None
) -> Timing:
    """Time `run` inside a CUDA graph, so that the host plays no part. On the CPU this is wall time.

    With `cold`, a read of twice the L2 comes before each call, and its own time is subtracted. `meet` is a host barrier
    over the ranks, which all make the same calls.
    """
    if device.type != "cuda":
        return wall_time(run, device, meet=meet)
    evict: Run = _filler(device).sum if cold else lambda: None
    run()
    evict()
    loaded = _graph(lambda: (evict(), run()), meet)
    empty = _graph(evict, meet) if cold else None
    samples = [_replay(loaded, meet) - (_replay(empty, meet) if empty else 0.0) for _ in range(_SAMPLES + 1)]
    return _summary(samples[1:])


def wall_time(run: Run, device: torch.device, *, meet: Callable[[], None] = lambda: None) -> Timing:
    """Time back-to-back eager calls, host overhead included."""
    on_gpu = device.type == "cuda"
    calls = 10 * _CALLS if on_gpu else 1

    def sample() -> float:
        meet()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        return (time.perf_counter() - start) * 1e6 / calls

    return _summary([sample() for _ in range(_SAMPLES + 1)][1:] if on_gpu else [sample()])


@functools.cache
def _filler(device: torch.device) -> torch.Tensor:
    return torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size // 2, device=device)


def _graph(step: Run, meet: Callable[[], None]) -> torch.cuda.CUDAGraph:
    # Not `torch.cuda.graph`: it shares one stream and synchronises the device, and ranks may be threads.
    graph = torch.cuda.CUDAGraph()
    torch.cuda.current_stream().synchronize()
    meet()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for _ in range(_CALLS):
                step()
        finally:
            graph.capture_end()
    return graph


def _replay(graph: torch.cuda.CUDAGraph, meet: Callable[[], None]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    meet()
    graph.replay()  # brings the ranks into step, and hides the launch of the replay that is timed
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / _CALLS


def _summary(samples: list[float]) -> Timing:
    return Timing(statistics.median(samples), max(samples) - min(samples))
