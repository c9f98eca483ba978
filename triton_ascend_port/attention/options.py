"""The small objects in which related options of `fused_attention` travel together."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Lengths(NamedTuple):
    """How long each sequence is. Tensors are int32 or int64 on the inputs' device, and only kernels read them.

    Attributes:
        query_starts: `[batch + 1]`, cumulative with a leading 0, for a packed `q` of `[tokens, heads, dim]`.
            Tokens past the last entry are padding.
        kv_lens: `[batch]` keys in each sequence, not counting a shared prefix. Required with a page table.
        kv_starts: `[batch + 1]`, cumulative with a leading 0, for packed `k` and `v`.
        query_lens: `[batch]` real queries in a `q` of `[batch, seq, heads, dim]`. The other rows are padding.
        query_padding, kv_padding: one element. Makes the tokens of every sequence *end* this many rows before the
            last one, instead of starting at row 0. A sequence that does not fit is empty.
        max_query_len: a hint for a packed `q`: a small one saves the launch at the prefill tile height.
            Results are right even if it is wrong.
    """

    query_starts: Tensor | None = None
    kv_lens: Tensor | None = None
    kv_starts: Tensor | None = None
    query_lens: Tensor | None = None
    query_padding: Tensor | None = None
    kv_padding: Tensor | None = None
    max_query_len: int | None = None


class Quantized(NamedTuple):
    """A tensor whose real values are `(data + offset) * scale`.

    Attributes:
        data: int8 or float8; for keys and values also int32 holding eight signed int4 each, lowest nibble first.
        scale: float, broadcast against the real tensor. For keys and values it is one of: a single value;
            `[heads, 1]`; `[heads, dim]`; or one per token, such as `[pages, page_size, heads or 1, 1]`.
            For queries its last size is 1.
        offset: optional, shaped like `scale`. Not for queries.
        by_position: the scale is `[batch, positions, heads or 1, 1]`, indexed like a mask's columns wherever the
            token is stored.
    """

    data: Tensor | Sequence[Tensor]
    scale: Tensor
    offset: Tensor | None = None
    by_position: bool = False


def unpack_quantized(tensor: Any) -> tuple[Any, Tensor | None, Tensor | None, bool]:
    return tensor if isinstance(tensor, Quantized) else (tensor, None, None, False)


class Mask(NamedTuple):
    """Visibility that `causal`, `window` and a plain mask tensor cannot express. All that are given apply.

    Attributes:
        flags: bool, int8 or uint8, `[batch or 1, heads or 1, queries, keys]` or its last axes. It may be larger.
        hides: a set flag means hidden, not visible.
        tree: `flags` covers only each sequence's last keys, one for each query, and earlier keys are visible. It is
            `[batch, queries, queries]`, or for a packed `q` also flat: each sequence's square in turn.
        band: `(first, last)`: a query sees the keys from `first` to `last` places after its diagonal, so
            `(-3, 0)` is itself and three before it. None is unbounded.
        top_left: the diagonal starts at the first key instead of ending at the last, also for `causal` and `window`.
    """

    flags: Tensor | None = None
    hides: bool = False
    tree: bool = False
    band: tuple[int | None, int | None] = (None, None)
    top_left: bool = False


class SharedPrefix(NamedTuple):
    """Keys that precede every sequence's own, and are read once for the whole batch. They use `k`'s and `v`'s scales.

    Attributes:
        key, value: `[tokens, kv_heads, dim]`, stored as `k` and `v` are.
        length: how many tokens count, as an int or a one-element tensor on the device. By default, all.
        pages: instead of `key` and `value`, the `[n]` pages of the paged cache that hold the prefix.
    """

    key: Tensor | None = None
    value: Tensor | None = None
    length: Tensor | int | None = None
    pages: Tensor | None = None


class OutputQuantization(NamedTuple):
    """Store `out * scale + offset`, rounded and saturated, as int8 or float8. Both broadcast to `[heads, dim]`."""

    scale: Tensor
    offset: Tensor | None = None
    dtype: torch.dtype = torch.int8


class EmptyRows(NamedTuple):
    """What is written for a row that sees no key, beside its output of zero.

    Attributes:
        lse: its log-sum-exp, even when there is a sink.
        keyless_lse: the same for a real query whose sequence has no keys at all. By default, `lse`.
        keyless_offset: whether such a query's quantised output gets the offset. Padding never does.
    """

    lse: float = -math.inf
    keyless_lse: float | None = None
    keyless_offset: bool = True
