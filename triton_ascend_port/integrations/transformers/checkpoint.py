"""The files of a safetensors checkpoint, read one tensor at a time. Every error names its file."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@contextlib.contextmanager
def blaming(place: object) -> Iterator[None]:
    """Put `place` in front of the block's complaints."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{place}: {error}") from error


def read_json(file: Path) -> dict[str, Any]:
    with blaming(file):
        if not isinstance(fields := json.loads(file.read_bytes()), dict):
            raise ValueError("it must hold a JSON object")
    return fields


class Checkpoint:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self._device = device
        self._listing = folder / (_WHOLE if (folder / _WHOLE).exists() else _INDEX)
        if not self._listing.exists():
            raise FileNotFoundError(f"{folder} has neither {_WHOLE} nor {_INDEX}")
        if self._listing.name == _WHOLE:
            self._files = dict.fromkeys(_names_in(self._listing), self._listing)
        else:
            self._files = _sharded(self._listing)
        self.unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def place_of(self, name: str) -> str:
        return f"{self._files.get(name, self._listing)}, tensor {name}"

    def read(self, name: str) -> torch.Tensor:
        if name not in self:
            raise ValueError(f"{self.place_of(name)}: it is missing")
        self.unread.discard(name)
        with _opened(self._files[name]) as file:  # the copy lets the mapping go, and its pages with it
            return file.get_tensor(name).to(self._device, copy=True)


def _sharded(index: Path) -> dict[str, Path]:
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(shard, str) for shard in listed.values()):
        raise ValueError(f"{index}: weight_map must map each tensor's name to a file's")
    files: dict[str, Path] = {}
    for shard in dict.fromkeys(listed.values()):
        file, promised = index.parent / shard, [name for name in listed if listed[name] == shard]
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing; {index.name} lists tensor {promised[0]} in it")
        if disputed := set(promised).symmetric_difference(_names_in(file)):
            name = min(disputed)
            raise ValueError(
                f"{file}, tensor {name}: it is {'missing' if name in promised else 'here'}, "
                f"but {index.name} lists it in {listed.get(name, 'no file')}"
            )
        files |= dict.fromkeys(promised, file)
    return files


def _names_in(file: Path) -> list[str]:
    with _opened(file) as tensors:
        return tensors.keys()


def _opened(file: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        if name := _first_cut_short(file):
            raise ValueError(f"{file}, tensor {name}: the file is truncated, and ends before this does") from error
        raise ValueError(f"{file} is truncated, damaged or not a safetensors file: {error}") from error


def _first_cut_short(file: Path) -> str | None:
    """The first tensor that the header promises and the file lacks, which safetensors does not say."""
    size = file.stat().st_size
    with file.open("rb") as stream, contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        header_size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(header_size if header_size < size else 0))
        ends = [(entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__"]
        return min((end, name) for end, name in ends if 8 + header_size + end > size)[1]
    return None
