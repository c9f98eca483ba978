"""The parameters of a collective's body as torch takes them: a NamedTuple is passed as its members.

They keep their own names, but those of a NamedTuple within it are named after it, like `weight_data`.
"""

import inspect
import operator
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any

from torch import Tensor


class FlatSignature:
    """Of the positional parameters after the first.

    Attributes:
        annotations: each flat parameter's type, by name.
        tensors_of, scalars_of: pick from flat arguments those that may be tensors, and the others.
    """

    def __init__(self, body: Callable[..., Any]) -> None:
        parameters = list(inspect.signature(body).parameters.values())[1:]
        self._kinds = {each.name: each.annotation for each in parameters if each.kind is not each.KEYWORD_ONLY}
        self.annotations: dict[str, Any] = {}
        for name, kind in self._kinds.items():
            for member, member_kind in (_members(kind) or {name: kind}).items():
                inner = {f"{member}_{field}": each for field, each in _members(member_kind).items()}
                self.annotations |= inner or {member: member_kind}
        self._returns = body.__annotations__["return"]
        self._accepted = tuple((name, _accepted_types(each)) for name, each in self.annotations.items())
        self._is_tensor = [Tensor in kinds for _, kinds in self._accepted]
        self.tensors_of = _picker(self._is_tensor)
        self.scalars_of = _picker([not each for each in self._is_tensor])

    def preceded_by(self, **leading: Any) -> inspect.Signature:
        parameters = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation)
            for name, annotation in (leading | self.annotations).items()
        ]
        return inspect.Signature(parameters, return_annotation=self._returns)

    def check_types(self, args: Sequence[Any]) -> None:
        for (name, kinds), value in zip(self._accepted, args, strict=True):
            if not isinstance(value, kinds):
                wanted = "torch.Tensor" if Tensor in kinds else kinds[0].__name__
                raise TypeError(f"{name} must be a {wanted}, got {type(value).__name__}")

    def regroup(self, args: Sequence[Any], tensors: Sequence[Tensor | None]) -> list[Any]:
        """The body's arguments, with `tensors` in the places of those in `args`."""
        others = iter(tensors)
        rest = (next(others) if is_tensor else arg for is_tensor, arg in zip(self._is_tensor, args, strict=True))
        return [_take(kind, rest) for kind in self._kinds.values()]


def _members(kind: Any) -> dict[str, Any]:
    return kind.__annotations__ if hasattr(kind, "_fields") else {}


def _take(kind: Any, flat: Iterator[Any]) -> Any:
    members = _members(kind)
    return kind._make([_take(each, flat) for each in members.values()]) if members else next(flat)


def _accepted_types(annotation: Any) -> tuple[type, ...]:
    choices = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
    kinds = tuple(tuple if typing.get_origin(each) else each for each in choices)
    return (*kinds, Real) if float in kinds else kinds


def _picker(wanted: list[bool]) -> Callable[[tuple], tuple]:
    places = [place for place, each in enumerate(wanted) if each]
    return operator.itemgetter(*places) if len(places) > 1 else lambda args: tuple([args[place] for place in places])
