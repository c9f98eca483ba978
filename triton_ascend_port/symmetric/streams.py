"""Keeps calls that share state on the device in order, whichever stream each is made on."""

import torch

from ..runtime.launcher import in_graph_capture


class StreamOrder:
    def __init__(self, device: torch.device) -> None:
        self._device, self._gpu = device, device.index if device.type == "cuda" else None
        self._latest: torch.cuda.Stream | None = None
        self._eager: torch.cuda.Stream | None = None  # of the latest call that was not captured
        self._handle: int | None = None  # of a stream that is both; much quicker to ask for than a Stream

    def follow(self) -> None:
        """Call before launching: if the last call was on another stream, the current one waits for it."""
        if self._gpu is None or torch._C._cuda_getCurrentRawStream(self._gpu) == self._handle:
            return
        stream = torch.cuda.current_stream(self._gpu)
        if not in_graph_capture(self._device):
            if self._eager is not None:
                stream.wait_stream(self._eager)
            self._latest, self._eager, self._handle = stream, stream, stream.cuda_stream
            return
        # A capture can depend only on its own branches; the caller orders a replay.
        if self._latest is not None and self._latest != stream and _is_capturing(self._latest):
            stream.wait_stream(self._latest)
        self._latest, self._handle = stream, None


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    if not stream.cuda_stream:  # the default stream never is, and asking can spoil a capture
        return False
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()
