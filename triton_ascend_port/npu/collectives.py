"""torch_npu's and MindSpeed's fused collectives. Weights are `[K, N]`, and every rank that passes a bias adds it.

Each is an entry point of its own around the body of the native one, so that a repeated call skips the translation too.
"""

import functools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch

from ..collectives.entry import entry
from ..collectives.gather import gather_matmul
from ..collectives.operands import FlatWeight
from ..collectives.reduce import matmul_norm, matmul_reduce, matmul_scatter
from ..collectives.refusals import Refusable
from ..runtime import cdiv
from ..runtime.checks import FLOATS, HALF_FLOATS, check_int, check_tensor, common_device
from ..symmetric import Collective, Group
from .quantization import require

__all__ = [
    "hifloat8",
    "npu_all_gather_base_mm",
    "npu_mm_all_reduce_add_rms_norm",
    "npu_mm_all_reduce_add_rms_norm_",
    "npu_mm_all_reduce_base",
    "npu_mm_reduce_scatter_base",
]

hifloat8 = "hifloat8"  # as `x2_dtype`, marks the bytes of `x2` as HiFloat8

_INPUTS = (*HALF_FLOATS, torch.int8)
_PACKED = (torch.int64, torch.uint64)
_NARROW = (torch.int8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)


def _self_is_x1[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(function)
    def renamed(*args: Any, **options: Any) -> Result:
        alias = {"x1": options.pop("self")} if "self" in options else {}
        return function(*args, **alias, **options)

    return renamed


@_self_is_x1
def npu_all_gather_base_mm(
    x1: torch.Tensor,
    x2: torch.Tensor,
    hcom: Group | str,
    world_size: int,
    *,
    bias: torch.Tensor | None = None,
    x1_scale: torch.Tensor | None = None,
    x2_scale: torch.Tensor | None = None,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    output_dtype: torch.dtype | None = None,
    comm_mode: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`(gathered @ x2 + bias, gathered)` for this rank's shard `x1` `[m, K]` and `x2` `[K, N]`: fp16, bf16 or int8.

    int8 takes `x1_scale`, fp32 `[m, 1]`, and `x2_scale` `[1, N]`, fp32 or packed. Its output is fp16 for a packed
    scale, and otherwise `output_dtype`, by default bf16. Without `gather_output`, the second result has shape `[0]`.
    `x1` may also be passed as `self`, its name in torch_npu's schema.
    """
    with Refusable(hcom):
        require("gather_index", gather_index, 0)
        _check_common("sum", comm_turn, comm_mode)
        flat = x1, x2, check_int("world_size", world_size), bias, x1_scale, x2_scale, output_dtype, bool(gather_output)
    return _gather(hcom, None, *flat)


def npu_mm_reduce_scatter_base(
    input: torch.Tensor,
    x2: torch.Tensor,
    hcom: Group | str,
    world_size: int,
    *,
    reduce_op: str = "sum",
    bias: torch.Tensor | None = None,
    x1_scale: torch.Tensor | None = None,
    x2_scale: torch.Tensor | None = None,
    comm_turn: int = 0,
    output_dtype: torch.dtype | None = None,
    comm_mode: str | None = None,
) -> torch.Tensor:
    """This rank's rows `[M / world_size, N]` of the sum over ranks of `input @ x2 + bias`, for `[M, K]` and `[K, N]`.

    Dtypes and scales are those of `npu_all_gather_base_mm`.
    """
    with Refusable(hcom):
        _check_common(reduce_op, comm_turn, comm_mode)
        flat = input, x2, check_int("world_size", world_size), bias, x1_scale, x2_scale, output_dtype
    return _scatter(hcom, None, *flat)


def npu_mm_all_reduce_base(
    x1: torch.Tensor,
    x2: torch.Tensor,
    hcom: Group | str,
    *,
    reduce_op: str = "sum",
    bias: torch.Tensor | None = None,
    antiquant_scale: torch.Tensor | None = None,
    antiquant_offset: torch.Tensor | None = None,
    x3: torch.Tensor | None = None,
    dequant_scale: torch.Tensor | None = None,
    pertoken_scale: torch.Tensor | None = None,
    comm_quant_scale_1: torch.Tensor | None = None,
    comm_quant_scale_2: torch.Tensor | None = None,
    antiquant_group_size: int = 0,
    comm_turn: int = 0,
    x1_dtype: None = None,
    x2_dtype: str | None = None,
    y_dtype: None = None,
    dequant_scale_dtype: None = None,
    pertoken_scale_dtype: None = None,
    group_sizes: None = None,
    comm_quant_mode: int | None = 0,
    comm_mode: str | None = None,
) -> torch.Tensor:
    """The sum over ranks of `x1 @ x2 + bias + x3`, for `x1` `[M, K]` or `[b, s, K]` and `x2` `[K, N]`.

    - fp16 or bf16 throughout.
    - int8 `x1` and `x2`: an int32 `bias`, `dequant_scale` `[1]`, `[N]` or `[1, N]`, `pertoken_scale` fp32 `[M]`, and
      two `comm_quant_scale`s for int8 communication. The output is bf16 for a bf16 `dequant_scale`, otherwise fp16.
    - Float `x1` and an int8, packed int4, fp8 or HiFloat8 `x2`, which counts as `(x2 + antiquant_offset) *
      antiquant_scale`. These are `[1]`, `[N]`, `[1, N]`, or `[ceil(K / antiquant_group_size), N]`.
    """
    with Refusable(hcom):
        _check_common(reduce_op, comm_turn, comm_mode)
        require("x1_dtype", x1_dtype, None)
        require("x2_dtype", x2_dtype, None, hifloat8)
        require("y_dtype", y_dtype, None)
        require("dequant_scale_dtype", dequant_scale_dtype, None)
        require("pertoken_scale_dtype", pertoken_scale_dtype, None)
        require("group_sizes", group_sizes, None)
        require("comm_quant_mode", comm_quant_mode, 0, None)
        antiquant = antiquant_scale, antiquant_offset, check_int("antiquant_group_size", antiquant_group_size)
    scales = pertoken_scale, comm_quant_scale_1, comm_quant_scale_2
    return _reduce(hcom, None, x1, x2, bias, dequant_scale, *antiquant, x2_dtype, x3, *scales)


def npu_mm_all_reduce_add_rms_norm(
    x1: torch.Tensor,
    x2: torch.Tensor,
    residual: torch.Tensor,
    gamma: torch.Tensor,
    hcom: Group | str,
    *,
    reduce_op: str = "sum",
    epsilon: float = 1e-6,
    bias: torch.Tensor | None = None,
    antiquant_scale: torch.Tensor | None = None,
    antiquant_offset: torch.Tensor | None = None,
    dequant_scale: torch.Tensor | None = None,
    antiquant_group_size: int = 0,
    comm_turn: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`y = npu_mm_all_reduce_base(...) + residual` `[b, s, N]`, and its RMSNorm times `gamma` `[N]`."""
    antiquant = antiquant_scale, antiquant_offset, antiquant_group_size
    return _add_rms_norm(x1, x2, residual, gamma, hcom, reduce_op, epsilon, bias, dequant_scale, antiquant, comm_turn)


def npu_mm_all_reduce_add_rms_norm_(
    x1: torch.Tensor,
    x2: torch.Tensor,
    residual: torch.Tensor,
    gamma: torch.Tensor,
    hcom: Group | str,
    *,
    reduce_op: str = "sum",
    epsilon: float = 1e-6,
    bias: torch.Tensor | None = None,
    antiquant_scale: torch.Tensor | None = None,
    antiquant_offset: torch.Tensor | None = None,
    dequant_scale: torch.Tensor | None = None,
    antiquant_group_size: int = 0,
    comm_turn: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`npu_mm_all_reduce_add_rms_norm`, with `y` written into `residual`."""
    antiquant = antiquant_scale, antiquant_offset, antiquant_group_size
    return _add_rms_norm(
        x1, x2, residual, gamma, hcom, reduce_op, epsilon, bias, dequant_scale, antiquant, comm_turn, inplace=True
    )


def _add_rms_norm(
    x1: torch.Tensor,
    x2: torch.Tensor,
    residual: torch.Tensor,
    gamma: torch.Tensor,
    hcom: Group | str,
    reduce_op: str,
    epsilon: float,
    bias: torch.Tensor | None,
    dequant_scale: torch.Tensor | None,
    antiquant: tuple[torch.Tensor | None, torch.Tensor | None, int],
    comm_turn: int,
    inplace: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    with Refusable(hcom):
        _check_common(reduce_op, comm_turn, None)
        antiquant = antiquant[0], antiquant[1], check_int("antiquant_group_size", antiquant[2])
    return _norm(hcom, None, x1, x2, bias, dequant_scale, *antiquant, residual, gamma, epsilon, inplace=inplace)


class _Antiquant(NamedTuple):
    scale: torch.Tensor | None
    offset: torch.Tensor | None
    group_size: int


@entry("npu_all_gather_base_mm", "hcom")
def _gather(
    call: Collective,
    x1: torch.Tensor,
    x2: torch.Tensor,
    world_size: int,
    bias: torch.Tensor | None,
    x1_scale: torch.Tensor | None,
    x2_scale: torch.Tensor | None,
    output_dtype: torch.dtype | None,
    gather_output: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    require("world_size", world_size, call.world)
    w_scale, dtype = _scaled_variant("x1", x1, x2, x1_scale, x2_scale, output_dtype)
    return gather_matmul.body(call, x1, FlatWeight(x2.T), bias, x1_scale, w_scale, dtype, gather_output)


@entry("npu_mm_reduce_scatter_base", "hcom")
def _scatter(
    call: Collective,
    input: torch.Tensor,
    x2: torch.Tensor,
    world_size: int,
    bias: torch.Tensor | None,
    x1_scale: torch.Tensor | None,
    x2_scale: torch.Tensor | None,
    output_dtype: torch.dtype | None,
) -> torch.Tensor:
    require("world_size", world_size, call.world)
    w_scale, dtype = _scaled_variant("input", input, x2, x1_scale, x2_scale, output_dtype)
    return matmul_scatter.body(call, input, FlatWeight(x2.T), bias, x1_scale, w_scale, dtype, bias_per_rank=True)


@entry("npu_mm_all_reduce_base", "hcom")
def _reduce(
    call: Collective,
    x1: torch.Tensor,
    x2: torch.Tensor,
    bias: torch.Tensor | None,
    dequant_scale: torch.Tensor | None,
    antiquant: _Antiquant,
    x2_dtype: str | None,
    x3: torch.Tensor | None,
    pertoken_scale: torch.Tensor | None,
    comm_quant_scale_1: torch.Tensor | None,
    comm_quant_scale_2: torch.Tensor | None,
) -> torch.Tensor:
    weight, w_scale, dtype = _variant(x1, x2, bias, dequant_scale, *antiquant, x2_dtype)
    batch, n, x_scale, first, second = x1.shape[:-1], weight.shape[0], None, None, None
    if w_scale is None:
        _refuse("int8 x1", comm_quant_scale_1=comm_quant_scale_1, comm_quant_scale_2=comm_quant_scale_2)
        _refuse("int8 x1", pertoken_scale=pertoken_scale)
    if pertoken_scale is not None:
        check_tensor("pertoken_scale", pertoken_scale, (torch.float32,), (math.prod(batch),))
        x_scale = pertoken_scale.view(batch)
    if comm_quant_scale_1 is not None or comm_quant_scale_2 is not None:
        first = _per_channel("comm_quant_scale_1", comm_quant_scale_1, (dtype,), n)
        second = _per_channel("comm_quant_scale_2", comm_quant_scale_2, (dtype,), n)
    if x3 is not None:
        check_tensor("x3", x3, (dtype,), (*batch, n))
    common_device(x1=x1, x3=x3, pertoken_scale=x_scale, comm_quant_scale_1=first, comm_quant_scale_2=second)
    return matmul_reduce.body(call, x1, weight, bias, x_scale, w_scale, dtype, x3, first, second, bias_per_rank=True)


@entry("npu_mm_all_reduce_add_rms_norm", "hcom")
def _norm(
    call: Collective,
    x1: torch.Tensor,
    x2: torch.Tensor,
    bias: torch.Tensor | None,
    dequant_scale: torch.Tensor | None,
    antiquant: _Antiquant,
    residual: torch.Tensor,
    gamma: torch.Tensor,
    epsilon: float,
    *,
    inplace: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    weight, w_scale, dtype = _variant(x1, x2, bias, dequant_scale, *antiquant, None)
    check_tensor("residual", residual, (dtype,), ("b", "s", weight.shape[0]))
    if (rows := math.prod(x1.shape[:-1])) != residual.shape[0] * residual.shape[1]:
        raise ValueError(f"residual must be [b, s, N] with b * s = {rows}, got {list(residual.shape)}")
    if not (isinstance(epsilon, Real) and 0 < float(epsilon) < 1):
        raise ValueError(f"epsilon must lie between 0 and 1, got {epsilon!r}")
    matmul = x1.reshape(*residual.shape[:2], x1.shape[-1]), weight, bias, None, w_scale
    return matmul_norm.body(call, *matmul, residual, gamma, epsilon, bias_per_rank=True, inplace=inplace)


def _check_common(reduce_op: str, comm_turn: int, comm_mode: str | None) -> None:
    require("reduce_op", reduce_op, "sum")
    require("comm_turn", comm_turn, 0)
    if not isinstance(comm_mode, str | None):  # it picks an Ascend engine, so any name will do
        raise TypeError(f"comm_mode must be a string or None, got {comm_mode!r}")


def _scaled_variant(
    name: str,
    x1: torch.Tensor,
    x2: torch.Tensor,
    x1_scale: torch.Tensor | None,
    x2_scale: torch.Tensor | None,
    output_dtype: torch.dtype | None,
) -> tuple[torch.Tensor | None, torch.dtype | None]:
    """The weight's scale, and the output's dtype."""
    check_tensor(name, x1, _INPUTS, ("M", "K"))
    _check_dense(x2, x1)
    if x1.dtype != torch.int8:
        _refuse(f"int8 {name}", x1_scale=x1_scale, x2_scale=x2_scale)
        require("output_dtype", output_dtype, None, x1.dtype)
        common_device(**{name: x1}, x2=x2)
        return None, None
    w_scale = _per_channel("x2_scale", x2_scale, (torch.float32, *_PACKED), x2.shape[1])
    if x1_scale is not None:
        check_tensor("x1_scale", x1_scale, (torch.float32,), (x1.shape[0], 1))
    if w_scale.dtype in _PACKED:
        require("output_dtype", output_dtype, None, torch.float16)
        output_dtype = torch.float16
    require("output_dtype", output_dtype, None, *HALF_FLOATS)
    common_device(**{name: x1}, x2=x2, x1_scale=x1_scale, x2_scale=w_scale)
    return _unpacked(w_scale), output_dtype


def _variant(
    x1: torch.Tensor,
    x2: torch.Tensor,
    bias: torch.Tensor | None,
    dequant_scale: torch.Tensor | None,
    scale: torch.Tensor | None,
    offset: torch.Tensor | None,
    group_size: int,
    x2_dtype: str | None,
) -> tuple[FlatWeight, torch.Tensor | None, torch.dtype]:
    """The `[N, K]` weight, the scale of an int8 product, and the output's dtype."""
    check_tensor("x1", x1, _INPUTS)
    if x1.ndim not in (2, 3):
        raise ValueError(f"x1 must have shape [M, K] or [b, s, K], got {list(x1.shape)}")
    check_tensor("x2", x2, shape=("K", "N"))
    common_device(x1=x1, x2=x2)
    if x1.dtype != torch.int8:
        _refuse("int8 x1", dequant_scale=dequant_scale)
        if x2.dtype not in FLOATS:
            return _quantized_weight(x2, x1.shape[-1], scale, offset, group_size, x2_dtype), None, x1.dtype

    antiquant = {"antiquant_scale": scale, "antiquant_offset": offset, "antiquant_group_size": group_size or None}
    _refuse("float x1 with a quantised x2", **antiquant, x2_dtype=x2_dtype)
    _check_dense(x2, x1)
    if x1.dtype != torch.int8:
        return FlatWeight(x2.T), None, x1.dtype
    if bias is not None:
        check_tensor("bias", bias, (torch.int32,))
    w_scale = _per_channel("dequant_scale", dequant_scale, (*FLOATS, *_PACKED), x2.shape[1], or_one=True)
    common_device(x1=x1, dequant_scale=w_scale)
    return FlatWeight(x2.T), _unpacked(w_scale), torch.bfloat16 if w_scale.dtype == torch.bfloat16 else torch.float16


def _check_dense(x2: torch.Tensor, x1: torch.Tensor) -> None:
    check_tensor("x2", x2, (x1.dtype,), ("K", "N"))
    _check_depth(x2, x1.shape[-1])


def _check_depth(x2: torch.Tensor, k: int) -> None:
    if x2.shape[0] != k:
        hint = "; if it is [N, K], as nn.Linear's weight is, pass x2.T" if x2.shape[1] == k else ""
        raise ValueError(f"x2 must have shape [{k}, N], got {list(x2.shape)}{hint}")


def _quantized_weight(
    x2: torch.Tensor, k: int, scale: Any, offset: torch.Tensor | None, group_size: int, format: str | None
) -> FlatWeight:
    check_tensor("x2", x2, (torch.int8, torch.uint8) if format else _NARROW)
    n = x2.shape[1]
    if x2.dtype != torch.int32:
        _check_depth(x2, k)
    elif x2.shape[0] == k:
        format, n = "int4_n", 8 * n
    elif 8 * x2.shape[0] != k:
        packed = f", or [{k // 8}, N] if packed along K" if k % 8 == 0 else ""
        raise ValueError(f"x2 must have shape [{k}, N]{packed}, got {list(x2.shape)}")
    check_tensor("antiquant_scale", scale, FLOATS)
    if offset is not None:
        check_tensor("antiquant_offset", offset, (scale.dtype,), scale.shape)
        if format == hifloat8 or x2.is_floating_point():
            _refuse("an int8 or int4 x2", antiquant_offset=offset)
    common_device(x2=x2, antiquant_scale=scale, antiquant_offset=offset)
    if not group_size:
        scale = _per_channel("antiquant_scale", scale, FLOATS, n, or_one=True)
        return FlatWeight(x2.T, scale, None if offset is None else offset.flatten(), format or "", 0, n, k)
    if group_size % 32 or group_size >= k:
        raise ValueError(f"antiquant_group_size must be a multiple of 32 below K = {k}, or 0, got {group_size}")
    check_tensor("antiquant_scale", scale, shape=(cdiv(k, group_size), n))
    return FlatWeight(x2.T, scale.T, None if offset is None else offset.T, format or "", group_size, n, k)


def _per_channel(name: str, scale: Any, dtypes: tuple[torch.dtype, ...], n: int, or_one: bool = False) -> torch.Tensor:
    check_tensor(name, scale, dtypes)
    if scale.shape not in ((n,), (1, n)) and not (or_one and scale.numel() == 1):
        raise ValueError(f"{name} must have shape {'[1], ' * or_one}[{n}] or [1, {n}], got {list(scale.shape)}")
    return scale.flatten()


def _unpacked(scale: torch.Tensor) -> torch.Tensor:
    """A packed scale's low 32 bits are an fp32. This is a view, so it costs no launch."""
    return scale[:, None].view(torch.float32)[:, 0] if scale.dtype in _PACKED else scale


def _refuse(belongs_to: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is only for {belongs_to}; leave it out")
