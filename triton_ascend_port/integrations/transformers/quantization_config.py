"""The `quantization_config` of a compressed-tensors checkpoint: which layers it quantises, and how."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class Scheme(NamedTuple):
    """How a layer's input is quantised."""

    static: bool
    zero_point: bool


def matches(patterns: Iterable[str], name: str, module: torch.nn.Module) -> bool:
    """A pattern is a module's name, its class's name, or `re:` and an expression that matches its name's start."""
    return any(
        re.match(pattern[3:], name) if pattern.startswith("re:") else pattern in (name, type(module).__name__)
        for pattern in patterns
    )


def check_patterns(name: str, patterns: Any) -> list[str]:
    if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f"{name} must be a list of strings, got {patterns!r}")
    for pattern in patterns:
        try:
            re.compile(pattern[3:] if pattern.startswith("re:") else "")
        except re.error as error:
            raise ValueError(f"{name} holds the bad pattern {pattern!r}: {error}") from None
    return list(patterns)


@dataclass(frozen=True)
class Quantization:
    groups: list[tuple[list[str], Scheme]]  # each with its targets
    ignore: list[str]

    def scheme_of(self, name: str, module: torch.nn.Module) -> Scheme | None:
        """None for a module that stays in floating point. A target that names the module beats one for its class."""
        if matches(self.ignore, name, module):
            return None
        claims = [
            (2 if target == name else target.startswith("re:"), scheme)
            for targets, scheme in self.groups
            for target in targets
            if matches([target], name, module)
        ]
        return max(claims, key=lambda claim: claim[0])[1] if claims else None


class _Section:
    """One object of the JSON, which knows its own path."""

    def __init__(self, path: str, fields: Any) -> None:
        if not isinstance(fields, Mapping) or not fields:
            raise ValueError(f"{path} is {fields!r}, but a 2:4 W8A8 checkpoint needs it")
        self.path, self.fields = path, fields

    def section(self, key: str) -> "_Section":
        return _Section(f"{self.path}.{key}", self.fields.get(key))

    def require(self, key: str, *supported: Any, default: Any = None) -> Any:
        if (value := self.fields.get(key, default)) not in supported:
            raise ValueError(
                f"{self.path}.{key} is {value!r}, but only {' or '.join(map(repr, supported))} is supported"
            )
        return value

    def patterns(self, key: str) -> list[str]:
        return check_patterns(f"{self.path}.{key}", self.fields.get(key) or [])


def parse(fields: Any) -> Quantization:
    """Refuses, by name, each setting that `SparseLinear` cannot honour."""
    config = _Section("quantization_config", fields)
    config.require("quant_method", "compressed-tensors")
    groups = [config.section("config_groups").section(name) for name in config.section("config_groups").fields]
    schemes = [(group.patterns("targets"), _scheme(group)) for group in groups]
    config.require("format", "int-quantized")
    config.require("quantization_status", "compressed", "frozen")
    config.require("kv_cache_scheme", None)
    config.require("transform_config", None, {})
    if fields.get("sparsity_config"):  # whether a layer is 2:4 is for its tensors to say
        config.section("sparsity_config").require("format", "sparse-24-bitmask", "dense")
    return Quantization(schemes, config.patterns("ignore"))


def _scheme(group: _Section) -> Scheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    for each in (weights, inputs):
        each.require("type", "int", default="int")
        each.require("num_bits", 8, default=8)
    weights.require("strategy", "channel", "tensor")
    weights.require("symmetric", True, default=True)
    weights.require("dynamic", False, default=False)
    group.require("output_activations", None)
    group.require("format", "int-quantized", None)
    if inputs.require("dynamic", True, False, default=False):
        inputs.require("strategy", "token")
        inputs.require("symmetric", True, default=True)
        return Scheme(static=False, zero_point=False)
    inputs.require("strategy", "tensor")
    return Scheme(static=True, zero_point=not inputs.require("symmetric", True, False, default=True))


def describe(layers: Mapping[Scheme, list[str]], ignore: list[str]) -> dict[str, Any]:
    """The inverse of `parse`, for a bitmask checkpoint. `ignore` names the linear layers that are not in `layers`."""
    int8 = {"num_bits": 8, "type": "int"}
    groups = {
        f"group_{number}": {
            "targets": ["Linear"] if len(layers) == 1 else names,
            "weights": int8 | {"strategy": "channel", "symmetric": True, "dynamic": False},
            "input_activations": int8
            | {"strategy": "tensor" if static else "token", "symmetric": not zero_point, "dynamic": not static},
        }
        for number, ((static, zero_point), names) in enumerate(layers.items())
    }
    sparsity = {"format": "sparse-24-bitmask", "sparsity_structure": "2:4", "targets": ["Linear"], "ignore": ignore}
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignore,
        "sparsity_config": sparsity,
    }
