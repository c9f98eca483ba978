"""Remembers how recent calls were translated, since every layer of a step makes the same call on other tensors.

Lengths on the host are part of what makes two calls the same. So a step uploads them and shares out its work once.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..attention.calls import LSE, OUT, CallPlan, FlatCall, plan_call, run_call
from ..attention.operands import LENGTHS, Operands
from ..attention.schedule import KeptTables
from ..runtime import DeviceValueError, describe
from ..runtime.checks import check_tensor
from ..runtime.launcher import in_graph_capture
from ..runtime.script import Memo, layout_of, same_start
from .attention_call import Call
from .attention_names import NATIVE_NAMES, in_version_terms

_SCALARS = (
    *("scale", "num_heads", "num_key_value_heads", "pre_tokens", "next_tokens", "block_size", "softmax_lse_flag"),
    *("sparse_mode", "antiquant_mode", "key_antiquant_mode", "value_antiquant_mode", "query_quant_mode"),
)
_PLAIN = frozenset((type(None), int, float, bool, str, torch.dtype))
# Where else an operand comes from, when the argument of its own name is None.
_OTHER_SOURCES = {
    "k_scale": ("antiquant_scale", "dequant_scale1"),
    "v_scale": ("antiquant_scale", "dequant_scale2"),
    "k_offset": ("antiquant_offset",),
    "v_offset": ("antiquant_offset",),
    "probability_scale": ("quant_scale1",),
}


class _Translation(NamedTuple):
    plan: CallPlan
    kept: KeptTables | None
    uploaded: list[Tensor | None]  # the operands that came from the host
    sources: list[tuple[int, str]]  # for each of the others, the argument that it is a view of
    shifts: list[tuple[int, int, torch.dtype]]  # for those that start so many elements into it, or have another dtype
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype
    lse_shape: tuple[int, ...]
    queue: tuple[int, bool] | None  # that uploaded them


_translations = Memo(256)


def attend(arguments: dict[str, Any], names: dict[str, str], out: Any = None, lse: Any = None) -> tuple[Tensor, Tensor]:
    """Run a call of the version of the operator that has these `names`."""
    signature = _signature(arguments, out, lse)
    known = None if signature is None else _translations.get(signature)
    if known is None or (known.queue is not None and known.queue != _queue(arguments["query"].device)):
        call = Call(arguments, names)
        out, lse = call.results(out, lse)
        if (flat := call.translate(out, lse)) is not None:
            try:
                _run_and_remember(signature, call, flat, out, lse)
            except (TypeError, ValueError) as error:
                raise in_version_terms(error, names) from None
        return out, lse

    if out is None:
        out = torch.empty(*known.out_shape, dtype=known.out_dtype, device=arguments["query"].device)
    if lse is None:
        lse = torch.empty(*known.lse_shape, dtype=torch.float32, device=out.device)
    operands = known.uploaded.copy()
    for place, name in known.sources:
        operands[place] = arguments[name]
    for place, shift, dtype in known.shifts:
        operands[place] = operands[place].as_strided((1,), (1,), operands[place].storage_offset() + shift).view(dtype)
    operands[OUT], operands[LSE] = out, lse
    try:
        known.plan.run(operands, known.kept)
    except DeviceValueError as error:
        raise in_version_terms(error, names) from None
    return out, lse


def _signature(arguments: dict[str, Any], out: Any, lse: Any) -> tuple | None:
    """All that a translation depends on, or None for lists of tensors and for arguments of a wrong type."""
    try:
        device = arguments["query"].device
        given = [x if type(x) in _PLAIN else _described(x, device) for x in (*arguments.values(), out, lse)]
        shared = (
            same_start(arguments["key"], arguments["value"]),
            same_start(arguments.get("key_shared_prefix"), arguments.get("value_shared_prefix")),
        )
        card = describe(device)
    except (AttributeError, TypeError, ValueError):
        return None
    return *given, shared, card


def _queue(device: torch.device) -> tuple[int, bool]:
    """An upload is ordered on its own stream only, and is refused in a graph."""
    return torch.cuda.current_stream(device).cuda_stream, in_graph_capture(device)


def _described(argument: Any, device: torch.device) -> Any:
    if isinstance(argument, Tensor):
        if type(argument) is not Tensor:
            check_tensor("a subclass", argument)  # the translation then refuses it by name
        layout = layout_of(argument)
        if layout[3] == device or not argument.is_cpu or argument.dtype not in (torch.int32, torch.int64):
            return layout
    if isinstance(argument, list | tuple):
        return tuple(map(operator.index, argument))
    return argument.dtype, argument.shape, *argument.reshape(-1).tolist()


def _run_and_remember(signature: tuple | None, call: Call, flat: FlatCall, out: Tensor, lse: Tensor) -> None:
    # The value of a tensor is not in the signature.
    repeatable = signature is not None and not any(isinstance(call[name], Tensor) for name in _SCALARS)
    if not repeatable or flat.lists or (origins := _origins(call, flat.operands)) is None:
        run_call(flat, None)
        return
    on_device = any(place in LENGTHS for place, _ in origins[1])  # where they change unseen
    kept = None if on_device else KeptTables()
    plan = plan_call(flat.operands, flat.options)
    plan.run(flat.operands, kept)
    queue = _queue(out.device) if call.uploads and out.is_cuda else None
    results = tuple(out.shape), out.dtype, tuple(lse.shape)
    _translations.keep(signature, _Translation(plan, kept, *origins, *results, queue))


def _origins(call: Call, operands: Operands) -> tuple[list, list, list] | None:
    """`uploaded`, `sources` and `shifts`; or None if an operand had to be computed."""
    uploaded: list[Tensor | None] = [None] * len(operands)
    sources, shifts = [], []
    for place, (name, operand) in enumerate(zip(Operands._fields, operands, strict=True)):
        if operand is None or place in (OUT, LSE):
            continue
        if any(operand is tensor for tensor in call.uploads):
            uploaded[place] = operand
            continue
        names = NATIVE_NAMES.get(name, name), *_OTHER_SOURCES.get(name, ())
        source = next((each for each in names if call[each] is not None), name)
        argument = call[source]
        if operand is not argument:
            if not isinstance(argument, Tensor) or operand.untyped_storage() is not argument.untyped_storage():
                return None
            if place in LENGTHS and not (operand.is_contiguous() and argument.is_contiguous()):
                return None
            shift = operand.storage_offset() * operand.itemsize // argument.itemsize - argument.storage_offset()
            if shift or operand.dtype != argument.dtype:
                shifts.append((place, shift, operand.dtype))
        sources.append((place, call.name(source)))
    return uploaded, sources, shifts
