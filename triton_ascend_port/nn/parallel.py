"""Tensor-parallel linear layers, whose communication hides behind their matmuls."""

from typing import Any, ClassVar, Self

import torch

from .. import collectives
from ..collectives.refusals import Refusable
from ..runtime.checks import FLOATS, HALF_FLOATS, check_tensor, common_device
from ..runtime.operators import autocast_dtype
from ..sparse.quantize import quantize_rows
from ..symmetric import Group, resolve_group
from .sparse_linear import SparseLinear

__all__ = ["ColumnParallelLinear", "RowParallelLinear"]

Linear = torch.nn.Linear | SparseLinear


class _ParallelLinear(torch.nn.Module):
    _split: ClassVar[int]  # the axis of the [N, K] weight

    def __init__(self, shard: Linear, group: Group | str | None = None, *, sequence_parallel: bool = False) -> None:
        super().__init__()
        _check_linear("shard", shard)
        self.shard, self.group, self.sequence_parallel = shard, group, sequence_parallel

    @classmethod
    def from_linear(
        cls,
        linear: Linear,
        group: Group | str | None = None,
        *,
        sequence_parallel: bool = False,
        part: range | None = None,
    ) -> Self:
        """Copy this rank's part of the whole layer, an `nn.Linear` or a `SparseLinear`. It talks to no peer.

        `part` is the outputs of a column layer, or the inputs of a row layer, that this rank takes: by default an equal
        share. The parts of a row layer must cover its inputs once.
        """
        _check_linear("linear", linear)
        members = resolve_group(group)
        rank, world, features = members.rank(), members.size(), linear.weight.shape[cls._split]
        name = ("linear.out_features", "linear.in_features")[cls._split]
        if part is None:
            if features % world:
                raise ValueError(f"{name} must be a multiple of the {world} ranks, got {features}; or pass part")
            part = range(rank * features // world, (rank + 1) * features // world)
        if not (isinstance(part, range) and part.step == 1 and 0 <= part.start <= part.stop <= features):
            raise ValueError(f"part must be a range(start, stop) within {name}, {features}; got {part!r}")
        start, size = part.start, len(part)
        channels = slice(start, start + size) if cls._split == 0 else slice(None)
        bias = None if linear.bias is None or (cls._split == 1 and rank) else linear.bias.detach()[channels]

        shard: Linear
        if isinstance(linear, SparseLinear):
            weight, scale = linear.weight.narrow(cls._split, start, size), linear.weight_scale[channels]
            shard = SparseLinear.from_quantized(weight, scale, bias, linear.input_scale, linear.input_zero_point)
        else:
            mine = linear.weight.detach().narrow(cls._split, start, size).clone(memory_format=torch.contiguous_format)
            shard = torch.nn.Linear(mine.shape[1], mine.shape[0], bias=False, device="meta")
            shard.weight = torch.nn.Parameter(mine, requires_grad=False)
            if bias is not None:
                shard.bias = torch.nn.Parameter(bias.clone(), requires_grad=False)
        return cls(shard, group, sequence_parallel=sequence_parallel)

    def extra_repr(self) -> str:
        return f"sequence_parallel={self.sequence_parallel}"

    def _operands(self, x: torch.Tensor) -> tuple[dict[str, Any], torch.dtype]:
        """A collective's arguments, and the output's dtype."""
        shard: Any = self._modules["shard"]  # a module's attribute lookup takes a microsecond
        with Refusable(self.group):
            check_tensor("x", x, FLOATS)
            if (dtype := autocast_dtype(x)) not in HALF_FLOATS:
                raise TypeError(f"x must be fp16 or bf16, got {dtype}; cast it and the layer, or use torch.autocast")
            if not isinstance(shard, SparseLinear):
                weight = shard.weight
                if (x.dtype != dtype or weight.dtype != dtype) and torch.is_autocast_enabled(x.device.type):
                    x, weight = x.to(dtype), weight.to(dtype)
                return {"x": x, "weight": weight, "bias": shard.bias, "group": self.group}, dtype
            if x.ndim < 2:
                raise ValueError(f"x must have shape [M, ..., {shard.in_features}], got {list(x.shape)}")
            weight, w_scale, input_scale = shard.weight, shard.weight_scale, shard.input_scale
            common_device(x=x, weight=weight.packed)
            quantized, x_scale = quantize_rows(x, None, input_scale, shard.input_zero_point, 16)
            bias: torch.Tensor | None = shard.bias
            if input_scale is not None and shard.offset is not None:
                shift = shard.offset * w_scale * input_scale  # the zero point's share of every row
                bias = shift if bias is None else shift + bias
        scales = {"x_scale": x_scale, "w_scale": w_scale}
        return {"x": quantized, "weight": weight, "bias": bias, "group": self.group, **scales}, dtype


class ColumnParallelLinear(_ParallelLinear):
    """This rank's `N / ranks` outputs of a linear layer: fp16 or bf16 `[M, ..., K]` to `[M, ..., N / ranks]`.

    With `sequence_parallel` the input is this rank's `[M / ranks, ..., K]`, and is gathered under the matmul. Make one
    with `from_linear`, or around a `shard` that already holds this rank's part.
    """

    _split = 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`[M, ..., K]`, or this rank's rows of it, to `[M, ..., N / ranks]` in x's dtype or autocast's."""
        if not self.sequence_parallel:
            return self.shard(x)
        operands, dtype = self._operands(x)
        return collectives.all_gather_matmul(**operands, out_dtype=dtype)


class RowParallelLinear(_ParallelLinear):
    """A linear layer over inputs that the ranks share out: fp16 or bf16 `[M, ..., K / ranks]` to `[M, ..., N]`.

    With `sequence_parallel` the output is this rank's `[M / ranks, ..., N]`. Make one with `from_linear`, or around a
    `shard` that already holds this rank's part. Every shard's bias is added, so only one should have it.
    """

    _split = 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`[M, ..., K / ranks]` to `[M, ..., N]`, or this rank's rows of it, in x's dtype or autocast's."""
        operands, dtype = self._operands(x)
        reduce = collectives.matmul_reduce_scatter if self.sequence_parallel else collectives.matmul_all_reduce
        return reduce(**operands, out_dtype=dtype, bias_per_rank=True)

    def add_rms_norm(
        self, x: torch.Tensor, residual: torch.Tensor, gamma: torch.Tensor, *, eps: float = 1e-6, inplace: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`y = self(x) + residual` `[M, ..., N]`, and its RMSNorm times `gamma` `[N]`, fused. Returns both.

        `residual` and both results have the output's dtype. With `inplace`, `y` is `residual`.
        """
        if self.sequence_parallel:
            with Refusable(self.group):
                raise ValueError("add_rms_norm needs all rows on every rank, so sequence_parallel must be False")
        return collectives.matmul_all_reduce_rms_norm(
            **self._operands(x)[0], residual=residual, gamma=gamma, eps=eps, inplace=inplace, bias_per_rank=True
        )


def _check_linear(name: str, linear: object) -> None:
    if not isinstance(linear, Linear):
        raise TypeError(f"{name} must be a torch.nn.Linear or a SparseLinear, got {type(linear).__name__}")
