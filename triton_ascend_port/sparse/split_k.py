"""Several programs share a tile's K. Each leaves its int32 sums in a workspace, and the last to arrive finishes.

Nobody waits, and integer sums do not depend on the order of arrival.

Arrivals are counted in a 64-bit word for each tile. A zeroed counter would cost a second launch, or else state that
streams and graphs must not share. So the word counts from `MARK`: whoever finds anything else there starts the count,
and whoever finishes wipes it, so no launch leaves a mark behind. The workspace can then be any allocation. Only other
data that matched the mark could mislead it, and the mark is 54 bits drawn at import, which no input depends on.
"""

import secrets

import triton
import triton.language as tl

MARK = 1 << 62 | secrets.randbits(54) << 8


def workspace_words(tiles: int, splits: int, tile_size: int) -> int:
    """The counters, 128 bytes apart, and then the sums."""
    return tiles * (32 + splits * tile_size)


@triton.jit
def _counter(workspace: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return (workspace + 32 * tile).to(tl.pointer_type(tl.int64))


@triton.jit
def peek(workspace: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """What `combine` takes as `seen`. Call this before the main loop, which hides its latency."""
    return tl.load(_counter(workspace, tile), volatile=True)


@triton.jit
def combine(
    sums: tl.tensor,
    slot: tl.tuple,
    parts: tl.tuple,
    workspace: tl.tensor,
    mark: tl.tensor,
    seen: tl.tensor,
    tile: tl.tensor,
    tiles: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """Returns the sums, and whether this program came last, in which case they are those of the whole of K.

    The two terms of `slot` add up to a number for each of the tile's elements. `parts` are disjoint masks of those that
    count. One round trip fetches one part of `AT_ONCE` splits.
    """
    SIZE: tl.constexpr = sums.shape[0] * sums.shape[1]
    counter = _counter(workspace, tile)
    partials = workspace + 32 * tiles + tile * splits * SIZE
    for part in tl.static_range(len(parts)):
        tl.store(partials + split * SIZE + slot[0] + slot[1], sums, parts[part])
    # A count that has started is never 0 before this program arrives, so at most one of these swaps succeeds.
    tl.atomic_cas(counter, tl.where(seen >> 8 == mark >> 8, 0, seen), mark, sem="relaxed", scope="gpu")
    tl.debug_barrier()  # one thread releases the stores of all
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") - mark == splits - 1
    if last:
        tl.store(counter, 0)
        for part in tl.static_range(len(parts)):
            for first in range(1, splits, AT_ONCE):
                for ahead in tl.static_range(AT_ONCE):
                    other = split + first + ahead
                    sources = partials + tl.where(other < splits, other, other - splits) * SIZE + slot[0] + slot[1]
                    sums += tl.load(sources, parts[part] & (first + ahead < splits), 0, cache_modifier=".cg")
    return sums, last
