"""The flat entry point. A call is checked once for each set of shapes, strides and options."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import Card, describe, raise_reported, status_word
from ..runtime.checks import check_tensor, common_device
from ..runtime.launcher import in_graph_capture
from ..runtime.script import Layout, Memo, Script, layouts_of, same_start, stand_in, stand_ins
from .launches import Family, Listings
from .operands import LENGTHS, Operands, Options, Shapes, check, compute_dtype
from .schedule import Demand, KeptTables, Tables
from .storage import directory_of

OUT, LSE, _TABLE = map(Operands._fields.index, ("out", "lse", "page_table"))
_QUERIES = (*map(Operands._fields.index, ("q", "out", "lse", "q_scale", "q_rope")), *LENGTHS)
_KEYS = tuple(map(Operands._fields.index, ("k", "v", "k_rope")))

_plans, _families = Memo(), Memo(256)


class Lists(NamedTuple):
    """Caches that come as a tensor for each sequence, or else empty. The operand is then the first of them."""

    k_list: Sequence[Tensor]
    v_list: Sequence[Tensor]
    k_rope_list: Sequence[Tensor]


class FlatCall(NamedTuple):
    """`fused_attention` without its option objects."""

    operands: Operands
    options: Options
    lists: Lists | None


class CallPlan(NamedTuple):
    shapes: Shapes
    wants_lse: bool
    script: Script | None = None  # None if the output is empty
    numbers: tuple[int, ...] = ()
    demand: Demand | None = None  # None without lengths on the device
    strided_lengths: tuple[int, ...] = ()  # the kernels read lengths without strides

    def run(self, operands: Sequence[Any], kept: KeptTables | None) -> tuple[Tensor, Tensor | None]:
        shapes, device, inputs = self.shapes, operands[0].device, list(operands)
        if inputs[OUT] is None:
            inputs[OUT] = torch.empty(*shapes.out_shape, dtype=shapes.out_dtype, device=device)
        if inputs[LSE] is None and self.wants_lse:
            inputs[LSE] = torch.empty(*shapes.lse_shape, dtype=torch.float32, device=device)
        if self.script is not None:
            inputs.append(status_word(device))
            if self.demand is not None:
                lengths = [inputs[place] for place in LENGTHS]
                inputs += (Tables if kept is None else kept.get)(self.demand, lengths, device).words
                for place in self.strided_lengths:
                    inputs[place] = inputs[place].contiguous()
            self.script.run(inputs, device, self.numbers)
            raise_reported(device)
        return inputs[OUT], inputs[LSE]


def run_call(call: FlatCall, kept: KeptTables | None) -> tuple[Tensor, Tensor | None]:
    x, options, lists = call
    if lists is None:
        return plan_call(x, options).run(x, kept)
    x, listings = _with_directories(x, lists)
    return plan_call(x, options, listings).run(x, None)


def plan_call(x: Operands, options: Options, listings: Listings | None = None) -> CallPlan:
    layouts = layouts_of(x._fields, x)
    shared = same_start(x.k, x.v), same_start(x.prefix_key, x.prefix_value)
    key = layouts, shared, options, listings, describe(x.q.device)
    return _plans.get(key) or _plans.keep(key, _plan(x, *key))


def _plan(
    x: Operands,
    layouts: tuple[Layout | None, ...],
    shared: tuple[bool, bool],
    options: Options,
    lists: Listings | None,
    card: Card,
) -> CallPlan:
    common_device(**x._asdict())
    shapes = check(x, options, lists and (lists.count, lists.longest))
    if 0 in shapes.out_shape:
        return CallPlan(shapes, options.wants_lse)
    hint, options = options.max_query_len, options._replace(max_query_len=None)
    key = _family_key(layouts, shapes, options.wants_lse), shared, options, lists and lists._replace(longest=0), card
    if (family := _families.get(key)) is None:
        model = Operands._make(stand_ins(Operands._fields, layouts))
        if x.out is None:
            model = model._replace(out=_contiguous(OUT, shapes.out_shape, shapes.out_dtype))
        if x.lse is None and options.wants_lse:
            model = model._replace(lse=_contiguous(LSE, shapes.lse_shape, torch.float32))
        family = _families.keep(key, Family(model, options, shapes, shared, lists, card))
    table_stride = 0 if x.page_table is None else x.page_table.stride(0)
    strided = tuple([place for place in LENGTHS if (length := x[place]) is not None and not length.is_contiguous()])
    script, numbers, demand = family.fit(shapes, table_stride, hint)
    return CallPlan(shapes, options.wants_lse, script, numbers, demand, strided)


def _family_key(layouts: Sequence[Any], shapes: Shapes, wants_lse: bool) -> tuple:
    """The layouts, less the counts of sequences, queries, keys and table columns, which scripts take as numbers."""
    key = list(layouts)
    for places, axes in ((_QUERIES, 4), (_KEYS, 0 if layouts[_TABLE] else len(shapes.key.slots))):
        for place in places:
            if layout := layouts[place]:  # sizes of 0 and 1 decide what is null and what is broadcast
                key[place] = (*[min(size, 2) for size in layout[0][:axes]], *layout[0][axes:], *layout[1:])
    if table := layouts[_TABLE]:
        key[_TABLE] = (0 in table[0], table[1][1], *table[2:])
    # The strides of results that the call allocates, and the size of a prefix's.
    results = shapes.out_shape[not shapes.has_prefix :], wants_lse and shapes.lse_shape[-2:]
    return *key, *results


def _contiguous(index: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return stand_in(index, shape, torch.empty(shape, device="meta").stride(), dtype)


def upload(name: str, values: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host integers on the device, without waiting for it."""
    if device.type != "cuda":
        return torch.tensor(values, dtype=dtype, device=device)
    if in_graph_capture(device):
        raise ValueError(
            f"{name} is on the host, so every replay of this graph would reuse it; pass a tensor on {device}"
        )
    return torch.tensor(values, dtype=dtype, device="cpu", pin_memory=True).to(device, non_blocking=True)


def _with_directories(x: Operands, given: Lists) -> tuple[Operands, Listings]:
    """Tell the device where the tensors of each list are."""
    if x.q_rope is not None:
        check_tensor("q_rope", x.q_rope)
    lists = {name: tensors for name, tensors in zip(("k", "v", "k_rope"), given, strict=True) if tensors}
    capacities = [len(tensor) for tensor in given.k_list]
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
    firsts = {name: tensors[0][None] for name, tensors in lists.items()}
    x = x._replace(kv_capacities=words[: len(capacities)], directories=words[len(capacities) :], **firsts)
    return x, Listings(len(capacities), max(capacities), forms["k"], forms["v"], forms.get("k_rope"), alike)
