import pytest
import torch

from triton_ascend_port import npu as torch_npu


def test_dynamic_quant(device):
    x = torch.tensor([[[127, 2.5, -1.75, 0.25], [0, 0, 0, 0]]], dtype=torch.float16, device=device)
    y, scale = torch_npu.npu_dynamic_quant(x, smooth_scales=x.new_tensor([2, 2, 4, 4]), dst_type=torch.int8)
    assert y.tolist() == [[[127, 2, -4, 0], [0, 0, 0, 0]]]
    assert (scale.shape, scale.dtype, scale[0, 0].item()) == ((1, 2), torch.float32, 2)
    assert scale.isfinite().all()


def test_a_packed_scale():
    packed = torch_npu.npu_trans_quant_param(torch.tensor([1.0, 1 + 2**-10 + 2**-11, -2.0]))
    assert packed.tolist() == [0x00004000_3F800000, 0x00004000_3F802000, 0x00004000_C0000000]
    packed = torch_npu.npu_trans_quant_param(torch.ones(1), torch.tensor([2.6, -1, 999, -999]))
    assert (packed >> 37).tolist() == [0x200 | bits for bits in (3, 0x1FF, 255, 0x100)]


def test_an_int4_word():
    packed = torch_npu.npu_convert_weight_to_int4pack(torch.tensor([[1, 2, 3, 4, 5, 6, 7, -8]], dtype=torch.int32))
    assert (packed.dtype, packed.shape, packed.item() % 2**32) == (torch.int32, (1, 1), 0x87654321)


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (torch_npu.npu_dynamic_quant, "group_index", torch.zeros(2)),
        (torch_npu.npu_dynamic_quant, "dst_type", torch.float8_e5m2),
        (torch_npu.npu_dynamic_quant, "quant_mode", "pertensor"),
        (torch_npu.npu_dynamic_quant, "dst_type_max", 7.0),
        (torch_npu.npu_dynamic_quant, "smooth_scales", torch.ones(3)),
        (torch_npu.npu_trans_quant_param, "round_mode", 1),
        (torch_npu.npu_trans_quant_param, "offset", torch.ones(3)),
        (torch_npu.npu_convert_weight_to_int4pack, "inner_k_tiles", 2),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(function, name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        function(torch.ones(2, 8), **{name: value})
