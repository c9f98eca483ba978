"""Finds the source of this package's jit functions by indentation.

`triton.jit` asks `inspect`, which tokenises each function to find its end: half of the time that importing us takes.
Other packages' functions are still left to `inspect`.
"""

import inspect
import linecache
import sys
from collections.abc import Callable
from types import SimpleNamespace

_OURS = __name__.partition(".")[0] + "."


def source_lines(function: Callable) -> tuple[list[str], int]:
    """As `inspect.getsourcelines`."""
    if not function.__module__.startswith(_OURS) or function.__qualname__ != function.__name__:
        return inspect.getsourcelines(function)
    code = inspect.unwrap(function).__code__
    lines, first = linecache.getlines(code.co_filename, function.__globals__), code.co_firstlineno - 1
    header = next(at for at in range(first, len(lines)) if lines[at].startswith("def "))
    end = next((at for at in range(header + 1, len(lines)) if lines[at][0] not in " )\n"), len(lines))
    while lines[end - 1].isspace():
        end -= 1
    return lines[first:end], first + 1


def hasten() -> None:
    jit = sys.modules["triton.runtime.jit"]
    vars(jit)["inspect"] = SimpleNamespace(**vars(inspect) | {"getsourcelines": source_lines})
