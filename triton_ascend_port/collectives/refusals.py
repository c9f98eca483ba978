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
            (_count_in_graph if is_dynamo_compiling() else count_now)(None if group is None else name_of(group))


def count_now(group: str | None) -> None:
    """Also from inside a trace, whose failure skips the call just as an eager refusal does."""
    with contextlib.suppress(ValueError):  # there is no such group
        members = resolve_group(group)
        with _disable_current_modes():
            count_refusal(members)


# If the traced code catches the exception, the graph goes on to count the refusal on every run.
_count_in_graph = register("count_refusal", fake=count_now, ordered=True)(count_now)
