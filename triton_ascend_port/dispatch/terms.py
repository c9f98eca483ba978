"""What all ranks of a `TokenExchange` must agree on: its arguments, checked."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..runtime import round_up
from ..runtime.checks import HALF_FLOATS, check_dtype, check_int, check_tensor
from .layout import MAX_SLOTS, MAX_WORKERS, inbox_layout, least_pitch, return_layout
from .placement import Placement, even_table


class Terms:
    def __init__(
        self,
        world: int,
        attention_ranks: Sequence[int],
        ffn_ranks: Sequence[int],
        hidden: int,
        capacity: int,
        experts: int,
        top_k: int,
        shared_experts: int,
        micro_batches: int,
        dtype: torch.dtype,
        int8: bool,
        synchronous: bool,
        expert_rank_table: torch.Tensor | None,
        send_pitch: int | None,
        return_pitch: int | None,
    ) -> None:
        self.attention_ranks, self.ffn_ranks = _check_roles(attention_ranks, ffn_ranks, world)
        self.hidden, self.capacity = check_int("hidden", hidden, 1), check_int("capacity", capacity, 1)
        self.experts = check_int("experts", experts, 1)
        self.top_k = check_int("top_k", top_k, 1, min(self.experts, MAX_SLOTS))
        self.shared_experts = check_int("shared_experts", shared_experts, 0, MAX_SLOTS - self.top_k)
        self.micro_batches = check_int("micro_batches", micro_batches, 1)
        check_dtype("dtype", dtype, HALF_FLOATS)
        self.dtype, self.int8, self.synchronous = dtype, bool(int8), bool(synchronous)
        self.send_pitch = _check_pitch("send_pitch", send_pitch, least_pitch(self.hidden, int8), 128 if int8 else 8)
        self.return_pitch = _check_pitch("return_pitch", return_pitch, self.hidden, 8)
        self.stated: dict[str, Any] = {**vars(self), "dtype": str(dtype)}  # as JSON, for the ranks to compare

        self.wire_dtype = torch.int8 if int8 else dtype
        shape = self.micro_batches, self.capacity, self.top_k + self.shared_experts
        self.inbox = inbox_layout(len(self.attention_ranks), *shape, self.send_pitch, 1 if int8 else 2)
        self.returns = return_layout(*shape, self.return_pitch)
        table = expert_rank_table
        if table is None:
            table = even_table(self.experts, self.shared_experts, self.ffn_ranks)
        self.placement = Placement(table, self.experts + self.shared_experts, self.ffn_ranks)
        self.stated["expert_rank_table"] = hashlib.blake2b(str(table.tolist()).encode(), digest_size=8).hexdigest()

    def window_bytes(self, rank: int) -> int:
        return self.inbox.nbytes if rank in self.ffn_ranks else self.returns.nbytes * (rank in self.attention_ranks)

    def check_rows(self, name: str, tensor: torch.Tensor, rows: int | str) -> None:
        check_tensor(name, tensor, shape=(rows, self.hidden))
        if tensor.dtype != self.dtype:
            raise TypeError(
                f"{name} must be {self.dtype}, the dtype that the exchange was made with, got {tensor.dtype}"
            )


def _check_roles(attention_ranks: Sequence[int], ffn_ranks: Sequence[int], world: int) -> tuple[list[int], list[int]]:
    roles = ("attention_ranks", attention_ranks), ("ffn_ranks", ffn_ranks)
    for name, ranks in roles:
        if not isinstance(ranks, Iterable):
            raise TypeError(f"{name} must be a list of ranks, got {ranks!r}")
    attention, ffn = (
        [check_int(f"each of {name}", rank, 0, world - 1) for rank in (sorted(r) if isinstance(r, set) else r)]
        for name, r in roles
    )
    if not attention or not ffn or len({*attention, *ffn}) < len(attention) + len(ffn):
        raise ValueError(f"attention_ranks and ffn_ranks must be non-empty and repeat no rank, got {attention}, {ffn}")
    check_int("the number of attention_ranks", len(attention), 1, MAX_WORKERS)
    return attention, ffn


def _check_pitch(name: str, pitch: int | None, least: int, alignment: int) -> int:
    return round_up(least, alignment) if pitch is None else check_int(name, pitch, least)
