"""A whole matmul as one kernel argument, and its tiles as work items that any kernel can run."""

# Which arguments are None follows from constants that mypy cannot see.
# mypy: disable-error-code="union-attr"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..runtime import Card, cdiv, describe, launch
from ..runtime.steps import Run, at_once
from .decoders import Decoder
from .epilogue import Epilogue, finish_tile
from .loop import multiply_tile
from .operands import Corner, Matrix, Span, as_matrix, span, store_tile
from .order import locate_tile
from .plan import TilePlan, plan_tiles
from .weights import QuantizedWeight

DenseWeight = torch.Tensor | QuantizedWeight


class Product(NamedTuple):
    x: Matrix
    w: Matrix
    decoder: Decoder | None
    epilogue: Epilogue
    n: tl.tensor
    k: tl.tensor
    partials: tl.tensor | None  # [tiles, SPLITS, M * N], where K is split
    arrivals: tl.tensor | None  # [tiles], zero before and after a launch


def plan_product(card: Card, m: int, x: torch.Tensor, weight: DenseWeight, *, paired: bool = False) -> TilePlan:
    n, k = weight.shape
    code_bits = 0 if isinstance(weight, torch.Tensor) else 4 if weight.format.startswith("int4") else 8
    return plan_tiles(card, m, n, k, x.element_size(), split=True, paired=paired, code_bits=code_bits, fill_waves=True)


def as_product(
    x: Matrix, weight: DenseWeight, epilogue: Epilogue, plan: TilePlan, tiles: int, arrivals: torch.Tensor | None
) -> Product:
    """The argument for launches of at most `tiles` tiles. `arrivals` lends int32 zeros, and saves clearing new ones."""
    partials = None
    if plan.splits == 1:
        arrivals = None
    else:
        size = tiles * plan.splits * plan.block_m * plan.block_n
        partials = x.data.new_empty(size, dtype=torch.int32 if x.data.dtype == torch.int8 else torch.float32)
        if arrivals is None or arrivals.shape[0] < tiles:
            arrivals = x.data.new_zeros(tiles, dtype=torch.int32)
    n, k = weight.shape
    if isinstance(weight, torch.Tensor):
        return Product(x, as_matrix(weight), None, epilogue, n, k, partials, arrivals)
    decoder = weight.decoder(describe(weight.device))
    codes = weight.codes_for(plan.block_m, x.data.dtype)
    return Product(x, as_matrix(codes), decoder, epilogue, n, k, partials, arrivals)


def as_boxes(product: Product, plan: TilePlan, rows: int, layers: int = 1, layer_stride: int = 0) -> tuple:
    """Tensor descriptors for x, as `layers` matrices of `rows` rows, and for the weight; or two None.

    Triton takes descriptors only as top-level arguments, so they cannot travel in the product.
    """
    x, w = product.x, product.w
    if not (plan.boxed and rows and product.n and product.k and _is_aligned(x) and _is_aligned(w)):
        return None, None
    x_strides = [layer_stride or rows * x.row_stride, x.row_stride, 1]
    return (
        TensorDescriptor(x.data, [layers, rows, product.k], x_strides, [1, plan.block_m, plan.block_k]),
        TensorDescriptor(w.data, [product.n, product.k], [w.row_stride, 1], [plan.block_n, plan.block_k]),
    )


def matmul(
    x: torch.Tensor,
    weight: DenseWeight,
    epilogue: Epilogue,
    out: torch.Tensor,
    arrivals: torch.Tensor | None = None,
    run: Run = at_once,
) -> None:
    """`out = epilogue(x @ weight.T)` on plain 2-D tensors, with the bits that the fused collectives compute."""
    m, n = out.shape
    plan = plan_product(describe(x.device), m, x, weight)
    tiles = cdiv(m, plan.block_m) * cdiv(n, plan.block_n)
    product = as_product(as_matrix(x), weight, epilogue, plan, tiles, arrivals)
    arguments = product, *as_boxes(product, plan, m), as_matrix(out), m, plan.tiles
    grid = (tiles * plan.splits,)
    run(launch, _matmul_kernel, grid, x.device, *arguments, num_warps=plan.warps, num_stages=plan.stages)


@triton.jit
def accumulate(
    product: Product,
    x_box: tl.tensor | None,
    w_box: tl.tensor | None,
    rows: Span,
    corner: Corner,
    item: tl.tensor,
    TILES: tl.constexpr,
    x_start: tl.tensor = 0,
) -> "tuple[tl.tensor, tl.tensor]":
    """Run work item `tile * SPLITS + part`. Returns the tile's sum over all of K, and whether this program has it."""
    cols = span(corner.col, product.n, TILES.N)
    w_rows = cols
    if TILES.DECODED:
        if product.decoder.FORMAT == "int4_n":
            w_rows = span(corner.col // 2, product.n // 2, TILES.N // 2)
    if TILES.SPLITS == 1:
        k_start, k_end = 0, product.k
    else:
        steps, part = tl.cdiv(product.k, TILES.K), item % TILES.SPLITS
        k_start = steps * part // TILES.SPLITS * TILES.K
        k_end = tl.minimum(steps * (part + 1) // TILES.SPLITS * TILES.K, product.k)
    acc = multiply_tile(
        product.x,
        product.w,
        rows,
        cols,
        k_start,
        k_end,
        TILES,
        x_start,
        0,
        product.decoder,
        w_rows,
        x_box,
        w_box,
        corner,
    )
    if TILES.SPLITS == 1:
        return acc, True
    else:
        return _join_parts(product, acc, rows, item, TILES)


@triton.jit
def _join_parts(
    product: Product, acc: tl.tensor, rows: Span, item: tl.tensor, TILES: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """Whichever part of a tile ends last adds up all of them, in ascending K. Nobody waits."""
    SIZE: tl.constexpr = TILES.M * TILES.N
    tile = item // TILES.SPLITS
    at = product.partials + tl.arange(0, TILES.M)[:, None] * TILES.N + tl.arange(0, TILES.N)[None, :]
    tl.store(at + item * SIZE, acc, rows.inside[:, None])
    tl.debug_barrier()
    last = tl.atomic_add(product.arrivals + tile, 1, sem="acq_rel", scope="gpu") == TILES.SPLITS - 1
    tl.store(product.arrivals + tile, 0, last)
    total = tl.zeros_like(acc)
    for part in tl.static_range(TILES.SPLITS):
        total += tl.load(at + (tile * TILES.SPLITS + part) * SIZE, rows.inside[:, None] & last, 0, cache_modifier=".cg")
    return total, last


@triton.jit(do_not_specialize=["m"])
def _matmul_kernel(
    product: Product, x_box: tl.tensor | None, w_box: tl.tensor | None, out: Matrix, m: tl.tensor, TILES: tl.constexpr
) -> None:
    item = tl.program_id(0)
    row, col = locate_tile(item // TILES.SPLITS, tl.cdiv(m, TILES.M), tl.cdiv(product.n, TILES.N), TILES.BAND)
    rows, cols = span(row * TILES.M, m, TILES.M), span(col * TILES.N, product.n, TILES.N)
    acc, whole = accumulate(product, x_box, w_box, rows, Corner(0, row * TILES.M, col * TILES.N), item, TILES)
    if whole:
        store_tile(out, rows, cols, finish_tile(acc, product.epilogue, rows, cols, out.data.dtype.element_ty))


def _is_aligned(matrix: Matrix) -> bool:
    row_bytes = matrix.row_stride * matrix.data.element_size()
    return matrix.col_stride == 1 and row_bytes > 0 and (row_bytes | matrix.data.data_ptr()) % 16 == 0
