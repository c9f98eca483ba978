"""Loads a block of keys or values, wherever and however it is stored."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime import message_code, report
from .arguments import Cache, Format, Pages, View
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
    live: tl.tensor  # the others may hold anything, NaN included, and are not read
    outer: tl.tensor  # the page, or the sequence
    inner: tl.tensor


@triton.jit
def find_slots(pages: Pages | None, source: Source, keys: tl.tensor, end: tl.tensor) -> Slots:
    live = keys < end
    if pages is not None:
        unsigned = keys.to(tl.uint32)
        entry = (unsigned // pages.SIZE).to(tl.int32) * pages.stride
        page = tl.load(pages.table + source.table_row + entry, mask=live, other=0)
        # One unsigned minimum keeps any entry inside the cache. `has_bad_page` finds it, outside the loop.
        outer = tl.minimum(page.to(tl.uint32), tl.cast(pages.count - 1, tl.uint32)).to(tl.int32)
        inner = (unsigned % pages.SIZE).to(tl.int32)
    else:
        outer, inner = source.sequence, source.token + keys
    return Slots(keys, live, outer.to(tl.int64), inner.to(tl.int64))


@triton.jit
def has_bad_page(pages: Pages, source: Source, start: tl.tensor, end: tl.tensor, status: tl.tensor) -> tl.tensor:
    """Check and report the pages of the keys in `start..end`."""
    last = tl.where(start < end, tl.cdiv(end, pages.SIZE), 0)
    worst = tl.zeros((_CHECK_BLOCK,), pages.table.dtype.element_ty)
    for first in range(start // pages.SIZE, last, _CHECK_BLOCK):
        entry = first + tl.arange(0, _CHECK_BLOCK)
        page = tl.load(pages.table + source.table_row + entry * pages.stride, mask=entry < last, other=0)
        worst = tl.where((page < 0) | (page >= pages.count), page, worst)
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
def load_block(
    cache: Cache, source: Source, slots: Slots, DTYPE: tl.constexpr, USED_TWICE: tl.constexpr = False
) -> tl.tuple:
    """The stored values, not yet scaled, as a tuple of `[keys, words]` pieces.

    Words that two products use are widened once, as they arrive: otherwise Triton would not load them ahead.
    """
    if cache.directory is not None:
        entry = cache.directory + 3 * source.sequence
        units = tl.load(entry) + source.head * tl.load(entry + 2) + slots.inner * tl.load(entry + 1)
        starts = cache.words.data + units * cache.format.UNIT
    else:
        starts = slot_pointers(cache.words, slots.outer, slots.inner, source.head)
    live = slots.live[:, None]
    if cache.format.WORDS < cache.format.BLOCK:
        live &= (tl.arange(0, cache.format.BLOCK) < cache.format.WORDS)[None, :]
    words = tl.load(starts[:, None] + word_offsets(cache.words, cache.format)[None, :], mask=live, other=0.0)

    pieces: tl.tuple = ()
    for piece in tl.static_range(cache.format.PIECES):
        if cache.format.PACKING == "none":
            pieces += (as_operand(words, DTYPE),)
        else:
            pieces += (widen(words, cache.format.PACKING, piece, DTYPE, USED_TWICE),)
    return pieces


@triton.jit
def token_factors(view: View, source: Source, slots: Slots, batch: tl.tensor, SCALES: tl.constexpr) -> tl.tensor:
    """A scale or an offset for each key, to broadcast over a block of scores. `batch` is a scalar or a column."""
    if SCALES == "slot":
        pointers = slot_pointers(view, slots.outer, slots.inner, source.head)[None, :]
    else:
        positions = (source.position + slots.keys).to(tl.int64)
        pointers = slot_pointers(view, batch.to(tl.int64), positions[None, :], source.head)
    return tl.load(pointers, mask=slots.live[None, :], other=0.0).to(tl.float32)


@triton.jit
def channel_factors(view: View, head: tl.tensor, channels: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """A scale or an offset for each channel of a head, as a row."""
    pointers = view.data + head * view.strides[2] + channels * view.strides[3]
    return tl.load(pointers, mask=channels < DIM, other=0.0).to(tl.float32)[None, :]
