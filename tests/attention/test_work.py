"""How much each SM loads, computed from the schedule. On small batches the interpreter must count the same."""

import itertools

import numpy as np
import pytest
import torch

import triton_ascend_port as tap
from perf.attention import Step, mla, steps
from tests.support.traffic import Traffic, count_traffic
from triton_ascend_port.attention.kernels.schedule import HEADER, MIN_SHARE, RECORD, TILE_COST
from triton_ascend_port.runtime import CARDS, CPU, assume, cdiv, interleaved
from triton_ascend_port.runtime.interpreter import executed_by, interpret
from triton_ascend_port.runtime.launcher import diverted

from .batches import PagedBatch

pytestmark = pytest.mark.interpreter


def call_of(step, pages=1):
    """The step's call and its key cache. Every table entry names page 0, so real shapes need no memory."""
    starts = torch.tensor([0, *itertools.accumulate(step.query_lens or [1] * len(step.kv_lens))])
    shape, dtype = [pages, step.page_size, step.kv_heads, step.dim], torch.bfloat16
    if step.cache != "bf16":
        shape[3], dtype = (step.dim // 8, torch.int32) if step.cache == "int4" else (step.dim, torch.int8)
    data = torch.zeros(shape, dtype=dtype)
    k, v = data, data[..., :512] if step.dim == 576 else data.clone()
    if step.cache != "bf16":
        k, v = (tap.Quantized(x, torch.ones(1)) for x in (k, v))
    table = torch.zeros(len(step.kv_lens), cdiv(max(step.kv_lens), step.page_size), dtype=torch.int32)
    prefix = tap.SharedPrefix(pages=table.new_zeros(step.prefix // step.page_size)) if step.prefix else None
    q = torch.zeros(starts[-1], step.heads, step.dim, dtype=torch.bfloat16)
    options = {"lengths": tap.Lengths(starts, torch.tensor(step.kv_lens)), "page_table": table, "prefix": prefix}
    return lambda: tap.fused_attention(q, k, v, causal=True, **options), data


def planned_keys(step, card):
    """For each attention launch, how many (key, KV head) pairs each program loads. Only the schedule kernel runs."""
    launches = []

    def plan(kernel, grid, args, options):
        if kernel.__name__ == "schedule_kernel":
            interpret(kernel, grid, args, options)
        elif kernel.__name__ == "attention_kernel":
            given, spec = dict(zip(kernel.arg_names, args, strict=False)), options["SPEC"]
            block_m, block_n, group = (member.value for member in spec[:3])
            if given["table"] is None:
                tiles = [(given["tile_length"], step.prefix)] * given["tiles"]
            else:
                records = given["table"][HEADER.value :][: RECORD.value * given["table"][0]].view(-1, RECORD.value)
                tiles = []
                for (start, *_), (end, b, block, queries) in itertools.pairwise([[0], *records.tolist()]):
                    last = min((block * block_m + block_m - 1) // group, queries - 1)
                    tiles.append((end - start, step.kv_lens[b] - queries + last + 1))
            keys = [np.clip(n - block_n * np.arange(length - TILE_COST.value), 0, block_n) for length, n in tiles]
            line = np.concatenate([np.pad(tile, (TILE_COST.value, 0)) for tile in keys] * step.kv_heads)
            busy = max(min(len(line) // MIN_SHARE.value, grid[0]), 1) if given["records"] is not None else grid[0]
            launches.append(
                [int(line[p * len(line) // busy : (p + 1) * len(line) // busy].sum()) for p in range(grid[0])]
            )

    with assume(card), diverted(plan):
        call_of(step)[0]()
    return launches


class TrafficByProgram(Traffic):
    def __init__(self, tensor):
        super().__init__()
        self.tensor, self.launches = tensor, []

    def run(self, name, programs):
        loaded = []
        for program in programs:
            self._accesses.clear()
            program()
            loaded.append(self.loaded(self.tensor))
        if name == "attention_kernel":
            self.launches.append(loaded)


@pytest.mark.parametrize(
    "step",
    [
        Step((1500, 70, 0, 130), heads=8, kv_heads=2),
        Step((300, 90, 500), (70, 1, 1), heads=8, kv_heads=2),
        Step((900, 33), cache="int4", heads=8, kv_heads=2),
        Step((20, 9, 70), prefix=1024, heads=4, kv_heads=1),
        mla((500, 70)),
        mla((200, 70), heads=64),
    ],
    ids=["ragged", "mixed", "int4", "prefix", "MLA, whose one cache is key and value", "MLA in tall tiles"],
)
def test_the_interpreter_loads_what_the_schedule_says(step):
    call, cache = call_of(step)
    traffic = TrafficByProgram(cache)
    with executed_by(traffic):
        call()
    key_bytes = cache[0, 0, 0].nbytes
    assert traffic.launches == [[keys * key_bytes for keys in launch] for launch in planned_keys(step, CPU)]


@pytest.mark.parametrize("name", steps())
def test_an_h100_loads_each_key_once_and_shares_them_evenly(name):
    step = steps()[name]
    launches = planned_keys(step, CARDS[90])
    if not step.query_lens:
        assert sum(map(sum, launches)) == (step.prefix + sum(step.kv_lens)) * step.kv_heads
    if sum(step.kv_lens) >= 65536:
        for launch in launches:
            per_sm = np.reshape(launch, (-1, 132)).sum(0)
            assert per_sm.max() <= 1.15 * per_sm.mean()


def test_keys_outside_a_window_are_not_loaded(device):
    batch = PagedBatch(device, [1], [1000])
    with count_traffic() as traffic:
        batch.run(causal=True, window=(99, 0))
    assert traffic.loaded(batch.k) == 100 * batch.k[0, 0].nbytes


@pytest.mark.parametrize(("query_lens", "second"), [([1, 1], "merge_parts_kernel"), ([1, 70], "attention_kernel")])
def test_a_reused_schedule_leaves_two_launches(device, query_lens, second):
    batch = PagedBatch(device, query_lens, [30, 200])
    schedule = tap.AttentionSchedule(batch.lengths)
    batch.run(lengths=schedule)
    with count_traffic() as traffic:
        batch.run(lengths=schedule)
    assert traffic.kernels == ["attention_kernel", second]


@pytest.mark.parametrize("seed", range(3))
def test_a_mixed_batch_merges_the_same_bits_whichever_program_comes_last(device, seed):
    batch = PagedBatch(device, [1, 70, 2, 1], [1500, 700, 600, 0], kv_heads=1, heads=2, dim=16)
    with assume(CPU._replace(sm_count=3 + seed)):
        in_order = batch.run(causal=True)
        with interleaved(seed):
            assert torch.equal(batch.run(causal=True), in_order)
    batch.check(in_order, causal=True)
