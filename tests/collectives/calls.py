"""Calls of each collective that check themselves. Every rank draws all ranks' inputs from the call's seed.

Inputs have few enough bits for fp32 to sum their products exactly, in any order. So results equal the reference bit
for bit, on a GPU too, while the roundings to fp16 and bf16 still matter.
"""

from dataclasses import dataclass

import torch

import triton_ascend_port as tap
from triton_ascend_port.reference import collectives as reference


@dataclass
class Rank:
    rank: int
    world: int
    device: torch.device
    seed: int = 0
    group: object = None

    def __post_init__(self):
        self.generator = torch.Generator().manual_seed(self.seed)

    def integers(self, *shape, low=-12, high=13, dtype=torch.int8, unit=1):
        return (torch.randint(low, high, shape, generator=self.generator) * unit).to(self.device, dtype)

    def normal(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=self.generator).to(self.device, dtype)

    def operands(self, kind, m, n, k, dtype=torch.bfloat16, bias=False):
        """One rank's (x, weight, options), and the dense weight."""
        options = {"bias": self.integers(n, dtype=dtype, unit=0.5)} if bias else {}
        if kind in ("a8w8", "sparse"):
            x, dense = self.integers(m, k), self.integers(n, k)
            options["x_scale"] = self.integers(m, low=1, high=8, dtype=torch.float32, unit=1 / 16)
            options["w_scale"] = self.integers(n, low=1, high=8, dtype=torch.float32, unit=1 / 16)
            options["out_dtype"] = dtype
            dense = tap.prune_2_4(dense) if kind == "sparse" else dense
            return x, tap.SparseWeight.from_dense(dense) if kind == "sparse" else dense, options, dense
        x = self.integers(m, k, dtype=dtype, unit=0.25)
        if kind == "plain":
            dense = self.integers(n, k, dtype=dtype, unit=0.25)
            return x, dense, options, dense
        values = self.integers(n, k, low=-8, high=8)
        scale = self.integers(n, -(-k // 32), low=1, high=8, dtype=dtype, unit=1 / 8)
        weight = tap.QuantizedWeight(tap.pack_int4(values) if kind == "w4" else values, scale, group_size=32)
        return x, weight, options, reference.dequantize(values, scale, None, 32, dtype)

    def row_parallel(self, kind, m, n, k, dtype, bias, addend=False):
        """This rank's (x, weight, options), and every rank's partial sum. K differs between ranks."""
        mine, partials = None, []
        for rank in range(self.world):
            x, weight, options, dense = self.operands(kind, m, n, k + 8 * (rank % 2) if k else 0, dtype, bias)
            if addend and rank != 1:
                options["addend"] = self.normal(m, n, dtype=dtype)
            mine = (x, weight, options) if rank == self.rank else mine
            partials.append(reference.partial_product(x, dense, **options | ({"bias": None} if rank else {})))
        return *mine, partials


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_normed(results, expected):
    """Returns the norm's bits, for comparing between ranks."""
    assert_equal(results[0], expected[0])
    # A square root that differs in its last place can move each of the two roundings by one step.
    step = max(torch.finfo(expected[1].dtype).eps, 1e-6)
    torch.testing.assert_close(results[1], expected[1], rtol=2 * step, atol=1e-6)
    assert (results[1] != expected[1]).sum() <= 1 + expected[1].numel() // 100 or expected[1].dtype == torch.float32
    return results[1].cpu().view(torch.uint8).numpy().tobytes()


def all_gather(me, *shape, dtype=torch.bfloat16, **options):
    shards = me.integers(me.world, *shape, low=0, high=2 if dtype == torch.bool else 120, dtype=dtype)
    out = tap.all_gather(shards[me.rank], me.group, **options)
    assert (out.shape, out.dtype) == (shards.flatten(0, 1).shape, dtype)
    assert_equal(out.double(), shards.flatten(0, 1).double())


def all_gather_matmul(me, m, n, k, kind="plain", dtype=torch.bfloat16, bias=False, **options):
    everyone = [me.operands(kind, m, n + rank % 2 if n else 0, k, dtype, bias) for rank in range(me.world)]
    x, weight, mine, dense = everyone[me.rank]
    result = tap.all_gather_matmul(x, weight, me.group, **mine, **options)
    gathered = torch.cat([each[0] for each in everyone])
    if "x_scale" in mine:
        mine["x_scale"] = torch.cat([each[2]["x_scale"] for each in everyone])
    expected = reference.partial_product(gathered, dense, **mine)
    assert_equal(result, (expected, gathered) if options.get("return_gathered") else expected)


def matmul_all_reduce(me, m, n, k, kind="plain", dtype=torch.bfloat16, bias=False, addend=False, int8=False, **options):
    x, weight, mine, partials = me.row_parallel(kind, m, n, k, dtype, bias, addend)
    scales = (me.normal(n, dtype=dtype).abs() + 0.3, me.normal(n, dtype=dtype).abs() + 0.5) if int8 else None
    out = tap.matmul_all_reduce(x, weight, me.group, wire_scales=scales, **mine, **options)
    assert_equal(out, reference.all_reduce(partials, scales))


def matmul_reduce_scatter(me, rows_each, n, k, kind="plain", dtype=torch.bfloat16, bias=False, **options):
    x, weight, mine, partials = me.row_parallel(kind, rows_each * me.world, n, k, dtype, bias)
    out = tap.matmul_reduce_scatter(x, weight, me.group, **mine, **options)
    assert_equal(out, reference.all_reduce(partials)[me.rank * rows_each :][:rows_each])


def matmul_all_reduce_rms_norm(me, m, n, k, kind="plain", dtype=torch.bfloat16, bias=False, **options):
    x, weight, mine, partials = me.row_parallel(kind, m, n, k, dtype, bias)
    mine.pop("out_dtype", None)
    residual, gamma = me.normal(m, n, dtype=dtype), me.normal(n, dtype=dtype)
    expected = reference.add_rms_norm(reference.all_reduce(partials), residual, gamma)
    results = tap.matmul_all_reduce_rms_norm(x, weight, residual, gamma, me.group, **mine, **options)
    assert (results[0] is residual) == options.get("inplace", False)
    return assert_normed(results, expected)


def all_reduce(me, *shape, dtype=torch.bfloat16, **options):
    partials = me.normal(me.world, *shape, dtype=dtype)
    assert_equal(tap.all_reduce(partials[me.rank], me.group, **options), reference.all_reduce(partials))


def all_reduce_rms_norm(me, m, n, dtype=torch.bfloat16, **options):
    partials = me.normal(me.world, m, n, dtype=dtype)
    residual, gamma = me.normal(m, n, dtype=dtype), me.normal(n, dtype=dtype)
    expected = reference.add_rms_norm(reference.all_reduce(partials), residual, gamma, 0.01)
    if me.rank % 2:  # other strides and alignment, so another layout on a GPU
        residual = residual.new_empty(m, n + 3)[:, 1 : n + 1].copy_(residual)
    return assert_normed(
        tap.all_reduce_rms_norm(partials[me.rank], residual, gamma, me.group, eps=0.01, **options), expected
    )
