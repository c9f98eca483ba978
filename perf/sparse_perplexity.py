"""What `sparsify` costs a real model: perplexity before and after, on Python's own manual.

On a GPU the pruned layers run their kernels. On the CPU, where those are interpreted and slow, the same int8 weights
run through the torch reference.
"""

import argparse
import copy
import functools
import platform
from pydoc_data.topics import topics
from typing import Any

import torch

from triton_ascend_port.integrations.transformers import sparsify
from triton_ascend_port.nn import SparseLinear
from triton_ascend_port.reference.sparse import sparse_linear

_WINDOW = 512


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    for layer in model.modules():
        if isinstance(layer, SparseLinear) and model.device.type == "cpu":
            operands: Any = {"weight": layer.weight.to_dense(), "w_scale": layer.weight_scale, "bias": layer.bias}
            layer.forward = functools.partial(sparse_linear, **operands)  # type: ignore[method-assign]
    losses = [model(window, labels=window, use_cache=False).loss for window in windows.split(1)]
    return float(torch.stack(losses).mean().exp())


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(prog="python -m perf.sparse_perplexity", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=4, help=f"of {_WINDOW} tokens, to calibrate on and to score")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dense = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens.unfold(0, _WINDOW, _WINDOW).to(device)
    if not 0 < 2 * args.windows <= len(windows):
        parser.error(f"--windows must be in 1..{len(windows) // 2}, got {args.windows}")
    spread = windows[:: len(windows) // (2 * args.windows)][: 2 * args.windows]
    calibration, held_out = spread[0::2].split(1), spread[1::2]

    print(f"{args.model}, {held_out.numel()} tokens of the Python {platform.python_version()} manual, on {device}")
    print(f"{'dense':<36}{perplexity(dense, held_out):>8.1f}", flush=True)
    for label, batches, ignore in (
        ("2:4 W8A8, calibrated", calibration, []),
        ("2:4 W8A8, calibrated, MLPs only", calibration, ["re:.*self_attn"]),
        ("2:4 W8A8, by magnitude", None, []),
    ):
        pruned = sparsify(copy.deepcopy(dense), batches, ignore=ignore)
        print(f"{label:<36}{perplexity(pruned, held_out):>8.1f}", flush=True)


if __name__ == "__main__":
    main()
