"""The streaming all-gather: alone, under a matmul, or under a kernel of the caller's."""

import contextlib
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import torch

from ..runtime.checks import check_tensor
from ..sparse.quantize import as_rows
from ..symmetric import Collective, Group
from .entry import entry
from .gather_launch import as_stream, gather_product, gather_shards, plan_call
from .operands import Matmul, Mode, Weight, check_operands, flat_weight
from .refusals import Refusable
from .stream import Stream
from .stream_plan import DTYPES, Streaming


class FlatStreaming(NamedTuple):
    route: str = "push"
    chunk_tiles: int | None = None
    senders: int | None = None

    def built(self) -> Streaming:
        return Streaming(*self)  # type: ignore[arg-type]


_DEFAULT = FlatStreaming()


def all_gather(
    x: torch.Tensor,
    group: Group | str | None = None,
    *,
    streaming: Streaming | None = None,
    timeout: float | None = None,
) -> torch.Tensor:
    """Every rank's `x` `[m, ...]`, bit for bit and in rank order: `[ranks * m, ...]`.

    `x` is float, integer or bool, and has one shape and dtype on all ranks. `all_gather_matmul` describes the rest.
    """
    with Refusable(group):
        options = _flat(streaming)
    return _gather(group, timeout, x, *options)


class _Options(TypedDict, total=False):
    bias: torch.Tensor | None
    x_scale: torch.Tensor | None
    w_scale: torch.Tensor | None
    out_dtype: torch.dtype | None
    streaming: Streaming | None
    mode: Mode
    timeout: float | None


@overload
def all_gather_matmul(
    x: torch.Tensor,
    weight: Weight,
    group: Group | str | None = None,
    *,
    return_gathered: Literal[False] = False,
    **options: Unpack[_Options],
) -> torch.Tensor: ...


@overload
def all_gather_matmul(
    x: torch.Tensor,
    weight: Weight,
    group: Group | str | None = None,
    *,
    return_gathered: Literal[True],
    **options: Unpack[_Options],
) -> tuple[torch.Tensor, torch.Tensor]: ...


def all_gather_matmul(
    x: torch.Tensor,
    weight: Weight,
    group: Group | str | None = None,
    *,
    bias: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    w_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_gathered: bool = False,
    streaming: Streaming | None = None,
    mode: Mode = "fused",
    timeout: float | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`all_gather(x) @ weight.T + bias`: `[ranks * m, ..., N]`. A tile starts as soon as its rows have landed.

    Args:
        x: this rank's shard, fp16, bf16 or int8 `[m, ..., K]`, of one shape on all ranks.
        weight: `[N, K]`: a tensor of x's dtype, a `QuantizedWeight` for float x, or a `SparseWeight` for int8 x.
            Ranks may differ in N.
        group: a process group or its name; by default the default group.
        bias: float `[N]`; with int8 x also int32, added before the scales.
        x_scale: for int8 x, float `[m, ...]` or one element. It is gathered with the rows.
        w_scale: for int8 x, float `[N]` or one element.
        out_dtype: for int8 x, bf16 (the default) or fp16. Otherwise it is x's.
        return_gathered: return `(product, all_gather(x))`.
        streaming: the route, the chunk size and the sending programs.
        mode: `"serial"` communicates and then multiplies, with the same result. For timing, `"compute"` and
            `"communication"` run one of the two, and the product means nothing.
        timeout: seconds that a wait on the window may take.
    """
    with Refusable(group):
        matmul = x, *flat_weight(weight), bias, x_scale, w_scale, out_dtype
        options = bool(return_gathered), *_flat(streaming), mode
    results = gather_matmul(group, timeout, *matmul, *options)
    return results if return_gathered else results[0]


@contextlib.contextmanager
def streamed(
    x: torch.Tensor,
    group: Group | str | None = None,
    *,
    streaming: Streaming | None = None,
    timeout: float | None = None,
) -> Iterator[list[Stream]]:
    """Gather `x` `[m, K]`, float, integer or bool, under your own kernel. The group must have a window.

    Launch the kernel once for each `Stream` yielded, in order, on a 1-D grid. There is one unless the shards outgrow
    the window. `triton_ascend_port.collectives.stream` has the device functions.
    """
    with Collective(group, timeout) as call:
        check_tensor("x", x, DTYPES, ("m", "K"))
        shape, options = (x.shape[0], x.shape[1]), FlatStreaming(*_flat(streaming)).built()
        call.open(x.device)
        plan = plan_call(call, "streamed", x.dtype, False, shape, shape, options)
        yield [as_stream(call, plan, each, x, None, options, 4) for each in plan.rounds]


@entry("all_gather")
def _gather(call: Collective, x: torch.Tensor, streaming: FlatStreaming) -> torch.Tensor:
    check_tensor("x", x, DTYPES)
    if x.ndim == 0:
        raise ValueError("x must have shape [m, ...], got []; pass x[None]")
    out = x.new_empty(call.world * x.shape[0], *x.shape[1:])
    if call.open(x.device):
        gather_shards(call, x, out, streaming.built())
    return out


@entry("all_gather_matmul")
def gather_matmul(
    call: Collective, matmul: Matmul, return_gathered: bool, streaming: FlatStreaming = _DEFAULT, mode: str = "fused"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Without `return_gathered`, the second result has shape `[0]`."""
    x, operands = matmul.x, check_operands(matmul, mode)
    batch = call.world * x.shape[0], *x.shape[1:-1]
    out = x.new_empty(*batch, matmul.weight.shape[0], dtype=operands.out_dtype)
    gathered = x.new_empty(*batch, x.shape[-1]) if return_gathered else x.new_empty(0)
    if call.open(x.device):
        rows = as_rows(gathered) if return_gathered else None
        gather_product(call, operands, as_rows(out), rows, streaming.built(), mode)
    return out, gathered


def _flat(streaming: Streaming | None) -> tuple:
    if streaming is None:
        return _DEFAULT
    if not isinstance(streaming, Streaming):
        raise TypeError(f"streaming must be a tap.Streaming or None, got {streaming!r}")
    return streaming.route, streaming.chunk_tiles, streaming.senders
