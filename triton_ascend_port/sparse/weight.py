"""A packed 2:4 weight, and the ways into and out of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..runtime import cdiv
from ..runtime.checks import check_int, check_tensor, common_device
from . import ascend, groups
from .groups import Groups
from .packing import EMPTY_POSITIONS, STRIP, VALUE_WORDS, pack, packed_shape, unpack
from .self_check import usable_kernels

_BAND_WEIGHTS = 1 << 22  # packed at a time, which keeps the temporaries small


@dataclass(frozen=True, eq=False, repr=False)
class SparseWeight:
    """An int8 `[N, K]` weight with at most two non-zeros in each aligned group of four along K.

    It takes 0.625 bytes a weight, once N is padded to a multiple of 32 and K to one of 128. Make one with `from_dense`,
    `from_bitmask` or `from_ascend`. The layout of `packed` may change between releases, so save `to_bitmask()`,
    which is also what a pickle holds.
    """

    packed: torch.Tensor
    shape: tuple[int, int]

    dtype = torch.int8

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling():  # where the matmul does both when it runs
            check_packed(self.packed, *self.shape)
            usable_kernels(self.device)  # the self-check synchronises, so it runs now rather than in a call

    @classmethod
    def zeros(cls, shape: Sequence[int], device: torch.device | str | None = None) -> "SparseWeight":
        """A weight of `shape`, (N, K), that is all zeros."""
        shape = _checked_shape(shape)
        packed = torch.zeros(packed_shape(*shape), dtype=torch.int32, device=device)
        packed[..., VALUE_WORDS.value :] = EMPTY_POSITIONS.value
        return cls(packed, shape)

    @classmethod
    def from_dense(cls, weight: torch.Tensor) -> "SparseWeight":
        """Pack an int8 `[N, K]` weight. One that is not 2:4 is refused, never pruned."""
        if isinstance(weight, torch.Tensor) and weight.is_floating_point():
            raise TypeError(
                f"weight must be torch.int8, got {weight.dtype}; "
                "quantize_per_token(weight) gives the int8 weight and its per-channel scales"
            )
        check_tensor("weight", weight, (torch.int8,), ("N", "K"))
        rows, columns = weight.shape
        packed = weight.new_empty(packed_shape(rows, columns), dtype=torch.int32)
        if packed.numel() and not weight.is_meta:
            strips = cdiv(_BAND_WEIGHTS, STRIP.value * columns)
            for band, (source, target) in enumerate(
                zip(weight.split(strips * STRIP.value), packed.split(strips), strict=True)
            ):
                target.copy_(pack(groups.from_dense(source, first_row=band * strips * STRIP.value)))
        return cls(packed, (rows, columns))

    @classmethod
    def from_bitmask(cls, values: torch.Tensor, bitmask: torch.Tensor, shape: Sequence[int]) -> "SparseWeight":
        """Pack what `to_bitmask` returns, which is also compressed-tensors' `sparse-24-bitmask`. `shape` is (N, K)."""
        rows, columns = _checked_shape(shape)
        check_tensor("values", values, (torch.int8,), (rows, 2 * cdiv(columns, 4)))
        check_tensor("bitmask", bitmask, (torch.uint8,), (rows, cdiv(columns, 8)))
        common_device(values=values, bitmask=bitmask)
        return cls(pack(groups.from_bitmask(values, bitmask, columns)), (rows, columns))

    @classmethod
    def from_ascend(cls, sparse_weight: torch.Tensor, index: torch.Tensor, shape: Sequence[int]) -> "SparseWeight":
        """Pack what `to_ascend`, or Ascend's own packer, returns. That does not record `shape`, the dense (N, K)."""
        return cls.from_dense(ascend.decode(sparse_weight, index, *_checked_shape(shape)))

    def to_dense(self) -> torch.Tensor:
        """int8 `[N, K]`."""
        return groups.to_dense(self._groups(), self.shape[1])

    def to_bitmask(self) -> tuple[torch.Tensor, torch.Tensor]:
        """int8 `[N, 2 * ceil(K / 4)]`, two values for each group in column order, and uint8 `[N, ceil(K / 8)]`.

        Bit `k % 8` of byte `k // 8` says that column k is kept.
        """
        return groups.to_bitmask(self._groups())

    def to_ascend(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Ascend's `sparse_weight`, int8 `[ceil(K / 64), ceil(N / 16), 16, 32]`, and `index`, uint8 `[..., 16, 8]`."""
        return ascend.encode(self.to_dense())

    def to(self, device: torch.device | str | int) -> "SparseWeight":
        """This weight on `device`."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"device must be a device, got {device}; a SparseWeight is always int8")
        return SparseWeight(self.packed.to(device), self.shape)

    def narrow(self, dim: int, start: int, length: int) -> "SparseWeight":
        """A copy of `length` rows (`dim=0`) or columns (`dim=1`). A cut along K must fall between groups of four."""
        dim = check_int("dim", dim, -2, 1) % 2
        start = check_int("start", start, 0, self.shape[dim])
        length = check_int("length", length, 0, self.shape[dim] - start)
        if dim == 0:
            return self._from_groups([each[start : start + length] for each in self._groups()], self.shape[1])
        if start % 4 or (length % 4 and start + length < self.shape[1]):
            raise ValueError(f"start and length must be multiples of 4 along K, got {start} and {length}")
        return self._from_groups([each.narrow(1, start // 4, cdiv(length, 4)) for each in self._groups()], length)

    @classmethod
    def cat(cls, weights: Sequence["SparseWeight"], dim: int = 0) -> "SparseWeight":
        """Join weights along N (`dim=0`), as for a fused QKV, or along K, where the seams must fall between groups."""
        dim = check_int("dim", dim, -2, 1) % 2
        if not isinstance(weights, Sequence) or not weights or not all(isinstance(w, cls) for w in weights):
            raise TypeError("weights must be a non-empty sequence of SparseWeight")
        shapes = [weight.shape for weight in weights]
        if len({shape[1 - dim] for shape in shapes}) > 1:
            raise ValueError(f"weights must have the same {'KN'[dim]} to be joined along dim {dim}, got {shapes}")
        if dim == 1 and any(columns % 4 for _, columns in shapes[:-1]):
            raise ValueError(f"weights before the last must have a K that is a multiple of 4, got {shapes}")
        common_device(**{f"weights[{number}]": weight.packed for number, weight in enumerate(weights)})
        joined = [torch.cat(parts, dim) for parts in zip(*(weight._groups() for weight in weights), strict=True)]
        return cls._from_groups(joined, sum(shape[1] for shape in shapes) if dim else shapes[0][1])

    def row_sums(self) -> torch.Tensor:
        """int32 `[N]`. Activations with a zero point need the matmul's `offset=-zero_point * row_sums()`."""
        return groups.as_bytes(self._groups().values).sum(1, dtype=torch.int32)

    @property
    def device(self) -> torch.device:
        """Where the weight is."""
        return self.packed.device

    @property
    def nbytes(self) -> int:
        """The memory that the weight takes."""
        return self.packed.nbytes

    def __repr__(self) -> str:
        return f"SparseWeight(shape={self.shape}, device='{self.device}')"

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseWeight.from_bitmask, (*self.to_bitmask(), self.shape)

    def _groups(self) -> Groups:
        return unpack(self.packed, *self.shape)

    @classmethod
    def _from_groups(cls, parts: list[torch.Tensor], columns: int) -> "SparseWeight":
        return cls(pack(Groups(*parts)), (len(parts[0]), columns))


def check_packed(packed: torch.Tensor, rows: int, columns: int) -> None:
    check_tensor("packed", packed, (torch.int32,), packed_shape(rows, columns))
    if not packed.is_contiguous() or packed.storage_offset() % 4:
        raise ValueError("packed must be contiguous and 16-byte aligned")


def _checked_shape(shape: Sequence[int]) -> tuple[int, int]:
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise TypeError(f"shape must be the dense weight's (N, K), got {shape!r}")
    return check_int("shape[0]", shape[0]), check_int("shape[1]", shape[1])
