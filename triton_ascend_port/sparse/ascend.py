"""Ascend's packed format, as `aclnnTransSparse4to2Para` writes it.

Values and indices are cut into tiles of 16 rows by 64 dense columns, stored column of tiles first. A group's index is
`first | (second - 1) << 2`. Beside a zero value the two positions may coincide or descend, which NVIDIA's format
forbids, so conversion goes through the dense bytes.
"""

import torch
import torch.nn.functional as F

from ..runtime import cdiv
from ..runtime.checks import check_tensor, common_device
from .groups import as_bytes, as_words, first_where, join_nibbles, look_up, pattern_of, pick, place, split_nibbles


def _index_of(pattern: int) -> int:
    columns = [column for column in range(4) if pattern >> column & 1]
    if len(columns) == 2:
        return columns[0] | (columns[1] - 1) << 2
    return 2 << 2 if columns == [3] else min(columns, default=0)


def encode(dense: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    words = as_words(F.pad(dense, (0, -dense.shape[1] % 64, 0, -dense.shape[0] % 16)))
    index = look_up([_index_of(pattern) for pattern in range(16)], pattern_of(words))
    first, second = index & 3, (index >> 2) + 1
    values = pick(words, first, second)
    values = torch.where(first == second, values & 255, values)

    def tiled(rows: torch.Tensor, width: int) -> torch.Tensor:
        return rows.view(len(rows) // 16, 16, rows.shape[1] // width, width).permute(2, 0, 1, 3).contiguous()

    return tiled(as_bytes(values), 32), tiled(join_nibbles(index), 8)


def decode(sparse_weight: torch.Tensor, index: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    tiles = cdiv(columns, 64), cdiv(rows, 16), 16
    check_tensor(f"sparse_weight, for shape={(rows, columns)},", sparse_weight, (torch.int8,), (*tiles, 32))
    check_tensor(f"index, for shape={(rows, columns)},", index, (torch.uint8,), (*tiles, 8))
    common_device(sparse_weight=sparse_weight, index=index)
    nibbles = split_nibbles(index.permute(1, 2, 0, 3)).flatten(2).flatten(0, 1)
    values = sparse_weight.permute(1, 2, 0, 3).flatten().clone().view(torch.int16).view(nibbles.shape)
    first, second = nibbles & 3, (nibbles >> 2) + 1
    collide = (first == second) & (values & 255 != 0) & (values >> 8 != 0)
    if bad := first_where((first > 2) | (second > 3) | collide):
        row, group = bad
        raise ValueError(
            f"index is not in Ascend's format: row {row}, group {group} puts its values at positions "
            f"{int(first[row, group])} and {int(second[row, group])}"
        )
    dense = place(values, first, second)
    if first_where(dense[rows:] != 0) or first_where(dense[:, columns:] != 0):
        raise ValueError(f"sparse_weight has non-zero values outside shape={(rows, columns)}; pass the dense (N, K)")
    return dense[:rows, :columns]
