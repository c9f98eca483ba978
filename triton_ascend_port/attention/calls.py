"""The flat entry point. A call is checked and planned once for each set of shapes, strides and options."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import Card, describe, raise_reported, status_word
from ..runtime.checks import check_tensor
from ..runtime.script import Layout, Script, layouts_of, same_start, stand_in, stand_ins
from .kernels.arguments import LengthTables
from .launches import Listings, write_launches
from .operands import Operands, Options, Shapes, check, compute_dtype
from .schedule import AttentionSchedule, Demand, Tables
from .storage import directory_of

LENGTHS = tuple(map(Operands._fields.index, (*LengthTables._fields[:7], "prefix_length")))
OUT, LSE = map(Operands._fields.index, ("out", "lse"))


class FlatCall(NamedTuple):
    """`fused_attention` without its option objects."""

    operands: Operands
    options: Options
    listings: Listings | None
    schedule: AttentionSchedule | None


class CallPlan(NamedTuple):
    shapes: Shapes
    wants_lse: bool
    script: Script | None  # None if the output is empty
    demand: Demand | None  # None without lengths on the device
    strided_lengths: tuple[int, ...]  # the kernels read lengths without strides

    def run(self, operands: Sequence[Any], schedule: AttentionSchedule | None) -> tuple[Tensor, Tensor | None]:
        shapes, device, inputs = self.shapes, operands[0].device, list(operands)
        if inputs[OUT] is None:
            inputs[OUT] = torch.empty(shapes.out_shape, dtype=shapes.out_dtype, device=device)
        if inputs[LSE] is None and self.wants_lse:
            inputs[LSE] = torch.empty(shapes.lse_shape, dtype=torch.float32, device=device)
        if self.script is not None:
            inputs.append(status_word(device))
            if self.demand is not None:
                lengths = [inputs[place] for place in LENGTHS]
                inputs += (Tables if schedule is None else schedule.tables)(self.demand, lengths, device).words
                for place in self.strided_lengths:
                    inputs[place] = inputs[place].contiguous()
            self.script.run(inputs, device)
            raise_reported(device)
        return inputs[OUT], inputs[LSE]


def plan_call(call: FlatCall) -> CallPlan:
    x = call.operands
    layouts = layouts_of(x._fields, x)
    shared = same_start(x.k, x.v), same_start(x.prefix_key, x.prefix_value)
    return _plan(layouts, shared, call.options, call.listings, describe(x.q.device))


@functools.lru_cache(maxsize=512)
def _plan(
    layouts: tuple[Layout | None, ...], shared: tuple[bool, bool], options: Options, lists: Listings | None, card: Card
) -> CallPlan:
    x = Operands._make(stand_ins(Operands._fields, layouts))
    shapes = check(x, options, lists and (lists.count, lists.longest))
    if 0 in shapes.out_shape:
        return CallPlan(shapes, options.wants_lse, None, None, ())
    if x.out is None:
        x = x._replace(out=_contiguous(OUT, shapes.out_shape, shapes.out_dtype))
    if x.lse is None and options.wants_lse:
        x = x._replace(lse=_contiguous(LSE, shapes.lse_shape, torch.float32))
    script, demand = write_launches(x, options, shapes, shared, lists, card)
    strided = tuple(place for place in LENGTHS if (length := x[place]) is not None and not length.is_contiguous())
    return CallPlan(shapes, options.wants_lse, script, demand, strided)


def _contiguous(index: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return stand_in(index, shape, torch.empty(shape, device="meta").stride(), dtype)


def upload(name: str, values: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host integers on the device, without waiting for it."""
    if device.type != "cuda":
        return torch.tensor(values, dtype=dtype, device=device)
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(
            f"{name} is on the host, so every replay of this graph would reuse it; pass a tensor on {device}"
        )
    return torch.tensor(values, dtype=dtype, device="cpu", pin_memory=True).to(device, non_blocking=True)


def with_lists(x: Operands, lists: dict[str, Sequence[Tensor]]) -> tuple[Operands, Listings]:
    """Tell the device where the tensors of each list are. `x` holds their first ones, as batches."""
    if x.q_rope is not None:
        check_tensor("q_rope", x.q_rope)
    capacities = [len(tensor) for tensor in lists.get("k", ())]
    entries, forms = [], {}
    for name in ("k", "v", "k_rope")[: 2 + (x.k_rope is not None)]:
        if name not in lists:
            raise ValueError(f"{' and '.join(lists)} list a tensor for each sequence, so {name} must too")
        if (lengths := [len(tensor) for tensor in lists[name]]) != capacities:
            raise ValueError(f"{name}'s tensors must have the lengths of k's, {capacities}, got {lengths}")
        directory, packing, unit = directory_of(name, lists[name], compute_dtype(x))
        entries.append(directory)
        forms[name] = packing, unit
    alike = entries[0] == entries[1] and all(map(same_start, lists["k"], lists["v"]))
    words = upload("a list of k or v", sum(entries, capacities), torch.int64, x.k.device)
    x = x._replace(kv_capacities=words[: len(capacities)], directories=words[len(capacities) :])
    return x, Listings(len(capacities), max(capacities), forms["k"], forms["v"], forms.get("k_rope"), alike)
