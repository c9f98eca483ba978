"""What an engine does to the loop: graphs, threads, streams, and values on the device that are out of range."""

import contextlib
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from unittest import mock

import pytest
import torch

import triton_ascend_port as tap
from tests.dispatch import rig
from tests.dispatch.loops import KINDS, inputs_of, loop_through
from tests.dispatch.rig import exchanges, tokens_of
from tests.dispatch.test_grouped import operands
from tests.npu import test_tokens
from tests.support.memory import guarded
from tests.support.operators import recorded_launches
from tests.support.ranks import settle
from triton_ascend_port.reference import dispatch as reference
from triton_ascend_port.symmetric import run_local

EXTREMES = [-(2**31), -1, 2**31 - 1]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_replays_with_new_counts_routing_and_layers(kind, device):
    with loop_through(kind, device) as loop:
        static = inputs_of(0, device)
        loop.round(*static)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = loop.round(*static)
        for seed in range(1, 8):
            inputs = inputs_of(seed, device, idle=seed % 5)
            for target, source in zip(static, inputs, strict=True):
                target.copy_(source)
            graph.replay()
            loop.assert_right(results, *inputs)
            loop.assert_right(loop.round(*inputs), *inputs)  # eager calls may come between replays
        static[1][-1, 0] = 6
        graph.replay()
        assert results[0][-1].isnan().all()
        with pytest.raises(tap.DeviceValueError, match="token 3 has the expert id 6"):
            settle(device)


@pytest.mark.interpreter
@pytest.mark.parametrize("kind", KINDS)
def test_other_counts_routing_and_layers_make_identical_launches(kind, device):
    launches = []
    with loop_through(kind, device) as loop:
        for seed, idle in enumerate([0, 3, 4]):
            inputs = inputs_of(seed, device, idle=idle)
            with recorded_launches() as recorded:
                results = loop.round(*inputs)
            loop.assert_right(results, *inputs)
            launches.append(recorded)
    assert launches[0] == launches[1] == launches[2] != []


def elsewhere(device, call, *args):
    """On a new thread and a new stream, which follows the current one and is followed by it."""
    current = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run():
        if current is None:
            return call(*args)
        (side := torch.cuda.Stream(device)).wait_stream(current)
        with torch.cuda.stream(side):
            result = call(*args)
        current.wait_stream(side)
        return result

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


@pytest.mark.parametrize("kind", KINDS)
def test_each_leg_may_come_from_another_thread_and_stream(kind, device):
    with loop_through(kind, device) as loop:
        for seed in range(2):
            x, ids, weights, active, layer = inputs = inputs_of(seed, device, 2)
            elsewhere(device, loop.send, x, ids, active, layer)
            elsewhere(device, loop.reply, batch := elsewhere(device, loop.receive))
            loop.assert_right((elsewhere(device, loop.combine, weights, layer), loop.counts(batch)), *inputs)
        settle(device)


@pytest.mark.gpu
def test_a_micro_batch_goes_round_while_another_waits_on_its_own_stream(device):
    with exchanges([0], [1], device, micro_batches=2) as ([worker], [server]):
        inputs, results = [tokens_of(nth, 8, device) for nth in range(2)], [None, None]
        first, second = torch.cuda.Stream(device), torch.cuda.Stream(device)

        def on(stream, legs, nth):
            with torch.cuda.stream(stream):
                if "dispatch" in legs:
                    worker.dispatch(*inputs[nth][:2], micro_batch=nth)
                if "serve" in legs:
                    batch = server.receive(micro_batch=nth)
                    server.reply(batch.rows, batch)
                if "combine" in legs:
                    results[nth] = worker.combine(inputs[nth].weights, micro_batch=nth)

        torch.cuda.synchronize(device)
        for stream, nth in (first, 0), (second, 1), (second, 0):  # loading and allocating can wait for a spin
            on(stream, "dispatch serve combine", nth)
            torch.cuda.synchronize(device)
        on(first, "dispatch", 0)
        on(first, "combine", 0)
        on(second, "dispatch serve combine", 1)
        second.synchronize()
        assert not first.query()
        on(second, "serve", 0)
        torch.cuda.synchronize(device)
        for y, tokens in zip(results, inputs, strict=True):
            assert torch.equal(y, reference.combine(tokens.x[:, None].expand(-1, 3, -1), tokens.weights))
        settle(device)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("kind", "leg", "slot"),
    [
        ("tap", "receive", "micro-batch 0"),
        ("npu", "receive", "schedule_context"),
        ("npu", "combine", "schedule_context"),
    ],
)
def test_of_two_unordered_calls_one_is_refused_and_the_other_is_right(kind, leg, slot, device):
    with loop_through(kind, device) as loop, ThreadPoolExecutor(2) as threads:
        x, ids, weights, active, layer = inputs = inputs_of(0, device, 2)
        call = loop.receive if leg == "receive" else lambda: loop.combine(weights, layer)
        [refused], [waiting] = wait([threads.submit(call) for _ in range(2)], return_when=FIRST_COMPLETED)
        with pytest.raises(RuntimeError, match=f"another thread is in a call on .*{slot}"):
            refused.result()
        loop.send(x, ids, active, layer)
        loop.reply(batch := waiting.result() if leg == "receive" else loop.receive())
        y = waiting.result() if leg == "combine" else loop.combine(weights, layer)
        loop.assert_right((y, loop.counts(batch)), *inputs)


@contextlib.contextmanager
def guarded_with_windows():
    """Each rank makes its window and its state on a thread of its own, which `guarded` would not see."""

    def run_guarded(function, world, device):
        def rank_main(group):
            with guarded() as its_own:
                result = function(group)
            made.extend(its_own)
            return result

        results = run_local(rank_main, world, device)
        assert len(made) >= world
        return results

    with (
        guarded() as made,
        mock.patch.object(rig, "run_local", run_guarded),
        mock.patch.object(test_tokens, "run_local", run_guarded),
    ):
        yield


@contextlib.contextmanager
def reported(message, device):
    with pytest.raises(tap.DeviceValueError, match=message):  # noqa: PT012
        yield
        settle(device)
    if device.type == "cuda":  # the call itself may have raised, while other programs had yet to report
        with contextlib.suppress(tap.DeviceValueError):
            settle(device)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_bad_expert_ids_store_nothing_outside_any_buffer(kind, device):
    with guarded_with_windows(), loop_through(kind, device) as loop:
        x, ids, weights, active, layer = inputs_of(0, device)
        ids[1:, 1] = torch.tensor(EXTREMES)
        with reported("has the expert id", device):
            loop.send(x, ids, active, layer)
        loop.reply(loop.receive())
        y = loop.combine(weights, layer)
        assert y.isnan().all(1).tolist() == [False, True, True, True]
        assert torch.equal(y[:1], loop.expected(x[:1], ids[:1], weights[:1], 0))
        settle(device)


@pytest.mark.parametrize("bad", EXTREMES)
def test_a_batch_that_was_overwritten_stores_nothing_outside_any_buffer(bad, device):
    with guarded_with_windows(), exchanges([0], [1], device) as ([worker], [server]):
        x, ids, _ = tokens_of(0, 2, device)
        worker.dispatch(x, ids)
        batch = server.receive(6)
        batch.origins.diagonal().fill_(bad)  # a worker, a micro-batch, a token and a slot
        with reported(f"was not returned: .*, {bad}, is out of range", device):
            server.reply(batch.rows, batch)
        assert int(worker._window.buffer.local[:512].view(torch.int32).sum()) == 2  # the flags of the other rows


@pytest.mark.parametrize("max_rows", [1, 7])
def test_more_rows_than_a_batch_holds_store_nothing_outside_it(max_rows, device):
    with guarded_with_windows(), exchanges([0], [1], device, int8=True) as ([worker], [server]):
        x, ids, weights = tokens_of(0, 8, device)
        worker.dispatch(x, ids)
        batch = server.receive(max_rows)
        with reported(f"more than max_rows = {max_rows} rows", device):
            server.reply(batch.rows.bfloat16(), batch)
        assert worker.combine(weights).isnan().all()


@pytest.mark.parametrize("typical_rows", [1, 500])
def test_bad_offsets_and_layers_store_nothing_outside_the_product(typical_rows, device):
    x, weight, offsets = operands([2, 5], 24, 32, torch.float16, device, layers=(1,))
    for bad in EXTREMES:
        for place in range(4):
            values = torch.cat([offsets, offsets[:1]])
            values[place] = bad
            with guarded(), reported("offsets must ascend" if place < 3 else "layer", device):
                tap.grouped_matmul(x, weight, values[:3], layer=values[3:], typical_rows=typical_rows)


def test_the_guards_would_see_a_store_past_a_window(device):
    noticed = pytest.raises(AssertionError, match="a store landed after")
    with noticed, guarded_with_windows(), exchanges([0], [1], device) as (_, [server]):
        window = rig.window_bytes(server)
        window.as_strided((1,), (1,), window.storage_offset() + len(window) + 1024).zero_()
