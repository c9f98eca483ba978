"""Launches a kernel on the current GPU, and skips most of Triton's Python when it has run like this before.

Triton's own binder still decides which compiled variant the arguments need. What is skipped is its rebuilding of the
cache key, and its check that no global constant has changed: together more than half of a launch's time.
"""

from collections.abc import Callable, Sequence
from typing import Any

from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.jit import JITFunction

# Of a grid of three sizes, a stream, and the positional arguments, with addresses for tensors.
Relaunch = Callable[[tuple, int, tuple], None]

_variants: dict[tuple, CompiledKernel] = {}


def run_compiled(
    kernel: JITFunction, grid: Sequence[int], args: tuple, options: dict[str, Any]
) -> tuple[CompiledKernel, dict[str, Any]]:
    """Returns the variant that ran, and its arguments by name."""
    gpu = driver.active
    device = gpu.get_current_device()
    arguments, specialization, settings = kernel.device_caches[device][-1](*args, **options)
    key = (kernel.fn, device, *specialization, *settings.items())
    compiled = _variants.get(key)
    if compiled is None or _profiled():
        compiled = _variants[key] = kernel.run(*args, grid=grid, warmup=False, **options)
    else:
        x, y, z = (*grid, 1, 1)[:3]
        stream, metadata = gpu.get_current_stream(device), compiled.packed_metadata
        compiled.run(x, y, z, stream, compiled.function, metadata, None, None, None, *arguments.values())
    return compiled, arguments


def run_and_keep(kernel: JITFunction, grid: Sequence[int], args: tuple, options: dict[str, Any]) -> Relaunch:
    """Launch, and return a way to launch that variant again. The caller vouches that it suits the new arguments."""
    compiled, arguments = run_compiled(kernel, grid, args, options)
    run, named = compiled.run, tuple(arguments.values())[len(args) :]

    def relaunch(grid: tuple, stream: int, positional: tuple) -> None:
        run(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *positional, *named)

    return relaunch


def current_queue() -> tuple[Any, int] | None:
    """The current GPU and its stream; or None while a profiler wants to see launches pass through Triton."""
    gpu = driver.active
    device = gpu.get_current_device()
    return None if _profiled() else (device, gpu.get_current_stream(device))


def _profiled() -> bool:
    hook = knobs.runtime.launch_enter_hook  # profilers add to this chain, or put a function in its place
    return bool(getattr(hook, "calls", hook))
