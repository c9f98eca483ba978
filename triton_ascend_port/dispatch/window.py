"""A symmetric buffer as the token exchange uses it, and the launches that have been planned on it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..runtime import describe
from ..runtime.script import Memo, Script, layouts_of, stand_ins
from ..symmetric import Group, SymmetricBuffer


class Window:
    """A buffer, and the tables by which kernels keep their stores inside each peer's share of it."""

    def __init__(self, buffer: SymmetricBuffer, check_slots: bool, owned: bool = True) -> None:
        self.buffer, self.device, self.check_slots, self._owned = buffer, buffer.device, check_slots, owned
        # A rank has no room for its own rows.
        self.room = self.tensor([size * (rank != buffer.rank) for rank, size in enumerate(buffer.sizes)], torch.int64)
        self.closed, self._scripts = False, Memo(4096)

    @classmethod
    def over(
        cls, buffer: SymmetricBuffer, group: Group, check_slots: bool, device: object, timeout: object
    ) -> "Window":
        """A window in a buffer of the user's, which outlives it."""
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
        return cls(buffer, check_slots, owned=False)

    def script(
        self, write: Callable[..., None], names: Sequence[str], tensors: Sequence[Any], *options: Any, numbers: int = 0
    ) -> Script:
        """What `write(script, *stand_ins, *options)` checks and launches. It runs once for each layout and options."""
        layouts = layouts_of(names, tensors)
        key = write, layouts, options, describe(self.device), self.buffer.peers().timeout
        try:
            return self._scripts[key]
        except (KeyError, TypeError):  # `write` has the better message for an option that cannot be hashed
            pass
        for name, layout in zip(names, layouts, strict=True):
            if layout is not None and layout[3] != self.device:
                raise ValueError(f"{name} is on {layout[3]}, but the window is on {self.device}: move {name} there")
        inputs: list[Any] = stand_ins(names, layouts) if any(layouts) else list(layouts)
        script = _WindowScript(self.buffer, inputs, numbers)
        write(script, *inputs, *options)
        return self._scripts.keep(key, script) if _immutable(options) else script

    def tensor(self, contents: object, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        """Private state on the device. The copy blocks, so any stream may use it at once."""
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("the first call on a window sets it up: make that call before capturing a graph")
        with torch.inference_mode(False):
            source = torch.as_tensor(contents, dtype=dtype, device="cpu")
            return torch.empty(source.shape, dtype=dtype, device=self.device).copy_(source)

    def zeros(self, *shape: int) -> torch.Tensor:
        return self.tensor(torch.zeros(shape, device="cpu"))

    def require(self, rank: int, nbytes: int, role: str) -> None:
        if (size := self.buffer.sizes[rank]) < nbytes:
            raise ValueError(f"rank {rank}'s window has {size} bytes, but this layout needs {nbytes} on an {role} rank")

    def close(self) -> None:
        self.closed = True
        self._scripts.clear()  # they would keep the buffer mapped
        if self._owned:
            self.buffer.close()


class _WindowScript(Script):
    """An exception among the launches leaves flags and counters half way, so it faults the window."""

    def __init__(self, buffer: SymmetricBuffer, inputs: Sequence[torch.Tensor | None], numbers: int) -> None:
        super().__init__(inputs, numbers)
        self._buffer = buffer

    def _launch_all(self, inputs: Sequence[Any], device: torch.device, numbers: Sequence[int]) -> None:
        try:
            super()._launch_all(inputs, device, numbers)
        except BaseException:
            self._buffer.abandon()
            raise


def _immutable(option: Any) -> bool:
    """A tensor may stand for an integer, and would be the same key after it had changed."""
    if isinstance(option, tuple):
        return all(map(_immutable, option))
    return option is None or isinstance(option, int | str | torch.dtype | torch.device)
