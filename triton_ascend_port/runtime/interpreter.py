"""Runs an ordinary `@triton.jit` kernel on CPU tensors, in a process that can also compile.

Triton picks its interpreter once, from the environment, at import. Here the language is switched over only while a
launch is being interpreted. Several threads may interpret at once, but none may compile meanwhile.
"""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as backend
from triton.runtime.jit import JITFunction

from .arithmetic import GpuArithmetic, in_fp32, numpy_dtype

Access = Literal["load", "store", "atomic"]


class Executor:
    """Runs a launch's programs one after another. Subclasses watch or reorder them; see `executed_by`."""

    def run(self, name: str, programs: Sequence[Callable[[], None]]) -> None:
        for program in programs:
            program()

    def access(self, kind: Access, pointers: backend.TensorHandle, mask: np.ndarray | None) -> None:
        """The running program is about to touch memory."""

    def pause(self) -> None:
        """The running program is spinning on a flag, and should let whoever sets it have the core."""
        time.sleep(5e-4)


_executor: ContextVar[Executor] = ContextVar("executor", default=Executor())  # noqa: B039 (it has no state)
_program = threading.local()  # index, grid and executor of the program that this thread is running
_stand_ins: dict[Callable, Callable] = {}
_jitted = functools.cache(JITFunction)


@contextlib.contextmanager
def executed_by(executor: Executor) -> Iterator[None]:
    """Hand this thread's interpreted launches to `executor`."""
    token = _executor.set(executor)
    try:
        yield
    finally:
        _executor.reset(token)


def interpreted_as(stand_in: Callable) -> Callable[[JITFunction], JITFunction]:
    """Decorate a device function that cannot be interpreted (inline PTX) with the Python that replaces it."""

    def register(function: JITFunction) -> JITFunction:
        _stand_ins[function.fn] = stand_in
        return function

    return register


def pause() -> None:
    """For stand-ins that a spin calls."""
    _program.executor.pause()


def interpret(kernel: JITFunction, grid: Sequence[int], args: tuple, options: dict[str, Any]) -> None:
    if not isinstance(kernel, JITFunction):  # what `triton.jit` returns if TRITON_INTERPRET is set after all
        kernel = _jitted(kernel.fn)
    bound = kernel.signature.bind(*args, **{name: options[name] for name in options if name in kernel.arg_names})
    bound.apply_defaults()
    executor, shape = _executor.get(), (*grid, 1, 1)[:3]

    with _language.interpreted():
        body = _rewritten(kernel.fn)
        arguments = [_argument(param, bound.arguments[param.name]) for param in kernel.params]

        def program(index: tuple[int, ...]) -> None:
            _program.index, _program.grid, _program.executor = index, shape, executor
            with np.errstate(all="ignore"):
                body(*arguments)

        indices = itertools.product(*map(range, reversed(shape)))  # axis 0 varies fastest, as on a GPU
        executor.run(kernel.__name__, [functools.partial(program, index[::-1]) for index in indices])


def _argument(param: Any, value: Any) -> Any:
    if param.is_constexpr:
        return value
    return tl.full((), value, tl.int64) if param.annotation_type == "i64" else _on_device(value)


def _on_device(value: Any) -> Any:
    if isinstance(value, bool | float):
        return tl.full((), value, tl.int1 if isinstance(value, bool) else tl.float32)
    if isinstance(value, int) and 2**31 <= value < 2**32:  # Triton would hold this int64 in 32 bits
        return tl.full((), value, tl.int64)
    if isinstance(value, tuple):
        members = map(_on_device, value)
        return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
    return backend._implicit_cvt(value)


@functools.cache
def _rewritten(function: Callable) -> Callable:
    return _stand_ins.get(function) or backend.InterpretedFunction(function).rewrite()


class _Builder(GpuArithmetic):
    """Keeps the program's position per thread, and shows its memory accesses to the executor."""

    options = property(lambda self: self.OPTIONS)
    grid_idx = property(lambda self: _program.index)
    grid_dim = property(lambda self: _program.grid)

    def create_masked_load(self, pointers: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        _program.executor.access("load", pointers, np.asarray(mask.data))
        return super().create_masked_load(pointers, mask, *args, **kwargs)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        _program.executor.access("store", pointers, np.asarray(mask.data))
        return super().create_masked_store(pointers, value, mask, *args)

    def create_atomic_rmw(self, operation: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        _program.executor.access("atomic", pointers, mask.data)
        return super().create_atomic_rmw(operation, pointers, value, mask, *args)

    def create_atomic_cas(self, pointers: Any, *args: Any) -> Any:
        _program.executor.access("atomic", pointers, None)
        return super().create_atomic_cas(pointers, *args)


class _Language:
    """Switches `triton.language` over for the first thread to interpret, and back after the last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._scope: Any = None

    @contextlib.contextmanager
    def interpreted(self) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                self._scope = self._switch()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._scope.restore()

    @staticmethod
    def _switch() -> Any:
        scope = backend._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        scope.set_attr(backend.interpreter_builder, "__class__", _Builder)
        scope.set_attr(backend, "_get_np_dtype", numpy_dtype)
        # Triton 3.6 converts a one-element array with int(), which numpy 2.4 refuses.
        scope.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
        scope.set_attr(tl.condition, "__bool__", lambda self: bool(self.condition))  # or such a `while` never ends
        for module, name in itertools.product((tl, tl.core), ("reduce", "associative_scan")):
            scope.set_attr(module, name, in_fp32(getattr(module, name)))
        # Device functions, called as `f(x)` or, like `x.sum()`, as methods.
        for kind in (JITFunction, backend.InterpretedFunction):
            scope.set_attr(kind, "__call__", lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs))
            scope.set_attr(kind, "__get__", lambda self, x, _: self if x is None else functools.partial(self, x))
        return scope


_language = _Language()
