"""torch_npu's write into a paged cache."""

from torch import Tensor

from ..attention.append import append_kv, append_script, run_append
from ..runtime import DeviceValueError
from ..runtime.checks import check_tensor
from ..runtime.operators import watched
from ..runtime.script import Memo, layouts_of
from .attention_layouts import paged
from .attention_names import in_ascend_terms

__all__ = ["npu_scatter_pa_kv_cache"]

_NAMES = {"k": "key", "v": "value", "k_cache": "key_cache", "v_cache": "value_cache", "slots": "slot_mapping"}
_ARGUMENTS = tuple(_NAMES.values())

_scripts = Memo()


def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    compress_lens: None = None,
    compress_seq_offsets: None = None,
    seq_lens: None = None,
    cache_mode: str | None = "PA_NZ",
) -> None:
    """Write `key` `[T, Nk, D]` and `value` `[T, Nk, Dv]` to the slots `[T]` of their caches, skipping negative ones.

    The caches have the tokens' dtype. They are `[blocks, block_size, Nk, D]` in mode "Norm" or None, and
    `[blocks, Nk * D / D0, block_size, D0]` in "PA_NZ".
    """
    if compress_lens is not None or compress_seq_offsets is not None or seq_lens is not None:
        raise ValueError("compress_lens, compress_seq_offsets and seq_lens must be None: no cache is compressed here")
    if cache_mode not in ("PA_NZ", "Norm", None):
        raise ValueError(f'cache_mode must be "PA_NZ", "Norm" or None, got {cache_mode!r}')
    tensors = key, value, key_cache, value_cache, slot_mapping
    signature = None if watched(*tensors) else (layouts_of(_ARGUMENTS, tensors), cache_mode)
    if signature is None or (script := _scripts.get(signature)) is None:
        check_tensor("key", key, shape=("T", "Nk", "D"))
        check_tensor("slot_mapping", slot_mapping, shape=key.shape[:1])
        k_cache, v_cache = _native("key", key, key_cache, cache_mode), _native("value", value, value_cache, cache_mode)
        try:
            if signature is None:
                return append_kv(key, value, k_cache, v_cache, slot_mapping)
            inputs = [slot_mapping, key, k_cache, None, None, value, v_cache, None, None]
            script = _scripts.keep(signature, append_script(inputs))
        except (TypeError, ValueError) as error:
            raise in_ascend_terms(error, _NAMES) from None
    try:  # each native view starts where its cache does
        run_append(script, [slot_mapping, key, key_cache, None, None, value, value_cache, None, None])
    except DeviceValueError as error:
        raise in_ascend_terms(error, _NAMES) from None


def _native(name: str, tokens: Tensor, cache: Tensor, mode: str | None) -> Tensor:
    check_tensor(name, tokens, shape=("T", "Nk", "D"))
    check_tensor(f"{name}_cache", cache)
    if cache.dtype != tokens.dtype:
        raise TypeError(f"{name} must be {cache.dtype} like {name}_cache, got {tokens.dtype}")
    _, heads, dim = tokens.shape
    if mode != "PA_NZ":
        check_tensor(f"{name}_cache, in cache_mode {mode!r},", cache, shape=("blocks", "block_size", heads, dim))
        return cache
    if cache.ndim != 4 or not heads or cache.shape[1] % heads or cache.shape[1] * cache.shape[3] != heads * dim:
        raise ValueError(
            f"{name}_cache must be [blocks, {heads} * {dim} / D0, block_size, D0] in cache_mode 'PA_NZ', the default, "
            f"got {list(cache.shape)}; for [blocks, block_size, Nk, D] pass cache_mode='Norm'"
        )
    return paged(f"{name}_cache", cache.unflatten(1, (heads, -1)), heads, cache.shape[2])
