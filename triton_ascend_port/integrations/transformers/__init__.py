"""Hugging Face transformers: our attention in any model, and 2:4 W8A8 checkpoints."""

from .attention import register
from .sparse_loading import load_sparse_model
from .sparse_saving import save_sparse_model
from .sparsifying import sparsify

__all__ = ["load_sparse_model", "register", "save_sparse_model", "sparsify"]
