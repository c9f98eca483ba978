"""The main loop as another operator calls it: a row range read on the device, and one of a stack of weights."""

import pytest
import torch
import triton
import triton.language as tl

from triton_ascend_port.gemm.epilogue import Epilogue, finish_tile
from triton_ascend_port.gemm.loop import multiply_tile
from triton_ascend_port.gemm.operands import as_matrix, as_vector, span, store_tile
from triton_ascend_port.gemm.plan import plan_tiles
from triton_ascend_port.runtime import capture, cdiv, describe, launch


@triton.jit
def expert_kernel(x, w, epilogue, out, bounds, w_stride, bias_stride, n, k, TILES: tl.constexpr):
    expert = tl.program_id(2).to(tl.int64)
    rows = span(tl.load(bounds + expert) + tl.program_id(0) * TILES.M, tl.load(bounds + expert + 1), TILES.M)
    cols = span(tl.program_id(1) * TILES.N, n, TILES.N)
    acc = multiply_tile(x, w, rows, cols, 0, k, TILES, w_start=expert * w_stride)
    result = finish_tile(acc, epilogue, rows, cols, out.data.dtype.element_ty, bias_start=expert * bias_stride)
    store_tile(out, rows, cols, result)


def experts(x, w, bias, bounds):
    (m, k), n = x.shape, w.shape[1]
    out = x.new_zeros(m, n, dtype=torch.float32)
    plan = plan_tiles(describe(x.device), m, n, k, x.element_size())
    grid = (cdiv(m, plan.block_m), cdiv(n, plan.block_n), len(w))
    operands = as_matrix(x), as_matrix(w), Epilogue(bias=as_vector(bias)), as_matrix(out)
    sizes = w.stride(0), bias.stride(0), n, k
    options = {"num_warps": plan.warps, "num_stages": plan.stages}
    launch(expert_kernel, grid, x.device, *operands, bounds, *sizes, plan.tiles, **options)
    return out


@pytest.mark.parametrize(("m", "dtype"), [(9, torch.int8), (9, torch.bfloat16), (150, torch.float16)], ids=str)
def test_row_ranges_meet_their_own_weights(m, dtype, device):
    x, w, bias = (torch.randint(-9, 9, shape).float() for shape in [(m, 300), (2, 300, 70), (2, 70)])
    bounds = torch.tensor([1, 4, m - 1], dtype=torch.int32)
    out = experts(x.to(device, dtype), w.to(device, dtype).mT, bias.to(device), bounds.to(device))
    expected = torch.zeros(m, 70)
    expected[1:4], expected[4:-1] = x[1:4] @ w[0] + bias[0], x[4:-1] @ w[1] + bias[1]
    assert torch.equal(out.cpu(), expected)


@pytest.mark.compiles
@pytest.mark.parametrize(("m", "dtype"), [(16, torch.int8), (4096, torch.bfloat16)], ids=str)
def test_the_loop_is_pipelined_warpgroup_mma(m, dtype):
    with torch.device("meta"), capture(90) as launches:
        x, w = torch.empty(m, 4096, dtype=dtype), torch.empty(2, 4096, 4096, dtype=dtype)
        experts(x, w, torch.empty(2, 4096), torch.empty(3, dtype=torch.int32))
    binary = launches[0].binary
    assert all("GMMA" in name for name in binary.mma)
    assert any(line.startswith("LDGSTS") for line in binary.loops[0])
    assert not binary.spills_in_loop
