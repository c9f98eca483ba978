"""torch_npu's and MindSpeed's fused collectives. Weights are `[K, N]`, and every rank that passes a bias adds it.

Each is an entry point of its own around the body of the native one, so that a repeated call skips the translation too.
"""

import functools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch

from ..collectives.entry import entry
from ..collectives.gather import gather_matmul
from ..collectives.reduce import Norm, WireScales, matmul_norm, matmul_reduce, matmul_scatter
from ..collectives.refusals import Refusable
from ..runtime.checks import check_int, check_tensor, common_device
from ..symmetric import Collective, Group
from .matmul_variants import ReducedMatmul, ShardedMatmul, hifloat8, per_channel, refuse
from .quantization import require

__all__ = [
    "hifloat8",
    "npu_all_gather_base_mm",
    "npu_mm_all_reduce_add_rms_norm",
    "npu_mm_all_reduce_add_rms_norm_",
    "npu_mm_all_reduce_base",
    "npu_mm_reduce_scatter_base",
]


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
        flat = x1, x2, bias, x1_scale, x2_scale, output_dtype, check_int("world_size", world_size), bool(gather_output)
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
        flat = input, x2, bias, x1_scale, x2_scale, output_dtype, check_int("world_size", world_size)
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
    with Refusable(hcom):
        _check_common(reduce_op, comm_turn, None)
        antiquant = antiquant_scale, antiquant_offset, check_int("antiquant_group_size", antiquant_group_size)
    return _norm(hcom, None, x1, x2, bias, dequant_scale, *antiquant, residual, gamma, epsilon)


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
    with Refusable(hcom):
        _check_common(reduce_op, comm_turn, None)
        antiquant = antiquant_scale, antiquant_offset, check_int("antiquant_group_size", antiquant_group_size)
    return _norm(hcom, None, x1, x2, bias, dequant_scale, *antiquant, residual, gamma, epsilon, inplace=True)


@entry("npu_all_gather_base_mm", "hcom")
def _gather(
    call: Collective, matmul: ShardedMatmul, world_size: int, gather_output: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    require("world_size", world_size, call.world)
    return gather_matmul.body(call, matmul.native("x1"), gather_output)


@entry("npu_mm_reduce_scatter_base", "hcom")
def _scatter(call: Collective, matmul: ShardedMatmul, world_size: int) -> torch.Tensor:
    require("world_size", world_size, call.world)
    return matmul_scatter.body(call, matmul.native("input"), bias_per_rank=True)


@entry("npu_mm_all_reduce_base", "hcom")
def _reduce(
    call: Collective,
    matmul: ReducedMatmul,
    x2_dtype: str | None,
    x3: torch.Tensor | None,
    pertoken_scale: torch.Tensor | None,
    comm_quant_scale_1: torch.Tensor | None,
    comm_quant_scale_2: torch.Tensor | None,
) -> torch.Tensor:
    native, dtype = matmul.native(x2_dtype)
    x1, first, second = matmul.x1, None, None
    batch, n = x1.shape[:-1], native.weight.shape[0]
    if x1.dtype != torch.int8:
        refuse("int8 x1", comm_quant_scale_1=comm_quant_scale_1, comm_quant_scale_2=comm_quant_scale_2)
        refuse("int8 x1", pertoken_scale=pertoken_scale)
    if pertoken_scale is not None:
        check_tensor("pertoken_scale", pertoken_scale, (torch.float32,), (math.prod(batch),))
        native = native._replace(x_scale=pertoken_scale.view(batch))
    if comm_quant_scale_1 is not None or comm_quant_scale_2 is not None:
        first = per_channel("comm_quant_scale_1", comm_quant_scale_1, (dtype,), n)
        second = per_channel("comm_quant_scale_2", comm_quant_scale_2, (dtype,), n)
    if x3 is not None:
        check_tensor("x3", x3, (dtype,), (*batch, n))
    common_device(x1=x1, x3=x3, pertoken_scale=pertoken_scale, comm_quant_scale_1=first, comm_quant_scale_2=second)
    return matmul_reduce.body(call, native, x3, WireScales(first, second), bias_per_rank=True)


@entry("npu_mm_all_reduce_add_rms_norm", "hcom")
def _norm(
    call: Collective, matmul: ReducedMatmul, norm: Norm, *, inplace: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    (native, dtype), x1, (residual, _, epsilon) = matmul.native(), matmul.x1, norm
    check_tensor("residual", residual, (dtype,), ("b", "s", native.weight.shape[0]))
    if (rows := math.prod(x1.shape[:-1])) != residual.shape[0] * residual.shape[1]:
        raise ValueError(f"residual must be [b, s, N] with b * s = {rows}, got {list(residual.shape)}")
    if not (isinstance(epsilon, Real) and 0 < float(epsilon) < 1):
        raise ValueError(f"epsilon must lie between 0 and 1, got {epsilon!r}")
    native = native._replace(x=x1.reshape(*residual.shape[:2], x1.shape[-1]))
    return matmul_norm.body(call, native, norm, bias_per_rank=True, inplace=inplace)


def _check_common(reduce_op: str, comm_turn: int, comm_mode: str | None) -> None:
    require("reduce_op", reduce_op, "sum")
    require("comm_turn", comm_turn, 0)
    if not isinstance(comm_mode, str | None):  # it picks an Ascend engine, so any name will do
        raise TypeError(f"comm_mode must be a string or None, got {comm_mode!r}")
