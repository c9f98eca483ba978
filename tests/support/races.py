"""Finds data races in interpreted kernels by the GPU's memory model, however their timing fell out.

Every program has a vector clock. A release publishes it at a flag, and an acquire joins what was published there by
its own rank, and by other ranks if both sides have system scope. A rank's launches follow one another. Two accesses
to a byte race if one writes, no such chain orders them, and they are not both atomics that have each other in scope.
Within a rank, a relaxed atomic also orders the reads before it: a ticket may say that a program has finished reading.
A program counts as one thread, so the barriers within it are left to `ptx.py`.
"""

import contextlib
import functools
import threading
from typing import NamedTuple
from unittest import mock

import numpy as np
from triton._C.libtriton import interpreter
from triton.runtime.interpreter import InterpreterBuilder

import triton_ascend_port as tap
from tests.support.timing import kernel_stack
from triton_ascend_port.runtime.interpreter import Executor, executed_by
from triton_ascend_port.symmetric.watch import open_links

_PROGRAMS = 1 << 12
_HARMLESS = [  # reads, by their function and its caller
    ("noted_rank", "choose"),  # only chooses whom a timeout names
    ("_scan", "_sort"),  # takes in up to three words beside a message, and drops them
]
_running = threading.local()


class Program(NamedTuple):
    number: int
    rank: int
    clock: np.ndarray  # [2, programs]: up to when each one's reads, and its writes, are ordered before this one


class Access(NamedTuple):
    rank: int
    kind: str
    scope: str | None  # of an atomic
    bytes: np.ndarray
    site: tuple

    def __str__(self):
        return f"rank {self.rank}'s {self.kind} at {' < '.join(f'{name}:{line}' for name, line in self.site)}"


@contextlib.contextmanager
def race_detector():
    """Yields `watched(rank, executor)`, a context for each thread that is a rank. A race fails every rank."""
    detector = _Detector()
    hooks = {
        f"create_{name}": _hooked(getattr(InterpreterBuilder, f"create_{name}"), getattr(detector, name))
        for name in ("masked_load", "masked_store", "atomic_rmw", "atomic_cas")
    }
    try:
        with mock.patch.multiple(InterpreterBuilder, **hooks):
            yield lambda rank, executor=None: executed_by(_Watching(detector, rank, executor or Executor()))
    finally:
        assert not detector.race, detector.race  # rather than what a peer made of it
    assert detector.accesses, "nothing was watched"


def _hooked(operation, hook):
    def hooked(builder, *args):
        if getattr(_running, "program", None) is None:
            return operation(builder, *args)
        with hook.__self__.lock:
            assert not hook.__self__.race, hook.__self__.race  # or the other ranks would wait out their timeouts
            return hook(functools.partial(operation, builder, *args), *args)

    return hooked


class _Watching(Executor):
    def __init__(self, detector, rank, inner):
        self._detector, self._rank, self._inner = detector, rank, inner
        self._clock = np.zeros((2, _PROGRAMS), np.int32)
        self.access, self.pause = inner.access, inner.pause

    def run(self, name, programs):
        started = [self._detector.start(self._rank, self._clock) for _ in programs]

        def run(program, body):
            _running.program = program
            try:
                body()
            finally:
                _running.program = None

        self._inner.run(name, [functools.partial(run, *pair) for pair in zip(started, programs, strict=True)])
        self._clock = np.max([program.clock for program in started], 0)


class _Detector:
    def __init__(self):
        self.lock, self.accesses, self.race = threading.Lock(), [], None
        self._index = np.zeros((5, 1 << 16), np.int64)  # of each access: program, time, first and last byte, writes
        self._published = {}  # clocks, by a flag's address and a rank or "SYSTEM"
        self._windows, self._programs = set(), 0

    def start(self, rank, clock):
        with self.lock:
            for buffer in open_links():
                if isinstance(buffer, tap.SymmetricBuffer) and not buffer.closed and buffer.rank == rank:
                    self._windows.add((buffer.control(rank).data_ptr(), buffer.local.data_ptr() + buffer.sizes[rank]))
            program, self._programs = Program(self._programs, rank, clock.copy()), self._programs + 1
        program.clock[:, program.number] = 1
        return program

    def masked_load(self, load, pointers, mask, *_):
        self._record("load", None, pointers, mask.data, writes=False)
        return load()

    def masked_store(self, store, pointers, value, mask, *_):
        # Programs may store one value in one place unordered, as several do that mark a rank as reached.
        self._record("store", None, pointers, self._changed_by(store, pointers, mask.data)[1], writes=True)

    def atomic_rmw(self, atomic, _, pointers, value, mask, order, scope):
        return self._atomic(atomic, pointers, mask.data, order.name, scope.name)

    def atomic_cas(self, atomic, pointers, expected, value, order, scope):
        return self._atomic(atomic, pointers, True, order.name, scope.name)

    def _atomic(self, atomic, pointers, mask, order, scope):
        program, (result, changed) = _running.program, self._changed_by(atomic, pointers, mask)
        flags = _addresses(pointers, mask).tolist()
        places = [(flag, reach) for flag in flags for reach in (program.rank, "SYSTEM")[: 1 + (scope == "SYSTEM")]]
        if "ACQUIRE" in order:
            for place in places:
                np.maximum(program.clock, self._published.get(place, 0), out=program.clock)
        self._record("atomic", scope, pointers, mask, writes=changed.any())
        if "RELEASE" in order:
            for place in places:
                self._published[place] = np.maximum(program.clock, self._published.get(place, 0))
        if order == "RELAXED" and scope == "GPU":
            for place in places:
                reads = self._published.setdefault(place, np.zeros_like(program.clock))[0]
                reads[:] = program.clock[0] = np.maximum(program.clock[0], reads)
        program.clock[:, program.number] += 1
        return result

    @staticmethod
    def _changed_by(operation, pointers, mask):
        mask = np.ascontiguousarray(np.broadcast_to(mask, pointers.data.shape))
        blank = np.zeros(mask.shape, f"u{_width(pointers)}")
        before = interpreter.load(pointers.data, mask, blank, blank.dtype)
        result = operation()
        return result, before != interpreter.load(pointers.data, mask, blank, blank.dtype)

    def _record(self, kind, scope, pointers, mask, writes):
        if not len(addresses := _addresses(pointers, mask)):
            return
        program, count = _running.program, len(self.accesses)
        touched = (addresses[:, None] + np.arange(_width(pointers))).ravel()
        this, low, high = Access(program.rank, kind, scope, touched, kernel_stack()), touched.min(), touched.max()
        if tuple(name for name, _ in this.site[:2]) in _HARMLESS:
            return
        shared = any(start <= low < end for start, end in self._windows)  # other memory may have been freed and reused
        programs, times, lows, highs, wrote = self._index[:, :count]
        unordered = program.clock[wrote, programs] < times
        for at in np.flatnonzero(unordered & (lows <= high) & (highs >= low) & (wrote | writes)):
            other = self.accesses[at]
            in_scope = scope and other.scope and (other.rank == this.rank or scope == other.scope == "SYSTEM")
            if not in_scope and (shared or other.rank == this.rank) and np.isin(touched, other.bytes).any():
                self.race = f"a data race: {this}, and {other}"
                raise AssertionError(self.race)
        if count == self._index.shape[1]:
            self._index = np.concatenate([self._index, self._index], 1)
        self._index[:, count] = program.number, program.clock[0, program.number], low, high, writes
        self.accesses.append(this)


def _addresses(pointers, mask):
    return pointers.data[np.broadcast_to(mask, pointers.data.shape).astype(bool)].astype(np.int64)


def _width(pointers):
    return max(1, pointers.get_element_ty().primitive_bitwidth // 8)
