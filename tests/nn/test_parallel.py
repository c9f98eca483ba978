import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import triton_ascend_port as tap
from tests.collectives.calls import Rank, assert_equal, assert_normed
from tests.support.ranks import run_ranks, settle
from triton_ascend_port.demos import tensor_parallel
from triton_ascend_port.nn import ColumnParallelLinear, RowParallelLinear, SparseLinear
from triton_ascend_port.reference import collectives as reference
from triton_ascend_port.symmetric import LocalRank


def whole_layers(me):
    """Small integers, which no split of the layer rounds differently."""
    dense = torch.nn.Linear(32, 16, dtype=torch.float16, device=me.device)
    dense.weight.data, dense.bias.data = me.integers(16, 32, low=-2, high=3).half(), me.integers(16).half()
    parts = (
        tap.SparseWeight.from_dense(tap.prune_2_4(dense.weight.data.char())),
        dense.bias.new_ones(1),
        dense.bias.data,
    )
    static = torch.full((1,), 0.5, device=me.device), me.integers(1, low=3, high=9)
    return dense, SparseLinear.from_quantized(*parts), SparseLinear.from_quantized(*parts, *static)


def split_layers(rank, world, device):
    group = dist.new_group([0, 2])
    if rank == 1:
        return
    me = Rank(rank // 2, 2, device)
    x, residual, gamma = me.integers(4, 3, 32).half(), me.integers(4, 3, 16).half(), me.normal(16).half()
    x[..., ::16] = 127  # so that every part of a row quantises with the scale 1
    for number, layer in enumerate(whole_layers(me)):
        x = x.clamp(-20, 20) if number == 2 else x
        whole, depth = layer(x).detach(), x.chunk(2, -1)[me.rank]
        columns = whole.chunk(2, -1)[me.rank]
        assert_equal(ColumnParallelLinear.from_linear(layer, group)(x), columns)
        assert_equal(
            ColumnParallelLinear.from_linear(layer, group, sequence_parallel=True)(x.chunk(2)[me.rank]), columns
        )
        assert_equal(
            RowParallelLinear.from_linear(layer, group, sequence_parallel=True)(depth), whole.chunk(2)[me.rank]
        )
        row = RowParallelLinear.from_linear(layer, group)
        assert_equal(row(depth), whole)
        assert_normed(row.add_rms_norm(depth, residual, gamma), reference.add_rms_norm(whole, residual, gamma))
    settle(device)


@pytest.mark.ranks
def test_layers_split_over_a_subgroup_equal_the_whole(device):
    run_ranks(split_layers, 3, device)


def test_a_shard_owns_only_its_part():
    linear = torch.nn.Linear(8, 6)
    layer = ColumnParallelLinear.from_linear(linear, LocalRank(1, 3))
    assert torch.equal(layer.state_dict()["shard.weight"], linear.weight[2:4])
    assert layer.shard.weight.untyped_storage().nbytes() == 2 * 8 * 4
    with pytest.raises(ValueError, match=r"linear\.in_features must be a multiple of the 3 ranks, got 8"):
        RowParallelLinear.from_linear(linear, LocalRank(1, 3))
    with pytest.raises(TypeError, match="linear must be"):
        RowParallelLinear.from_linear(linear.weight, LocalRank(0, 2))


def test_parts_may_be_uneven():
    linear = torch.nn.Linear(8, 6)
    layer = RowParallelLinear.from_linear(linear, LocalRank(1, 3), part=range(2, 5))
    assert torch.equal(layer.shard.weight, linear.weight[:, 2:5])
    for part in range(4, 9), range(0, 8, 2), slice(2, 5):
        with pytest.raises(ValueError, match=r"part must be a range\(start, stop\) within linear\.in_features, 8"):
            RowParallelLinear.from_linear(linear, LocalRank(1, 3), part=part)


def compare_small(rank, world, device):
    return tensor_parallel.compare(device, 3, 32, 16)


@pytest.mark.ranks
def test_the_demos_mlp_matches_the_whole_one_and_torchs_collectives(device):
    assert run_ranks(compare_small, 2, device) == [True, True]


@pytest.mark.long
@pytest.mark.end_to_end
@pytest.mark.ranks
def test_the_demo_starts_its_own_ranks():
    command = [sys.executable, "-m", "triton_ascend_port.demos.tensor_parallel"]
    output = subprocess.run(command, check=True, capture_output=True, text=True, timeout=600).stdout
    assert output.startswith("4 ranks")
    assert output.split()[-1] == "True"
