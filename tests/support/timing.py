"""Decides when an interpreted kernel's steps happen, and what its clock says, so that no test depends on real time."""

import contextlib
import random
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

from triton_ascend_port.runtime.interleaving import Interleaver
from triton_ascend_port.runtime.launcher import diverted, launch
from triton_ascend_port.symmetric import device


def kernel_stack():
    """Where the running program is: (function, line) of each device function, the innermost first."""
    frame, stack = sys._getframe(1), []
    while frame:
        if "tl" in frame.f_globals and frame.f_globals["__name__"].startswith(("triton_ascend_port.", "tests.")):
            if ".runtime." not in frame.f_globals["__name__"]:
                stack.append((frame.f_code.co_name, frame.f_lineno))
                if frame.f_code.co_name.endswith("_kernel"):
                    break
        frame = frame.f_back
    return tuple(stack)


class AtEachStep(Interleaver):
    """Interleaves programs, and calls `act(self)` before each put, signal or wait that it meets for the first time.

    A step is a store or an atomic, and is told from the others by its place in the source and its callers'.
    """

    def __init__(self, seed, act):
        super().__init__(random.Random(seed), resident=8, delay=0.0)
        self.steps, self._act = [], act

    def access(self, kind, pointers, mask):
        if kind != "load" and (mask is None or mask.any()) and (step := kernel_stack()) not in self.steps:
            if not any(name == "_poll_fault" for name, _ in step):  # which only some runs reach
                self.steps.append(step)
                self._act(self)
        super().access(kind, pointers, mask)

    def stall(self, seconds):
        """Hold the running program, while its rank's other programs go on."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.pause()


@contextlib.contextmanager
def clock_running(pace, tick):
    """The kernels' clock moves by `pace() * tick` seconds each time that it is read, so a false pace stops it.

    Yields a function that gives the time. It is one clock for the whole process.
    """
    now, lock = [0], threading.Lock()

    def monotonic_ns():
        with lock:
            now[0] += int(tick * 1e9 * pace())
            return now[0]

    with mock.patch.object(device, "time", SimpleNamespace(monotonic_ns=monotonic_ns)):
        yield lambda: now[0] / 1e9


@contextlib.contextmanager
def held_launches(device):
    """As in a graph's capture, the block's launches do not run. Yields a list of functions that run one each."""
    launches = []

    def hold(kernel, grid, args, options):
        launches.append(lambda: launch(kernel, grid, device, *args, **options))

    with diverted(hold):
        yield launches
