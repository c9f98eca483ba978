"""Times fused attention: ragged, paged, quantised, shared-prefix and MLA decode, mixed batches, and prefill."""

import functools
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import triton_ascend_port as tap
from triton_ascend_port.reference import attention as reference
from triton_ascend_port.runtime import cdiv

from . import attention_peers as peers
from .cases import Case, Setting, Trial
from .sweep import main

CACHES = {"bf16": torch.bfloat16, "int8": torch.int8, "fp8": torch.float8_e4m3fn, "int4": torch.int32}


@dataclass(frozen=True)
class Step:
    """One step of a serving engine over a paged cache."""

    kv_lens: tuple[int, ...]
    query_lens: tuple[int, ...] = ()  # by default one each
    cache: str = "bf16"
    prefix: int = 0
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    page_size: int = 16


def mla(kv_lens: tuple[int, ...], heads: int = 16) -> Step:
    return Step(kv_lens, heads=heads, kv_heads=1, dim=576, page_size=64)


def steps(tiny: bool = False) -> dict[str, Step]:
    if tiny:
        small = functools.partial(Step, heads=8, kv_heads=2)
        return {
            "paged decode": small((300, 300)),
            "mixed": small((200, 90, 30), (40, 1, 1)),
            "int4 decode": small((300, 20), cache="int4"),
            "shared prefix": small((20, 9), prefix=128),
            "MLA decode": mla((130, 70)),
        }
    uniform = [(1, 131072), (256, 1024), (1, 1024), (1, 16384), (8, 32768), (64, 2048), (256, 4096)]
    return {
        "paged decode, 32 x 8192": Step((8192,) * 32),
        "ragged decode, 65536 + 63 x 512": Step((65536,) + (512,) * 63),
        "mixed, 2 prefill chunks + 62 decodes": Step((8192, 512) + (4096,) * 62, (512, 512) + (1,) * 62),
        **{f"{cache} decode, 32 x 8192": Step((8192,) * 32, cache=cache) for cache in ("int8", "fp8", "int4")},
        "shared prefix, 8192 + 32 x 128": Step((128,) * 32, prefix=8192),
        "MLA decode, 16 heads, 64 x 4096": mla((4096,) * 64),
        **{f"paged decode, {batch} x {keys}": Step((keys,) * batch) for batch, keys in uniform},
        "MLA decode, 16 heads, 1 x 131072": mla((131072,)),
        "MLA decode, 64 heads, 64 x 4096": mla((4096,) * 64, heads=64),
    }


def _cache(step: Step, pages: int, device: torch.device) -> Tensor | tap.Quantized:
    shape, dtype = (pages, step.page_size, step.kv_heads, step.dim), CACHES[step.cache]
    if dtype.is_floating_point:
        data = torch.randn(shape, dtype=torch.bfloat16, device=device).to(dtype)
        return data if step.cache == "bf16" else tap.Quantized(data, torch.full((), 0.9, device=device))
    data = torch.randint(
        -128, 128, (*shape[:3], step.dim // (1 + (step.cache == "int4"))), dtype=torch.int8, device=device
    )
    scale = (torch.rand(shape[2:], device=device) + 0.5) / (64 if step.cache == "int8" else 4)
    return tap.Quantized(data.view(dtype), scale)


def _real(cache: Any) -> Tensor:
    return cache if isinstance(cache, Tensor) else reference.dequantize(cache.data, cache.scale).bfloat16()


def paged_trial(step: Step, setting: Setting) -> Trial:
    device, batch = setting.device, len(step.kv_lens)
    query_lens = step.query_lens or (1,) * batch
    starts = [0, *itertools.accumulate(query_lens)]
    shared = step.prefix // step.page_size
    counts = [cdiv(length, step.page_size) for length in step.kv_lens]
    prefix_pages, *own_pages = torch.randperm(shared + sum(counts), dtype=torch.int32).split([shared, *counts])
    table = torch.nn.utils.rnn.pad_sequence(own_pages, batch_first=True).to(device)
    prefix_pages = prefix_pages.to(device)

    q = torch.randn(starts[-1], step.heads, step.dim, dtype=torch.bfloat16, device=device)
    k: Any = _cache(step, shared + sum(counts), device)
    v: Any = k[..., :512] if step.dim == 576 else _cache(step, shared + sum(counts), device)
    query_starts, kv_lens = (torch.tensor(x, dtype=torch.int32, device=device) for x in (starts, step.kv_lens))
    lengths = tap.Lengths(query_starts, kv_lens)
    prefix = tap.SharedPrefix(pages=prefix_pages) if shared else None
    run = functools.partial(tap.fused_attention, q, k, v, causal=True, page_table=table, prefix=prefix)

    # What a library without prefixes or quantisation is given.
    whole_table = torch.cat([prefix_pages.expand(batch, -1), table], 1)
    whole_lens = [step.prefix + length for length in step.kv_lens]

    def plain() -> peers.Paged:
        return peers.Paged(q, _real(k), _real(v), whole_table, starts, whole_lens)

    def check(out: Tensor) -> None:
        inputs = plain()
        for b in {0, batch // 2, batch - 1}:
            keys, values = (reference.gather_pages(x, whole_table[b], whole_lens[b]) for x in (inputs.k, inputs.v))
            _check_last_rows(out[starts[b] : starts[b + 1]], q[starts[b] : starts[b + 1]], keys, values)

    rivals = {"cuDNN, gathered": peers.cudnn_padded, "FlashAttention-2, gathered": peers.varlen}
    rivals |= {"FlexAttention": peers.flex_paged, "FlashInfer": peers.flashinfer_paged}
    if step.cache != "bf16" or shared:
        rivals["ours, plain bf16"] = peers.ours_plain
    channels = step.dim * (1 if step.dim == 576 else 2)
    bits = 4 if step.cache == "int4" else 8 * CACHES[step.cache].itemsize
    pairs = sum(n * (keys - (n - 1) / 2) for n, keys in zip(query_lens, whole_lens, strict=True))
    return Trial(
        ours=functools.partial(run, lengths=tap.AttentionSchedule(lengths)),
        check=check,
        peers={name: functools.partial(lambda build: build(plain()), build) for name, build in rivals.items()},
        parts={"with its schedule": functools.partial(run, lengths=lengths)},
        bytes_moved=(step.prefix + sum(step.kv_lens)) * step.kv_heads * channels * bits // 8,
        flops=int(2 * pairs * step.heads * (step.dim + min(step.dim, 512))),
    )


def prefill_trial(tokens: int, heads: int, setting: Setting) -> Trial:
    q, k, v = (
        torch.randn(1, tokens, count, 128, dtype=torch.bfloat16, device=setting.device)
        for count in (heads, heads // 4, heads // 4)
    )

    def check(out: Tensor) -> None:
        for end in (tokens // 3, tokens):
            _check_last_rows(out[0, :end], q[0, :end], k[0, :end], v[0, :end])

    rivals = {"cuDNN": peers.cudnn_causal, "FlexAttention": peers.flex_causal, "FlashInfer": peers.flashinfer_causal}
    return Trial(
        ours=lambda: tap.fused_attention(q, k, v, causal=True),
        check=check,
        peers={name: functools.partial(build, q, k, v) for name, build in rivals.items()},
        bytes_moved=2 * (q.nbytes + k.nbytes),
        flops=2 * tokens * tokens * heads * 128,
    )


def _check_last_rows(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    expected, _ = reference.attention(q[-64:], k, v, causal=True)
    torch.testing.assert_close(out[-64:].float(), expected, atol=0.02 * float(expected.abs().max()), rtol=0)


def cases(tiny: bool) -> list[Case]:
    def case(name: str, build: Callable[..., Trial], *shape: Any) -> Case:
        return Case("fused_attention", name, functools.partial(build, *shape))

    paged = [case(name, paged_trial, step) for name, step in steps(tiny).items()]
    sizes = [96] if tiny else [8192, 2048, 32768, 4096, 16384]
    prefill = [case(f"causal prefill, {tokens}", prefill_trial, tokens, 4 if tiny else 32) for tokens in sizes]
    key = [replace(each, key=True) for each in (paged[0], prefill[0], *paged[1:8])]
    return [*key, *prefill[1:3], *paged[8:], *prefill[3:]]


if __name__ == "__main__":
    sys.exit(main("attention"))
