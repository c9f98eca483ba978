import itertools
from pathlib import Path

import pytest
import torch

import triton_ascend_port as tap
from triton_ascend_port import SparseWeight
from triton_ascend_port.sparse import weight as weight_module

from .problems import random_sparse

ASCEND_VECTORS = torch.load(Path(__file__).parents[1] / "data/sparse/ascend_sparse_vectors.pt", weights_only=True)
SHAPES = [(1, 1), (1, 4), (5, 7), (32, 128), (33, 130), (70, 515), (0, 8), (8, 0)]


def int8(rows, device="cpu"):
    return torch.tensor(rows, dtype=torch.int8, device=device)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_format_round_trips(device, shape):
    dense = random_sparse(*shape, device)
    weight = SparseWeight.from_dense(dense)
    assert (weight.shape, weight.device) == (shape, device)
    assert torch.equal(weight.to_dense(), dense)
    assert torch.equal(SparseWeight.from_bitmask(*weight.to_bitmask(), shape).packed, weight.packed)
    assert torch.equal(SparseWeight.from_ascend(*weight.to_ascend(), shape=shape).packed, weight.packed)
    assert torch.equal(weight.row_sums(), dense.sum(1, dtype=torch.int32))
    assert torch.equal(SparseWeight.zeros(shape, device).packed, SparseWeight.from_dense(0 * dense).packed)
    assert torch.equal(weight.to("cpu").to_dense(), dense.cpu())


def test_views_pack_like_their_copies(device):
    dense = random_sparse(40, 64, device)
    for view in (dense.T.contiguous().T, dense[1::2, 4:], dense[:1].expand(3, 64)):
        assert torch.equal(SparseWeight.from_dense(view).to_dense(), view)


@pytest.mark.parametrize("pattern", list(itertools.product((0, 1), repeat=4)))
def test_eleven_patterns_survive_and_five_are_refused(device, pattern):
    dense = int8([[-128, 127, -1, 5]], device) * int8(pattern, device)
    if sum(pattern) <= 2:
        assert torch.equal(SparseWeight.from_dense(dense).to_dense(), dense)
    else:
        with pytest.raises(ValueError, match="not 2:4"):
            SparseWeight.from_dense(dense)
        assert SparseWeight.from_dense(tap.prune_2_4(dense)).to_dense().count_nonzero() == 2


def test_the_first_offending_group_is_named(device, monkeypatch):
    monkeypatch.setattr(weight_module, "_BAND_WEIGHTS", 32 * 64)
    dense = random_sparse(100, 64, device)
    assert torch.equal(SparseWeight.from_dense(dense).to_dense(), dense)
    dense[70, 20:24] = dense[70, 40:44] = dense[71, :4] = int8([1, 0, 2, 3], device)
    with pytest.raises(ValueError, match=r"row 70, group 5 \(columns 20..23\) is \[1, 0, 2, 3\]"):
        SparseWeight.from_dense(dense)


def test_it_holds_five_bits_a_weight_and_nothing_else(device):
    weight = SparseWeight.from_dense(random_sparse(64, 256, device))
    assert weight.nbytes == weight.packed.untyped_storage().nbytes() == 64 * 256 * 0.625
    assert vars(weight).keys() == {"packed", "shape"}
    assert weight.narrow(0, 0, 32).packed.untyped_storage().nbytes() == weight.nbytes / 2


@pytest.mark.parametrize("vector", ASCEND_VECTORS, ids=lambda vector: str(list(vector["dense"].shape)))
def test_ascends_format_byte_for_byte(device, vector):
    dense, values, index = (vector[name].to(device) for name in ("dense", "sparse_weight", "index"))
    assert torch.equal(SparseWeight.from_ascend(values, index, shape=dense.shape).to_dense(), dense)
    torch.testing.assert_close(SparseWeight.from_dense(dense).to_ascend(), (values, index), rtol=0, atol=0)


def test_bad_ascend_tensors_are_refused():
    values, index = SparseWeight.from_dense(int8([[1, 0, 2, 0] * 4] * 3)).to_ascend()
    with pytest.raises(ValueError, match=r"sparse_weight, for shape=\(17, 16\), must have shape \[1, 2, 16, 32\]"):
        SparseWeight.from_ascend(values, index, shape=(17, 16))
    for shape in ((2, 16), (3, 12)):
        with pytest.raises(ValueError, match="non-zero values outside shape"):
            SparseWeight.from_ascend(values, index, shape=shape)
    with pytest.raises(TypeError, match=r"shape must be the dense weight's \(N, K\)"):
        SparseWeight.from_ascend(values, index, shape=3)
    for nibble in (0b0011, 0b1100, 0b0001):  # out of range twice, then both values at position 1
        index[0, 0, 1, 0] = nibble << 4
        with pytest.raises(ValueError, match="row 1, group 1"):
            SparseWeight.from_ascend(values, index, shape=(3, 16))


def test_the_bitmask_counts_from_its_lowest_bit():
    values, bitmask = SparseWeight.from_dense(int8([[5, 0, -3, 0, 0, 0, 7, 1]])).to_bitmask()
    assert (values.tolist(), bitmask.tolist()) == ([[5, -3, 7, 1]], [[0xC5]])
    with pytest.raises(ValueError, match="row 0, group 1 has bits 1101"):
        SparseWeight.from_bitmask(values, bitmask | 0x10, (1, 8))
    with pytest.raises(ValueError, match="past the last of 7 columns"):
        SparseWeight.from_bitmask(values, bitmask, (1, 7))


@pytest.mark.parametrize(("dim", "cuts"), [(0, [32, 64]), (0, [1, 1, 45]), (1, [128, 256]), (1, [4, 132]), (-1, [0])])
def test_shards_are_narrowed_and_joined_again(device, dim, cuts):
    dense = random_sparse(70, 301, device)
    weight, edges = SparseWeight.from_dense(dense), [0, *cuts, dense.shape[dim]]
    shards = [weight.narrow(dim, start, end - start) for start, end in itertools.pairwise(edges)]
    for shard, expected in zip(shards, dense.tensor_split(cuts, dim), strict=True):
        assert torch.equal(shard.packed, SparseWeight.from_dense(expected).packed)
    joined = SparseWeight.cat(shards, dim)
    assert joined.shape == weight.shape
    assert torch.equal(joined.packed, weight.packed)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: w.narrow(1, 2, 4), ValueError, "multiples of 4 along K, got 2 and 4"),
        (lambda w: w.narrow(1, 0, 6), ValueError, "multiples of 4"),
        (lambda w: w.narrow(0, 4, 5), ValueError, r"length must be in 0\.\.4"),
        (lambda w: w.narrow(2, 0, 4), ValueError, "dim"),
        (lambda w: SparseWeight.cat([w, w], 1), ValueError, "K that is a multiple of 4"),
        (lambda w: SparseWeight.cat([w, w.narrow(1, 0, 8)]), ValueError, "same K"),
        (lambda w: SparseWeight.cat([]), TypeError, "non-empty"),
        (lambda w: SparseWeight.cat([w, w.to("meta")]), ValueError, r"weights\[1\] is on meta"),
        (lambda w: SparseWeight.from_dense(w.to_dense().float()), TypeError, "quantize_per_token"),
        (lambda w: SparseWeight.from_dense(w.to_dense()[0]), ValueError, r"\[N, K\]"),
        (lambda w: w.to(torch.half), TypeError, "always int8"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(SparseWeight.from_dense(random_sparse(8, 10)))
