import itertools

import torch
import triton
import triton.language as tl

from triton_ascend_port.gemm.order import locate_tile
from triton_ascend_port.runtime import launch


@triton.jit
def order_kernel(out, rows, cols):
    row, col = locate_tile(tl.program_id(0), rows, cols, 2)
    tl.store(out + 2 * tl.program_id(0), row)
    tl.store(out + 2 * tl.program_id(0) + 1, col)


def test_bands_cover_every_tile_and_turn_at_the_edge(device):
    out = torch.empty(15, 2, dtype=torch.int32, device=device)
    launch(order_kernel, (15,), device, out, 5, 3)
    visited = list(map(tuple, out.tolist()))
    assert sorted(visited) == list(itertools.product(range(5), range(3)))
    assert visited[4:8] == [(0, 2), (1, 2), (2, 2), (3, 2)]
