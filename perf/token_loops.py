"""One rank's steps of the token loop, through `TokenExchange` and through torch_npu's operators.

The first half of the ranks attend. The experts return the rows that they are given; or, given int8, ones.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from triton_ascend_port import TokenExchange, npu
from triton_ascend_port.dispatch.layout import inbox_layout, return_layout
from triton_ascend_port.dispatch.placement import even_table
from triton_ascend_port.symmetric import Group

from .cases import Run

Steps = dict[str, Run]  # by public name, in the order of a round


class Shape(NamedTuple):
    tokens: int  # on each attention rank
    int8: bool
    hidden: int = 7168
    experts: int = 256
    top_k: int = 8

    def __str__(self) -> str:
        usual = self[2:] == tuple(self._field_defaults.values())
        sizes = "" if usual else f" of {self.hidden}, top {self.top_k} of {self.experts}"
        return f"{self.tokens} tokens{sizes}, {'int8' if self.int8 else 'bf16'}"


class Tokens(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def tokens_of(shape: Shape, worker: int, device: torch.device) -> Tokens:
    random = torch.Generator().manual_seed(worker)
    x = torch.randn(shape.tokens, shape.hidden, generator=random).to(device, torch.bfloat16)
    weights, ids = torch.rand(shape.tokens, shape.experts, generator=random).topk(shape.top_k)
    return Tokens(x, ids.to(device), weights.to(device))


def ones_for(shape: Shape, group: Group, device: torch.device) -> torch.Tensor:
    return torch.ones(group.size() // 2 * shape.tokens * shape.top_k, shape.hidden, dtype=torch.bfloat16, device=device)


def exchange_for(shape: Shape, group: Group, device: torch.device) -> TokenExchange:
    ranks, half = range(group.size()), group.size() // 2
    sizes: Any = {"hidden": shape.hidden, "capacity": shape.tokens, "experts": shape.experts, "top_k": shape.top_k}
    return TokenExchange(group, ranks[:half], ranks[half:], int8=shape.int8, device=device, **sizes)


def native_steps(shape: Shape, group: Group, exchange: TokenExchange) -> Steps:
    if exchange.worker is not None:
        x, ids, weights = tokens_of(shape, exchange.worker, exchange.device)
        return {
            "TokenExchange.dispatch": lambda: exchange.dispatch(x, ids),
            "TokenExchange.combine": lambda: exchange.combine(weights),
        }
    ones, latest = ones_for(shape, group, exchange.device), SimpleNamespace()

    def receive() -> None:
        latest.batch = exchange.receive()

    def reply() -> Any:
        exchange.reply(ones if shape.int8 else latest.batch.rows, latest.batch)
        return vars(latest).pop("batch")

    return {"TokenExchange.receive": receive, "TokenExchange.reply": reply}


def npu_steps(shape: Shape, group: Group, device: torch.device, schedulers: bool = False) -> Steps:
    """With `schedulers` the waits are calls of their own, rather than `need_schedule=1`."""
    (tokens, int8, hidden, experts, top_k), rank, world = shape, group.rank(), group.size()
    workers, waits = world // 2, int(not schedulers)
    attends, pitch, itemsize = rank < workers, hidden + 128 * int8, 1 if int8 else 2
    returns, inbox = [1, tokens, top_k, hidden], [workers, 1, tokens, top_k, pitch]
    nbytes = max(return_layout(*returns).nbytes, inbox_layout(*inbox, itemsize).nbytes)
    address, role = npu.open_window(group, nbytes, device=device).data_ptr(), "attention" if attends else "ffn"
    context: Any = npu._afd.create_schedule_context_holder(
        int(attends), workers, 1, tokens, top_k, experts, pitch * itemsize, 2 * hidden,
        **{f"{role}_window": address, f"{role}_window_size": nbytes},
    ).get_schedule_context_tensor()  # fmt: skip

    if attends:
        x, ids, weights = tokens_of(shape, rank, device)
        session, zero = (torch.tensor([value], dtype=torch.int32, device=device) for value in (rank, 0))
        table = even_table(experts, 0, range(workers, world))[None].to(device, torch.int32)
        sent: Any = x[None], session, zero, zero, ids[None].int(), table, group, world
        shapes: Any = [workers, 1, 2 + tokens * top_k], inbox, returns[:3], experts
        steps: Steps = {
            "npu_attention_to_ffn": lambda: npu.npu_attention_to_ffn(
                *sent, *shapes, quant_mode=2 * int8, ffn_start_rank_id=workers
            ),
            "attention_worker_scheduler_": lambda: npu.attention_worker_scheduler_(context),
            "npu_attention_worker_combine": lambda: npu.npu_attention_worker_combine(
                context, weights, zero, hidden, token_dtype=1, need_schedule=waits
            )[0],
        }
    else:
        ones, latest, held = ones_for(shape, group, device), SimpleNamespace(), -(-experts // (world - workers))
        most, slots = [workers, tokens, top_k, hidden], returns[:3]

        def batch() -> None:
            latest.batch = npu.npu_ffn_worker_batching(context, held, most, token_dtype=1 + int8, need_schedule=waits)

        def give_back() -> None:
            y, _, sessions, micro_batches, token_ids, offsets, _, count = vars(latest).pop("batch")
            origins = sessions, micro_batches, token_ids, offsets
            npu.npu_ffn_to_attention(ones if int8 else y, *origins, count, group, world, slots, returns)

        steps = {
            "ffn_worker_scheduler_": lambda: npu.ffn_worker_scheduler_(context, sync_group_size=workers),
            "npu_ffn_worker_batching": batch,
            "npu_ffn_to_attention": give_back,
        }
    return {name: step for name, step in steps.items() if schedulers or "scheduler" not in name}


def whole_round(steps: Steps) -> Run:
    """It returns what the last step does."""
    *earlier, last = steps.values()

    def run() -> Any:
        for step in earlier:
            step()
        return last()

    return run
