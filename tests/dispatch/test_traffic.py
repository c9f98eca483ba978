"""The bytes that cross between ranks are the rows, the flags and the ids."""

import numpy as np
import pytest
import torch

from tests.dispatch.rig import exchanges, serve, tokens_of, window_bytes
from tests.support.traffic import count_traffic
from triton_ascend_port.reference import dispatch as reference
from triton_ascend_port.runtime.interpreter import Executor, executed_by

pytestmark = pytest.mark.interpreter

TOKENS, SLOTS, HIDDEN = 5, 5, 48


@pytest.mark.parametrize(("int8", "smoothed"), [(False, False), (True, False), (True, True)])
def test_each_leg_moves_only_what_it_must(int8, smoothed, device):
    with exchanges([0], [1, 2], device, int8=int8, top_k=4, capacity=64) as ([worker], servers):
        tokens = tokens_of(0, TOKENS, device, top_k=4)
        ranks = reference.with_shared(tokens.ids, 6, 1) // 3 % 2  # worker 0 uses the first replica of the shared one
        row = HIDDEN + 4 if int8 else 2 * HIDDEN
        with count_traffic() as out:
            worker.dispatch(tokens.x, tokens.ids, smoothing=torch.ones(7, HIDDEN) if smoothed else None)
        for nth, server in enumerate(servers):
            window, slots = window_bytes(server), ranks == nth
            copies = int(slots.sum() if smoothed else slots.any(1).sum())
            assert out.stored(window) == copies * row + 4 * TOKENS * SLOTS + 4  # rows, entries, the layer
            assert out.loaded(window) == 0
            assert out.atomic(window) == 4  # `ready`

            with count_traffic() as batching:
                batch = server.receive()
            assert batching.stored(batch.rows) == int(slots.sum()) * HIDDEN * (1 if int8 else 2)
            with count_traffic() as back:
                server.reply(torch.ones(batch.rows.shape).bfloat16(), batch)
            home = window_bytes(worker)
            assert (back.stored(home), back.atomic(home)) == (int(slots.sum()) * 2 * HIDDEN, int(slots.sum()) * 4)
        with count_traffic() as summing:
            worker.combine(tokens.weights)
        assert summing.loaded(home) == TOKENS * SLOTS * 2 * HIDDEN
        assert [len(each.kernels) for each in (out, batching, back, summing)] == [1, 2, 1, 1]


@pytest.mark.parametrize("synchronous", [True, False])
def test_a_dispatch_asks_only_ranks_that_may_still_hold_the_last_message(synchronous, device):
    with exchanges([0], [1, 2], device, shared_experts=0, synchronous=synchronous) as ([worker], [busy, idle]):
        tokens = tokens_of(0, 1, device, experts=3)
        for step in range(2):
            with count_traffic() as out:
                worker.dispatch(tokens.x, tokens.ids)
            assert out.atomic(window_bytes(busy)) == 4
            assert (out.atomic(window_bytes(idle)) > 4) == (synchronous and step == 1)
            for server in [busy, idle][: 1 + synchronous]:
                serve(server)
            worker.combine(tokens.weights)


def test_the_windows_are_the_layout_and_no_more(device):
    with exchanges([0, 1], [2], device, micro_batches=2) as ((worker, _), [server]):
        assert len(window_bytes(worker)) == 512 + 2 * 8 * 3 * 2 * HIDDEN
        assert len(window_bytes(server)) == 512 + 2 * 2 * 8 * 3 * 2 * HIDDEN


class Timeline(Executor):
    def __init__(self):
        self.accesses = []

    def access(self, kind, pointers, mask):
        self.accesses.append(
            (kind, pointers.data[np.broadcast_to(True if mask is None else mask, pointers.data.shape)])
        )

    def times(self, wanted, tensor):
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        hits = ((kind, ((at >= start) & (at < end)).any()) for kind, at in self.accesses)
        return [time for time, (kind, hit) in enumerate(hits) if kind == wanted and hit]


def test_an_inbox_is_freed_once_and_after_its_last_row_is_read(device):
    with exchanges([0], [1], device) as ([worker], [server]):
        worker.dispatch(*tokens_of(0, 3, device)[:2])
        with executed_by(timeline := Timeline()):
            server.receive()
        window = window_bytes(server)
        *looks, freed = timeline.times("atomic", window[:4])
        assert max(looks) < min(timeline.times("load", window[512:]))
        assert freed > max(timeline.times("load", window))
