"""The matmul of a collective: its checked operands, and their product on one rank."""

import math
from typing import Literal, NamedTuple, get_args

import torch

from ..gemm.epilogue import Epilogue
from ..gemm.operands import as_matrix, as_vector
from ..gemm.product import matmul
from ..gemm.weights import QuantizedWeight
from ..runtime.checks import FLOATS, HALF_FLOATS, check_dtype, check_tensor, common_device
from ..runtime.steps import Run, Steps, at_once
from ..sparse import SparseWeight
from ..sparse.matmul import MAX_K, flat_scale, sparse_matmul_into
from .summing import as_finish, sum_stack

Weight = torch.Tensor | QuantizedWeight | SparseWeight
Mode = Literal["fused", "serial", "compute", "communication"]

_MODES = get_args(Mode)
_X_DTYPES = (*HALF_FLOATS, torch.int8)
_INT8_BIASES = (*FLOATS, torch.int32)


class Operands(NamedTuple):
    x: torch.Tensor  # [M, K]
    weight: Weight
    bias: torch.Tensor | None
    x_scale: torch.Tensor | None  # 1-D, as is w_scale
    w_scale: torch.Tensor | None
    addend: torch.Tensor | None  # [M, N]
    out_dtype: torch.dtype

    def epilogue(self) -> Epilogue:
        addend = None if self.addend is None else as_matrix(self.addend)
        return Epilogue(as_vector(self.w_scale), as_vector(self.x_scale), as_vector(self.bias), addend)

    def narrow(self, rows: range, shards: int = 1) -> "Operands":
        """Only these `rows` of each of `shards` equal parts: views of one part, and copies of several."""

        def part(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.unflatten(0, (shards, -1))[:, rows.start : rows.stop].flatten(0, 1)

        x_scale = self.x_scale if self.x_scale is None or len(self.x_scale) == 1 else part(self.x_scale)
        return self._replace(x=part(self.x), x_scale=x_scale, addend=None if self.addend is None else part(self.addend))


def check_operands(
    x: torch.Tensor,
    weight: Weight,
    bias: torch.Tensor | None,
    x_scale: torch.Tensor | None,
    w_scale: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    mode: str,
    addend: torch.Tensor | None = None,
) -> Operands:
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, got {mode!r}")
    check_tensor("x", x, _X_DTYPES)
    stored = _check_weight(weight, x.dtype)
    n, k = weight.shape
    if x.ndim < 2 or x.shape[-1] != k:
        raise ValueError(f"x must have shape [M, ..., {k}] for a weight of [N, K] = [{n}, {k}], got {list(x.shape)}")
    batch = x.shape[:-1]

    if x.dtype == torch.int8:
        if k >= MAX_K:
            raise ValueError(f"K must be below {MAX_K} for int8 x, or the int32 sums could overflow, got {k}")
        x_scale, w_scale = flat_scale("x_scale", x_scale, batch), flat_scale("w_scale", w_scale, (n,))
        check_dtype("out_dtype", out_dtype := out_dtype or torch.bfloat16, HALF_FLOATS)
    elif x_scale is not None or w_scale is not None:
        raise ValueError(
            f"x_scale and w_scale are for int8 x, got x of {x.dtype}; a QuantizedWeight holds its own scale"
        )
    else:
        check_dtype("out_dtype", out_dtype := out_dtype or x.dtype, (x.dtype,))
    if bias is not None:
        check_tensor("bias", bias, _INT8_BIASES if x.dtype == torch.int8 else FLOATS, (n,))
    if addend is not None:
        check_tensor("addend", addend, (out_dtype,), (*batch, n))
        addend = as_rows(addend)
    common_device(x=x, weight=stored, bias=bias, x_scale=x_scale, w_scale=w_scale, addend=addend)
    return Operands(as_rows(x), weight, bias, x_scale, w_scale, addend, out_dtype)


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """`[..., n]` as `[rows, n]`; a copy only if the leading axes do not merge."""
    return tensor if tensor.ndim == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def multiply(operands: Operands, out: torch.Tensor, counters: torch.Tensor | None = None, run: Run = at_once) -> None:
    """This rank's product, into `out` `[M, N]` with contiguous rows. `counters` is `Collective.counters()`."""
    x, weight, bias, x_scale, w_scale, addend, _ = operands
    if not isinstance(weight, SparseWeight):
        matmul(x, weight, operands.epilogue(), out, counters, run)
        return
    float_bias, offset = (None, bias) if bias is not None and bias.dtype == torch.int32 else (bias, None)
    product = out if addend is None else torch.empty_like(out)
    sparse_matmul_into(product, x, weight.packed, x_scale, w_scale, float_bias, offset, run)
    if addend is not None:
        run(sum_stack, product[None], as_finish(out, addend))


def prepare_products(products: list[tuple[Operands, torch.Tensor]], counters: torch.Tensor | None = None) -> Steps:
    """`multiply` for later, with all its memory taken now: running out after a round has begun faults the window."""
    steps = Steps()
    for operands, out in products:
        multiply(operands, out, counters, steps)
    return steps


def _check_weight(weight: object, x_dtype: torch.dtype) -> torch.Tensor:
    """Returns the tensor that holds the weight."""
    if isinstance(weight, torch.Tensor):
        check_tensor("weight", weight, shape=("N", "K"))
        if weight.dtype != x_dtype:
            raise TypeError(
                f"weight must be {x_dtype} like x, got {weight.dtype}; "
                "for fp16 or bf16 x, a narrower weight goes in a QuantizedWeight"
            )
        return weight
    if isinstance(weight, QuantizedWeight):
        if x_dtype == torch.int8:
            raise TypeError(
                "x must be fp16 or bf16 for a QuantizedWeight; with int8 x, pass an int8 weight and w_scale"
            )
        return weight.codes
    if isinstance(weight, SparseWeight):
        if x_dtype != torch.int8:
            raise TypeError(f"x must be torch.int8 for a SparseWeight, got {x_dtype}; see quantize_per_token")
        return weight.packed
    raise TypeError(f"weight must be a tensor, a QuantizedWeight or a SparseWeight, got {type(weight).__name__}")
