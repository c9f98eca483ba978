"""Prune a model to 2:4 W8A8, and save a checkpoint that `demos.generate` runs.

It calibrates on Python's manual, and does not retrain, so the model loses much: a small one stays fluent at best.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch

from triton_ascend_port.integrations import transformers as hf

from .checkpoints import Tokenizer, add_model_argument, is_quantized, load_config, load_model, require_transformers
from .ranks import add_cpu_argument, default_device

SAMPLES, CHARACTERS = 8, 1024


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    add_model_argument(parser)
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the checkpoint")
    add_cpu_argument(parser)
    args = parser.parse_args(argv)
    if args.out.exists() and not (args.out.is_dir() and not any(args.out.iterdir())):
        parser.error(f"--out must be a new or empty folder, got {args.out}")
    require_transformers()
    if is_quantized(load_config(args.model)):
        parser.error(f"{args.model} is quantised already; give a dense model")

    device = default_device(cpu=args.cpu)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32  # most CPUs are slow in 16 bits
    model, tokenizer = load_model(args.model, dtype).to(device), Tokenizer(args.model)
    manual = "\n".join(topics[name] for name in sorted(topics))
    starts = (len(manual) * nth // SAMPLES for nth in range(SAMPLES))
    hf.sparsify(model, [torch.tensor(tokenizer.encode(manual[start : start + CHARACTERS])) for start in starts])
    hf.save_sparse_model(model, args.out)
    if tokenizer.own is not None:
        tokenizer.own.save_pretrained(args.out)
    print(f"Saved. Run it with: python -m {__package__}.generate {args.out}")


if __name__ == "__main__":
    main(sys.argv[1:])
