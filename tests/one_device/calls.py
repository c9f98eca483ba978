"""A call of each operator that needs no peer, through each interface and with each option object.

An entry draws its inputs for a batch of `n` and returns them with the call. Two draws for one `n` have the same shapes,
and other values, lengths, pages and slots. A call returns a tuple of all that it writes.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import triton_ascend_port as tap
from tests.sparse.problems import random_int8, random_sparse
from triton_ascend_port import npu

HEADS, KV_HEADS, DIM, PAGE, WIDTH = 2, 1, 32, 16, 2
CALLS = {}


def entry(draw):
    CALLS[draw.__name__] = draw
    return draw


def drawn(name, n, device):
    """The call, and a list of its arguments on `device`."""
    call, *args = CALLS[name](n)
    return call, tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), args)


def copied(args):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), args)


def tensors(args):
    return [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]


def assert_same(results, expected):
    assert not any(result.float().isnan().any() for result in expected)
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_device=False)


def halves(*shape):
    return torch.randn(shape).half()


def counts(n, most):
    return torch.randint(1, most + 1, (n,), dtype=torch.int32)


def starts(n, most):
    return torch.nn.functional.pad(counts(n, most), (1, 0)).cumsum(0).int()


def pages(n):
    return torch.randperm(n * WIDTH).int().view(n, WIDTH)


def slots(n):
    return torch.randperm(max(3 * PAGE, n))[:n].index_fill(0, torch.randint(n, (1,)), -1)


@entry
def quantize_per_token(n):
    return lambda x, smooth: tap.quantize_per_token(x, smooth), halves(n, 40), torch.rand(40)


@entry
def sparse_quant_matmul(n):
    def call(x, packed, x_scale, w_scale, bias):
        weight = tap.SparseWeight(packed, (24, 64))
        return (tap.sparse_quant_matmul(x, weight, x_scale, w_scale, bias),)

    packed = tap.SparseWeight.from_dense(random_sparse(24, 64)).packed
    return call, random_int8(n, 64), packed, torch.rand(n), torch.rand(24), torch.randn(24)


@entry
def dense_attention(n):
    def call(q, k, v, mask, bias, sinks):
        options = {"causal": True, "window": (6, 0), "softcap": 3.0, "scale": 0.2, "return_lse": True}
        return tap.fused_attention(q, k, v, mask=tap.Mask(mask, hides=True), bias=bias, sinks=sinks, **options)

    planes = torch.rand(n, 2 * n) < 0.2, torch.randn(n, 2 * n)
    return call, halves(1, n, HEADS, DIM), *(halves(1, 2 * n, KV_HEADS, DIM) for _ in "kv"), *planes, torch.randn(HEADS)


@entry
def paged_attention(n):
    def call(q, k, v, query_starts, kv_lens, table, out):
        lengths = tap.Lengths(query_starts, kv_lens, max_query_len=2)
        assert tap.fused_attention(q, k, v, causal=True, lengths=lengths, page_table=table, out=out) is out
        return (out,)

    caches = (halves(n * WIDTH, PAGE, KV_HEADS, DIM) for _ in "kv")
    q, out = halves(2 * n, HEADS, DIM), halves(2 * n, HEADS, DIM)
    return call, q, *caches, starts(n, 2), counts(n, WIDTH * PAGE), pages(n), out


@entry
def scheduled_attention(n):
    def call(q, k, v, kv_lens, table):
        schedule = tap.AttentionSchedule(tap.Lengths(kv_lens=kv_lens))
        for _ in range(2):
            q = tap.fused_attention(q, k, v, lengths=schedule, page_table=table)
        return (q,)

    caches = (halves(n * WIDTH, PAGE, KV_HEADS, DIM) for _ in "kv")
    return call, halves(n, 1, HEADS, DIM), *caches, counts(n, WIDTH * PAGE), pages(n)


@entry
def quantised_attention_after_a_prefix(n):
    def call(q, k, v, scale, kv_lens, table, prefix_pages, prefix_length, out_scale):
        return tap.fused_attention(
            q,
            tap.Quantized(k, scale),
            tap.Quantized(v, scale),
            lengths=tap.Lengths(kv_lens=kv_lens),
            page_table=table,
            prefix=tap.SharedPrefix(pages=prefix_pages, length=prefix_length),
            quantize_out=tap.OutputQuantization(out_scale),
            empty_rows=tap.EmptyRows(lse=0.0),
            return_lse=True,
        )

    caches = *(random_int8(n * WIDTH, PAGE, KV_HEADS, DIM) for _ in "kv"), torch.rand(1) / 50
    lengths = counts(n, WIDTH * PAGE), pages(n), pages(1)[0], counts(1, WIDTH * PAGE)
    return call, halves(n, 1, HEADS, DIM), *caches, *lengths, torch.rand(1) + 40


@entry
def latent_attention(n):
    def call(q, cache, query_starts, kv_starts):
        latent, lengths = cache[..., :DIM], tap.Lengths(query_starts, kv_starts=kv_starts)
        rope = q[..., DIM:], cache[..., DIM:]
        return (tap.fused_attention(q[..., :DIM], latent, latent, rope=rope, lengths=lengths),)

    return call, halves(2 * n, HEADS, DIM + 16), halves(9 * n, 1, DIM + 16), starts(n, 2), starts(n, 9)


@entry
def listed_attention(n):
    keys, values = ([halves(length, KV_HEADS, DIM) for length in (n, 2 * n + 1)] for _ in "kv")
    return lambda q, k, v: (tap.fused_attention(q, k, v),), halves(2, 1, HEADS, DIM), keys, values


@entry
def merge_attention(n):
    outs, lses = [halves(n, HEADS, DIM) for _ in range(2)], [torch.randn(HEADS, n) for _ in range(2)]
    return lambda outs, lses: tap.merge_attention(outs, lses), outs, lses


@entry
def append_kv(n):
    def call(k, v, k_cache, k_scale, v_cache, v_scale, slots):
        tap.append_kv(k, v, tap.Quantized(k_cache, k_scale), tap.Quantized(v_cache, v_scale), slots)
        return k_cache, k_scale, v_cache

    k_cache, v_cache = (random_int8(3, PAGE, HEADS, DIM) for _ in "kv")
    tokens = (halves(n, HEADS, DIM) for _ in "kv")
    return call, *tokens, k_cache, torch.rand(3, PAGE, HEADS, 1), v_cache, torch.rand(HEADS, DIM), slots(n)


@entry
def npu_dynamic_quant(n):
    return lambda x: npu.npu_dynamic_quant(x), halves(2, n, 40)


def _ascend_attention(query, key, value, ends, kv_lens, table):
    options = {"input_layout": "TND", "num_heads": HEADS, "num_key_value_heads": KV_HEADS, "block_size": PAGE}
    lengths = {"actual_seq_lengths": ends, "actual_seq_lengths_kv": kv_lens}
    return npu.npu_fused_infer_attention_score(
        query, key, value, block_table=table, scale=0.2, softmax_lse_flag=True, **lengths, **options
    )


@entry
def npu_attention(n):
    caches = (halves(n * WIDTH, PAGE, KV_HEADS * DIM) for _ in "kv")
    return _ascend_attention, halves(2 * n, HEADS, DIM), *caches, starts(n, 2)[1:], counts(n, WIDTH * PAGE), pages(n)


@entry
def npu_attention_on_host_lengths(n):
    caches = (halves(2 * WIDTH, PAGE, KV_HEADS * DIM) for _ in "kv")
    return _ascend_attention, halves(n, HEADS, DIM), *caches, [n - 1, n], [(n + 7) % 32, 2 * n % 32], pages(2)


@entry
def npu_attention_v2_out(n):
    def call(query, key, value, kv_lens, table, out, lse):
        options = {"input_layout": "BNSD", "num_query_heads": HEADS, "num_key_value_heads": KV_HEADS}
        options |= {"block_table": table, "block_size": PAGE, "return_softmax_lse": True}
        operator = npu.npu_fused_infer_attention_score_v2
        return operator.out(query, key, value, actual_seq_kvlen=kv_lens, out=[out, lse], **options)

    caches = (halves(n * WIDTH, KV_HEADS, PAGE, DIM) for _ in "kv")
    results = halves(n, HEADS, 1, DIM), torch.zeros(n, HEADS, 1, 1)
    return call, halves(n, HEADS, 1, DIM), *caches, counts(n, WIDTH * PAGE), pages(n), *results


@entry
def npu_scatter_pa_kv_cache(n):
    def call(key, value, key_cache, value_cache, slots):
        npu.npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slots)
        return key_cache, value_cache

    caches = (halves(3, HEADS * DIM // 16, PAGE, 16) for _ in "kv")
    return call, *(halves(n, HEADS, DIM) for _ in "kv"), *caches, slots(n)


@entry
def npu_attention_update(n):
    lses, outs = [torch.randn(n) for _ in range(2)], [halves(n, DIM) for _ in range(2)]
    return lambda outs, lses: npu.npu_attention_update(lses, outs, 1), outs, lses


FROM_THE_HOST = ("listed_attention", "npu_attention_on_host_lengths")
CAPTURABLE = [name for name in CALLS if name not in FROM_THE_HOST]
