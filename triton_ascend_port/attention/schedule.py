"""The host's side of the balanced schedule: its tables, and their reuse across layers."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..runtime import cdiv, launches_run, raise_reported, round_up, status_word
from ..runtime.launcher import in_graph_capture
from ..runtime.operators import register, watched
from ..runtime.script import Script, stand_in
from .kernels.arguments import Band, LengthTables
from .kernels.schedule import HEADER, RECORD, Table, schedule_kernel
from .options import Lengths
from .plan import Height

_MOST_KINDS = 32  # of tables that a schedule keeps, beside those that a graph holds


class Kind(NamedTuple):
    """What the kernel that makes a set of tables is compiled for."""

    heights: tuple[Height, ...]
    group: int
    has_prefix: bool
    ends_only: bool
    band: tuple[int | None, int | None, bool]
    limits: tuple  # the last three of `Sizes`
    dtypes: tuple[torch.dtype | None, ...]  # of the tensors of `LengthTables`


class Demand(NamedTuple):
    """Everything but the lengths that a set of tables depends on."""

    kind: Kind
    batch: int
    query_rows: int
    kv_rows: int


class Tables:
    """One table for each tile height, made by a single launch from the tensors of `LengthTables`."""

    used = True  # since the last refresh
    captured = False  # so a graph holds its address

    def __init__(self, demand: Demand, lengths: Sequence[Tensor | None], device: torch.device) -> None:
        kind, batch, query_rows, _ = demand
        blocks = cdiv(query_rows * kind.group, min([height.tiling.block_m for height in kind.heights]))
        capacity = blocks * batch if lengths[0] is None else blocks + batch
        size = round_up(HEADER.value + RECORD.value * capacity + batch, 2)
        self.words = [torch.empty(size, dtype=torch.int64, device=device) for _ in kind.heights]
        self._script, self._numbers, self._others = _script(kind), (capacity, *demand[1:]), lengths[6:]
        self.device = device
        self.fill(lengths)

    def fill(self, lengths: Sequence[Tensor | None]) -> None:
        """Only the first six of `lengths` are read."""
        tensors = [None if tensor is None else tensor.contiguous() for tensor in (*lengths[:6], *self._others)]
        self._script.run((*tensors, status_word(self.device), *self.words), self.device, self._numbers)


@functools.lru_cache(maxsize=256)
def _script(kind: Kind) -> Script:
    dtypes = (*kind.dtypes, *[torch.int64] * (1 + len(kind.heights)))
    inputs: list = [dtype and stand_in(index, (1,), (1,), dtype) for index, dtype in enumerate(dtypes)]
    script, (status, *words) = Script(inputs, numbers=4), inputs[8:]
    tables = tuple(
        Table(each, *map(tl.constexpr, (tiling.block_m, tiling.block_n, min_rows, max_rows)))
        for each, (tiling, min_rows, max_rows) in zip(words, kind.heights, strict=True)
    )
    lengths = LengthTables._make((*inputs[:8], tl.constexpr(kind.has_prefix), tl.constexpr(kind.ends_only)))
    band = Band(*kind.band[:2], tl.constexpr(kind.band[2]))
    arguments = tables, lengths, band, status, *script.numbers, *kind.limits
    script.launch(schedule_kernel, (len(tables),), *arguments, GROUP=kind.group, num_warps=8)
    return script


class KeptTables:
    """The tables that calls on one set of lengths have asked for."""

    def __init__(self, part_of_graph: bool = False) -> None:
        self._tables: dict[tuple, Tables] = {}
        self._part_of_graph = part_of_graph

    def get(self, demand: Demand, lengths: Sequence[Tensor | None], device: torch.device) -> Tables:
        key = demand, None if lengths[-1] is None else lengths[-1].data_ptr(), launches_run()
        capturing = in_graph_capture(device)
        if (tables := self._tables.get(key)) is None:
            tables = Tables(demand, lengths, device)
            if capturing and not self._part_of_graph:
                return tables  # they hold nothing until this graph is replayed, so no other call may use them
            for old in [key for key, each in self._tables.copy().items() if not each.captured][: 1 - _MOST_KINDS]:
                self._tables.pop(old, None)
            self._tables[key] = tables
        tables.used = True
        tables.captured |= capturing
        return tables

    def refresh(self, lengths: Sequence[Tensor | None]) -> None:
        for key, tables in self._tables.copy().items():
            tables.captured |= in_graph_capture(tables.device)
            if tables.used or tables.captured:
                tables.used = False
                tables.fill(lengths)
            else:
                self._tables.pop(key, None)


_kept = weakref.WeakValueDictionary[Any, KeptTables]()
_numbers = itertools.count(1)


def tables_behind(handle: Tensor) -> KeptTables:
    """A handle is how an operator names a schedule: one int64 on the CPU, 0 until its first use.

    It owns the tables, as does each copy that the compiler puts in its place.
    """
    if (kept := _kept.get(number := handle.item())) is None:
        if not number:
            handle.numpy()[0] = number = next(_numbers)
        kept = _kept[number] = KeptTables(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    handle.untyped_storage().tables = kept  # type: ignore[attr-defined]
    return kept


@register("refresh_attention_schedule", writes=["handle"], capturable=False)
def _refresh(handle: Tensor, lengths: Sequence[Tensor | None]) -> None:
    tables_behind(handle).refresh(lengths)
    raise_reported()


class AttentionSchedule:
    """`Lengths` that remember how the work was shared out, so that every layer of a step reuses it.

    Pass it to `fused_attention` as `lengths`. The first call of each kind (head counts, window, shapes) computes a
    table on the device, and later ones skip that launch, so they must be ordered after it. After changing the length
    tensors in place, call `refresh`. A call that the tables no longer fit reports an error and never reads out of
    bounds. Make a schedule inside a CUDA graph's capture, or use it once before.
    """

    def __init__(self, lengths: Lengths) -> None:
        if not isinstance(lengths, Lengths):
            raise TypeError(f"lengths must be a Lengths, such as Lengths(kv_lens=...), got {type(lengths).__name__}")
        self._lengths = lengths
        self._handle = torch.zeros(1, dtype=torch.int64, device="cpu")
        if not watched():
            tables_behind(self._handle)

    @property
    def lengths(self) -> Lengths:
        """What it was made with."""
        return self._lengths

    def refresh(self) -> None:
        """Recompute the tables in place, on the current stream. It may be captured, or run before a replay.

        Tables that no call has used since the last refresh, and that no graph holds, are dropped instead.
        """
        _refresh(self._handle, [getattr(self._lengths, name) for name in LengthTables._fields[:6]])

    def __reduce__(self) -> tuple[Any, ...]:
        return AttentionSchedule, (self._lengths,)  # a copy has lengths of its own, and so needs tables of its own
