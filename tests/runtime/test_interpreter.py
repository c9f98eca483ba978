"""The traps of Triton's interpreter. With a GPU these run there, which shows that the two agree."""

import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

from triton_ascend_port.runtime import capture, launch

BLOCK = tl.constexpr(4096)


@triton.jit
def apply_kernel(x, y, out, FUNCTION: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, FUNCTION(tl.load(x + at), tl.load(y + at)))


@triton.jit
def first(x, y):
    return x


@triton.jit
def add(x, y):
    return x + y


@triton.jit
def halve_product(x, y):
    return -(x * y) * 0.5


@triton.jit
def smaller(x, y):
    return tl.where(x < y, x, y)


@triton.jit
def clamp(x, y):
    return tl.minimum(tl.maximum(x, -1.0), 1.0) + tl.clamp(x, -2.0, 2.0)


def apply(function, x, y, dtype):
    out = torch.empty_like(x, dtype=dtype)
    launch(apply_kernel, (len(x) // BLOCK.value,), x.device, x, y, out, function)
    return out


def assert_same(got, want):
    torch.testing.assert_close(got.float(), want.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "expected"),
    [(add, torch.add), (halve_product, lambda x, y: -(x * y) * 0.5), (smaller, torch.minimum)],
    ids=["add", "multiply", "compare"],
)
def test_bf16_arithmetic(function, expected, device):
    x, y = torch.randn(2, 4096, device=device).bfloat16()
    assert_same(apply(function, x, y, torch.bfloat16), expected(x, y))


def test_every_bf16_widens_exactly(device):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16)
    assert_same(apply(first, x, x, torch.float32), x)


def test_narrowing_to_bf16_rounds_to_even(device):
    x = torch.randn(4096, device=device)
    x[:4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, float("nan"), float("inf")])
    assert_same(apply(first, x, x, torch.bfloat16), x.bfloat16())


def test_int8_converts_to_bf16(device):
    x = torch.arange(4096, device=device).to(torch.int8)
    assert_same(apply(first, x, x, torch.bfloat16), x)


def test_fp8_rounds_saturates_and_keeps_nan(device):
    x = torch.randn(4096, device=device) * 30
    x[:3] = torch.tensor([1.97, 500, float("nan")])
    narrow = apply(first, x, x, torch.float8_e4m3fn)
    assert_same(narrow, x.clamp(-448, 448).to(torch.float8_e4m3fn))
    assert_same(apply(first, narrow, narrow, torch.float32)[:3], torch.tensor([2, 448, float("nan")], device=device))


def test_a_clamp_drops_nan(device):
    x = torch.full((4096,), float("nan"), device=device)
    assert apply(clamp, x, x, torch.float32).isfinite().all()


@triton.jit
def dot_kernel(a, b, out, sums, steps):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    acc = tl.zeros((32, 32), out.dtype.element_ty)
    for step in range(steps):
        acc = tl.dot(tl.load(a + step * 1024 + at), tl.load(b + step * 1024 + at), acc, out_dtype=acc.dtype)
    tl.store(out + at, acc)
    tl.store(sums + tl.arange(0, 32), tl.load(a + at).sum(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8])
def test_dot_and_sum_in_a_loop_with_a_run_time_bound(dtype, device):
    a, b = torch.randint(-8, 8, (2, 3, 32, 32), device=device).to(dtype)
    out = torch.empty(32, 32, dtype=torch.int32 if dtype == torch.int8 else torch.float32, device=device)
    sums = torch.empty(32, device=device)
    launch(dot_kernel, (1,), device, a, b, out, sums, 3)
    assert_same(out, (a.float() @ b.float()).sum(0))
    assert_same(sums, a[0].float().sum(1))


class Options(NamedTuple):
    shape: tuple
    absent: None
    factor: float


@triton.jit
def arguments_kernel(out: tl.tensor, options: Options, wide: tl.int64, negate: bool) -> None:
    if options.absent is None:
        tl.store(out, (options.factor.to(tl.float64) * options.shape[1]).to(tl.int64))
    tl.store(out + 1, tl.where(negate, -wide * wide, wide))


def test_arguments_have_their_device_types(device):
    out = torch.empty(2, dtype=torch.int64, device=device)
    launch(arguments_kernel, (1,), device, out, Options((3, 2), None, 2.0**24 + 1), 2**20, negate=True, num_warps=1)
    assert out.tolist() == [2**25, -(2**40)]


@triton.jit
def double_kernel(out, stride):
    tl.store(out, stride + stride)


def test_an_argument_just_past_32_bits_is_64_bits_wide(device):
    out = torch.empty(1, dtype=torch.int64, device=device)
    launch(double_kernel, (1,), device, out, 2**31 + 1)
    assert int(out) == 2**32 + 2


def test_an_empty_grid_launches_nothing(device):
    with capture(90) as launches:
        launch(apply_kernel, (4, 0), device)
    assert launches == []


def test_other_devices_are_refused():
    with pytest.raises(ValueError, match="CUDA device or the CPU, got meta"):
        launch(apply_kernel, (1,), torch.device("meta"))


@pytest.mark.compiles
def test_compiling_still_works_after_a_launch_that_raised(monkeypatch):
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    x = torch.ones(4096)
    with pytest.raises(TypeError):
        apply(None, x, x, torch.float32)
    with capture(80) as launches:
        launch(dot_kernel, (1,), x.device, x.half(), x.half(), x, x, 2)
    assert launches[0].binary.mma == ["HMMA.16816.F32"]
    assert_same(apply(add, x, x, torch.float32), x + x)


@pytest.mark.parametrize("variable", ["0", "1"])
def test_works_when_triton_was_imported_first_in_either_mode(variable, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", variable)
    script = (
        "import torch._inductor.config, triton, torch; from tests.runtime.test_interpreter import *;"
        "x = torch.ones(4096).bfloat16(); assert apply(add, x, x, torch.float32).eq(2).all()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@triton.jit
def countdown_kernel(out, count):
    steps = 0
    while tl.condition(steps < count, disable_licm=True):
        tl.store(out + steps, count - steps, steps < 4)
        steps += 1


def test_an_annotated_while_loop_ends(device):
    out = torch.zeros(4, dtype=torch.int32, device=device)
    launch(countdown_kernel, (1,), device, out, 3)
    assert out.tolist() == [3, 2, 1, 0]
