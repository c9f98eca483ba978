"""The token exchange, leg by leg on one device and as a round trip over ranks; and the experts' matmul."""

import functools
import random
import sys
from typing import Any

import torch

from triton_ascend_port import npu
from triton_ascend_port.dispatch import ExpertBatch, TokenExchange, grouped_matmul
from triton_ascend_port.reference import dispatch as reference
from triton_ascend_port.symmetric import LocalRank, run_local

from . import dispatch_peers as peers
from .cases import Case, Entry, Run, Setting, Trial, drawn, eagerly, everywhere, log_uniform, tenfold
from .token_loops import Shape, Tokens, exchange_for, native_steps, npu_steps, tokens_of, whole_round

LEGS = ("dispatch", "receive", "reply", "combine")


def _check_batch(batch: ExpertBatch, server: TokenExchange, shape: Shape) -> None:
    x, ids, _ = map(
        torch.stack, zip(*(tokens_of(shape, a, server.device) for a in server.attention_ranks), strict=True)
    )
    local, held = ids - int(server.local_experts[0]), len(server.local_experts)
    origins, offsets = reference.batch(torch.where(local < held, local, -1), held)
    rows = x[origins[:, 0], origins[:, 1]]
    if batch.scales is not None:
        rows, scales = reference.quantize_rows(rows)
        torch.testing.assert_close(batch.scales[: len(rows)], scales, rtol=0, atol=0)
    torch.testing.assert_close(batch.offsets.long(), offsets)
    torch.testing.assert_close(batch.rows[: len(rows)], rows, rtol=0, atol=0)


def _check_sum(y: torch.Tensor, tokens: Tokens, shape: Shape) -> None:
    rows = torch.ones_like(tokens.x) if shape.int8 else tokens.x
    want = reference.combine(rows[:, None].expand(-1, shape.top_k, -1), tokens.weights)
    torch.testing.assert_close(y, want, rtol=0, atol=0)


def round_trip(shape: Shape, with_peer: bool, setting: Setting) -> Trial:
    device, group = setting
    assert group is not None
    exchange, tokens = exchange_for(shape, group, device), tokens_of(shape, group.rank(), device)

    def check(result: Any) -> None:
        if exchange.worker is not None:
            _check_sum(result, tokens, shape)
        elif result is not None:  # the npu operators' batches are checked by the sums that they lead to
            _check_batch(result, exchange, shape)

    return Trial(
        whole_round(native_steps(shape, group, exchange)),
        check,
        {"all_to_all_single": lambda: peers.all_to_all_loop(shape, group, tokens)} if with_peer else {},
        # A slot is written by `receive`, read and written by `reply`, and read by `combine`; this is a rank's mean.
        bytes_moved=shape.tokens * shape.top_k * shape.hidden * (7 if shape.int8 else 8) // 2,
        others=lambda: [Entry("npu", "the four token operators", whole_round(npu_steps(shape, group, device)))],
    )


def leg(name: str, shape: Shape, world: int, setting: Setting) -> Trial:
    """One rank's leg, repeated with all ranks' windows on one device. A leg that uses up flags first sets them again,
    in a launch that is counted in its time, and is also timed alone."""
    device, half = setting.device, world // 2
    ranks: list[Any] = run_local(lambda group: exchange_for(shape, group, device), world, device)
    inputs = [tokens_of(shape, worker, device) for worker in range(half)]
    worker, server, mine = ranks[0], ranks[half], inputs[0]
    for rank, tokens in zip(ranks, inputs, strict=False):
        rank.dispatch(tokens.x, tokens.ids)
    destinations = torch.stack([tokens.ids for tokens in inputs]) // len(server.local_experts)
    count, batch = int((destinations == 0).sum()), server.receive()
    y = mine.x.new_ones(batch.rows.shape) if shape.int8 else batch.rows
    row_bytes = shape.hidden * batch.rows.element_size()
    flags = worker._window.buffer.local[: 4 * mine.ids.numel()].view(torch.int32)

    def reply() -> None:
        server._server.owed.add(batch.origins.untyped_storage())
        server.reply(y, batch)

    def finish_round(_: object = None) -> None:
        reply()
        for other in ranks[half + 1 :]:
            theirs = other.receive()
            other.reply(y if shape.int8 else theirs.rows, theirs)
        _check_sum(worker.combine(mine.weights), mine, shape)

    def free_inboxes() -> None:
        torch._foreach_zero_([rank._server.lookout.ready[0] for rank in ranks[half:]])

    def dispatch() -> None:
        worker._worker.in_flight[0] = None
        free_inboxes()
        worker.dispatch(mine.x, mine.ids)

    def receive() -> ExpertBatch:
        server._server.lookout.ready.fill_(1)
        return server.receive(count)

    def combine() -> torch.Tensor:
        worker._worker.in_flight[0] = shape.tokens
        flags.fill_(1)
        return worker.combine(mine.weights)

    rivals = peers.torch_leg(name, shape, inputs, batch, count, len(server.local_experts))
    if name == "dispatch":
        copies = sum(int((destinations[0] == rank).any(1).sum()) for rank in range(half))
        moved = mine.x.nbytes + copies * row_bytes
        return Trial(dispatch, lambda _: _check_batch(receive(), server, shape), rivals, {"flags": free_inboxes}, moved)
    if name == "receive":
        moved = (count + int((destinations == 0).any(2).sum())) * row_bytes
        parts = {"flags": lambda: server._server.lookout.ready.fill_(1)}
        return Trial(receive, lambda result: _check_batch(result, server, shape), rivals, parts, moved)
    if name == "reply":
        moved = 4 * count * shape.hidden
        return Trial(reply, finish_round, rivals, bytes_moved=moved)
    finish_round()
    moved = (shape.top_k + 1) * mine.x.nbytes
    return Trial(combine, lambda out: _check_sum(out, mine, shape), rivals, {"flags": lambda: flags.fill_(1)}, moved)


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
    run = functools.partial(grouped_matmul, x, w, offsets, *scales)
    return Trial(run, check, {"torch._grouped_mm in bf16": in_bf16}, bytes_moved=moved, flops=2 * rows * n * k)


def cases(tiny: bool, draw: random.Random) -> list[Case]:
    bind = functools.partial
    usual, *others = [2] if tiny else [128, 512, 1, 16]
    world = 2 if tiny else 8

    def shape(tokens: int, int8: bool = False) -> Shape:
        return Shape(tokens, int8, 64, 4, 2) if tiny else Shape(tokens, int8)

    def returns(shape: Shape, key: bool = False) -> Case:
        return Case("npu_ffn_to_attention", str(shape), bind(ffn_to_attention, shape), key=key, interface="npu")

    def trip(shape: Shape, with_peer: bool = False, key: bool = False) -> Case:
        build, facts = bind(round_trip, shape, with_peer), {"tokens": shape.tokens}
        return Case("TokenExchange", f"round trip, {shape}", build, min(world, 4), key=key, facts=facts)

    def legs(shape: Shape) -> list[Case]:
        named = LEGS[:2] if shape.int8 else LEGS  # results return in bf16 either way
        facts = {"kind": "leg", "tokens": shape.tokens}
        return [Case(name, str(shape), bind(leg, name, shape, world), facts=facts) for name in named]

    def matmuls(rows_each: int, n: int = 4096, k: int = 7168, groups: int = 32, key: bool = False) -> list[Case]:
        sizes = (2, rows_each, 32, 64) if tiny else (groups, rows_each, n, k)
        name = "{} experts, {} rows each, N={} K={}, ".format(*sizes)
        return [
            Case("grouped_matmul", name + kind, build, key=key, facts={"kind": kind, "rows_each": rows_each})
            for kind, dtype in {"bf16": torch.bfloat16, "int8": torch.int8}.items()
            for build in [bind(experts_matmul, *sizes, dtype)]
        ]

    plain, int8 = shape(usual), shape(usual, True)
    decode, prefill = matmuls(16, key=True), matmuls(160 if tiny else 512, key=True)
    found = [returns(plain, key=True), *legs(plain), *decode]
    found += [everywhere(trip(plain, key=True)), everywhere(trip(int8, key=True)), *legs(int8)]
    found += [eagerly(trip(plain, with_peer=True), host=None), everywhere(prefill[0]), prefill[1]]
    found += [eagerly(decode[0]), tenfold(decode[0], matmuls(160)[0]), tenfold(trip(plain), trip(shape(10 * usual)))]
    for tokens in others:
        found += [*legs(shape(tokens)), *legs(shape(tokens, True)), returns(shape(tokens))]
        found += [trip(shape(tokens)), trip(shape(tokens, True))]
    if not tiny:
        found += [eagerly(trip(each, with_peer=True), host=None) for each in (int8, shape(1))]
        found += [eagerly(decode[1], "int8"), *matmuls(2), *matmuls(16, 7168, 2048), *matmuls(64)]
        size = functools.partial(log_uniform, draw)
        for int8_rows in (False, True):
            one = Shape(size(1, 512), int8_rows, size(2048, 8192, 128), size(32, 256, 8), draw.randint(2, 8))
            found += drawn([trip(one), *matmuls(size(1, 512), size(1024, 8192, 64), size(1024, 8192, 64), size(4, 64))])
    return found


if __name__ == "__main__":
    from .sweep import main

    sys.exit(main("dispatch"))
