"""An attention rank tells the FFN ranks that it will send no more, so that they stop waiting for it."""

import torch
import triton
import triton.language as tl

from ..runtime import launch, next_power_of_2
from ..symmetric import Peers, healthy, peer_ptr
from ..symmetric.device import set_bits
from .layout import CLOSED, InboxLayout
from .window import Window


def announce_closing(window: Window, layout: InboxLayout, ffn_ranks: torch.Tensor, worker: int) -> None:
    peers, lanes = window.buffer.peers(), next_power_of_2(layout.micro_batches)
    launch(_close_kernel, (len(ffn_ranks),), window.device, peers, ffn_ranks, worker, layout, lanes, num_warps=1)


@triton.jit(do_not_specialize=["worker"])
def _close_kernel(
    peers: Peers, ffn_ranks: tl.tensor, worker: tl.tensor, INBOX: tl.constexpr, LANES: tl.constexpr
) -> None:
    micro_batch = tl.arange(0, LANES)
    info = peer_ptr(peers, tl.load(ffn_ranks + tl.program_id(0)), tl.int32)
    ready = info + (worker * INBOX.micro_batches + micro_batch) * INBOX.record
    set_bits(ready, CLOSED, (micro_batch < INBOX.micro_batches) & healthy(peers))
