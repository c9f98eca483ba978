"""The groups in which the host hands arguments to the kernels. An absent feature is a `None` member.

Upper-case members are compile-time constants. Read them in place: a group assigned to a name loses its constants.
"""

from typing import NamedTuple

import triton.language as tl


class View(NamedTuple):
    """A tensor by its strides. A layout is nothing more, and an axis that is absent or broadcast has stride 0."""

    data: tl.tensor
    strides: tl.tuple


class Spec(NamedTuple):
    """What one launch is compiled for."""

    BLOCK_M: tl.constexpr  # rows of a tile; row r is token r // GROUP, head r % GROUP of one KV head's group
    BLOCK_N: tl.constexpr  # keys in a step of the loop
    GROUP: tl.constexpr
    DTYPE: tl.constexpr  # of both products' operands
    VALUE_DIM: tl.constexpr
    BLOCK_V: tl.constexpr
    IS_PREFIX: tl.constexpr  # the keys are the shared prefix, and a tile's rows run across sequences
    WARPS: tl.constexpr
    CHAINED: tl.constexpr  # the merge may start early, and wait for it


class Sizes(NamedTuple):
    """What lengths are checked against. Built in the kernel: Triton specialises on a host tuple's members."""

    batch: tl.tensor
    query_rows: tl.tensor  # tokens allocated: for each sequence, or in all when packed
    kv_rows: tl.tensor  # the same, or as many as a row of the page table can hold
    prefix_rows: tl.tensor
    max_queries: tl.tensor  # rows of the smaller of mask and bias
    max_positions: tl.tensor  # columns of the narrowest of mask, bias and scales by position


class LengthTables(NamedTuple):
    query_starts: tl.tensor | None
    query_lens: tl.tensor | None
    query_padding: tl.tensor | None
    kv_starts: tl.tensor | None
    kv_lens: tl.tensor | None
    kv_padding: tl.tensor | None
    kv_capacities: tl.tensor | None  # of a list of tensors
    prefix_len: tl.tensor | None
    HAS_PREFIX: tl.constexpr
    ENDS_ONLY: tl.constexpr  # the two tensors of starts lack their leading 0, as Ascend's do


class Band(NamedTuple):
    """A query sees the keys from `first` to `last` places after its diagonal."""

    first: tl.tensor | None
    last: tl.tensor | None
    TOP_LEFT: tl.constexpr


class Query(NamedTuple):
    main: View  # (batch, token, head, dim)
    rope: View | None
    scale: View | None


class Format(NamedTuple):
    """How one head of one token is stored: as `WORDS` words that each hold `PIECES` neighbouring channels."""

    PACKING: tl.constexpr  # "none", or what a 16-bit word holds: "int8", "int4" or "e4m3"
    PIECES: tl.constexpr
    WORDS: tl.constexpr
    BLOCK: tl.constexpr  # WORDS, padded for the tensor cores
    RUN: tl.constexpr  # words along the last axis of a cache whose dim is split in two, else 0
    SCALES: tl.constexpr  # "none", or what they vary by: "head", "channel", "slot" or "position"
    UNIT: tl.constexpr  # words that a directory counts in, which tells the compiler their alignment


class Cache(NamedTuple):
    """Keys, values or rope keys. A real value is `(stored + offset) * scale`."""

    words: View  # (page or batch, token, head, dim), and perhaps a second axis of dim
    directory: tl.tensor | None  # for a list of tensors: each one's distance from the first, and two strides
    scale: View | None
    offset: View | None
    format: Format


class Pages(NamedTuple):
    table: tl.tensor
    stride: tl.tensor  # along a row
    last: tl.tensor  # page of the cache. As a constant, a count of 1 would fold the table away, and the stages overflow
    SIZE: tl.constexpr


class KeysAndValues(NamedTuple):
    key: Cache
    value: Cache
    rope: Cache | None
    pages: Pages | None
    VALUE_IS_KEY: tl.constexpr


class Scoring(NamedTuple):
    scale: tl.tensor
    softcap: tl.tensor | None
    bias: View | None  # (batch, head, query, position)
    mask: View | None  # the same
    extent: tl.tensor | None  # columns that the bias and the mask both have
    tree: View | None  # (batch, query, query), or the sequences' squares end to end
    tree_size: tl.tensor | None  # of the second form
    probability_scale: tl.tensor | None
    MASK_HIDES: tl.constexpr
    ROPE: tl.constexpr  # "none"; "scaled" if the keys' scale multiplies the rope product too; else "apart"
    SCALE_LATE: tl.constexpr  # the scores need only a positive factor, which then rides on the exponential's FMA


class Output(NamedTuple):
    out: View  # (batch, token, head, dim)
    lse: View | None  # (batch, token, head)
    sinks: View | None
    prefix_out: View | None  # what the shared prefix gave
    prefix_lse: View | None
    scale: View | None  # (head, dim)
    offset: View | None
    empty_lse: tl.tensor
    keyless_lse: tl.tensor
    KEYLESS_OFFSET: tl.constexpr
