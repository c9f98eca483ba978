"""Keeps calls that share state on the device in order, whichever stream each is made on."""

import torch


class StreamOrder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None

    def follow(self) -> None:
        """Call before launching: if the last call was on another stream, the current one waits for it."""
        if self._device.type != "cuda":
            return
        stream = torch.cuda.current_stream(self._device)
        # A capture cannot depend on work outside it; the caller orders a replay.
        if stream != self._stream and not torch.cuda.is_current_stream_capturing():
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream = stream
