"""Compiles what a function would launch, for any supported card, on a machine with no GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from .binary import Binary
from .card import CARDS, Card, assume
from .compiled import run_compiled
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
    with _driven_by(_absent_gpu(card.arch)):
        binary = Binary(kernel.run(*args, grid=(1,), warmup=True, **options))
    if binary.shared_bytes > card.shared_bytes:
        raise OutOfResources(binary.shared_bytes, card.shared_bytes, f"shared memory of {binary.name} on {card.name}")
    return binary


@contextlib.contextmanager
def dry_run(arch: int) -> Iterator[list[tuple]]:
    """Take the block's launches, and any `kernel[grid](...)`, along a GPU's whole host path up to the CUDA driver.

    The list holds what the latest launch would have handed to Triton's launcher. This is for timing that path.
    """
    gpu = _absent_gpu(arch)
    with _driven_by(gpu), assume(CARDS[arch]), diverted(run_compiled):
        yield gpu.latest


@contextlib.contextmanager
def _driven_by(gpu: "_AbsentGpu") -> Iterator[None]:
    previous = driver._active  # `driver.active` and `reset_active` raise without a GPU
    driver.set_active(gpu)
    try:
        yield
    finally:
        driver.set_active(previous)


class _AbsentGpu:
    """As much of a Triton driver as it takes to compile a kernel, and to go through the motions of launching it."""

    def __init__(self, arch: int) -> None:
        self.arch, self.utils = arch, self
        self.latest: list[tuple] = [()]

    def get_current_device(self) -> "_AbsentGpu":
        return self  # keys Triton's cache of compiled kernels

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_device_properties(self, device: object) -> dict[str, int]:
        return {"max_shared_mem": CARDS[self.arch].shared_bytes}

    def load_binary(self, name: str, cubin: bytes, *_: object) -> tuple:
        return name, cubin, 0, 0, 1024  # module, function, registers, spills, most threads

    def unload_module(self, module: object) -> None:
        pass

    def launcher_cls(self, *_: object) -> Callable[..., None]:
        return lambda *handed: self.latest.__setitem__(0, handed)


_absent_gpu = functools.cache(_AbsentGpu)
