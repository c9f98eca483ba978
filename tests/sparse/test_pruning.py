import pytest
import torch

from triton_ascend_port import prune_2_4


@pytest.mark.parametrize(
    ("weight", "kept"),
    [
        ([-128, 1, 2, 3], [-128, 0, 0, 3]),
        ([7, -7, 7, -7], [7, -7, 0, 0]),
        ([0, 0, 0, 9], [0, 0, 0, 9]),
        ([1, 2, 3, 4, 1, -3, 2], [0, 0, 3, 4, 0, -3, 2]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
def test_the_largest_two_are_kept(device, weight, kept, dtype):
    given = torch.tensor([weight], dtype=dtype, device=device)
    pruned = prune_2_4(given)
    assert (pruned.tolist(), pruned.dtype, given.tolist()) == ([kept], dtype, [weight])


def test_scores_are_ranked_with_their_signs(device):
    weight, scores = torch.randn(2, 64, 9, device=device).mT
    best = scores.unflatten(1, (16, 4)).argsort(descending=True).argsort().flatten(1) < 2
    assert torch.equal(prune_2_4(weight, scores), weight * best)


def test_what_cannot_be_ranked_is_refused():
    weight = torch.ones(2, 8)
    with pytest.raises(ValueError, match=r"scores must have shape \[2, 8\]"):
        prune_2_4(weight, weight.T)
    weight[1, 5] = torch.nan
    with pytest.raises(ValueError, match=r"weight\[1, 5\] is NaN"):
        prune_2_4(weight)
