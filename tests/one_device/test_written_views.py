"""Compiled calls that write to parts of a larger tensor: in place, to the right part, and to no other."""

import itertools
from unittest import mock

import pytest
import torch
import torch._inductor.config

import triton_ascend_port as tap
from tests.support.marks import long_runs
from triton_ascend_port import npu
from triton_ascend_port.runtime import launcher

from .calls import copied, halves, tensors

pytestmark = pytest.mark.interpreter

LONG = pytest.mark.long
SLOTS, KV_LENS, TABLE = torch.tensor([16, 17]), torch.tensor([2]), torch.tensor([[1]])

# A layer's shape, and how its two parts are cut from it.
CUTS = {
    "index": ((2, 4, 16, 1, 32), lambda layer: (layer[0], layer[1])),
    "inner index": ((4, 2, 16, 1, 32), lambda layer: layer.unbind(1)),
    "rows": ((6, 16, 1, 32), lambda layer: (layer[:3], layer[3:])),
    "channels": ((4, 16, 1, 64), lambda layer: (layer[..., :32], layer[..., 32:])),
}


def attend(q, k_cache, v_cache):
    return tap.fused_attention(q, k_cache, v_cache, lengths=tap.Lengths(kv_lens=KV_LENS), page_table=TABLE)


def append(x, first, second):
    for tokens in (x[:, 0, :2], x[:, 0, 2:4]):
        tap.append_kv(tokens[1], tokens[2], first, second, SLOTS)
    return attend(x[:1, 0, :1], first, second)


def scatter(x, first, second):
    npu.npu_scatter_pa_kv_cache(x[0, 0, :2], x[1, 0, :2], first, second, SLOTS, cache_mode="Norm")


def attention_out(x, first, second):
    for out, q in ((first, x[0]), (second, x[1])):
        tap.fused_attention(q[: len(out)], x[2, : len(out)], x[1, : len(out)], out=out)


def scheduled_attention_out(x, first, second):
    schedule = tap.AttentionSchedule(tap.Lengths(kv_lens=KV_LENS))
    for out in (first, second):
        tap.fused_attention(x[0, :1], x[1], x[2], lengths=schedule, page_table=TABLE, out=out[1:2])


def merge_out(x, first, second):
    lses = [x[part, : len(first), :, :, 0].transpose(1, 2).float() for part in (0, 1)]
    return tap.merge_attention([first, second], lses, out=second)[1]


def npu_attention_out(x, first, second):
    for out, q in ((first, x[0]), (second, x[1])):
        inputs = q[: len(out)], x[2, : len(out)], x[1, : len(out)]
        npu.npu_fused_infer_attention_score.out(*inputs, input_layout="BSND", out=[out, x.new_empty(0)])


def check_layers(step, arguments_of, pools, dynamic):
    """One graph serves layers that start anywhere in the pools, and its kernels work on the pools themselves."""
    torch.compiler.reset()
    compiled, x = torch.compile(step, fullgraph=True, dynamic=dynamic), halves(3, 4, 16, 1, 32)

    def run(function, pools, layer):
        touched = []

        def watch(kernel, grid, arguments, options, interpret=launcher.interpret):
            touched.extend(tensor.data_ptr() for tensor in tensors(arguments))
            interpret(kernel, grid, arguments, options)

        with mock.patch.object(launcher, "interpret", watch):
            result = function(x, *arguments_of(*(pool[layer] for pool in pools)))
        return result, pools, [sum(0 <= at - pool.data_ptr() < pool.nbytes for at in touched) for pool in pools]

    for layer in (1, 2, 0):
        expected = run(step, copied(pools), layer)
        torch.testing.assert_close(run(compiled, pools, layer), expected, rtol=0, atol=0)


WRITES = append, scatter, attention_out, scheduled_attention_out, merge_out, npu_attention_out
QUICK = (append, "index", True), (scatter, "channels", False)
OTHERS = [case for case in itertools.product(WRITES, CUTS, (False, True)) if case not in QUICK]


@pytest.mark.parametrize(("write", "cut", "dynamic"), [*QUICK, *long_runs(*OTHERS)])
def test_parts_cut_inside_the_compiled_function(write, cut, dynamic):
    shape, parts = CUTS[cut]
    check_layers(lambda x, layer: write(x, *parts(layer)), lambda layer: [layer], [halves(3, *shape)], dynamic)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=LONG)])
@pytest.mark.parametrize("write", [append, pytest.param(scatter, marks=LONG), pytest.param(attention_out, marks=LONG)])
def test_halves_cut_outside_it(write, dynamic):
    shape, parts = CUTS["index"]
    check_layers(write, parts, [halves(3, *shape)], dynamic)


INTERLEAVED = [*itertools.product((append, scatter, attention_out), ("inner index", "channels"), (False, True))]


@pytest.mark.parametrize(("write", "cut", "dynamic"), [INTERLEAVED[0], *long_runs(*INTERLEAVED[1:])])
def test_interleaved_parts_cut_outside_it(write, cut, dynamic):
    shape, parts = CUTS[cut]
    check_layers(write, parts, [halves(3, *shape)], dynamic)


@LONG
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_quantised_halves_and_their_scales(inside, mode):
    def caches(data, scales):
        return [tap.Quantized(data[side], scales[side]) for side in (0, 1)]

    pools = [torch.zeros(3, 2, 4, 16, 1, 32, dtype=torch.int8), torch.ones(3, 2, 4, 16, 1, 1)]
    with mode():
        if inside:
            check_layers(lambda x, *layer: append(x, *caches(*layer)), lambda *layer: layer, pools, True)
        else:
            check_layers(append, caches, pools, True)


@LONG
def test_a_cache_in_the_nz_form():
    def step(x, layer):
        npu.npu_scatter_pa_kv_cache(x[0, 0, :2], x[1, 0, :2], layer[0], layer[1], SLOTS)
        return attend(x[:1, 0, :1], *(cache[:, None].permute(0, 3, 1, 2, 4) for cache in layer))

    check_layers(step, lambda layer: [layer], [halves(3, 2, 4, 2, 16, 16)], True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_compilers_older_way_of_tracing_writes(mode):
    """vLLM selects it."""
    x, pool = halves(3, 4, 16, 1, 32), halves(2, 2, 4, 16, 1, 32)
    expected = pool.clone()
    scatter(x, *expected[1])
    torch.compiler.reset()
    with torch._inductor.config.patch(enable_auto_functionalized_v2=False), mode():
        torch.compile(lambda layer: scatter(x, layer[0], layer[1]), backend="aot_eager", fullgraph=True)(pool[1])
    assert torch.equal(pool, expected)


@pytest.mark.parametrize("cut", [torch.unbind, lambda pool: (pool[0], pool[1])], ids=["unbind", "index"])
def test_halves_are_written_with_gradients_enabled_and_gain_no_history_after_the_first_step(cut):
    torch.compiler.reset()
    step, pool, histories = torch.compile(append, backend="aot_eager", fullgraph=True), halves(2, 4, 16, 1, 32), []
    caches = cut(pool)
    for _ in range(2):
        x = halves(3, 4, 16, 1, 32).requires_grad_()
        expected = append(x.detach(), *pool.detach().clone())
        result = step(x, *caches)
        assert torch.equal(result, expected)
        histories.append(pool.grad_fn)
    assert histories[0] is histories[1]
    with pytest.raises(RuntimeError, match="is an inference operator"):
        result.sum().backward()
