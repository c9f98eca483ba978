"""Instructions from registers to registers."""

import operator

import numpy as np
import torch

from .warp import LANES, implements, width

_OPERATORS = {
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
}
_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def _elementwise(function):
    def execute(warp, modifiers, operands):
        warp.put(operands[0], function(*(warp.get(each, modifiers[-1]) for each in operands[1:])), modifiers[-1])

    return execute


for _name, _function in _OPERATORS.items():
    implements(_name)(_elementwise(_function))


@implements("mul", "mad", "fma")
def multiply(warp, modifiers, operands):
    kind = modifiers[-1]
    result = f"{kind[0]}{2 * width(kind)}" if "wide" in modifiers else kind
    a, b = warp.get(operands[1], kind), warp.get(operands[2], kind)
    value = (a.astype(np.float64) if kind == "f32" else a) * b
    if "hi" in modifiers:
        assert width(kind) < 64
        value >>= width(kind)
    if len(operands) == 4:
        value = value + warp.get(operands[3], result)
    warp.put(operands[0], value.astype(a.dtype), result)


@implements("shl")
def shift_left(warp, modifiers, operands):
    warp.put(operands[0], warp.raw(operands[1]) << warp.get(operands[2], "u32"), modifiers[-1])


@implements("shr")
def shift_right(warp, modifiers, operands):
    value = warp.get(operands[1], modifiers[-1])
    warp.put(operands[0], value >> warp.get(operands[2], "u32").astype(value.dtype), modifiers[-1])


@implements("bfe")
def extract_bits(warp, modifiers, operands):
    length = int(operands[3])
    field = warp.get(operands[1], modifiers[-1]).astype(np.int64) >> int(operands[2]) & 2**length - 1
    warp.put(operands[0], field - (field >> length - 1 << length) if modifiers[-1][0] == "s" else field, modifiers[-1])


@implements("prmt")
def permute_bytes(warp, modifiers, operands):
    source = warp.words(operands[1:3]).view(np.uint8)
    selectors = warp.get(operands[3], "s32")[:, None] >> np.arange(0, 16, 4) & 15
    chosen = np.take_along_axis(source, selectors & 7, 1)
    warp.put(operands[0], np.where(selectors & 8, (chosen >> 7) * np.uint8(255), chosen).view(np.uint32)[:, 0], "b32")


@implements("setp")
def compare(warp, modifiers, operands):
    relation = getattr(operator, _COMPARISONS.get(modifiers[0], modifiers[0]))
    warp.put(operands[0], relation(*(warp.get(each, modifiers[-1]) for each in operands[1:])), "pred")


@implements("selp")
def select(warp, modifiers, operands):
    result, chosen, other, condition = operands
    warp.put(result, np.where(warp.raw(condition) & 1, warp.raw(chosen), warp.raw(other)), modifiers[-1])


@implements("mov", "cvta")
def move(warp, modifiers, operands):
    (target, source), kind = operands, modifiers[-1]
    if isinstance(target, list):
        size, bits = width(kind) // len(target), warp.raw(source)
        for number, part in enumerate(target):
            warp.put(part, bits >> number * size, f"b{size}")
    elif isinstance(source, list):
        size = width(kind) // len(source)
        warp.put(target, sum(warp.get(part, f"b{size}") << number * size for number, part in enumerate(source)), kind)
    else:
        warp.put(target, warp.raw(source), kind)


@implements("cvt")
def convert(warp, modifiers, operands):
    result, source = modifiers[-2:]
    values = [warp.get(each, source) for each in operands[1:]]
    if "f16" in result:
        dtype = torch.bfloat16 if result[0] == "b" else torch.float16
        halves = [torch.tensor(each).to(dtype).view(torch.uint16).numpy().astype(np.uint64) for each in values]
        warp.put(operands[0], halves[0] if len(halves) == 1 else halves[0] << 16 | halves[1], result)
    else:
        warp.put(operands[0], values[0].astype(np.float32) if result == "f32" else values[0], result)


@implements("shfl")
def shuffle(warp, modifiers, operands):
    lane = warp.get(operands[2], "s32") & 31
    warp.put(operands[0], warp.raw(operands[1])[{"bfly": LANES ^ lane, "idx": lane}[modifiers[1]]], "b32")


@implements("elect")
def elect(warp, modifiers, operands):
    warp.put(operands[0].split("|")[1], LANES == 0, "pred")
