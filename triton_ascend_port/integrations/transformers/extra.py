"""The optional packages, and how to get them."""

import importlib.util

# The `transformers` extra, spelled out: this project is on no index, so pip could not find the extra by its name.
INSTALL = 'pip install "transformers>=5.27" safetensors tqdm'


def require_extra(user: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError(f"{user} needs transformers; run: {INSTALL}", name="transformers")
