"""The attention kernel: prefill, decode and the shared prefix are this one loop at different tile sizes."""

import triton
import triton.language as tl

from ...runtime import message_code, report
from ...runtime.chaining import let_next_kernel_start
from .arguments import Band, KeysAndValues, LengthTables, Output, Query, Scoring, Sizes, Spec
from .cache import Source, find_slots, has_bad_page, load_block
from .output import finish
from .parts import merge_both_launches, store_part, store_part_count
from .rows import KEYLESS, place_tile
from .schedule import TILE_COST, Tile, listed_tile, my_share, owner, uniform_tile
from .scores import apply_band, apply_planes, apply_tree, find_tree, load_queries, score
from .softmax import end_softmax, start_softmax, update_softmax

_STALE = message_code(
    "the schedule was made for other lengths of sequence {index}; call its refresh() after they change"
)


@triton.jit(do_not_specialize=["table_stride", "heads", "tiles", "blocks", "tile_length", "section", *Sizes._fields])
def attention_kernel(
    query: Query,
    kv: KeysAndValues,
    scoring: Scoring,
    output: Output,
    lengths: LengthTables,
    band: Band,
    table: tl.tensor | None,
    records: tl.tensor | None,
    merged: tl.tuple | None,
    status: tl.tensor,
    table_stride: tl.tensor,
    heads: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    tile_length: tl.tensor,
    section: tl.tensor,
    batch: tl.tensor,
    query_rows: tl.tensor,
    kv_rows: tl.tensor,
    prefix_rows: tl.tensor,
    max_queries: tl.tensor | None,
    max_positions: tl.tensor | None,
    SPEC: tl.constexpr,
) -> None:
    """With `records`, a program takes its share of the schedule. Without, it takes one whole tile.

    `merged` is the scratch of an earlier launch and of this one, if this one must merge both.
    """
    if SPEC.CHAINED:
        let_next_kernel_start()  # it never starts early itself: its programs would crowd onto the first free SMs
    count, parts = 1, 0
    if records is not None:
        share = my_share(table, heads, tiles, tile_length)
        count = share.tile_count

    for step in tl.range(count, disable_licm=True):  # what is hoisted would hold registers through the key loop
        number = tl.program_id(0)
        if records is not None:
            # The first tile comes last. The others begin at their first key, so programs meet the same keys in L2.
            number = share.first_tile + (step + 1) % count
        if table is not None:
            tile = listed_tile(table, number)
        else:
            tile = uniform_tile(number, heads, tiles, blocks, tile_length, section)
        start, end = 0, tile.length
        if records is not None:
            start = tl.maximum(share.start - tile.start, 0).to(tl.int32)
            end = tl.minimum(share.end - tile.start, tile.length).to(tl.int32)

        rows, out, lse = _attend(
            tile,
            tl.maximum(start - TILE_COST, 0),
            end - TILE_COST,
            query,
            kv,
            scoring,
            lengths,
            Sizes(batch, query_rows, kv_rows, prefix_rows, max_queries, max_positions),
            band,
            table_stride,
            status,
            table is not None,
            SPEC,
        )

        if records is None or end - start == tile.length:
            finish(output, rows, out, lse, SPEC.VALUE_DIM)
        else:
            store_part(records, start > 0, rows, out, lse)
            if start == 0:
                parts = owner(share, tile.start + tile.length - 1) - tl.program_id(0) + 1
    if records is not None:
        store_part_count(records, parts, SPEC.BLOCK_M, SPEC.BLOCK_V)
    if merged is not None:
        merge_both_launches(merged[0], merged[1], table, share, parts, output, SPEC)


@triton.jit
def _attend(
    tile: Tile,
    first_block: tl.tensor,
    end_block: tl.tensor,
    query: Query,
    kv: KeysAndValues,
    scoring: Scoring,
    lengths: LengthTables,
    sizes: Sizes,
    band: Band,
    table_stride: tl.tensor,
    status: tl.tensor,
    LISTED: tl.constexpr,
    SPEC: Spec,
) -> tl.tuple:
    """A tile's rows, and their output and log-sum-exp over a range of its key blocks."""
    sequence, rows, sight, keys = place_tile(tile, lengths, sizes, band, SPEC)
    start = keys.start + first_block * SPEC.BLOCK_N
    end = tl.minimum(keys.start + end_block * SPEC.BLOCK_N, keys.end)
    open_end, faulty = keys.open_end, sight.faulty
    if SPEC.IS_PREFIX:
        source = Source(tile.sequence, tile.head, 0, 0, 0)
        batch = rows.batch[:, None]
    else:
        table_row = tile.sequence.to(tl.int64) * table_stride
        source = Source(tile.sequence, tile.head, sequence.kv_start, sequence.position, table_row)
        batch = tile.sequence
    if LISTED:
        length = tl.cdiv(keys.end - keys.start, SPEC.BLOCK_N) + TILE_COST
        stale = (length != tile.length) | (sequence.row_count != tile.row_count)
        report(status, _STALE, tile.sequence, length, stale)
        faulty |= stale
    if scoring.tree is not None:
        tree = find_tree(scoring, lengths, sequence, tile.sequence, status)
        open_end = tl.minimum(open_end, tree.first_key)
        faulty |= tree.faulty

    queries = load_queries(query, kv, scoring, rows, tile.head, SPEC)
    if kv.pages is not None:
        faulty |= has_bad_page(kv.pages, source, start, end, status)
    state = start_softmax(kv.value, SPEC.BLOCK_M, SPEC.BLOCK_N)
    steps = tl.cdiv(end - start, SPEC.BLOCK_N)
    # Always one step: where the loop may be skipped, ptxas serialises every `wgmma` of a tile that is this wide.
    PADDED: tl.constexpr = SPEC.BLOCK_M >= 64 and SPEC.BLOCK_V >= 256
    if PADDED:
        steps = tl.maximum(steps, 1)
        tl.assume(steps > 0)
    for step in range(steps):
        first = start + step * SPEC.BLOCK_N
        slots = find_slots(kv.pages, source, first, end, SPEC.BLOCK_N, band.first is None)
        key_block = load_block(kv.key, source, slots, SPEC, kv.VALUE_IS_KEY)
        scores = score(queries, key_block, kv, scoring, source, slots, batch, SPEC)
        scores = apply_planes(scores, scoring, rows, sight, source.position + slots.keys)
        if (keys.open_start > first) | (open_end - SPEC.BLOCK_N < first):
            scores = apply_band(scores, band, sight, first)
            if scoring.tree is not None:
                scores = apply_tree(scores, scoring, tree, rows, sight.query - sequence.query_start, slots)
        if kv.VALUE_IS_KEY:
            value_block = key_block
        else:
            value_block = load_block(kv.value, source, slots, SPEC)
        state = update_softmax(state, scores, queries.factor, value_block, kv.value, scoring, source, slots, batch)

    out, lse = end_softmax(state, kv.value, tile.head, SPEC)
    # Rows of padding rode along unmasked.
    kept = (rows.kind >= KEYLESS) & ~faulty
    if PADDED:
        kept &= start < end
    blank = tl.where(faulty, float("nan"), tl.zeros_like(lse))
    return rows, tl.where(kept[:, None], out, blank[:, None]), tl.where(kept, lse, blank - float("inf"))
