"""Keeps calls that share state on the device in order, whichever stream each is made on."""

import torch


class StreamOrder:
    def __init__(self, device: torch.device) -> None:
        self._gpu = device.index if device.type == "cuda" else None
        self._stream: torch.cuda.Stream | None = None
        self._handle: int | None = None  # much quicker to ask for than a Stream

    def follow(self) -> None:
        """Call before launching: if the last call was on another stream, the current one waits for it."""
        if self._gpu is None or torch._C._cuda_getCurrentRawStream(self._gpu) == self._handle:
            return
        # A capture cannot depend on work outside it; the caller orders a replay.
        if not torch.cuda.is_current_stream_capturing():
            stream = torch.cuda.current_stream(self._gpu)
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream, self._handle = stream, stream.cuda_stream
