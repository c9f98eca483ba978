"""A warp's registers, and the table of instructions that act on them."""

import functools
import re

import numpy as np

from .memory import SHARED_BASE, Fault

LANES = np.arange(32)
INSTRUCTIONS = {}


def implements(*names):
    """Register a `function(warp, modifiers, operands)`.

    It may return a condition, a function of nothing. The warp then gives way to others until that holds.
    """

    def register(function):
        INSTRUCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


@functools.cache
def width(kind):
    """In bits, of a type such as `s32`."""
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(re.search(r"\d+", kind)[0])


@functools.cache
def _splat(value):
    return np.full(32, value % 2**64, np.uint64)


class Warp:
    def __init__(self, program, index):
        self.program = program
        self.index = index
        self.counter = 0
        self.active = np.ones(32, bool)
        self.finished = False
        self.may_touch_global = not program.launch.starts_early
        self.uncommitted, self.in_flight = [], []  # wgmma
        self._registers = {
            "%tid.x": (32 * index + LANES).astype(np.uint64),
            "%laneid": LANES.astype(np.uint64),
            "%ctaid.x": _splat(program.index),
            "%nctaid.x": _splat(program.launch.program_count),
            "%dynamic_smem_size": _splat(program.shared.size),
            "global_smem": _splat(SHARED_BASE),
        }

    def advance(self):
        """Run to the next instruction that involves other warps, and return what to wait for."""
        code, everyone = self.program.launch.kernel.code, np.ones(32, bool)
        while not self.finished:
            guard, negated, name, modifiers, operands = code[self.counter]
            self.counter += 1
            self.active = everyone if guard is None else (self.raw(guard) & 1) != negated
            if guard is None or self.active.any():
                if name not in INSTRUCTIONS:
                    raise NotImplementedError(f"the model lacks {name}.{'.'.join(modifiers)}")
                if (condition := INSTRUCTIONS[name](self, modifiers, operands)) is not None:
                    return condition
        return None

    def raw(self, operand):
        """An operand's bits in each lane. A parameter's address is its number."""
        if (value := self._registers.get(operand)) is not None:
            return value
        if "_param_" in operand:
            return _splat(int(operand.rsplit("_", 1)[1]))
        if operand.startswith("0f"):
            return _splat(int(operand[2:], 16))
        if operand[0] in "-0123456789":
            return _splat(int(operand.rstrip("U"), 0))
        return _splat(0xDEADBEEFDEADBEEF)

    def get(self, operand, kind):
        bits = self.raw(operand)
        if kind == "f32":
            return bits.astype(np.uint32).view(np.float32)
        if kind == "f16":
            return bits.astype(np.uint16).view(np.float16).astype(np.float32)
        if kind == "bf16":
            return (bits.astype(np.uint32) << 16).view(np.float32)
        if kind[0] == "s":
            return bits.astype(f"i{width(kind) // 8}").astype(np.int64)
        return bits & np.uint64(2 ** width(kind) - 1)

    def put(self, register, value, kind):
        value = np.asarray(value)
        bits = (value.view(np.uint32) if value.dtype == np.float32 else value).astype(np.uint64)
        self._registers[register] = np.where(self.active, bits & np.uint64(2 ** width(kind) - 1), self.raw(register))

    def words(self, registers):
        """`[lane, register]`."""
        return np.stack([self.raw(each) for each in registers], 1).astype(np.uint32)

    def put_words(self, registers, words):
        self._registers.update(zip(registers, words.T.astype(np.uint32).astype(np.uint64), strict=True))

    def address(self, operand):
        base, _, offset = operand.strip("[] ").partition("+")
        return self.raw(base.strip()).astype(np.int64) + int(offset or 0)

    def uniform(self, values):
        """The value that the active lanes must share."""
        values = values[self.active]
        if (values != values[0]).any():
            raise Fault("an operand differs across the warp")
        return int(values[0])
