"""The product of a layer: each strip of tiles gets its bias and activation before it leaves the first-level cache."""

from fastla._runtime.jit import njit
from fastla._runtime.machine import MC, MR, NV
from fastla._runtime.team import parallel, team_size
from fastla._runtime.views import Mat, Ptr, block
from fastla.kernels.activation import NOTHING, Epilogue, finish
from fastla.kernels.pack import ceil_div, moved, pack, round_up
from fastla.kernels.product import BLOCK_VECTORS, multiply_dots, multiply_tiles
from fastla.kernels.simd import lanes, maximum, minimum
from fastla.kernels.spans import add_row

_TALL = 16 * MC  # rows that repay the packing of a block of weights


@njit
def cut_product(c: Mat, workers: int, unit: int) -> tuple[int, int]:
    """The height and width of the pieces of C for this many workers. The width is a multiple of `unit`."""
    # Each task packs its own columns of B, so a wide C is cut by columns and a tall one by rows.
    across = ceil_div(c.cols, BLOCK_VECTORS * lanes(c))
    if c.rows < 2 * c.cols:
        across = round_up(across, workers)
    width = round_up(ceil_div(c.cols, across), unit if c.cols > NV * lanes(c) else NV * lanes(c))
    across = ceil_div(c.cols, width)
    down = maximum(ceil_div(workers, across), minimum(ceil_div(12 * workers, across), c.rows // _TALL))
    return round_up(ceil_div(c.rows, down if across % workers == 0 else round_up(down, minimum(workers, 4))), MR), width


@njit
def multiply_piece(
    task: int, a: Mat, b: Mat, packed: bool, c: Mat, cut: tuple[int, int], add: bool, e: Epilogue, scratch: Ptr
) -> None:
    """One of the pieces that `cut_product` gives."""
    height, width = cut
    across = ceil_div(c.cols, width)
    top, left = task // across * height, task % across * width
    a, c = block(a, top, 0, height, a.cols), block(c, top, left, height, width)
    b = moved(b, left * a.cols) if packed else block(b, 0, left, b.rows, width)
    multiply_tiles(a, b, packed, c, add, scratch, e, (top, left))


@parallel
def _layer_block(
    task: int,
    worker: int,
    a: Mat,
    b: Mat,
    packed: bool,
    c: Mat,
    cut: tuple[int, int],
    add: bool,
    e: Epilogue,
    scratch: Mat,
) -> None:
    multiply_piece(task, a, b, packed, c, cut, add, e, scratch[worker])


@njit
def layer_product(team: Ptr, a: Mat, b: Mat, packed: bool, c: Mat, add: bool, e: Epilogue, scratch: Mat) -> None:
    """C = A B or C += A B, and then the epilogue. If `packed`, `b` starts what `pack_weights` wrote.

    Rows of C are contiguous, and `workspace_size` gives the length of a row of `scratch`.
    """
    cut = cut_product(c, team_size(team), lanes(c) * (NV if packed else NV // 2))
    _layer_block(team, ceil_div(c.rows, cut[0]) * ceil_div(c.cols, cut[1]), a, b, packed, c, cut, add, e, scratch)


@parallel
def _half(
    task: int, worker: int, a: Mat, b: Mat, c: tuple[Mat, Mat], cut: tuple[int, int], e: Epilogue, scratch: Mat
) -> None:
    pieces = ceil_div(c[0].rows, cut[0]) * ceil_div(c[0].cols, cut[1])
    half, depth = task // pieces, half_depth(a)
    a, b = block(a, 0, half * depth, a.rows, depth), block(b, half * depth, 0, depth, b.cols)
    multiply_piece(
        task % pieces,
        a,
        b,
        False,
        c[half],
        cut,
        False,
        Epilogue(NOTHING, e.activation, e.bias, e.saved),
        scratch[worker],
    )


@parallel
def _join(task: int, worker: int, c: Mat, other: Mat, height: int, e: Epilogue) -> None:
    rows = block(c, task * height, 0, height, c.cols)
    for i in range(rows.rows):
        add_row(other[task * height + i], c.cols, 1.0, True, rows[i])
    finish(rows, task * height, 0, e)


@njit(inline=True)
def half_depth(a: Mat) -> int:
    """The columns of A in the first half of `halved_product`. A has at least two vectors of them."""
    return round_up(ceil_div(a.cols, 2), lanes(a))


@njit
def halved_product(team: Ptr, a: Mat, b: Mat, c: Mat, spare: Mat, e: Epilogue, scratch: Mat) -> None:
    """`layer_product` as the sum of two halves of the depth, the second of which goes through `spare`.

    Half of the team then reads only the first rows of B and columns of A, which can stay in its caches.
    """
    workers = team_size(team)
    cut, height = cut_product(c, ceil_div(workers, 2), NV * lanes(c)), ceil_div(c.rows, workers)
    _half(team, 2 * ceil_div(c.rows, cut[0]) * ceil_div(c.cols, cut[1]), a, b, (c, spare), cut, e, scratch)
    _join(team, ceil_div(c.rows, height), c, spare, height, e)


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
