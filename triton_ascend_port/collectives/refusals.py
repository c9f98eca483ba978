"""Counts a call that is refused before it reaches a `Collective`: in its wrapper, or in a trace."""

import contextlib

from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

from ..runtime.operators import register
from ..symmetric import Group, count_refusal, resolve_group
from ..symmetric.group import name_of


class Refusable:
    """Around the checks that come before an entry point, so that a call which they refuse is counted too."""

    def __init__(self, group: Group | str | None) -> None:
        self._group = group

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is not None and (isinstance(group := self._group, str | None) or hasattr(group, "group_name")):
            count_now(name := None if group is None else name_of(group))
            count_in_every_run(name)


def count_now(group: str | None) -> None:
    """Also from inside a trace, whose failure skips the call just as an eager refusal does."""
    with contextlib.suppress(ValueError):  # there is no such group
        members = resolve_group(group)
        with _disable_current_modes():
            count_refusal(members)


_count_in_graph = register("count_refusal", fake=lambda group: None, ordered=True)(count_now)

# The compiler calls it instead of tracing it. Only now, or the operator would take the mark with the other attributes.
count_now._dynamo_marked_constant = True  # type: ignore[attr-defined]


def count_in_every_run(group: str | None) -> None:
    """If traced code catches the refusal, its graph leaves the call out for good."""
    if is_dynamo_compiling():
        _count_in_graph(group)
