"""Attention on the first ranks and the MLPs on the last, joined by a `TokenExchange`.

A dense MLP cut along its width is a sum of experts, which every token visits with weight 1. Each FFN rank holds one for
each attention rank. Those all have the same tokens, so each sends them to its own experts and they add up the results.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import triton_ascend_port as tap

from ..experts import cut_into_experts
from .llama import Llama, Norm
from .loop import Graphed, Request


def open_exchange(model: Llama, request: Request, ffn_ranks: int, device: torch.device) -> tap.TokenExchange:
    ranks = range(dist.get_world_size())
    return tap.TokenExchange(
        None,
        ranks[:-ffn_ranks],
        ranks[-ffn_ranks:],
        hidden=model.config.hidden_size,
        capacity=max(request.shared, sum(len(prompt) - request.shared for prompt in request.prompts)),
        experts=len(ranks[:-ffn_ranks]) * ffn_ranks,
        top_k=ffn_ranks,
        dtype=model.embed.weight.dtype,
        device=device,
    )


class RemoteMlp(nn.Module):
    """Takes an `Mlp`'s place on an attention rank. `group` is the attention ranks, if there are several."""

    def __init__(
        self, exchange: tap.TokenExchange, layer: int, bias: nn.Parameter | None, group: dist.ProcessGroup | None
    ) -> None:
        super().__init__()
        assert exchange.worker is not None
        self.exchange, self.layer, self.group = exchange, layer, group
        self.bias = bias if exchange.worker == 0 else None
        mine = torch.arange(exchange.top_k, device=exchange.device) * len(exchange.attention_ranks) + exchange.worker
        self.experts = mine.repeat(exchange.capacity, 1)
        self.ones = torch.ones_like(self.experts, dtype=torch.float32)

    def forward(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        self.exchange.dispatch(x, self.experts[: len(x)], layer=self.layer)
        x = self.exchange.combine(self.ones[: len(x)])
        if self.bias is not None:
            x = x + self.bias
        if self.group is not None:
            return tap.all_reduce_rms_norm(x, residual, norm.weight, self.group, eps=norm.eps)
        residual = x + residual
        return residual, norm(residual)


def send_mlps_away(model: Llama, exchange: tap.TokenExchange, group: dist.ProcessGroup | None) -> None:
    model.mlps = nn.ModuleList(RemoteMlp(exchange, nth, mlp.down.bias, group) for nth, mlp in enumerate(model.mlps))


@torch.inference_mode()
def serve(model: Llama, exchange: tap.TokenExchange, sequences: int) -> None:
    """An FFN rank's whole life: answer each step of the attention ranks, until they close."""
    workers, device = len(exchange.attention_ranks), exchange.device
    experts = workers * len(exchange.ffn_ranks)
    padding = -model.config.intermediate_size % (16 * experts)  # zeros, which make the experts equal and aligned

    layers: list[tuple] = []
    for mlp in model.mlps:
        gate, up = (F.pad(each.weight, (0, 0, 0, padding)) for each in (mlp.gate, mlp.up))
        weights = [*cut_into_experts(gate, up, F.pad(mlp.down.weight, (0, padding)), experts)]
        if mlp.gate.bias is not None:
            weights += [torch.cat([F.pad(each.bias, (0, padding)).view(experts, -1) for each in (mlp.gate, mlp.up)], 1)]
        layers.append((mlp.act.to(device), *(each[exchange.local_experts].to(device) for each in weights)))
    rows = torch.arange(workers * exchange.capacity, dtype=torch.int32, device=device)
    typical_rows = sequences if device.type == "cuda" else None  # decode's small tiles are slow to interpret

    def answer_a_step() -> None:
        for act, gate_up, down, *bias in layers:
            batch = exchange.receive(len(rows))
            x = tap.grouped_matmul(batch.rows, gate_up, batch.offsets, typical_rows=typical_rows)
            if bias:
                x += bias[0][torch.bucketize(rows, batch.offsets[1:-1], right=True)]
            gate, up = x.chunk(2, 1)
            exchange.reply(tap.grouped_matmul(act(gate) * up, down, batch.offsets, typical_rows=typical_rows), batch)

    step = Graphed(answer_a_step, device)  # the rows are counted on the device, so one graph serves prefill too
    while exchange.wait_for_work():
        step()
    tap.check()
