"""The host's side of the balanced schedule: its tables, and their reuse across layers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..runtime import cdiv, launch, launches_run, raise_reported, round_up, status_word
from .kernels.arguments import Band, LengthTables
from .kernels.schedule import HEADER, RECORD, Table, schedule_kernel
from .options import Lengths
from .plan import Height


class Demand(NamedTuple):
    """Everything but the lengths that a set of tables depends on."""

    heights: tuple[Height, ...]
    group: int
    packed: bool
    has_prefix: bool
    sizes: tuple
    band: tuple[int | None, int | None, bool]


class Tables:
    """One table for each tile height, made from the tensors of `LengthTables` by a single launch."""

    def __init__(self, demand: Demand, lengths: Sequence[Tensor | None], device: torch.device) -> None:
        self._demand, self._lengths, self._device = demand, lengths, device
        batch, query_rows = demand.sizes[:2]
        blocks = cdiv(query_rows * demand.group, min(height.tiling.block_m for height in demand.heights))
        self._capacity = blocks + batch if demand.packed else blocks * batch
        size = round_up(HEADER.value + RECORD.value * self._capacity + batch, 2)
        self.words = [torch.empty(size, dtype=torch.int64, device=device) for _ in demand.heights]
        self._tables = tuple(
            Table(words, *map(tl.constexpr, (tiling.block_m, tiling.block_n, min_rows, max_rows)))
            for words, (tiling, min_rows, max_rows) in zip(self.words, demand.heights, strict=True)
        )
        self.refresh()

    def refresh(self) -> None:
        demand, device = self._demand, self._device
        tensors = (None if tensor is None else tensor.contiguous() for tensor in self._lengths)
        lengths = LengthTables._make((*tensors, tl.constexpr(demand.has_prefix)))
        band = Band(*demand.band[:2], tl.constexpr(demand.band[2]))
        arguments = (self._tables, lengths, band, status_word(device), self._capacity)
        launch(schedule_kernel, (len(self.words),), device, *arguments, *demand.sizes, GROUP=demand.group, num_warps=8)


class AttentionSchedule:
    """`Lengths` that remember how the work was shared out, so that every layer of a step reuses it.

    Pass it to `fused_attention` as `lengths`. The first call of each kind (head counts, window, shapes) computes a
    table on the device, and later ones skip that launch; make that first call before capturing a graph.
    After changing the length tensors in place, call `refresh`.
    A call that the tables no longer fit reports an error and never reads out of bounds.
    """

    def __init__(self, lengths: Lengths) -> None:
        if not isinstance(lengths, Lengths):
            raise TypeError(f"lengths must be a Lengths, got {type(lengths).__name__}")
        self.lengths = lengths
        self._tables: dict[tuple, Tables] = {}

    def refresh(self) -> None:
        """Recompute the tables in place, on the current stream. It may be captured, or run before a replay."""
        for tables in self._tables.values():
            tables.refresh()
        raise_reported()

    def tables(self, demand: Demand, lengths: Sequence[Tensor | None], device: torch.device) -> Tables:
        prefix_len = None if lengths[-1] is None else lengths[-1].data_ptr()
        key = (demand, prefix_len, launches_run())
        tables = self._tables.get(key)
        if tables is None:
            tables = Tables(demand, lengths, device)
            # Tables first made in a graph hold nothing until that graph is replayed, so no other call may use them.
            if not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
                self._tables[key] = tables
        return tables
