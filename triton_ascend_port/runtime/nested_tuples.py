"""Mends Triton 3.6's handling of a constant inside a nested tuple argument.

Its front end fills in a function's constants last, and updates the type of the innermost tuple only. The outer tuple
then says that the constant is None, which it becomes inside any run-time `if` or loop. A stride of 1 is such a
constant, so nearly every grouped argument is affected.
"""

from typing import Any

import triton
import triton.language as tl
from triton.compiler.code_generator import ASTFunction


def _retyped(value: Any) -> Any:
    if isinstance(value, tl.tuple):
        value.type = tl.tuple_type([_retyped(member).type for member in value.values], value.type.fields)
    return value


def mend() -> None:
    if triton.__version__.startswith("3.6."):
        deserialize = ASTFunction.deserialize
        ASTFunction.deserialize = lambda self, function: _retyped(deserialize(self, function))
