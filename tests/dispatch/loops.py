"""One attention rank and one FFN rank behind each API, as four legs that never read the device from the host."""

import contextlib

import torch

import triton_ascend_port as tap
from tests.dispatch.rig import Tokens, exchanges, expected, tokens_of
from tests.npu.test_tokens import BS, E, H, loop_of
from triton_ascend_port import npu
from triton_ascend_port.reference import dispatch as reference

CAPACITY, LAYERS = BS, 2


def inputs_of(seed, device, count=CAPACITY, idle=0):
    """x, ids, weights, active and layer. The first `idle` tokens are inactive."""
    layer = torch.tensor([seed % LAYERS], dtype=torch.int32, device=device)
    return *tokens_of(seed, count, device), torch.arange(count, device=device) >= idle, layer


class Loop:
    def round(self, x, ids, weights, active, layer):
        """The combined tokens, and how many rows each expert had."""
        self.send(x, ids, active, layer)
        batch = self.receive()
        self.reply(batch)
        return self.combine(weights, layer), self.counts(batch)

    def assert_right(self, results, x, ids, weights, active, layer):
        y, counts = results
        assert torch.equal(y, self.expected(x, ids, weights, int(layer)) * active[:, None])
        slots = reference.with_shared(ids, 6, 1)[active].flatten()
        assert self.by_expert(counts) == slots.bincount(minlength=7).tolist()


class Native(Loop):
    """`grouped_matmul` computes the rig's toy experts."""

    def __init__(self, worker, server):
        self.worker, self.server = worker, server
        factors = 1 + torch.arange(7) + 16 * torch.arange(LAYERS)[:, None]
        self.experts = (factors[..., None, None] * torch.eye(H)).to(server.device, torch.bfloat16)

    def send(self, x, ids, active, layer):
        self.worker.dispatch(x, ids, layer=layer, active=active)

    def receive(self):
        return self.server.receive()

    def reply(self, batch):
        self.server.reply(tap.grouped_matmul(batch.rows, self.experts, batch.offsets, layer=batch.layer), batch)

    def combine(self, weights, layer):
        return self.worker.combine(weights)

    def counts(self, batch):
        return batch.offsets

    def by_expert(self, offsets):
        return offsets.diff().tolist()

    def expected(self, x, ids, weights, layer):
        return expected(Tokens(x, ids, weights), layer)


class Upstream(Loop):
    """Its experts return their rows as they are. With `schedulers`, those wait ahead of batching and combining."""

    def __init__(self, worker, server, schedulers):
        self.worker, self.server, self.need_schedule = worker, server, int(not schedulers)
        self.session, self.micro_batch = torch.zeros(2, 1, dtype=torch.int32, device=worker.device)

    def send(self, x, ids, active, layer):
        me = self.worker
        npu.npu_attention_to_ffn(
            x[None], self.session, self.micro_batch, layer, ids[None], me.table, me.group, 2,
            [1, 1, 2 + BS * E], me.inbox, me.returns[:3], 6, active_mask=active[None], ffn_start_rank_id=1,
        )  # fmt: skip

    def receive(self):
        if not self.need_schedule:
            npu.ffn_worker_scheduler_(self.server.context)
        return self.server.batch(need_schedule=self.need_schedule)

    def reply(self, batch):
        (rows, _, *origins, _, count), me = batch, self.server
        npu.npu_ffn_to_attention(rows, *origins, count, me.group, 2, me.returns[:3], me.returns)

    def combine(self, weights, layer):
        if not self.need_schedule:
            npu.attention_worker_scheduler_(self.worker.context)
        options = {"token_dtype": 1, "need_schedule": self.need_schedule}
        return npu.npu_attention_worker_combine(self.worker.context, weights, layer, H, **options)[0]

    def counts(self, batch):
        return batch[1]

    def by_expert(self, groups):
        return [sum(size for expert, size in groups.tolist() if expert == nth) for nth in range(7)]

    def expected(self, x, ids, weights, layer):
        return reference.combine(x[:, None].expand(-1, E, -1), weights)


KINDS = ["tap", "npu", "npu with schedulers"]


@contextlib.contextmanager
def loop_through(kind, device):
    if kind == "tap":
        with exchanges([0], [1], device, capacity=CAPACITY) as ([worker], [server]):
            yield Native(worker, server)
    else:
        with loop_of(1, 1, device, layers=LAYERS) as ([worker], [server]):
            yield Upstream(worker, server, schedulers=kind != "npu")
