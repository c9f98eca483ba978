"""A 2:4 matrix as plain rows of groups: the form through which every other format is converted."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..runtime import cdiv

EMPTY_GROUP = 0b0100  # the positions of a group of zeros: the hardware needs two different ones even there


class Groups(NamedTuple):
    """Two kept values for each aligned group of four columns. A kept value may be zero."""

    values: torch.Tensor  # int16 [N, G]: two int8, the one in the lower column first
    positions: torch.Tensor  # uint8 [N, G]: `first | second << 2`, with first < second


def _positions_of(pattern: int) -> int:
    """The positions that cover a 4-bit pattern of non-zeros, or 0 if it has more than two."""
    by_need = sorted(range(4), key=lambda column: not pattern >> column & 1)
    return min(by_need[:2]) | max(by_need[:2]) << 2 if pattern.bit_count() <= 2 else 0


def look_up(table: list[int], keys: torch.Tensor) -> torch.Tensor:
    entries = torch.tensor(table, dtype=torch.uint8, device=keys.device)
    return entries.index_select(0, keys.flatten().int()).view(keys.shape)


def join_nibbles(nibbles: torch.Tensor) -> torch.Tensor:
    """uint8 `[..., 2n]` to `[..., n]`, the low nibble first."""
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def split_nibbles(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def first_where(bad: torch.Tensor) -> list[int] | None:
    """The index of the first True, if there is one. A `meta` tensor has none."""
    if bad.is_meta or not bad.any():
        return None
    return [int(index) for index in torch.unravel_index(bad.flatten().byte().argmax(), bad.shape)]


def as_words(dense: torch.Tensor) -> torch.Tensor:
    """int8 `[N, K]` to one int32 for each group, `[N, ceil(K / 4)]`."""
    rows, columns = dense.shape
    padded = dense.new_zeros(rows * cdiv(columns, 4) * 4)
    padded.view(rows, cdiv(columns, 4) * 4)[:, :columns] = dense
    return padded.view(torch.int32).view(rows, cdiv(columns, 4))


def as_bytes(words: torch.Tensor) -> torch.Tensor:
    """Wider integers `[N, G]` as the int8 that they hold."""
    return words.flatten().view(torch.int8).view(words.shape[0], words.shape[1] * words.element_size())


def pattern_of(words: torch.Tensor) -> torch.Tensor:
    """Bit i says whether byte i of the word is non-zero."""
    flags = (words.flatten().view(torch.int8) != 0).view(torch.int32).view(words.shape)
    return flags.mul_(0x01020408).bitwise_right_shift_(24)  # the product gathers bit 8i into bit 24 + i


def pick(words: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Two bytes of each word, as an int16."""
    return (words >> 8 * first).bitwise_and_(255).bitwise_or_(words >> 8 * second << 8).to(torch.int16)


def place(values: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """The inverse of `pick`, as dense int8 `[N, 4G]`. Where the positions coincide, one value must be zero."""
    pairs = values.int()
    return as_bytes((pairs & 255) << 8 * first | (pairs >> 8 & 255) << 8 * second)


def _kept_positions(words: torch.Tensor, dense: torch.Tensor, first_row: int) -> torch.Tensor:
    positions = look_up([_positions_of(pattern) for pattern in range(16)], pattern_of(words))
    if crowded := first_where(positions == 0):
        row, group = crowded
        raise ValueError(
            f"weight is not 2:4 sparse: row {first_row + row}, group {group} (columns {4 * group}..{4 * group + 3}) is "
            f"{dense[row, 4 * group : 4 * group + 4].tolist()}, and at most two of the four may be non-zero. "
            "The groups run along K of an [N, K] weight, so transpose a [K, N] one; prune_2_4 prunes a dense one"
        )
    return positions


def check_2_4(dense: torch.Tensor) -> None:
    """For a weight of any dtype."""
    _kept_positions(as_words((dense != 0).view(torch.int8)), dense, 0)


def from_dense(dense: torch.Tensor, first_row: int = 0) -> Groups:
    words = as_words(dense)
    positions = _kept_positions(words, dense, first_row)
    return Groups(pick(words, positions & 3, positions >> 2), positions)


def to_dense(groups: Groups, columns: int) -> torch.Tensor:
    return place(groups.values, groups.positions & 3, groups.positions >> 2)[:, :columns].contiguous()


def from_bitmask(values: torch.Tensor, bitmask: torch.Tensor, columns: int) -> Groups:
    rows, count = values.shape[0], cdiv(columns, 4)
    patterns = split_nibbles(bitmask)[:, :count]
    positions = look_up([_positions_of(bits) if bits.bit_count() == 2 else 0 for bits in range(16)], patterns)
    if bad := first_where(positions == 0):
        row, group = bad
        raise ValueError(
            f"bitmask is not 2:4: row {row}, group {group} has bits {int(patterns[row, group]):04b}, and needs two set"
        )
    pairs = values.flatten().clone().view(torch.int16).view(rows, count)
    if columns % 4:
        last = place(pairs[:, -1:], positions[:, -1:] & 3, positions[:, -1:] >> 2)
        if bad := first_where(last[:, columns % 4 :] != 0):
            raise ValueError(f"bitmask puts a non-zero value of row {bad[0]} past the last of {columns} columns")
    return Groups(pairs, positions)


def to_bitmask(groups: Groups) -> tuple[torch.Tensor, torch.Tensor]:
    patterns = look_up([1 << (nibble & 3) | 1 << (nibble >> 2) for nibble in range(16)], groups.positions)
    return as_bytes(groups.values.contiguous()), join_nibbles(F.pad(patterns, (0, patterns.shape[1] % 2)))
