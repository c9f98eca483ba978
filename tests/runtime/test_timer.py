"""The timer's GPU path, on a made-up CUDA whose clock only the timed functions move."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch

import triton_ascend_port as tap
from triton_ascend_port.runtime import timer
from triton_ascend_port.symmetric import run_local


@pytest.fixture
def enqueue(monkeypatch):
    """`enqueue(us)` is a kernel that takes that long. Each replay of a graph takes 1% longer than the one before."""
    now, capturing = [0.0], []

    def enqueue(us):
        (capturing[0].work if capturing else now)[0] += us

    class Graph:
        def capture_begin(self, capture_error_mode):
            self.work, self.replays = [0.0], 0
            capturing.append(self)

        def capture_end(self):
            capturing.clear()

        def replay(self):
            now[0] += self.work[0] * (1 + self.replays / 100)
            self.replays += 1

    class Event(SimpleNamespace):
        def record(self):
            self.at = now[0]

        def synchronize(self):
            pass

        def elapsed_time(self, end):
            return (end.at - self.at) / 1e3

    stream = SimpleNamespace(synchronize=lambda: None)
    fakes = {"CUDAGraph": Graph, "Event": Event, "current_stream": lambda *_: stream, "default_stream": lambda _: None}
    for name, fake in (fakes | {"stream": contextlib.nullcontext}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(timer, "_filler", lambda _: SimpleNamespace(sum=lambda: enqueue(500)))
    return enqueue


@pytest.mark.parametrize("cold", [True, False])
def test_device_time_is_the_median_call_without_the_eviction(cold, enqueue):
    timing = timer.device_time(lambda: enqueue(100), torch.device("cuda"), cold=cold)
    assert timing == pytest.approx((109, 12))  # replays 3, 5, ... 15 are the timed ones


@pytest.mark.parametrize("by_name", [False, True])
def test_time_phases_calls_nothing_until_every_rank_has_come(by_name):
    called, too_soon = threading.Event(), []

    def collective(x, weight, group=None, *, mode):
        called.set()

    def main(group):
        if group.rank() == 1:
            too_soon.append(called.wait(0.3))
        x = torch.ones(1)
        tap.time_phases(collective, x, x, group=group) if by_name else tap.time_phases(collective, x, x, group)

    run_local(main, 2, "cpu")
    assert too_soon == [False]
    assert called.is_set()
