"""Runs the programs of an interpreted launch concurrently, in a random order that a seed fixes.

Run one after another, a program with a lower ticket has always finished, which hides most races. Here each program
is a thread, one runs at a time, and the turn may pass at any memory access. Speeds differ widely and change, so
that one program often stalls for as long as others take from start to end.
"""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from .interpreter import Executor, executed_by


def interleaved(seed: int, *, resident: int = 8, delay: float = 0.0) -> contextlib.AbstractContextManager[None]:
    """Interleave the programs of this thread's CPU launches.

    At most `resident` programs are under way at once, as on a GPU whose SMs are full, and they start in any order.
    One store or atomic in ten first sleeps for up to `delay` seconds, which staggers this rank against its peers.
    """
    return executed_by(Interleaver(random.Random(seed), resident, delay))


class _Abandoned(BaseException):
    """Unwinds a program whose launch has failed."""


class Interleaver(Executor):
    def __init__(self, rng: random.Random, resident: int, delay: float) -> None:
        self._rng, self._resident, self._delay = rng, resident, delay
        self._speeds: dict[threading.Semaphore, float] = {}  # of the workers, by the semaphore that wakes each
        self._turn = threading.Semaphore(0)
        self._error: BaseException | None = None

    def run(self, name: str, programs: Sequence[Callable[[], None]]) -> None:
        waiting = self._rng.sample(programs, len(programs))
        self._error = None
        self._speeds = {threading.Semaphore(0): self._speed() for _ in waiting[: self._resident]}
        workers = [threading.Thread(target=self._work, args=(turn, waiting), daemon=True) for turn in self._speeds]
        for worker in workers:
            worker.start()
        self._wake(self._by_speed())
        for worker in workers:
            worker.join()
        if self._error is not None:
            raise self._error

    def access(self, kind: str, *_: Any) -> None:
        if self._delay and kind != "load" and self._rng.random() < 0.1:
            time.sleep(self._rng.uniform(0, self._delay))
        if self._rng.random() < 0.1:
            self._speeds[self._turn] = self._speed()
        self._yield_to(self._by_speed())

    def pause(self) -> None:
        super().pause()
        self._speeds[self._turn] = self._speed() / 100
        self._yield_to(self._rng.choice(list(self._speeds)))

    def _work(self, turn: threading.Semaphore, waiting: list[Callable[[], None]]) -> None:
        turn.acquire()
        try:
            while waiting and self._error is None:
                waiting.pop()()
        except BaseException as error:
            self._error = self._error or error
        del self._speeds[turn]
        if self._speeds:
            self._wake(self._by_speed())

    def _speed(self) -> float:
        return 1000 ** self._rng.random()

    def _by_speed(self) -> threading.Semaphore:
        return self._rng.choices(list(self._speeds), list(self._speeds.values()))[0]

    def _wake(self, turn: threading.Semaphore) -> None:
        self._turn = turn
        turn.release()

    def _yield_to(self, turn: threading.Semaphore) -> None:
        mine = self._turn
        self._wake(turn)
        mine.acquire()
        if self._error is not None:
            raise _Abandoned
