"""The token exchange, leg by leg on one device and as a round trip over ranks; and the experts' matmul."""

import dataclasses
import functools
import sys
from typing import NamedTuple

import torch
import torch.distributed as dist

from triton_ascend_port import npu
from triton_ascend_port.dispatch import ExpertBatch, TokenExchange, grouped_matmul
from triton_ascend_port.reference import dispatch as reference
from triton_ascend_port.symmetric import Group, LocalRank, run_local

from .cases import Case, Run, Setting, Trial
from .sweep import main

LEGS = ("dispatch", "receive", "reply", "combine")


class Shape(NamedTuple):
    tokens: int  # on each attention rank
    int8: bool
    hidden: int = 7168
    experts: int = 256
    top_k: int = 8

    def __str__(self) -> str:
        return f"{self.tokens} tokens, {'int8' if self.int8 else 'bf16'}"


class Tokens(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def _tokens(shape: Shape, worker: int, device: torch.device) -> Tokens:
    random = torch.Generator().manual_seed(worker)
    x = torch.randn(shape.tokens, shape.hidden, generator=random).to(device, torch.bfloat16)
    weights, ids = torch.rand(shape.tokens, shape.experts, generator=random).topk(shape.top_k)
    return Tokens(x, ids.to(device), weights.to(device))


def _exchange(shape: Shape, group: Group, device: torch.device) -> TokenExchange:
    """The first half of the ranks attend."""
    ranks, half = range(group.size()), group.size() // 2
    sizes = {"hidden": shape.hidden, "capacity": shape.tokens, "experts": shape.experts, "top_k": shape.top_k}
    return TokenExchange(group, ranks[:half], ranks[half:], int8=shape.int8, device=device, **sizes)  # type: ignore[arg-type]


def _check_batch(batch: ExpertBatch, server: TokenExchange, shape: Shape) -> None:
    x, ids, _ = map(torch.stack, zip(*(_tokens(shape, a, server.device) for a in server.attention_ranks), strict=True))
    local, held = ids - int(server.local_experts[0]), len(server.local_experts)
    origins, offsets = reference.batch(torch.where(local < held, local, -1), held)
    rows = x[origins[:, 0], origins[:, 1]]
    if batch.scales is not None:
        rows, scales = reference.quantize_rows(rows)
        torch.testing.assert_close(batch.scales[: len(rows)], scales, rtol=0, atol=0)
    torch.testing.assert_close(batch.offsets.long(), offsets)
    torch.testing.assert_close(batch.rows[: len(rows)], rows, rtol=0, atol=0)


def _check_sum(y: torch.Tensor, tokens: Tokens, shape: Shape) -> None:
    """The experts return their rows; or, given int8, ones."""
    rows = torch.ones_like(tokens.x) if shape.int8 else tokens.x
    want = reference.combine(rows[:, None].expand(-1, shape.top_k, -1), tokens.weights)
    torch.testing.assert_close(y, want, rtol=0, atol=0)


def round_trip(shape: Shape, with_peer: bool, setting: Setting) -> Trial:
    device, group = setting
    assert group is not None
    exchange, tokens = _exchange(shape, group, device), _tokens(shape, group.rank(), device)
    ones = tokens.x.new_ones(group.size() // 2 * shape.tokens * shape.top_k, shape.hidden)

    def attend() -> torch.Tensor:
        exchange.dispatch(tokens.x, tokens.ids)
        return exchange.combine(tokens.weights)

    def serve() -> ExpertBatch:
        batch = exchange.receive()
        exchange.reply(ones if shape.int8 else batch.rows, batch)
        return batch

    peers = {"all_to_all_single": lambda: _all_to_all_loop(shape, group, tokens, ones)} if with_peer else {}
    if exchange.worker is None:
        return Trial(serve, lambda batch: _check_batch(batch, exchange, shape), peers)
    return Trial(attend, lambda y: _check_sum(y, tokens, shape), peers)


def _all_to_all_loop(shape: Shape, group: Group, tokens: Tokens, ones: torch.Tensor) -> Run:
    """Sort by expert, exchange counts, exchange rows, sort by local expert, and all the way back. It reads the counts
    on the host, so it cannot be captured in a graph."""
    if isinstance(group, LocalRank):
        raise RuntimeError("needs a process for each rank")
    world, half, device = group.size(), group.size() // 2, tokens.x.device
    x, ids, weights = (each[: None if group.rank() < half else 0] for each in tokens)
    held = -(-shape.experts // (world - half))
    locals_by_rank = torch.arange(held, device=device).repeat(world)

    def swap(rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows, received, sent, group)
        return out

    def run() -> torch.Tensor:
        experts, order = (ids.flatten() + half * held).sort(stable=True)
        counts = torch.searchsorted(experts, torch.arange(world * held + 1, device=device)).diff()
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=group)
        sent, received = torch.stack([counts, arriving]).view(2, world, held).sum(2).tolist()
        payload = x
        if shape.int8:
            quantized, scales = reference.quantize_rows(x)
            payload = torch.cat([quantized, scales[:, None].view(torch.int8)], 1)
        rows = swap(payload[order // shape.top_k], sent, received)
        by_expert = locals_by_rank.repeat_interleave(arriving, output_size=len(rows)).argsort(stable=True)
        rows = rows[by_expert]
        results = ones[: len(rows)] if shape.int8 else rows
        back = swap(torch.empty_like(results).index_copy_(0, by_expert, results), received, sent)
        slots = torch.empty_like(back).index_copy_(0, order, back).view(len(x), shape.top_k, shape.hidden)
        return weights[:, None].bfloat16() @ slots

    return run


def leg(name: str, shape: Shape, world: int, setting: Setting) -> Trial:
    """One rank's leg, repeated with all ranks' windows on one device. A leg that uses up flags first sets them again,
    in a launch that is counted in its time, and is also timed alone."""
    device, half = setting.device, world // 2
    ranks = run_local(lambda group: _exchange(shape, group, device), world, device)
    inputs = [_tokens(shape, worker, device) for worker in range(half)]
    worker, server, mine = ranks[0], ranks[half], inputs[0]
    for rank, tokens in zip(ranks, inputs, strict=False):
        rank.dispatch(tokens.x, tokens.ids)
    destinations = torch.stack([tokens.ids for tokens in inputs]) // len(server.local_experts)
    count, batch = int((destinations == 0).sum()), server.receive()
    y = mine.x.new_ones(batch.rows.shape) if shape.int8 else batch.rows
    row_bytes = shape.hidden * batch.rows.element_size()
    flags = worker._window.buffer.local[: 4 * mine.ids.numel()].view(torch.int32)

    def finish_round(_: object = None) -> None:
        server.reply(y, dataclasses.replace(batch))
        for other in ranks[half + 1 :]:
            theirs = other.receive()
            other.reply(y if shape.int8 else theirs.rows, theirs)
        _check_sum(worker.combine(mine.weights), mine, shape)

    def free_inboxes() -> None:
        torch._foreach_zero_([rank._lookout.ready[0] for rank in ranks[half:]])

    def dispatch() -> None:
        worker._in_flight[0] = None
        free_inboxes()
        worker.dispatch(mine.x, mine.ids)

    def receive() -> ExpertBatch:
        server._lookout.ready.fill_(1)
        return server.receive(count)

    def combine() -> torch.Tensor:
        worker._in_flight[0] = shape.tokens
        flags.fill_(1)
        return worker.combine(mine.weights)

    peers = _torch_leg(name, shape, inputs, batch, count, len(server.local_experts))
    if name == "dispatch":
        copies = sum(int((destinations[0] == rank).any(1).sum()) for rank in range(half))
        moved = mine.x.nbytes + copies * row_bytes
        return Trial(dispatch, lambda _: _check_batch(receive(), server, shape), peers, {"flags": free_inboxes}, moved)
    if name == "receive":
        moved = (count + int((destinations == 0).any(2).sum())) * row_bytes
        parts = {"flags": lambda: server._lookout.ready.fill_(1)}
        return Trial(receive, lambda result: _check_batch(result, server, shape), peers, parts, moved)
    if name == "reply":
        moved = 4 * count * shape.hidden
        return Trial(lambda: server.reply(y, dataclasses.replace(batch)), finish_round, peers, bytes_moved=moved)
    finish_round()
    moved = (shape.top_k + 1) * mine.x.nbytes
    return Trial(combine, lambda out: _check_sum(out, mine, shape), peers, {"flags": lambda: flags.fill_(1)}, moved)


def _torch_leg(name: str, shape: Shape, inputs: list[Tokens], batch: ExpertBatch, count: int, held: int) -> dict:
    """The leg in plain torch, over tensors that stand for the windows. It knows the row count beforehand."""
    (x, ids, weights), half, device = inputs[0], len(inputs), batch.rows.device
    slots = half, shape.tokens, shape.top_k
    token, slot = torch.arange(shape.tokens, device=device)[:, None], torch.arange(shape.top_k, device=device)
    window = torch.zeros(*slots, shape.hidden, device=device, dtype=batch.rows.dtype if name in LEGS[:2] else x.dtype)
    scales, table = torch.zeros(slots, device=device), torch.stack([tokens.ids for tokens in inputs])
    bounds, origins = torch.arange(held + 1, device=device), batch.origins[[0, 2, 3], :count].long().unbind()
    y, one = x.new_ones(count, shape.hidden), table.new_ones(())

    def dispatch() -> None:
        where, rows = (ids // held, token, slot), x[:, None]
        if shape.int8:
            rows, scales[where] = reference.quantize_rows(rows)
        window[where], table[where] = rows, ids % held

    def receive() -> tuple:
        keys, order = table.flatten().sort(stable=True)
        order = order[:count]
        row_scales = scales.flatten()[order] if shape.int8 else None
        return window.flatten(0, 2).index_select(0, order), row_scales, torch.searchsorted(keys, bounds)

    def reply() -> None:
        window[origins], table[origins] = y, one

    if name == "combine":
        return {
            "torch, in fp32": lambda: lambda: (window[0] * weights[..., None]).sum(1).bfloat16(),
            "torch.bmm": lambda: lambda: weights[:, None].bfloat16() @ window[0],
        }
    return {"torch": lambda: {"dispatch": dispatch, "receive": receive, "reply": reply}[name]}


def ffn_to_attention(shape: Shape, setting: Setting) -> Trial:
    """Every slot of one attention rank, in a random order."""
    device, sizes = setting.device, [1, shape.tokens, shape.top_k, shape.hidden]
    rows = shape.tokens * shape.top_k
    group = LocalRank(1, 2)  # alone, so that its peer's window is its own
    window = npu.open_window(group, 4 * rows + 512 + 2 * rows * shape.hidden, device=device)
    x, order = torch.randn(rows, shape.hidden, device=device).bfloat16(), torch.randperm(rows).to(device)
    ids = [each.int() for each in (0 * order, 0 * order, order // shape.top_k, order % shape.top_k)]
    count = torch.tensor([rows], device=device)
    flags, data = (each.flatten(0, 2) for each in reference.attention_window(window, sizes, x.dtype))

    def check(_: None) -> None:
        torch.testing.assert_close(data[order], x, rtol=0, atol=0)
        torch.testing.assert_close(flags, torch.ones_like(flags))

    return Trial(
        lambda: npu.npu_ffn_to_attention(x, ids[0], ids[1], ids[2], ids[3], count, group, 2, sizes[:3], sizes),
        check,
        {"torch": lambda: lambda: (data.index_copy_(0, order, x), flags.index_fill_(0, order, 1))},
        bytes_moved=2 * x.nbytes,
    )


def experts_matmul(groups: int, rows_each: int, n: int, k: int, dtype: torch.dtype, setting: Setting) -> Trial:
    device, rows = setting.device, groups * rows_each
    sizes = torch.randint(groups, (rows,), generator=torch.Generator().manual_seed(0)).bincount(minlength=groups)
    offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)]).to(device, torch.int32)
    shapes = (rows, k), (groups, n, k)
    if dtype == torch.int8:
        x, w = (torch.randint(-128, 128, shape, dtype=dtype, device=device) for shape in shapes)
        scales = [torch.rand(shape[:-1], device=device) / 64 for shape in shapes]
    else:
        (x, w), scales = (torch.randn(shape, dtype=dtype, device=device) for shape in shapes), []

    def check(y: torch.Tensor) -> None:
        want = reference.grouped_matmul(x, w, offsets, *scales)
        torch.testing.assert_close(y.double(), want, rtol=2**-7, atol=1e-4 * float(want.abs().max()))

    def in_bf16() -> Run:
        return functools.partial(torch._grouped_mm, x.bfloat16(), w.bfloat16().mT, offsets[1:].clone())

    moved = x.nbytes + int((sizes > 0).sum()) * w[0].nbytes + 2 * rows * n
    peers = {"torch._grouped_mm in bf16": in_bf16}
    return Trial(
        lambda: grouped_matmul(x, w, offsets, *scales), check, peers, bytes_moved=moved, flops=2 * rows * n * k
    )


def cases(tiny: bool) -> list[Case]:
    bind = functools.partial
    usual, *others = [2] if tiny else [128, 512, 1, 16]
    world = 2 if tiny else 8

    def shape(tokens: int, int8: bool = False) -> Shape:
        return Shape(tokens, int8, 64, 4, 2) if tiny else Shape(tokens, int8)

    def returns(tokens: int) -> Case:
        return Case(
            "npu_ffn_to_attention", str(shape(tokens)), bind(ffn_to_attention, shape(tokens)), key=tokens == usual
        )

    def trip(tokens: int, int8: bool, eager: bool = False) -> Case:
        name = f"round trip, {shape(tokens, int8)}" + ", eager" * eager
        build = bind(round_trip, shape(tokens, int8), eager)
        return Case("TokenExchange", name, build, min(world, 4), eager, key=tokens == usual and not eager)

    def legs(tokens: int, int8: bool) -> list[Case]:
        named = LEGS[:2] if int8 else LEGS  # results return in bf16 either way
        return [Case(name, str(shape(tokens, int8)), bind(leg, name, shape(tokens, int8), world)) for name in named]

    def matmuls(rows_each: int, n: int, k: int, key: bool = False) -> list[Case]:
        sizes = (2, rows_each, 32, 64) if tiny else (32, rows_each, n, k)
        name = "{} experts, {} rows each, N={} K={}, ".format(*sizes)
        dtypes = {"bf16": torch.bfloat16, "int8": torch.int8}
        return [
            Case("grouped_matmul", name + kind, bind(experts_matmul, *sizes, dtypes[kind]), key=key) for kind in dtypes
        ]

    found = [returns(usual), *legs(usual, False), *matmuls(16, 4096, 7168, True), trip(usual, False), trip(usual, True)]
    found += [*legs(usual, True), trip(usual, False, eager=True), *matmuls(512, 4096, 7168, True)]
    for tokens in others:
        found += [*legs(tokens, False), *legs(tokens, True), returns(tokens), trip(tokens, False), trip(tokens, True)]
    if not tiny:
        found += [trip(usual, True, eager=True), *matmuls(2, 4096, 7168), *matmuls(16, 7168, 2048)]
        found += matmuls(64, 4096, 7168)
    return found


if __name__ == "__main__":
    sys.exit(main("dispatch"))
