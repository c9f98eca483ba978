"""Keeps the calls that share a piece of device state from running at the same time."""

import threading

import torch

from ..symmetric.streams import StreamOrder


class Turn:
    """Held around a call's launches. A call from another thread meanwhile is refused, since nothing orders the two;
    a later call on another stream first waits for the last one's."""

    def __init__(self, device: torch.device, name: str) -> None:
        self._name, self._lock, self._order = name, threading.Lock(), StreamOrder(device)

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            raise RuntimeError(f"another thread is in a call on {self._name}; calls on it must follow one another")
        try:
            self._order.follow()
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        self._lock.release()
