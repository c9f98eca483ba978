"""The token operators as torch sees them: opcheck, the compiler and autograd."""

import functools

import pytest
import torch

import triton_ascend_port as tap
from tests.dispatch.loops import KINDS, inputs_of, loop_through
from tests.dispatch.rig import exchanges, tokens_of
from tests.dispatch.test_grouped import operands
from tests.support.operators import OperatorCalls, opcheck, recorded_launches
from tests.support.ranks import settle
from triton_ascend_port.dispatch import server, worker
from triton_ascend_port.dispatch.names import named
from triton_ascend_port.npu import _afd, token_operators
from triton_ascend_port.runtime import assume, describe
from triton_ascend_port.runtime.operators import NAMESPACE

BODIES = {
    "token_dispatch": worker.token_dispatch,
    "token_receive": server.token_receive,
    "token_reply": server.token_reply,
    "token_combine": worker.token_combine,
    "npu_attention_to_ffn": token_operators.attention_to_ffn,
    "npu_ffn_worker_scheduler": _afd._claim,
    "npu_ffn_worker_batching": token_operators.ffn_worker_batching,
    "npu_ffn_to_attention": token_operators.ffn_to_attention,
    "npu_attention_worker_scheduler": _afd._await,
    "npu_attention_worker_combine": token_operators.attention_worker_combine,
}
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)]


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def _few_programs(device):
    """Each costs the interpreter time, and none of these tests is about how they share the work."""
    with assume(describe(device)._replace(sm_count=1)):
        yield


def run_body(name, args):
    if name == "token_reply":  # opcheck passes copies, and a batch takes one reply
        named(args[0]).owed.add(args[-1].untyped_storage())
    return BODIES[name].__wrapped__(*args)


def opcheck_each_leg(one_round):
    """opcheck calls an operator many times, and a leg runs once a round. So each call brings the other legs along."""
    with OperatorCalls() as seen:
        one_round()
    legs = [(operator, args) for operator, args in seen.calls if operator._opname in BODIES]

    def in_a_round(nth, *given):
        return [run_body(each._opname, given if at == nth else args) for at, (each, args) in enumerate(legs)][nth]

    for nth, (operator, args) in enumerate(legs):
        with torch.library._scoped_library(NAMESPACE, "FRAGMENT") as library:
            body = functools.partial(in_a_round, nth)
            library.impl(operator._opname, body, "CompositeExplicitAutograd", allow_override=True)
            torch.library.opcheck(operator, args)
    return [operator._opname for operator, _ in legs]


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("kind", ["tap", "npu with schedulers"])
def test_every_leg_passes_opcheck(kind, device):
    names = [name for name in BODIES if name.startswith("npu") == (kind != "tap")]
    with loop_through(kind, device) as loop:
        inputs = inputs_of(0, device)  # full, so that no row of a batch is undefined
        assert opcheck_each_leg(lambda: loop.round(*inputs)) == names
        loop.assert_right(loop.round(*inputs), *inputs)
        settle(device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8], ids=str)
def test_grouped_matmul_passes_opcheck(dtype, device):
    x, weight, offsets, *scales = operands([2, 5], 24, 32, dtype, device)
    assert opcheck(lambda: tap.grouped_matmul(x[:7], weight, offsets, *[s[:7] for s in scales])) == ["grouped_matmul"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", [*KINDS[:2], pytest.param(KINDS[2], marks=pytest.mark.long)])
def test_one_compiled_round_serves_any_count(kind, backend, device):
    with loop_through(kind, device) as loop, torch._dynamo.config.patch(error_on_recompile=True):
        compiled = torch.compile(loop.round, fullgraph=True, dynamic=True, backend=backend)
        for count in 4, 2, 3:
            inputs = inputs_of(count, device, count, idle=count % 2)
            loop.assert_right(compiled(*inputs), *inputs)
        settle(device)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS[:2])
def test_the_compilers_own_graphs_run_each_leg_once_a_round(kind, device):
    with loop_through(kind, device) as loop:
        compiled = torch.compile(loop.round, fullgraph=True, mode="reduce-overhead")
        for seed in range(5):  # it warms up, records, and then replays
            inputs = inputs_of(seed, device, idle=seed % 3)
            torch.compiler.cudagraph_mark_step_begin()
            loop.assert_right(compiled(*inputs), *inputs)
        settle(device)


@pytest.mark.interpreter
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["tap", "npu with schedulers"])
def test_a_compiled_function_makes_eagers_launches_though_it_uses_no_result(kind, backend, device):
    """The two rounds are the same too, so the compiler would like to merge them."""

    def two_rounds(*inputs):
        loop.round(*inputs)
        loop.round(*inputs)

    launches = []
    with loop_through(kind, device) as loop:
        for run in two_rounds, torch.compile(two_rounds, fullgraph=True, backend=backend):
            with recorded_launches() as recorded:
                run(*inputs_of(0, device, 2))
            launches.append(recorded)
    assert launches[0] == launches[1]
    assert len(launches[0]) == (12 if kind == "tap" else 14)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_leg_compiles_alone_with_layers_and_micro_batches_from_the_host(backend, device):
    """As ranks do. A batch leaves one graph and enters another, and new integers soon stop causing compiles."""
    options = {"fullgraph": True, "dynamic": True, "backend": backend}
    with exchanges([0], [1], device, int8=True, micro_batches=4) as ([attention], [ffn]):
        legs = attention.dispatch, ffn.receive, ffn.reply, attention.combine
        dispatch, receive, reply, combine = (torch.compile(leg, **options) for leg in legs)
        for step, count in enumerate([5, 3]):
            with torch._dynamo.config.patch(error_on_recompile=step > 0):
                x, ids, weights = tokens_of(step, count, device)
                dispatch(x, ids, layer=7 + step, micro_batch=2 + step)
                batch = receive(3 * count, micro_batch=2 + step)
                reply((batch.rows * batch.scales[:, None]).bfloat16(), batch)
                y = combine(weights, micro_batch=2 + step)
            assert int(batch.layer) == 7 + step
            torch.testing.assert_close(y.float(), x * (1 + weights.sum(1, keepdim=True)), atol=0.06, rtol=0.01)
        with pytest.raises(RuntimeError, match="micro-batch 3 is not in flight"):
            combine(weights, micro_batch=3)


def test_without_fullgraph_the_compiler_stays_out_of_the_legs(device):
    """It runs a function that has no tensor argument eagerly, and then starts anew on each function that one calls."""

    def serve():
        assert loop.server.wait_for_work()
        loop.reply(batch := loop.receive())
        return batch

    def only_our_operators(graph, _):
        assert NAMESPACE in graph.code, graph.code
        return graph

    with loop_through("tap", device) as loop:
        x, ids, weights, active, layer = inputs = inputs_of(0, device, 2)
        loop.send(x, ids, active, layer)
        batch = torch.compile(serve, backend=only_our_operators)()
        loop.assert_right((loop.combine(weights, layer), loop.counts(batch)), *inputs)
        settle(device)


@pytest.mark.parametrize(
    ("source", "backend"),
    [(0, None), (2, None), (0, "aot_eager"), pytest.param(0, "inductor", marks=pytest.mark.long)],
    ids=["tokens", "weights", "tokens, compiled", "tokens, by inductor"],
)
@pytest.mark.parametrize("kind", KINDS[:2])
def test_forward_works_with_gradients_and_backward_raises(kind, source, backend, device):
    with loop_through(kind, device) as loop:
        inputs = inputs_of(0, device, 2)
        inputs[source].requires_grad_()
        run = torch.compile(loop.round, fullgraph=True, backend=backend) if backend else loop.round
        results = run(*inputs)
        loop.assert_right(results, *inputs)
        with pytest.raises(RuntimeError, match="combine is an inference operator and has no backward pass"):
            (results[0].sum() + inputs[source].sum()).backward()  # the second term alone would pass for a gradient
        assert not loop.round(*inputs_of(1, device, 2))[0].requires_grad
        settle(device)


@pytest.mark.parametrize("source", [0, 1], ids=["x", "weight"])
def test_backward_through_grouped_matmul_raises(source, device):
    args = operands([2, 5], 24, 32, torch.float16, device)
    args[source].requires_grad_()
    with pytest.raises(RuntimeError, match="grouped_matmul is an inference operator"):
        tap.grouped_matmul(*args).sum().backward()


def test_experts_that_need_a_gradient_can_reply(device):
    with loop_through("tap", device) as loop:
        loop.experts.requires_grad_()
        inputs = inputs_of(0, device, 2)
        loop.assert_right(loop.round(*inputs), *inputs)
