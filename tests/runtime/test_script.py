"""A script's short way to the driver hands over what Triton itself would."""

from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from triton_ascend_port.runtime import dry_run, launch
from triton_ascend_port.runtime.launcher import diverted
from triton_ascend_port.runtime.script import Script, layout_of, stand_ins


class Pair(NamedTuple):
    first: torch.Tensor
    rest: tuple


@triton.jit
def add_kernel(pair, table, boxes, scratch, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(scratch + at, tl.load(pair.first + at) + tl.load(pair.rest[0] + at))
    tl.debug_barrier()
    tl.store(out + at, tl.load(scratch + at) + tl.load(table + at) + boxes.load([0]) + n)


def add(x, table, y, scratch, out):
    boxes = TensorDescriptor(y, [16], [1], [16])
    launch(add_kernel, (1,), x.device, Pair(x, (x[16:],)), table, boxes, scratch, out, 3, BLOCK=16)


def written(x, table, y, out):
    inputs = stand_ins("xyo", [layout_of(tensor) for tensor in (x, y, out)])
    script = Script(inputs)
    with diverted(lambda kernel, grid, args, options: script.launch(kernel, grid, *args, **options)):
        add(inputs[0], script.keep(table), inputs[1], script.scratch(16), inputs[2])
    return script


def as_addresses(handed):
    if isinstance(handed, tuple):
        return tuple(map(as_addresses, handed))
    if isinstance(handed, TensorDescriptor):
        return handed.base.data_ptr(), handed.shape, handed.strides, handed.block_shape
    return handed.data_ptr() if isinstance(handed, torch.Tensor) else handed


def test_a_script_runs_on_new_tensors(device):
    table, out = torch.randn(16, device=device), torch.empty(16, device=device)
    script = written(torch.empty(32, device=device), table, out, out)
    for start in (0, 0, 2, 2, 0):
        x, y = torch.randn(34, device=device)[start:][:32], torch.randn(16, device=device)
        script.run([x, y, out], device)
        torch.testing.assert_close(out, x[:16] + x[16:] + table + y + 3)


@pytest.mark.compiles
def test_the_driver_gets_the_same_kernel_and_addresses_at_each_alignment(monkeypatch):
    table, scratch, out = torch.zeros(3, 16)
    script = written(torch.zeros(32), table, out, out)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: scratch)
    binaries, short_cuts = set(), 0
    with dry_run(90) as latest:
        for start in (0, 0, 2, 2, 0):
            x, y = torch.zeros(34)[start:][:32], torch.zeros(16)
            script.run([x, y, out], x.device)
            ours = latest[0]
            add(x, table, y, scratch, out)
            assert ours[:4] == latest[0][:4]  # the grid and the stream
            assert ours[4] is latest[0][4]  # the compiled variant
            assert as_addresses(ours[9:]) == as_addresses(latest[0][9:])
            binaries.add(id(ours[4]))
            short_cuts += isinstance(ours[10], int)
    assert (len(binaries), short_cuts) == (2, 3)


@triton.jit
def fill_kernel(boxes, out, sizes):
    tl.store(out + tl.program_id(0), tl.sum(boxes.load([0])) + sizes[0])


def test_each_run_supplies_its_numbers(device):
    ones, out = torch.ones(16, device=device), torch.zeros(17, device=device)
    inputs = stand_ins("xo", [layout_of(ones), layout_of(out)])
    script = Script(inputs, numbers=1)
    (count,) = script.numbers
    script.launch(fill_kernel, (count,), TensorDescriptor(inputs[0], [count], [1], [16]), inputs[1], (count,))
    for count in (1, 3, 5, 16):
        script.run([ones, out], device, [count])
        assert out.tolist() == [2 * count] * count + [0] * (17 - count)
    variants = []
    with dry_run(90) as latest:
        for count in (3, 1, 16, 5, 32):
            script.run([ones, out], device, [count])
            assert (latest[0][0], latest[0][9].shape, latest[0][11]) == (count, [count], (count,))
            variants.append(id(latest[0][4]))
    assert [variants.index(variant) for variant in variants] == [0, 1, 2, 0, 2]


def test_a_real_tensor_must_be_kept():
    with pytest.raises(AssertionError, match="stand-ins"):
        Script([]).launch(add_kernel, (1,), torch.zeros(4))
