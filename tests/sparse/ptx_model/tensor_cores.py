"""int8 `mma.sp` and `wgmma`.

Operand layouts are given as CUTLASS gives them, as strides of lanes and of values in a column-major tile of 64 rows.
The packer is written from the PTX manual's formulas instead, so that the two can disagree.
"""

import re

import numpy as np

from .control import at_once
from .memory import require, swizzled
from .warp import LANES, implements


def _layout(lanes, values):
    """The row and the column of each `[lane, value]`. Each argument is (size, stride) pairs, the fastest first."""

    def offsets(modes):
        sizes, strides = zip(*modes, strict=True)
        return np.dot(strides, np.unravel_index(np.arange(np.prod(sizes)), sizes, order="F"))

    offset = offsets(lanes)[:, None] + offsets(values)
    return offset % 64, offset // 64


# Both sparse layouts count dense columns: two for each kept value, and four for each nibble.
_KEPT = [each[:, ::2] for each in _layout([(4, 512), (8, 1)], [(8, 64), (2, 8), (2, 2048)])]
_NIBBLES = [each[:, ::4] for each in _layout([(2, 8), (2, 2048), (8, 1)], [(32, 64)])]


def _expand(warp, values, metadata):
    """A warp's sparse operand as a dense `[16, 64]`."""
    nibbles = np.zeros((16, 16), np.int64)
    nibbles[_NIBBLES[0], _NIBBLES[1] // 4] = warp.get(metadata, "s32")[:, None] >> np.arange(0, 32, 4) & 15
    require((nibbles & 3 < nibbles >> 2).all(), "sparse metadata is not in ascending order")
    rows, columns = _KEPT
    dense = np.zeros((16, 64))
    dense[rows, (columns & -4) + (nibbles[rows, columns // 4] >> (columns & 2) & 3)] = warp.words(values).view(np.int8)
    return dense


def _accumulate(warp, results, addends, product):
    rows, columns = _layout([(4, 128), (8, 1)], [(2, 64), (2, 8), (len(results) // 4, 512)])
    warp.put_words(results, warp.words(addends).astype(np.int64) + product[rows, columns].astype(np.int64))


@implements("mma")
def warp_mma(warp, modifiers, operands):
    assert modifiers[0].startswith("sp")
    assert "m16n8k64" in modifiers
    results, values, right, addends, metadata, _ = operands
    columns, byte = np.zeros((64, 8)), np.arange(16)
    columns[byte // 4 * 16 + LANES[:, None] % 4 * 4 + byte % 4, LANES[:, None] // 4] = warp.words(right).view(np.int8)
    _accumulate(warp, results, addends, _expand(warp, values, metadata) @ columns)


def _described(warp, operand, rows, depth):
    """Rows of the K-major matrix that a shared-memory descriptor names."""
    descriptor = warp.uniform(warp.raw(operand))
    start, octet_stride = (descriptor & 0x3FFF) << 4, (descriptor >> 32 & 0x3FFF) << 4
    swizzle = (0, 128, 64, 32)[descriptor >> 62]
    addresses = start + rows[:, None] // 8 * octet_stride + rows[:, None] % 8 * swizzle + np.arange(depth)
    return warp.program.shared.read(swizzled(addresses, swizzle)).view(np.int8).astype(np.float64)


def _factors(warp, modifiers, operands):
    columns, depth = map(int, re.fullmatch(r"m64n(\d+)k(\d+)", modifiers[-4]).groups())
    if "sp" in modifiers:
        left = _expand(warp, operands[1], operands[3])
    else:
        left = _described(warp, operands[1], warp.index % 4 * 16 + np.arange(16), depth)
    return left, _described(warp, operands[2], np.arange(columns), depth)


@implements("wgmma")
def warpgroup_mma(warp, modifiers, operands):
    """An MMA reads its operands when it is issued and again when it is waited for, and only then has a result."""
    if modifiers[0] == "mma_async":
        warp.uncommitted.append(
            (modifiers, operands, _factors(warp, modifiers, operands), warp.raw(operands[-1])[0] & 1)
        )
    elif modifiers[0] == "commit_group":
        warp.in_flight.append(warp.uncommitted)
        warp.uncommitted = []
        return at_once
    elif modifiers[0] == "wait_group":
        while len(warp.in_flight) > int(operands[0]):
            for kind, registers, (left, right), adds in warp.in_flight.pop(0):
                unchanged = map(np.array_equal, (left, right), _factors(warp, kind, registers))
                require(all(unchanged), "a wgmma operand changed in flight")
                _accumulate(warp, registers[0], registers[0] if adds else ["0"] * len(registers[0]), left @ right.T)
    return None
