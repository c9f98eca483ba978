"""Lets a compiled operator write to a view, such as the half of a cache that holds the values.

The compiler rebuilds such a view from its base by an absolute storage offset, and gets it wrong when that offset is
dynamic or the base is itself part of a larger tensor. So it is only ever shown bases: as it traces, the operator is
swapped for a twin that takes them, with each view's place *within* its base, and makes the views when it runs.
"""

from collections.abc import Sequence
from typing import Any

from torch._higher_order_ops.auto_functionalize import get_base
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
