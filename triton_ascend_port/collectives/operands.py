"""The matmul of a collective: its checked operands, and their product on one rank."""

from typing import Literal, NamedTuple, get_args

import torch

from ..gemm.epilogue import Epilogue
from ..gemm.operands import as_matrix, as_vector
from ..gemm.product import DenseWeight
from ..gemm.product import matmul as dense_matmul
from ..gemm.quantized import check_int8_depth
from ..gemm.weights import QuantizedWeight
from ..runtime.checks import FLOATS, HALF_FLOATS, check_dtype, check_tensor, common_device
from ..runtime.steps import Run, Steps, at_once
from ..sparse import SparseWeight
from ..sparse.matmul import flat_scale, sparse_matmul_into
from ..sparse.quantize import as_rows
from ..sparse.weight import check_packed
from .summing import as_finish, sum_stack

Weight = torch.Tensor | QuantizedWeight | SparseWeight
Mode = Literal["fused", "serial", "compute", "communication"]

_MODES = get_args(Mode)
_X_DTYPES = (*HALF_FLOATS, torch.int8)
_INT8_BIASES = (*FLOATS, torch.int32)


class FlatWeight(NamedTuple):
    """Any `Weight` as an operator takes it."""

    data: torch.Tensor
    scale: torch.Tensor | None = None
    offset: torch.Tensor | None = None
    format: str = "dense"  # or "sparse", a QuantizedWeight's, or "" for the one that follows from the dtype
    group_size: int = 0
    n: int = 0  # unless it is dense
    k: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return (self.data.shape[0], self.data.shape[1]) if self.format == "dense" else (self.n, self.k)

    def built(self) -> DenseWeight:
        """Unless it is sparse."""
        if self.format == "dense":
            return self.data
        assert self.scale is not None
        return QuantizedWeight(
            self.data, self.scale, self.offset, group_size=self.group_size, format=self.format or None
        )


def flat_weight(weight: Weight) -> tuple:
    """The members of a `FlatWeight`."""
    if isinstance(weight, torch.Tensor):
        return weight, None, None, "dense", 0, 0, 0
    if isinstance(weight, QuantizedWeight):
        return weight.data, weight.scale, weight.offset, weight.format, weight.group_size, *weight.shape
    if isinstance(weight, SparseWeight):
        return weight.packed, None, None, "sparse", 0, *weight.shape
    hint = "; pass its .weight, or see tap.nn" if isinstance(weight, torch.nn.Module) else ""
    raise TypeError(f"weight must be a tensor, a QuantizedWeight or a SparseWeight, got {type(weight).__name__}{hint}")


class Matmul(NamedTuple):
    """As the caller gave it. `check_operands` makes it `Operands`."""

    x: torch.Tensor
    weight: FlatWeight
    bias: torch.Tensor | None = None
    x_scale: torch.Tensor | None = None
    w_scale: torch.Tensor | None = None
    out_dtype: torch.dtype | None = None


class Operands(NamedTuple):
    x: torch.Tensor  # [M, K]
    weight: FlatWeight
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


def check_operands(matmul: Matmul, mode: str, addend: torch.Tensor | None = None) -> Operands:
    x, weight, bias, x_scale, w_scale, out_dtype = matmul
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, got {mode!r}")
    check_tensor("x", x)
    if x.dtype not in _X_DTYPES:
        raise TypeError(f"x must be torch.float16, torch.bfloat16 or torch.int8, got {x.dtype}; cast it and the weight")
    _check_weight(weight, x.dtype)
    n, k = weight.shape
    if x.ndim < 2 or x.shape[-1] != k:
        hint = "; if the weight is [K, N], pass weight.T" if x.ndim >= 2 and x.shape[-1] == n else ""
        raise ValueError(
            f"x must have shape [M, ..., {k}] for a weight of [N, K] = [{n}, {k}], got {list(x.shape)}{hint}"
        )
    batch = x.shape[:-1]

    if x.dtype == torch.int8:
        check_int8_depth(k)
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
    common_device(x=x, weight=weight.data, bias=bias, x_scale=x_scale, w_scale=w_scale, addend=addend)
    return Operands(as_rows(x), weight, bias, x_scale, w_scale, addend, out_dtype)


def multiply(operands: Operands, out: torch.Tensor, counters: torch.Tensor | None = None, run: Run = at_once) -> None:
    """This rank's product, into `out` `[M, N]` with contiguous rows. `counters` is `Collective.counters()`."""
    x, weight, bias, x_scale, w_scale, addend, _ = operands
    if weight.format != "sparse":
        dense_matmul(x, weight.built(), operands.epilogue(), out, counters, run)
        return
    float_bias, offset = (None, bias) if bias is not None and bias.dtype == torch.int32 else (bias, None)
    product = out if addend is None else torch.empty_like(out)
    sparse_matmul_into(product, x, weight.data, x_scale, w_scale, float_bias, offset, run)
    if addend is not None:
        run(sum_stack, product[None], as_finish(out, addend))


def prepare_products(products: list[tuple[Operands, torch.Tensor]], counters: torch.Tensor | None = None) -> Steps:
    """`multiply` for later, with all its memory taken now: running out after a round has begun faults the window."""
    steps = Steps()
    for operands, out in products:
        multiply(operands, out, counters, steps)
    return steps


def _check_weight(weight: FlatWeight, x_dtype: torch.dtype) -> None:
    if weight.format == "dense":
        check_tensor("weight", weight.data, shape=("N", "K"))
        if (dtype := weight.data.dtype) != x_dtype:
            hint = "cast it" if dtype in FLOATS else "for fp16 or bf16 x, a narrower weight goes in a QuantizedWeight"
            hint = "quantize_per_token(weight) gives it and w_scale" if x_dtype == torch.int8 else hint
            raise TypeError(f"weight must be {x_dtype} like x, got {dtype}; {hint}")
    elif weight.format == "sparse":
        if x_dtype != torch.int8:
            raise TypeError(f"x must be torch.int8 for a SparseWeight, got {x_dtype}; see quantize_per_token")
        check_packed(weight.data, weight.n, weight.k)
    elif x_dtype == torch.int8:
        raise TypeError("x must be fp16 or bf16 for a QuantizedWeight; with int8 x, pass an int8 weight and w_scale")
