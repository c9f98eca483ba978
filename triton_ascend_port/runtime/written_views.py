"""Lets a compiled operator write to a view, such as the half of a cache that holds the values.

The compiler rebuilds such a view from its base by an absolute storage offset, and gets it wrong when that offset is
dynamic or the base is itself part of a larger tensor. So it is only ever shown bases: as it traces, the operator is
swapped for a twin that takes them, with each view's place *within* its base, and makes the views when it runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._prims_common import is_contiguous_or_false
from torch.utils.weak import WeakIdKeyDictionary

_first_storages = WeakIdKeyDictionary()  # tracing gives a tensor a new one at each write


def to_bases(args: Sequence[Any], written: Sequence[int]) -> list[Any]:
    """The twin's arguments. Each base is passed once, or the compiler may keep only one of two writes to it.

    The last lists, for each view: its place among the arguments, its base's, and its rank, start, shape and strides.
    """
    args, views = list(args), []
    places: dict[Any, int] = {}
    for place in written:
        if (view := args[place]) is not None:
            base = view if get_base(view) is None else get_base(view)
            first = places.setdefault(base, place)
            args[place] = base if first == place else None
            if args[place] is not view:
                start = view.storage_offset() - base.storage_offset()
                views += [place, first, view.ndim, start, *view.shape, *view.stride()]
    return [*args, views]


def to_views(*args: Any) -> list[Any]:
    """The inverse of `to_bases`."""
    *restored, views = args
    while views:
        place, first, rank, start, *views = views
        shape, strides, views = views[:rank], views[rank : 2 * rank], views[2 * rank :]
        restored[place] = args[first].as_strided(shape, strides, args[first].storage_offset() + start)
    return restored


def bases_share_storage(args: Sequence[Any], written: Sequence[int]) -> bool:
    """As two halves do that were cut outside the compiled function. Inductor copies one, if one call writes both."""
    bases = {args[place] for place in written} - {None}
    storages = {_first_storages.setdefault(base, base.from_functional().untyped_storage()) for base in bases}
    return len(storages) < len(bases)


def guard_offsets(args: Sequence[Any], written: Sequence[int]) -> None:
    """Keep a graph from being reused for inputs that start elsewhere, if they have gaps and these arguments write them.

    Written inputs that interleave, as `kv[:, 0]` and `kv[:, 1]` do, are rebuilt from one base at the offsets that they
    had when traced, and torch does not check those. A dynamic offset is read anew on each call, and needs no guard.
    """
    from torch._dynamo import guards, source, symbolic_convert

    if (tracer := getattr(symbolic_convert.tls, "current_tx", None)) is None:
        return
    storages = {args[place].untyped_storage() for place in written if args[place] is not None}
    for tracked in tracer.output.tracked_fakes:
        given = tracked.fake
        if not isinstance(given, Tensor) or given.untyped_storage() not in storages or is_contiguous_or_false(given):
            continue
        if type(offset := given.storage_offset()) is int:
            where = source.TensorPropertySource(tracked.source, source.TensorProperty.STORAGE_OFFSET)
            guards.install_guard(where.make_guard(guards.GuardBuilder.EQUALS_MATCH))
            # The cache on disk ignores offsets too, so the graph's text must hold this one.
            tracer.output.graph.call_function(torch.empty, (0, offset))
