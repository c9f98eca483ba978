"""Translates one call of Ascend's fused inference attention into `fused_attention`'s arguments."""

import itertools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from ..attention import EmptyRows, Lengths, Mask, OutputQuantization, Quantized, SharedPrefix
from ..attention.api import flatten
from ..attention.calls import FlatCall, upload
from ..attention.operands import FLAGS
from ..attention.storage import BYTES, head_size
from ..runtime.checks import FLOATS, HALF_FLOATS, INDICES, check_dtype, check_int, check_tensor
from .attention_layouts import LAYOUTS, PACKED, native, one_sequence, paged, shape_in, shared_prefix
from .attention_names import in_version_terms
from .attention_scales import output_factors, quantized_cache, query_scale, single_scale

_PAIRS = (
    ("query_rope", "key_rope"),
    ("key_shared_prefix", "value_shared_prefix"),
    ("key_antiquant_scale", "value_antiquant_scale"),
    ("key_antiquant_offset", "value_antiquant_offset"),
)
_NEEDS = (
    *_PAIRS,
    *(pair[::-1] for pair in _PAIRS),
    ("key_antiquant_offset", "key_antiquant_scale"),
    ("antiquant_offset", "antiquant_scale"),
    ("quant_offset2", "quant_scale2"),
    ("block_table", "actual_seq_lengths_kv"),
    ("kv_padding_size", "actual_seq_lengths_kv"),
    ("actual_shared_prefix_len", "key_shared_prefix"),
)
_ALL_INT8 = ("dequant_scale1", "quant_scale1", "dequant_scale2")
_KEYLESS_DECODE_LSE = -3.4e38


class Call:
    def __init__(self, arguments: dict[str, Any], names: dict[str, str]) -> None:
        self._arguments, self._names = arguments, names
        self.uploads: list[Tensor] = []
        self._host_lengths: dict[str, list[int]] = {}
        for name in ("actual_seq_lengths", "actual_seq_lengths_kv", "actual_shared_prefix_len"):
            if isinstance(self[name], list | tuple) and not self[name]:
                arguments[self.name(name)] = None
        if self["input_layout"] not in LAYOUTS:
            raise ValueError(f"input_layout must be one of {', '.join(LAYOUTS)}; got {self['input_layout']!r}")
        self._layout, self._out_layout = LAYOUTS[self["input_layout"]]
        self._packed = self._layout in PACKED
        self._heads = self._int("num_heads", 1)
        self._kv_heads = self._int("num_key_value_heads", 0) or self._heads
        if self._heads % self._kv_heads:
            name = self.name("num_heads")
            raise ValueError(f"{name} ({self._heads}) must be a multiple of num_key_value_heads ({self._kv_heads})")
        self._int("inner_precise", 0, 3)
        for name, needed in _NEEDS:
            if self[name] is not None:
                self._require(needed, self.name(name))
        check_stated_dtypes(arguments)
        check_tensor("query", self["query"], (*HALF_FLOATS, *BYTES))
        self._q = native("query", self["query"], self._layout, self._heads)
        self._batch, self._rows = self._q.shape[0], self._q.shape[-3]
        self._one_query = not self._packed and self._rows == 1
        self._k, self._v = self._cache("key"), self._cache("value")

    def __getitem__(self, name: str) -> Any:
        """An argument, or None if this version lacks it."""
        return self._arguments.get(self._names.get(name, name))

    def name(self, name: str) -> str:
        return self._names.get(name, name)

    def _int(self, name: str, low: int, high: int | None = None) -> int:
        return check_int(self.name(name), self[name], low, high)

    def _require(self, name: str, by: str) -> None:
        if self[name] is None:
            raise ValueError(f"{by} needs {self.name(name)}")

    def results(self, out: Tensor | None, lse: Tensor | None) -> tuple[Tensor, Tensor]:
        """The caller's two tensors, checked, or new ones."""
        q, heads, value_dim = self._q, self._heads, _head_size(self._v)
        shape, dtype = shape_in(self._out_layout, q.shape[0], self._rows, heads, value_dim), self._out_dtype()
        out = q.new_empty(shape, dtype=dtype) if out is None else out
        check_tensor("out[0]", out, [dtype], shape)
        if not self["softmax_lse_flag"]:
            return out, q.new_empty(0, dtype=torch.float32) if lse is None else lse
        shape = [self._rows, heads, 1] if self._packed else [q.shape[0], heads, self._rows, 1]
        lse = q.new_empty(shape, dtype=torch.float32) if lse is None else lse
        check_tensor("out[1]", lse, [torch.float32], shape)
        return out, lse

    def translate(self, out: Tensor, lse: Tensor) -> FlatCall | None:
        """The native call that fills the two results; or None, having filled them, if there is nothing to attend to."""
        q, k, v, heads = self._q, self._k, self._v, self._heads
        value_dim = _head_size(v)
        has_rope = self["query_rope"] is not None
        plain_layout = self["input_layout"] in ("BSH", "BSND", "BNSD")
        plain_decode = plain_layout and self._one_query and q.shape[-1] == value_dim and not has_rope

        native_lse = None
        if self["softmax_lse_flag"]:
            native_lse = lse[..., 0].T if self._packed else lse[..., 0]
        no_keys = isinstance(k, Tensor) and isinstance(v, Tensor) and k.numel() == v.numel() == 0
        if q.numel() == 0 or (no_keys and self["key_shared_prefix"] is None):
            if native_lse is not None:
                native_lse.fill_(math.inf)
            out.zero_()
            return None

        lengths = self._lengths(k, plain_decode)
        table, rope, quantize_out = self["block_table"], None, None
        if table is not None and table.shape[0] > self._batch:
            table = table[: self._batch]
        if has_rope:
            key_rope = self._cache("key_rope")
            if isinstance(k, list) and isinstance(key_rope, Tensor) and len(key_rope) == len(k):
                key_rope = [rows[: len(keys)] for rows, keys in zip(key_rope, k, strict=True)]
            rope = native("query_rope", self["query_rope"], self._layout, heads), key_rope
        if self["quant_scale2"] is not None:
            scale, offset = (
                None if self[name] is None else output_factors(self.name(name), self[name], heads, value_dim)
                for name in ("quant_scale2", "quant_offset2")
            )
            quantize_out = OutputQuantization(scale, offset, out.dtype)  # type: ignore[arg-type]
        *inputs, probability_scale = self._quantized(q, k, v)
        padded = lengths.query_padding is not None or lengths.kv_padding is not None
        options = {
            "scale": self["scale"],
            "lengths": lengths,
            "page_table": table,
            "mask": self._mask(windowed=not (padded or plain_decode)),
            "bias": self._bias(),
            "sinks": self["learnable_sink"],
            "rope": rope,
            "prefix": self._prefix(),
            "probability_scale": probability_scale,
            "quantize_out": quantize_out,
            "empty_rows": EmptyRows(math.inf, _KEYLESS_DECODE_LSE if plain_decode else math.inf, self._one_query),
            "out": native("out[0]", out, self._out_layout, heads),
            "lse": native_lse,
            "ends_only": True,
        }
        try:
            return flatten(*inputs, **options)
        except (TypeError, ValueError) as error:
            raise in_version_terms(error, self._names) from None

    def _out_dtype(self) -> torch.dtype:
        asked, query = self["out_dtype"], self._q.dtype
        if self["quant_scale2"] is not None:
            allowed = list(BYTES)
        elif query in BYTES:
            allowed = [getattr(self["query_rope"], "dtype", torch.float16), *FLOATS]
        else:
            return query
        if asked is not None:
            check_dtype("out_dtype", asked, allowed)
        return asked or allowed[0]

    def _cache(self, name: str) -> Any:
        """Key, value or rope keys as a native view, or a list of them."""
        given, layout, heads = self[name], self._layout, self._kv_heads
        if isinstance(given, list | tuple):
            if len(given) == 1:
                given = given[0]
            elif self._packed or self["block_table"] is not None or not given:
                raise ValueError(f"{name} as a list needs a tensor for each batch, no block_table and no packed layout")
            else:
                return [one_sequence(f"{name}[{index}]", tensor, layout, heads) for index, tensor in enumerate(given)]
        if self["block_table"] is None:
            return native(name, given, layout, heads)
        cache = paged(name, given, heads, self._int("block_size", 1))
        if cache.ndim == 5 and cache.dtype == torch.int32:
            raise ValueError(f"{name} is int4 in the NZ form, whose order upstream does not document; use another form")
        return cache

    def _lengths(self, k: Tensor | list[Tensor], plain_decode: bool) -> Lengths:
        query_starts = query_lens = query_padding = kv_starts = kv_lens = kv_padding = None
        if self._packed:
            for name in ("actual_seq_lengths", "actual_seq_lengths_kv"):
                self._require(name, f"input_layout {self['input_layout']}")
            self._batch = len(self["actual_seq_lengths"])
            query_starts = self._integers("actual_seq_lengths", self._batch, self._rows, cumulative=True)
        elif self["actual_seq_lengths"] is not None and not self._one_query:
            query_lens = self._integers("actual_seq_lengths", self._batch, self._rows)
        if self["query_padding_size"] is not None and not plain_decode:
            self._require("actual_seq_lengths", "query_padding_size")
            query_padding = self._integers("query_padding_size", 1, None)
            if query_lens is None:
                query_lens = self._q.new_ones(self._batch, dtype=torch.int32)

        if isinstance(k, list):
            capacity = max(len(tokens) for tokens in k)
        elif self["block_table"] is not None:
            check_tensor("block_table", self["block_table"], INDICES, ("B", "blocks"))
            capacity = self["block_table"].shape[1] * k.shape[1]
        else:
            capacity = k.shape[-3]
        if self._packed and self["block_table"] is None:
            kv_starts = self._integers("actual_seq_lengths_kv", self._batch, capacity, cumulative=True)
        elif self["actual_seq_lengths_kv"] is not None:
            kv_lens = self._integers("actual_seq_lengths_kv", self._batch, capacity)
        if self["kv_padding_size"] is not None:
            kv_padding = self._integers("kv_padding_size", 1, None)
        longest = max(self._host_lengths.get("actual_seq_lengths", ()), default=None)
        return Lengths(query_starts, kv_lens, kv_starts, query_lens, query_padding, kv_padding, longest)

    def _integers(self, argument: str, count: int, limit: int | None, cumulative: bool = False) -> Tensor:
        """`count` integers on the device. Those from the host are checked here."""
        given, name, device = self[argument], self.name(argument), self._q.device
        on_device = isinstance(given, Tensor) and given.device == device
        if on_device:
            check_tensor(name, given, INDICES)
            values = given if given.ndim == 1 else given.reshape(-1)
        elif isinstance(given, Tensor) and not given.is_cpu:
            raise ValueError(f"{name} is on {given.device} but query is on {device}; move them to one device")
        else:
            try:
                values = [*map(operator.index, given.reshape(-1).tolist() if hasattr(given, "reshape") else given)]
            except TypeError:
                raise TypeError(f"{name} must be a list, array or tensor of integers, got {given!r}") from None
        if len(values) != count:
            if len(values) == 1 and not self._packed:
                values = values.expand(count) if on_device else values * count
            elif len(values) < count:
                raise ValueError(f"{name} must have an entry for each of {count} batches, got {len(values)}")
            values = values[:count]
        if on_device:
            return values

        if limit is not None:
            lengths = [end - start for start, end in itertools.pairwise([0, *values])] if cumulative else values
            if min(lengths, default=0) < 0 or max(values, default=0) > limit:
                rule = "be cumulative, never fall, and end at or below" if cumulative else "lie between 0 and"
                raise ValueError(f"{name} must {rule} {limit}, got {values}")
            self._host_lengths[argument] = lengths
        dtype = torch.int64 if limit is None else torch.int32
        self.uploads.append(upload(name, values, dtype, device))
        return self.uploads[-1]

    def _mask(self, windowed: bool) -> Mask | None:
        mode, mask = self._int("sparse_mode", 0), self["atten_mask"]
        if mode not in (0, 1, 2, 3, 4, 9):
            raise ValueError(f"sparse_mode must be 0, 1, 2, 3, 4 or 9, got {mode}")
        if mask is None and mode == 0:
            return None
        self._require("atten_mask", f"sparse_mode {mode}")
        check_tensor("atten_mask", mask, FLAGS)
        band: tuple[int | None, int | None] = (None, 0 if mode in (2, 3) else None)
        if mode == 4 or (mode == 0 and windowed):
            before, after = self._int("pre_tokens", -(2**63)), self._int("next_tokens", -(2**63))
            if before + after < 0:
                raise ValueError(f"pre_tokens + next_tokens must be at least 0, got {before} + {after}")
            band = -before, after
        if mode in (2, 3, 4):
            if mask.shape not in ((2048, 2048), (1, 2048, 2048), (1, 1, 2048, 2048)):
                raise ValueError(f"atten_mask must be [2048, 2048] in sparse_mode {mode}, got {list(mask.shape)}")
            return Mask(band=band, top_left=mode == 2)
        if mode == 9:
            self._check_tree(mask)
            return Mask(mask, hides=True, tree=True)

        if mask.ndim == 2:
            mask = mask[: 1 if self._batch == 1 else None, None] if self._one_query else mask[None]
        if mask.ndim == 3:
            mask = mask[:, None]
        self._check_plane("atten_mask", mask, 1)
        return Mask(mask, hides=True, band=band, top_left=True)

    def _check_tree(self, mask: Tensor) -> None:
        queries = self._host_lengths.get("actual_seq_lengths")
        shape: tuple = (self._batch, self._rows, self._rows)
        if self._packed:
            shape = ("sum of Lq * Lq" if queries is None else sum(length**2 for length in queries),)
        check_tensor("atten_mask in sparse_mode 9", mask, shape=shape)
        if queries is None and not self._packed and self["actual_seq_lengths"] is None:
            queries = [self._rows] * self._batch
        for count, keys in zip(queries or (), self._host_lengths.get("actual_seq_lengths_kv", ()), strict=False):
            if 0 < keys < count:
                name = self.name("actual_seq_lengths_kv")
                raise ValueError(f"sparse_mode 9 needs a key for each query, but {name} has {keys} for {count}")

    def _check_plane(self, name: str, plane: Tensor, heads: int) -> None:
        rows = max(self._host_lengths.get("actual_seq_lengths", [1])) if self._packed else self._rows
        keys = max(self._host_lengths.get("actual_seq_lengths_kv", ()), default=0)
        if (
            plane.ndim != 4
            or plane.shape[0] not in (1, self._batch)
            or plane.shape[1] != heads
            or plane.shape[2] < rows
            or plane.shape[3] < keys
        ):
            wanted = f"[{self._batch} or 1, {heads}, at least {rows}, at least the KV length]"
            raise ValueError(f"{name} must be {wanted}, got {list(self[name].shape)}")

    def _bias(self) -> Tensor | None:
        if (bias := self["pse_shift"]) is not None:
            check_tensor("pse_shift", bias, FLOATS)
            self._check_plane("pse_shift", bias, self._heads)
        return bias

    def _prefix(self) -> SharedPrefix | None:
        if self["key_shared_prefix"] is None:
            return None
        key, value = (
            shared_prefix(name, self[name], self._layout, self._kv_heads, self["block_table"] is not None)
            for name in ("key_shared_prefix", "value_shared_prefix")
        )
        if self["actual_shared_prefix_len"] is None:
            return SharedPrefix(key, value)
        return SharedPrefix(key, value, self._integers("actual_shared_prefix_len", 1, len(key)))

    def _quantized(self, q: Tensor, k: Any, v: Any) -> tuple[Any, Any, Any, Tensor | None]:
        """`q`, `k` and `v` with their scales, and the scale of the probabilities."""
        separate, combined = self["key_antiquant_scale"] is not None, self["antiquant_scale"] is not None
        if q.dtype not in BYTES:
            for name in (*_ALL_INT8, "dequant_scale_query", "quant_scale_p"):
                if self[name] is not None:
                    raise ValueError(f"{name} is for an 8-bit query, but query is {q.dtype}")
        elif not self._names:
            check_dtype("query", q.dtype, (*HALF_FLOATS, torch.int8))
            if separate or combined or self["query_rope"] is not None:
                raise ValueError(
                    "an int8 query takes neither antiquant_scale nor query_rope here; use the _v2 operator"
                )
            of_scores, of_probabilities, of_output = (single_scale(name, self[name]) for name in _ALL_INT8)
            return q, Quantized(k, of_scores), Quantized(v, of_output), of_probabilities
        else:
            self._require("dequant_scale_query", f"a query of {q.dtype}")
        if not (separate or combined):
            if (dtype := (k[0] if isinstance(k, list) else k).dtype) not in FLOATS:
                self._require("key_antiquant_scale", f"a key of {dtype}")
            if q.dtype in BYTES:
                self._require("key_antiquant_scale", f"a query of {q.dtype}")
            return q, k, v, None

        if separate:
            modes = [self._int(f"{side}_antiquant_mode", 0, 5) for side in ("key", "value")]
            factors = [
                {self.name(name): self[name] for name in (f"{side}_antiquant_scale", f"{side}_antiquant_offset")}
                for side in ("key", "value")
            ]
        else:
            modes = [self._int("antiquant_mode", 0, 1)] * 2
            both = {name: self[name] for name in ("antiquant_scale", "antiquant_offset")}
            for name, tensor in both.items():
                if tensor is not None and (not isinstance(tensor, Tensor) or tensor.shape[:1] != (2,)):
                    raise ValueError(f"{name} must be a tensor with a leading size of 2, for key and value")
            factors = [{name: x if x is None else x[side] for name, x in both.items()} for side in (0, 1)]
        query: Tensor | Quantized = q
        key_mode, value_mode = self.name("key_antiquant_mode"), self.name("value_antiquant_mode")
        if q.dtype in BYTES:
            query = Quantized(q, query_scale(self["dequant_scale_query"], self["query_quant_mode"], q, self._layout))
            if modes[0] == 3 and self["block_table"] is not None:
                modes[0] = 5  # beside an 8-bit query, upstream labels a paged scale 3
        elif modes[0] != modes[1] and modes != [0, 1]:
            raise ValueError(f"{key_mode} and {value_mode} must be equal, or 0 and 1; got {modes[0]} and {modes[1]}")
        if max(modes) >= 4:
            self._require("block_table", f"{key_mode} or {value_mode} {max(modes)}")
        k, v = (
            quantized_cache(*each, self._batch, _head_size(each[0]))
            for each in zip((k, v), factors, modes, strict=True)
        )
        return query, k, v, None


def check_stated_dtypes(arguments: dict[str, Any]) -> None:
    """The second version's `<tensor>_dtype` may only repeat that tensor's own."""
    for name, stated in arguments.items():
        if stated is not None and name.endswith("_dtype") and name != "out_dtype":
            if stated != getattr(arguments.get(name.removesuffix("_dtype")), "dtype", None):
                raise ValueError(f"{name} must be None: fp4, e8m0 and hifloat8 are not supported; got {stated}")


def _head_size(cache: Tensor | list[Tensor]) -> int:
    return head_size(cache[0] if isinstance(cache, list) else cache)
