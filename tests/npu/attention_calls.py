"""Draws calls of Ascend's attention operator, each with the result that its documented behaviour requires.

A call starts as one plain tensor for each sequence. The expected result comes from those, and the arguments are
encoded from them separately, with NaN wherever the operator must not read. Nothing here uses the translation layer.
"""

import itertools
import math
import random

import torch

from triton_ascend_port.reference.attention import attention

DENSE = ("BSH", "BSND", "BNSD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "NSD")
PACKED = ("TND", "TND_NTD", "NTD", "NTD_TND")
FP8 = torch.float8_e4m3fn
V2_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
    "quant_scale2": "quant_scale_out",
    "quant_offset2": "quant_offset_out",
    **{
        f"{side}_antiquant_{what}": f"dequant_{what}_{side}"
        for side in ("key", "value")
        for what in ("scale", "offset")
    },
    **{f"{side}_antiquant_mode": f"{side}_quant_mode" for side in ("key", "value")},
}


def arranged(x, layout):
    """`[B, S, N, D]`, with B = 1 for a layout that has none, in an Ascend layout."""
    if layout == "BSH":
        return x.flatten(2)
    axes = layout.replace("T", "S")
    return torch.einsum(f"BSND->{axes}", x) if "B" in axes else torch.einsum(f"SND->{axes}", x[0])


def encoded(x, storage):
    if storage == "int4":
        nibbles = (x.nan_to_num(7).long() & 15).unflatten(-1, (-1, 8))
        return (nibbles << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)
    return (x.nan_to_num(127) if storage == torch.int8 else x).to(storage)


class Drawn:
    """`Drawn(seed, layout="TND")` fixes some choices and draws the rest. `chosen` lists them all."""

    def __init__(self, seed, **fixed):
        self.rng, self.fixed, self.chosen = random.Random(seed), fixed, {}
        torch.manual_seed(seed)
        self.kwargs = {}
        self.draw_shapes()
        self.draw_tensors()
        self.draw_visibility()
        self.expect()
        if self.v2:
            self.kwargs = {V2_NAMES.get(name, name): value for name, value in self.kwargs.items()}

    def pick(self, name, *choices):
        self.chosen[name] = self.fixed.get(name, self.rng.choice(choices))
        return self.chosen[name]

    def maybe(self, name, allowed=True, odds=3):
        return self.pick(name, allowed, *[False] * (odds - 1))

    def draw_shapes(self):
        pick, maybe, rng = self.pick, self.maybe, self.rng
        self.v2 = maybe("v2", odds=2)
        self.layout = pick("layout", *DENSE, *PACKED, *PACKED)
        self.packed = self.layout in PACKED
        self.dtype = pick("dtype", torch.float16, torch.bfloat16)
        self.batch = 1 if self.layout == "NSD" else pick("batch", 1, 2, 3)
        self.kv_heads = pick("kv_heads", 1, 2)
        self.heads = self.kv_heads * pick("group", 1, 3, 4)
        self.dim, self.value_dim = pick("dims", (32, 32), (64, 64), (64, 32), (96, 64), (128, 128), (192, 128))
        self.form = pick("form", None, None, None, "BnBsH", "BnNBsD", "NZ")
        self.storage = pick("storage", self.dtype, self.dtype, torch.int8, FP8, *["int4"] * (self.form != "NZ"))
        self.rope = maybe("rope", odds=5)
        self.quantized_query = maybe("quantized_query", self.v2 and self.storage in (torch.int8, FP8))
        self.mode = pick("mode", None, 0, 1, 2, 3, 4, 9)
        self.prefix = (
            rng.choice([0, 5, 70]) if maybe("prefix", not (self.v2 or self.rope or self.mode == 9), 2) else None
        )
        plain = not (self.packed or self.form)
        self.listed = maybe("listed", plain and self.batch > 1, 4)
        self.padded = maybe("padded", plain and not (self.v2 or self.listed or self.rope) and self.prefix is None, 2)

        rows, keys = pick("rows", 1, 1, 5, 40), pick("keys", 9, 70, 300)
        self.one_query = rows == 1 and not self.packed
        same_dims = self.dim == self.value_dim
        self.plain_decode = self.layout in ("BSH", "BSND", "BNSD") and self.one_query and same_dims and not self.rope
        ragged = pick("ragged", True, True, False) or self.packed or self.form or self.padded or self.listed
        self.q_lens = [rng.choice([0, 1, rng.randint(1, rows), rows]) if ragged else rows for _ in range(self.batch)]
        self.kv_lens = [rng.choice([0, *rng.sample(range(keys), 4), keys]) if ragged else keys for _ in self.q_lens]
        self.q_lens = self.fixed.get("q_lens", [1] * self.batch if self.one_query else self.q_lens)
        self.kv_lens = self.fixed.get("kv_lens", self.kv_lens)
        if self.mode == 9:
            keys = max(keys, rows)
            self.kv_lens = [kv and max(kv, q) for q, kv in zip(self.q_lens, self.kv_lens, strict=True)]
        self.rows, self.keys = rows, keys
        self.q_starts, self.kv_starts = [0] * self.batch, [0] * self.batch
        q_list, kv_list = self.q_lens, self.kv_lens
        if self.packed:
            q_list = list(itertools.accumulate(q_list))
            kv_list = kv_list if self.form else list(itertools.accumulate(kv_list))
        if ragged:
            self.kwargs["actual_seq_lengths"] = q_list
            if not self.listed or maybe("list_has_lengths", odds=2):
                self.kwargs["actual_seq_lengths_kv"] = kv_list
        if self.padded:
            q_pad, kv_pad = rng.randint(-1, 2), rng.randint(-1, 4)
            self.kwargs |= {"query_padding_size": torch.tensor([q_pad]), "kv_padding_size": torch.tensor([kv_pad])}
            self.kv_starts, self.kv_lens = self.right_aligned(keys, kv_pad, self.kv_lens)
            if not self.plain_decode:
                self.q_starts, self.q_lens = self.right_aligned(rows, q_pad, self.q_lens)
        self.columns = keys + (self.prefix or 0) + 3
        self.kwargs |= {"input_layout": self.layout, "num_heads": self.heads, "num_key_value_heads": self.kv_heads}
        self.kwargs |= {"scale": self.dim**-0.5, "softmax_lse_flag": True, "inner_precise": rng.randrange(4)}

    @staticmethod
    def right_aligned(size, pad, lens):
        starts = [size - max(pad, 0) - length for length in lens]
        return [max(start, 0) for start in starts], [n * (start >= 0) for start, n in zip(starts, lens, strict=True)]

    def stored(self, storage, *shape):
        if storage in ("int4", torch.int8):
            limit = 8 if storage == "int4" else 128
            return torch.randint(-limit, limit, shape).float()
        return torch.randn(shape).to(storage).float()

    def dense(self, sequences, starts, size, fill=math.nan):
        """`[B, S, ...]`, or `[1, T, ...]` with two rows of padding when packed."""
        if self.packed:
            return torch.cat([*sequences, torch.full((2, *sequences[0].shape[1:]), fill)])[None]
        x = torch.full((self.batch, size, *sequences[0].shape[1:]), fill)
        for b, (sequence, start) in enumerate(zip(sequences, starts, strict=True)):
            x[b, start : start + len(sequence)] = sequence
        return x

    def in_pages(self, sequences):
        """`[blocks, block_size, ...]`"""
        x = torch.full((self.table.numel() + 1, self.block_size, *sequences[0].shape[1:]), math.nan)
        for b, sequence in enumerate(sequences):
            j = torch.arange(len(sequence))
            x[self.table[b, j // self.block_size].long(), j % self.block_size] = sequence
        return x

    def cache(self, sequences, storage):
        if self.listed:
            return [arranged(encoded(sequence[None], storage), self.inputs) for sequence in sequences]
        if not self.form:
            return arranged(encoded(self.dense(sequences, self.kv_starts, self.keys), storage), self.inputs)
        x = encoded(self.in_pages(sequences), storage)
        if self.form == "NZ":
            return x.unflatten(3, (-1, 32 // x.element_size())).permute(0, 2, 3, 1, 4).contiguous()
        return x.flatten(2) if self.form == "BnBsH" else x.transpose(1, 2).contiguous()

    def query(self, sequences, storage):
        return arranged(encoded(self.dense(sequences, self.q_starts, self.rows), storage), self.inputs)

    def draw_tensors(self):
        self.inputs = self.layout.split("_")[0]
        if self.form:
            self.block_size = self.pick("block_size", 16, 48, 128)
            width = -(-self.keys // self.block_size) + 1
            self.table = torch.randperm(self.batch * width).view(self.batch, width).int() + 1
            self.table[torch.arange(width) * self.block_size >= torch.tensor(self.kv_lens)[:, None]] = -1
            self.kwargs |= {"block_table": self.table, "block_size": self.block_size}
        modes = [0, 0, 1, 2, 3] + [4, 5] * (self.form is not None and self.prefix is None)
        mode = self.pick("scale_mode", *modes)
        modes = (0, 1) if mode == 1 and self.maybe("modes_differ") else (mode, mode)
        if self.quantized_query:
            modes = (3, 2) if self.form and self.maybe("fp8_gqa", odds=2) else (0, 0)
        offsets = self.maybe("offsets", self.storage != FP8 and not self.quantized_query, 2)
        per_tensor = self.maybe("per_tensor") or self.quantized_query
        self.args, self.real = [], {}
        for side, dim, mode in zip(("key", "value"), (self.dim, self.value_dim), modes, strict=True):
            prefix = self.stored(self.storage, self.prefix or 0, self.kv_heads, dim)
            own = [self.stored(self.storage, length, self.kv_heads, dim) for length in self.kv_lens]
            self.args.append(self.cache(own, self.storage))
            self.real[side] = [torch.cat([prefix, sequence]) for sequence in own]
            if self.prefix is not None:
                longer = torch.cat([prefix, torch.full((2, self.kv_heads, dim), math.nan)])
                self.kwargs[f"{side}_shared_prefix"] = arranged(encoded(longer[None], self.storage), self.inputs)
                self.kwargs["actual_shared_prefix_len"] = [self.prefix]
            if self.storage != self.dtype:
                self.kwargs[f"{side}_antiquant_mode"] = mode
                mode = 5 if self.quantized_query and mode == 3 else mode
                if offsets:
                    shifts = self.factors(f"{side}_antiquant_offset", mode, dim, per_tensor, 2)
                    self.real[side] = [x + shift for x, shift in zip(self.real[side], shifts, strict=True)]
                size = {"int4": 1 / 4, torch.int8: 1 / 64, FP8: 1}[self.storage]
                scales = self.factors(f"{side}_antiquant_scale", mode, dim, per_tensor, size)
                self.real[side] = [x * scale for x, scale in zip(self.real[side], scales, strict=True)]
                if side == "key":
                    key_scales = scales
        combinable = self.storage != self.dtype and modes in ((0, 0), (1, 1)) and self.dim == self.value_dim
        if self.maybe("combined", combinable and not self.v2, 2):
            for what in ("scale", "offset")[: 1 + offsets]:
                both = torch.stack([self.kwargs.pop(f"{side}_antiquant_{what}") for side in ("key", "value")])
                self.kwargs[f"antiquant_{what}"] = both.squeeze(1) if both.numel() == 2 else both
            self.kwargs["antiquant_mode"] = self.kwargs.pop("key_antiquant_mode")
            del self.kwargs["value_antiquant_mode"]

        storage = self.storage if self.quantized_query else self.dtype
        self.real["query"] = [self.stored(storage, length, self.heads, self.dim) for length in self.q_lens]
        self.args.insert(0, self.query(self.real["query"], storage))
        if self.rope:
            q_rope = [self.stored(self.dtype, length, self.heads, 64) for length in self.q_lens]
            k_rope = [self.stored(self.dtype, length, self.kv_heads, 64) for length in self.kv_lens]
            self.kwargs |= {"query_rope": self.query(q_rope, self.dtype), "key_rope": self.cache(k_rope, self.dtype)}
            if self.quantized_query:
                k_rope = [x * scale for x, scale in zip(k_rope, key_scales, strict=True)]
            for name, rope in (("query", q_rope), ("key", k_rope)):
                self.real[name] = [torch.cat(pair, -1) for pair in zip(self.real[name], rope, strict=True)]
        if self.quantized_query:
            scales = [
                (torch.rand(length, self.heads, 1) + 0.5) / (1 if storage == FP8 else 64) for length in self.q_lens
            ]
            given = self.query(scales, torch.float32)
            self.kwargs |= {
                "dequant_scale_query": given if self.inputs == "BSH" else given[..., 0],
                "query_quant_mode": 3,
            }
            self.real["query"] = [x * scale for x, scale in zip(self.real["query"], scales, strict=True)]

    def factors(self, name, mode, dim, per_tensor, size):
        """Pass a scale or an offset, and return what it is for each sequence's keys."""
        if mode in (0, 2):
            shape = (self.kv_heads, 1) if mode == 2 else (1,) if per_tensor else (self.kv_heads, dim)
            x = ((torch.rand(shape) + 0.5) * size).to(torch.float32 if self.quantized_query else self.dtype)
            self.kwargs[name] = x.flatten() if mode == 2 or per_tensor else x[:, None]
            return [x.float()] * self.batch
        heads = self.kv_heads if mode in (3, 5) else 1
        each = [(torch.rand((self.prefix or 0) + length, heads) + 0.5) * size for length in self.kv_lens]
        if mode in (4, 5):
            x = self.in_pages(each)
        else:
            x = torch.full((self.batch, self.columns, heads), math.nan)
            for b, start in enumerate(self.kv_starts):
                x[b, start : start + len(each[b])] = each[b]
        self.kwargs[name] = x.transpose(1, 2).contiguous() if mode in (3, 5) else x[..., 0]
        return [factor[..., None] for factor in each]

    def draw_visibility(self):
        rng, mode = self.rng, self.mode
        before = rng.choice([-2, 0, 7, 100, 2**31 - 1])
        after = rng.choice([count for count in (-3, 0, 2, 2**31 - 1) if before + count >= 0])
        self.kwargs |= {"sparse_mode": mode or 0, "pre_tokens": before, "next_tokens": after}
        flags = torch.rand(rng.choice([1, self.batch]), self.rows + 1, self.columns) < 0.4
        flags[:, 1] = True
        trees = (torch.rand(self.batch, self.rows, self.rows) < 0.5).tril(-1) | torch.ones(self.rows, self.rows).triu(
            1
        ).bool()
        if mode in (0, 1):
            forms = [flags, flags[:, None]]
            if self.one_query:
                forms.append(flags[:, 0].expand(self.batch, -1))
            elif len(flags) == 1:
                forms.append(flags[0])
            self.kwargs["atten_mask"] = rng.choice(forms).to(rng.choice([torch.bool, torch.int8, torch.uint8]))
        elif mode == 9:
            flat = torch.cat(
                [tree[:length, :length].flatten() for tree, length in zip(trees, self.q_lens, strict=True)]
            )
            self.kwargs["atten_mask"] = flat if self.packed else trees
        elif mode:
            self.kwargs["atten_mask"] = torch.zeros((), dtype=torch.bool).expand(2048, 2048)  # never read
        pse = None
        if self.maybe("pse", odds=4):
            pse = torch.randn(rng.choice([1, self.batch]), self.heads, self.rows + 2, self.columns).to(self.dtype)
            self.kwargs["pse_shift"] = pse

        self.visible, self.bias = [], []
        for b, (queries, keys) in enumerate(zip(self.q_lens, map(len, self.real["key"]), strict=True)):
            i, j, delta = torch.arange(queries)[:, None], torch.arange(keys), keys - queries
            physical = (self.q_starts[b] + i, self.kv_starts[b] + j)
            visible = torch.ones(queries, keys, dtype=torch.bool)
            if mode in (0, 1):
                visible = ~flags[b % len(flags)][physical]
            if mode == 0 and not (self.padded or self.plain_decode):
                visible &= (i - before <= j) & (j <= i + after)
            if mode in (2, 3):
                visible = j <= i + (delta if mode == 3 else 0)
            if mode == 4:
                visible = (i + delta - before <= j) & (j <= i + delta + after)
            if mode == 9:
                visible = (j < delta) | ~trees[b][i, (j - delta).clamp(min=0)]
            self.visible.append(visible)
            self.bias.append(None if pse is None else pse[b % len(pse)][:, physical[0], physical[1]])

    def expect(self):
        sinks = scale = None
        if self.maybe("sinks", self.v2):
            sinks = self.kwargs["learnable_sink"] = torch.randn(self.heads).to(self.dtype)
        if self.maybe("int8_out", odds=5):
            shape = self.rng.choice([(1,), (self.heads, self.value_dim)])
            scale, offset = torch.rand(shape) * 10 + 10, torch.randint(-9, 9, shape).float()
            self.kwargs |= {"quant_scale2": scale.flatten(), "quant_offset2": offset.flatten()}
        outs, lses = [], []
        for b, (q, k, v) in enumerate(zip(self.real["query"], self.real["key"], self.real["value"], strict=True)):
            out, lse = attention(q, k, v, scale=self.dim**-0.5, mask=self.visible[b], bias=self.bias[b], sinks=sinks)
            if scale is not None and (len(k) or self.one_query):
                out = (out * scale + offset).clamp(-128, 127)
            outs.append(out)
            lses.append(lse.T.masked_fill(lse.T.isinf(), -3.4e38 if self.plain_decode and not len(k) else math.inf))
        self.out = arranged(self.dense(outs, self.q_starts, self.rows, 0.0), self.layout.split("_")[-1])
        lse = self.dense(lses, self.q_starts, self.rows, math.inf)[..., None]
        self.lse = lse[0] if self.packed else lse.transpose(1, 2)
        self.computed_in = torch.float16 if self.quantized_query and not self.rope else self.dtype
        self.out_dtype = torch.int8 if scale is not None else self.computed_in

    def run(self, npu, device, **changes):
        """On copies, so that a call that used an earlier one's tensors would be noticed."""

        def placed(value):
            if isinstance(value, list) and isinstance(value[0], torch.Tensor):
                return [placed(tensor) for tensor in value]
            return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value

        operator = npu.npu_fused_infer_attention_score_v2 if self.v2 else npu.npu_fused_infer_attention_score
        args, kwargs = [*map(placed, self.args)], {name: placed(x) for name, x in (self.kwargs | changes).items()}
        results = operator(*args, **kwargs)
        for tensor in (*args, *kwargs.values()):
            if isinstance(tensor, torch.Tensor):
                tensor.zero_()
        return results

    def check(self, out, lse):
        # Rounding the probabilities and the output each costs half an epsilon of the largest value; so can the
        # queries, when a per-channel scale is folded into them.
        largest = max((float(v.abs().max()) for v in self.real["value"] if len(v)), default=0)
        epsilon = torch.finfo(self.computed_in).eps
        tolerance = 0.501 + 20 * epsilon * largest if self.out_dtype == torch.int8 else epsilon * largest
        assert out.dtype == self.out_dtype

        def context(message):
            return f"{message}\n{self.chosen}"

        torch.testing.assert_close(out.float().cpu(), self.out, atol=tolerance, rtol=0, msg=context)
        torch.testing.assert_close(lse.cpu(), self.lse, atol=2 * epsilon, rtol=1e-6, msg=context)
