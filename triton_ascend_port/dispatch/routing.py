"""Looks a token's experts up in the rank table, on the device, and reports the ids and rows that lead nowhere."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..runtime import message_code, report
from .layout import EXPERT_BITS
from .rows import within

_BAD_EXPERT = message_code("token {index} has the expert id {value}, which is out of range; its output is NaN")
_BAD_TABLE = message_code(
    "token {index} is routed to expert {value}, whose row of the rank table has a replica count, an FFN rank or a "
    "local expert that is out of range; its output is NaN"
)


class Strided(NamedTuple):
    start: tl.tensor
    strides: tuple


def by_layer(tensor: torch.Tensor) -> Strided:
    return Strided(tensor, tensor.stride() if tensor.ndim == 3 else (0, *tensor.stride()))


def count_layers(table: torch.Tensor, smoothing: torch.Tensor | None) -> int:
    """Each has a leading axis of layers, or serves them all."""
    layers = table.shape[0] if table.ndim == 3 else 2**31 - 1
    return min(layers, smoothing.shape[0]) if smoothing is not None and smoothing.ndim == 3 else layers


@triton.jit
def route_token(
    status: tl.tensor,
    reports: tl.tensor,
    table: Strided,
    expert_ids: Strided,
    token: tl.tensor,
    worker: tl.tensor,
    layer: tl.tensor,
    wanted: tl.tensor,
    ranks: tl.tensor,
    is_ffn: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    REPLICAS: tl.constexpr,
) -> tl.tuple:
    """For each of a token's slots: its expert, its rank (or -1), its local expert, and whether it can be sent."""
    slot = tl.arange(0, wanted.shape[0]).to(tl.int64)
    chosen = slot < TOP_K
    given = tl.load(expert_ids.start + token * expert_ids.strides[0] + slot * expert_ids.strides[1], wanted & chosen, 0)
    known = wanted & (within(given, EXPERTS) | ~chosen)
    expert = tl.where(chosen, given.to(tl.int64), EXPERTS + slot - TOP_K)

    entry = table.start + layer.to(tl.int64) * table.strides[0] + expert * table.strides[1]
    replicas = tl.load(entry, known, 1)
    placed = known & within(replicas - 1, REPLICAS)
    if REPLICAS > 1:
        entry += (2 * (worker % tl.where(placed, replicas, 1))).to(tl.int64) * table.strides[2]
    rank, local = tl.load(entry + table.strides[2], known, 0), tl.load(entry + 2 * table.strides[2], known, 0)
    listed = tl.max(((rank[:, None] == ranks[None, :]) & is_ffn[None, :]).to(tl.int32), 1) != 0
    routed = placed & listed & (local >> EXPERT_BITS == 0)

    report(status, _BAD_EXPERT, token, given, reports & wanted & ~known)
    report(status, _BAD_TABLE, token, expert, reports & known & ~routed)
    return expert, tl.where(routed, rank, -1), local, routed
