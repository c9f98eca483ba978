"""Makes the body of a collective an entry point: a torch operator, and an eager call that repeats its own launches.

    @entry("double")
    def double(call: Collective, x: Tensor) -> Tensor:
        ...                      # check, and allocate the results
        if call.open(x.device):  # false in a trace, which wants only the results' shapes
            ...                  # plan and launch
        return out

    double(group, timeout, x)

A parameter that is a NamedTuple is passed as its members. A body may have the keyword `inplace`, if it takes a
`residual` and returns its new value first. torch cannot order an operator that writes, so there a copy follows.
"""

import contextlib
import functools
import inspect
import itertools
import operator
import types
import typing
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

from ..runtime import describe, launches_run
from ..runtime.operators import register, watched
from ..symmetric import Collective, Group, count_refusal, resolve_group
from ..symmetric.group import name_of
from .replay import rehearse

_SEEN_ONCE, _UNREPEATABLE = "seen once", "unrepeatable"


class Refusable:
    """Around the checks that come before an entry point, so that a call which they refuse is counted too."""

    def __init__(self, group: Group | str | None) -> None:
        self._group = group

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is not None and (isinstance(self._group, str | None) or hasattr(self._group, "group_name")):
            _refuse(_name_of(self._group))


class _Traced(types.SimpleNamespace):
    """In the place of a `Collective`."""

    def open(self, device: torch.device) -> bool:
        return False


def entry(name: str, group_name: str = "group") -> Callable[[Callable[..., Any]], Any]:
    """The result is called as `(group, timeout, *flat arguments)`, and has the undecorated function as `body`."""

    def decorate(body: Callable[..., Any]) -> Any:
        flat, regroup = _flatten(body)
        names, accepted = tuple(flat), tuple(map(_accepted_types, flat.values()))
        is_tensor = [Tensor in kinds for kinds in accepted]
        tensors_of, scalars_of = _picker(is_tensor), _picker([not each for each in is_tensor])
        residual_at = names.index("residual") if "residual" in names else 0

        def run(group: Any, timeout: float | None, args: tuple, inplace: bool) -> Any:
            with Collective(resolve_group(group, group_name), timeout) as call:
                tensors = tensors_of(args)
                try:
                    device = tensors[0].device
                    layouts = [
                        None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15)
                        for t in tensors
                    ]
                    key = (name, inplace, timeout, describe(device), launches_run(), scalars_of(args), *layouts)
                    recipe = call.recipes.get(key)
                except (AttributeError, TypeError, ValueError):  # the body says what is wrong
                    key, recipe = None, _UNREPEATABLE
                if recipe is not None and recipe is not _UNREPEATABLE:
                    call.open(device)
                    # A shape that never comes again is not worth a rehearsal. The group's timeout may have changed.
                    if recipe is _SEEN_ONCE or recipe.timeout != call.peers.timeout:
                        recipe = rehearse(call, tensors, functools.partial(run_on, args, inplace)) or _UNREPEATABLE
                        call.recipes[key] = recipe
                    if recipe is not _UNREPEATABLE:
                        return recipe.run(call, tensors, device)
                results = run_on(args, inplace, call, tensors)
                if recipe is None and call.relay is None:
                    call.recipes.keep(key, _SEEN_ONCE)
                return results

        def run_on(args: tuple, inplace: bool, call: Collective, tensors: Sequence[Tensor | None]) -> Any:
            rest = iter(tensors)
            grouped = regroup([next(rest) if tensor else arg for tensor, arg in zip(is_tensor, args, strict=True)])
            return body(call, *grouped, inplace=True) if inplace else body(call, *grouped)

        def function(group: str | None, world: int, timeout: float | None, *args: Any) -> Any:
            with Refusable(group):
                if world != (size := resolve_group(group, group_name).size()):
                    raise ValueError(f"this call was traced for {world} ranks and its group has {size}; trace it anew")
            return run(group, timeout, tuple(tuple(arg) if type(arg) is list else arg for arg in args), False)

        def fake(group: str | None, world: int, timeout: float | None, *args: Any) -> Any:
            try:
                return body(_Traced(world=world), *regroup(args))
            except (TypeError, ValueError):
                _count_now(group)
                raise

        parameters = {"group": str | None, "world": int, "timeout": float | None} | flat
        function.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=parameters[key])
                for key in parameters
            ],
            return_annotation=body.__annotations__["return"],
        )
        registered = register(name, fake=fake, ordered=True)(function)

        def call(group: Any, timeout: float | None, *args: Any, inplace: bool = False) -> Any:
            if not watched(*args):
                results = run(group, timeout, args, inplace)
                if inplace and not results[0].is_inference():
                    torch.autograd.graph.increment_version(results[0])
                return results
            group = _name_of(group, group_name)
            world = _size_of(group, group_name)
            with Refusable(group):  # the dispatcher would refuse these without counting, and less clearly
                _check_type("timeout", timeout, (float, Real, type(None)))
                for each in zip(names, args, accepted, strict=True):
                    _check_type(*each)
                if inplace:
                    check_writable(args[residual_at])
            results = registered(group, world, timeout, *args)
            return (args[residual_at].copy_(results[0]), *results[1:]) if inplace else results

        call.body = body  # type: ignore[attr-defined]
        return call

    return decorate


def check_writable(residual: Tensor) -> None:
    if residual.is_contiguous():
        return
    axes = [(stride, size) for stride, size in zip(residual.stride(), residual.shape, strict=True) if size > 1]
    for at, (stride, _) in enumerate(axes):  # no sort, which a trace with dynamic shapes cannot do
        if stride <= sum(
            (size - 1) * other for each, (other, size) in enumerate(axes) if each != at and other <= stride
        ):
            raise ValueError(
                f"with inplace, residual must have distinct rows and columns, got strides {residual.stride()}"
            )


def _flatten(body: Callable[..., Any]) -> tuple[dict[str, Any], Callable[[Sequence[Any]], list[Any]]]:
    """The flat parameters' types by name, and a function from their values to the body's arguments."""
    flat: dict[str, Any] = {}
    kinds = []
    for name, parameter in list(inspect.signature(body).parameters.items())[1:]:
        if parameter.kind is not parameter.KEYWORD_ONLY:
            kinds.append(kind := parameter.annotation)
            members = kind.__annotations__ if hasattr(kind, "_fields") else {}
            flat |= {f"{name}_{member}": each for member, each in members.items()} or {name: kind}

    def regroup(args: Sequence[Any]) -> list[Any]:
        rest = iter(args)
        return [
            kind._make(itertools.islice(rest, len(kind._fields))) if hasattr(kind, "_fields") else next(rest)
            for kind in kinds
        ]

    return flat, regroup


def _accepted_types(annotation: Any) -> tuple[type, ...]:
    choices = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
    kinds = tuple(tuple if typing.get_origin(each) else each for each in choices)
    return (*kinds, Real) if float in kinds else kinds


def _picker(wanted: list[bool]) -> Callable[[tuple], tuple]:
    places = [place for place, each in enumerate(wanted) if each]
    return operator.itemgetter(*places) if len(places) > 1 else lambda args: tuple([args[place] for place in places])


def _check_type(name: str, value: object, kinds: tuple[type, ...]) -> None:
    if not isinstance(value, kinds):
        raise TypeError(
            f"{name} must be a {'torch.Tensor' if Tensor in kinds else kinds[0].__name__}, got {type(value).__name__}"
        )


def _name_of(group: Group | str | None, name: str = "group") -> str | None:
    return None if group is None else name_of(group, name)


def _size_of(group: str | None, name: str) -> int:
    return resolve_group(group, name).size()


# What `torch.compiler.assume_constant_result` does, without its second of imports.
_size_of._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _count_now(group: str | None) -> None:
    """Also from inside a trace, whose failure skips the call just as an eager refusal does."""
    with contextlib.suppress(ValueError):  # there is no such group
        members = resolve_group(group)
        with _disable_current_modes():
            count_refusal(members)


def _refuse(group: str | None) -> None:
    (_refuse_in_graph if is_dynamo_compiling() else _count_now)(group)


# If the traced code catches the exception, the graph goes on to count the refusal on every run.
_refuse_in_graph = register("count_refusal", fake=_count_now, ordered=True)(_count_now)
