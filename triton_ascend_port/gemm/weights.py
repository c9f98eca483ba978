"""Quantised weights that a matmul decodes as it goes, and the load-time conversions that make them."""

import functools
import math
from collections.abc import Sequence

import torch
import triton.language as tl

from ..runtime import Card, cdiv
from ..runtime.checks import FLOATS, check_int, check_tensor, common_device
from .decoders import Decoder
from .operands import Matrix, in_words

_FORMATS = {
    torch.int8: ("int8", "hifloat8"),
    torch.int32: ("int4", "int4_n"),
    torch.float8_e4m3fn: ("e4m3",),
    torch.float8_e5m2: ("e5m2",),
    torch.uint8: ("hifloat8",),
}


class QuantizedWeight:
    """An `[N, K]` weight for fp16 or bf16 activations, whose entries are `(value + offset) * scale`.

    | `data` | `format` |
    |---|---|
    | int8, float8_e4m3fn or float8_e5m2 `[N, K]` | follows from the dtype |
    | uint8 `[N, K]` | `"hifloat8"`, which must be given |
    | int32 `[N, K / 8]`, from `pack_int4` | `"int4"`, the default |
    | int32 `[N / 8, K]`, eight channels to a word | `"int4_n"` |

    `scale` is a float tensor: one value, `[N]`, or `[N, ceil(K / group_size)]` where `group_size` is a multiple of 32.
    `offset` has its shape, and is for the integer formats; a zero point `z` is `offset = -z`.
    """

    def __init__(
        self,
        data: torch.Tensor,
        scale: torch.Tensor,
        offset: torch.Tensor | None = None,
        *,
        group_size: int = 0,
        format: str | None = None,
    ) -> None:
        check_tensor("data", data, _FORMATS, ("N", "K"))
        if format not in (formats := _FORMATS[data.dtype]) and (format is not None or data.dtype == torch.uint8):
            raise ValueError(f"format must be {' or '.join(map(repr, formats))} for {data.dtype} data, got {format!r}")
        self.format = format or formats[0]
        n = data.shape[0] * (8 if self.format == "int4_n" else 1)
        k = data.shape[1] * (8 if self.format == "int4" else 1)
        self.shape = (n, k)

        self.group_size = check_int("group_size", group_size)
        if self.group_size % 32:
            raise ValueError(f"group_size must be a multiple of 32, or 0 for no groups, got {group_size}")
        check_tensor("scale", scale, FLOATS)
        if self.group_size:
            check_tensor("scale", scale, shape=(n, cdiv(k, self.group_size)))
        elif scale.numel() != 1 and scale.shape not in ((n,), (n, 1)):
            raise ValueError(f"scale must have one element or shape [{n}] without group_size, got {list(scale.shape)}")
        if offset is not None:
            if not self.format.startswith("int"):
                raise ValueError(f"offset is for int8 and int4 weights; pass None for {self.format}")
            check_tensor("offset", offset, FLOATS, scale.shape)
        self.device = common_device(data=data, scale=scale, offset=offset)
        self.data, self.scale, self.offset = data, scale, offset

        if self.format == "int4":
            self.codes = _bytes_of(data)
            self.data = self.codes.view(torch.int32)
        elif self.format == "int4_n":
            self.codes = _bytes_of(data.T).T
            self.data = self.codes.T.view(torch.int32).T
        else:
            self.codes = data.view(torch.uint8)
        # Made now, because a call must not copy from the host.
        self._table = _table(self.format, self.device) if self.format in ("hifloat8", "e4m3") else None

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        """The same weight on `device`."""
        offset = None if self.offset is None else self.offset.to(device)
        return QuantizedWeight(
            self.data.to(device), self.scale.to(device), offset, group_size=self.group_size, format=self.format
        )

    def codes_for(self, tile_rows: int, dtype: torch.dtype) -> torch.Tensor:
        """`codes`, as int16 words where those are faster: they load 128 bits at a time, but x must be reordered."""
        # With more rows a decode in fp32 spills. With other groups Triton may pass the tile through shared memory.
        most = 32 if self.offset is None and self.scale.dtype == dtype else 16
        codes = self.codes
        if self.format not in ("int4", "int8") or tile_rows > most or self.group_size not in (0, 64, 128):
            return codes
        return codes.view(torch.int16) if codes.numel() and in_words(codes) else codes

    def decoder(self, card: Card) -> Decoder:
        """The kernel argument that goes with `codes_for`."""
        tabled = self.format == "hifloat8" or (self.format == "e4m3" and card.arch < 89)
        return Decoder(
            _as_factors(self.scale),
            None if self.offset is None else _as_factors(self.offset),
            self._table if tabled else None,
            tl.constexpr("table" if tabled else self.format),
            tl.constexpr(self.group_size),
        )


def pack_int4(values: torch.Tensor) -> torch.Tensor:
    """Integers `[..., 8n]` in -8..7 as int32 `[..., n]`, value `i` of each eight in bits `4i..4i+3`. For load time."""
    check_tensor("values", values, (torch.int8, torch.int32, torch.int64))
    if values.ndim == 0 or values.shape[-1] % 8:
        raise ValueError(f"the last axis of values must be a multiple of 8, got shape {list(values.shape)}")
    if values.numel() and not values.is_meta:
        low, high = map(int, values.aminmax())
        if low < -8 or high > 7:
            raise ValueError(f"values must lie in -8..7, got {low}..{high}")
    nibbles = values.to(torch.int8, memory_format=torch.contiguous_format) & 15
    packed = torch.empty(*values.shape[:-1], values.shape[-1] // 8, dtype=torch.int32, device=values.device)
    if packed.numel():
        packed.view(torch.int8).copy_(nibbles[..., 0::2] | nibbles[..., 1::2] << 4)
    return packed


def from_nz(blocks: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A matrix of `shape` (rows, columns) from Ascend's NZ order, in row-major order. For load time.

    `blocks` is `[ceil(columns / n0), ceil(rows / 16), 16, n0]`, where `n0` elements fill 32 bytes. For packed int4,
    `shape` counts int32 words.
    """
    check_tensor("blocks", blocks)
    if len(shape) != 2:
        raise ValueError(f"shape must be (rows, columns), got {shape}")
    rows, columns = (check_int("shape", size) for size in shape)
    width = 32 // blocks.element_size()
    check_tensor("blocks", blocks, shape=(cdiv(columns, width), cdiv(rows, 16), 16, width))
    return blocks.permute(1, 2, 0, 3).flatten(2).flatten(0, 1)[:rows, :columns].contiguous()


def _bytes_of(words: torch.Tensor) -> torch.Tensor:
    if words.stride(1) != 1:
        words = words.new_empty(words.shape).copy_(words)
    return words.view(torch.uint8)


def _as_factors(tensor: torch.Tensor) -> Matrix:
    if tensor.numel() == 1:
        return Matrix(tensor, 0, 0)
    return Matrix(tensor, tensor.stride(0), tensor.stride(1) if tensor.ndim == 2 else 0)


@functools.cache
def _table(format: str, device: torch.device) -> torch.Tensor:
    if format == "e4m3":
        return torch.arange(256, device="cpu").to(torch.uint8).view(torch.float8_e4m3fn).to(torch.float16).to(device)
    magnitudes = [_hifloat8_magnitude(code) for code in range(128)]
    values = [*magnitudes, math.nan, *(-magnitude for magnitude in magnitudes[1:])]
    return torch.tensor(values, dtype=torch.float16, device=device)


def _hifloat8_magnitude(code: int) -> float:
    """A prefix says how many of the other bits are exponent: the further from 1, the shorter the mantissa."""
    if code < 8:
        return 2.0 ** (code - 23) if code else 0.0
    if code == 0x6F:
        return math.inf
    exponent_bits = sum(code >= start for start in (0x10, 0x20, 0x40, 0x60))
    mantissa_bits = min(3, 5 - exponent_bits)
    exponent = 0
    if exponent_bits:
        top = 1 << exponent_bits - 1
        field = code >> mantissa_bits
        exponent = (top + field % top) * (-1 if field & top else 1)
    return 2.0**exponent * (1 + code % (1 << mantissa_bits) / (1 << mantissa_bits))
