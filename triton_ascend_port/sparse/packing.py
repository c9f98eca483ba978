"""The packed format that every kernel reads: the operand registers of the sparse tensor cores, in lane order.

A weight is int32 `[strips, steps, 640]`. A strip is 32 rows, a step 128 columns, and their block is what one warp
needs for four sparse MMAs: two fragments of 16 rows, by two halves of 64 columns. Each lane reads it with five
16-byte loads. With `lane = 4g + t`:

    values     word [fragment, half, lane, 2c + h]   row 4g + 2 fragment + h, groups 16 half + 8c + 2t + (0, 1)
    positions  word [lane, fragment, half]           row 4g + 2 fragment + t % 2, groups 16 half + 8 (t // 2) + (0..7)

The instruction calls those rows g and g + 8 of a fragment. Numbering them as above leaves each lane with four adjacent
outputs of a token, which it can store without a transpose through shared memory.
"""

import torch
import torch.nn.functional as F
import triton.language as tl

from ..runtime import cdiv
from .groups import EMPTY_GROUP, Groups, join_nibbles, split_nibbles

STRIP = tl.constexpr(32)
STEP = tl.constexpr(128)
VALUE_WORDS = tl.constexpr(512)
BLOCK_WORDS = tl.constexpr(640)
BLOCK_BYTES = tl.constexpr(2560)
EMPTY_POSITIONS = tl.constexpr(EMPTY_GROUP * 0x11111111)


def packed_shape(rows: int, columns: int) -> tuple[int, int, int]:
    return cdiv(rows, STRIP.value), cdiv(columns, STEP.value), BLOCK_WORDS.value


def pack(groups: Groups) -> torch.Tensor:
    rows, count = groups.values.shape
    strips, steps, _ = packed_shape(rows, 4 * count)
    padding = (0, 32 * steps - count, 0, 32 * strips - rows)
    values = F.pad(groups.values, padding).flatten().view(torch.int32)
    positions = join_nibbles(F.pad(groups.positions, padding, value=EMPTY_GROUP)).flatten().view(torch.int32)
    # The axes start as strip, g, fragment, h, step, half, c, and for the values t.
    values = values.view(strips, 8, 2, 2, steps, 2, 2, 4).permute(0, 4, 2, 5, 1, 7, 6, 3)
    positions = positions.view(strips, 8, 2, 2, steps, 2, 2).permute(0, 4, 1, 6, 3, 2, 5)
    return torch.cat([values.flatten(2), positions.flatten(2)], 2)


def unpack(packed: torch.Tensor, rows: int, columns: int) -> Groups:
    strips, steps, _ = packed.shape
    values = packed[..., : VALUE_WORDS.value].unflatten(2, (2, 2, 8, 4, 2, 2)).permute(0, 4, 2, 7, 1, 3, 6, 5)
    positions = packed[..., VALUE_WORDS.value :].unflatten(2, (8, 2, 2, 2, 2)).permute(0, 2, 5, 4, 1, 6, 3)
    padded = values.flatten().view(torch.int16), split_nibbles(positions.flatten().view(torch.uint8))
    return Groups(*(each.view(32 * strips, 32 * steps)[:rows, : cdiv(columns, 4)] for each in padded))
