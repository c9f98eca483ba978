"""2:4 W8A8 models: making one from a dense model, and reading and writing compressed-tensors checkpoints."""

from .sparse_loading import load_sparse_model
from .sparse_saving import save_sparse_model
from .sparsifying import sparsify

__all__ = ["load_sparse_model", "save_sparse_model", "sparsify"]
