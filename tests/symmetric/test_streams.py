"""Which stream waits for which, with stand-ins for torch's streams. `tests/collectives/test_callers.py` uses a GPU."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from triton_ascend_port.symmetric.streams import StreamOrder


@pytest.mark.parametrize(
    ("calls", "waits"),  # a letter is a stream, and brackets are a capture
    [
        ("aabba", ["ba", "ab"]),
        ("a[bb]a", ["aa"]),
        ("a[bcb]", ["cb", "bc"]),
        ("a[aba]", ["ba", "ab"]),  # captured on the stream that warmed up
        ("a[b]b", ["ba"]),
        ("[a][b]", []),
    ],
)
def test_a_call_follows_the_last_one_that_it_may_depend_on(calls, waits, monkeypatch):
    now, seen = SimpleNamespace(stream=None, capturing=""), []

    def stream_named(name):
        return SimpleNamespace(name=name, cuda_stream=ord(name), wait_stream=lambda on: seen.append(name + on.name))

    @contextlib.contextmanager
    def switched_to(stream):
        before, now.stream = now.stream, stream
        yield
        now.stream = before

    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: now.stream.cuda_stream, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: now.stream)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: now.stream.name in now.capturing)
    monkeypatch.setattr(torch.cuda, "stream", switched_to)

    order, streams = StreamOrder(torch.device("cuda", 0)), {name: stream_named(name) for name in "abc"}
    for at, name in enumerate(calls):
        if name in "[]":
            now.capturing = calls[at : calls.index("]", at)]
        else:
            now.stream = streams[name]
            order.follow()
    assert seen == waits
