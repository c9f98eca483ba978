"""Turns a dense model into a 2:4 W8A8 one."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ...nn import SparseLinear
from ...runtime.checks import INDICES, check_tensor
from ...sparse import prune_2_4
from .checkpoint import blaming
from .quantization_config import check_patterns, matches

Batch = torch.Tensor | Mapping[str, torch.Tensor]


@torch.no_grad()
def sparsify(model: Any, calibration: Batch | Iterable[Batch] | None, *, ignore: Sequence[str] = ()) -> Any:
    """Replace each `nn.Linear` of a transformers model, but for its output head, with a pruned `SparseLinear`.

    Of each four weights, the two that are kept have the largest magnitude times the norm of their input over
    `calibration`. That is one batch or several, each token ids `[batch, tokens]` or what a tokenizer returns, whose
    padding is left out. None prunes by magnitude alone, which is far worse. Even with calibration, pruning without
    retraining costs much accuracy: measure it.

    `ignore` lists layers to leave alone, by name or as `re:` patterns. The model is changed in place and returned,
    and on an error it is left as it was.
    """
    linears = {name: module for name, module in model.named_modules() if type(module) is torch.nn.Linear}
    for pattern in check_patterns("ignore", ignore):
        if not any(matches([pattern], name, linear) for name, linear in linears.items()):
            raise ValueError(f"ignore holds {pattern!r}, which matches no nn.Linear; give a whole name or 're:...'")
    head = model.get_output_embeddings()
    chosen = {name: each for name, each in linears.items() if each is not head and not matches(ignore, name, each)}
    if not chosen:
        raise ValueError(f"model, a {type(model).__name__}, has no nn.Linear to prune")

    norms = None if calibration is None else _input_norms(model, chosen, calibration)
    layers = {}
    for name, linear in chosen.items():
        with blaming(name):
            scores = None if norms is None else linear.weight.float().abs() * norms[name]
            layers[name] = SparseLinear.from_float(prune_2_4(linear.weight, scores), linear.bias)
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    return model.eval()


def _input_norms(
    model: Any, linears: dict[str, torch.nn.Linear], calibration: Batch | Iterable[Batch]
) -> dict[str, torch.Tensor]:
    """For each layer, the L2 norm of each input feature over all real tokens."""
    squares: dict[str, torch.Tensor] = {}
    inputs: dict[str, torch.Tensor] = {}

    def record(name: str, module: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        x, mask = args[0].flatten(0, -2), inputs.get("attention_mask")
        if mask is not None and mask.numel() == len(x):
            x = x[mask.flatten().bool().to(x.device)]
        squares[name] = x.float().square().sum(0) + squares.get(name, 0)

    with contextlib.ExitStack() as undo:
        undo.callback(model.train, model.training)
        model.eval()
        for name, linear in linears.items():
            undo.enter_context(linear.register_forward_pre_hook(functools.partial(record, name)))
        for batch in [calibration] if isinstance(calibration, torch.Tensor | Mapping | str) else calibration:
            inputs = _as_inputs(batch, model.device)
            model(**inputs, use_cache=False)
    if unreached := [name for name in linears if name not in squares]:
        raise ValueError(f"calibration never reached {unreached[0]}; give it more tokens, or list that layer in ignore")
    return {name: total.sqrt() for name, total in squares.items()}


def _as_inputs(batch: Batch, device: torch.device) -> dict[str, torch.Tensor]:
    inputs = dict(batch) if isinstance(batch, Mapping) else {"input_ids": batch}
    if not all(isinstance(each, torch.Tensor) for each in inputs.values()):
        raise TypeError(
            f"calibration must hold tensors of token ids, got {batch!r:.60}; pass tokenizer(texts, return_tensors='pt')"
        )
    inputs = {name: torch.atleast_2d(each).to(device) for name, each in inputs.items()}
    check_tensor("calibration's input_ids", inputs.get("input_ids"), INDICES, ("batch", "tokens"))
    return inputs
