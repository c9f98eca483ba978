"""Remembers how recent calls were translated, since every layer of a step makes the same call on other tensors.

Lengths on the host are part of what makes two calls the same. So a step uploads them and shares out its work once.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..attention import AttentionSchedule, Lengths
from ..attention.calls import LENGTHS, LSE, OUT, CallPlan, FlatCall, plan_call
from ..attention.operands import Operands
from ..runtime import DeviceValueError, describe
from ..runtime.script import layout_of, same_start
from .attention_call import Call
from .attention_names import NATIVE_NAMES, in_version_terms

_CAPACITY = 64
_SCALARS = (
    *("scale", "num_heads", "num_key_value_heads", "pre_tokens", "next_tokens", "block_size", "softmax_lse_flag"),
    *("sparse_mode", "antiquant_mode", "key_antiquant_mode", "value_antiquant_mode", "query_quant_mode"),
)
_PLAIN = frozenset((type(None), int, float, bool, str, torch.dtype))


class _Translation(NamedTuple):
    plan: CallPlan
    schedule: AttentionSchedule | None
    uploaded: list[Tensor | None]  # the operands that came from the host
    sources: list[tuple[int, str]]  # for each of the others, the argument that it is a view of
    out_shape: torch.Size
    out_dtype: torch.dtype
    lse_shape: torch.Size


_translations: dict[tuple, _Translation] = {}


def attend(arguments: dict[str, Any], names: dict[str, str], out: Any = None, lse: Any = None) -> tuple[Tensor, Tensor]:
    """Run a call of the version of the operator that has these `names`."""
    signature = _signature(arguments, out, lse)
    known = None if signature is None else _translations.get(signature)
    if known is None:
        call = Call(arguments, names)
        flat, out, lse = call.translate(out, lse)
        if flat is not None:
            try:
                _run_and_remember(signature, call, flat, out, lse)
            except (TypeError, ValueError) as error:
                raise in_version_terms(error, names) from None
        return out, lse

    if out is None:
        out = arguments["query"].new_empty(known.out_shape, dtype=known.out_dtype)
    if lse is None:
        lse = arguments["query"].new_empty(known.lse_shape, dtype=torch.float32)
    operands = known.uploaded.copy()
    for place, name in known.sources:
        operands[place] = arguments[name]
    operands[OUT], operands[LSE] = out, lse
    try:
        known.plan.run(operands, known.schedule)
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
    if device.type != "cuda":
        return *given, shared, card
    # An upload is ordered on its own stream only, and is refused in a graph.
    return *given, shared, card, torch.cuda.current_stream(device).cuda_stream, torch.cuda.is_current_stream_capturing()


def _described(argument: Any, device: torch.device) -> Any:
    if isinstance(argument, Tensor):
        layout = layout_of(argument)
        if layout[3] == device or not argument.is_cpu or argument.dtype not in (torch.int32, torch.int64):
            return layout
    if isinstance(argument, list | tuple):
        return tuple(map(operator.index, argument))
    return argument.dtype, argument.shape, *argument.reshape(-1).tolist()


def _run_and_remember(signature: tuple | None, call: Call, flat: FlatCall, out: Tensor, lse: Tensor) -> None:
    uploaded: list[Tensor | None] = [None] * len(flat.operands)
    sources = []
    if any(isinstance(call[name], Tensor) for name in _SCALARS):  # its value is not in the signature
        signature = None
    for place, (name, operand) in enumerate(zip(Operands._fields, flat.operands, strict=True)):
        if operand is None or place in (OUT, LSE):
            continue
        source = NATIVE_NAMES.get(name, name)
        argument = call[source]
        if any(operand is tensor for tensor in call.uploads):
            uploaded[place] = operand
        elif operand is argument or (
            place not in LENGTHS and isinstance(argument, Tensor) and same_start(operand, argument)
        ):
            sources.append((place, call.name(source)))
        else:
            signature = None
    # Lengths on the device may change unseen.
    schedule = None if any(place in LENGTHS for place, _ in sources) else AttentionSchedule(Lengths())
    plan = plan_call(flat)
    plan.run(flat.operands, schedule if signature else None)
    if signature:
        if len(_translations) >= _CAPACITY:
            _translations.clear()
        _translations[signature] = _Translation(plan, schedule, uploaded, sources, out.shape, out.dtype, lse.shape)
