"""Writes a model with `SparseLinear` layers as a compressed-tensors checkpoint in bitmask form."""

import copy
import os
from pathlib import Path
from typing import Any

import torch

from ...nn import SparseLinear
from .quantization_config import Scheme, describe
from .sparse_loading import dense_tensors


def save_sparse_model(model: Any, path: str | os.PathLike[str], *, max_shard_size: int | str = "5GB") -> None:
    """Save a transformers model that `sparsify` or `load_sparse_model` made, in the folder `path`.

    The folder must not hold a model already. Save the tokenizer beside it with its own `save_pretrained`.
    """
    from huggingface_hub import save_torch_state_dict

    layers = {name: module for name, module in model.named_modules() if isinstance(module, SparseLinear)}
    if not layers:
        raise ValueError("model has no SparseLinear layer; call sparsify(model, calibration=...) first")
    folder = Path(path)
    if taken := next((file for pattern in ("config.json", "*.safetensors") for file in folder.glob(pattern)), None):
        raise FileExistsError(f"{taken} exists, and saving would destroy that model; choose another path")

    first_names: dict[torch.Tensor, str] = {}
    for name, tensor in dense_tensors(model):
        first_names.setdefault(tensor, name)
    tensors = {name: tensor.detach().cpu() for tensor, name in first_names.items()}
    schemes: dict[Scheme, list[str]] = {}
    for name, layer in layers.items():
        schemes.setdefault(Scheme(layer.input_scale is not None, layer.input_zero_point is not None), []).append(name)
        tensors |= {f"{name}.{part}": each.detach().cpu() for part, each in _parts(layer).items() if each is not None}

    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    dense = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    config.quantization_config = describe(schemes, ignore=dense)
    folder.mkdir(parents=True, exist_ok=True)
    if model.can_generate():  # first, since transformers may refuse it, and weights left behind would block a retry
        model.generation_config.save_pretrained(folder)
    save_torch_state_dict(tensors, folder, max_shard_size=max_shard_size, metadata={"format": "pt"})
    config.save_pretrained(folder)  # last, so that an interrupted save does not look like a model


def _parts(layer: SparseLinear) -> dict[str, torch.Tensor | None]:
    values, bitmask = layer.weight.to_bitmask()
    return {
        "compressed": values,
        "bitmask": bitmask,
        "shape": torch.tensor(layer.weight.shape)[:, None],
        "weight_scale": layer.weight_scale[:, None],
        "bias": layer.bias,
        "input_scale": layer.input_scale,
        "input_zero_point": layer.input_zero_point,
    }
