"""An attention rank's side of a `TokenExchange`: its state, and the operators `token_dispatch` and `token_combine`."""

import contextlib

import torch
from torch import Tensor

from ..runtime import launches_run, preload, raise_reported
from ..runtime.checks import FLOATS, INDICES, check_int, check_tensor
from ..runtime.operators import register
from ..runtime.script import Script
from ..symmetric import CommunicationError
from .closing import announce_closing
from .combine import combine_rows
from .names import give_name, named
from .routing import count_layers
from .send import Sender, SendOptions, send_tokens
from .terms import Terms
from .turns import MicroBatchTurns
from .window import Window


class Worker:
    def __init__(self, window: Window, terms: Terms, index: int) -> None:
        self.window, self.terms, self.index = window, terms, index
        self.turns = MicroBatchTurns(window.device, terms.micro_batches)
        self.in_flight: list[int | None] = [None] * terms.micro_batches  # each micro-batch's tokens
        window.buffer.local[: 2 * terms.returns.data_at].zero_()
        self.sender = Sender.create(window, terms.micro_batches, terms.capacity, terms.inbox.slots)
        self.ffn_ranks, self.table = window.tensor(terms.ffn_ranks), window.tensor(terms.placement.table_for(index))
        if window.device.type == "cuda" and launches_run():
            with torch.cuda.device(window.device), preload():  # loading can wait for the device, and closing must not
                announce_closing(window, terms.inbox, self.ffn_ranks, index)
        self.name = give_name("TokenExchange", self)

    def close(self) -> None:
        if not self.window.buffer.closed:
            with contextlib.suppress(CommunicationError), self.turns:
                announce_closing(self.window, self.terms.inbox, self.ffn_ranks, self.index)


@register("token_dispatch", fake=lambda *_: None, ordered=True, capturable=False)
def token_dispatch(
    exchange: str,
    x: Tensor,
    expert_ids: Tensor,
    active: Tensor | None,
    smoothing: Tensor | None,
    device_layer: Tensor | None,
    layer: int,
    micro_batch: int,
) -> None:
    """`TokenExchange.dispatch`. A `device_layer` takes the place of `layer`."""
    worker: Worker = named(exchange)
    window, tensors = worker.window, (x, expert_ids, active, smoothing, device_layer)
    script = window.script(
        _write_dispatch, ("x", "expert_ids", "active", "smoothing", "layer"), tensors, exchange, numbers=2
    )
    micro_batch = check_int("micro_batch", micro_batch, 0, worker.terms.micro_batches - 1)
    layer = check_int("layer", layer, 0, count_layers(worker.table, smoothing) - 1)
    with worker.turns.each[micro_batch]:
        if worker.in_flight[micro_batch] is not None:
            raise RuntimeError(f"micro-batch {micro_batch} is in flight: combine it before dispatching it again")
        script.run(tensors, window.device, (micro_batch, layer))
        worker.in_flight[micro_batch] = x.shape[0]
    window.buffer.check()
    raise_reported(window.device)


def _write_dispatch(
    script: Script,
    x: Tensor,
    expert_ids: Tensor,
    active: Tensor | None,
    smoothing: Tensor | None,
    device_layer: Tensor | None,
    exchange: str,
) -> None:
    worker: Worker = named(exchange)
    terms = worker.terms
    terms.check_rows("x", x, "tokens")
    if (tokens := x.shape[0]) > terms.capacity:
        raise ValueError(f"x has {tokens} tokens, but this exchange was made with a capacity of {terms.capacity}")
    check_tensor("expert_ids", expert_ids, INDICES, (tokens, terms.top_k))
    if active is not None:
        check_tensor("active", active, (torch.bool,), (tokens,))
    if smoothing is not None:
        if not terms.int8:
            raise ValueError("smoothing applies to int8 rows: make the exchange with int8=True")
        shape = terms.experts + terms.shared_experts, terms.hidden
        check_tensor("smoothing", smoothing, (torch.float32,), ("layers", *shape) if smoothing.ndim == 3 else shape)
    if device_layer is not None:
        check_tensor("layer", device_layer, (torch.int32,), (1,))

    options, (micro_batch, layer) = SendOptions(terms.experts, terms.int8, terms.synchronous, False), script.numbers
    send_tokens(
        script, worker.window, terms.inbox, worker.sender, options, worker.ffn_ranks, script.keep(worker.table),
        x, expert_ids, active, smoothing, worker.index, micro_batch, layer if device_layer is None else device_layer,
    )  # fmt: skip


def _fake_combine(
    exchange: str, weights: Tensor, link: Tensor | None, micro_batch: int, hidden: int, dtype: torch.dtype
) -> Tensor:
    return weights.new_empty((*weights.shape[:1], hidden), dtype=dtype)


@register("token_combine", fake=_fake_combine, ordered=True, capturable=False)
def token_combine(
    exchange: str, weights: Tensor, link: Tensor | None, micro_batch: int, hidden: int, dtype: torch.dtype
) -> Tensor:
    """`TokenExchange.combine`. The last two are the exchange's, and `link` is for autograd alone (`gradients.py`)."""
    worker: Worker = named(exchange)
    window = worker.window
    micro_batch = check_int("micro_batch", micro_batch, 0, worker.terms.micro_batches - 1)
    with worker.turns.each[micro_batch]:
        if (tokens := worker.in_flight[micro_batch]) is None:
            window.buffer.check()
            raise RuntimeError(f"micro-batch {micro_batch} is not in flight: dispatch it before combining it")
        script = window.script(_write_combine, ("weights",), (weights,), exchange, tokens, hidden, dtype, numbers=1)
        [out] = script.run((weights,), window.device, (micro_batch,))
        worker.in_flight[micro_batch] = None
    window.buffer.check()
    return out


def _write_combine(
    script: Script, weights: Tensor, exchange: str, tokens: int, hidden: int, dtype: torch.dtype
) -> None:
    worker: Worker = named(exchange)
    terms = worker.terms
    if (hidden, dtype) != (terms.hidden, terms.dtype):
        raise ValueError(f"hidden and dtype must be {terms.hidden} and {terms.dtype}, got {hidden} and {dtype}")
    check_tensor("weights", weights, FLOATS)
    gated = weights.shape[-1:] == (terms.returns.slots,) and weights.shape != (terms.top_k, tokens)  # or transposed
    check_tensor("weights", weights, shape=(tokens, terms.returns.slots if gated else terms.top_k))
    out = script.scratch(tokens, hidden, dtype=dtype)
    combine_rows(script, worker.window, terms.returns, worker.sender, weights, out, script.numbers[0])
