"""Keeps the calls that share a piece of device state from running at the same time."""

import threading

import torch


class Turn:
    """Held around a call's launches. A call from another thread meanwhile is refused, since nothing orders the two;
    a later call on another stream first waits for the last one's."""

    def __init__(self, device: torch.device, name: str) -> None:
        self._device, self._name, self._lock = device, name, threading.Lock()
        self._stream: torch.cuda.Stream | None = None

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            raise RuntimeError(f"another thread is in a call on {self._name}; calls on it must follow one another")
        if self._device.type != "cuda":
            return
        try:
            stream = torch.cuda.current_stream(self._device)
            # A capture cannot depend on work outside it; the caller orders a replay.
            if stream != self._stream and not torch.cuda.is_current_stream_capturing():
                if self._stream is not None:
                    stream.wait_stream(self._stream)
                self._stream = stream
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        self._lock.release()
