"""Reads a compressed-tensors 2:4 W8A8 checkpoint into a transformers model."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ...nn import SparseLinear
from ...runtime import cdiv
from ...runtime.checks import FLOATS, check_dtype, check_tensor
from ...sparse import SparseWeight
from .checkpoint import Checkpoint, blaming, read_json
from .extra import require_extra
from .quantization_config import Scheme, parse


def load_sparse_model(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    attn_implementation: str | None = None,
) -> Any:
    """The causal language model in the folder `path`, in eval mode, with a `SparseLinear` for each quantised layer.

    Weights may be in bitmask or dense form, and activation scales dynamic or static. Layers are read and packed on
    `device` one at a time. `dtype`, by default the checkpoint's, is that of the activations and the other weights.
    A setting that cannot be honoured, a weight that is not 2:4 and a damaged file each raise a `ValueError`.
    """
    require_extra("load_sparse_model")
    import transformers

    folder = Path(path)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(
            f"path must be a folder that holds config.json, got {folder}; "
            "huggingface_hub.snapshot_download(name) gives the folder of a model on the Hub"
        )
    if dtype is not None:
        check_dtype("dtype", dtype, FLOATS)
    fields = read_json(folder / "config.json")
    with blaming(folder / "config.json"):
        quantization = parse(fields.pop("quantization_config", None))
        model = _blank_model(fields, dtype, attn_implementation)
    checkpoint = Checkpoint(folder, torch.device(device))

    for name, module in list(model.named_modules()):
        scheme = quantization.scheme_of(name, module)
        if scheme is not None and type(module) is torch.nn.Linear:
            model.set_submodule(name, _read_layer(checkpoint, name, module, scheme))
        elif scheme is not None and f"{name}.weight_scale" in checkpoint:
            place = checkpoint.place_of(f"{name}.weight_scale")
            raise ValueError(f"{place}: it quantises a {type(module).__name__}, but only Linear is supported")
    _read_the_rest(checkpoint, model)
    if unread := sorted(name for name in checkpoint.unread if not name.endswith("rotary_emb.inv_freq")):
        raise ValueError(f"{checkpoint.place_of(unread[0])}: the model that config.json describes has no use for it")

    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(folder / "generation_config.json"))
    model.config.name_or_path = model.name_or_path = str(folder)
    return model.to(device).eval()


def _blank_model(fields: dict[str, Any], dtype: torch.dtype | None, attn_implementation: str | None) -> Any:
    import transformers

    if fields.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(f"model_type is {fields.get('model_type')!r}, which transformers does not know")
    try:
        config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
        with _parameters_on_meta():
            return transformers.AutoModelForCausalLM.from_config(
                config, dtype=dtype or config.dtype, attn_implementation=attn_implementation
            )
    except Exception as error:  # a bad field surfaces as whatever its first use raises
        raise ValueError(f"transformers cannot build this model: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this leaves real the buffers that a model computes, such as RoPE's frequencies."""
    builder = threading.get_ident()

    def move(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != builder:
            return None
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(move):
        yield


def _read(checkpoint: Checkpoint, name: str, dtypes: tuple[torch.dtype, ...], shape: Any) -> torch.Tensor:
    tensor = checkpoint.read(name)
    with blaming(checkpoint.place_of(name)):
        check_tensor("it", tensor, dtypes, shape)
    return tensor


def _read_bitmask_form(
    checkpoint: Checkpoint, layer: str, shape: torch.Size, dtypes: tuple[torch.dtype, ...]
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, columns = shape
    if (saved := checkpoint.read(f"{layer}.shape").flatten().tolist()) != [rows, columns]:
        raise ValueError(
            f"{checkpoint.place_of(f'{layer}.shape')}: it is {saved}, but config.json implies {list(shape)}"
        )
    return (
        _read(checkpoint, f"{layer}.compressed", dtypes, (rows, 2 * cdiv(columns, 4))),
        _read(checkpoint, f"{layer}.bitmask", (torch.uint8,), (rows, cdiv(columns, 8))),
    )


def _is_in_bitmask_form(checkpoint: Checkpoint, layer: str) -> bool:
    return f"{layer}.compressed" in checkpoint or f"{layer}.bitmask" in checkpoint


def _read_layer(checkpoint: Checkpoint, name: str, linear: torch.nn.Linear, scheme: Scheme) -> SparseLinear:
    shape = linear.weight.shape
    if _is_in_bitmask_form(checkpoint, name):
        values, bitmask = _read_bitmask_form(checkpoint, name, shape, (torch.int8,))
        with blaming(checkpoint.place_of(f"{name}.bitmask")):
            weight = SparseWeight.from_bitmask(values, bitmask, shape)
    else:
        dense = _read(checkpoint, f"{name}.weight", (torch.int8,), shape)
        with blaming(checkpoint.place_of(f"{name}.weight")):
            weight = SparseWeight.from_dense(dense)

    wanted = {
        "weight_scale": True,
        "bias": linear.bias is not None,
        "input_scale": scheme.static,
        "input_zero_point": scheme.zero_point,
    }
    vectors = {part: checkpoint.read(f"{name}.{part}") for part in wanted if wanted[part]}
    for part in ("weight_zero_point", "input_zero_point"):  # some writers keep them for symmetric schemes too
        if f"{name}.{part}" in checkpoint.unread and checkpoint.read(f"{name}.{part}").any():
            raise ValueError(f"{checkpoint.place_of(f'{name}.{part}')}: it is not zero, but config.json says symmetric")
    try:
        layer = SparseLinear.from_quantized(weight, **vectors)
    except (TypeError, ValueError) as error:
        culprit = str(error).split()[0]  # an argument check starts with the argument's name
        raise ValueError(f"{checkpoint.place_of(f'{name}.{culprit}')}: {error}") from error
    return layer.to(linear.weight.dtype)


def _read_the_rest(checkpoint: Checkpoint, model: torch.nn.Module) -> None:
    """Fill every parameter and saved buffer outside the sparse layers. Tied ones need be saved only once."""
    tied: dict[torch.Tensor, list[str]] = {}
    for name, tensor in dense_tensors(model):
        tied.setdefault(tensor, []).append(name)
    for blank, names in tied.items():
        layer = names[0].removesuffix(".weight")
        if blank.ndim == 2 and _is_in_bitmask_form(checkpoint, layer):
            tensor = _read_unquantized_sparse(checkpoint, layer, blank.shape)
        else:
            first, *copies = [name for name in names if name in checkpoint] or names[:1]
            tensor = _read(checkpoint, first, FLOATS if blank.is_floating_point() else (blank.dtype,), blank.shape)
            for name in copies:
                if not torch.equal(checkpoint.read(name), tensor):
                    raise ValueError(f"{checkpoint.place_of(name)}: config.json ties it to {first}, but they differ")
        tensor = tensor.to(blank.dtype)
        if isinstance(blank, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        for name in names:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, tensor)


def _read_unquantized_sparse(checkpoint: Checkpoint, layer: str, shape: torch.Size) -> torch.Tensor:
    """A layer that was pruned but left in floating point, expanded."""
    values, bitmask = _read_bitmask_form(checkpoint, layer, shape, FLOATS)
    with blaming(checkpoint.place_of(f"{layer}.bitmask")):
        kept = SparseWeight.from_bitmask(torch.ones_like(values, dtype=torch.int8), bitmask, shape).to_dense().bool()
    return values.new_zeros(shape).masked_scatter_(kept, values)


def dense_tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The state dict less the sparse layers, with the tensors themselves, so that tied ones are identical."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, SparseLinear):
            own: dict[str, torch.Tensor] = {}
            module._save_to_state_dict(own, f"{prefix}." if prefix else "", keep_vars=True)
            yield from own.items()
