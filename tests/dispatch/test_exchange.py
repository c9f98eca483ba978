"""Values, options and refusals, with every rank driven from one thread."""

import threading

import pytest
import torch

import triton_ascend_port as tap
from tests.dispatch.rig import SIZES, exchanges, expected, run_experts, serve, tokens_of, window_bytes
from tests.support.ranks import settle
from triton_ascend_port.reference import dispatch as reference
from triton_ascend_port.runtime import interleaved
from triton_ascend_port.symmetric import LocalRank, run_local


def assert_round(workers, servers, counts, device, layer=0, **options):
    inputs = [tokens_of(10 * layer + nth, count, device, **options) for nth, count in enumerate(counts)]
    for worker, tokens in zip(workers, inputs, strict=True):
        worker.dispatch(tokens.x, tokens.ids, layer=layer)
    batches = [serve(server) for server in servers]
    for worker, tokens in zip(workers, inputs, strict=True):
        assert torch.equal(worker.combine(tokens.weights), expected(tokens, layer, **options))
    settle(device)
    return inputs, batches


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.float16, "hidden": 37, "send_pitch": 41, "return_pitch": 39, "shared_experts": 0},
        {"int8": True, "hidden": 37, "send_pitch": 69, "shared_experts": 2},
        {"hidden": 2304, "experts": 40, "top_k": 3, "synchronous": False},
    ],
    ids=["bf16", "fp16 with odd pitches", "int8 with an unaligned scale", "wide, with many experts"],
)
def test_a_round_trip_is_exact(options, device):
    with exchanges([3, 1], [0, 2], device, **options) as (workers, servers):
        assert_round(workers, servers, [5, 2], device, layer=3, **options)


def test_rows_arrive_bit_for_bit_and_stably_sorted(device):
    sizes = {"capacity": 180, "hidden": 8, "top_k": 3, "shared_experts": 0}  # two steps of the sort
    table = torch.tensor([[1, 3, 2], [1, 3, 0], [1, 4, 0], [1, 4, 1], [1, 4, 2], [1, 4, 3]])
    with exchanges([0, 1, 2], [3, 4], device, expert_rank_table=table, **sizes) as (workers, (server, _)):
        x = torch.randint(-(2**15), 2**15, (3, 180, 8), dtype=torch.int16, device=device)  # NaNs of every kind
        ids = torch.stack([tokens_of(nth, 180, device, **sizes).ids for nth in range(3)])
        active = torch.arange(180, device=device) % 22 == 0
        for nth in 0, 2:
            workers[nth].dispatch(x[nth].view(torch.bfloat16), ids[nth], layer=7, active=active)
        workers[1].dispatch(x[1, :2].view(torch.bfloat16), ids[1, :2], layer=7)
        batch = server.receive()

    sent = torch.stack([active, torch.arange(180, device=device) < 2, active])[..., None]
    origins, offsets = reference.batch(torch.where(sent & (ids < 2), 2 - 2 * ids, -1), 3)
    assert server.local_experts.tolist() == [1, -1, 0]
    assert (batch.offsets.tolist(), int(batch.layer)) == (offsets.tolist(), 7)
    assert batch.origins[[0, 2, 3], : len(origins)].T.tolist() == origins.tolist()
    assert torch.equal(batch.rows[: len(origins)].view(torch.int16), x[origins[:, 0], origins[:, 1]])


def test_workers_spread_over_replicas_by_a_table_for_each_layer(device):
    replicated = [[2, 2, expert, 3, 6 - expert] for expert in range(7)]
    table = torch.tensor([[[1, 2, expert, 0, 0] for expert in range(7)], replicated])
    with exchanges([0, 1], [2, 3], device, expert_rank_table=table) as (workers, servers):
        for layer, rows in (0, [15, 0]), (1, [9, 6]):
            _, batches = assert_round(workers, servers, [3, 2], device, layer)
            assert [int(batch.offsets[-1]) for batch in batches] == rows
        with pytest.raises(ValueError, match=r"layer must be in 0\.\.1, got 2"):
            workers[0].dispatch(*tokens_of(0, 1, device)[:2], layer=2)


def test_smoothing_masks_gates_and_strides(device):
    with exchanges([0], [1], device, int8=True) as ([worker], [server]):
        tokens, smoothing = tokens_of(0, 5, device), torch.rand(2, 48, 7, device=device).mT + 0.5
        tokens.x[2] = 0
        tokens = tokens._replace(weights=torch.rand(3, 5, device=device).T.bfloat16())  # a gate for the shared expert
        active = torch.tensor([1, 0, 0, 0, 1, 0, 1, 0, 0, 0], dtype=torch.bool, device=device)[::2]
        ids = torch.where(active[:, None], tokens.ids.long(), -1).T.contiguous().T  # padding is no error
        layer = torch.ones(1, dtype=torch.int32, device=device)
        worker.dispatch(tokens.x.T.contiguous().T, ids, layer=layer, active=active, smoothing=smoothing)
        batch = serve(server)
        want = expected(tokens, 1, int8=True, smoothing=smoothing[1]) * active[:, None]
        assert torch.equal(worker.combine(torch.where(active[:, None], tokens.weights, torch.nan)), want)
        zero_rows = batch.origins[2, :9] == 2
        assert not batch.scales[:9][zero_rows].any()
        assert not batch.rows[:9][zero_rows].any()
        settle(device)


def test_a_nan_survives_int8(device):
    with exchanges([0], [1], device, int8=True) as ([worker], [server]):
        tokens = tokens_of(0, 2, device)
        tokens.x[1, 5] = torch.nan
        worker.dispatch(tokens.x, tokens.ids)
        serve(server)
        assert worker.combine(tokens.weights).isnan().float().mean(1).tolist() == [0, 1]


def test_more_tokens_than_the_capacity_are_refused_and_lose_nothing(device):
    with exchanges([0], [1], device) as ([worker], [server]):
        assert_round([worker], [server], [8], device)
        before = window_bytes(server).clone()
        with pytest.raises(ValueError, match=r"x has 9 tokens, but .* capacity of 8"):
            worker.dispatch(*tokens_of(0, 9, device)[:2])
        assert torch.equal(window_bytes(server), before)
        assert_round([worker], [server], [4], device, layer=1)


@pytest.mark.parametrize("bad", [-1, 6, 2**32])
def test_a_bad_expert_id_spoils_only_its_token(bad, device):
    with exchanges([0], [1], device) as ([worker], [server]):
        tokens = tokens_of(0, 3, device)
        ids = tokens.ids.long()
        ids[1, 0] = bad
        with pytest.raises(tap.DeviceValueError, match="token 1 has the expert id"):
            (worker.dispatch(tokens.x, ids), settle(device))
        assert int(serve(server).offsets[-1]) == 8
        y = worker.combine(tokens.weights)
        assert y[1].isnan().all()
        assert torch.equal(y[::2], expected(tokens)[::2])
        assert_round([worker], [server], [2], device, layer=1)


@pytest.mark.parametrize("max_rows", [0, 10])
def test_rows_past_max_rows_are_reported_and_stall_nobody(max_rows, device):
    with exchanges([2, 1], [0], device) as (workers, [server]):
        inputs = [tokens_of(nth, 2, device) for nth in range(2)]
        for worker, tokens in zip(workers, inputs, strict=True):
            worker.dispatch(tokens.x, tokens.ids)
        with pytest.raises(tap.DeviceValueError, match=f"more than max_rows = {max_rows} rows"):
            (serve(server, max_rows=max_rows), settle(device))
        first, second = (worker.combine(tokens.weights) for worker, tokens in zip(workers, inputs, strict=True))
        assert torch.equal(first, expected(inputs[0])) if max_rows else first.isnan().all()
        assert second.isnan().all()  # its rows for the shared expert sort last
        assert_round(workers, [server], [1, 1], device, layer=1)


def test_no_other_operator_raises_an_overflow_while_the_batch_is_unanswered(device):
    with exchanges([0], [1], device) as ([worker], [server]):
        tokens = tokens_of(0, 2, device)
        worker.dispatch(tokens.x, tokens.ids)
        batch = server.receive(5)
        assert int(batch.offsets[-1]) == 5
        y = tap.grouped_matmul(batch.rows, batch.rows.new_ones(7, 48, 48), batch.offsets)
        with pytest.raises(tap.DeviceValueError, match="more than max_rows = 5 rows"):
            server.reply(y, batch)
        assert worker.combine(tokens.weights).isnan().any(1).tolist() == [False, True]


def test_a_step_may_use_any_of_the_micro_batches(device):
    with exchanges([0], [1], device, micro_batches=3) as ([worker], [server]):
        for step, used in enumerate([[0, 1, 2], [0], [0, 1], [2]]):
            inputs = {nth: tokens_of(10 * step + nth, 1, device) for nth in used}
            for nth, tokens in inputs.items():
                worker.dispatch(tokens.x, tokens.ids, layer=step, micro_batch=nth)
            order = used[::-1] if step == 2 else used
            batches = [server.receive(micro_batch=nth if step == 2 else None) for nth in order]
            assert [int(batch.origins[1, 0]) for batch in batches] == order
            for batch in reversed(batches):
                server.reply(run_experts(server, batch), batch)
            for nth, tokens in inputs.items():
                assert torch.equal(worker.combine(tokens.weights, micro_batch=nth), expected(tokens, step))


@pytest.mark.parametrize("synchronous", [True, False])
def test_a_batch_holds_one_layer_and_the_higher_does_not_starve(synchronous, device):
    with exchanges([0, 1], [2], device, synchronous=synchronous) as ((low, high), [server]):
        tokens = tokens_of(0, 1, device)
        high.dispatch(tokens.x, tokens.ids, layer=9)
        low.dispatch(tokens.x, tokens.ids, layer=0)
        assert int(serve(server).layer) == 0
        assert torch.equal(low.combine(tokens.weights), expected(tokens, 0))
        low.dispatch(tokens.x, tokens.ids, layer=1)
        assert server.wait_for_work()
        assert int(serve(server).layer) == 9
        assert torch.equal(high.combine(tokens.weights), expected(tokens, 9))


def test_asynchronous_ranks_hear_only_of_their_own_rows(device):
    with exchanges([0, 1], [2, 3], device, synchronous=False, shared_experts=0) as ((worker, _), servers):
        for nth in 0, 1:
            tokens = tokens_of(nth, 3, device, experts=3)
            tokens = tokens._replace(ids=tokens.ids + 3 * nth)
            worker.dispatch(tokens.x, tokens.ids)
            with pytest.raises(TimeoutError, match="no work arrived"):
                servers[1 - nth].wait_for_work(timeout=0)
            serve(servers[nth])
            assert torch.equal(worker.combine(tokens.weights), expected(tokens, shared_experts=0))


def test_a_closed_worker_holds_nobody_up_and_its_last_message_is_served(device):
    with exchanges([0, 1], [2], device, micro_batches=2) as (workers, [server]):
        workers[0].dispatch(*tokens_of(0, 1, device)[:2], micro_batch=1)
        workers[0].close()
        with pytest.raises(TimeoutError):
            server.wait_for_work(timeout=0.01)
        assert_round(workers[1:], [server], [2], device)
        workers[1].close()
        assert server.wait_for_work()
        assert int(serve(server).offsets[-1]) == 3
        assert not server.wait_for_work()
        with pytest.raises(ValueError, match="closed"):
            workers[0].combine(torch.ones(1, 2, device=device))


@pytest.mark.interpreter
@pytest.mark.parametrize("seed", range(3))
def test_programs_may_run_in_any_order(seed, device):
    options = {"synchronous": seed != 1, "int8": seed == 2}
    with exchanges([0, 1], [2], device, **options) as (workers, servers), interleaved(seed, resident=3 + seed):
        for layer in range(2):
            assert_round(workers, servers, [3, 1], device, layer, **options)


@pytest.mark.interpreter
@pytest.mark.parametrize("seed", range(4))
def test_programs_that_share_a_token_combine_in_any_order(seed, device):
    sizes = {"hidden": 6200, "shared_experts": 0}
    with exchanges([0], [1], device, **sizes) as (workers, servers), interleaved(seed, resident=1 + seed):
        for count in 1, 2, 1:
            assert_round(workers, servers, [count], device, count, **sizes)
            assert not window_bytes(workers[0])[:512].any()


def test_a_dispatch_waits_for_a_rank_that_has_not_taken_its_empty_message(device):
    with exchanges([0], [1, 2], device, shared_experts=0, timeout=0.05) as ([worker], [busy, _]):
        tokens = tokens_of(0, 1, device, experts=3)
        worker.dispatch(tokens.x, tokens.ids)
        serve(busy)
        worker.combine(tokens.weights)
        with pytest.raises(tap.PeerTimeoutError, match="the receipt of its last message from rank 2"):
            (worker.dispatch(tokens.x, tokens.ids), settle(device))


def test_a_buffer_of_the_users_is_checked_cleared_and_left_open(device):
    def rank_main(group):
        small = tap.SymmetricBuffer(1000, group, device=device)
        with pytest.raises(ValueError, match="rank 0's window has 1000 bytes, but this layout needs 2816"):
            tap.TokenExchange(group, [0], [1], buffer=small, **SIZES)
        buffer = tap.SymmetricBuffer(2816 + 64, group, device=device)
        buffer.local.fill_(0xFF)
        return buffer, tap.TokenExchange(group, [0], [1], buffer=buffer, **SIZES)

    buffers, (worker, server) = zip(*run_local(rank_main, 2, device), strict=True)
    with worker, server:
        assert_round([worker], [server], [8], device)
    assert all((buffer.local[2816:] == 0xFF).all() for buffer in buffers)


def test_calls_out_of_turn_are_refused(device):
    with exchanges([0], [1], device) as ([worker], [server]):
        tokens = tokens_of(0, 2, device)
        with pytest.raises(RuntimeError, match="micro-batch 0 is not in flight"):
            worker.combine(tokens.weights)
        with pytest.raises(ValueError, match=r"receive is for the FFN ranks \[1\], and this is rank 0"):
            worker.receive()
        with pytest.raises(ValueError, match=r"dispatch is for the attention ranks \[0\]"):
            server.dispatch(tokens.x, tokens.ids)
        worker.dispatch(tokens.x, tokens.ids)
        with pytest.raises(RuntimeError, match="micro-batch 0 is in flight"):
            worker.dispatch(tokens.x, tokens.ids)
        batch = serve(server)
        with pytest.raises(RuntimeError, match="replied to already"):
            server.reply(batch.rows, batch)
        with pytest.raises(ValueError, match=r"weights must have shape \[2, 2\], got \[1, 2\]"):
            worker.combine(tokens.weights[:1])
        assert torch.equal(worker.combine(tokens.weights), expected(tokens))


@pytest.mark.interpreter
def test_threads_share_an_exchange_but_not_a_micro_batch(device):
    with exchanges([0], [1], device, micro_batches=2) as ([worker], [server]):
        tokens, results = tokens_of(0, 1, device), []
        worker.dispatch(tokens.x, tokens.ids)
        waiting = threading.Thread(target=lambda: results.append(worker.combine(tokens.weights)))
        waiting.start()
        while not worker._worker.turns.each[0]._lock.locked():
            pass
        with pytest.raises(RuntimeError, match="another thread is in a call on micro-batch 0"):
            worker.combine(tokens.weights)
        worker.dispatch(tokens.x, tokens.ids, layer=1, micro_batch=1)
        serve(server, micro_batch=1)
        assert torch.equal(worker.combine(tokens.weights, micro_batch=1), expected(tokens, 1))
        serve(server)
        waiting.join()
        assert torch.equal(results[0], expected(tokens))


@pytest.mark.parametrize("late", ["receive", "combine"])
def test_a_timeout_names_the_peer_and_stops_every_rank(late, device):
    with exchanges([2, 0], [1], device, timeout=0.05) as (workers, [server]):
        tokens = tokens_of(0, 1, device)
        workers[0].dispatch(tokens.x, tokens.ids)
        call, cause = {
            "receive": (server.receive, "rank 1 timed out waiting for its tokens from rank 0"),
            "combine": (lambda: workers[0].combine(tokens.weights), "rank 2 .* the experts' results from rank 1"),
        }[late]
        with pytest.raises(tap.PeerTimeoutError, match=cause):
            (call(), settle(device))
        before = window_bytes(server).clone()
        with pytest.raises(tap.PeerTimeoutError, match=cause):
            (workers[1].dispatch(tokens.x, tokens.ids), settle(device))
        assert torch.equal(window_bytes(server), before)
        with pytest.raises(tap.PeerTimeoutError, match=cause):
            server.wait_for_work()


@pytest.mark.parametrize("int8", [False, True])
def test_the_results_of_a_faulted_window_cannot_pass_for_real(int8, device, monkeypatch):
    monkeypatch.setattr(tap.SymmetricBuffer, "check", lambda self: None)  # as in a graph, where no Python runs
    with exchanges([0], [1], device, int8=int8, micro_batches=2) as ([worker], [server]):
        tokens = tokens_of(0, 1, device)
        worker.dispatch(tokens.x, tokens.ids)
        serve(server)
        worker.dispatch(tokens.x, tokens.ids, micro_batch=1)
        server._window.buffer.abandon()
        batch = server.receive(4)
        assert (batch.scales if int8 else batch.rows).isnan().all()
        assert (batch.offsets.any(), int(batch.layer), batch.origins.unique().tolist()) == (False, -1, [-1])
        assert worker.combine(tokens.weights).isnan().all()
    with pytest.raises(tap.CommunicationError, match="rank 1 raised an exception"):
        tap.check()


def test_an_ffn_rank_that_raises_tells_the_workers(device):
    with exchanges([0], [1], device) as ([worker], [server]):
        tokens = tokens_of(0, 1, device)
        worker.dispatch(tokens.x, tokens.ids)
        with pytest.raises(KeyError), server:
            raise KeyError
        with pytest.raises(tap.CommunicationError, match="rank 1 raised an exception"):
            (worker.combine(tokens.weights), settle(device))


def test_ranks_must_agree(device):
    def rank_main(group):
        with pytest.raises(tap.PeerMismatchError, match="capacity: rank 0 has 8 and rank 1 has 9"):
            tap.TokenExchange(group, [0], [1], device=device, **{**SIZES, "capacity": 8 + group.rank()})

    run_local(rank_main, 2, device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ffn_ranks": [0]}, "repeat no rank"),
        ({"ffn_ranks": [2]}, r"each of ffn_ranks must be in 0\.\.1, got 2"),
        ({"top_k": 7}, r"top_k must be in 1\.\.6"),
        ({"return_pitch": 47}, "return_pitch must be at least 48"),
        ({"int8": True, "send_pitch": 52}, "send_pitch must be at least 68"),
        ({"expert_rank_table": torch.tensor([[0, 1, 0]] * 7)}, r"table\[0\] must start with a count"),
        ({"expert_rank_table": torch.tensor([[1, 0, 0]] * 7)}, r"must name only the FFN ranks \[1\]"),
        ({"expert_rank_table": torch.tensor([[1, 1, 0]] * 7)}, "two as local expert 0 of rank 1"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        tap.TokenExchange(LocalRank(1, 2), **{"attention_ranks": [0], "ffn_ranks": [1], **SIZES, **change})


def test_a_lone_rank_is_not_a_list_of_ranks():
    with pytest.raises(TypeError, match="ffn_ranks must be a list of ranks, got 1"):
        tap.TokenExchange(LocalRank(1, 2), [0], 1, **SIZES)
