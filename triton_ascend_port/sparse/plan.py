"""Which kernel runs a shape, on what tiles. The defaults come from data sheets; a card's table may overrule them."""

import functools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ..runtime import Card, cdiv, next_power_of_2
from ..runtime.gluon import ARENA_OVERHEAD
from .packing import STEP, STRIP
from .wgmma import stage_bytes

Kernel = Literal["portable", "mma", "wgmma"]

_FEW_TOKENS = 16
_MAX_SPLITS = 16
_MAX_STAGES = 8
# In bytes a clock, and clocks.
_L2_TO_ONE_SM = 40
_MEMORY_TO_ALL_SMS = 1700
_MEETING_OF_SPLITS = 2000
_SPARE_WARP = 16  # for each step: it still draws power, so full tiles win a near tie


class Plan(NamedTuple):
    kernel: Kernel
    tokens: int  # of a tile
    rows: int  # weight rows of a tile; for wgmma, at most a strip for each warp
    warps: int  # that multiply
    splits: int = 1  # programs that share a tile's K
    k_warps: int = 1  # mma: warps that take turns along K
    stages: int = 0  # wgmma: depth of the ring

    def tiles(self, m: int, n: int) -> int:
        return cdiv(m, self.tokens) * cdiv(n, self.rows)


def sparse_kernels(card: Card) -> frozenset[Kernel]:
    """The sparse-tensor-core kernels whose instructions the card has."""
    if card.interpreted:
        return frozenset()
    return frozenset(("mma", "wgmma") if card.arch == 90 else ("mma",))


@functools.lru_cache(maxsize=4096)
def plan_matmul(m: int, n: int, k: int, card: Card, usable: frozenset[Kernel]) -> Plan:
    steps, bucket = cdiv(k, STEP.value), next_power_of_2(m)
    default = _default(m, n, steps, card, usable)
    if usable != sparse_kernels(card) or steps == 0:
        return default
    return card.choose(default, lambda: _candidates(bucket, n, steps, card), "sparse", m=bucket, n=n, k=k)


def _candidates(m: int, n: int, steps: int, card: Card) -> Iterator[Plan]:
    """The default and its nearest rivals. Integer sums make every plan give the same bits."""
    kernels = sparse_kernels(card)
    yield (default := _default(m, n, steps, card, kernels))
    if not kernels:
        yield default._replace(rows=default.rows // 2)
    if "wgmma" in kernels:
        ranked = sorted(_wgmma_plans(m, n, steps, card), key=lambda plan: _clocks(plan, m, n, steps, card))
        yield from ranked[: 1 if m <= _FEW_TOKENS else 3]
        # Where the estimate may be wrong: what idle SMs, a meeting of splits, and the other shapes of tile cost.
        yield max(ranked[:16], key=lambda plan: min(_filled(plan, m, n, card), 0.93))
        yield next(plan for plan in ranked if plan.splits == 1)
        yield from [plan for plan in ranked if plan.tokens != ranked[0].tokens][:1]
        if m > _FEW_TOKENS:
            yield ranked[0]._replace(stages=ranked[0].stages // 2 + 1)
    if "mma" in kernels and (m <= 2 * _FEW_TOKENS or "wgmma" not in kernels):
        yield (plan := _mma_plan(m, n, steps, card))
        if plan.k_warps > 1:
            warps = plan.warps // 2 if plan.warps > 4 else 8
            yield plan._replace(warps=warps, k_warps=warps)
            if 2 * plan.splits <= min(steps // 4, _MAX_SPLITS):
                yield plan._replace(splits=2 * plan.splits)
            if plan.tokens > 8:
                warps = min(plan.warps, 8)
                yield plan._replace(rows=3 * STRIP.value - plan.rows, warps=warps, k_warps=warps)


def _filled(plan: Plan, m: int, n: int, card: Card) -> float:
    items = plan.tiles(m, n) * plan.splits
    return items / (cdiv(items, card.sm_count) * card.sm_count)


def _default(m: int, n: int, steps: int, card: Card, usable: frozenset[Kernel]) -> Plan:
    if not usable or steps == 0:
        return Plan("portable", 16 if m <= 16 else 128, 256 if card.interpreted else 64, warps=4)
    if "wgmma" in usable and (m > _FEW_TOKENS or "mma" not in usable):
        return min(_wgmma_plans(m, n, steps, card), key=lambda plan: _clocks(plan, m, n, steps, card))
    return _mma_plan(m, n, steps, card)


def _mma_plan(m: int, n: int, steps: int, card: Card) -> Plan:
    tokens = min(32, max(8, next_power_of_2(m)))
    side_by_side = Plan("mma", tokens, 8 * STRIP.value, warps=4)  # its warps share their activations in L1
    if m > tokens and side_by_side.tiles(m, n) >= card.sm_count:
        return side_by_side
    # A warp with two strips loads the activations half as often, which matters from two octets of tokens.
    wide = tokens > 8 and 10 * cdiv(m, tokens) * cdiv(n, 2 * STRIP.value) >= 9 * card.sm_count
    plan = Plan("mma", tokens, STRIP.value * (2 if wide else 1), warps=4)
    tiles = plan.tiles(m, n)
    splits = max(1, min(card.sm_count // tiles, steps // 4, _MAX_SPLITS))
    # As many warps as leave every program resident, since a thin second wave could not keep memory busy.
    warps = 16
    while warps > 4 and (warps * cdiv(tiles, card.sm_count) > resident_warps(plan) or warps * splits >= 2 * steps):
        warps //= 2
    return plan._replace(warps=warps, k_warps=warps, splits=splits)


def resident_warps(plan: Plan) -> int:
    """How many warps of an `mma` plan fit in an SM's registers. Its launch caps their use to make that so."""
    if plan.tokens == 8:
        return 32
    return 16 if plan.tokens == 16 or plan.rows == STRIP.value else 8


def _wgmma_plans(m: int, n: int, steps: int, card: Card) -> Iterator[Plan]:
    for tokens in (128, 64, 32):
        if tokens == 32 or tokens < 2 * m:
            for strips in range(8, 2, -1):
                warps = next_power_of_2(strips)
                room = (card.shared_bytes - ARENA_OVERHEAD - 1024) // stage_bytes(tokens, warps * STRIP.value)
                plan = Plan("wgmma", tokens, strips * STRIP.value, warps, stages=min(_MAX_STAGES, room))
                most = min(card.sm_count // plan.tiles(m, n), steps // 2, _MAX_SPLITS)
                yield from (plan._replace(splits=splits) for splits in range(1, max(1, most) + 1))


def _clocks(plan: Plan, m: int, n: int, steps: int, card: Card) -> float:
    """A rough time, good for ranking. A step waits for its bytes: at no tile size are the tensor cores slower."""
    items = plan.tiles(m, n) * plan.splits
    spare = plan.warps - plan.rows // STRIP.value
    step = stage_bytes(plan.tokens, plan.rows) / _L2_TO_ONE_SM + spare * _SPARE_WARP
    loop = cdiv(steps, plan.splits) * step
    sums = min(m, plan.tokens) * plan.warps * STRIP.value
    epilogue = 2 * sums / _L2_TO_ONE_SM
    if plan.splits > 1:
        epilogue += _MEETING_OF_SPLITS + 4 * sums * plan.splits / _L2_TO_ONE_SM
    waves = cdiv(items, card.sm_count)
    weights = n * steps * STEP.value * 0.625 / _MEMORY_TO_ALL_SMS
    # A soft maximum: of two plans that memory bounds, the one with the less for each SM to do is the safer.
    return math.hypot(weights, waves * loop) + waves * epilogue
