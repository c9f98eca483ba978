"""The tensor-parallel collectives on Llama-3 70B's layers, and on the shapes that Ascend publishes.

Under torchrun a layer is split over the ranks that there are, so run it with 2, 4 and 8. Without torchrun the ranks
are threads on one GPU, which shows fixed costs and nothing about NVLink.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import triton_ascend_port as tap
from triton_ascend_port.reference import collectives as reference
from triton_ascend_port.symmetric import Group, LocalRank

from . import collective_peers as peers
from .cases import Case, Setting, Trial
from .sweep import main

HIDDEN, MLP, QKV = 8192, 28672, 10240
TOKENS = (4096, 16, 1024, 64, 16384, 1, 256)
ASCEND_GATHERS = (  # ranks, M, K, N
    *((2, 2048, 2048, 1024), (2, 4096, 4096, 2048), (2, 4096, 4096, 4096), (2, 8192, 4096, 4096)),
    *((4, 4096, 4096, 4096), (4, 8192, 4096, 4096), (8, 8192, 4096, 4096), (8, 16384, 4096, 4096)),
)


def cases(tiny: bool) -> list[Case]:
    hidden, mlp, qkv, large = (128, 256, 64, 136) if tiny else (HIDDEN, MLP, QKV, 4096)

    def gather(m: int, name: str, n: int, key: bool = False) -> Case:
        return Case("all_gather_matmul", f"{name} M={m}", partial(_gather, m, hidden, n, True), 2, key=key)

    def reduce(op: str, m: int, name: str, k: int, key: bool = False) -> Case:
        return Case(op, f"{name} M={m}", partial(_reduce, op, m, k, hidden, True), 4, key=key)

    def norm(m: int, key: bool = False) -> Case:
        return Case("all_reduce_rms_norm", f"M={m}", partial(_norm, m, hidden), 4, key=key)

    def decoded(m: int, bits: int, k: int, key: bool = False) -> Case:
        name = f"one GPU, int{bits} weights, M={m} K={k}"
        return Case("matmul_all_reduce", name, partial(_decoded, m, k, hidden, bits), key=key)

    def preset(m: int, n: int) -> Case:
        return Case("all_gather_matmul", f"one GPU, flags set, M={m} N={n}", partial(_preset, m, hidden, n))

    def sparse(op: str, n: int, k: int) -> Case:
        return Case(op, f"2:4 sparse M={large}", partial(_sparse, op, large, n, k), 2)

    found = [
        preset(large, mlp // 4),
        decoded(16, 4, mlp // 2, key=True),
        decoded(16, 8, mlp // 2),
        gather(large, "gate_up", 2 * mlp, key=True),
        reduce("matmul_all_reduce", large, "down", mlp, key=True),
        reduce("matmul_all_reduce_rms_norm", 8, "down", mlp, key=True),
        reduce("matmul_reduce_scatter", large, "down", mlp, key=True),
        norm(64, key=True),
        sparse("all_gather_matmul", 2 * mlp, hidden),
        sparse("matmul_all_reduce", hidden, mlp),
    ]
    if not tiny:
        found += [preset(2048, mlp // 4), preset(4096, qkv // 8), norm(1024), norm(1), norm(16), norm(4096)]
        found += [decoded(m, bits, k) for k in (mlp // 2, mlp // 8) for m in (1, 32) for bits in (4, 8)]
        for m in TOKENS:
            even = max(m, 8)  # every rank needs a row
            found += [gather(even, "gate_up", 2 * mlp), gather(even, "qkv", qkv)]
            for name, k in (("down", mlp), ("o", hidden)):
                found += [reduce("matmul_all_reduce", m, name, k), reduce("matmul_all_reduce_rms_norm", m, name, k)]
                found += [reduce("matmul_reduce_scatter", even, name, k)]
        for ranks, m, k, n in ASCEND_GATHERS:
            build = partial(_gather, m, k, n, False)
            found += [Case("all_gather_matmul", f"Ascend's {m}x{k}x{n}", build, ranks)]
        build = partial(_reduce, "matmul_all_reduce", 5416, 6144, 1408, False)
        found += [Case("matmul_all_reduce", "Ascend's 5416x6144x1408", build, 8)]
    unique: dict[tuple[str, str], Case] = {}
    for case in found:
        unique.setdefault((case.op, case.name), case)
    return list(unique.values())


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
        flops=2 * m * weight.numel(),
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
    return Trial(run, check, rivals, _modes(run), weight.nbytes, 2 * m * weight.numel())


def _sparse(op: str, m: int, n: int, k: int, setting: Setting) -> Trial:
    """The whole layer is `[n, k]`. Its peers run in bf16."""
    group, device, gathers = _prepared(setting), setting.device, op == "all_gather_matmul"
    rank, world = group.rank(), group.size()
    m, n, k = (m // world, n // world, k) if gathers else (m, n, k // world)

    def operands(rank: int) -> tuple[torch.Tensor, torch.Tensor]:
        x, weight = _normal(2 * rank, device, m, k), _normal(2 * rank + 1, device, n, k)
        return (8 * x).round(), tap.prune_2_4((8 * weight).round())

    x, dense = operands(rank)

    def check(out: torch.Tensor) -> None:
        if gathers:
            _assert_close(out, torch.cat([F.linear(operands(each)[0], dense) for each in range(world)]))
        else:
            _assert_close(out, reference.all_reduce([F.linear(*operands(each)) for each in range(world)]))

    run = partial(getattr(tap, op), x.to(torch.int8), tap.SparseWeight.from_dense(dense.to(torch.int8)), group)
    rivals = peers.of_gather(x, dense, group) if gathers else peers.of_reduce(x, dense, None, group)
    return Trial(run, check, rivals, _modes(run))


def _norm(m: int, n: int, setting: Setting) -> Trial:
    group, device = _prepared(setting), setting.device
    partials, norm = _normal(0, device, group.size(), m, n), (_normal(1, device, m, n), _normal(2, device, n))
    x = partials[group.rank()]
    return Trial(
        partial(tap.all_reduce_rms_norm, x, *norm, group),
        lambda out: _assert_close(out[1], reference.add_rms_norm(reference.all_reduce(list(partials)), *norm)[1]),
        peers.of_reduce(x, None, norm, group),
        {"all_reduce alone": partial(tap.all_reduce, x, group)},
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
    return Trial(
        partial(tap.matmul_all_reduce, x, weight, LocalRank(0, 1)),
        lambda out: _assert_close(out, cublas()),
        {"bf16 cuBLAS": lambda: cublas},
        bytes_moved=weight.data.nbytes + scale.nbytes,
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
    sys.exit(main("collectives"))
