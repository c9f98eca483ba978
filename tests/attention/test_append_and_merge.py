import math

import pytest
import torch

import triton_ascend_port as tap
from triton_ascend_port.reference import attention as reference

from .batches import assert_near

STEPS = {torch.int8: 1 / 127, torch.float8_e4m3fn: 1 / 8, torch.int32: 1 / 7}  # as a share of the largest value
SCALES = {"tensor": (), "head": (3, 1), "channel": (3, 64), "token": (4, 16, 1, 1), "token and head": (4, 16, 3, 1)}


def empty_cache(form, dtype, device):
    dim = 8 if dtype == torch.int32 else 64
    if form == "split":
        return torch.zeros(4, 3, 2, 16, dim // 2, device=device).to(dtype).permute(0, 3, 1, 2, 4)
    if form == "heads first":
        return torch.zeros(4, 3, 16, dim, device=device).to(dtype).transpose(1, 2)
    return torch.zeros(4, 2, 16, 3, dim, device=device).to(dtype)[:, 0]  # keys and values share each page


@pytest.mark.parametrize("form", ["tokens first", "heads first", "split"])
def test_plain_writes_touch_only_their_slots(device, form):
    k, v = torch.randn(6, 2, 3, 64, device=device).half().unbind(1)
    caches = [empty_cache(form, torch.float16, device) for _ in "kv"]
    slots = torch.tensor([17, -1, 63, 0, -100], device=device)
    tap.append_kv(k, v, *caches, slots)
    for tokens, cache in zip((k, v), caches, strict=True):
        expected = torch.zeros(64, 3, 64, device=device).half()
        expected[[17, 63, 0]] = tokens[[0, 2, 3]]
        assert torch.equal(cache.reshape(64, 3, 64), expected)


@pytest.mark.parametrize("scales", SCALES)
@pytest.mark.parametrize(
    ("dtype", "form", "offsets"),
    [
        (torch.int8, "split", False),
        (torch.int8, "heads first", True),
        (torch.float8_e4m3fn, "tokens first", False),
        (torch.int32, "tokens first", True),
    ],
    ids=str,
)
def test_attention_reads_back_what_was_quantised(device, scales, dtype, form, offsets):
    tokens = torch.rand(2, 20, 3, 64, device=device).half() * 2 - 1
    tokens[:, 5] = 0
    unit = 1 / 400 if dtype.is_floating_point else STEPS[dtype]
    caches = []
    for _ in "kv":
        scale = (1.2 + torch.rand(SCALES[scales], device=device) / 4) * unit
        caches.append(
            tap.Quantized(empty_cache(form, dtype, device), scale, torch.rand_like(scale) if offsets else None)
        )
    table = torch.tensor([[3, 1]], device=device)
    tap.append_kv(*tokens, *caches, torch.cat([torch.arange(48, 64), torch.arange(16, 20)]).to(device))

    real = [reference.dequantize(cache.data.flatten(3), cache.scale, cache.offset) for cache in caches]
    real = torch.stack([reference.gather_pages(cache, table[0], 20) for cache in real])
    torch.testing.assert_close(real, tokens.float(), atol=STEPS[dtype] * (0.51 if "token" in scales else 0.73), rtol=0)
    q, lengths = torch.randn(1, 1, 6, 64, device=device).half(), tap.Lengths(kv_lens=torch.tensor([20], device=device))
    assert_near(tap.fused_attention(q, *caches, page_table=table, lengths=lengths)[0], q[0], *real)


@pytest.mark.interpreter
def test_a_slot_past_the_end_is_skipped_and_reported():
    room = torch.zeros(3, 16, 1, 32)
    with pytest.raises(tap.DeviceValueError, match=r"slots\[0\] is 32"):
        tap.append_kv(torch.ones(2, 1, 32), None, room[:2], None, torch.tensor([32, 31]))
    assert room.flatten(1).sum(1).tolist() == [0, 32, 0]


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        (torch.zeros(4, 16, 2, 32, dtype=torch.int8), r"pass Quantized\(k_cache, scale\)"),
        (torch.zeros(4, 16, 2, 32).half(), "k must be torch.float16 like k_cache, got torch.float32"),
        (torch.zeros(4, 2, 16, 32), r"k_cache is read as \[pages, page_size, heads, dim\]"),
        (torch.zeros(4, 16, 2, 32, device="meta"), "k_cache is on meta but slots is on cpu"),
    ],
    ids=["no scale", "dtype", "heads first", "two devices"],
)
def test_a_wrong_cache_is_refused(cache, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tap.append_kv(torch.ones(3, 2, 32), None, cache, None, torch.arange(3))


def test_an_lse_in_the_outputs_order_is_refused():
    with pytest.raises(ValueError, match=r"lses\[0\], \[heads, tokens\], must have shape \[2, 3\]"):
        tap.merge_attention([torch.ones(3, 2, 32)], [torch.ones(3, 2)])


def test_merging_chunks_gives_attention_over_all(device):
    q, k, v = (torch.randn(2, tokens, 3, 40, device=device).half() for tokens in (30, 90, 90))
    chunks = (slice(0, 50), slice(50, 50), slice(50, 90))
    outs, lses = zip(*(tap.fused_attention(q, k[:, c], v[:, c], return_lse=True) for c in chunks), strict=True)
    outs[1].fill_(math.nan)
    out, lse = tap.merge_attention(outs, lses)
    assert_near(out, q, k, v)
    torch.testing.assert_close(lse, reference.merge_attention(outs, lses)[1])
    torch.testing.assert_close(lse, reference.attention(q, k, v)[1])
    out, lse = tap.merge_attention(outs[1:2], lses[1:2])
    assert not out.any()
    assert (lse == -math.inf).all()
