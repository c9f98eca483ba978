"""The order in which output tiles are visited."""

import triton
import triton.language as tl


@triton.jit
def locate_tile(
    tile: tl.tensor, row_tiles: tl.tensor, col_tiles: tl.tensor, GROUP: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """The (row, column) of the `tile`-th tile.

    Bands of `GROUP` tile rows are walked column by column, so that tiles in flight share operands in L2. Odd bands
    run backwards, and start on the columns that the last band left there.
    """
    band = tile // (GROUP * col_tiles)
    within = tile - band * GROUP * col_tiles
    height = tl.minimum(row_tiles - band * GROUP, GROUP)
    col = within // height
    return band * GROUP + within - col * height, tl.where(band % 2 == 0, col, col_tiles - 1 - col)
