"""The cases that the PTX model runs, on real sparse tensor cores."""

import pytest

from triton_ascend_port.runtime import assume, describe
from triton_ascend_port.sparse.plan import sparse_kernels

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
