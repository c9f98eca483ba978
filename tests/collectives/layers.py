"""One small call of every collective through every interface, for tests that treat them all alike."""

from types import SimpleNamespace

import torch

import triton_ascend_port as tap
from triton_ascend_port import npu

K, N = 64, 16


def weights(me):
    """What stays the same from call to call."""
    dense, codes, gamma = me.integers(N, K, dtype=torch.float16, unit=0.25), me.integers(N, K), me.normal(N).half()
    scale, groups = me.normal(N).float().abs() / 64, me.integers(N, 2, low=1, high=4, dtype=torch.float16)
    sparse, linear = tap.SparseWeight.from_dense(tap.prune_2_4(codes)), torch.nn.Linear(K, N, device=me.device).half()
    linear.weight.data, linear.bias.data = dense, gamma
    sparse_linear = tap.nn.SparseLinear.from_quantized(sparse, scale, gamma)
    return SimpleNamespace(
        world=me.world,
        dense=dense,
        codes=codes,
        gamma=gamma,
        scale=scale,
        groups=groups,
        sparse=sparse,
        int4=tap.QuantizedWeight(tap.pack_int4(codes // 2), groups, group_size=32),
        column=tap.nn.ColumnParallelLinear(linear.requires_grad_(False), me.group, sequence_parallel=True),
        row=tap.nn.RowParallelLinear(linear, me.group),
        sparse_row=tap.nn.RowParallelLinear(sparse_linear, me.group, sequence_parallel=True),
    )


def activations(me, m):
    """This rank's fp16 `x` and int8 `q` `[m, K]`, and `r` `[m, N]`."""
    x, q, r = me.normal(me.world, m, K).half(), me.integers(me.world, m, K), me.normal(me.world, m, N).half()
    return SimpleNamespace(x=x[me.rank].clone(), q=q[me.rank].clone(), r=r[me.rank].clone())


CALLS = {
    "all_gather": lambda a, w, group: tap.all_gather(a.x, group, streaming=tap.Streaming("ring")),
    "all_gather_matmul": lambda a, w, group: tap.all_gather_matmul(a.x, w.int4, group, return_gathered=True),
    "all_reduce": lambda a, w, group: tap.all_reduce(a.x, group, reduction=tap.Reduction("two_shot"), timeout=60),
    "all_reduce_rms_norm": lambda a, w, group: tap.all_reduce_rms_norm(a.r, a.r + 1, w.gamma, group, inplace=True),
    "matmul_all_reduce": lambda a, w, group: tap.matmul_all_reduce(
        a.x, w.dense, group, bias=w.gamma, addend=a.r, wire_scales=(w.scale + 1, w.scale + 2)
    ),
    "matmul_reduce_scatter": lambda a, w, group: tap.matmul_reduce_scatter(
        a.q, w.sparse, group, x_scale=a.r[:, 0], w_scale=w.scale, reduction=tap.Reduction(turns=w.world)
    ),
    "matmul_all_reduce_rms_norm": lambda a, w, group: tap.matmul_all_reduce_rms_norm(
        a.x, w.dense, a.r, w.gamma, group, eps=1e-3
    ),
    "npu_all_gather_base_mm": lambda a, w, group: npu.npu_all_gather_base_mm(
        a.q, w.codes.T, group, w.world, x1_scale=a.r[:, :1].float(), x2_scale=w.scale[None], gather_output=False
    ),
    "npu_mm_reduce_scatter_base": lambda a, w, group: npu.npu_mm_reduce_scatter_base(a.x, w.dense.T, group, w.world),
    "npu_mm_all_reduce_base": lambda a, w, group: npu.npu_mm_all_reduce_base(
        a.x, w.codes.T, group, antiquant_scale=w.groups.T, antiquant_group_size=32, x3=a.r
    ),
    "npu_mm_all_reduce_add_rms_norm": lambda a, w, group: npu.npu_mm_all_reduce_add_rms_norm_(
        a.x, w.dense.T, a.r[None] + 1, w.gamma, group
    ),
}

MODULES = {
    "column": lambda a, w, group: w.column(a.x),
    "row": lambda a, w, group: w.row.add_rms_norm(a.x, a.r, w.gamma),
    "sparse_row": lambda a, w, group: w.sparse_row(a.x),
}

EVERYTHING = CALLS | MODULES
