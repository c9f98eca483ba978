"""The token exchange and the experts' matmul, in plain torch."""

import itertools
from collections.abc import Callable, Sequence

import torch


def quantize_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 rows and their fp32 scales, as they are sent."""
    x = x.float()
    peak = x.abs().amax(-1, keepdim=True)
    gain = torch.full_like(peak, 127) / peak
    return (x * gain.nan_to_num(posinf=0)).round().to(torch.int8), (1 / gain).squeeze(-1)


def with_shared(expert_ids: torch.Tensor, experts: int, shared: int) -> torch.Tensor:
    """The expert of each of a token's slots, `[tokens, top_k + shared]`."""
    extra = torch.arange(experts, experts + shared, device=expert_ids.device).expand(len(expert_ids), shared)
    return torch.cat([expert_ids.long(), extra], 1)


def route(slot_experts: torch.Tensor, table: torch.Tensor, worker: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The rank and the local expert of each slot, by one layer's rank table."""
    rows = table.long()[slot_experts]
    at = 1 + 2 * (worker % rows[..., :1])
    return rows.gather(-1, at).squeeze(-1), rows.gather(-1, at + 1).squeeze(-1)


def batch(local_experts: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """From `[workers, tokens, slots]`, negative where empty: each sorted row's three indices, and the offsets."""
    origins = (local_experts >= 0).nonzero()
    keys, order = local_experts[local_experts >= 0].sort(stable=True)
    return origins[order], torch.searchsorted(keys, torch.arange(experts + 1, device=keys.device))


def return_rows(window: torch.Tensor, x: torch.Tensor, slots: torch.Tensor, shape: Sequence[int]) -> None:
    """Write rows and flags into a uint8 window of `shape` `[MB, BS, E, pitch]`. `slots` is `[rows, 3]`."""
    flags, data = attention_window(window, shape, x.dtype)
    where = tuple(slots.long().unbind(1))
    data[..., : x.shape[1]][where] = x
    flags[where] = 1


def combine(results: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The sum of `results` `[tokens, slots, hidden]` in slot order. Slots past the last weight have weight 1."""
    total = torch.zeros_like(results[:, 0], dtype=torch.float32)
    for slot, term in enumerate(results.float().unbind(1)):
        total += term * weights[:, slot, None].float() if slot < weights.shape[1] else term
    return total.to(results.dtype)


def mixture(
    x: torch.Tensor,
    slot_experts: torch.Tensor,
    weights: torch.Tensor,
    expert: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """A whole round trip. `expert(rows, ids)` applies to each row the expert that `ids` gives it."""
    rows = x.repeat_interleave(slot_experts.shape[1], 0)
    return combine(expert(rows, slot_experts.flatten()).unflatten(0, slot_experts.shape), weights)


def attention_window(window: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """The flags and the data of a uint8 window, as views. `shape` is `[MB, BS, E, pitch]`."""
    return _table_and_data(window, shape[:3], shape, dtype)


def ffn_window(window: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """The records and the inbox of a uint8 window, as views. `shape` is `[A, MB, BS, E, pitch]`."""
    return _table_and_data(window, [*shape[:2], 2 + shape[2] * shape[3]], shape, dtype)


def grouped_matmul(
    x: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor,
    x_scale: torch.Tensor | None = None,
    w_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """The first `offsets[-1]` rows of the result, in float64."""
    parts = []
    for group, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        part = x[start:end].double() @ weight[group].double().T
        if x_scale is not None and w_scale is not None:
            part = part * w_scale[group].double() * x_scale[start:end, None].double()
        parts.append(part)
    return torch.cat(parts)


def _table_and_data(
    window: torch.Tensor, table: Sequence[int], data: Sequence[int], dtype: torch.dtype
) -> tuple[torch.Tensor, ...]:
    table_bytes, data_bytes = 4 * torch.Size(table).numel(), dtype.itemsize * torch.Size(data).numel()
    start = -(-table_bytes // 512) * 512
    return window[:table_bytes].view(torch.int32).view(*table), window[start:][:data_bytes].view(dtype).view(*data)
