"""The fused collectives' calls through `npu` and `nn`, given their native operands."""

from collections.abc import Iterator
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

import triton_ascend_port as tap
from triton_ascend_port import npu
from triton_ascend_port.symmetric import Group

from .cases import Entry


def of_dense(op: str, x: Tensor, weight: Tensor, norm: tuple[Tensor, ...], group: Group) -> Iterator[Entry]:
    if op == "all_gather_matmul":
        run = partial(npu.npu_all_gather_base_mm, x, weight.T, group, group.size(), gather_output=False)
        yield Entry("npu", "npu_all_gather_base_mm", run, itemgetter(0))
    elif op == "matmul_reduce_scatter":
        scatter = partial(npu.npu_mm_reduce_scatter_base, x, weight.T, group, group.size())
        yield Entry("npu", "npu_mm_reduce_scatter_base", scatter)
    elif norm:
        run = partial(npu.npu_mm_all_reduce_add_rms_norm, x[None], weight.T, norm[0][None], norm[1], group)
        yield Entry("npu", "npu_mm_all_reduce_add_rms_norm", run, lambda results: [each[0] for each in results])
    else:
        yield Entry("npu", "npu_mm_all_reduce_base", partial(npu.npu_mm_all_reduce_base, x, weight.T, group))
    shard = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    shard.weight = torch.nn.Parameter(weight, requires_grad=False)
    yield _as_layer(op, x, shard, norm, group)


def of_sparse(op: str, x: Tensor, weight: tap.SparseWeight, group: Group) -> Iterator[Entry]:
    """The layer also quantises `x`."""
    shard = tap.nn.SparseLinear.from_quantized(weight, torch.ones(weight.shape[0], device=x.device))
    yield _as_layer(op, x, shard, (), group)


def of_quantized(x: Tensor, weight: tap.QuantizedWeight, group: Group) -> Iterator[Entry]:
    scale = weight.scale.T if weight.group_size else weight.scale.flatten()
    run = partial(npu.npu_mm_all_reduce_base, x, weight.data.T, group, antiquant_scale=scale)
    yield Entry("npu", "npu_mm_all_reduce_base", partial(run, antiquant_group_size=weight.group_size))


def _as_layer(
    op: str, x: Tensor, shard: torch.nn.Linear | tap.nn.SparseLinear, norm: tuple[Tensor, ...], group: Group
) -> Entry:
    if op == "all_gather_matmul":
        column = tap.nn.ColumnParallelLinear(shard, group, sequence_parallel=True)
        return Entry("nn", "ColumnParallelLinear", partial(column, x))
    row = tap.nn.RowParallelLinear(shard, group, sequence_parallel=op == "matmul_reduce_scatter")
    if norm:
        return Entry("nn", "RowParallelLinear.add_rms_norm", partial(row.add_rms_norm, x, *norm))
    return Entry("nn", "RowParallelLinear" + ", sequence parallel" * row.sequence_parallel, partial(row, x))
