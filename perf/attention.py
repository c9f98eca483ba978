"""Times fused attention: ragged, paged, quantised, shared-prefix and MLA decode, mixed batches, and prefill.

Also the cache write and the merge that go with it.
"""

import functools
import itertools
import random
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import triton_ascend_port as tap
from triton_ascend_port import npu
from triton_ascend_port.reference import attention as reference
from triton_ascend_port.runtime import cdiv

from . import attention_entries as entries
from . import attention_peers as peers
from .cases import Case, Entry, Setting, Trial, drawn, eagerly, everywhere, fused, log_uniform, tenfold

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
    reuses_schedule: bool = True


def mla(kv_lens: tuple[int, ...], heads: int = 16) -> Step:
    return Step(kv_lens, heads=heads, kv_heads=1, dim=576, page_size=64)


def steps(tiny: bool = False) -> dict[str, Step]:
    if tiny:
        small = functools.partial(Step, heads=8, kv_heads=2)
        return {
            "paged decode": small((150, 150)),
            "mixed": small((100, 30), (40, 1)),
            "int4 decode": small((70, 20), cache="int4"),
            "shared prefix": small((20, 9), prefix=128),
            "MLA decode": mla((70, 9)),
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
        ours=functools.partial(run, lengths=tap.AttentionSchedule(lengths) if step.reuses_schedule else lengths),
        check=check,
        peers={name: functools.partial(lambda build: build(plain()), build) for name, build in rivals.items()},
        parts={"with its schedule": functools.partial(run, lengths=lengths)} if step.reuses_schedule else {},
        bytes_moved=(step.prefix + sum(step.kv_lens)) * step.kv_heads * channels * bits // 8,
        flops=int(2 * pairs * step.heads * (step.dim + min(step.dim, 512))),
        others=lambda: (
            entries.of_paged(q, k, v, table, starts, step.kv_lens, prefix_pages) if step.reuses_schedule else ()
        ),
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
        others=functools.partial(entries.of_prefill, q, k, v),
    )


def append_trial(tokens: int, cache: str, setting: Setting) -> Trial:
    """Into a bf16 cache, or an int8 one with a scale for each token."""
    device, shape = setting.device, (cdiv(4 * tokens, 16), 16, 8, 128)
    k, v = torch.randn(2, tokens, *shape[2:], dtype=torch.bfloat16, device=device)
    slots = torch.randperm(4 * tokens)[:tokens].to(device)
    data, scales = (
        torch.zeros(2, *shape, dtype=CACHES[cache], device=device),
        torch.zeros(2, *shape[:3], 1, device=device),
    )
    caches: Any = data.unbind() if cache == "bf16" else tuple(map(tap.Quantized, data, scales))
    operands = k, v, caches[0], caches[1], slots
    flat = data.flatten(1, 2).unbind()

    def check(_: None) -> None:
        for written, new in zip(caches, (k, v), strict=True):
            torch.testing.assert_close(
                _real(written).flatten(0, 1)[slots], new, rtol=0, atol=0.0 if cache == "bf16" else 0.05
            )
        data.zero_()  # for the next interface's check

    def in_torch() -> None:
        for target, new in zip(flat, (k, v), strict=True):
            target.index_copy_(0, slots, new)

    scatter = functools.partial(npu.npu_scatter_pa_kv_cache, *operands, cache_mode="Norm")
    return Trial(
        functools.partial(tap.append_kv, *operands),
        check,
        {"torch": lambda: in_torch} if cache == "bf16" else {},
        bytes_moved=2 * k.numel() * (2 + data.itemsize),
        others=lambda: [Entry("npu", "npu_scatter_pa_kv_cache", scatter)] if cache == "bf16" else [],
    )


def merge_trial(tokens: int, setting: Setting) -> Trial:
    outs = [torch.randn(tokens, 32, 128, dtype=torch.bfloat16, device=setting.device) for _ in range(2)]
    lses = [torch.randn(32, tokens, device=setting.device) for _ in outs]

    def check(result: Any) -> None:
        expected = reference.merge_attention(outs, lses)[0]
        torch.testing.assert_close(result[0].float().view_as(expected), expected, rtol=2**-7, atol=1e-4)

    def others() -> list[Entry]:
        parts = [lse.T.flatten() for lse in lses], [out.flatten(0, 1) for out in outs]
        return [Entry("npu", "npu_attention_update", functools.partial(npu.npu_attention_update, *parts, 1))]

    def in_torch() -> tuple[Tensor, Tensor]:
        out, lse = reference.merge_attention(outs, lses)
        return out.bfloat16(), lse

    return Trial(
        lambda: tap.merge_attention(outs, lses),
        check,
        {"torch, compiled": lambda: fused(in_torch, setting.device)},
        bytes_moved=3 * (outs[0].nbytes + lses[0].nbytes),
        others=others,
    )


def _check_last_rows(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    expected, _ = reference.attention(q[-64:], k, v, causal=True)
    torch.testing.assert_close(out[-64:].float(), expected, atol=0.02 * float(expected.abs().max()), rtol=0)


def cases(tiny: bool, draw: random.Random) -> list[Case]:
    def paged(name: str, step: Step) -> Case:
        facts = {"kind": name.partition(",")[0], "heads": step.heads}
        return Case("fused_attention", name, functools.partial(paged_trial, step), facts=facts)

    def prefill(tokens: int) -> Case:
        build, facts = (
            functools.partial(prefill_trial, tokens, 4 if tiny else 32),
            {"kind": "prefill", "tokens": tokens},
        )
        return Case("fused_attention", f"causal prefill, {tokens}", build, facts=facts)

    def append(tokens: int, cache: str = "bf16") -> Case:
        return Case("append_kv", f"{tokens} tokens, {cache}", functools.partial(append_trial, tokens, cache))

    def merge(tokens: int) -> Case:
        return Case("merge_attention", f"2 parts of {tokens} tokens", functools.partial(merge_trial, tokens))

    named = [paged(*each) for each in steps(tiny).items()]
    key = [replace(each, key=True, everywhere=True) for each in (named[0], prefill(96 if tiny else 8192), *named[1:8])]
    if tiny:
        usual, large = (paged(f"paged decode, 1 x {n}", Step((n,), heads=8, kv_heads=2)) for n in (30, 300))
        return [
            *key,
            eagerly(usual),
            everywhere(append(3)),
            append(3, "int8"),
            everywhere(merge(2)),
            tenfold(usual, large),
        ]

    def decode(batch: int, keys: int, cache: str = "bf16") -> Case:
        kind = "paged" if cache == "bf16" else cache
        return paged(f"{kind} decode, {batch} x {keys}", Step((keys,) * batch, cache=cache))

    def any_step() -> Case:
        size = functools.partial(log_uniform, draw)
        kv_lens, kv_heads = tuple(size(64, 16384) for _ in range(size(1, 128))), 2 ** draw.randint(0, 3)
        heads, dim, cache = (
            kv_heads * draw.randint(1, 8),
            draw.choice([64, 96, 128, 256]),
            draw.choice(["bf16", "int8"]),
        )
        name = f"{cache}, {sum(kv_lens)} keys in {len(kv_lens)}, {heads}/{kv_heads} x {dim}"
        return paged(name, Step(kv_lens, cache=cache, heads=heads, kv_heads=kv_heads, dim=dim))

    small = (1024,) * 8
    return [
        *key,
        prefill(2048),
        prefill(32768),
        *named[8:],
        eagerly(decode(8, 1024)),
        eagerly(paged("new schedule, 8 x 1024", Step(small, reuses_schedule=False)), "new schedule"),
        eagerly(paged("mixed, 64 + 7 x 1", Step(small, (64,) + (1,) * 7)), "mixed batch"),
        eagerly(decode(8, 1024, "int8"), "int8 cache"),
        eagerly(paged("shared prefix, 1024 + 8 x 128", Step((128,) * 8, prefix=1024)), "shared prefix"),
        eagerly(paged("MLA decode, 16 heads, 8 x 1024", mla(small)), "MLA"),
        eagerly(prefill(128), "prefill"),
        eagerly(append(8)),
        eagerly(append(8, "int8"), "int8 cache"),
        eagerly(merge(8)),
        *map(everywhere, (append(8192), append(8192, "int8"), merge(8192))),
        tenfold(decode(8, 8192), decode(8, 81920)),
        tenfold(prefill(2048), prefill(20480)),
        tenfold(append(8192), append(81920)),
        tenfold(merge(2048), merge(20480)),
        *drawn([*(any_step() for _ in range(4)), prefill(log_uniform(draw, 500, 20000))]),
        prefill(4096),
        prefill(16384),
    ]


if __name__ == "__main__":
    from .sweep import main

    sys.exit(main("attention"))
