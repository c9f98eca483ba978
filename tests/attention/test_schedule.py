"""An `AttentionSchedule` that outlives a call: compiled, copied, captured and dropped."""

import copy
import gc

import pytest
import torch

import triton_ascend_port as tap
from tests.support.operators import opcheck, recorded_launches
from triton_ascend_port.attention import schedule as schedules

from .batches import PagedBatch

BACKENDS = pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
STEPS = ([1, 3, 1], [40, 3, 9]), ([2, 1, 0], [2, 33, 0]), ([1, 1, 1], [7, 8, 40])


def test_refresh_is_an_operator(device):
    batch = PagedBatch(device, *STEPS[0])
    schedule = tap.AttentionSchedule(batch.lengths)
    batch.run(lengths=schedule)
    assert opcheck(schedule.refresh) == ["refresh_attention_schedule"]


def two_layers(schedule, q, k, v, table):
    schedule.refresh()
    return [tap.fused_attention(q, k, v, lengths=schedule, page_table=table, causal=causal) for causal in (True, False)]


@BACKENDS
def test_a_compiled_step_refreshes_first_and_serves_any_schedule(device, backend):
    torch.compiler.reset()
    step = torch.compile(two_layers, backend=backend, fullgraph=True)
    for stance in ("default", "fail_on_recompile"):
        batch = PagedBatch(device, *STEPS[0])
        schedule = tap.AttentionSchedule(batch.lengths)
        for lengths in STEPS[:2]:
            batch.fill(*lengths)
            with torch.compiler.set_stance(stance):
                causal, full = step(schedule, batch.q, batch.k, batch.v, batch.table)
            batch.check(causal, causal=True)
            batch.check(full)


@pytest.mark.interpreter
@BACKENDS
def test_compiled_layers_share_a_schedule_that_is_made_inside(device, backend):
    def step(lengths, q, k, v, table):
        schedule = tap.AttentionSchedule(lengths)
        for _ in range(3):
            q = tap.fused_attention(q, k, v, lengths=schedule, page_table=table)
        return q

    torch.compiler.reset()
    batch = PagedBatch(device, *STEPS[2])
    compiled = torch.compile(step, backend=backend, fullgraph=True)
    for _ in range(2):
        with recorded_launches() as launches:
            compiled(batch.lengths, batch.q, batch.k, batch.v, batch.table)
        assert [name for name, *_ in launches].count("schedule_kernel") == 1


def test_a_copy_has_tables_of_its_own(device):
    batch = PagedBatch(device, *STEPS[0])
    schedule = tap.AttentionSchedule(batch.lengths)
    batch.run(lengths=schedule)
    twin = copy.deepcopy(schedule)
    twin.lengths.kv_lens.zero_()
    twin.refresh()
    assert not batch.run(lengths=twin).any()
    batch.check(batch.run(lengths=schedule))


def test_tables_are_bounded_and_go_with_their_schedule(device):
    gc.collect()
    batch, before = PagedBatch(device, *STEPS[2]), set(schedules._kept)
    schedule = tap.AttentionSchedule(batch.lengths)
    with recorded_launches(run=False):
        for rows in range(3, 100):
            batch.q = batch.q.new_empty(rows, *batch.q.shape[1:])
            batch.run(lengths=schedule)
        (kept,) = (tables for number, tables in schedules._kept.items() if number not in before)
        assert len(kept._tables) == schedules._MOST_KINDS
        schedule.refresh()
        schedule.refresh()
    assert not kept._tables
    del schedule, kept
    assert set(schedules._kept) <= before


@pytest.mark.gpu
@pytest.mark.parametrize("first_used", ["before the capture", "in the capture"])
def test_a_refresh_before_each_replay(device, first_used):
    batch = PagedBatch(device, *STEPS[0])
    schedule = tap.AttentionSchedule(batch.lengths)
    batch.run(lengths=schedule if first_used == "before the capture" else batch.lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = batch.run(lengths=schedule)
    for lengths in STEPS:
        batch.fill(*lengths)
        schedule.refresh()
        graph.replay()
        batch.check(out)
        batch.check(batch.run(lengths=schedule))
