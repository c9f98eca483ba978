"""The interpreter cannot run inline PTX, so its few instructions are evaluated here, on every 16-bit word."""

import re

import pytest
import torch

from triton_ascend_port.attention.kernels.widen import widening_ptx


def halves(words):
    return words.to(torch.int32).view(torch.float16)


def pick(eight_bytes, selector):
    byte = eight_bytes >> 8 * (selector & 7) & 255
    return (byte >> 7) * 255 if selector & 8 else byte


OPERATIONS = {
    "mov.b32": lambda a: a,
    "shl.b32": lambda a, b: a << b & 0xFFFFFFFF,
    "shr.b32": lambda a, b: a >> b,
    "and.b32": lambda a, b: a & b,
    "abs.f16x2": lambda a: a & 0x7FFF7FFF,
    "prmt.b32": lambda a, b, picks: sum(pick(a | b << 32, picks >> 4 * byte & 15) << 8 * byte for byte in range(4)),
    "set.gt.u32.f16x2": lambda a, b: (-(halves(a) > halves(b + 0 * a)).short()).view(torch.int32).long(),
    "lop3.b32": lambda a, b, c, table: sum(
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8) if table >> row & 1
    ),
}


def evaluate(ptx, pairs):
    registers = {"$1": pairs}
    *steps, (opcode, operands) = re.findall(r"(\w+\.[\w.]+) ([^;]+);", ptx)
    for name, text in steps:
        target, *sources = text.split(", ")
        registers[target] = OPERATIONS[name](*(registers[x] if x in registers else int(x, 0) for x in sources))
    dtype = {"fma.rn.f16x2": torch.float16, "fma.rn.bf16x2": torch.bfloat16}[opcode]
    a, b, c = ((registers[name] + 0 * pairs).to(torch.int32).view(dtype).double() for name in operands.split(", ")[1:])
    return (a * b + c).to(dtype)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    ("packing", "piece"),
    [(name, piece) for name, count in (("int8", 2), ("e4m3", 2), ("int4", 4)) for piece in range(count)],
)
def test_every_word_widens_exactly(packing, piece, bf16):
    words = torch.stack([torch.arange(65536), torch.randperm(65536)], 1)
    got = evaluate(widening_ptx.fn(packing, piece, bf16), words[:, 0] | words[:, 1] << 16)
    if packing == "int4":
        expected = ((words >> 4 * piece & 15) ^ 8) - 8
    else:
        expected = (words >> 8 * piece).to(torch.uint8).view(torch.int8 if packing == "int8" else torch.float8_e4m3fn)
    expected = expected.float().flatten()
    assert got.dtype == (torch.bfloat16 if bf16 else torch.float16)
    torch.testing.assert_close(got.float(), expected, atol=0, rtol=0, equal_nan=True)
