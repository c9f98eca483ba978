"""Launches a kernel on the current GPU, and skips most of Triton's Python when it has run like this before.

Triton's own binder still decides which compiled variant the arguments need. What is skipped is its rebuilding of the
cache key, and its check that no global constant has changed: together more than half of a launch's time.
"""

from collections.abc import Sequence
from typing import Any

from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.jit import JITFunction

_variants: dict[tuple, CompiledKernel] = {}


def run_compiled(kernel: JITFunction, grid: Sequence[int], args: tuple, options: dict[str, Any]) -> None:
    gpu = driver.active
    device = gpu.get_current_device()
    arguments, specialization, settings = kernel.device_caches[device][-1](*args, **options)
    key = (kernel.fn, device, *specialization, *settings.items())
    compiled = _variants.get(key)
    hook = knobs.runtime.launch_enter_hook  # profilers add to this chain, or put a function in its place
    if compiled is None or getattr(hook, "calls", hook):
        _variants[key] = kernel.run(*args, grid=grid, warmup=False, **options)
        return
    x, y, z = (*grid, 1, 1)[:3]
    stream = gpu.get_current_stream(device)
    compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments.values())
