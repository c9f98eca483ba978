"""A gated MLP is the sum of the narrow ones into which it is cut along its width."""

import torch
from torch import Tensor


def cut_into_experts(gate: Tensor, up: Tensor, down: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """`grouped_matmul`'s `[experts, 2 * width, hidden]` and `[experts, hidden, width]`, from `nn.Linear` weights."""
    gate_up = torch.cat([gate.unflatten(0, (experts, -1)), up.unflatten(0, (experts, -1))], 1)
    return gate_up, down.unflatten(1, (experts, -1)).transpose(0, 1).contiguous()
