"""The paged cache, and the batch of tokens that one step adds to it."""

import itertools
import math

import torch
from torch import Tensor

import triton_ascend_port as tap

PAGE_SIZE = 16

Pages = Tensor | tap.Quantized  # [pages, PAGE_SIZE, kv_heads, head_dim]


def page_table(lengths: list[int]) -> Tensor:
    """int32 `[sequences, pages]`: room for `lengths` tokens, handed out a page at a time. Unused entries are -1."""
    counts = torch.tensor([math.ceil(length / PAGE_SIZE) for length in lengths])
    used = torch.arange(int(counts.max()))[:, None] < counts
    return torch.where(used, used.flatten().cumsum(0).view_as(used) - 1, -1).T.contiguous().int()


def allocate(pages: int, heads: int, dim: int, dtype: torch.dtype, device: torch.device) -> Pages:
    """One layer's keys or values. 8-bit ones have a scale for each token and head, which `append_kv` chooses."""
    data = torch.empty(pages, PAGE_SIZE, heads, dim, dtype=dtype, device=device)
    if dtype.itemsize > 1:
        return data
    return tap.Quantized(data, torch.empty(pages, PAGE_SIZE, heads, 1, dtype=torch.float32, device=device))


class Batch:
    """The new tokens of each sequence, packed end to end, and where they go. It is all on the device.

    `cached` is how many tokens each sequence has in its own pages already. Those of a `prefix` come before them.
    """

    def __init__(
        self, tokens: list[list[int]], cached: list[int], table: Tensor, prefix: tap.SharedPrefix | None = None
    ) -> None:
        def upload(values: list[int]) -> Tensor:
            return torch.tensor(values, device=table.device)

        counts = list(map(len, tokens))
        ends = [before + count for before, count in zip(cached, counts, strict=True)]
        self.page_table, self.prefix = table, prefix
        self.tokens = upload([token for each in tokens for token in each])
        self._sequences = upload([nth for nth, count in enumerate(counts) for _ in range(count)])
        self._places = upload([place for each in map(range, cached, ends) for place in each])
        starts, self._kv_lens = upload([0, *itertools.accumulate(counts)]), upload(ends)
        self.last_rows = starts[1:] - 1
        self.schedule = tap.AttentionSchedule(tap.Lengths(starts, self._kv_lens, max_query_len=max(counts)))

    def positions(self) -> Tensor:
        return self._places if self.prefix is None else self._places + self.prefix.length  # type: ignore[operator]

    def slots(self) -> Tensor:
        return self.page_table[self._sequences, self._places // PAGE_SIZE] * PAGE_SIZE + self._places % PAGE_SIZE

    def advance(self) -> None:
        """Move a batch of one token a sequence on by a token, in place, so that a CUDA graph can."""
        self._places += 1
        self._kv_lens += 1
        self.schedule.refresh()
