"""The operators as torch sees them: registered, compiled, and under autograd."""

from unittest import mock

import pytest
import torch

import triton_ascend_port as tap
from tests.support.operators import opcheck
from triton_ascend_port import npu
from triton_ascend_port.runtime import launcher

from .calls import CALLS, assert_same, copied, drawn, halves, tensors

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


@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=pytest.mark.long), INDUCTOR])
@pytest.mark.parametrize("name", CALLS)
def test_forward_works_with_gradients_and_backward_raises(device, name, backend):
    call, args = drawn(name, 2, device)
    expected = call(*copied(args))
    source = next(tensor for tensor in tensors(args) if tensor.is_floating_point()).requires_grad_()
    results = (torch.compile(call, backend=backend, fullgraph=True) if backend else call)(*args)
    assert_same(results, expected)
    with pytest.raises(RuntimeError, match="is an inference operator"):
        (source.sum() + sum(result.sum() for result in results if result.is_floating_point())).backward()


@pytest.mark.long
@pytest.mark.interpreter
@pytest.mark.parametrize("form", ["apart", "halves of one tensor", "NZ", "quantised"])
def test_inductor_copies_no_cache(form):
    def step(q, tokens, stored, scales, slots, kv_lens, table):
        caches = [stored[0], stored[1]]
        if form == "NZ":
            npu.npu_scatter_pa_kv_cache(tokens, tokens, *caches, slots)
            caches = [cache[:, None].permute(0, 3, 1, 2, 4) for cache in caches]
        else:
            caches = [*map(tap.Quantized, caches, scales)] if scales else caches
            tap.append_kv(tokens, tokens, *caches, slots)
        return tap.fused_attention(q, *caches, lengths=tap.Lengths(kv_lens=kv_lens), page_table=table)

    shape, dtype = (4, 2, 16, 16) if form == "NZ" else (4, 16, 1, 32), torch.int8 if form == "quantised" else torch.half
    stored = [torch.zeros(shape, dtype=dtype) for _ in "kv"]
    stored = torch.stack(stored) if form == "halves of one tensor" else stored
    scales = [torch.ones(4, 16, 1, 1) for _ in "kv"] if form == "quantised" else []
    integers = torch.tensor([16, 17]), torch.tensor([2]), torch.tensor([[1]])
    args = halves(1, 1, 2, 32), halves(2, 1, 32), stored, scales, *integers
    expected, seen = step(*copied(args)), []

    def watch(kernel, grid, arguments, options, interpret=launcher.interpret):
        seen.append((kernel.__name__, {tensor.data_ptr() for tensor in tensors(arguments)}))
        interpret(kernel, grid, arguments, options)

    with mock.patch.object(launcher, "interpret", watch):
        assert torch.equal(torch.compile(step, fullgraph=True, dynamic=True)(*args), expected)
    places = {tensor.data_ptr() for tensor in (*stored, *scales)}
    assert [name for name, pointers in seen if places <= pointers] == ["append_kernel", "attention_kernel"]
