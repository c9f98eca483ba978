"""Tiny random checkpoints, one for each feature of the family."""

from pathlib import Path

import torch

SPARSE = Path(__file__).parents[1] / "data" / "sparse" / "checkpoints"
SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "head_dim": 16,
    "intermediate_size": 72,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": None,
}
SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "head_dim": 64,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100_000.0},
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
FAMILIES = {
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "num_hidden_layers": 2}),
    "mistral": ("mistral", {"sliding_window": 5, "num_key_value_heads": 1}),
    "ministral": ("ministral", {"sliding_window": 5, "num_key_value_heads": 4}),
    "qwen2": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "num_hidden_layers": 2},
    ),
    "qwen3": ("qwen3", {"rope_parameters": YARN, "max_position_embeddings": 64}),
}


def save(folder, name="llama3", **changes):
    """Norms and biases are random too, and the weights are large enough for attention to be sharp."""
    import transformers

    family, fields = FAMILIES[name]
    config = transformers.AutoConfig.for_model(family, **SIZES | fields | changes)
    model, random = transformers.AutoModelForCausalLM.from_config(config), torch.Generator().manual_seed(0)
    for key, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=random)
        weight.data = (noise / weight.shape[-1] ** 0.5 + ("norm" in key)).half().float()
    model.save_pretrained(folder)
    return str(folder)


def save_tokenizer(folder, chat_template=None):
    """One token for each byte."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: nth for nth, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template).save_pretrained(folder)
