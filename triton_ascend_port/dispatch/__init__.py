"""The token exchange between attention and FFN ranks. `layout.py` has the protocol."""

from .exchange import ExpertBatch, TokenExchange
from .grouped import grouped_matmul

__all__ = ["ExpertBatch", "TokenExchange", "grouped_matmul"]
