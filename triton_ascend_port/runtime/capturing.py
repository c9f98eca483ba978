"""Compiles what a function would launch, for any supported card, on a machine with no GPU."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from .binary import Binary
from .card import CARDS, Card, assume
from .launcher import diverted


@dataclass(frozen=True)
class Launch:
    binary: Binary
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # by parameter name, as the host passed them


@contextlib.contextmanager
def capture(card: Card | int) -> Iterator[list[Launch]]:
    """Plan and compile the block's launches for a card or an architecture (80, 90, 100), and run none of them.

    Tensors may be on the CPU or on `meta`. They are specialised as in a real launch, alignment included.
    """
    target = CARDS[card] if isinstance(card, int) else card
    launches: list[Launch] = []

    def record(kernel: JITFunction, grid: Sequence[int], args: tuple, options: dict[str, Any]) -> None:
        arguments = dict(zip(kernel.arg_names, args, strict=False))
        arguments |= {name: options[name] for name in options if name in kernel.arg_names}
        launches.append(Launch(compile_for(target, kernel, *args, **options), tuple(grid), arguments))

    with assume(target), diverted(record):
        yield launches


def compile_for(card: Card, kernel: JITFunction, /, *args: Any, **options: Any) -> Binary:
    """The binary that `kernel[grid](*args, **options)` would run on `card`."""
    previous = driver._active  # `driver.active` and `reset_active` raise without a GPU
    driver.set_active(_AbsentGpu(card.arch))
    try:
        binary = Binary(kernel.run(*args, grid=(1,), warmup=True, **options))
    finally:
        driver.set_active(previous)
    if binary.shared_bytes > card.shared_bytes:
        raise OutOfResources(binary.shared_bytes, card.shared_bytes, f"shared memory of {binary.name} on {card.name}")
    return binary


@dataclass(frozen=True)
class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    arch: int

    def get_current_device(self) -> "_AbsentGpu":
        return self  # keys Triton's cache of compiled kernels

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)
