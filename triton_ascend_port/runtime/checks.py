"""Argument checks that every operator shares. Each error names the argument, what it was, and what would work."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch

HALF_FLOATS = (torch.float16, torch.bfloat16)
FLOATS = (*HALF_FLOATS, torch.float32)
INDICES = (torch.int32, torch.int64)


def check_tensor(
    name: str, tensor: object, dtypes: Collection[torch.dtype] | None = None, shape: Sequence[int | str] | None = None
) -> None:
    """Require a tensor of one of `dtypes`. In `shape`, a string labels a size that is free: `("M", 4096)`."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__"):  # its address is null
        raise TypeError(
            f"{name} must be a plain tensor, got {type(tensor).__name__}, which only wraps others; "
            "pass what its to_local() or wait() gives"
        )
    if dtypes is not None:
        check_dtype(name, tensor.dtype, dtypes)
    if shape is not None and (
        tensor.ndim != len(shape)
        or any(size != wanted and not isinstance(wanted, str) for size, wanted in zip(tensor.shape, shape, strict=True))
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")


def check_dtype(name: str, dtype: object, dtypes: Collection[torch.dtype]) -> None:
    if dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {dtype}")


def check_int(name: str, value: Any, low: int = 0, high: int | None = None) -> int:
    """Require an integer in `low..high`, both included, and return it as a Python int."""
    number = value
    if type(value) is not int:  # `operator.index` would make torch.compile fix a dynamic integer's value
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        number = operator.index(value)
    if number < low or (high is not None and number > high):
        raise ValueError(f"{name} must be {f'at least {low}' if high is None else f'in {low}..{high}'}, got {number}")
    return number


def common_device(**tensors: torch.Tensor | None) -> torch.device:
    """The device of the first tensor, which all that are not None must share."""
    first, device = "", None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if device is None:
            first, device = name, tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} but {first} is on {device}; move them to one device")
    assert device is not None
    return device
