import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import triton_ascend_port as tap
from tests.support.ranks import settle
from triton_ascend_port.reference import dispatch as reference


def operands(sizes, n, k, dtype, device, layers=()):
    offsets = torch.tensor([0, *sizes], device=device).cumsum(0).int()
    shapes = (sum(sizes) + 3, k), (*layers, len(sizes), n, k)
    if dtype != torch.int8:
        x, w = (torch.randint(-4, 5, shape, device=device).to(dtype) for shape in shapes)  # so that sums are exact
        x[-3:] = torch.nan
        return x, w, offsets
    scales = (2.0 ** torch.randint(-9, -5, shape[:-1], device=device) for shape in shapes)
    return *(torch.randint(-128, 128, shape, dtype=dtype, device=device) for shape in shapes), offsets, *scales


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize(
    ("sizes", "n", "k", "typical"),
    [([3, 0, 17, 1, 0], 80, 300, None), ([0, 150, 2], 72, 160, 100), ([140, 0, 260], 200, 144, 500), ([0, 0], 8, 8, 1)],
    ids=["decode", "middling", "by TMA", "empty"],
)
def test_each_group_meets_its_own_weight(sizes, n, k, typical, dtype, device):
    args = operands(sizes, n, k, dtype, device)
    y = tap.grouped_matmul(*args, typical_rows=typical)
    assert (y.shape, y.dtype) == ((sum(sizes) + 3, n), torch.bfloat16)
    assert torch.equal(y[:-3], reference.grouped_matmul(*args).bfloat16())


@pytest.mark.parametrize("typical", [1, 500])
def test_the_layer_is_read_on_the_device(typical, device):
    x, w, offsets, x_scale, w_scale = operands([2, 5], 24, 32, torch.int8, device, layers=(3,))
    layer = torch.tensor([2], dtype=torch.int32, device=device)
    y = tap.grouped_matmul(x, w, offsets, x_scale, w_scale, layer=layer, out_dtype=torch.float32, typical_rows=typical)
    assert torch.equal(y[:7], reference.grouped_matmul(x, w[2], offsets, x_scale, w_scale[2]).float())


def test_any_strides(device):
    x, w, offsets = operands([2, 5], 24, 32, torch.float16, device)
    strided = x.T.contiguous().T, w.permute(2, 0, 1).contiguous().permute(1, 2, 0), offsets.long().repeat_interleave(2)
    y = tap.grouped_matmul(*strided[:2], strided[2][::2], typical_rows=500)
    assert torch.equal(y[:7], reference.grouped_matmul(x, w, offsets).half())


@pytest.mark.parametrize(
    ("offsets", "layer", "message"),
    [
        ([0, 5, 2], 0, "group 1 ends at 2"),
        ([0, 2, 11], 0, "ends at 11"),
        ([-1, 2, 7], 0, "from 0"),
        ([0, 2, 7], 1, "layer 1"),
    ],
)
def test_bad_values_are_reported_and_give_nan(offsets, layer, message, device, monkeypatch):
    x, w, _ = operands([2, 5], 24, 32, torch.float16, device, layers=(1,))
    offsets, layer = (torch.tensor(each, dtype=torch.int32, device=device) for each in (offsets, [layer]))
    with pytest.raises(tap.DeviceValueError, match=message):
        (tap.grouped_matmul(x, w, offsets, layer=layer), device.type == "cuda" and settle(device))
    with monkeypatch.context() as patch:
        patch.setattr("triton_ascend_port.dispatch.grouped.raise_reported", lambda _: None)  # as in a graph
        assert tap.grouped_matmul(x, w, offsets, layer=layer).isnan().all()
    with pytest.raises(tap.DeviceValueError, match=message):
        settle(device)


def test_bad_arguments_are_named(device):
    x, w, offsets, x_scale, w_scale = operands([2, 5], 24, 32, torch.int8, device)
    with pytest.raises(ValueError, match=r"offsets must have shape \[3\], a 0 and then each group's end, got \[2\]"):
        tap.grouped_matmul(x, w, offsets[1:], x_scale, w_scale)
    with pytest.raises(TypeError, match="x must be a plain tensor, got AsyncCollectiveTensor"):
        tap.grouped_matmul(AsyncCollectiveTensor(x), w, offsets, x_scale, w_scale)
    with pytest.raises(TypeError, match="need both x_scale"):
        tap.grouped_matmul(x, w, offsets, x_scale)
    with pytest.raises(ValueError, match="K must be below 131072 for int8 x"):
        tap.grouped_matmul(x.repeat(1, 4096), w.repeat(1, 1, 4096), offsets, x_scale, w_scale)
    with pytest.raises(ValueError, match="are for int8 operands"):
        tap.grouped_matmul(x.half(), w.half(), offsets, x_scale, w_scale)
