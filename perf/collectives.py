"""The tensor-parallel collectives on Llama-3 70B's layers, and on the shapes that Ascend publishes.

Under torchrun a layer is split over the ranks that there are, so run it with 2, 4 and 8. Without torchrun the ranks
are threads on one GPU, which shows fixed costs and nothing about NVLink.
"""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import triton_ascend_port as tap
from triton_ascend_port.reference import collectives as reference
from triton_ascend_port.symmetric import Group, LocalRank

from . import collective_entries as entries
from . import collective_peers as peers
from .cases import Case, Setting, Trial, drawn, eagerly, everywhere, log_uniform, tenfold

HIDDEN, MLP, QKV = 8192, 28672, 10240
REDUCTIONS = ("matmul_all_reduce", "matmul_all_reduce_rms_norm", "matmul_reduce_scatter")
TOKENS = (4096, 16, 1024, 64, 16384, 1, 256)
ASCEND_GATHERS = (  # ranks, M, K, N
    *((2, 2048, 2048, 1024), (2, 4096, 4096, 2048), (2, 4096, 4096, 4096), (2, 8192, 4096, 4096)),
    *((4, 4096, 4096, 4096), (4, 8192, 4096, 4096), (8, 8192, 4096, 4096), (8, 16384, 4096, 4096)),
)


def cases(tiny: bool, draw: random.Random) -> list[Case]:
    hidden, mlp, qkv, large = (128, 256, 64, 136) if tiny else (HIDDEN, MLP, QKV, 4096)
    many = 2 if tiny else 4

    def gather(m: int, name: str, n: int, k: int = hidden, key: bool = False) -> Case:
        facts = {"kind": "dense", "M": m}
        return Case("all_gather_matmul", f"{name} M={m}", partial(_gather, m, k, n, True), 2, key=key, facts=facts)

    def reduce(op: str, m: int, name: str, k: int, n: int = hidden, key: bool = False) -> Case:
        facts = {"kind": "dense", "M": m}
        return Case(op, f"{name} M={m}", partial(_reduce, op, m, k, n, True), many, key=key, facts=facts)

    def bare(op: str, m: int, key: bool = False) -> Case:
        return Case(op, f"M={m}", partial(_without_matmul, op, m, hidden), many, key=key, facts={"M": m})

    def decoded(m: int, bits: int, k: int, key: bool = False) -> Case:
        name, facts = f"one GPU, int{bits} weights, M={m} K={k}", {"kind": f"int{bits}", "M": m}
        return Case("matmul_all_reduce", name, partial(_decoded, m, k, hidden, bits), key=key, facts=facts)

    def preset(m: int, n: int) -> Case:
        name, facts = f"one GPU, flags set, M={m} N={n}", {"kind": "flags set", "M": m}
        return Case("all_gather_matmul", name, partial(_preset, m, hidden, n), facts=facts)

    def sparse(op: str, m: int, n: int, k: int) -> Case:
        return Case(op, f"2:4 sparse M={m}", partial(_sparse, op, m, n, k), 2)

    def fused(m: int) -> list[Case]:
        return [gather(m, "gate_up", 2 * mlp), *(reduce(op, m, "down", mlp) for op in REDUCTIONS)]

    found = [
        preset(large, mlp // 4),
        decoded(16, 4, mlp // 2, key=True),
        decoded(16, 8, mlp // 2),
        everywhere(gather(large, "gate_up", 2 * mlp, key=True)),
        everywhere(reduce("matmul_all_reduce", large, "down", mlp, key=True)),
        everywhere(reduce("matmul_all_reduce_rms_norm", 8, "down", mlp, key=True)),
        everywhere(reduce("matmul_reduce_scatter", large, "down", mlp, key=True)),
        bare("all_reduce_rms_norm", 64, key=True),
        everywhere(sparse("all_gather_matmul", large, 2 * mlp, hidden)),
        everywhere(sparse("matmul_all_reduce", large, hidden, mlp)),
        *(eagerly(bare(op, 16)) for op in ("all_gather", "all_reduce")),
        eagerly(decoded(16, 4, mlp), "int4"),
    ]
    if tiny:
        return [*found, tenfold(bare("all_reduce", 2), bare("all_reduce", 20))]
    found += [*map(eagerly, fused(16)), eagerly(bare("all_reduce_rms_norm", 16))]
    found += [eagerly(sparse("all_gather_matmul", 16, 2 * mlp, hidden), "2:4")]
    found += [eagerly(sparse("matmul_all_reduce", 16, hidden, mlp), "2:4")]
    found += [preset(2048, mlp // 4), preset(4096, qkv // 8)]
    found += [everywhere(bare(op, 1024)) for op in ("all_reduce_rms_norm", "all_gather", "all_reduce")]
    found += [bare("all_reduce_rms_norm", m) for m in (1, 16, 4096)]
    found += [decoded(m, bits, k) for k in (mlp // 2, mlp // 8) for m in (1, 32) for bits in (4, 8)]
    found += [everywhere(reduce("matmul_all_reduce_rms_norm", large, "down", mlp))]
    found += map(tenfold, fused(2048), fused(20480))
    for op in REDUCTIONS:
        m, n, k = (log_uniform(draw, *limits) for limits in ((8, 8192, 8), (2048, 16384, 128), (2048, 16384, 128)))
        found += drawn([gather(m, f"N={n} K={k}", n, k), reduce(op, m, f"N={n} K={k}", k, n)])
    for m in TOKENS:
        even = max(m, 8)  # every rank needs a row
        found += [gather(even, "gate_up", 2 * mlp), gather(even, "qkv", qkv)]
        for name, k in (("down", mlp), ("o", hidden)):
            found += [reduce(op, even if op.endswith("scatter") else m, name, k) for op in REDUCTIONS]
    for ranks, m, k, n in ASCEND_GATHERS:
        found += [Case("all_gather_matmul", f"Ascend's {m}x{k}x{n}", partial(_gather, m, k, n, False), ranks)]
    build = partial(_reduce, "matmul_all_reduce", 5416, 6144, 1408, False)
    return [*found, Case("matmul_all_reduce", "Ascend's 5416x6144x1408", build, 8)]


def _gather(m: int, k: int, n: int, split: bool, setting: Setting) -> Trial:
    group, device = _prepared(setting), setting.device
    rank, world = group.rank(), group.size()
    whole, weight = _normal(0, device, m, k), _normal(1 + rank, device, n // world if split else n, k)
    x = whole.chunk(world)[rank]
    run = partial(tap.all_gather_matmul, x, weight, group)
    return Trial(
        run,
        lambda out: _assert_close(out, F.linear(whole, weight)),
        peers.of_gather(x, weight, group),
        _modes(run),
        weight.nbytes,
        2 * m * weight.numel(),
        partial(entries.of_dense, "all_gather_matmul", x, weight, (), group),
    )


def _reduce(op: str, m: int, k: int, n: int, split: bool, setting: Setting) -> Trial:
    group, device = _prepared(setting), setting.device
    rank, world = group.rank(), group.size()
    depth = k // world if split else k

    def operands(rank: int) -> tuple[torch.Tensor, torch.Tensor]:
        return _normal(2 * rank, device, m, depth), _normal(2 * rank + 1, device, n, depth) / depth**0.5

    x, weight = operands(rank)
    norm = (_normal(98, device, m, n), _normal(99, device, n)) if op.endswith("norm") else None

    def check(out: Any) -> None:
        total = reference.all_reduce([F.linear(*operands(each)) for each in range(world)])
        if norm:
            _assert_close(out[1], reference.add_rms_norm(total, *norm)[1])
        else:
            _assert_close(out, total.chunk(world)[rank] if op.endswith("scatter") else total)

    run = partial(getattr(tap, op), x, weight, *(norm or ()), group)
    rivals = peers.of_scatter(x, weight, group) if op.endswith("scatter") else peers.of_reduce(x, weight, norm, group)
    others = partial(entries.of_dense, op, x, weight, norm or (), group)
    return Trial(run, check, rivals, _modes(run), weight.nbytes, 2 * m * weight.numel(), others)


def _sparse(op: str, m: int, n: int, k: int, setting: Setting) -> Trial:
    """The whole layer is `[n, k]`. Its peers run in bf16."""
    group, device, gathers = _prepared(setting), setting.device, op == "all_gather_matmul"
    rank, world = group.rank(), group.size()
    m, n, k = (m // world, n // world, k) if gathers else (m, n, k // world)

    def operands(rank: int) -> tuple[torch.Tensor, torch.Tensor]:
        x, weight = _normal(2 * rank, device, m, k), _normal(2 * rank + 1, device, n, k)
        x[:, 0] = 127 / 8  # so that quantising it changes nothing
        return (8 * x).round(), tap.prune_2_4((8 * weight).round())

    x, dense = operands(rank)

    def check(out: torch.Tensor) -> None:
        if gathers:
            _assert_close(out, torch.cat([F.linear(operands(each)[0], dense) for each in range(world)]))
        else:
            _assert_close(out, reference.all_reduce([F.linear(*operands(each)) for each in range(world)]))

    weight = tap.SparseWeight.from_dense(dense.to(torch.int8))
    run = partial(getattr(tap, op), x.to(torch.int8), weight, group)
    rivals = peers.of_gather(x, dense, group) if gathers else peers.of_reduce(x, dense, None, group)
    flops = 2 * m * n * k * (world if gathers else 1)
    return Trial(
        run, check, rivals, _modes(run), weight.nbytes, flops, partial(entries.of_sparse, op, x, weight, group)
    )


def _without_matmul(op: str, m: int, n: int, setting: Setting) -> Trial:
    group, device = _prepared(setting), setting.device
    partials = _normal(0, device, group.size(), m, n)
    norm = (_normal(1, device, m, n), _normal(2, device, n)) if op.endswith("norm") else None
    x, gathers = partials[group.rank()], op == "all_gather"

    def check(out: Any) -> None:
        want = partials.flatten(0, 1) if gathers else reference.all_reduce(list(partials))
        _assert_close(*((out[1], reference.add_rms_norm(want, *norm)[1]) if norm else (out, want)))

    return Trial(
        partial(getattr(tap, op), x, *(norm or ()), group),
        check,
        peers.of_gather(x, None, group) if gathers else peers.of_reduce(x, None, norm, group),
        {"all_reduce alone": partial(tap.all_reduce, x, group)} if norm else {},
        bytes_moved=x.nbytes * (1 + group.size() if gathers else 4 if norm else 2),
    )


def _preset(m: int, k: int, n: int, setting: Setting) -> Trial:
    x, weight = _normal(0, setting.device, m, k), _normal(1, setting.device, n, k)
    run = partial(tap.all_gather_matmul, x, weight, LocalRank(0, 1))
    for _ in range(2):  # both halves of the window now hold x
        run()
    cublas = partial(F.linear, x, weight)
    check = lambda out: _assert_close(out, cublas())  # noqa: E731
    return Trial(partial(run, mode="compute"), check, {"cuBLAS": lambda: cublas}, flops=2 * m * n * k)


def _decoded(m: int, k: int, n: int, bits: int, setting: Setting) -> Trial:
    device, group_size = setting.device, 128 if bits == 4 else 0
    x, values = _normal(0, device, m, k), (3 * _normal(1, device, n, k)).clamp(-8, 7).to(torch.int8)
    scale = _normal(2, device, n, k // group_size if group_size else 1).abs()
    weight = tap.QuantizedWeight(tap.pack_int4(values) if bits == 4 else values, scale, group_size=group_size)
    cublas = partial(F.linear, x, reference.dequantize(values, scale, None, group_size, x.dtype))
    group = LocalRank(0, 1)
    return Trial(
        partial(tap.matmul_all_reduce, x, weight, group),
        lambda out: _assert_close(out, cublas()),
        {"bf16 cuBLAS": lambda: cublas},
        bytes_moved=weight.data.nbytes + scale.nbytes,
        others=partial(entries.of_quantized, x, weight, group),
    )


def _prepared(setting: Setting) -> Group:
    assert setting.group is not None
    tap.prepare(setting.group, device=setting.device)
    return setting.group


def _modes(run: Callable[..., Any]) -> dict[str, Callable[[], Any]]:
    return {mode: partial(run, mode=mode) for mode in ("compute", "communication", "serial")}


def _normal(seed: int, device: torch.device, *shape: int) -> torch.Tensor:
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=device)


def _assert_close(out: torch.Tensor, expected: torch.Tensor) -> None:
    """Within two steps of bf16 at the largest value, since cuBLAS adds in another order."""
    torch.testing.assert_close(out, expected, rtol=0, atol=float(expected.abs().max()) / 64)


if __name__ == "__main__":
    from .sweep import main

    sys.exit(main("collectives"))
