"""`fused_attention`: unpacks its option objects and hands over to the flat entry point."""

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

from torch import Tensor

from ..runtime.checks import check_int, check_tensor
from ..runtime.operators import watched
from .calls import FlatCall, Lists, run_call
from .operands import MAX_TOKENS, Operands, Options
from .options import EmptyRows, Lengths, Mask, OutputQuantization, Quantized, SharedPrefix, unpack_quantized
from .registered import run_as_operator
from .schedule import AttentionSchedule, tables_behind

Keys = Tensor | Quantized | Sequence[Tensor]

TALL_ROWS = 128  # longer queries get the same tiles

_DEFAULTS: dict[type, Any] = {kind: kind() for kind in (Lengths, Mask, SharedPrefix, EmptyRows)}


@overload
def fused_attention(
    q: Tensor | Quantized, k: Keys, v: Keys, *, return_lse: Literal[False] = ..., **options: Any
) -> Tensor: ...


@overload
def fused_attention(
    q: Tensor | Quantized, k: Keys, v: Keys, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...


def fused_attention(  # type: ignore[misc]
    q: Tensor | Quantized,
    k: Keys,
    v: Keys,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    lengths: Lengths | AttentionSchedule | None = None,
    page_table: Tensor | None = None,
    mask: Tensor | Mask | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    rope: tuple[Tensor, Tensor | Sequence[Tensor]] | None = None,
    prefix: SharedPrefix | None = None,
    probability_scale: Tensor | None = None,
    quantize_out: OutputQuantization | None = None,
    empty_rows: EmptyRows | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * q @ k.T + bias) @ v` for inference: prefill, decode, or both in one batch.

    Any strides work, so another layout is a transposed view. Nothing is copied and the host never waits.

    Args:
        q: `[batch, seq, heads, dim]`, or packed `[tokens, heads, dim]` with `lengths.query_starts`.
            fp16, bf16, fp32, or `Quantized`.
        k, v: `[batch, keys, kv_heads, dim]`; `[pages, page_size, kv_heads, dim]` with a `page_table`;
            `[tokens, kv_heads, dim]` with `lengths.kv_starts`; or a list of one `[keys, kv_heads, dim]` for each
            sequence. In the first two, `dim` may be split into two axes. In `q`'s dtype, or `Quantized`. `v` may have
            a head size of its own; both go up to 576. A `v` that is `k`, or its first channels, is loaded once.
        causal: a query sees no key after its own. The last query lines up with the last key.
        window: `(left, right)` keys visible on either side of the query's own. None or -1 is unbounded.
        scale: by default `1 / sqrt(dim)`, the rope channels included.
        softcap: replaces each scaled product `s` with `softcap * tanh(s / softcap)`, before the bias.
        lengths: of ragged sequences; an `AttentionSchedule` also reuses their schedule across layers.
        page_table: `[batch, pages]` int32 or int64. Entries past a sequence's length are never read.
        mask: bool `[batch or 1, heads or 1, queries or 1, keys]` or its last axes, True to attend; or a `Mask`.
        bias: float, shaped like a mask.
        sinks: `[heads]` float logits that join each softmax and have no value.
        rope: `(q_rope, k_rope)`, shaped like `q` and `k`: more channels for the product, as in MLA. Nothing is rotated.
        prefix: keys and values that precede every sequence's own.
        probability_scale: one float. The unnormalised probabilities are multiplied by it and rounded to int8, as in
            all-int8 attention; `v`'s scale must undo the factor.
        quantize_out: store the output in 8 bits.
        empty_rows: what to write for a row that sees no key, if not 0 and -inf.
        out: where to write the output, which has `q`'s shape but `v`'s head size. Any float dtype.
        lse: where to write the log-sum-exp: fp32 `[batch, heads, seq]`, or `[heads, tokens]` when packed.
        return_lse: return `(out, lse)` instead of `out`.

    Raises:
        DeviceValueError: a length or a page number on the device was out of range. Its rows are NaN or unwritten.
            On a GPU a later call raises it, or `check()`.
    """
    handle = None
    if isinstance(lengths, AttentionSchedule):
        handle, lengths = lengths._handle, lengths._lengths
    call = flatten(
        q, k, v, causal, window, scale, softcap, lengths, page_table, mask, bias, sinks, rope, prefix,
        probability_scale, quantize_out, empty_rows, out, lse, return_lse,
    )  # fmt: skip
    if watched(*call.operands, *(call.lists or ())):
        out, lse = run_as_operator(call, handle)
    else:
        out, lse = run_call(call, None if handle is None else tables_behind(handle))
    return (out, lse) if return_lse and lse is not None else out


def flatten(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    window: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    lengths: Any = None,
    page_table: Tensor | None = None,
    mask: Any = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    rope: Any = None,
    prefix: Any = None,
    probability_scale: Tensor | None = None,
    quantize_out: OutputQuantization | None = None,
    empty_rows: Any = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    ends_only: bool = False,
) -> FlatCall:
    """Unpack the option objects among `fused_attention`'s arguments. torch.compile traces this."""
    lengths = _option("lengths", lengths, Lengths)
    mask = Mask(mask) if isinstance(mask, Tensor) else _option("mask", mask, Mask)
    prefix, empty_rows = _option("prefix", prefix, SharedPrefix), _option("empty_rows", empty_rows, EmptyRows)
    if quantize_out is not None:
        check_tensor("quantize_out.scale", _option("quantize_out", quantize_out, OutputQuantization).scale)
    if rope is not None and (not isinstance(rope, tuple | list) or len(rope) != 2):
        raise TypeError(f"rope must be a pair (q_rope, k_rope), got {type(rope).__name__}")
    if softcap is not None and not 0 <= softcap < math.inf:
        raise ValueError(f"softcap must be positive, or 0 or None for no cap, got {softcap}")
    if scale is not None and not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, got {scale}")
    if prefix.length is not None and prefix.key is None and prefix.pages is None:
        raise ValueError("prefix.length needs prefix.key and prefix.value, or prefix.pages")
    if mask.tree and mask.flags is None:
        raise ValueError("mask.tree needs mask.flags")
    q, q_scale, q_offset, q_by_position = unpack_quantized(q)
    if q_offset is not None or q_by_position:
        raise ValueError("a quantised q takes a scale only, not an offset or by_position")
    k, k_scale, k_offset, k_by_position = unpack_quantized(k)
    v, v_scale, v_offset, v_by_position = unpack_quantized(v)
    q_rope, k_rope = rope or (None, None)
    lists = None
    if not (isinstance(k, Tensor) and isinstance(v, Tensor) and (k_rope is None or isinstance(k_rope, Tensor))):
        k, k_list = _listed("k", k, k_scale, k_by_position)
        v, v_list = _listed("v", v, v_scale, v_by_position)
        k_rope, k_rope_list = (None, []) if k_rope is None else _listed("k_rope", k_rope, None, False)
        lists = Lists(k_list, v_list, k_rope_list)
    check_tensor("q", q)

    on_device = isinstance(prefix.length, Tensor)
    operands = Operands._make((
        q, k, v, out, lse, q_scale, k_scale, k_offset, v_scale, v_offset, q_rope, k_rope, page_table, *lengths[:6],
        prefix.key, prefix.value, prefix.length if on_device else None, prefix.pages,
        mask.flags, bias, sinks, probability_scale, *(quantize_out or (None, None))[:2], None, None,
    ))  # fmt: skip
    hint = lengths.max_query_len
    options = Options(
        None if scale is None else float(scale),
        float(softcap) if softcap else None,
        *_band(causal, window, mask.band),
        bool(mask.top_left),
        bool(mask.hides),
        bool(mask.tree),
        bool(k_by_position),
        bool(v_by_position),
        None if hint is None else min(check_int("max_query_len", hint), TALL_ROWS),
        None if on_device or prefix.length is None else check_int("prefix.length", prefix.length),
        None if quantize_out is None else quantize_out.dtype,
        bool(return_lse),
        float(empty_rows.lse),
        float(empty_rows.lse if empty_rows.keyless_lse is None else empty_rows.keyless_lse),
        bool(empty_rows.keyless_offset),
        ends_only,
    )
    return FlatCall(operands, options, lists)


def _option[Option](name: str, value: object, kind: type[Option]) -> Option:
    if value is None:
        return _DEFAULTS[kind]
    if not isinstance(value, kind):
        example = ", such as Lengths(kv_lens=...)" if kind is Lengths else ""
        raise TypeError(f"{name} must be a triton_ascend_port.{kind.__name__}{example}, got {type(value).__name__}")
    return value


def _listed(name: str, data: Any, scale: Tensor | None, by_position: bool) -> tuple[Tensor, list[Tensor]]:
    """A cache and no list, or the first tensor of a list and that list."""
    if not isinstance(data, list | tuple):
        check_tensor(name, data)
        return data, []
    if not data:
        raise ValueError(f"{name} is an empty list")
    for index, tensor in enumerate(data):
        check_tensor(
            f"{name}[{index}], in a list of one tensor for each sequence,", tensor, shape=("keys", "kv_heads", "dim")
        )
    if isinstance(scale, Tensor) and scale.ndim > 2 and not by_position:
        raise ValueError(f"{name} is a list, so a scale for each token must be by_position")
    return data[0], list(data)


def _band(causal: bool, window: Any, band: Any) -> tuple[int | None, int | None]:
    """The places, counted from the diagonal, that `causal`, `window` and a mask's band all leave visible."""
    if window is None and band == (None, None):
        return None, 0 if causal else None
    firsts, lasts = [], [0] if causal else []
    for name, pair in (("window", window), ("mask.band", band)):
        if pair is not None and (not isinstance(pair, tuple | list) or len(pair) != 2):
            raise TypeError(
                f"{name} must be a pair, such as (4095, 0) for a query's own key and 4095 more; got {pair!r}"
            )
    if window is not None:
        left, right = (-1 if side is None else check_int("window", side, -1) for side in window)
        firsts += [-left] * (left >= 0)
        lasts += [right] * (right >= 0)
    for bounds, side in zip((firsts, lasts), band, strict=True):
        if side is not None:
            bounds.append(check_int("mask.band", side, -(2**63)))
    first, last = max(firsts, default=-MAX_TOKENS), min(lasts, default=MAX_TOKENS)
    return (
        None if first <= -MAX_TOKENS else min(first, MAX_TOKENS),
        None if last >= MAX_TOKENS else max(last, -MAX_TOKENS),
    )
