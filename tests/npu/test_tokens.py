"""The token operators against upstream's window layout, byte for byte."""

import contextlib
import inspect

import pytest
import torch
import torch.distributed as dist

import triton_ascend_port as tap
from tests.dispatch.rig import expected, tokens_of, toy_experts
from tests.support.memory import lazy_zeros
from tests.support.ranks import run_ranks, settle
from triton_ascend_port import npu
from triton_ascend_port.reference import dispatch as reference
from triton_ascend_port.runtime import interleaved
from triton_ascend_port.runtime.interpreter import Executor, executed_by
from triton_ascend_port.symmetric import host_barrier, run_local

EMPTY = 2**31 - 1
BS, E, H = 4, 3, 48


def ints(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


@contextlib.contextmanager
def windows(sizes, device, **options):
    """Every rank's group and window, for one thread to drive."""
    options = {"device": device, "timeout": 20, **options}
    ranks = run_local(lambda group: (group, npu.open_window(group, sizes[group.rank()], **options)), len(sizes), device)
    try:
        yield zip(*ranks, strict=True)
    finally:
        for group, _ in ranks:
            npu.close_window(group)


def give_back(group, x, ids, count, shape, table=None):
    count, table = ints([count], x.device, torch.int64), table and ints(table, x.device)
    columns = ints(ids, x.device).reshape(-1, 4).unbind(1)
    npu.npu_ffn_to_attention(x, *columns, count, group, group.size(), shape[:3], shape, attn_rank_table=table)
    settle(x.device)


def test_the_worked_example_of_the_layout(device):
    with windows([573_952, 0], device) as ((_, group), (window, _)):
        x = torch.randn(1, 7168, device=device).half()
        give_back(group, x, [0, 0, 2, 3], 1, [1, 8, 5, 7168])
        want = torch.zeros_like(window)
        want[52], want[186_880 : 186_880 + 14336] = 1, x.view(torch.uint8)[0]
        assert torch.equal(window, want)


@pytest.mark.parametrize(("rows", "count", "pitch"), [(900, 800, 40), (9, 5, 35), (3, 0, 35), (0, 0, 35)])
def test_return_writes_its_rows_and_flags_and_nothing_else(rows, count, pitch, device):
    shape = [3, 50, 3, pitch]
    with windows([0, 40_000, 41_000], device) as ((group, *_), (_, *attention)):
        for window in attention:
            window.copy_(torch.randint(256, window.shape))
        want = [window.clone() for window in attention]
        x = torch.randint(-(2**15), 2**15, (rows, 70), dtype=torch.int16, device=device).view(torch.bfloat16)[:, :35]
        ids = torch.stack(torch.unravel_index(torch.randperm(900)[:rows], (2, 3, 50, 3)), 1).to(device)
        ids[count:] = 10**6
        give_back(group, x, ids.tolist(), count, shape, table=[2, 1])
        for session, window in enumerate(reversed(want)):
            mine = ids[:, 0] == session
            reference.return_rows(window.view(torch.uint8), x[mine].view(torch.int16), ids[mine, 1:], shape)
        assert all(map(torch.equal, attention, want))


@pytest.mark.parametrize(
    ("ids", "table", "message"),
    [
        ([4, 0, 0, 0], None, "row 1 was not returned: its session id, 4,"),
        ([1, 0, 0, 0], [0], "its session id, 1,"),
        ([0, 1, 0, 0], None, "its micro-batch id, 1,"),
        ([0, 0, -1, 0], None, "its token id, -1,"),
        ([0, 0, 0, 3], None, "its expert offset, 3,"),
        ([1, 0, 0, 0], [0, 4], "rank 4 is not a peer"),
        ([1, 0, 0, 0], None, "rank 1 is not a peer whose window can hold this layout"),
        ([2, 0, 0, 0], None, "rank 2 is not a peer"),
    ],
)
def test_a_bad_row_is_skipped_and_reported(ids, table, message, device):
    with windows([1664, 1663, 1664], device) as (groups, everyone):
        x, want = torch.randn(2, H, device=device).half(), torch.zeros_like(everyone[0])
        with pytest.raises(tap.DeviceValueError, match=message):
            give_back(groups[2], x, [[0, 0, 3, 2], ids], 2, [1, BS, E, H], table)
        reference.return_rows(want, x[:1], ints([[0, 3, 2]], device), [1, BS, E, H])
        assert torch.equal(everyone[0], want)
        assert not everyone[1].any()
        assert not everyone[2].any()


@pytest.mark.parametrize("count", [-1, 2, 2**32 + 1])
def test_a_bad_count_returns_nothing(count, device):
    with windows([1664, 0], device) as ((_, group), (window, _)):
        with pytest.raises(tap.DeviceValueError, match="the count of rows to return"):
            give_back(group, torch.ones(1, H, device=device).half(), [0, 0, 0, 0], count, [1, BS, E, H])
        assert not window.any()


def test_a_return_into_an_uncombined_slot_can_be_checked(device):
    with windows([1664, 0], device, check_slots=True) as ((_, group), (window, _)):
        x = torch.randn(2, H, device=device).half()
        give_back(group, x[:1], [0, 0, 1, 1], 1, [1, BS, E, H])
        before = window.clone()
        with pytest.raises(tap.DeviceValueError, match="slot on rank 0 has not been combined"):
            give_back(group, x[1:], [0, 0, 1, 1], 1, [1, BS, E, H])
        assert torch.equal(window, before)


@pytest.mark.interpreter
def test_offsets_past_32_bits(device, monkeypatch):
    monkeypatch.setattr(torch, "zeros", huge_or(torch.zeros))
    pitch = 2**28
    with windows([512 + 24 * pitch, 0], device) as ((_, group), (window, _)):
        x = lazy_zeros(2, 2**31 + H, dtype=torch.float16, device=device)[:, :H].normal_()
        give_back(group, x, [[0, 0, 0, 0], [0, 0, 3, 2]], 2, [1, BS, E, pitch])
        assert torch.equal(reference.attention_window(window, [1, BS, E, pitch], x.dtype)[1][0, 3, 2, :H], x[1])


def huge_or(zeros):
    return lambda size, **options: (lazy_zeros if isinstance(size, int) and size > 2**31 else zeros)(size, **options)


class Rank:
    """One rank of the loop, as upstream's callers write it. Attention ranks follow the FFN ranks, or lead them."""

    def __init__(self, group, window, workers, *, ffn_first=False, int8=False, micro_batches=1, layers=1):
        self.group, self.window, self.device, self.int8 = group, window, window.device, int8
        self.world, self.workers, self.servers = group.size(), workers, group.size() - workers
        self.first_server, self.first_worker = (0, self.servers) if ffn_first else (workers, 0)
        self.worker = group.rank() - self.first_worker
        self.attends = 0 <= self.worker < workers
        self.inbox, self.returns = [workers, micro_batches, BS, E, 176 if int8 else 56], [micro_batches, BS, E, 64]
        routed = [[1, self.first_server + e % self.servers, e // self.servers, 0, 0] for e in range(6)]
        shared = [min(self.servers, 2), self.first_server, 6, self.first_server + 1, 6]
        self.table = ints([[*routed, shared]] * layers, self.device)
        role = "attention" if self.attends else "ffn"
        self.context = npu._afd.create_schedule_context_holder(
            int(self.attends), workers, micro_batches, BS, E, 6, 176 if int8 else 112, 128,
            **{f"{role}_window": window.data_ptr(), f"{role}_window_size": len(window)},
        ).get_schedule_context_tensor()  # fmt: skip

    def send(self, tokens, layer=0, micro_batch=0, session=None, **options):
        ids = ints([[self.worker if session is None else session], [micro_batch], [layer]], self.device)
        npu.npu_attention_to_ffn(
            tokens.x[None], *ids, tokens.ids[None], self.table, self.group, self.world,
            [*self.inbox[:2], 2 + BS * E], self.inbox, self.returns[:3], 6,
            quant_mode=2 * self.int8, ffn_start_rank_id=self.first_server, **options,
        )  # fmt: skip
        settle(self.device)

    def batch(self, expert_num=7, need_schedule=1, **options):
        shape, kind = [self.workers, BS, E, H], 2 if self.int8 else 1
        return npu.npu_ffn_worker_batching(
            self.context, expert_num, shape, token_dtype=kind, need_schedule=need_schedule, **options
        )

    def serve(self, layer=0, **options):
        x, groups, *origins, scales, count = result = self.batch(**options)
        local, n = groups[:, 0].repeat_interleave(groups[:, 1]), int(count)
        local, layer = local % 7, layer + local // 7
        ids = torch.where(local == 6, 6, local * self.servers + self.group.rank() - self.first_server)
        y = torch.empty(x.shape, dtype=torch.bfloat16, device=self.device)
        y[:n] = toy_experts(x[:n], ids, layer, scales[:n] if self.int8 else None, y.dtype)
        table = ints(range(self.first_worker, self.first_worker + self.workers), self.device)
        npu.npu_ffn_to_attention(
            y, *origins, count, self.group, self.world, self.returns[:3], self.returns, attn_rank_table=table
        )
        settle(self.device)
        return result

    def combine(self, weights, layer=0, need_schedule=1):
        y, following = npu.npu_attention_worker_combine(
            self.context, weights, ints([layer], self.device), H, token_dtype=1, need_schedule=need_schedule
        )
        assert following.tolist() == [layer + 1]
        return y

    def views(self):
        if self.attends:
            return reference.attention_window(self.window, self.returns, torch.bfloat16)
        return reference.ffn_window(self.window, self.inbox, torch.int8 if self.int8 else torch.bfloat16)


@contextlib.contextmanager
def loop_of(workers, servers, device, timeout=20, **options):
    with windows([32_768] * (workers + servers), device, timeout=timeout) as (groups, everyone):
        for window in everyone:
            window[512:] = 0xFF
        ranks = [Rank(group, window, workers, **options) for group, window in zip(groups, everyone, strict=True)]
        yield [rank for rank in ranks if rank.attends], [rank for rank in ranks if not rank.attends]


@pytest.mark.parametrize("int8", [False, True])
def test_each_step_leaves_the_bytes_that_upstream_does(int8, device):
    with loop_of(2, 2, device, ffn_first=True, int8=int8, layers=2) as (workers, servers):
        inputs = [tokens_of(nth, BS, device) for nth in range(2)]
        active = torch.tensor([[True, False, True, True], [True] * 4], device=device)
        scales = torch.rand(2, 7, H, device=device) + 0.5 if int8 else None
        slots = torch.stack([reference.with_shared(tokens.ids, 6, 1) for tokens in inputs])
        for nth, worker in enumerate(workers):
            worker.send(inputs[nth], 1, active_mask=active[nth, None], scales=scales)
        assert workers[0].views()[0][0].tolist() == [[0] * E, [1] * E, [0] * E, [0] * E]

        rows = torch.stack([tokens.x for tokens in inputs])[:, :, None].expand(-1, -1, E, -1)
        if int8:
            rows, row_scales = reference.quantize_rows(rows.float() * scales[1][slots])
        routes = [reference.route(slots[nth], workers[0].table[1], nth) for nth in range(2)]
        ranks, local = map(torch.stack, zip(*routes, strict=True))
        for rank, server in enumerate(servers):
            (info, inbox), mine = server.views(), (ranks == rank) & active[..., None]
            assert info[:, 0].tolist() == [[1, 1, *row] for row in torch.where(mine, local, EMPTY).flatten(1).tolist()]
            want = torch.full_like(inbox[:, 0].view(torch.uint8), 0xFF)
            want[..., : H * rows.element_size()][mine] = rows[mine].view(torch.uint8)
            if int8:
                want[..., 64:68][mine] = row_scales[mine, None].view(torch.uint8)
            assert torch.equal(inbox[:, 0].view(torch.uint8), want)

            y, groups, *origins, dynamic_scale, count = server.serve(1)
            order, offsets = reference.batch(torch.where(mine, local, -1), 7)
            used = [[expert, size] for expert, size in enumerate(offsets.diff().tolist()) if size]
            assert (groups.tolist(), count.tolist()) == (used + [[0, 0]] * (7 - len(used)), [len(order)])
            assert torch.stack(origins, 1)[: len(order)].tolist() == [[a, 0, t, j] for a, t, j in order.tolist()]
            assert torch.equal(y[: len(order)], rows[*order.T])
            assert torch.equal(dynamic_scale[: len(order)], row_scales[*order.T]) if int8 else not len(dynamic_scale)
            assert info[:, 0].tolist() == [[0, 1] + [EMPTY] * BS * E] * 2

        for nth, worker in enumerate(workers):
            assert (worker.views()[0] == 1).all()
            want = expected(inputs[nth], 1, int8=int8, smoothing=scales[1] if int8 else None) * active[nth, :, None]
            assert torch.equal(worker.combine(inputs[nth].weights, 1), want)
            assert not worker.views()[0].any()


@pytest.mark.parametrize("group_size", [1, 2])
def test_the_scheduler_claims_each_groups_lowest_ready_micro_batch(group_size, device):
    with loop_of(4, 1, device, micro_batches=2) as (workers, [server]):
        for worker, micro_batch in (0, 1), (1, 0), (1, 1), (2, 0):
            workers[worker].send(tokens_of(0, 1, device), micro_batch=micro_batch)
        assert npu._afd.ffn_worker_scheduler_(server.context, sync_group_size=group_size) is server.context
        with pytest.raises(RuntimeError, match="last claim is unread"):
            server.batch()
        _, _, sessions, micro_batches, *_, count = server.batch(need_schedule=0)
        taken = set(zip(sessions[:count].tolist(), micro_batches[:count].tolist(), strict=True))
        assert taken == ({(0, 1), (1, 0), (2, 0)} if group_size == 1 else {(0, 1), (1, 1)})
        assert server.views()[0][..., 0].sum() == 4 - len(taken)
        with pytest.raises(RuntimeError, match="nothing is claimed"):
            server.batch(need_schedule=0)


def test_asynchronous_sends_signal_only_ranks_with_rows_and_layers_can_be_told_apart(device):
    with loop_of(2, 3, device, layers=2) as (workers, servers):
        tokens = tokens_of(0, 1, device)._replace(ids=ints([[0, 3]], device))
        for layer, worker in enumerate(workers):
            worker.send(tokens, layer, sync_flag=1)
        assert [server.views()[0][:, 0, 0].tolist() for server in servers] == [[1, 1], [0, 1], [0, 0]]
        for server in servers[:2]:
            npu.ffn_worker_scheduler_(server.context)
            server.serve(need_schedule=0, expert_num=14, layer_num=2)
        for layer, worker in enumerate(workers):
            npu.attention_worker_scheduler_(worker.context)
            assert torch.equal(worker.combine(tokens.weights, need_schedule=0), expected(tokens, layer))


def test_a_holder_marks_every_entry_empty(device):
    with loop_of(2, 1, device, micro_batches=2) as (_, [server]):
        info, _ = server.views()
        assert info.flatten(0, 1).tolist() == [[0, 0] + [EMPTY] * BS * E] * 4
        info[:, 0, 0], info[1, 0, 2 + 5] = 1, 4  # as upstream's sender writes: only the entries that it uses
        _, groups, *origins, _, count = server.batch()
        assert (count.tolist(), groups[0].tolist(), [int(each[0]) for each in origins]) == ([1], [4, 1], [1, 0, 1, 2])


@pytest.mark.interpreter
@pytest.mark.parametrize("moment", ["before", "among", "after"])
def test_a_holder_made_while_a_peer_sends_loses_nothing(moment, device):
    with windows([32_768] * 2, device) as (groups, everyone):
        worker, tokens, servers = Rank(groups[0], everyone[0], 1), tokens_of(0, BS, device), []

        class LateHolder(Executor):
            def run(self, name, programs):
                at = {"before": 0, "among": len(programs) - 1, "after": len(programs)}[moment]
                super().run(name, programs[:at])
                with executed_by(Executor()):
                    servers.append(Rank(groups[1], everyone[1], 1))
                super().run(name, programs[at:])

        with executed_by(LateHolder()):
            worker.send(tokens)
        assert int(servers[0].serve()[-1]) == BS * E
        assert torch.equal(worker.combine(tokens.weights), expected(tokens))


def test_fewer_scales_than_tokens_still_clear_every_flag(device):
    with loop_of(1, 1, device) as ([worker], [server]):
        tokens = tokens_of(0, BS, device)
        worker.send(tokens)
        server.serve()
        assert torch.equal(worker.combine(tokens.weights[:2]), expected(tokens)[:2])
        assert not worker.views()[0].any()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, 0, 0, 0, 0], "routed to expert 5"),
        ([3, 0, 0, 0, 0], "routed to expert 5"),
        ([1, 1, 0, 0, 0], "routed to expert 5"),
        ([1, 0, -1, 0, 0], "routed to expert 5"),
        ([1, 0, 7, 0, 0], "worker 0 sent a row for local expert 7"),
    ],
    ids=["no replica", "too many", "not an FFN rank", "negative local expert", "unknown local expert"],
)
def test_a_bad_table_spoils_only_the_tokens_that_use_it(row, message, device):
    with loop_of(1, 1, device, ffn_first=True) as ([worker], [server]):
        tokens = tokens_of(0, 2, device)._replace(ids=ints([[0, 1], [5, 2]], device))
        worker.table[0, 5] = ints(row, device)
        errors = []
        for step in lambda: worker.send(tokens), server.serve:
            try:
                step()
            except tap.DeviceValueError as error:
                errors.append(str(error))
        assert [message in error for error in errors] == [True]
        y = worker.combine(tokens.weights)
        assert torch.equal(y[0], expected(tokens)[0])
        assert y[1].isnan().all()


def test_bad_ids_of_a_message_are_reported(device):
    with loop_of(1, 1, device) as ([worker], [server]):
        tokens, before = tokens_of(0, 1, device), server.window.clone()
        for bad, message in ({"session": 1}, "session id is 1"), ({"micro_batch": -1}, "micro-batch id is -1"):
            with pytest.raises(tap.DeviceValueError, match=message):
                worker.send(tokens, **bad)
        assert torch.equal(server.window, before)
        with pytest.raises(tap.DeviceValueError, match="layer 1 is"):
            worker.send(tokens, layer=1)
        server.serve()
        assert worker.combine(tokens.weights).isnan().all()


def test_a_send_waits_even_for_a_rank_that_it_has_no_row_for(device):
    with loop_of(1, 2, device, timeout=0.05) as ([worker], servers):
        tokens = tokens_of(0, 1, device)._replace(ids=ints([[0, 2]], device))
        worker.send(tokens)
        servers[0].serve()
        worker.combine(tokens.weights)
        with pytest.raises(tap.PeerTimeoutError, match="the receipt of its last message from rank 2"):
            worker.send(tokens)


def test_bad_arguments_are_named(device):
    x = torch.ones(1, H, device=device).half()
    with windows([1663, 1000], device) as (groups, (window, _)):
        with pytest.raises(ValueError, match="rank 0's window has 1663 bytes, but this layout needs 1664"):
            give_back(groups[1], x, [0] * 4, 1, [1, BS, E, H])
        with pytest.raises(ValueError, match="the pitch for rows of 48, must be at least 48, got 40"):
            give_back(groups[1], x, [0] * 4, 1, [1, BS, E, 40])
        with pytest.raises(TypeError, match="x must be"):
            give_back(groups[1], x.float(), [0] * 4, 1, [1, BS, E, H])
        with pytest.raises(ValueError, match="attention_window_size must be at least 2048, got 1663"):
            Rank(groups[0], window, 1)
        with pytest.raises(ValueError, match="16 bytes into a window"):
            Rank(groups[0], window[16:], 1)
        with pytest.raises(ValueError, match=r"must be the data_ptr\(\) of a window"):
            Rank(groups[0], window.clone(), 1)
    with pytest.raises(ValueError, match=r"call npu\.open_window"):
        give_back(groups[1], x, [0] * 4, 1, [1, BS, E, H])
    with windows([4096, 1000], device) as (groups, (window, _)):
        worker, tokens = Rank(groups[0], window, 1), tokens_of(0, 1, device)
        with pytest.raises(ValueError, match="rank 1's window has 1000 bytes, but this layout needs 1856 on an FFN"):
            worker.send(tokens)
        with pytest.raises(ValueError, match="they need quant_mode=2"):
            worker.send(tokens, scales=torch.ones(1, 7, H, device=device))
        with pytest.raises(ValueError, match=r"x has 5 tokens, but .* capacity of 4"):
            worker.send(tokens_of(0, 5, device))
        with pytest.raises(TypeError, match="schedule_mode=0, got AttentionContext"):
            worker.batch()


def test_the_return_has_upstreams_signature():
    assert " ".join(inspect.signature(npu.npu_ffn_to_attention).parameters) == (
        "x session_ids micro_batch_ids token_ids expert_offsets actual_token_num group world_size "
        "token_info_table_shape token_data_shape attn_rank_table"
    )


def pipeline(rank, world, device):
    group = dist.group.WORLD
    window = npu.open_window(group.group_name, buffer=tap.SymmetricBuffer(8192 + 512 * rank, device=device))
    me = Rank(group, window, 2, ffn_first=True, micro_batches=2, layers=3)
    for layer in range(3):
        with interleaved(world * layer + rank, delay=0.002):
            if not me.attends:
                me.serve(layer)
                npu.ffn_worker_scheduler_(me.context, sync_group_size=2)
                me.serve(layer, need_schedule=0)
                continue
            inputs = [tokens_of(100 * layer + 10 * nth + rank, 2, device) for nth in range(2)]
            for nth, tokens in enumerate(inputs):
                me.send(tokens, layer, nth)
            assert torch.equal(me.combine(inputs[0].weights, layer), expected(inputs[0], layer))
            npu.attention_worker_scheduler_(me.context)
            assert torch.equal(me.combine(inputs[1].weights, layer, need_schedule=0), expected(inputs[1], layer))
    host_barrier(group)


@pytest.mark.ranks
def test_the_loop_on_real_processes_over_a_buffer_of_the_users(device):
    run_ranks(pipeline, 3, device)
