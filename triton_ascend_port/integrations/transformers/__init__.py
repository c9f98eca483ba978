"""Hugging Face transformers: our attention in any model, and 2:4 W8A8 checkpoints."""

from .attention import *  # noqa: F403
from .sparse import *  # noqa: F403
