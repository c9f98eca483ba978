"""Each version of Ascend's attention as torch operators, which translate when they run.

So the compiler sees lists of lengths as symbols that nothing depends on, and layers share one upload of them.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.operators import register, watched, with_parameters
from .attention_call import Call, check_stated_dtypes
from .attention_memo import attend

_CACHES = ("key", "value", "key_rope")  # a tensor or a list of them; always a list to the operator
_INTEGERS = (  # a tensor, or else the operator's `<name>_list`
    *("actual_seq_lengths", "actual_seq_lengths_kv", "actual_seq_qlen", "actual_seq_kvlen"),
    *("actual_shared_prefix_len", "query_padding_size", "kv_padding_size"),
)


def attention_operator[Function: Callable[..., Any]](names: dict[str, str]) -> Callable[[Function], Function]:
    """Make a declared signature the attention that it describes, with its `.out`.

    `names` says what it calls the first version's arguments. It has no body, as torch 2.11 cannot trace `locals()`.
    """

    def decorate(declared: Any) -> Any:
        version, bind = _Version(declared, names), _binder(declared)

        def out(
            query: Any, key: Any, value: Any, *, out: Sequence[Tensor], workspace: Tensor | None = None, **options: Any
        ) -> tuple[Tensor, Tensor]:
            """Fill and return `out=[attention_out, softmax_lse]`. Without the lse flag the second is left alone."""
            if not isinstance(out, list | tuple) or len(out) != 2:
                raise TypeError(f"out must be [attention_out, softmax_lse], got {type(out).__name__}")
            return version.attend(bind(query, key, value, options), *out)

        @functools.wraps(declared)
        def attention(query: Any, key: Any, value: Any, **options: Any) -> tuple[Tensor, Tensor]:
            return version.attend(bind(query, key, value, options))

        attention.out = out  # type: ignore[attr-defined]
        return attention

    return decorate


def workspace_query(attention: Any, names: dict[str, str]) -> Callable[..., Tensor]:
    bind = _binder(attention.__wrapped__)

    def get_max_workspace(query: Tensor, key: Any, value: Any, **options: Any) -> Tensor:
        """Takes the operator's arguments, and returns a token `[1]` in `query`'s dtype: scratch comes from torch."""
        Call(bind(query, key, value, options), names)
        return query.new_empty(1)

    return get_max_workspace


def _binder(declared: Any) -> Callable[[Any, Any, Any, dict[str, Any]], dict[str, Any]]:
    defaults, title = declared.__kwdefaults__, declared.__name__

    def bind(query: Any, key: Any, value: Any, options: dict[str, Any]) -> dict[str, Any]:
        arguments = {"query": query, "key": key, "value": value, **defaults, **options}
        if len(arguments) > 3 + len(defaults):
            raise TypeError(f"{title}() got an unexpected keyword argument {list(arguments)[-1]!r}")
        return arguments

    return bind


class _Version:
    def __init__(self, function: Any, names: dict[str, str]) -> None:
        self._names = names
        types = {name: kind for name, kind in function.__annotations__.items() if name != "return" and kind is not Any}
        self._integers = tuple(name for name in _INTEGERS if name in function.__annotations__)
        types |= dict.fromkeys(_CACHES, Sequence[Tensor]) | dict.fromkeys(self._integers, Tensor | None)
        types |= {f"{name}_list": Sequence[int] | None for name in self._integers}
        self._parameters = tuple(types)
        self._operators = {
            (into, hosted): self._define(function.__name__ + "_from_host" * hosted + "_out" * into, types, into, hosted)
            for into, hosted in itertools.product((False, True), repeat=2)
        }

    def attend(self, arguments: dict[str, Any], *results: Tensor) -> tuple[Tensor, Tensor]:
        """`results` are the two tensors of `.out`."""
        for name in _CACHES:
            if type(arguments[name]) is tuple:
                arguments[name] = list(arguments[name])
        if not watched(*arguments.values()):
            return attend(arguments, self._names, *results)
        check_stated_dtypes(arguments)
        flat, hosted = dict(arguments), False
        for name in _CACHES:
            if not isinstance(flat[name], list):
                flat[name] = [] if flat[name] is None else [flat[name]]
            hosted = hosted or len(flat[name]) > 1
        for name in self._integers:
            given = flat[name]
            flat[name] = flat[f"{name}_list"] = None
            if isinstance(given, list | tuple):
                flat[f"{name}_list"], hosted = list(given), True
            elif given is not None:
                flat[name] = given if isinstance(given, Tensor) else torch.as_tensor(given, device="cpu")
                hosted = hosted or flat[name].device != flat["query"].device
        returned = self._operators[len(results) > 0, hosted](*[flat[name] for name in self._parameters], *results)
        return (results[0], results[1]) if results else returned

    def _arguments(self, args: Sequence[Any]) -> dict[str, Any]:
        arguments = dict(zip(self._parameters, args, strict=True))
        for name in _CACHES:
            if len(arguments[name]) < 2:
                arguments[name] = arguments[name][0] if arguments[name] else None
        for name in self._integers:
            if (listed := arguments.pop(f"{name}_list")) is not None:
                arguments[name] = listed
        return arguments

    def _define(self, name: str, types: dict[str, Any], into: bool, hosted: bool) -> Callable[..., Any]:
        def returning(*args: Any) -> tuple[Tensor, Tensor]:
            return attend(self._arguments(args), self._names)

        def fake(*args: Any) -> tuple[Tensor, Tensor]:
            return Call(self._arguments(args), self._names).results(None, None)

        def writing(*args: Any) -> None:
            attend(self._arguments(args[:-2]), self._names, *args[-2:])

        define = functools.partial(register, name, capturable=not hosted)
        if not into:
            return define(fake=fake)(with_parameters(returning, types))
        results = {"attention_out": Tensor, "softmax_lse": Tensor}
        return define(writes=list(results))(with_parameters(writing, types | results))
