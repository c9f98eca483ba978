"""`TokenExchange`: the loop between attention ranks and FFN ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from ..runtime.checks import check_int
from ..runtime.operators import untraced
from ..symmetric import Group, SymmetricBuffer, resolve_group
from ..symmetric.group import Rendezvous, resolve_timeout
from .gradients import link_to
from .names import named
from .server import Server, token_receive, token_reply
from .terms import Terms
from .window import Window
from .worker import Worker, token_combine, token_dispatch


@dataclass(eq=False)
class ExpertBatch:
    """What `TokenExchange.receive` gives, and `reply` takes back. All of it is on the device, and is the caller's.

    Local expert `e` has `rows[offsets[e] : offsets[e + 1]]`, ordered by worker, token and slot. Rows from
    `offsets[-1]` on are undefined.

    Attributes:
        rows: `[max_rows, hidden]`, in the exchange's dtype or int8.
        scales: fp32 `[max_rows]` for int8 rows, which stand for `rows * scales[:, None]`. Otherwise None.
        offsets: int32 `[local experts + 1]`.
        layer: int32 `[1]`, as the workers gave it to `dispatch`.
        origins: int32 `[4, max_rows]`: each row's worker, micro-batch, token and slot. `reply` needs this very tensor.
    """

    rows: torch.Tensor
    scales: torch.Tensor | None
    offsets: torch.Tensor
    layer: torch.Tensor
    origins: torch.Tensor


class TokenExchange:
    """Carries tokens from `attention_ranks` to their experts on `ffn_ranks`, and the results back.

    For each layer and micro-batch, attention ranks call `dispatch` and later `combine`; FFN ranks call `receive` and
    `reply`. None of the four synchronises with the host. Making an exchange is collective over `group`, and every
    rank gives the same arguments, `device`, `timeout`, `buffer` and `check_slots` apart.

    Args:
        group: a process group on one node, its `group_name`, or None for the default one.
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
        device: where the window and all tensors are. By default the current GPU, or the CPU where there is none.
        timeout: seconds for which a kernel waits.

    Attributes:
        worker: this rank's place in `attention_ranks`, or None.
        local_experts: on an FFN rank, int64 `[n]` on the CPU (`[layers, n]` with a table for each layer): the expert
            that each local expert is, or -1 for a place that the table leaves free. Elsewhere it is empty.
    """

    @untraced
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

        def check_arguments() -> None:
            self._terms = terms = Terms(
                group.size(), attention_ranks, ffn_ranks, hidden, capacity, experts, top_k, shared_experts,
                micro_batches, dtype, int8, synchronous, expert_rank_table, send_pitch, return_pitch,
            )  # fmt: skip
            self.local_experts = terms.placement.experts_on(rank)
            if buffer is not None:
                self._window = Window.over(buffer, group, check_slots, device, timeout)
                for role, ranks in ("attention", terms.attention_ranks), ("FFN", terms.ffn_ranks):
                    for peer in ranks:
                        self._window.require(peer, terms.window_bytes(peer), role)
                if buffer.device.type == "cuda":  # what its last user sent must land before any rank clears it
                    torch.cuda.synchronize(buffer.device)

        def take_role() -> None:
            if self.worker is not None:
                self._worker = Worker(self._window, terms, self.worker)
            elif rank in terms.ffn_ranks:
                self._server = Server(self._window, terms, self.local_experts.shape[-1])

        meeting.together(check_arguments)
        terms = self._terms
        meeting.agree(**terms.stated, **{"whether buffer is given": buffer is not None})
        if buffer is None:
            made = SymmetricBuffer(terms.window_bytes(rank), group, device=device, timeout=timeout)
            self._window = Window(made, check_slots)
        self.attention_ranks, self.ffn_ranks, self.device = terms.attention_ranks, terms.ffn_ranks, self._window.device
        self.hidden, self.capacity, self.top_k, self.dtype = terms.hidden, terms.capacity, terms.top_k, terms.dtype
        self.micro_batches = terms.micro_batches
        self.worker = self.attention_ranks.index(rank) if rank in self.attention_ranks else None
        self._worker: Worker | None = None
        self._server: Server | None = None
        self._links: dict[int, torch.Tensor] = {}  # by micro-batch, to the tokens in flight that need a gradient
        meeting.together(take_role)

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
        """Send `x` (`[tokens, hidden]`, in `dtype`) to the experts in `expert_ids` (int32 or int64 `[tokens, top_k]`).

        `layer` may be an int32 `[1]` on the device. `active` is bool `[tokens]`: the other tokens are not sent, and
        combine to zeros. `smoothing` is fp32 `[experts + shared_experts, hidden]`, or one such for each layer, and
        multiplies a row before it is quantised for that expert.

        A `DeviceValueError` comes after the tokens have gone, so `combine` is still due.
        """
        name = self._as_worker("dispatch").name
        if (link := link_to(x, smoothing)) is not None:
            micro_batch = check_int("micro_batch", micro_batch, 0, self.micro_batches - 1)
            self._links[micro_batch] = link + self._links.get(micro_batch, 0)  # this call may yet be refused
        if isinstance(layer, torch.Tensor):
            token_dispatch(name, x, expert_ids, active, smoothing, layer, 0, micro_batch)
        else:
            token_dispatch(name, x, expert_ids, active, smoothing, None, layer, micro_batch)

    def combine(self, weights: torch.Tensor, *, micro_batch: int = 0) -> torch.Tensor:
        """Wait for the micro-batch's results, and return their weighted sum: `[tokens, hidden]`, in `dtype`.

        `weights` is float `[tokens, top_k]`, and shared experts then have weight 1; or it has a column for each of
        those too. The sum is in fp32, in the order of the slots, and is rounded once.
        """
        name, link = self._as_worker("combine").name, None
        if self._links:
            link = self._links.get(check_int("micro_batch", micro_batch))
        out = token_combine(name, weights, link, micro_batch, self.hidden, self.dtype)
        if link is not None:
            del self._links[int(micro_batch)]
        return out

    @untraced
    def wait_for_work(self, timeout: float | None = None) -> bool:
        """Block the host until `receive` would not wait, and return True; or until all workers have closed, and False.

        It consumes nothing, and idling is no fault. With a `timeout`, it raises `TimeoutError` after that many
        seconds (0 looks once), and may be called again. A worker that exits without closing is a `CommunicationError`.
        It synchronises with this rank's earlier calls, so keep it out of graphs.
        """
        server: Server = named(self._as_server("wait_for_work").name)
        return server.wait_for_work(float("inf") if timeout is None else timeout and resolve_timeout(timeout))

    def receive(self, max_rows: int | None = None, *, micro_batch: int | None = None) -> ExpertBatch:
        """Wait for messages, and return the rows of one layer, sorted by local expert.

        Messages of other layers stay for the next calls. `max_rows` sizes the result, and by default fits any routing;
        rows beyond it are dropped, their tokens combine to NaN, and `reply` raises. Without a `micro_batch`, any that
        is ready is taken; calls that name different ones may run on different streams at once.
        """
        server, inbox = self._as_server("receive"), self._terms.inbox
        if max_rows is None:
            max_rows = inbox.workers * inbox.capacity * inbox.slots
        rows, offsets, origins, layer, *scales = token_receive(
            server.name, max_rows, micro_batch, self.hidden, server.experts, self._terms.wire_dtype, self.device
        )
        return ExpertBatch(rows, scales[0] if scales else None, offsets, layer, origins)

    def reply(self, y: torch.Tensor, batch: ExpertBatch) -> None:
        """Return `y` (`[max_rows, hidden]`, in `dtype`), the experts' result for each row of `batch`.

        It waits for nobody. Each batch takes one reply, in any order.
        """
        name = self._as_server("reply").name
        if not isinstance(batch, ExpertBatch):
            raise TypeError(f"the call is reply(y, batch), with receive's ExpertBatch, got {type(batch).__name__}")
        token_reply(name, y, batch.offsets, batch.origins)

    @untraced
    def close(self) -> None:
        """Free the window, waiting for no peer. An attention rank tells the FFN ranks, which stop waiting for it."""
        if not self._window.closed:
            if role := self._worker or self._server:
                role.close()
            self._links.clear()
            self._window.close()

    def __enter__(self) -> Self:
        return self

    @untraced
    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is not None and self._server is not None and not (self._window.closed or self._window.buffer.closed):
            self._window.buffer.abandon()  # or the workers would wait out their timeout
        self.close()

    def _as_worker(self, call: str) -> Worker:
        if self._worker is None:
            raise self._wrong_role(call, "attention", self.attention_ranks)
        return self._worker

    def _as_server(self, call: str) -> Server:
        if self._server is None:
            raise self._wrong_role(call, "FFN", self.ffn_ranks)
        return self._server

    def _wrong_role(self, call: str, role: str, ranks: list[int]) -> ValueError:
        return ValueError(f"{call} is for the {role} ranks {ranks}, and this is rank {self._window.buffer.rank}")
