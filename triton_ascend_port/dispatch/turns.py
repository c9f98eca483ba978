"""Keeps the calls that share a piece of device state from running at the same time."""

import threading
from collections.abc import Sequence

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


class MicroBatchTurns:
    """A turn for each micro-batch. Entering this takes them all, or none."""

    def __init__(self, device: torch.device, count: int) -> None:
        self.each = [Turn(device, f"micro-batch {nth}") for nth in range(count)]

    def __enter__(self) -> None:
        for taken, turn in enumerate(self.each):
            try:
                turn.__enter__()
            except BaseException:
                _give_up(self.each[:taken])
                raise

    def __exit__(self, *_: object) -> None:
        _give_up(self.each)


def _give_up(turns: Sequence[Turn]) -> None:
    for turn in turns:
        turn.__exit__()
