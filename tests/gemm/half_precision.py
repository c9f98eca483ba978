"""What the PTX model needs for the decoders: three-input logic, and arithmetic on 16-bit floats and their pairs."""

import numpy as np
import torch

from tests.sparse.ptx_model.warp import INSTRUCTIONS

_HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}


def _read(warp, operand, dtype):
    """`[lane, place]`: the values of `dtype` that fill a 32-bit register."""
    return torch.from_numpy(warp.words([operand]).view(np.uint8)).view(dtype).double()


def _write(warp, register, values, kind):
    halves = values.to(_HALVES[kind.removesuffix("x2")]).contiguous()
    warp.put(register, halves.view(torch.uint32).numpy()[:, 0], kind)


def _arithmetic(name, function):
    others = INSTRUCTIONS[name]

    def execute(warp, modifiers, operands):
        if (dtype := _HALVES.get(modifiers[-1].removesuffix("x2"))) is None:
            return others(warp, modifiers, operands)
        return _write(warp, operands[0], function(*(_read(warp, each, dtype) for each in operands[1:])), modifiers[-1])

    return execute


def _convert(warp, modifiers, operands, others=INSTRUCTIONS["cvt"]):
    if modifiers[-1] != "e4m3x2":
        return others(warp, modifiers, operands)
    return _write(warp, operands[0], _read(warp, operands[1], torch.float8_e4m3fn)[:, :2], modifiers[-2])


def _three_input_logic(warp, modifiers, operands):
    """Bit `4a + 2b + c` of the table is the result for the input bits `a`, `b` and `c`."""
    places = np.arange(32, dtype=np.uint64)
    a, b, c = (warp.raw(each)[:, None] >> places & 1 for each in operands[1:4])
    warp.put(operands[0], ((warp.raw(operands[4])[:, None] >> 4 * a + 2 * b + c & 1) << places).sum(1), "b32")


INSTRUCTIONS_ADDED = {
    "add": _arithmetic("add", torch.add),
    "sub": _arithmetic("sub", torch.sub),
    "mul": _arithmetic("mul", torch.mul),
    "fma": _arithmetic("fma", lambda a, b, c: a * b + c),
    "cvt": _convert,
    "lop3": _three_input_logic,
}
