"""Modules for inference."""

from .parallel import *  # noqa: F403
from .sparse_linear import *  # noqa: F403
