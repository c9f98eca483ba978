"""Makes a flat entry point a torch operator, without making its eager call pay for the dispatcher.

    def _fake(x: Tensor, rows: int) -> Tensor:
        return x.new_empty(rows, x.shape[1])

    @register("take_rows", fake=_fake)
    def take_rows(x: Tensor, rows: int) -> Tensor: ...

Parameters are positional, have no defaults, and have the types of `torch.library.infer_schema`. An `int` may reach
`fake` as a symbol. Results are new tensors, with the strides that `fake` gives them. Everything that the compiler
cannot trace (plans, caches, locks, launches, raising reports) belongs inside the function, which runs on every call.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, signature
from typing import Any, cast

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _len_torch_dispatch_stack, is_grad_enabled  # type: ignore[attr-defined]
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.compiler import is_compiling
from torch.utils._pytree import tree_leaves

from .written_views import bases_share_storage, guard_offsets, to_bases, to_views

NAMESPACE = "triton_ascend_port"

_library = torch.library.Library(NAMESPACE, "DEF")


def watched(*args: Any) -> bool:
    """Whether torch must see a call on `args` as one operator: it is being traced, or a tensor needs a gradient."""
    return is_compiling() or _len_torch_dispatch_stack() > 0 or (is_grad_enabled() and _any_requires_grad(*args))


def untraced[Function: Callable[..., Any]](function: Function) -> Function:
    """Where `torch.compile` runs a caller eagerly, keep it from starting anew on `function` or on anything in it.

    It does that after a graph break, and for a caller that has no tensor argument. Unlike `torch.compiler.disable`,
    this costs a call nothing, and does not import the compiler.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which torch's own matmuls would take and return this float tensor."""
    kind = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def register[Function: Callable[..., Any]](
    name: str,
    *,
    fake: Callable[..., Any] | None = None,
    writes: Sequence[str] = (),
    split: Callable[..., Sequence[Sequence[Any]]] = lambda *args: [args],
    ordered: bool = False,
    capturable: bool = True,
) -> Callable[[Function], Function]:
    """Define `torch.ops.triton_ascend_port.<name>`. The decorated function goes through it only when `watched`.

    Args:
        fake: takes the same arguments, and returns empty results. A function that `writes` has none.
        writes: the parameters that the function writes to. It then returns nothing.
        split: from a call's arguments, those of several calls that do its writes between them. The compiler gets these
            where it would otherwise copy a written tensor.
        ordered: the function communicates, so the compiler may neither drop nor reorder its calls. torch cannot do that
            for an operator that also `writes`.
        capturable: False leaves it out of the CUDA graphs that `torch.compile` makes by itself, which allow no device
            memory to outlive a call.
    """
    assert not (ordered and writes)
    assert (fake is None) == bool(writes)

    def decorate(function: Function) -> Function:
        operator = _define(
            name, function, fake or (lambda *args: guard_offsets(args, _written(operator))), writes, capturable
        )
        _library.impl(name, _autograd_kernel(name, operator), "Autograd", with_keyset=True)
        if writes:
            twin = _define(f"{name}_on_bases", _on_bases(function, writes), lambda *_: None, writes, capturable)
            torch.library.register_torch_dispatch(operator, FunctionalTensorMode, _swap_for(twin, split), lib=_library)
        if ordered:
            _library._register_effectful_op(f"{NAMESPACE}::{name}", EffectType.ORDERED)
            torch.fx.node.has_side_effect(operator)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return operator(*args) if watched(*args) else function(*args)

        return cast(Function, call)

    return decorate


def with_parameters[Function: Callable[..., Any]](function: Function, types: Mapping[str, Any]) -> Function:
    """Give a function of `*args` the named and typed parameters that `register` reads, when they are many."""
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=types[name]) for name in types]
    function.__signature__ = signature(function).replace(parameters=parameters)  # type: ignore[attr-defined]
    return function


def _define(name: str, function: Callable, fake: Callable, writes: Sequence[str] = (), capturable: bool = True) -> Any:
    schema = torch.library.infer_schema(function, mutates_args=writes, op_name=name)
    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
    _library.define(schema, tags=tags if capturable else [*tags, torch.Tag.cudagraph_unsafe])
    _library.impl(name, untraced(function), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _written(operator: Any) -> list[int]:
    return [place for place, argument in enumerate(operator._schema.arguments) if argument.is_write]


def _on_bases(function: Callable, writes: Sequence[str]) -> Callable:
    """The twin that `written_views` describes."""

    def twin(*args: Any) -> None:
        function(*to_views(*args))

    types = {name: parameter.annotation for name, parameter in signature(function).parameters.items()}
    return with_parameters(twin, types | dict.fromkeys(writes, Tensor | None) | {"views": Sequence[int]})


def _swap_for(twin: Any, split: Callable[..., Sequence[Sequence[Any]]]) -> Callable[..., None]:
    written = _written(twin)

    def swap(mode: FunctionalTensorMode, operator: Any, types: Any, args: Sequence[Any], kwargs: Any) -> None:
        for call in split(*args) if bases_share_storage(to_bases(args, written), written) else [args]:
            mode.__torch_dispatch__(twin, types, tuple(to_bases(call, written)), {})

    return swap


def _autograd_kernel(name: str, operator: Any) -> Callable[..., Any]:
    """Every float tensor that the operator gives or writes depends on its inputs, through a node that raises."""
    written = _written(operator)

    def kernel(keys: torch.DispatchKeySet, *args: Any) -> Any:
        needs_gradient = is_grad_enabled() and _any_requires_grad(*args)
        targets = [*filter(_takes_history, _floats([args[place] for place in written]))] if needs_gradient else []
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch.set_grad_enabled(_traced_with_gradients(targets)):
            results = operator.redispatch(keys & torch._C._after_autograd_keyset, *args)  # type: ignore[attr-defined]
        if needs_gradient:
            sources = [tensor for tensor in _floats(args) if tensor.requires_grad]
            for tensor in _floats(results):
                _NoGradient.apply(name, [tensor], *sources)
            for tensor in filter(_takes_history, targets):  # again, as two may be views of one tensor
                _NoGradientInPlace.apply(tensor, name, *sources)
        return results

    return kernel


def _floats(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _takes_history(tensor: Tensor) -> bool:
    """Once only, or a cache would keep every step's graph alive; and only where autograd allows a write at all."""
    if tensor.requires_grad and (tensor.is_leaf or getattr(tensor.grad_fn, "refuses", False)):
        return False
    if not tensor._is_view():
        return not tensor.is_inference()
    autograd: Any = torch._C._autograd
    return autograd._get_creation_meta(tensor) == autograd.CreationMeta.DEFAULT and not tensor.requires_grad


def _traced_with_gradients(targets: list[Tensor]) -> bool:
    """Or a graph's input would take no history from the write. It is for the first only, and if the input allows it."""
    if not targets or not all(isinstance(tensor, FunctionalTensor) and not tensor.requires_grad for tensor in targets):
        return False
    bases: list[Any] = [tensor if tensor._base is None else tensor._base for tensor in targets]
    return all(_takes_history(base.from_functional()) for base in bases)


class _NoGradient(torch.autograd.Function):
    """The tensor comes in a list, or autograd would take it for an input and return a view of it."""

    @staticmethod
    def forward(ctx: Any, name: str, result: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.refuses, ctx.forms = name, [(source.shape, source.dtype) for source in sources]
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, *(_refuse_backward(ctx.refuses, gradient, shape, dtype) for shape, dtype in ctx.forms)


class _NoGradientInPlace(_NoGradient):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str, *sources: Tensor) -> Tensor:  # type: ignore[override]
        ctx.mark_dirty(tensor)
        return _NoGradient.forward(ctx, name, [tensor], *sources)


def _raise(name: str, gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError(
        f"{NAMESPACE}'s {name} is an inference operator and has no backward pass; "
        "detach its result if no gradient should flow through it"
    )


# An operator of its own, as the compiler traces a backward pass that may never run, along with the forward one.
_refuse_backward = _define(
    "refuse_backward", _raise, lambda name, gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype)
)
