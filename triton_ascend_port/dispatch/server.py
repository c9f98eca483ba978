"""An FFN rank's side of a `TokenExchange`: its state, and the operators `token_receive` and `token_reply`."""

import weakref

import torch
from torch import Tensor

from ..runtime import raise_reported
from ..runtime.checks import check_int, check_tensor
from ..runtime.operators import register
from ..runtime.script import Script
from ..symmetric.device import NOTES
from .batch import batch_rows
from .claim import Receiver, claim_rule
from .idling import Lookout
from .names import give_name, named
from .reply import return_rows
from .sorting import Keys
from .terms import Terms
from .turns import MicroBatchTurns
from .window import Window


class Server:
    def __init__(self, window: Window, terms: Terms, experts: int) -> None:
        inbox, buffer = terms.inbox, window.buffer
        self.window, self.terms, self.experts = window, terms, experts
        self.turns = MicroBatchTurns(window.device, terms.micro_batches)
        # A batch is known by the memory of its origins, which stays the same in and out of compiled graphs.
        self.owed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        info = buffer.local[: 4 * inbox.workers * inbox.micro_batches * inbox.record].view(torch.int32).zero_()
        notes = buffer.control(buffer.rank)[NOTES.value :].view(torch.int16)
        notes[: inbox.workers] = window.tensor([rank + 1 for rank in terms.attention_ranks], torch.int16)
        self.worker_ranks = window.tensor(terms.attention_ranks)
        self.backlog = window.zeros(inbox.workers, inbox.micro_batches)
        self.receivers = [
            Receiver(window.zeros(inbox.workers), window.zeros(2), self.backlog, None) for _ in self.turns.each
        ]
        self.group = inbox.workers if terms.synchronous else 1
        ready = info.view(inbox.workers, inbox.micro_batches, inbox.record)[..., 0]
        self.lookout = Lookout(buffer, ready, self.group, terms.attention_ranks)
        self.name = give_name("TokenExchange", self)

    def wait_for_work(self, limit: float) -> bool:
        with self.turns:
            backlog = bool(self.backlog.cpu().any())
        return self.lookout.wait(backlog, limit)

    def close(self) -> None:
        del self.lookout  # its view would keep the window mapped


def _fake_receive(
    exchange: str,
    max_rows: int,
    micro_batch: int | None,
    hidden: int,
    experts: int,
    dtype: torch.dtype,
    device: torch.device,
) -> list[Tensor]:
    rows = torch.empty(max_rows, hidden, dtype=dtype, device=device)
    integers = [rows.new_empty(shape, dtype=torch.int32) for shape in (experts + 1, (4, max_rows), 1)]
    return [rows, *integers, *[rows.new_empty(max_rows, dtype=torch.float32)] * (dtype == torch.int8)]


@register("token_receive", fake=_fake_receive, ordered=True, capturable=False)
def token_receive(
    exchange: str,
    max_rows: int,
    micro_batch: int | None,
    hidden: int,
    experts: int,
    dtype: torch.dtype,
    device: torch.device,
) -> list[Tensor]:
    """`TokenExchange.receive`: rows, offsets, origins, the layer, and for int8 the scales.

    The last four arguments describe this rank's batches, so that a cached graph cannot be taken for another's.
    """
    server: Server = named(exchange)
    window = server.window
    if micro_batch is not None:
        micro_batch = check_int("micro_batch", micro_batch, 0, server.terms.micro_batches - 1)
    script = window.script(_write_receive, (), (), exchange, max_rows, micro_batch, (hidden, experts, dtype, device))
    with server.turns if micro_batch is None else server.turns.each[micro_batch]:
        results = script.run((), device)
    window.buffer.check()
    server.owed.add(results[2].untyped_storage())
    return results


def _write_receive(script: Script, exchange: str, max_rows: int, micro_batch: int | None, form: tuple) -> None:
    server: Server = named(exchange)
    terms, only = server.terms, -1 if micro_batch is None else micro_batch
    if form != (wanted := (terms.hidden, server.experts, terms.wire_dtype, server.window.device)):
        raise ValueError(f"hidden, experts, dtype and device must be {wanted}, got {form}")
    batch_rows(
        script, server.window, terms.inbox, server.receivers[only],
        claim_rule(terms.inbox, server.group, one_micro_batch=only >= 0), Keys(server.experts, 0, upstream=False),
        only, check_int("max_rows", max_rows, 0, 1 << 28), terms.hidden, terms.wire_dtype,
    )  # fmt: skip


@register("token_reply", fake=lambda *_: None, ordered=True, capturable=False)
def token_reply(exchange: str, y: Tensor, offsets: Tensor, origins: Tensor) -> None:
    """`TokenExchange.reply`."""
    server: Server = named(exchange)
    window, tensors = server.window, (y, offsets, origins)
    script = window.script(_write_reply, ("y", "batch.offsets", "batch.origins"), tensors, exchange)
    try:
        server.owed.remove(origins.untyped_storage())  # of two threads, one succeeds
    except KeyError:
        raise RuntimeError(
            "batch has been replied to already, came from another exchange, or has a copy of receive's origins"
        ) from None
    script.run(tensors, window.device)
    window.buffer.check()
    raise_reported(window.device, deferred=True)


def _write_reply(script: Script, y: Tensor, offsets: Tensor, origins: Tensor, exchange: str) -> None:
    server: Server = named(exchange)
    check_tensor("batch.offsets", offsets, (torch.int32,), (server.experts + 1,))
    check_tensor("batch.origins", origins, (torch.int32,), (4, "max_rows"))
    server.terms.check_rows("y", y, origins.shape[1])
    ranks = script.keep(server.worker_ranks)
    return_rows(script, server.window, server.terms.returns, y, origins.unbind(), offsets[-1:], ranks)
