"""A symmetric buffer as the token exchange uses it."""

from collections.abc import Sequence

import torch

from ..runtime.checks import check_tensor
from ..symmetric import Group, SymmetricBuffer


class Window:
    """A buffer, and the tables by which kernels keep their stores inside each peer's share of it."""

    def __init__(self, buffer: SymmetricBuffer, check_slots: bool) -> None:
        self.buffer, self.device, self.check_slots = buffer, buffer.device, check_slots
        # A rank has no room for its own rows.
        self.room = self.tensor([size * (rank != buffer.rank) for rank, size in enumerate(buffer.sizes)], torch.int64)

    @classmethod
    def over(
        cls, buffer: SymmetricBuffer, group: Group, check_slots: bool, device: object, timeout: object
    ) -> "Window":
        """A window in a buffer of the user's."""
        if device is not None or timeout is not None:
            raise ValueError("a buffer brings its own device and timeout: give those to the SymmetricBuffer")
        if not isinstance(buffer, SymmetricBuffer):
            raise TypeError(f"buffer must be a SymmetricBuffer, got {type(buffer).__name__}")
        if (buffer.rank, buffer.world) != (group.rank(), group.size()):
            raise ValueError(
                f"buffer must be made over this group, where this is rank {group.rank()} of {group.size()}, "
                f"but there it is rank {buffer.rank} of {buffer.world}"
            )
        buffer.peers()  # raises if it is closed or has faulted
        return cls(buffer, check_slots)

    def check_tensor(self, name: str, tensor: torch.Tensor, dtypes: Sequence[torch.dtype], shape: tuple | None) -> None:
        check_tensor(name, tensor, dtypes, shape)
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}, but the window is on {self.device}")

    def tensor(self, contents: object, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        """Private state on the device. The copy blocks, so any stream may use it at once."""
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("the first call on a window sets it up: make that call before capturing a graph")
        with torch.inference_mode(False):
            return torch.as_tensor(contents, dtype=dtype, device="cpu").to(self.device, copy=True)

    def zeros(self, *shape: int) -> torch.Tensor:
        return self.tensor(torch.zeros(shape, device="cpu"))

    def require(self, rank: int, nbytes: int, role: str) -> None:
        if (size := self.buffer.sizes[rank]) < nbytes:
            raise ValueError(f"rank {rank}'s window has {size} bytes, but this layout needs {nbytes} on an {role} rank")
