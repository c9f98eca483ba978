"""The loop on real processes, which nothing but the protocol keeps in step."""

import contextlib
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import triton_ascend_port as tap
from tests.dispatch.rig import SIZES, expected, serve, tokens_of, window_bytes
from tests.support.ranks import run_ranks, settle
from triton_ascend_port.reference import dispatch as reference
from triton_ascend_port.runtime import interleaved, launch
from triton_ascend_port.runtime.launcher import diverted
from triton_ascend_port.symmetric import host_barrier

pytestmark = pytest.mark.ranks

LAYERS = 6


def skewed(seed, count, device):
    tokens = tokens_of(seed, count, device)
    return tokens._replace(ids=tokens.ids % 2) if seed % 3 else tokens


def many_layers(rank, world, device, attention, options):
    ffn = [peer for peer in range(world) if peer not in attention]
    with tap.TokenExchange(None, attention, ffn, micro_batches=2, device=device, **SIZES, **options) as exchange:
        window_bytes(exchange)[1024 if rank in ffn else 512 :] = 0xFF
        settle(device)
        host_barrier(dist.group.WORLD)
        if rank in ffn:
            served = 0
            while exchange.wait_for_work():
                time.sleep(0.1 * (rank == ffn[-1] and served % 4 == 1))
                with interleaved(served, delay=0.001) if served % 4 == 0 else contextlib.nullcontext():
                    serve(exchange)
                served += 1
            return settle(device)

        in_flight = {}
        for step in range(LAYERS + 1):
            for nth in range(2):
                if nth in in_flight:
                    tokens, layer = in_flight.pop(nth)
                    y = exchange.combine(tokens.weights, micro_batch=nth)
                    assert torch.equal(y, expected(tokens, layer, **options))
                if step < LAYERS and (nth == 0 or step % 3 == 0):
                    time.sleep(0.1 * (rank == attention[0] and step == 2))
                    layer = step + 3 * (rank == attention[-1] and step > 3)  # the workers part ways
                    tokens = skewed(100 * step + 10 * nth + rank, (step + nth + rank) % 4, device)
                    with interleaved(step, delay=0.001):
                        exchange.dispatch(tokens.x, tokens.ids, layer=layer, micro_batch=nth)
                    in_flight[nth] = tokens, layer
        return settle(device)


@pytest.mark.parametrize(
    ("world", "attention", "options"),
    [
        pytest.param(4, [0, 1], {"int8": True}, id="2+2 int8"),
        pytest.param(3, [2, 1], {"synchronous": False}, id="2+1 asynchronous"),
        pytest.param(2, [1], {}, id="1+1", marks=pytest.mark.long),
        pytest.param(4, [3, 1, 2], {"synchronous": False}, id="3+1 asynchronous", marks=pytest.mark.long),
        pytest.param(4, [0], {}, id="1+3", marks=pytest.mark.long),
    ],
)
def test_many_layers_with_delays(world, attention, options, device):
    run_ranks(many_layers, world, device, attention, options)


def no_tokens(rank, world, device):
    with tap.TokenExchange(None, [0, 1], [2, 3], device=device, **{**SIZES, "shared_experts": 0}) as exchange:
        if rank >= 2:
            return [int(serve(exchange).offsets[-1]) for _ in range(2)]
        for tokens in tokens_of(0, (3, 0)[rank], device, experts=3), tokens_of(rank, 2, device):
            exchange.dispatch(tokens.x, tokens.ids)
            assert torch.equal(exchange.combine(tokens.weights), expected(tokens, shared_experts=0))


def test_ranks_with_nothing_to_do_hold_nobody_up(device):
    _, _, busy, idle = run_ranks(no_tokens, 4, device)
    assert (busy[0], idle[0], busy[1] + idle[1]) == (6, 0, 8)


def idle_spell(rank, world, device):
    with tap.TokenExchange(None, [0], [1], device=device, **SIZES) as exchange:
        buffer, tokens = exchange._window.buffer, tokens_of(0, 2, device)
        if rank == 0:
            time.sleep(1)
            exchange.dispatch(tokens.x, tokens.ids)
            return torch.equal(exchange.combine(tokens.weights), expected(tokens))
        buffer.set_timeout(0.2)  # on this rank alone, so that a loaded machine cannot time the other out
        rounds = 0
        while exchange.wait_for_work():
            serve(exchange)
            rounds += 1
        return rounds


def test_idling_past_the_timeout_is_no_fault(device):
    assert run_ranks(idle_spell, 2, device) == [True, 1]


def killed_server(rank, world, device):
    with tap.TokenExchange(None, [0], [1], device=device, **SIZES) as exchange:
        if rank == 1:
            exchange.wait_for_work()
            os.kill(os.getpid(), signal.SIGKILL)
        tokens = tokens_of(0, 8, device)
        exchange._window.buffer.set_timeout(1)
        exchange.dispatch(tokens.x, tokens.ids)
        with pytest.raises(tap.PeerTimeoutError, match="the experts' results from rank 1"):
            (exchange.combine(tokens.weights), settle(device))


def test_a_killed_ffn_rank_is_named(device):
    run_ranks(killed_server, 2, device, may_die=[1])


def killed_worker(rank, world, device, polling):
    with tap.TokenExchange(None, [0, 1], [2], device=device, **SIZES) as exchange:
        if rank == 0:
            exchange.close()  # which makes the exit that follows no fault
        if rank < 2:
            time.sleep(0.5 * rank)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(tap.CommunicationError, match="attention rank 1 exited without closing"):
            poll(exchange) if polling else exchange.wait_for_work()


def poll(exchange):
    for _ in range(600):
        with contextlib.suppress(TimeoutError):
            exchange.wait_for_work(timeout=0.05)


@pytest.mark.parametrize("polling", [False, True])
def test_an_idle_ffn_rank_notices_a_killed_worker(polling, device):
    run_ranks(killed_worker, 3, device, polling, may_die=[0, 1])


def replays(rank, world, device):
    """As a graph does: the launches of one call, with their host arguments frozen, over inputs that change."""
    static, recorded = tokens_of(0, 3, device), []
    with tap.TokenExchange(None, [0], [1], device=device, **SIZES) as exchange:
        with diverted(lambda *launched: recorded.append(launched)):
            if rank == 0:
                exchange.dispatch(static.x, static.ids)
                y = exchange.combine(static.weights)
            else:
                batch = exchange.receive()
                exchange.reply(batch.rows, batch)
        for seed in range(5):
            torch._foreach_copy_(list(static), list(tokens_of(seed, 3, device)))
            time.sleep(0.1 * (rank == seed % 2))
            for kernel, grid, args, options in recorded:
                launch(kernel, grid, device, *args, **options)
            if rank == 0:
                settle(device)
                assert torch.equal(y, reference.combine(static.x[:, None].expand(-1, 3, -1), static.weights))
        settle(device)


def test_no_replay_is_satisfied_by_the_last_ones_flags(device):
    run_ranks(replays, 2, device)
