"""Loads, stores, atomics and asynchronous copies."""

import re

import numpy as np

from .control import at_once
from .memory import require, swizzled
from .warp import implements, width

_POLICIES = ["normal", "evict_first"]


def _memory(warp, modifiers):
    if any(each.startswith("shared") for each in modifiers):
        return warp.program.shared
    require(warp.may_touch_global, "global access before the previous kernel has finished")
    return warp.program.launch.memory


def _bytes_at(warp, operand, size):
    addresses = warp.address(operand)[warp.active]
    require((addresses % size == 0).all(), "misaligned access")
    return addresses[:, None] + np.arange(size)


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


@implements("createpolicy")
def create_policy(warp, modifiers, operands):
    warp.put(operands[0], int("L2::evict_first" in modifiers), "b64")


@implements("ld")
def load(warp, modifiers, operands):
    registers, size = _listed(operands[0]), width(modifiers[-1]) // 8
    if modifiers[0].startswith("param"):
        value = warp.program.launch.parameters[warp.uniform(warp.address(operands[1]))]
        return warp.put(registers[0], value, "b64")
    policy = _POLICIES[warp.uniform(warp.raw(operands[2]))] if "L2::cache_hint" in modifiers else "normal"
    data = _memory(warp, modifiers).read(_bytes_at(warp, operands[1], size * len(registers)), policy)
    values = np.zeros((32, len(registers)), np.int64)
    values[warp.active] = data.view(f"{'i' if modifiers[-1][0] == 's' else 'u'}{size}")
    for register, value in zip(registers, values.T, strict=True):
        warp.put(register, value, "b64")
    return None


@implements("st")
def store(warp, modifiers, operands):
    registers, size = _listed(operands[1]), width(modifiers[-1]) // 8
    data = np.stack([warp.raw(each)[warp.active] for each in registers], 1).astype(f"u{size}").view(np.uint8)
    _memory(warp, modifiers).write(_bytes_at(warp, operands[0], size * len(registers)), data)
    return at_once


@implements("atom")
def atomic(warp, modifiers, operands):
    require(warp.active.sum() == 1, "the model takes one atomic at a time")
    memory, kind = _memory(warp, modifiers), modifiers[-1]
    addresses, dtype = _bytes_at(warp, operands[1], width(kind) // 8), f"u{width(kind) // 8}"
    old, first = memory.read(addresses).view(dtype), warp.uniform(warp.raw(operands[2]))
    if "cas" in modifiers:
        new = np.where(old == first, warp.uniform(warp.raw(operands[3])), old)
    else:
        assert "add" in modifiers
        new = old + first
    memory.write(addresses, new.astype(dtype).view(np.uint8))
    warp.put(operands[0], old[0, 0], kind)
    return at_once


def _matrix_bytes(warp, modifiers, operand, number):
    """`[lane, 4]`: the bytes of one 8 x 8 matrix that each lane holds."""
    elements = warp.address(operand)[8 * number : 8 * number + 8, None] + 2 * np.arange(8)
    return ((elements.T if "trans" in modifiers else elements)[..., None] + np.arange(2)).reshape(32, 4)


@implements("ldmatrix")
def load_matrices(warp, modifiers, operands):
    registers = _listed(operands[0])
    addresses = np.hstack([_matrix_bytes(warp, modifiers, operands[1], each) for each in range(len(registers))])
    warp.put_words(registers, warp.program.shared.read(addresses).view(np.uint32))


@implements("stmatrix")
def store_matrices(warp, modifiers, operands):
    registers = _listed(operands[1])
    addresses = np.hstack([_matrix_bytes(warp, modifiers, operands[0], each) for each in range(len(registers))])
    warp.program.shared.write(addresses, warp.words(registers).view(np.uint8))
    return at_once


@implements("cp")
def bulk_copy(warp, modifiers, operands):
    require(warp.active.sum() == 1, "a bulk copy was issued by more than one lane")
    if "prefetch" in modifiers:
        start = warp.uniform(warp.address(operands[0]))
        require(start % 16 == 0, "misaligned bulk copy")
        warp.program.launch.memory.view(start, start + warp.uniform(warp.raw(operands[1])))
        return

    shared, memory, target = warp.program.shared, _memory(warp, ["global"]), warp.uniform(warp.address(operands[0]))
    if "tensor" in modifiers:
        name, column, row = re.findall(r"[^\[\]{},\s]+", operands[1])
        tensor_map = warp.program.launch.parameters[warp.uniform(warp.raw(name))]
        require(target % max(128, 8 * tensor_map.swizzle) == 0, "misaligned bulk copy")
        data = _box(memory, tensor_map, *(warp.uniform(warp.get(each, "s32")) for each in (row, column)))
        targets, barrier = swizzled(target + np.arange(data.size), tensor_map.swizzle), operands[2]
    else:
        source, size = warp.uniform(warp.address(operands[1])), warp.uniform(warp.raw(operands[2]))
        require((source | target | size) % 16 == 0, "misaligned bulk copy")
        data = memory.read(source + np.arange(size), _POLICIES[warp.uniform(warp.raw(operands[4]))])
        targets, barrier = target + np.arange(size), operands[3]
    barrier = shared.barrier(warp.uniform(warp.address(barrier)))

    def land():
        shared.write(targets, data)
        barrier.update(bytes_due=-data.size)

    shared.write(targets, 0x77)  # from now on, until it lands, the target holds nothing that may be read
    warp.program.launch.copies.append(land)


def _box(memory, tensor_map, first_row, first_column):
    rows, columns = first_row + np.arange(tensor_map.box[0])[:, None], first_column + np.arange(tensor_map.box[1])
    inside = (rows < tensor_map.shape[0]) & (columns < tensor_map.shape[1])
    box = np.zeros(tensor_map.box, np.uint8)
    if inside.any():
        box[inside] = memory.read((tensor_map.address + rows * tensor_map.row_stride + columns)[inside])
    return box.ravel()
