"""The operators as torch sees them: registered, compiled, and under autograd."""

import pytest
import torch

from tests.support.marks import long_runs
from tests.support.operators import opcheck

from .calls import CALLS, assert_same, copied, drawn, tensors

INDUCTOR = pytest.param("inductor", marks=pytest.mark.long)


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(device, name):
    call, args = drawn(name, 2, device)
    opcheck(lambda: call(*args))


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("name", CALLS)
def test_one_compiled_graph_serves_every_size(device, name, backend):
    compiled = torch.compile(drawn(name, 5, device)[0], backend=backend, fullgraph=True, dynamic=True)
    for n, stance in ((5, "default"), (7, "fail_on_recompile")):
        call, args = drawn(name, n, device)
        expected = call(*copied(args))
        with torch.compiler.set_stance(stance):
            assert_same(compiled(*args), expected)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, None) for name in CALLS),
        ("paged_attention", "aot_eager"),
        *long_runs(*((name, "inductor") for name in CALLS)),
    ],
)
def test_forward_works_with_gradients_and_backward_raises(device, name, backend):
    call, args = drawn(name, 2, device)
    expected = call(*copied(args))
    source = next(tensor for tensor in tensors(args) if tensor.is_floating_point()).requires_grad_()
    results = (torch.compile(call, backend=backend, fullgraph=True) if backend else call)(*args)
    assert_same(results, expected)
    with pytest.raises(RuntimeError, match="is an inference operator"):
        (source.sum() + sum(result.sum() for result in results if result.is_floating_point())).backward()
