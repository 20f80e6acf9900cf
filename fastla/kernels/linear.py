"""The product of a layer: each strip of tiles gets its bias and activation before it leaves the first-level cache."""

from fastla._runtime.jit import njit
from fastla._runtime.machine import MC, MR, NV
from fastla._runtime.team import parallel, team_size
from fastla._runtime.views import Mat, Ptr, block
from fastla.kernels.activation import Epilogue, finish
from fastla.kernels.pack import ceil_div, moved, pack, round_up
from fastla.kernels.product import BLOCK_VECTORS, multiply_dots, multiply_tiles
from fastla.kernels.simd import lanes, maximum, minimum

_TALL = 16 * MC  # rows that repay the packing of a block of weights


@parallel
def _layer_block(
    task: int, worker: int, a: Mat, b: Mat, c: Mat, cut: tuple[int, ...], add: bool, e: Epilogue, scratch: Mat
) -> None:
    height, width, packed = cut
    across = ceil_div(c.cols, width)
    top, left = task // across * height, task % across * width
    a, c = block(a, top, 0, height, a.cols), block(c, top, left, height, width)
    b = moved(b, left * a.cols) if packed else block(b, 0, left, b.rows, width)
    multiply_tiles(a, b, packed != 0, c, add, scratch[worker], e, (top, left))


@njit
def layer_product(team: Ptr, a: Mat, b: Mat, packed: bool, c: Mat, add: bool, e: Epilogue, scratch: Mat) -> None:
    """C = A B or C += A B, and then the epilogue. If `packed`, `b` starts what `pack_weights` wrote.

    Rows of C are contiguous, and `workspace_size` gives the length of a row of `scratch`.
    """
    workers, nr = team_size(team), NV * lanes(c)
    # Each task packs its own columns of B, so a wide C is cut by columns and a tall one by rows.
    across = ceil_div(c.cols, BLOCK_VECTORS * lanes(c))
    if c.rows < 2 * c.cols:
        across = round_up(across, workers)
    width = round_up(ceil_div(c.cols, across), nr)
    across = ceil_div(c.cols, width)
    down = maximum(ceil_div(workers, across), minimum(ceil_div(12 * workers, across), c.rows // _TALL))
    height = round_up(ceil_div(c.rows, down if across % workers == 0 else round_up(down, minimum(workers, 4))), MR)
    _layer_block(team, across * ceil_div(c.rows, height), a, b, c, (height, width, int(packed)), add, e, scratch)


@njit
def pack_weights(weight: Mat, target: Ptr) -> None:
    """Lay the rows of `weight`, which are the columns of B, across the lanes of panels of the full depth."""
    pack(weight, None, NV * lanes(target), target)


@parallel
def _dots(task: int, worker: int, a: Mat, b: Mat, c: Mat, width: int, e: Epilogue) -> None:
    out = block(c, 0, task * width, c.rows, width)
    multiply_dots(block(b, 0, task * width, b.rows, width).T, a.T, out.T)
    finish(out, 0, task * width, e)


@njit
def layer_dots(team: Ptr, a: Mat, b: Mat, c: Mat, e: Epilogue) -> None:
    """Like `layer_product`, for a few contiguous rows of A and contiguous columns of B, which streams through once."""
    width = round_up(ceil_div(c.cols, 4 * team_size(team)), NV * lanes(c))
    _dots(team, ceil_div(c.cols, width), a, b, c, width, e)
