"""Each of the five operators on given tensors, beside its reference and the torch code that it replaces.

Every rank holds the same tensors, and the operators that communicate take this rank's share of them.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import triton_ascend_port as tap
from triton_ascend_port import npu
from triton_ascend_port.reference import attention, collectives, dispatch, sparse
from triton_ascend_port.runtime.timer import wall_time
from triton_ascend_port.symmetric import host_barrier, resolve_group

from .ranks import highest


class Trial(NamedTuple):
    name: str
    ours: Callable[[], Tensor]
    expected: Tensor
    peer_name: str
    peer: Callable[[], object]
    exact: bool = False


def sparse_matmul(x: Tensor, weight: Tensor) -> Trial:
    """`x` `[M, K]` times a float `weight` `[N, K]` that is pruned to 2:4 and quantised here."""
    pruned = tap.prune_2_4(weight)
    w_int8, w_scale = tap.quantize_per_token(pruned)
    packed = tap.SparseWeight.from_dense(w_int8)

    def ours() -> Tensor:
        x_int8, x_scale = tap.quantize_per_token(x)
        return tap.sparse_quant_matmul(x_int8, packed, x_scale, w_scale, out_dtype=x.dtype)

    expected = sparse.sparse_linear(x, *sparse.quantize_per_token(pruned))
    return Trial("2:4 sparse int8 matmul", ours, expected, "dense F.linear", lambda: F.linear(x, pruned))


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Trial:
    """On `[batch, seq, heads, dim]`."""
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return Trial(
        "fused attention",
        lambda: tap.fused_attention(q, k, v, causal=True),
        attention.attention(q, k, v, causal=True)[0],
        "SDPA",
        lambda: F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True),
    )


def token_return(rows: Tensor) -> Trial:
    """The last rank returns `rows` `[tokens, hidden]`, shuffled, to their slots in rank 0's window."""
    rank, world, (tokens, hidden) = dist.get_rank(), dist.get_world_size(), rows.shape
    shape = [1, tokens, 1, hidden]  # micro-batches, tokens, slots a token, pitch
    window = npu.open_window(None, 512 + 4 * tokens + rows.nbytes, device=rows.device)
    flags, slots = dispatch.attention_window(window, shape, rows.dtype)
    order = torch.randperm(tokens, generator=torch.Generator().manual_seed(0)).to(rows.device, torch.int32)
    shuffled, zeros, count = rows[order], torch.zeros_like(order), torch.tensor([tokens], device=rows.device)
    group = resolve_group(None)

    def ours() -> Tensor:
        if rank == world - 1:
            npu.npu_ffn_to_attention(shuffled, zeros, zeros, order, zeros, count, group, world, shape[:3], shape)
        return slots.view(tokens, hidden)

    def peer() -> Tensor:
        dist.broadcast(shuffled, world - 1)
        return torch.empty_like(rows).index_copy_(0, order.long(), shuffled)

    # The return waits for nobody. In a model `combine` waits on the flags; here the hosts meet instead.
    ours()
    _finish(rows.device)
    host_barrier(group)
    assert rank != 0 or flags.eq(1).all(), "a returned row was not flagged"
    expected = rows if rank == 0 else torch.zeros_like(rows)
    return Trial("FFN-to-attention return", ours, expected, f"{dist.get_backend()} + scatter", peer, exact=True)


def all_gather_matmul(x: Tensor, weight: Tensor) -> Trial:
    """`x` `[M, K]` split by rows, and `weight` `[N, K]` by outputs."""
    world = dist.get_world_size()
    x = x[: len(x) // world * world]
    my_rows, my_weight = _share(x, 0), _share(weight, 0)
    gathered = torch.empty_like(x)

    def peer() -> Tensor:
        dist.all_gather(list(gathered.chunk(world)), my_rows)
        return F.linear(gathered, my_weight)

    return Trial(
        "all-gather + matmul",
        lambda: tap.all_gather_matmul(my_rows, my_weight),
        collectives.partial_product(x, my_weight),
        f"{dist.get_backend()} + F.linear",
        peer,
    )


def matmul_all_reduce(x: Tensor, weight: Tensor) -> Trial:
    """`x` `[M, K]` and `weight` `[N, K]`, both split along K."""
    world = dist.get_world_size()
    my_x, my_weight = _share(x, 1), _share(weight, 1)
    partials = map(collectives.partial_product, x.tensor_split(world, 1), weight.tensor_split(world, 1))
    return Trial(
        "matmul + all-reduce",
        lambda: tap.matmul_all_reduce(my_x, my_weight),
        collectives.all_reduce(list(partials)),
        f"F.linear + {dist.get_backend()}",
        lambda: dist.all_reduce(F.linear(my_x, my_weight)),
    )


def report(alone: Iterable[Callable[[], Trial]], together: Iterable[Callable[[], Trial]]) -> bool:
    """Run the trials that rank 0 does alone, then those of all ranks. Print each; return whether all match."""
    leader = dist.get_rank() == 0
    if leader:
        print(f"{'':<26}{'error':>9}{'allowed':>9}  (of each row's largest value)", flush=True)
    matched = [_judge(make(), shared=False) for make in alone if leader]
    host_barrier(resolve_group(None))
    matched += [_judge(make(), shared=True) for make in together]
    return all(matched)


def distance(result: Tensor, expected: Tensor) -> float:
    """The largest error, as a share of the largest expected value in its row. NaN counts as infinite."""
    error = (result.float() - expected.float()).abs().amax(-1)
    relative = error / expected.float().abs().amax(-1).clamp_min(torch.finfo(torch.float32).tiny)
    return float(relative.nan_to_num(nan=torch.inf, posinf=torch.inf).max())


def _judge(trial: Trial, *, shared: bool) -> bool:
    result = trial.ours()
    device, group = result.device, resolve_group(None) if shared else None
    _finish(device)
    error = highest(group, distance(result, trial.expected))
    allowed = 0.0 if trial.exact else 2 * torch.finfo(result.dtype).eps
    matches = error <= allowed
    line = f"{trial.name:<26}{error:>9.1e}{allowed:>9.1e}  {'ok' if matches else 'MISMATCH'}"
    if device.type == "cuda":
        # Few calls: on a shared GPU each costs milliseconds, and gloo's go through the host.
        ours, peer = (highest(group, wall_time(run, device, calls=4).median) for run in (trial.ours, trial.peer))
        line += f"  {ours:8.0f} us; {trial.peer_name} {peer:.0f} us"
    if dist.get_rank() == 0:
        print(line, flush=True)
    return matches


def _share(whole: Tensor, axis: int) -> Tensor:
    return whole.tensor_split(dist.get_world_size(), axis)[dist.get_rank()].contiguous()


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    tap.check()
