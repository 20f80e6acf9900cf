"""Matrix products on one thread: a routine for each kind of shape.

In each, the order of a sum depends on its length alone, so C may be cut into tasks anywhere. The length is at least 1.
Prefetching stops short of the end of an operand, since each prefetch of an unmapped page walks the page tables.
"""

from fastla._runtime.jit import njit
from fastla._runtime.machine import BLOCK_BYTES, KC, LINE_BYTES, MC, MR, NV, VECTOR_BYTES
from fastla._runtime.views import Mat, Ptr, aligned, block, mat
from fastla.kernels.activation import Epilogue, finish
from fastla.kernels.pack import ceil_div, fetch, pack, panel_size, round_up
from fastla.kernels.simd import convert, fma, lanes, maximum, minimum, prefetch, row_pointers
from fastla.kernels.tile import dot_tile, fetching_tile, product_tile, store_tile

BLOCK_VECTORS = BLOCK_BYTES // (KC * VECTOR_BYTES)  # width of a packed block of B at the full depth
PANEL_DEPTH = 64  # rows of an unpacked B that are read side by side
STREAMS = 16  # the rows that the processor's own prefetcher follows at once
NEAR_BYTES = 24 << 10  # a B this small stays in L1 as it is
FAR_BYTES = 2 * BLOCK_BYTES  # an A whose columns spread further is packed
SHORT = 8  # a dot product shorter than this is quicker without vectors


def workspace_size(columns: int, depth: int, itemsize: int) -> int:
    """Elements of scratch that `multiply_tiles` needs for a B of up to this shape."""
    step, kc = VECTOR_BYTES // itemsize, min(depth, KC)
    return min(kc * (columns + NV * step), BLOCK_BYTES // itemsize) + kc * MC + (MC // MR + 8) * step + LINE_BYTES


@njit(inline=True)
def block_width(depth: int, like: Ptr) -> int:
    """The columns in a packed block of B. A shallow one is wider, so that C is written in long runs."""
    return BLOCK_VECTORS * lanes(like) * (KC // minimum(depth, KC))


@njit(inline=True)
def _narrow_tiles(
    a: Mat,
    left: tuple[Ptr, ...],
    b: Ptr,
    ldb: int,
    out: tuple[Ptr, ...],
    span: tuple[int, int],
    add: bool,
    ahead: Ptr,
    pace: int | None,
) -> None:
    """The columns in `span`, which are fewer than NR. `b` is the first; `ahead` and `pace` are `fetching_tile`'s."""
    step, (j, end) = lanes(b), span
    while NV > 2 and j + step < end:
        store_tile(out, j, fetching_tile(a.cols, left, a.cs, b, ldb, end - j, 2, ahead, pace), end - j, add)
        j, b, ahead = j + 2 * step, b + 2 * step, ahead + 2 * step
    while j < end:
        store_tile(out, j, fetching_tile(a.cols, left, a.cs, b, ldb, end - j, 1, ahead, pace), end - j, add)
        j, b, ahead = j + step, b + step, ahead + step


@njit
def multiply_strip(a: Mat, b: Ptr, ldb: int, panel: int, c: Mat, add: bool, more: bool) -> None:
    """Up to MR rows of C. B is in panels NR wide and `panel` apart. If `more`, the next rows of A are fetched."""
    step, line = lanes(b), LINE_BYTES * lanes(b) // VECTOR_BYTES
    left = row_pointers(a.ptr, a.rs, None, a.rows, MR)
    out = row_pointers(c.ptr, c.rs, None, c.rows, MR)
    # Each tile fetches a row of the next A, or an equal share if its rows lie end to end.
    j, tiles, pace = 0, minimum(ceil_div(c.cols, NV * step), MR), int(more)
    ahead, hop = a[pace * MR], pace * a.rs
    if pace and a.rs == a.cols:
        pace = ceil_div(MR, tiles)
        hop = pace * a.cols
    elif pace and tiles < MR:
        fetch(mat(ahead + tiles * a.rs, MR - tiles, a.cols, a.rs, 1))
    while j + (NV * step if panel == NV * step else NV * step - step + 1) <= c.cols:  # packed panels are whole
        for r in range(MR):
            for offset in range(0, NV * step, line):
                prefetch(out[r] + (j + offset + line - 1))
        store_tile(out, j, fetching_tile(a.cols, left, a.cs, b, ldb, None, NV, ahead, pace), c.cols - j, add)
        j, b, tiles = j + NV * step, b + panel, tiles - 1
        ahead += hop if tiles > 0 else 0
    _narrow_tiles(a, left, b, ldb, out, (j, c.cols), add, ahead, pace)


@njit
def multiply_tiles(
    a: Mat, b: Mat, packed: bool, c: Mat, add: bool, scratch: Ptr, e: Epilogue | None, corner: tuple[int, int]
) -> None:
    """C = A B, or C += A B, for any A and B and contiguous rows of C, and then any epilogue.

    A block of B is packed to sit in L2, and each sliver of MR rows of A runs along it. If `packed`, `b` starts panels
    of the full depth. `corner` is where `c` lies in the matrix that the epilogue describes.
    """
    nr = NV * lanes(c)
    kc, nc = a.cols if a.cols <= KC else ceil_div(a.cols, ceil_div(a.cols, KC)), block_width(a.cols, c.ptr)
    pack_b = b.cs != 1 or c.rows > 4 * MC or kc * abs(b.rs) * VECTOR_BYTES > NEAR_BYTES * lanes(c)
    apart = abs(a.cs) * VECTOR_BYTES // lanes(c)  # bytes; at a round number, the columns share a few sets of the cache
    far = abs(a.cs) > MC and kc * apart > (FAR_BYTES if apart % 512 else FAR_BYTES // 8)
    pack_a = far and (a.rs == 1 or c.cols > 2 * nr)
    packed_b = aligned(scratch)
    sliver = packed_a = packed_b + kc * minimum(round_up(c.cols, nr), nc)
    for j in range(0, c.cols, nc):
        for k in range(0, a.cols, kc):
            depth, width = minimum(kc, a.cols - k), minimum(nc, c.cols - j)
            panels, ldb, panel = b[k] + j, b.rs, nr
            if packed:
                panels, ldb, panel = b.ptr + (j * a.cols + k * nr), nr, a.cols * nr
            elif pack_b:
                pack(block(b, k, j, depth, width).T, None, nr, packed_b)
                panels, ldb, panel = packed_b, nr, depth * nr
            for i in range(0, c.rows, MR):
                left, strip = block(a, i, k, MR, depth), block(c, i, j, MR, width)
                if pack_a:
                    if i % MC == 0:
                        pack(block(a, i, k, MC, depth), None, MR, packed_a)
                        sliver = packed_a
                    left = mat(sliver, left.rows, depth, 1, MR)
                    sliver += panel_size(depth, MR, sliver)
                multiply_strip(left, panels, ldb, panel, strip, add or k > 0, a.cs == 1 and i + 3 * MR <= c.rows)
                if e is not None and k + depth == a.cols:
                    finish(strip, corner[0] + i, corner[1] + j, e)


@njit
def _stream_panel(a: Mat, b: Ptr, ldb: int, c: Mat, add: bool, ahead: Ptr) -> None:
    """Up to four vectors of each row of C, while the panel of B at `ahead` is fetched."""
    step, i = lanes(c), 0
    while c.rows - i > (0 if c.cols <= step else 2):
        count = c.rows - i
        left, out = row_pointers(a[i], a.rs, None, count, MR), row_pointers(c[i], c.rs, None, count, MR)
        for j in range(0, c.cols, NV * step):
            right, later = b + j, ahead + j
            if j + NV * step > c.cols:
                _narrow_tiles(a, left, right, ldb, out, (j, c.cols), add, later, None)
            elif count > 4:
                store_tile(out, j, fetching_tile(a.cols, left, a.cs, right, ldb, None, NV, later, None), None, add)
            else:
                lower = fetching_tile(a.cols, left[:4], a.cs, right, ldb, None, NV, later, None)
                store_tile(out[:4], j, lower, None, add)
        i += MR
    if i < c.rows:
        few, low = row_pointers(a[i], a.rs, None, c.rows - i, 2), row_pointers(c[i], c.rs, None, c.rows - i, 2)
        if c.cols == 4 * step:
            store_tile(low, 0, fetching_tile(a.cols, few, a.cs, b, ldb, None, 4, ahead, None), None, add)
        else:
            store_tile(low, 0, fetching_tile(a.cols, few, a.cs, b, ldb, c.cols, 4, ahead, None), c.cols, add)


@njit
def multiply_rows(a: Mat, b: Mat, c: Mat, single: bool) -> None:
    """C = A B for few rows of A and contiguous rows of B and C: B streams through once, unpacked.

    A panel of B stays in L1 while the slivers of A meet it, and they fetch the next. `single` says that the whole
    product, of which this may be a piece, has one row.
    """
    width = 4 * lanes(c)
    kc, first = maximum(PANEL_DEPTH, NEAR_BYTES // 4 * lanes(c) // (VECTOR_BYTES * (abs(b.rs) + 1))), 0
    if single and abs(b.rs) > 8 * width:  # with so little to compute, the processor's own prefetcher is quicker
        kc, first = STREAMS, c.cols - c.cols % width
    for k in range(0, a.cols, kc):
        left = block(a, 0, k, a.rows, kc)
        after = b[minimum(k + kc, a.cols - kc)] + first if k + kc < a.cols else b.ptr + c.cols
        for j in range(0, first, width):
            store_tile((c.ptr,), j, product_tile(left.cols, (left.ptr,), a.cs, b[k] + j, b.rs, None, 4), None, k > 0)
        if c.cols <= 8 * width:
            fetch(block(a, 0, k + kc, a.rows, kc) if a.cs == 1 else block(a.T, k + kc, 0, kc, a.rows))
        for j in range(first, c.cols, width):
            ahead = b[k] + (j + width) if j + width < c.cols else after
            _stream_panel(left, b[k] + j, b.rs, block(c, 0, j, c.rows, width), k > 0, ahead)


@njit
def _multiply_short(a: Mat, b: Mat, c: Mat) -> None:
    for j in range(c.cols):
        for top in range(0, c.rows, 4):
            i, column = minimum(top, maximum(c.rows - 4, 0)), b.T[j]
            r0, r1, r2, r3 = row_pointers(a[i], a.rs, None, c.rows, 4)
            o0, o1, o2, o3 = row_pointers(c[i] + j * c.cs, c.rs, None, c.rows, 4)
            s0 = s1 = s2 = s3 = convert(0, c)
            for k in range(minimum(a.cols, SHORT - 1)):
                y = column[k]
                s0, s1, s2, s3 = fma(r0[k], y, s0), fma(r1[k], y, s1), fma(r2[k], y, s2), fma(r3[k], y, s3)
            o0[0], o1[0], o2[0], o3[0] = s0, s1, s2, s3


@njit
def multiply_dots(a: Mat, b: Mat, c: Mat) -> None:
    """C = A B for few columns of B, where the rows of A and the columns of B are contiguous."""
    if a.cols < SHORT:
        return _multiply_short(a, b, c)
    depth, reach = a.cols, 16 * LINE_BYTES * lanes(c) // VECTOR_BYTES
    later = round_up(ceil_div(8 * reach, depth), 4)  # rows
    for i in range(0, c.rows, 4):
        rows, out = row_pointers(a[i], a.rs, None, c.rows - i, 4), row_pointers(c[i], c.rs, None, c.rows - i, 4)
        j, ahead = 0, reach if depth >= 2 * reach else later * a.rs if i + later < c.rows else 0
        while NV > 2 and j + 4 <= c.cols:
            places = j * c.cs, (j + 1) * c.cs, (j + 2) * c.cs, (j + 3) * c.cs
            dot_tile(depth, rows, row_pointers(b.T[j], b.cs, None, 4, 4), ahead, out, places)
            j += 4
        while j + 2 <= c.cols:
            dot_tile(depth, rows, row_pointers(b.T[j], b.cs, None, 2, 2), ahead, out, (j * c.cs, (j + 1) * c.cs))
            j += 2
        if j < c.cols:
            dot_tile(depth, rows, (b.T[j],), ahead, out, (j * c.cs,))
