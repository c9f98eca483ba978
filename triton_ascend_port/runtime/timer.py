"""The one timer. Times are in microseconds."""

import functools
import statistics
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

Run = Callable[[], object]

_SAMPLES = 7
_CALLS = 8  # in one sample

_capturing = threading.Lock()  # torch allows a process one capture at a time, and ranks may be threads


class Timing(NamedTuple):
    median: float
    spread: float  # from the fastest sample to the slowest


def device_time(run: Run, device: torch.device, *, cold: bool = True, meet: Run = lambda: None) -> Timing:
    """Time `run` inside a CUDA graph, so that the host plays no part. On the CPU this is wall time.

    With `cold`, a read of twice the L2 comes before each call, and its own time is subtracted. `meet` is a host barrier
    over the ranks, which all make the same calls.
    """
    if device.type != "cuda":
        return wall_time(run, device, meet=meet)
    evict: Run = _filler(device).sum if cold else lambda: None
    meet()  # so that no rank spins while another is still freeing its last graphs
    with torch.cuda.stream(_capturable_stream(device)):
        run()  # on the stream of the capture, so that what is kept for each stream is made outside the graph
        evict()
        loaded = _graph(lambda: (evict(), run()), meet)
        empty = _graph(evict, meet) if cold else None
        samples = [_replay(loaded, meet) - (_replay(empty, meet) if empty else 0.0) for _ in range(_SAMPLES + 1)]
    return _summary(samples[1:])


def wall_time(run: Run, device: torch.device, *, calls: int = 80, meet: Run = lambda: None) -> Timing:
    """Time back-to-back eager calls, host overhead included. The CPU makes only one."""
    meet()
    if device.type != "cuda":
        start = time.perf_counter()
        run()
        return Timing((time.perf_counter() - start) * 1e6, 0.0)

    def sample() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        torch.cuda.current_stream(device).synchronize()
        return (time.perf_counter() - start) * 1e6 / calls

    # The first sample warms up, and brings the ranks into step more closely than a host barrier does.
    return _summary([sample() for _ in range(_SAMPLES + 1)][1:])


def _capturable_stream(device: torch.device) -> torch.cuda.Stream:
    """The current stream, or in place of the default one, which cannot be captured, another that follows it."""
    current = torch.cuda.current_stream(device)
    if current != torch.cuda.default_stream(device):
        return current
    side = _side_stream(device)
    side.wait_stream(current)
    return side


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@functools.cache
def _filler(device: torch.device) -> torch.Tensor:
    return torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size // 2, device=device)


def _graph(step: Run, meet: Run) -> torch.cuda.CUDAGraph:
    # Not `torch.cuda.graph`: it shares one stream and synchronises the device, and ranks may be threads.
    graph = torch.cuda.CUDAGraph()
    torch.cuda.current_stream().synchronize()
    meet()
    with _capturing:
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for _ in range(_CALLS):
                step()
        finally:
            graph.capture_end()
    return graph


def _replay(graph: torch.cuda.CUDAGraph, meet: Run) -> float:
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
