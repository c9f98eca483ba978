"""`TokenExchange`: the loop between attention ranks and FFN ranks."""

import contextlib
import hashlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch

from ..runtime import launches_run, preload, raise_reported, round_up
from ..runtime.checks import FLOATS, HALF_FLOATS, INDICES, check_dtype, check_int, check_tensor
from ..symmetric import CommunicationError, Group, SymmetricBuffer, resolve_group
from ..symmetric.device import NOTES
from ..symmetric.group import resolve_timeout
from ..symmetric.memory import Rendezvous
from .batch import Keys, batch_rows
from .claim import Receiver, claim_rule
from .combine import combine_rows
from .idling import Lookout
from .layout import MAX_SLOTS, MAX_WORKERS, inbox_layout, least_pitch, return_layout
from .placement import Placement, even_table
from .reply import Origins, return_rows
from .send import Sender, SendOptions, announce_closing, send_tokens
from .turns import Turn
from .window import Window


@dataclass(eq=False)
class ExpertBatch:
    """What `TokenExchange.receive` gives, and `reply` takes back. All of it is on the device, and is the caller's.

    Local expert `e` has `rows[offsets[e] : offsets[e + 1]]`, ordered by worker, token and slot. Rows from
    `offsets[-1]` on are undefined.
    """

    rows: torch.Tensor  # [max_rows, hidden], in the exchange's dtype or int8
    scales: torch.Tensor | None  # fp32 [max_rows] for int8 rows, which stand for `rows * scales[:, None]`
    offsets: torch.Tensor  # int32 [local experts + 1]
    layer: torch.Tensor  # int32 [1]
    origins: torch.Tensor  # int32 [4, max_rows]: each row's worker, micro-batch, token and slot
    _owed_by: "TokenExchange | None" = field(default=None, repr=False)


class TokenExchange:
    """Carries tokens from `attention_ranks` to their experts on `ffn_ranks`, and the results back.

    For each layer and micro-batch, attention ranks call `dispatch` and later `combine`; FFN ranks call `receive` and
    `reply`. None of the four synchronises with the host. Making an exchange is collective over `group`, and every
    rank gives the same arguments, `device`, `timeout`, `buffer` and `check_slots` apart.

    Args:
        attention_ranks, ffn_ranks: disjoint ranks of `group`. A worker's index is its place in `attention_ranks`.
        hidden, dtype: the length of a token, and fp16 or bf16.
        capacity: the most tokens in one `dispatch`.
        experts, top_k, shared_experts: routed experts; how many a token chooses; and those that every token visits,
            which are numbered from `experts` on.
        micro_batches: the most that are in flight at once.
        int8: quantise each row as it is sent. Results return in `dtype`.
        synchronous: `receive` waits for every worker's message in a micro-batch, so all workers must send the same
            micro-batches. If False it takes what has arrived, and an FFN rank hears only of rows that are its own.
        expert_rank_table: integers `[experts + shared_experts, width]`, or one such for each layer. A row is
            `n, rank, local, rank, local, ...` for an expert's `n` replicas, and worker `a` uses replica `a % n`.
            By default routed experts are dealt in consecutive blocks, and every FFN rank holds the shared ones.
        send_pitch, return_pitch: elements from one slot to the next in an FFN and an attention rank's window.
        buffer: a `SymmetricBuffer` over `group` to use as the window. It stays open when the exchange closes.
        check_slots: make `reply` skip and report a row whose slot has not been combined, at the cost of a remote read.
        timeout: seconds for which a kernel waits.

    Attributes:
        worker: this rank's place in `attention_ranks`, or None.
        local_experts: on an FFN rank, int64 `[n]` on the CPU (`[layers, n]` with a table for each layer): the expert
            that each local expert is, or -1 for a place that the table leaves free. Elsewhere it is empty.
    """

    def __init__(
        self,
        group: Group | str | None,
        attention_ranks: Sequence[int],
        ffn_ranks: Sequence[int],
        *,
        hidden: int,
        capacity: int,
        experts: int,
        top_k: int,
        shared_experts: int = 0,
        micro_batches: int = 1,
        dtype: torch.dtype = torch.bfloat16,
        int8: bool = False,
        synchronous: bool = True,
        expert_rank_table: torch.Tensor | None = None,
        send_pitch: int | None = None,
        return_pitch: int | None = None,
        buffer: SymmetricBuffer | None = None,
        check_slots: bool = False,
        device: torch.device | str | None = None,
        timeout: float | None = None,
    ) -> None:
        group = resolve_group(group)
        meeting, rank = Rendezvous(group, resolve_timeout(timeout)), group.rank()
        terms: dict[str, object] = {}

        def check_arguments() -> None:
            self.attention_ranks, self.ffn_ranks = _check_roles(attention_ranks, ffn_ranks, group.size())
            self.hidden, self.capacity = check_int("hidden", hidden, 1), check_int("capacity", capacity, 1)
            self.top_k = check_int("top_k", top_k, 1, min(check_int("experts", experts, 1), MAX_SLOTS))
            slots = self.top_k + check_int("shared_experts", shared_experts, 0, MAX_SLOTS - self.top_k)
            self.micro_batches = check_int("micro_batches", micro_batches, 1)
            check_dtype("dtype", dtype, HALF_FLOATS)
            self.dtype, self._experts = dtype, int(experts + shared_experts)
            self._options = SendOptions(int(experts), bool(int8), bool(synchronous), upstream=False)

            shape = self.micro_batches, self.capacity, slots
            pitch = _check_pitch("send_pitch", send_pitch, least_pitch(self.hidden, int8), 128 if int8 else 8)
            self._inbox = inbox_layout(len(self.attention_ranks), *shape, pitch, 1 if int8 else 2)
            self._returns = return_layout(*shape, _check_pitch("return_pitch", return_pitch, self.hidden, 8))
            table = expert_rank_table
            if table is None:
                table = even_table(experts, shared_experts, self.ffn_ranks)
            self._placement = Placement(table, self._experts, self.ffn_ranks)
            self.local_experts = self._placement.experts_on(rank)
            if buffer is not None:
                self._window = self._adopt(Window.over(buffer, group, check_slots, device, timeout))
                if buffer.device.type == "cuda":  # what its last user sent must land before any rank clears it
                    torch.cuda.synchronize(buffer.device)
            terms.update(attention_ranks=self.attention_ranks, ffn_ranks=self.ffn_ranks, hidden=self.hidden)
            terms.update(capacity=self.capacity, top_k=self.top_k, shared_experts=slots - self.top_k, dtype=str(dtype))
            terms.update(self._options._asdict(), micro_batches=self.micro_batches, send_pitch=pitch)
            terms.update(return_pitch=self._returns.pitch, expert_rank_table=_digest(table))
            terms["whether buffer is given"] = buffer is not None

        meeting.together(check_arguments)
        meeting.agree(**terms)
        self.worker = self.attention_ranks.index(rank) if rank in self.attention_ranks else None
        self._serves, self._owns_buffer, self._closed = rank in self.ffn_ranks, buffer is None, False
        if buffer is None:
            nbytes = self._inbox.nbytes if self._serves else 0 if self.worker is None else self._returns.nbytes
            self._window = Window(SymmetricBuffer(nbytes, group, device=device, timeout=timeout), check_slots)
        self.device = self._window.device
        self._turns = [Turn(self.device, f"micro-batch {nth}") for nth in range(self.micro_batches)]
        meeting.together(self._set_up)

    def dispatch(
        self,
        x: torch.Tensor,
        expert_ids: torch.Tensor,
        *,
        layer: int | torch.Tensor = 0,
        micro_batch: int = 0,
        active: torch.Tensor | None = None,
        smoothing: torch.Tensor | None = None,
    ) -> None:
        """Send `x` `[tokens, hidden]` to the experts in `expert_ids` (int32 or int64 `[tokens, top_k]`).

        `layer` may be an int32 `[1]` on the device. `active` is bool `[tokens]`: the other tokens are not sent, and
        combine to zeros. `smoothing` is fp32 `[experts + shared_experts, hidden]`, or one such for each layer, and
        multiplies a row before it is quantised for that expert.

        A `DeviceValueError` comes after the tokens have gone, so `combine` is still due.
        """
        micro_batch = self._attention_call("dispatch", micro_batch)
        self._window.check_tensor("x", x, (self.dtype,), ("tokens", self.hidden))
        if (tokens := x.shape[0]) > self.capacity:
            raise ValueError(f"x has {tokens} tokens, but this exchange was made with a capacity of {self.capacity}")
        self._window.check_tensor("expert_ids", expert_ids, INDICES, (tokens, self.top_k))
        if active is not None:
            self._window.check_tensor("active", active, (torch.bool,), (tokens,))
        layers = self._layers
        if smoothing is not None:
            if not self._options.int8:
                raise ValueError("smoothing applies to int8 rows: make the exchange with int8=True")
            by_layer = ("layers",) if getattr(smoothing, "ndim", 2) == 3 else ()
            self._window.check_tensor("smoothing", smoothing, (torch.float32,), (*by_layer, self._experts, self.hidden))
            layers = min(layers, len(smoothing)) if by_layer else layers
        if isinstance(layer, torch.Tensor):
            self._window.check_tensor("layer", layer, (torch.int32,), (1,))
        else:
            layer = check_int("layer", layer, 0, layers - 1)

        assert self.worker is not None
        with self._turns[micro_batch]:
            if self._in_flight[micro_batch] is not None:
                raise RuntimeError(f"micro-batch {micro_batch} is in flight: combine it before dispatching it again")
            send_tokens(
                self._window, self._inbox, self._sender, self._options, self._ffn_ranks, self._table,
                x, expert_ids, active, smoothing, self.worker, micro_batch, layer,
            )  # fmt: skip
            self._in_flight[micro_batch] = tokens
        self._window.buffer.check()
        raise_reported(self.device)

    def combine(self, weights: torch.Tensor, *, micro_batch: int = 0) -> torch.Tensor:
        """Wait for the micro-batch's results, and return their weighted sum, `[tokens, hidden]`.

        `weights` is float `[tokens, top_k]`, and shared experts then have weight 1; or it has a column for each of
        those too. The sum is in fp32, in the order of the slots, and is rounded once.
        """
        micro_batch = self._attention_call("combine", micro_batch)
        with self._turns[micro_batch]:
            if (tokens := self._in_flight[micro_batch]) is None:
                self._window.buffer.check()
                raise RuntimeError(f"micro-batch {micro_batch} is not in flight: dispatch it before combining it")
            self._window.check_tensor("weights", weights, FLOATS, None)
            gated = weights.shape[-1:] == (self._returns.slots,)
            check_tensor("weights", weights, shape=(tokens, self._returns.slots if gated else self.top_k))
            out = combine_rows(self._window, self._returns, self._sender, weights, self.hidden, self.dtype, micro_batch)
            self._in_flight[micro_batch] = None
        self._window.buffer.check()
        return out

    def wait_for_work(self, timeout: float | None = None) -> bool:
        """Block the host until `receive` would not wait, and return True; or until all workers have closed, and False.

        It consumes nothing, and idling is no fault. With a `timeout`, it raises `TimeoutError` after that many
        seconds (0 looks once), and may be called again. A worker that exits without closing is a `CommunicationError`.
        It synchronises with this rank's earlier calls, so keep it out of graphs.
        """
        self._ffn_call("wait_for_work")
        limit = float("inf") if timeout is None else timeout and resolve_timeout(timeout)
        with self._all_turns():
            backlog = bool(self._backlog.cpu().any())
        return self._lookout.wait(backlog, limit)

    def receive(self, max_rows: int | None = None, *, micro_batch: int | None = None) -> ExpertBatch:
        """Wait for messages, and return the rows of one layer, sorted by local expert.

        Messages of other layers stay for the next calls. `max_rows` sizes the result, and by default fits any routing;
        rows beyond it are dropped, their tokens combine to NaN, and `reply` raises. Without a `micro_batch`, any that
        is ready is taken; calls that name different ones may run on different streams at once.
        """
        self._ffn_call("receive")
        max_rows = self._most_rows if max_rows is None else check_int("max_rows", max_rows, 0, 1 << 28)
        only = -1 if micro_batch is None else check_int("micro_batch", micro_batch, 0, self.micro_batches - 1)
        dtype = torch.int8 if self._options.int8 else self.dtype
        with self._all_turns() if micro_batch is None and self.micro_batches > 1 else self._turns[only]:
            out = batch_rows(
                self._window, self._inbox, self._receivers[only], self._rule, self._keys,
                only, max_rows, self.hidden, dtype,
            )  # fmt: skip
        self._window.buffer.check()
        assert out.layer is not None
        return ExpertBatch(out.rows, out.scales, out.offsets, out.layer, out.origins[:4, :max_rows], self)

    def reply(self, y: torch.Tensor, batch: ExpertBatch) -> None:
        """Return `y` `[max_rows, hidden]`, the experts' result for each row of `batch`. It waits for nobody."""
        self._ffn_call("reply")
        if not isinstance(batch, ExpertBatch):
            raise TypeError(f"batch must be the ExpertBatch that receive returned, got {type(batch).__name__}")
        self._window.check_tensor("y", y, (self.dtype,), (batch.origins.shape[1], self.hidden))
        with self._replying:
            if batch._owed_by is not self:
                raise RuntimeError("batch has been replied to already, or came from another exchange")
            origins = Origins._make((*batch.origins.unbind(), (1, 1, 1, 1)))
            return_rows(self._window, self._returns, y, origins, batch.offsets[-1:], self._worker_ranks)
            batch._owed_by = None
        self._window.buffer.check()
        raise_reported(self.device, deferred=True)

    def close(self) -> None:
        """Free the window, waiting for no peer. An attention rank tells the FFN ranks, which stop waiting for it."""
        if self._closed:
            return
        self._closed, buffer = True, self._window.buffer
        if self.worker is not None and not buffer.closed:
            with contextlib.suppress(CommunicationError), self._all_turns():
                announce_closing(self._window, self._inbox, self._ffn_ranks, self.worker)
        if self._serves:
            del self._lookout  # its view would keep the window mapped
        if self._owns_buffer:
            buffer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is not None and self._serves and not self._closed and not self._window.buffer.closed:
            self._window.buffer.abandon()  # or the workers would wait out their timeout
        self.close()

    def _adopt(self, window: Window) -> Window:
        for rank in self.attention_ranks:
            window.require(rank, self._returns.nbytes, "attention")
        for rank in self.ffn_ranks:
            window.require(rank, self._inbox.nbytes, "FFN")
        return window

    def _set_up(self) -> None:
        window, inbox, buffer = self._window, self._inbox, self._window.buffer
        if self.worker is not None:
            buffer.local[: 2 * self._returns.data_at].zero_()
            self._sender = Sender.create(window, self.micro_batches, self.capacity, inbox.slots)
            self._ffn_ranks = window.tensor(self.ffn_ranks)
            self._table = window.tensor(self._placement.table_for(self.worker))
            self._layers = len(self._table) if self._table.ndim == 3 else 2**31 - 1
            self._in_flight: list[int | None] = [None] * self.micro_batches
            if self.device.type == "cuda" and launches_run():
                with preload():  # loading a kernel can wait for the whole device, and closing must not
                    announce_closing(window, inbox, self._ffn_ranks, self.worker)
        elif self._serves:
            info = buffer.local[: 4 * inbox.workers * self.micro_batches * inbox.record].view(torch.int32).zero_()
            notes = buffer.control(buffer.rank)[NOTES.value :].view(torch.int16)
            notes[: inbox.workers] = window.tensor([rank + 1 for rank in self.attention_ranks], torch.int16)
            self._worker_ranks = window.tensor(self.attention_ranks)
            self._backlog = window.zeros(inbox.workers, self.micro_batches)
            self._receivers = [
                Receiver(window.zeros(inbox.workers), window.zeros(2), self._backlog, None) for _ in self._turns
            ]
            self._rule = claim_rule(inbox, inbox.workers if self._options.synchronous else 1)
            self._keys = Keys(self.local_experts.shape[-1], 0, upstream=False)
            self._most_rows, self._replying = inbox.workers * self.capacity * inbox.slots, threading.Lock()
            ready = info.view(inbox.workers, self.micro_batches, inbox.record)[..., 0]
            self._lookout = Lookout(buffer, ready, self._rule.group, self.attention_ranks)

    @contextlib.contextmanager
    def _all_turns(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for turn in self._turns:
                stack.enter_context(turn)
            yield

    def _attention_call(self, name: str, micro_batch: int) -> int:
        self._require(self.worker is not None, name, "attention", self.attention_ranks)
        return check_int("micro_batch", micro_batch, 0, self.micro_batches - 1)

    def _ffn_call(self, name: str) -> None:
        self._require(self._serves, name, "FFN", self.ffn_ranks)

    def _require(self, has_role: bool, name: str, role: str, ranks: list[int]) -> None:
        if self._closed:
            raise ValueError("this TokenExchange is closed")
        if not has_role:
            raise ValueError(f"{name} is for the {role} ranks {ranks}, and this is rank {self._window.buffer.rank}")


def _check_roles(attention_ranks: Sequence[int], ffn_ranks: Sequence[int], world: int) -> tuple[list[int], list[int]]:
    roles = ("attention_ranks", attention_ranks), ("ffn_ranks", ffn_ranks)
    for name, ranks in roles:
        if not isinstance(ranks, Iterable):
            raise TypeError(f"{name} must be a list of ranks, got {ranks!r}")
    attention, ffn = (
        [check_int(f"each of {name}", rank, 0, world - 1) for rank in (sorted(r) if isinstance(r, set) else r)]
        for name, r in roles
    )
    if not attention or not ffn or len({*attention, *ffn}) < len(attention) + len(ffn):
        raise ValueError(f"attention_ranks and ffn_ranks must be non-empty and repeat no rank, got {attention}, {ffn}")
    check_int("the number of attention_ranks", len(attention), 1, MAX_WORKERS)
    return attention, ffn


def _check_pitch(name: str, pitch: int | None, least: int, alignment: int) -> int:
    return round_up(least, alignment) if pitch is None else check_int(name, pitch, least)


def _digest(table: torch.Tensor) -> str:
    return hashlib.blake2b(str(table.tolist()).encode(), digest_size=8).hexdigest()
