"""Inputs that any rank can regenerate, toy experts that are exact in any dtype, and every rank in one thread."""

import contextlib
from typing import NamedTuple

import torch

import triton_ascend_port as tap
from triton_ascend_port.reference import dispatch as reference
from triton_ascend_port.symmetric import run_local

SIZES = {"hidden": 48, "capacity": 8, "experts": 6, "top_k": 2, "shared_experts": 1}


class Tokens(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def tokens_of(seed, count, device, *, dtype=torch.bfloat16, hidden=48, experts=6, top_k=2, **_):
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(count, hidden, generator=random).to(device, dtype)
    ids = torch.rand(count, experts, generator=random).argsort()[:, :top_k].int().to(device)
    return Tokens(x, ids, torch.rand(count, top_k, generator=random).to(device))


def toy_experts(rows, ids, layer, scales=None, dtype=None):
    """Each expert of each layer multiplies by a number of its own."""
    values = rows.float() if scales is None else rows.float() * scales[:, None]
    return (values * (1 + ids + 16 * layer)[:, None]).to(dtype or rows.dtype)


def expected(tokens, layer=0, *, int8=False, smoothing=None, experts=6, shared_experts=1, **_):
    def expert(rows, ids):
        if not int8:
            return toy_experts(rows, ids, layer)
        quantized, scales = reference.quantize_rows(rows if smoothing is None else rows.float() * smoothing[ids])
        return toy_experts(quantized, ids, layer, scales, rows.dtype)

    slots = reference.with_shared(tokens.ids, experts, shared_experts)
    return reference.mixture(tokens.x, slots, tokens.weights, expert)


def run_experts(exchange, batch):
    layer, count = int(batch.layer), int(batch.offsets[-1])
    held = exchange.local_experts if exchange.local_experts.ndim == 1 else exchange.local_experts[layer]
    ids = held.to(exchange.device).repeat_interleave(batch.offsets.diff())
    y = torch.empty(batch.rows.shape, dtype=exchange.dtype, device=exchange.device)
    scales = None if batch.scales is None else batch.scales[:count]
    y[:count] = toy_experts(batch.rows[:count], ids, layer, scales, exchange.dtype)
    return y


def serve(exchange, **options):
    batch = exchange.receive(**options)
    exchange.reply(run_experts(exchange, batch), batch)
    return batch


def window_bytes(exchange):
    return exchange._window.buffer.local


@contextlib.contextmanager
def exchanges(attention, ffn, device, **options):
    """(the attention ranks' exchanges, the FFN ranks'). Called in the order of the loop, none has to wait."""
    options = {**SIZES, "timeout": 20, **options}
    world = max(*attention, *ffn) + 1
    made = run_local(lambda group: tap.TokenExchange(group, attention, ffn, device=device, **options), world, device)
    try:
        yield [made[rank] for rank in attention], [made[rank] for rank in ffn]
    finally:
        for exchange in made:
            exchange.close()
