"""Loads a block of keys or values, wherever and however it is stored."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime import message_code, report
from .arguments import Cache, Format, Pages, Spec, View
from .widen import as_operand, widen

_BAD_PAGE = message_code("page_table[{index}] names page {value}, which the cache does not have")
_CHECK_BLOCK = tl.constexpr(256)


class Source(NamedTuple):
    """Whose keys a tile reads."""

    sequence: tl.tensor
    head: tl.tensor
    token: tl.tensor  # where key 0 is stored, if not in pages
    position: tl.tensor  # key 0's column in masks and in scales by position
    table_row: tl.tensor  # the offset of its pages in the table


class Slots(NamedTuple):
    """Where a block of keys is stored."""

    keys: tl.tensor
    count: tl.tensor  # the slots from here on may hold anything, NaN included, and are not read
    outer: tl.tensor  # the page, or the sequence
    start: tl.tensor  # a key is token `start + inner` of it: a scalar, and what seldom changes from block to block
    inner: tl.tensor


@triton.jit
def find_slots(
    pages: Pages | None, source: Source, first: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr, ALIGNED: tl.constexpr
) -> Slots:
    """Of `BLOCK` keys from `first`, which is a multiple of `BLOCK` if `ALIGNED`."""
    place = tl.arange(0, BLOCK)
    if pages is None:
        outer, start, inner = source.sequence, source.token + first, place
    elif ALIGNED and pages.SIZE % BLOCK == 0:
        outer, start, inner = _load_pages(pages, source, first, 0, first < end), first % pages.SIZE, place
    elif ALIGNED and BLOCK % pages.SIZE == 0:
        later = tl.arange(0, BLOCK // pages.SIZE)
        whole = _load_pages(pages, source, first, later, later * pages.SIZE < end - first)
        outer = tl.broadcast_to(whole[:, None], (BLOCK // pages.SIZE, pages.SIZE)).reshape(BLOCK)
        start, inner = 0, place % pages.SIZE
    else:
        outer = _load_pages(pages, source, first + place, 0, place < end - first)
        start, inner = 0, (first + place).to(tl.uint32) % pages.SIZE
    return Slots(first + place, end - first, outer.to(tl.int64), tl.cast(start, tl.int64), inner.to(tl.int64))


@triton.jit
def _load_pages(pages: Pages, source: Source, key: tl.tensor, later: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The page that comes `later` pages after the one that holds `key`."""
    entry = (tl.cast(key, tl.uint32) // pages.SIZE).to(tl.int32)
    page = tl.load(pages.table + source.table_row + entry * pages.stride + later * pages.stride, mask=live, other=0)
    # One unsigned minimum keeps any entry inside the cache. `has_bad_page` finds it, outside the loop.
    return tl.minimum(page.to(tl.uint32), tl.cast(pages.last, tl.uint32))


@triton.jit
def has_bad_page(pages: Pages, source: Source, start: tl.tensor, end: tl.tensor, status: tl.tensor) -> tl.tensor:
    """Check and report the pages of the keys in `start..end`."""
    last = tl.where(start < end, tl.cdiv(end, pages.SIZE), 0)
    worst = tl.zeros((_CHECK_BLOCK,), pages.table.dtype.element_ty)
    for first in range(start // pages.SIZE, last, _CHECK_BLOCK):
        entry = first + tl.arange(0, _CHECK_BLOCK)
        page = tl.load(pages.table + source.table_row + entry * pages.stride, mask=entry < last, other=0)
        worst = tl.where((page < 0) | (page > pages.last), page, worst)
    found = tl.max((worst != 0).to(tl.int32)) != 0
    if found:
        report(status, _BAD_PAGE, source.sequence, worst, worst != 0)
    return found


@triton.jit
def word_offsets(words: View, format: Format) -> tl.tensor:
    word = tl.arange(0, format.BLOCK)
    if format.RUN == 0:
        offsets = word.to(tl.int64) * words.strides[3]
    else:
        offsets = (word // format.RUN).to(tl.int64) * words.strides[3] + (word % format.RUN) * words.strides[4]
    return offsets


@triton.jit
def slot_pointers(view: View, outer: tl.tensor, inner: tl.tensor, head: tl.tensor) -> tl.tensor:
    return view.data + head.to(tl.int64) * view.strides[2] + (outer * view.strides[0] + inner * view.strides[1])


@triton.jit
def is_live(slots: Slots) -> tl.tensor:
    return tl.arange(0, slots.keys.shape[0]) < slots.count


@triton.jit
def load_block(cache: Cache, source: Source, slots: Slots, SPEC: Spec, USED_TWICE: tl.constexpr = False) -> tl.tuple:
    """The stored values, not yet scaled, as a tuple of `[keys, words]` pieces.

    Words that two products use are widened once, as they arrive: otherwise Triton would not load them ahead.
    """
    # The threads take ROUND keys at a time. Split there, a thread's keys share an address and a bound, plus constants.
    KEY_BITS: tl.constexpr = cache.format.BLOCK * cache.words.data.dtype.element_ty.primitive_bitwidth
    ROUND: tl.constexpr = max(128 * 32 * SPEC.WARPS // KEY_BITS, 1)
    if cache.directory is not None:
        entry = cache.directory + 3 * source.sequence
        units = tl.load(entry) + source.head * tl.load(entry + 2) + slots.inner * tl.load(entry + 1)
        fixed = cache.words.data + units * cache.format.UNIT
        moving = slots.start * tl.load(entry + 1) * cache.format.UNIT
    else:
        fixed = slot_pointers(cache.words, 0, slots.inner & (ROUND - 1), source.head)
        moving = slots.outer * cache.words.strides[0] + (slots.start + (slots.inner & -ROUND)) * cache.words.strides[1]
        moving = moving[:, None]
    place = tl.arange(0, SPEC.BLOCK_N)[:, None]
    live = (place & -ROUND) < slots.count - (place & (ROUND - 1))
    if cache.format.WORDS < cache.format.BLOCK:
        live &= (tl.arange(0, cache.format.BLOCK) < cache.format.WORDS)[None, :]
    words = tl.load(fixed[:, None] + word_offsets(cache.words, cache.format)[None, :] + moving, mask=live, other=0.0)

    pieces: tl.tuple = ()
    for piece in tl.static_range(cache.format.PIECES):
        if cache.format.PACKING == "none":
            pieces += (as_operand(words, SPEC.DTYPE),)
        else:
            pieces += (widen(words, cache.format.PACKING, piece, SPEC.DTYPE, USED_TWICE),)
    return pieces


@triton.jit
def token_factors(view: View, source: Source, slots: Slots, batch: tl.tensor, SCALES: tl.constexpr) -> tl.tensor:
    """A scale or an offset for each key, to broadcast over a block of scores. `batch` is a scalar or a column."""
    if SCALES == "slot":
        pointers = slot_pointers(view, slots.outer, slots.start + slots.inner, source.head)[None, :]
    else:
        positions = (source.position + slots.keys).to(tl.int64)
        pointers = slot_pointers(view, batch.to(tl.int64), positions[None, :], source.head)
    return tl.load(pointers, mask=is_live(slots)[None, :], other=0.0).to(tl.float32)


@triton.jit
def channel_factors(view: View, head: tl.tensor, channels: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """A scale or an offset for each channel of a head, as a row."""
    pointers = view.data + head * view.strides[2] + channels * view.strides[3]
    return tl.load(pointers, mask=channels < DIM, other=0.0).to(tl.float32)[None, :]
