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

import functools
import types
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..runtime.operators import register, watched
from ..symmetric import Collective, resolve_group
from ..symmetric.group import name_of, resolve_timeout
from .refusals import Refusable, count_in_every_run, count_now
from .replay import run_or_repeat
from .signature import FlatSignature


class _Traced(types.SimpleNamespace):
    """In the place of a `Collective`."""

    def open(self, device: torch.device) -> bool:
        return False


def entry(name: str, group_name: str = "group") -> Callable[[Callable[..., Any]], Any]:
    """The result is called as `(group, timeout, *flat arguments)`, and has the undecorated function as `body`."""

    def decorate(body: Callable[..., Any]) -> Any:
        flat = FlatSignature(body)
        residual_at = list(flat.annotations).index("residual") if "residual" in flat.annotations else 0

        def run_body(args: tuple, inplace: bool, call: Any, tensors: Sequence[Tensor | None]) -> Any:
            grouped = flat.regroup(args, tensors)
            return body(call, *grouped, inplace=True) if inplace else body(call, *grouped)

        def run(group: Any, timeout: float | None, args: tuple, inplace: bool) -> Any:
            with Collective(resolve_group(group, group_name), timeout) as call:
                options = name, inplace, timeout, flat.scalars_of(args)
                return run_or_repeat(call, options, flat.tensors_of(args), functools.partial(run_body, args, inplace))

        def function(group: str | None, world: int, timeout: float | None, *args: Any) -> Any:
            with Refusable(group):
                if world != (size := _size_of(group, group_name)):
                    raise ValueError(f"this call was traced for {world} ranks and its group has {size}; trace it anew")
            return run(group, timeout, tuple(tuple(arg) if type(arg) is list else arg for arg in args), False)

        def fake(group: str | None, world: int, timeout: float | None, *args: Any) -> Any:
            try:
                return run_body(args, False, _Traced(world=world), flat.tensors_of(args))
            except (TypeError, ValueError):
                count_now(group)
                raise

        function.__signature__ = flat.preceded_by(group=str | None, world=int, timeout=float | None)  # type: ignore[attr-defined]
        registered = register(name, fake=fake, ordered=True)(function)

        def call(group: Any, timeout: float | None, *args: Any, inplace: bool = False) -> Any:
            if not watched(*args):
                results = run(group, timeout, args, inplace)
                if inplace and not results[0].is_inference():
                    torch.autograd.graph.increment_version(results[0])
                return results
            group = None if group is None else name_of(group, group_name)
            world = _size_of(group, group_name)
            with Refusable(group):  # the dispatcher would refuse these without counting, and less clearly
                if not isinstance(timeout, (float, Real, type(None))):
                    resolve_timeout(timeout)
                flat.check_types(args)
                if inplace:
                    check_writable(args[residual_at])
            try:
                results = registered(group, world, timeout, *args)
            except Exception:  # which the operator or its fake has counted once
                count_in_every_run(group)
                raise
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


def _size_of(group: str | None, name: str) -> int:
    return resolve_group(group, name).size()


# What `torch.compiler.assume_constant_result` does, without its second of imports.
_size_of._dynamo_marked_constant = True  # type: ignore[attr-defined]
