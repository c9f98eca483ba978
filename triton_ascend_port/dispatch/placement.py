"""Which FFN ranks hold which experts. Host work, done once when an exchange is made."""

from collections.abc import Sequence

import torch

from ..runtime.checks import INDICES, check_tensor
from .layout import MAX_LOCAL_EXPERTS


def even_table(experts: int, shared: int, ffn_ranks: Sequence[int]) -> torch.Tensor:
    """Routed experts in consecutive blocks, and after each rank's block a replica of every shared one."""
    bounds = [experts * nth // len(ffn_ranks) for nth in range(len(ffn_ranks) + 1)]
    blocks = [(rank, end - start) for rank, start, end in zip(ffn_ranks, bounds, bounds[1:], strict=False)]
    padding = [0] * (2 * len(blocks) - 2)
    rows = [[1, rank, local, *padding] for rank, size in blocks for local in range(size)]
    rows += [[len(blocks), *(n for rank, size in blocks for n in (rank, size + nth))] for nth in range(shared)]
    return torch.tensor(rows, device="cpu")


class Placement:
    """A checked rank table, `[experts, width]` or `[layers, experts, width]`: `n, rank, local, rank, local, ...`."""

    def __init__(self, table: torch.Tensor, experts: int, ffn_ranks: Sequence[int]) -> None:
        name = "expert_rank_table"
        check_tensor(name, table, INDICES)
        check_tensor(name, table, shape=("layers", experts, "width") if table.ndim == 3 else (experts, "width"))
        if table.shape[-1] < 3 or table.numel() == 0:
            raise ValueError(f"{name} needs rows of at least (count, rank, local), got shape {list(table.shape)}")
        table = table.detach().to("cpu", torch.int64)
        room = (table.shape[-1] - 1) // 2
        self._counts, self._replicas = table[..., :1], table[..., 1 : 1 + 2 * room].unflatten(-1, (room, 2))
        self._used = torch.arange(room, device="cpu") < self._counts
        ranks, locals_ = self._replicas.unbind(-1)
        strangers = self._used & ~torch.isin(ranks, torch.tensor(ffn_ranks, device="cpu"))
        strays = self._used & ((locals_ < 0) | (locals_ >= MAX_LOCAL_EXPERTS))
        for bad, rule in (
            ((self._counts < 1) | (self._counts > room), f"start with a count of replicas in 1..{room}"),
            (strangers, f"name only the FFN ranks {list(ffn_ranks)}"),
            (strays, f"have local experts in 0..{MAX_LOCAL_EXPERTS - 1}"),
        ):
            if bad.any():
                *row, _ = bad.nonzero()[0].tolist()
                raise ValueError(f"{name}{row} must {rule}, got {table[tuple(row)].tolist()}")

    def table_for(self, worker: int) -> torch.Tensor:
        """The table with only the replica that `worker` uses, which spares its kernel a dependent load."""
        replica = self._replicas.take_along_dim((worker % self._counts)[..., None], -2).squeeze(-2)
        return torch.cat([torch.ones_like(self._counts), replica], -1)

    def experts_on(self, rank: int) -> torch.Tensor:
        """The expert that each of `rank`'s local experts is, or -1; for each layer, if the table has layers."""
        here = self._used & (self._replicas[..., 0] == rank)
        *layer, expert, _ = here.nonzero().unbind(1)
        local = self._replicas[..., 1][here]
        held = torch.full((*here.shape[:-2], int(local.max()) + 1 if len(local) else 0), -1, device="cpu")
        held[*layer, local] = expert
        if (clash := held[*layer, local] != expert).any():
            raise ValueError(
                f"expert_rank_table must give each expert its own place, but has two as local expert "
                f"{int(local[clash][0])} of rank {rank}"
            )
        return held
