"""Loading a language model and its tokenizer, by hub name or from a folder. What cannot be loaded ends the program."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import triton_ascend_port as tap
from triton_ascend_port.integrations import transformers as hf
from triton_ascend_port.integrations.transformers.extra import require_extra

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help=f"a hub name or a folder ({DEFAULT_MODEL})")


def require_transformers() -> None:
    try:
        require_extra("this demo")
    except ModuleNotFoundError as error:
        sys.exit(str(error))


def load_config(name: str) -> Any:
    from transformers import AutoConfig

    with _loading(name):
        return AutoConfig.from_pretrained(name)


def is_quantized(config: Any) -> bool:
    return getattr(config, "quantization_config", None) is not None


def load_model(name: str, dtype: torch.dtype) -> Any:
    """transformers' model, on the CPU. That of a 2:4 W8A8 checkpoint has `SparseLinear` layers."""
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    with _loading(name):
        if is_quantized(load_config(name)):
            model = hf.load_sparse_model(name if Path(name).is_dir() else snapshot_download(name), dtype=dtype)
        else:
            model, report = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, output_loading_info=True)
            if report["missing_keys"]:  # transformers makes up random ones
                raise ValueError(f"it has no {min(report['missing_keys'])}")
    return model.requires_grad_(False)


def load_reference(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    """The model with nothing of ours in it: sparse int8 weights are expanded to `dtype`. It generates greedily."""
    from transformers import GenerationConfig

    model = load_model(name, dtype)
    stops = stop_tokens(model)
    model.generation_config = GenerationConfig(eos_token_id=stops or None, pad_token_id=min(stops, default=0))
    for place, layer in list(model.named_modules()):
        if isinstance(layer, tap.nn.SparseLinear):
            linear = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
            weight = (layer.weight.to_dense() * layer.weight_scale[:, None]).to(dtype)
            linear.weight, linear.bias = torch.nn.Parameter(weight, requires_grad=False), layer.bias  # type: ignore[assignment]
            model.set_submodule(place, linear)
    return model.to(device)


def stop_tokens(model: Any) -> list[int]:
    ids = model.generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


class Tokenizer:
    """A checkpoint's own, with its chat template if it has one. With none that loads, bytes stand for tokens."""

    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer

        self._name, self._vocabulary = name, load_config(name).get_text_config().vocab_size
        try:
            self.own = AutoTokenizer.from_pretrained(name)
            if not self.own.encode("a", add_special_tokens=False):  # some classes load from no files at all
                raise ValueError("its vocabulary is empty")
        except (OSError, ValueError, ImportError) as error:
            print(f"{name} has no tokenizer that loads: {' '.join(str(error).split())}", file=sys.stderr)
            print("The prompt's bytes stand for tokens, and tokens are shown as numbers.", file=sys.stderr)
            self.own = None

    def encode(self, prompt: str, system: str | None = None) -> list[int]:
        from jinja2 import TemplateError

        text = prompt if system is None else f"{system}\n\n{prompt}"
        if self.own is None:
            tokens = [byte % self._vocabulary for byte in text.encode()]
        elif not self.own.chat_template:
            tokens = self.own.encode(text)
        else:
            turns = [("system", system), ("user", prompt)]
            chat = [{"role": role, "content": content} for role, content in turns if content is not None]
            try:
                tokens = self.own.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
            except TemplateError as error:
                sys.exit(f"{self._name}'s chat template refuses {chat}: {error}")
        if not tokens:
            sys.exit(f"the prompt {prompt!r} has no tokens")
        if max(tokens) >= self._vocabulary:
            sys.exit(f"{self._name}'s tokenizer gives token {max(tokens)}, but the model has only {self._vocabulary}")
        return tokens

    def decode(self, tokens: list[int]) -> str:
        if self.own is None:
            return " ".join(map(str, tokens))
        return self.own.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        sys.exit(f"cannot load {name} as a causal language model: {error}")
