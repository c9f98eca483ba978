"""The smallest collective that uses every rule of a round, as a user would write it."""

import torch
import triton
import triton.language as tl

from triton_ascend_port.runtime import cdiv, describe, launch, message_code
from triton_ascend_port.runtime.checks import HALF_FLOATS, check_tensor
from triton_ascend_port.symmetric import (
    Collective,
    Header,
    begin_round,
    end_round,
    handshake,
    healthy,
    put,
    round_data,
    round_flags,
    signal,
    take_ticket,
    tickets,
    wait,
)

GATHER = Header("toy_gather", dtype=HALF_FLOATS, count=int)
A_CHUNK = message_code("a toy chunk")
CHUNK = tl.constexpr(1024)


@triton.jit
def gather_kernel(call, x, out, count):
    now = begin_round(call)
    chunks = tl.cdiv(count, CHUNK)
    jobs = chunks * call.peers.WORLD
    ticket = take_ticket(tickets(call.peers))
    while ticket <= 2 * jobs:
        if ticket == 0:
            handshake(call, now)
        else:
            peer, chunk = (ticket - 1) % jobs // chunks, (ticket - 1) % chunks
            size = tl.minimum(CHUNK, count - chunk * CHUNK)
            ok = healthy(call.peers)
            if ticket <= jobs:
                if ok:
                    there = round_data(call, now, x.dtype.element_ty, peer) + now.rank * count
                    put(there + chunk * CHUNK, x + chunk * CHUNK, size, CHUNK)
                    signal(round_flags(call, now, peer) + now.rank * chunks + chunk, now.stamp)
            else:
                if ok:
                    ok = wait(call.peers, round_flags(call, now) + peer * chunks + chunk, now.stamp, peer, A_CHUNK)
                at, inside = peer * count + chunk * CHUNK + tl.arange(0, CHUNK), tl.arange(0, CHUNK) < size
                here = round_data(call, now, x.dtype.element_ty)
                tl.store(out + at, tl.load(here + at, inside & ok, float("nan")), inside)
        ticket = take_ticket(tickets(call.peers))
    end_round(call, now)


def gather(x, group=None, *, timeout=None, out=None, fail_midway=False):
    with Collective(group, timeout) as call:
        check_tensor("x", x, HALF_FLOATS, ("count",))
        call.open(x.device)
        out = x.new_empty(call.world, len(x)) if out is None else out
        grid = (min(describe(x.device).sm_count, 1 + call.world * cdiv(len(x), CHUNK.value)),)
        argument = call.round(GATHER.pack(x.dtype, len(x)))
        if fail_midway:
            raise KeyError("planted")
        launch(gather_kernel, grid, x.device, argument, x, out, len(x))
    return out


def shards(world, count, seed, device, dtype=torch.bfloat16):
    """What every rank holds in round `seed`."""
    return torch.randn(world, count, generator=torch.Generator().manual_seed(seed)).to(device, dtype)
