"""A linear layer with 2:4 sparse int8 weights and int8 activations."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

from ..runtime.checks import FLOATS, check_dtype, check_int, check_tensor, common_device
from ..runtime.operators import autocast_dtype
from ..sparse import SparseWeight, quantize_per_token
from ..sparse.groups import check_2_4, first_where
from ..sparse.matmul import check_weight, check_width, flat_scale, packed_matmul
from ..sparse.quantize import quantize_rows
from ..sparse.self_check import usable_kernels

__all__ = ["SparseLinear"]

_FORMAT_VERSION = 1
_REQUIRED = ("header", "values", "bitmask", "weight_scale")
_OPTIONAL = ("bias", "input_scale", "input_zero_point")


class SparseLinear(torch.nn.Module):
    """`nn.Linear` for inference, in two launches: quantise the input, then a sparse matmul with its scales and bias.

    The input is fp16, bf16 or fp32 `[..., in_features]`, and the output `[..., out_features]` in the same dtype, or in
    that of `torch.autocast`. It is quantised per token, unless the layer has a static `input_scale`. The constructor
    gives a layer of zeros for `load_state_dict` to fill; `from_linear` and `from_quantized` give one with weights.

    The state dict holds the weight as `SparseWeight.to_bitmask` gives it, under a header of the format's version, the
    shape and a checksum. It does not depend on the card or on the kernels' layout.
    """

    packed: torch.Tensor
    weight_scale: torch.Tensor
    input_scale: torch.Tensor | None
    input_zero_point: torch.Tensor | None
    offset: torch.Tensor | None
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = check_int("in_features", in_features)
        self.out_features = check_int("out_features", out_features)
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        check_dtype("dtype", zeros.dtype, FLOATS)
        weight = SparseWeight.zeros((out_features, in_features), zeros.device)
        self._adopt(weight, torch.ones_like(zeros), zeros if bias else None, None, None)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear) -> Self:
        """Quantise a layer per channel. Its weight must already be 2:4, as `prune_2_4` makes it: this never prunes."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
        return cls.from_float(linear.weight, linear.bias)

    @classmethod
    @torch.no_grad()
    def from_float(cls, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Self:
        """`from_linear` for a float 2:4 `weight` `[N, K]` and its `bias` `[N]`."""
        check_tensor("weight", weight, FLOATS, ("N", "K"))
        check_2_4(weight)  # before rounding, which could turn a third small weight into zero and so hide it
        quantized, scale = quantize_per_token(weight)
        if bad := first_where(~scale.isfinite()):
            raise ValueError(f"weight must be finite, but row {bad[0]} holds {float(scale[bad[0]])}")
        return cls.from_quantized(SparseWeight.from_dense(quantized), scale, bias)

    @classmethod
    @torch.no_grad()
    def from_quantized(
        cls,
        weight: SparseWeight,
        weight_scale: torch.Tensor,
        bias: torch.Tensor | None = None,
        input_scale: torch.Tensor | None = None,
        input_zero_point: torch.Tensor | None = None,
    ) -> Self:
        """A layer around `weight`, `[N, K]`, which it shares.

        `weight_scale` is float `[N]`, `[N, 1]` or one element, and `bias` float `[N]`. With `input_scale`, one float,
        and optionally `input_zero_point`, one int8, the input becomes `round(x / input_scale + input_zero_point)`.
        """
        check_weight(weight)
        rows, columns = weight.shape
        check_tensor("weight_scale", weight_scale, FLOATS)
        flat_scale("weight_scale", weight_scale, (rows,))
        if bad := first_where(~weight_scale.flatten().isfinite()):
            raise ValueError(f"weight_scale must be finite, got {float(weight_scale.flatten()[bad[0]])} at {bad[0]}")
        if bias is not None:
            check_tensor("bias", bias, FLOATS, (rows,))
        _check_static_input(input_scale, input_zero_point)
        common_device(
            weight=weight.packed,
            weight_scale=weight_scale,
            bias=bias,
            input_scale=input_scale,
            input_zero_point=input_zero_point,
        )
        layer = cls(columns, rows, device="meta")
        layer._adopt(weight, weight_scale, bias, input_scale, input_zero_point)
        return layer

    @property
    def weight(self) -> SparseWeight:
        """`[out_features, in_features]`. The real weight is this times `weight_scale`, fp32 `[out_features]`."""
        return SparseWeight(self.packed, (self.out_features, self.in_features))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Floats `[..., in_features]` to `[..., out_features]`, in the same dtype or in that of `torch.autocast`."""
        check_tensor("input", input, FLOATS)
        sizes = self.out_features, self.in_features
        check_width("input", input, *sizes)
        buffers: dict[str, Any] = self._buffers  # a module's attribute lookup takes a microsecond
        packed, dtype = buffers["packed"], autocast_dtype(input)
        if input.device != packed.device:
            common_device(input=input, weight=packed)
        x, x_scale = quantize_rows(input, None, buffers["input_scale"], buffers["input_zero_point"], 16)
        return packed_matmul(x, packed, *sizes, x_scale, buffers["weight_scale"], self.bias, buffers["offset"], dtype)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"input={'dynamic' if self.input_scale is None else 'static'}"
        )

    def _adopt(
        self,
        weight: SparseWeight,
        weight_scale: torch.Tensor,
        bias: torch.Tensor | None,
        input_scale: torch.Tensor | None,
        zero_point: torch.Tensor | None,
    ) -> None:
        def own(tensor: torch.Tensor | None, size: int, dtype: torch.dtype) -> Any:
            return None if tensor is None else tensor.detach().flatten().expand(size).to(dtype, copy=True).contiguous()

        rows = self.out_features
        buffers = {
            "packed": weight.packed,
            "weight_scale": own(weight_scale, rows, torch.float32),
            "input_scale": own(input_scale, 1, torch.float32),
            "input_zero_point": own(zero_point, 1, torch.int8),
            "offset": None if zero_point is None else -zero_point.flatten().int() * weight.row_sums(),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)
        self.register_parameter(
            "bias", None if bias is None else torch.nn.Parameter(own(bias, rows, bias.dtype), False)
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`.half()`, `.type()` and their like cast the bias alone. The rest only follows it to its device."""

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            allowed = FLOATS if tensor is self.bias else (tensor.dtype,)
            return result if result.dtype in allowed else tensor.to(result.device)

        super()._apply(convert, recurse)
        usable_kernels(self.packed.device)  # a new device's self-check
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle of the whole module must not hold `packed` either."""
        return super().__getstate__() | {"_buffers": self._buffers | {"packed": self.weight}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_buffers": state["_buffers"] | {"packed": state["_buffers"]["packed"].packed}})

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        tensors = dict(zip(("values", "bitmask"), self.weight.to_bitmask(), strict=True))
        tensors |= {
            name: each.detach() for name in ("weight_scale", *_OPTIONAL) if (each := getattr(self, name)) is not None
        }
        header = [
            _FORMAT_VERSION,
            self.out_features,
            self.in_features,
            0 if self.packed.is_meta else _checksum(tensors),
        ]
        tensors["header"] = torch.tensor(header, device=self.packed.device)
        destination.update({prefix + name: tensor for name, tensor in tensors.items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        saved = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        unexpected_keys += [prefix + name for name in saved if name not in _REQUIRED + _OPTIONAL]
        saved = {name: saved[name] for name in _REQUIRED + _OPTIONAL if name in saved}
        if saved.keys() <= {"bias"}:
            missing_keys += [prefix + name for name in _REQUIRED]
            return
        try:
            self._restore(saved, assign=local_metadata.get("assign_to_params_buffers", False))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"SparseLinear {prefix.rstrip('.')!r}: {error}" if prefix else str(error))

    def _restore(self, saved: dict[str, torch.Tensor], assign: bool) -> None:
        shape = self.out_features, self.in_features
        _check_saved(saved, shape)
        if ("bias" in saved) != (self.bias is not None):
            raise ValueError(
                f"it was saved with bias={'bias' in saved}, but this layer has bias={self.bias is not None}"
            )
        if not assign:
            if self.packed.is_meta:
                raise ValueError("this layer is on the meta device; pass assign=True")
            saved = {name: tensor.to(self.packed.device) for name, tensor in saved.items()}
        weight = SparseWeight.from_bitmask(saved["values"], saved["bitmask"], shape)
        loaded = self.from_quantized(weight, saved["weight_scale"], *map(saved.get, _OPTIONAL))
        for name in (*self._buffers, "bias"):
            mine, theirs = getattr(self, name), getattr(loaded, name)
            if assign or mine is None or theirs is None:
                setattr(self, name, theirs)
            else:
                mine.detach().copy_(theirs)  # a captured graph holds its address


def _check_static_input(scale: torch.Tensor | None, zero_point: torch.Tensor | None) -> None:
    for name, tensor, dtypes in (("input_scale", scale, FLOATS), ("input_zero_point", zero_point, (torch.int8,))):
        if tensor is not None:
            check_tensor(name, tensor, dtypes)
            if tensor.numel() != 1:
                raise ValueError(f"{name} must have one element, got shape {list(tensor.shape)}")
    if scale is None and zero_point is not None:
        raise ValueError("input_zero_point needs an input_scale")
    if scale is not None and first_where(~(scale.isfinite() & (scale > 0)).flatten()):
        raise ValueError(f"input_scale must be positive and finite, got {float(scale)}")


def _check_saved(saved: dict[str, torch.Tensor], shape: tuple[int, int]) -> None:
    for name, tensor in saved.items():
        check_tensor(name, tensor)
    header = saved["header"].flatten().tolist() if "header" in saved else []
    if header and header[0] > _FORMAT_VERSION:
        raise ValueError(
            f"it was saved in format version {header[0]}, which is newer than version {_FORMAT_VERSION} that this "
            "release reads; upgrade triton_ascend_port"
        )
    if lost := [name for name in _REQUIRED if name not in saved]:
        raise ValueError(f"the saved layer is damaged: it has no {' or '.join(lost)}")
    if len(header) != 4 or header[0] != _FORMAT_VERSION:
        raise ValueError(f"the saved layer is damaged: its header is {header}")
    if tuple(header[1:3]) != shape:
        raise ValueError(
            f"it was saved with [out_features, in_features] = {header[1:3]}, but this layer has {list(shape)}"
        )
    if header[3] != _checksum({name: tensor for name, tensor in saved.items() if name != "header"}):
        raise ValueError("the saved layer is damaged, or was edited or cast: its tensors do not match their checksum")


def _checksum(tensors: dict[str, torch.Tensor]) -> int:
    """Part of the format: the CRC-32 of the tensors' bytes, in order of name."""
    checksum = 0
    for name in sorted(tensors):
        flat = tensors[name].detach().flatten().to("cpu", copy=True, memory_format=torch.contiguous_format)
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum
