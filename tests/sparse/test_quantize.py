import pytest
import torch

from tests.support.memory import lazy_zeros
from tests.support.traffic import count_traffic
from triton_ascend_port import quantize_per_token
from triton_ascend_port.reference import sparse as reference
from triton_ascend_port.sparse.quantize import quantize_rows


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("smoothed", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1,), torch.float32),
        ((67, 5), torch.float16),
        ((2, 3, 576), torch.bfloat16),
        ((3, 14336), torch.bfloat16),
        ((2, 40001), torch.float32),
        ((0, 64), torch.float16),
    ],
)
def test_it_matches_the_reference_bit_for_bit(device, shape, dtype, smoothed):
    x = torch.randn(shape, dtype=dtype, device=device)
    smooth = torch.rand(2 * shape[-1], dtype=dtype, device=device)[::2] if smoothed else None
    assert_same(quantize_per_token(x, smooth), reference.quantize_per_token(x, smooth))


def test_views(device):
    x = torch.randn(4, 6, 40, device=device)
    for view in (x[..., 3:20], x[0].T, x.transpose(0, 1), x[0, :1].expand(5, 40)):
        assert_same(quantize_per_token(view), reference.quantize_per_token(view))


def test_ties_go_to_even(device):
    quantized, scale = quantize_per_token(torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -1.5, -127], device=device))
    assert (quantized.tolist(), scale.item()) == ([127, 0, 2, 2, 0, -2, -127], 1)


@pytest.mark.parametrize("k", [8, 40000])
def test_special_rows_leave_the_others_alone(device, k):
    x = torch.randn(5, k, device=device)
    x[1], x[2, -1], x[3, 0] = 0, torch.nan, -torch.inf
    quantized, scale = quantize_per_token(x)
    assert not quantized[1].any()
    assert (scale[1], scale[3]) == (1, torch.inf)
    assert scale[2].isnan()
    assert_same((quantized[::4], scale[::4]), reference.quantize_per_token(x[::4]))


def test_a_static_scale_saturates_and_still_shows_a_nan(device):
    x = 3 * torch.randn(3, 100, device=device)
    x[2, 7] = torch.nan
    scale, zero_point = torch.tensor([0.03], device=device), torch.tensor([-19], dtype=torch.int8, device=device)
    quantized, scales = quantize_rows(x, None, scale, zero_point)
    assert_same(quantized[:2], reference.quantize_static(x[:2], scale, zero_point))
    assert (quantized[:2].min(), quantized[:2].max()) == (-128, 127)
    assert_same(scales[:2], scale.expand(2))
    assert scales[2].isnan()


@pytest.mark.interpreter
def test_it_is_one_launch_that_reads_its_input_once():
    x = torch.randn(5, 28672, dtype=torch.bfloat16)
    with count_traffic() as traffic:
        quantize_per_token(x)
    assert (len(traffic.kernels), traffic.loaded(x)) == (1, x.nbytes)


def test_offsets_past_2_to_the_31(device):
    storage = lazy_zeros(3, 2**30 + 16, dtype=torch.float16, device=device)
    storage[:, :16] = torch.randn(3, 16, device=device)
    for x in (storage[:, :16], storage[:, :16].T):
        assert_same(quantize_per_token(x), reference.quantize_per_token(x.contiguous()))


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match=r"x must be .* got torch.int8"):
        quantize_per_token(torch.zeros(2, 4, dtype=torch.int8))
    with pytest.raises(ValueError, match=r"smooth must have shape \[4\]"):
        quantize_per_token(torch.zeros(2, 4), torch.ones(2))
    with pytest.raises(ValueError, match=r"x must have shape \[\.\.\., K\]"):
        quantize_per_token(torch.tensor(1.0))
