"""Mends inductor, which lets an operator write to the wrong part of a tensor when it is given a view of it."""

import sys
from collections.abc import Callable
from typing import Any

import torch


def mending_inductor(fake: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor takes seconds to import, but it calls each operator's fake before it lowers a graph."""

    def mended(*args: Any) -> Any:
        if lowering := sys.modules.get("torch._inductor.lowering"):
            lowering.lowerings.setdefault(torch.ops.aten.sym_storage_offset.default, _storage_offset)
        return fake(*args)

    return mended


def _storage_offset(tensor: Any) -> Any:
    """With no lowering, a dynamic offset such as that of `cache[1]` is taken to be 0."""
    offset = torch._inductor.virtualized.V.graph.current_node.meta["val"]
    return offset.node.expr if isinstance(offset, torch.SymInt) else offset
