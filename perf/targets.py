"""Every speed and memory target, in one table. Those of the sweeps were set for an H100."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .cases import Row

Figure = Callable[[Row], float | None]  # None where the row does not tell, as when a peer could not run
Scope = Callable[[Row], bool]


class Bound(NamedTuple):
    text: str  # with {} for the number
    figure: Figure
    limit: float
    most: bool = False  # the figure must not pass `limit`, rather than reach it
    form: str = "{:.3g}x"

    def __str__(self) -> str:
        return self.text.format(self.form.format(self.limit))


class Target(NamedTuple):
    source: str  # whose rows it is about: a sweep, "every sweep", or a kind of host figure
    cases: str
    scope: Scope
    bound: Bound


class Verdict(NamedTuple):
    target: Target
    row: Row
    figure: float

    @property
    def score(self) -> float:
        """1 is just met, and 0.5 is short by a factor of two."""
        limit, figure = self.target.bound.limit, self.figure
        if self.target.bound.most:
            return limit / figure if figure > 0 else math.inf
        return figure / limit

    @property
    def met(self) -> bool:
        return self.score >= 1

    def __str__(self) -> str:
        return self.target.bound.form.format(self.figure)


def _speedup(limit: float, over: str, *peers: str) -> Bound:
    """Over the fastest of `peers` that ran; by default, of all."""

    def figure(row: Row) -> float | None:
        times = [time for name, time in row["peers_us"].items() if name in peers or not peers]
        return min(times) / row["ours_us"] if times else None

    return Bound(f"at least {{}} {over}", figure, limit)


def _bandwidth(limit: float) -> Bound:
    return Bound("at least {} of copy bandwidth", lambda row: row["of_copy_bandwidth"], limit, form="{:.0%}")


def _at_most(limit: float, form: str, text: str, figure: Figure) -> Bound:
    return Bound(f"at most {{}} {text}".strip(), figure, limit, True, form)


def _growth(limit: float, of: str) -> Bound:
    def figure(row: Row) -> float | None:
        return row["growth"][of] and row["growth"][of] / row["growth"]["work"]

    return Bound(f"{of} grows at most {{}} as much as the work", figure, limit, True)


def _where(also: Scope = lambda row: True, /, *, eager: bool = False, **wanted: Any) -> Scope:
    """Rows whose own members or facts are the value wanted, or in its range or tuple."""

    def scope(row: Row) -> bool:
        known = row | row.get("facts", {})
        fits = (
            key in known and (known[key] in value if isinstance(value, range | tuple) else known[key] == value)
            for key, value in wanted.items()
        )
        return row.get("eager", False) == eager and all(fits) and also(row)

    return scope


def _on_own_gpus(row: Row) -> bool:
    return row["gpus"] == row["ranks"] > 1


def _reads_over(megabytes: int) -> Scope:
    return lambda row: row["bytes_moved"] > megabytes << 20


def _weighs_over_32_mb(row: Row) -> bool:
    return 0.625 * row["facts"]["N"] * row["facts"]["K"] > 32 << 20


def _mostly_communicates(row: Row) -> bool:
    parts = row["parts_us"]
    return _on_own_gpus(row) and "serial" in parts and parts["communication"] >= 0.4 * parts["serial"]


def _for(source: str, *lines: tuple) -> list[Target]:
    return [Target(source, cases, scope, bound) for cases, scope, *bounds in lines for bound in bounds]


_FEW, _MIDDLE, _MANY = range(33), range(33, 2048), range(2048, 1 << 31)
_MATMUL, _SPARSELT = "sparse_quant_matmul", "cuSPARSELt + scale"
_TORCH = "cuDNN, gathered", "FlashAttention-2, gathered", "FlexAttention"
_FLASHINFER = _speedup(1, "FlashInfer", "FlashInfer")
_SYMM_MEM = _speedup(1, "symm_mem without multicast", "symm_mem", "symm_mem one shot", "symm_mem two shots")
_GROUPED, _NORM = "torch._grouped_mm in bf16", "all_reduce_rms_norm"
_STEPS = ("TokenExchange.dispatch", "TokenExchange.reply", "TokenExchange.combine")
_BARE = _at_most(2, "{:.3g}x", "bare launches", lambda row: row["ours_us"] / row["bare_us"])


def _launches(limit: int) -> Bound:
    return _at_most(limit, "{:g}", "launch" if limit == 1 else "launches", lambda row: row["launches"])


def _seconds(limit: float) -> Bound:
    return _at_most(limit, "{:.2g} s", "", lambda row: row["seconds"])


def _scratch(limit: float) -> Bound:
    return _at_most(limit, "{:.2g} MiB", "beside the results", lambda row: row["scratch_bytes"] / 2**20)


# fmt: off
TARGETS = [
    *_for(
        "sparse",
        ("M <= 32", _where(op=_MATMUL, M=_FEW), _speedup(1, _SPARSELT, _SPARSELT)),
        ("M <= 32, weight over 32 MB", _where(_weighs_over_32_mb, op=_MATMUL, M=_FEW),
            _bandwidth(0.85), _speedup(2.5, "bf16", "bf16")),
        ("M <= 32, eager `SparseLinear`", _where(eager=True, op="SparseLinear", interface="nn", M=_FEW),
            _speedup(2, "torch's semi-structured path", "torch semi-structured")),
        ("32 < M < 2048", _where(op=_MATMUL, M=_MIDDLE),
            _speedup(1, "dense int8 and bf16", "dense int8 + scale", "bf16"), _speedup(0.9, _SPARSELT, _SPARSELT)),
        ("M >= 2048", _where(op=_MATMUL, M=_MANY), _speedup(0.9, _SPARSELT, _SPARSELT), _speedup(2, "bf16", "bf16")),
        ("M >= 2048, K = 4096", _where(op=_MATMUL, M=_MANY, K=4096), _speedup(1.2, _SPARSELT, _SPARSELT)),
    ),
    *_for(
        "attention",
        ("paged decode", _where(kind="paged decode"), _FLASHINFER),
        ("paged decode, over 64 MB", _where(_reads_over(64), kind="paged decode"), _bandwidth(0.9)),
        ("ragged decode; mixed batch", _where(kind=("ragged decode", "mixed")),
            _speedup(2, "the best torch path", *_TORCH), _FLASHINFER),
        ("int8 or fp8 cache", _where(kind=("int8 decode", "fp8 decode")), _speedup(1.7, "the best bf16 decode")),
        ("int4 cache", _where(kind="int4 decode"), _speedup(2.5, "the best bf16 decode")),
        ("prefix of 8192 shared by 32", _where(kind="shared prefix"), _speedup(5, "the best plain paged decode")),
        ("MLA decode, 16 heads", _where(kind="MLA decode", heads=16), _bandwidth(0.8)),
        ("causal prefill, 2k to 32k", _where(kind="prefill", tokens=range(2048, 32769)),
            _speedup(0.7, "cuDNN; the goal is 1x", "cuDNN")),
    ),
    *_for(
        "dispatch",
        ("several GPUs, round trip of 128 tokens", _where(_on_own_gpus, eager=True, op="TokenExchange", tokens=128),
            _speedup(2, "the NCCL loop")),
        ("one GPU, each leg of 512 tokens", _where(kind="leg", tokens=512), _bandwidth(0.8)),
        ("one GPU, each leg of 1 to 128 tokens", _where(kind="leg", tokens=range(129)), _speedup(2, "plain torch")),
        ("`grouped_matmul`, bf16", _where(op="grouped_matmul", kind="bf16"), _speedup(1, "torch's", _GROUPED)),
        ("`grouped_matmul`, int8, decode", _where(op="grouped_matmul", kind="int8", rows_each=range(65)),
            _speedup(1.6, "torch's bf16", _GROUPED)),
    ),
    *_for(
        "collectives",
        ("one GPU, flags set, M >= 2048", _where(kind="flags set", M=_MANY), _speedup(0.9, "cuBLAS")),
        ("one GPU, int8 weights, M <= 32", _where(kind="int8", M=_FEW), _speedup(1.7, "bf16 cuBLAS")),
        ("one GPU, int4 weights, M <= 32", _where(kind="int4", M=_FEW), _speedup(2.5, "bf16 cuBLAS")),
        ("several GPUs, M >= 2048", _where(_on_own_gpus, kind="dense", M=_MANY),
            Bound("at least {} overlap", lambda row: row.get("overlap"), 0.85, form="{:.0%}"), _SYMM_MEM),
        ("the same, where 40% of the serial time is communication", _where(_mostly_communicates, kind="dense", M=_MANY),
            _speedup(1.5, "NCCL + cuBLAS", "NCCL + cuBLAS")),
        (f"several GPUs, `{_NORM}`, M <= 64", _where(_on_own_gpus, op=_NORM, M=range(65)),
            _speedup(2, "NCCL + norm", "NCCL + norm")),
        (f"several GPUs, `{_NORM}`, M = 1024", _where(_on_own_gpus, op=_NORM, M=1024),
            _speedup(1.5, "NCCL + norm", "NCCL + norm")),
    ),
    *_for(
        "every sweep",
        ("ten times the usual size", _where(lambda row: "growth" in row), _growth(1.1, "time"), _growth(1, "memory")),
    ),
    *_for(
        "overhead",
        ("every call through `tap` and `npu`", _where(interface=("tap", "npu")), _BARE),
        ("sparse matmul", _where(op=(_MATMUL, f"{_MATMUL}, 32 tokens")), _launches(1)),
        ("decode attention on a reused schedule", _where(op="fused_attention"), _launches(2)),
        ("`dispatch`, `reply`, `combine`", _where(op=_STEPS), _launches(1)),
        ("`receive`", _where(op="TokenExchange.receive"), _launches(2)),
    ),
    *_for(
        "startup",
        ("import, after torch and Triton", _where(step="import"), _seconds(0.3)),
        ("packing a 4096 x 14336 weight on two cores", _where(step="pack"),
            _seconds(1), _at_most(0.625, "{:.3g}", "bytes a weight", lambda row: row["bytes_a_weight"])),
    ),
    *_for(
        "allocations",
        ("ten times the usual size", _where(), _growth(1, "memory")),
        ("sparse matmul, M >= 2048", _where(op=_MATMUL), _scratch(0.1)),
        ("token exchange", _where(op="TokenExchange"), _scratch(0.1)),
        ("decode attention, ten times the keys", _where(kind="paged decode"),
            _at_most(1, "{:.3g}x", "the memory", lambda row: row["growth"]["memory"])),
    ),
]
# fmt: on


def verdicts(source: str, row: Row) -> list[Verdict]:
    """On each target that holds for the row, and that it has the figure for."""
    sources = (source, "every sweep") if "sweep" in row else (source,)
    held = [target for target in TARGETS if target.source in sources and target.scope(row)]
    return [Verdict(target, row, figure) for target in held if (figure := target.bound.figure(row)) is not None]


def met(source: str, row: Row) -> bool | None:
    """None if no target could be judged."""
    found = verdicts(source, row)
    return all(verdict.met for verdict in found) if found else None


def of_sweeps(rows: Iterable[Row]) -> list[Verdict]:
    return [verdict for row in rows for verdict in verdicts(row["sweep"], row)]


def worst_of_each(found: Iterable[Verdict]) -> dict[Target, Verdict]:
    """The worst first."""
    worst: dict[Target, Verdict] = {}
    for verdict in sorted(found, key=lambda verdict: verdict.score):
        worst.setdefault(verdict.target, verdict)
    return worst
