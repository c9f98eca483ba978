"""A flat call as a torch operator. Its parameters are the members of `Operands`, `Options` and `Lists`."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import check_tensor
from ..runtime.operators import register, with_parameters
from .calls import FlatCall, Lists, run_call
from .operands import Operands, Options, compute_dtype, result_shapes
from .schedule import tables_behind
from .storage import head_size

_NO_LISTS = Lists([], [], [])
_OPERANDS = len(Operands._fields)
_SCALARS = _OPERANDS + len(Options._fields)
_PARAMETERS = Operands.__annotations__ | Options.__annotations__


def _attend(*args: Any) -> None:
    run_call(FlatCall(Operands._make(args[:_OPERANDS]), Options._make(args[_OPERANDS:]), None), None)


def _attend_with_state(*args: Any) -> None:
    *lists, handle = args[_SCALARS:]
    x, options = Operands._make(args[:_OPERANDS]), Options._make(args[_OPERANDS:_SCALARS])
    kept = None if handle is None else tables_behind(handle)
    run_call(FlatCall(x, options, Lists._make(lists) if any(lists) else None), kept)


_stateless = register("fused_attention", writes=["out", "lse"])(with_parameters(_attend, _PARAMETERS))
# A schedule's tables outlive the call, and lists are described to the device from the host.
_stateful = register("fused_attention_with_state", writes=["out", "lse", "handle"], capturable=False)(
    with_parameters(_attend_with_state, _PARAMETERS | Lists.__annotations__ | {"handle": Tensor | None})
)


def run_as_operator(call: FlatCall, handle: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Only allocates. The operator checks when it runs, so no length is guarded on, and errors are as when eager."""
    x, options, lists = call
    for name, tensor in zip(Operands._fields, x, strict=True):
        if tensor is not None:
            check_tensor(name, tensor)
    out_shape, lse_shape = result_shapes(x.q, head_size(x.v))
    out, lse = x.out, x.lse
    if out is None:
        out = x.q.new_empty(out_shape, dtype=options.out_dtype or compute_dtype(x))
    if lse is None and options.wants_lse:
        lse = x.q.new_empty(lse_shape, dtype=torch.float32)
    operands = (*x[:3], out, lse, *x[5:])
    if x.prefix_length is not None:  # the tables would keep its address, which the compiler may reuse
        handle = None
    if handle is None and lists is None:
        _stateless(*operands, *options)
    else:
        _stateful(*operands, *options, *(lists or _NO_LISTS), handle)
    return out, lse
