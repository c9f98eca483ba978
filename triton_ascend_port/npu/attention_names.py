"""What one attention argument is called in each version of Ascend's operator, and natively."""

import re

# The translation is written in the first version's names.
V2_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
    "key_antiquant_scale": "dequant_scale_key",
    "key_antiquant_offset": "dequant_offset_key",
    "value_antiquant_scale": "dequant_scale_value",
    "value_antiquant_offset": "dequant_offset_value",
    "key_antiquant_mode": "key_quant_mode",
    "value_antiquant_mode": "value_quant_mode",
    "quant_scale2": "quant_scale_out",
    "quant_offset2": "quant_offset_out",
}
NATIVE_NAMES = {
    "q": "query",
    "k": "key",
    "v": "value",
    "q_rope": "query_rope",
    "k_rope": "key_rope",
    "q_scale": "dequant_scale_query",
    "k_scale": "key_antiquant_scale",
    "k_offset": "key_antiquant_offset",
    "v_scale": "value_antiquant_scale",
    "v_offset": "value_antiquant_offset",
    "page_table": "block_table",
    "query_starts": "actual_seq_lengths",
    "query_lens": "actual_seq_lengths",
    "kv_starts": "actual_seq_lengths_kv",
    "kv_lens": "actual_seq_lengths_kv",
    "query_padding": "query_padding_size",
    "kv_padding": "kv_padding_size",
    "prefix_key": "key_shared_prefix",
    "prefix.key": "key_shared_prefix",
    "prefix_value": "value_shared_prefix",
    "prefix.value": "value_shared_prefix",
    "prefix_length": "actual_shared_prefix_len",
    "prefix.length": "actual_shared_prefix_len",
    "mask": "atten_mask",
    "bias": "pse_shift",
    "sinks": "learnable_sink",
    "out_scale": "quant_scale2",
    "out_offset": "quant_offset2",
}


def in_ascend_terms(error: Exception, names: dict[str, str]) -> Exception:
    """A native function's error, with its arguments called what the caller called them."""
    return type(error)(re.sub(r"(?:lengths\.)?(\w+(?:\.\w+)?)", lambda word: names.get(word[1], word[0]), str(error)))


def in_version_terms(error: Exception, names: dict[str, str]) -> Exception:
    """The same for attention, in the version whose `names` differ from the first's."""
    return in_ascend_terms(error, {ours: names.get(name, name) for ours, name in NATIVE_NAMES.items()})
