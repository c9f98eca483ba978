"""Lets a function allocate now and touch the device later.

Such a function takes a `run`, and hands it each launch or copy as `run(function, *args, **options)`.
"""

import functools
import operator
from collections.abc import Callable

Run = Callable[..., object]

at_once: Run = operator.call


class Steps:
    """A `run` that keeps each step, and so its tensors, until `finish`."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def __call__(self, function: Callable[..., object], *args: object, **options: object) -> None:
        self._steps.append(functools.partial(function, *args, **options))

    def finish(self) -> None:
        for step in self._steps:
            step()
