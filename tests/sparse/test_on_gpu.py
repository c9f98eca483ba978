"""The cases that the PTX model runs, on real sparse tensor cores."""

import pytest
import torch

import triton_ascend_port as tap
from triton_ascend_port.reference import sparse as reference
from triton_ascend_port.runtime import assume, describe
from triton_ascend_port.sparse.plan import sparse_kernels

from .problems import assert_within_one_step, random_sparse
from .test_tensor_core_kernels import BRANCHES, FORCED, IDS, exact_product, forced_product

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("arch", "sm_count", "shape", "branch"), BRANCHES, ids=IDS)
def test_every_branch_is_exact_on_the_gpu(device, arch, sm_count, shape, branch):
    with assume(describe(device)._replace(sm_count=sm_count)):
        exact_product(*shape, device)


@pytest.mark.parametrize("plan", FORCED, ids=str)
def test_every_split_is_exact_on_the_gpu(device, plan):
    if plan.kernel not in sparse_kernels(describe(device)):
        pytest.skip("needs Hopper")
    for _ in range(20):  # on workspaces that earlier calls have used
        forced_product(plan, describe(device), device)


@pytest.mark.parametrize("m", [3, 40])
def test_a_graph_replays_a_layer_that_splits_k(device, m):
    dense, scale = random_sparse(256, 8192, device), torch.full((256,), 2**-10, device=device)
    layer = tap.nn.SparseLinear.from_quantized(tap.SparseWeight.from_dense(dense), scale)
    x, graph = torch.randn(m, 8192, dtype=torch.bfloat16, device=device), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        layer(-x)  # whose workspace the next call reuses
        y = layer(x)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert_within_one_step(y, reference.sparse_linear(x, dense, scale, None))
