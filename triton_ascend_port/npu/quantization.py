"""torch_npu's quantising helpers."""

import torch

from ..gemm.weights import pack_int4
from ..runtime.checks import check_tensor, common_device
from ..sparse import quantize_per_token
from .attention_names import in_ascend_terms

__all__ = ["npu_convert_weight_to_int4pack", "npu_dynamic_quant", "npu_trans_quant_param"]


def npu_dynamic_quant(
    input: torch.Tensor,
    *,
    smooth_scales: torch.Tensor | None = None,
    group_index: torch.Tensor | None = None,
    dst_type: torch.dtype | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`tap.quantize_per_token`: float `[..., K]` times `smooth_scales` `[K]`, to int8 `[..., K]` and fp32 `[...]`."""
    if group_index is not None or dst_type is not None or quant_mode != "pertoken" or dst_type_max:
        require("group_index", group_index, None)
        require("dst_type", dst_type, None, torch.int8)
        require("quant_mode", quant_mode, "pertoken")
        require("dst_type_max", dst_type_max, 0.0)
    try:
        return quantize_per_token(input, smooth_scales)
    except (TypeError, ValueError) as error:
        raise in_ascend_terms(error, {"x": "input", "smooth": "smooth_scales"}) from None


def npu_trans_quant_param(scale: torch.Tensor, offset: torch.Tensor | None = None, round_mode: int = 0) -> torch.Tensor:
    """Pack an fp32 `scale`, cut to 10 mantissa bits, into int64 of its shape. For load time.

    An fp32 `offset`, which broadcasts against it, is rounded and clamped to -256..255, and goes in bits 37..45.
    """
    require("round_mode", round_mode, 0)
    check_tensor("scale", scale, (torch.float32,))
    packed = scale.view(torch.int32).long() & 0xFFFFE000 | 1 << 46
    if offset is None:
        return packed
    check_tensor("offset", offset, (torch.float32,))
    common_device(scale=scale, offset=offset)
    if 1 not in (scale.numel(), offset.numel()):
        check_tensor("offset", offset, shape=scale.shape)
    return packed | (offset.round().clamp(-256, 255).long() & 0x1FF) << 37


def npu_convert_weight_to_int4pack(weight: torch.Tensor, inner_k_tiles: int = 0) -> torch.Tensor:
    """int32 `[K, N]` in -8..7 to `[K, N / 8]`; or `[N, K]` to `[N, K / 8]`, to pass transposed. For load time."""
    require("inner_k_tiles", inner_k_tiles, 0)
    check_tensor("weight", weight, (torch.int32,))
    return pack_int4(weight)


def require(name: str, value: object, *supported: object) -> None:
    """Refuse an option that this port does not honour."""
    if isinstance(value, torch.Tensor) or value not in supported:
        given = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
        raise ValueError(f"{name} must be {' or '.join(map(repr, supported))}, got {given}")
