"""The sparse matmul, its layer and its quantiser, beside cuSPARSELt, dense int8 and bf16."""

import functools
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F

import triton_ascend_port as tap
from triton_ascend_port import npu
from triton_ascend_port.reference import sparse as reference
from triton_ascend_port.runtime.timer import device_time

from .cases import Case, Entry, Run, Setting, Trial, drawn, eagerly, everywhere, fused, log_uniform, tenfold

# (N, K)
LLAMA_8B = {"8B gate+up": (28672, 4096), "8B down": (4096, 14336), "8B qkv": (6144, 4096), "8B out": (4096, 4096)}
LLAMA_70B = {"70B gate+up": (57344, 8192), "70B down": (8192, 28672), "70B qkv": (10240, 8192), "70B out": (8192, 8192)}
LAYERS = LLAMA_8B | LLAMA_70B
TOKENS = (1, 4096, 32, 256, 16, 8192, 128, 1024, 8, 2048, 64, 512)
# (M, N, K)
ASCEND = ((160, 5120, 20480), (6480, 15360, 5120), (64, 128, 512), (64, 256, 512))
ODD = ((3, 11008, 5000), (47, 3584, 18944), (777, 7000, 3333), (3001, 2304, 9216))


def cases(tiny: bool, draw: random.Random) -> list[Case]:
    size = functools.partial(log_uniform, draw)
    if tiny:
        decode, prefill = (_matmul_case("tiny", m, 64, 256, key=True) for m in (4, 40))
        small = eagerly(_linear_case("tiny", 2, 64, 256)), everywhere(_quantize_case(4, 256, key=True))
        odd = _matmul_case("tiny", size(1, 40), size(8, 64), size(64, 256, 4))
        return [everywhere(decode), prefill, *small, tenfold(decode, prefill), *drawn([odd])]

    def matmul(name: str, m: int, key: bool = False) -> Case:
        return _matmul_case(name, m, *LAYERS[name], key=key)

    def linear(name: str, m: int) -> Case:
        return _linear_case(name, m, *LAYERS[name])

    matmuls = [matmul(name, m) for group in (LLAMA_8B, LLAMA_70B) for m in TOKENS for name in group]
    return [
        matmul("8B gate+up", 1, key=True),
        matmul("8B gate+up", 4096, key=True),
        *(matmul(*each, key=True) for each in (("8B down", 32), ("8B down", 16), ("8B out", 256))),
        everywhere(_quantize_case(4096, 4096, key=True)),
        eagerly(linear("8B out", 1)),
        *matmuls[:20],
        everywhere(linear("8B gate+up", 1)),
        everywhere(linear("8B gate+up", 4096)),
        eagerly(matmul("8B out", 1)),
        eagerly(matmul("8B down", 32), "32 tokens"),
        eagerly(_quantize_case(1, 4096)),
        tenfold(matmul("8B out", 2048), matmul("8B out", 20480)),
        tenfold(_quantize_case(4096, 4096), _quantize_case(40960, 4096)),
        *drawn(_matmul_case("any", size(1, 8192), size(1024, 32768, 8), size(1024, 32768, 8)) for _ in range(6)),
        *drawn([_quantize_case(size(1, 8192), size(1024, 32768))]),
        *(_matmul_case("Ascend", *shape) for shape in ASCEND),
        *(replace(_matmul_case("odd", *shape), tunable=False) for shape in ODD),
        *(replace(eagerly(linear(name, m), None), everywhere=False) for m in (32, 8) for name in LLAMA_8B),
        *matmuls[20:],
        *(_quantize_case(m, k) for m, k in ((1, 4096), (32, 14336), (8192, 28672))),
    ]


def _matmul_case(name: str, m: int, n: int, k: int, key: bool = False) -> Case:
    def build(setting: Setting) -> Trial:
        dense, weight, w_scale, bias = _layer(n, k, setting.device)
        x = torch.randint(-128, 128, (m, k), dtype=torch.int8, device=setting.device)
        x_scale = torch.rand(m, device=setting.device) / 64 + 0.01

        def check(y: torch.Tensor) -> None:
            rows = _sample(m)
            _assert_close(y[rows], reference.sparse_quant_matmul(x[rows], dense, x_scale[rows], w_scale, bias))

        return Trial(
            ours=lambda: tap.sparse_quant_matmul(x, weight, x_scale, w_scale, bias),
            check=check,
            peers={
                "cuSPARSELt + scale": lambda: _cusparselt(x, dense, x_scale, w_scale, bias),
                "dense int8 + scale": lambda: _dense_int8(x, dense, x_scale, w_scale, bias),
                "bf16": lambda: functools.partial(F.linear, x.bfloat16(), dense.bfloat16(), bias),
            },
            bytes_moved=weight.nbytes + m * k + 2 * m * n,
            flops=2 * m * n * k,
        )

    return Case("sparse_quant_matmul", f"{name} M={m} N={n} K={k}", build, key=key, facts={"M": m, "N": n, "K": k})


def _linear_case(name: str, m: int, n: int, k: int) -> Case:
    def build(setting: Setting) -> Trial:
        dense, weight, w_scale, bias = _layer(n, k, setting.device)
        layer = tap.nn.SparseLinear.from_quantized(weight, w_scale, bias)
        x = torch.randn(m, k, dtype=torch.bfloat16, device=setting.device)

        def semi_structured() -> Run:
            """In bf16, which needs no quantising or scaling and so is torch's quickest on the host."""
            return functools.partial(F.linear, x, torch.sparse.to_sparse_semi_structured(dense.bfloat16()), bias)

        def others() -> Iterator[Entry]:
            def by_hand(quantize: Callable) -> torch.Tensor:
                x_int8, x_scale = quantize(x)
                return tap.sparse_quant_matmul(x_int8, weight, x_scale, w_scale, bias)

            yield Entry("tap", "quantize_per_token + sparse_quant_matmul", lambda: by_hand(tap.quantize_per_token))
            yield Entry("npu", "npu_dynamic_quant + sparse_quant_matmul", lambda: by_hand(npu.npu_dynamic_quant))

        peers: dict[str, Callable[[], Run]] = {"torch semi-structured": semi_structured}
        bf16 = functools.partial(F.linear, x, dense.bfloat16(), bias)
        return Trial(
            ours=lambda: layer(x),
            check=lambda y: _assert_close(y, reference.sparse_linear(x, dense, w_scale, bias)),
            peers=peers | {"bf16": lambda: bf16},
            bytes_moved=weight.nbytes + 2 * m * (k + n),
            flops=2 * m * n * k,
            others=others,
        )

    return Case("SparseLinear", f"{name} M={m} N={n} K={k}", build, interface="nn", facts={"M": m})


def _quantize_case(m: int, k: int, key: bool = False) -> Case:
    def build(setting: Setting) -> Trial:
        x = torch.randn(m, k, dtype=torch.bfloat16, device=setting.device)
        return Trial(
            ours=lambda: tap.quantize_per_token(x),
            check=lambda result: torch.testing.assert_close(result, reference.quantize_per_token(x), rtol=0, atol=0),
            peers={"torch, compiled": lambda: functools.partial(fused(reference.quantize_per_token, x.device), x)},
            bytes_moved=3 * m * k,
            others=lambda: [Entry("npu", "npu_dynamic_quant", lambda: npu.npu_dynamic_quant(x))],
        )

    return Case("quantize_per_token", f"M={m} K={k}", build, key=key)


def _layer(n: int, k: int, device: torch.device) -> tuple[torch.Tensor, tap.SparseWeight, torch.Tensor, torch.Tensor]:
    dense = tap.prune_2_4(torch.randint(-128, 128, (n, k), dtype=torch.int8, device=device))
    w_scale = (torch.rand(n, device=device) + 0.5) / (128 * k**0.5)
    return dense, tap.SparseWeight.from_dense(dense), w_scale, torch.randn(n, dtype=torch.bfloat16, device=device)


def _sample(m: int) -> slice:
    """About 256 rows that touch every tile, so that the float64 reference stays quick."""
    return slice((m - 1) % (step := m // 256 | 1), None, step)


def _assert_close(y: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(y, expected, rtol=2**-7, atol=1e-6)  # one step of bf16, for a fused multiply-add


def _padded(matrix: torch.Tensor, rows: int) -> torch.Tensor:
    """The peers refuse unaligned shapes. Their padding is not timed."""
    return F.pad(matrix, (0, -matrix.shape[1] % 32, 0, -matrix.shape[0] % rows))


def _dense_int8(
    x: torch.Tensor, dense: torch.Tensor, x_scale: torch.Tensor, w_scale: torch.Tensor, bias: torch.Tensor
) -> Run:
    m, n, left, right = len(x), len(dense), _padded(x, 32), _padded(dense, 32).T
    scale = fused(lambda sums: (sums[:m, :n] * w_scale * x_scale[:, None] + bias).bfloat16(), x.device)
    return lambda: scale(torch._int_mm(left, right))


def _cusparselt(
    x: torch.Tensor, dense: torch.Tensor, x_scale: torch.Tensor, w_scale: torch.Tensor, bias: torch.Tensor
) -> Run:
    """It takes a scale for each channel but none for each token, so that and the bias need a second pass."""
    m, n = len(x), len(dense)
    operands = torch._cslt_compress(_padded(dense, 32)), _padded(x, 16).T
    arguments = *operands, None, F.pad(w_scale, (0, -n % 32)), torch.bfloat16, True
    searched = torch._C._cusparselt.mm_search(*arguments)[:3]  # type: ignore[attr-defined]
    # Its own search times a warm cache, so the default gets a chance too.
    products = [functools.partial(torch._cslt_sparse_mm, *arguments, *choice) for choice in (searched, ())]
    product = min(products, key=lambda run: device_time(run, x.device).median)
    scale = fused(lambda y: (y[:m, :n] * x_scale[:, None] + bias).bfloat16(), x.device)
    return lambda: scale(product())


if __name__ == "__main__":
    from .sweep import main

    sys.exit(main("sparse"))
