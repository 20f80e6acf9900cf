"""Matrix products on one thread: a routine for each kind of shape.

In each, the order of a sum depends on its length alone, so C may be cut into tasks anywhere. The length is at least 1.
"""

from fastla._runtime.jit import njit
from fastla._runtime.machine import BLOCK_BYTES, KC, LINE_BYTES, MC, MR, NV, VECTOR_BYTES
from fastla._runtime.views import Mat, Ptr, aligned, block, mat
from fastla.kernels.pack import ceil_div, pack, panel_size, round_up
from fastla.kernels.simd import (
    convert,
    fma,
    lanes,
    load,
    load_first,
    maximum,
    minimum,
    prefetch,
    reduce_sum,
    row_pointers,
    splat,
)
from fastla.kernels.tile import product_tile, store_tile

BLOCK_VECTORS = BLOCK_BYTES // (KC * VECTOR_BYTES)  # width of a packed block of B
_STREAMS = 16  # rows of an unpacked B that the prefetcher follows at once
_SHORT = 8  # a dot product this short is quicker without vectors
_NEAR_BYTES = 24 << 10  # a B this small stays in L1 as it is
FULL = -(1 << 62)  # a `diagonal` that hides no tile


def workspace_size(columns: int, depth: int, itemsize: int) -> int:
    """Elements of scratch that `multiply_tiles` needs for a B of this shape."""
    step = VECTOR_BYTES // itemsize
    return min(depth, KC) * (min(columns + NV * step, BLOCK_VECTORS * step) + MC) + (MC // MR + 8) * step + LINE_BYTES


@njit
def multiply_strip(a: Mat, b: Ptr, ldb: int, panel: int, c: Mat, first: int, add: bool, ahead: Ptr) -> None:
    """Up to MR rows of C from column `first` on. B is in panels NR wide and `panel` apart; `ahead` is the next A."""
    step, line = lanes(b), LINE_BYTES * lanes(b) // VECTOR_BYTES
    left = row_pointers(a.ptr, a.rs, None, a.rows, MR)
    out = row_pointers(c.ptr, c.rs, None, c.rows, MR)
    j = first // (NV * step) * (NV * step)
    b += j // (NV * step) * panel
    fetched = 0 if a.cs == 1 and c.cols > 2 * NV * step else a.cols
    burst = 2 * line if a.cols * NV * step <= 2 * line * c.cols else 4 * line
    while j + (NV * step if panel == NV * step else NV * step - step + 1) <= c.cols:  # packed panels are whole
        for r in range(MR):
            for offset in range(0, NV * step, line):
                prefetch(c[r] + (j + offset + line - 1))
        if fetched < a.cols:
            for r in range(MR):
                for offset in range(0, burst, line):
                    prefetch(ahead + (r * a.rs + fetched + offset))
            fetched += burst
        store_tile(out, j, product_tile(a.cols, left, a.cs, b, ldb, None, NV), c.cols - j, add)
        j += NV * step
        b += panel
    while j < c.cols:
        store_tile(out, j, product_tile(a.cols, left, a.cs, b, ldb, c.cols - j, 1), c.cols - j, add)
        j += step
        b += step


@njit
def multiply_tiles(a: Mat, b: Mat, c: Mat, add: bool, diagonal: int, scratch: Ptr) -> None:
    """C = A B, or C += A B, for any A and B and contiguous rows of C. Entries with j - i < `diagonal` may be skipped.

    A block of B is packed to sit in L2, and each sliver of MR rows of A runs along it.
    """
    nr, nc = NV * lanes(c), BLOCK_VECTORS * lanes(c)
    kc = a.cols if a.cols <= KC else ceil_div(a.cols, ceil_div(a.cols, KC))
    pack_b = b.cs != 1 or kc * abs(b.rs) * VECTOR_BYTES > _NEAR_BYTES * lanes(c)
    pack_a = abs(a.cs) > MC and (a.rs == 1 or c.cols > 2 * nr)
    packed_b = aligned(scratch)
    packed_a = packed_b + kc * minimum(round_up(c.cols, nr), nc)
    for j in range(0, c.cols, nc):
        k = 0
        while k < a.cols:
            right = block(b, k, j, kc, nc)
            depth, rows = right.rows, minimum(c.rows, j + right.cols - diagonal)
            panels, ldb, panel = right.ptr, b.rs, nr
            if pack_b:
                pack(right.T, None, nr, packed_b)
                panels, ldb, panel = packed_b, nr, depth * nr
            sliver = packed_a
            for i in range(0, rows, MR):
                left = block(a, i, k, MR, depth)
                if pack_a:
                    if i % MC == 0:
                        pack(block(a, i, k, MC, depth), None, MR, packed_a)
                        sliver = packed_a
                    left = mat(sliver, left.rows, depth, 1, MR)
                    sliver += panel_size(depth, MR, sliver)
                first = maximum(0, i + diagonal - j)
                multiply_strip(left, panels, ldb, panel, block(c, i, j, MR, nc), first, add or k > 0, a[i + MR] + k)
            k += kc


@njit
def multiply_rows(a: Mat, b: Mat, c: Mat) -> None:
    """C = A B for few rows of A and contiguous rows of B and C: B streams through once, unpacked."""
    step = lanes(c)
    streams = maximum(_STREAMS, _NEAR_BYTES * step // (VECTOR_BYTES * (abs(b.rs) + 1)))
    wide = c.cols - c.cols % (4 * step) if c.rows < 3 else 0
    for k in range(0, a.cols, streams):
        for i in range(c.rows if wide else 0):
            left = block(a, i, k, 1, streams)
            row, out = row_pointers(left.ptr, 0, None, 1, 1), row_pointers(c[i], 0, None, 1, 1)
            for j in range(0, wide, 4 * step):
                store_tile(out, j, product_tile(left.cols, row, a.cs, b[k] + j, b.rs, None, 4), None, k > 0)
        for i in range(0, c.rows if wide < c.cols else 0, MR):
            left = block(a, i, k, MR, streams)
            multiply_strip(left, b[k] + wide, b.rs, NV * step, block(c, i, wide, MR, c.cols), 0, k > 0, left.ptr)


@njit
def multiply_dots(a: Mat, b: Mat, c: Mat) -> None:
    """C = A B for few columns of B, where the rows of A and the columns of B are contiguous."""
    step, depth = lanes(c), a.cols
    whole, line = depth - depth % (2 * step), LINE_BYTES * step // VECTOR_BYTES
    ahead = 12 * a.rs if depth < 16 * line else 16 * line
    for i in range(0, c.rows, 4):
        count = minimum(4, c.rows - i)
        r0, r1, r2, r3 = row_pointers(a[i], a.rs, None, count, 4)
        o0, o1, o2, o3 = row_pointers(c[i], c.rs, None, count, 4)
        for j in range(c.cols):
            column, at = b.T[j], j * c.cs
            if depth < _SHORT:
                s0 = s1 = s2 = s3 = convert(0, c)
                for k in range(depth):
                    y = column[k]
                    s0, s1, s2, s3 = fma(r0[k], y, s0), fma(r1[k], y, s1), fma(r2[k], y, s2), fma(r3[k], y, s3)
                o0[at], o1[at], o2[at], o3[at] = s0, s1, s2, s3
                continue
            w0 = w1 = w2 = w3 = splat(c, 0, 2)
            for k in range(0, whole, 2 * step):
                for row in r0, r1, r2, r3:
                    for offset in range(0, 2 * step, line):
                        prefetch(row + (k + offset + ahead))
                x = load(column + k, 2)
                w0, w1 = fma(load(r0 + k, 2), x, w0), fma(load(r1 + k, 2), x, w1)
                w2, w3 = fma(load(r2 + k, 2), x, w2), fma(load(r3 + k, 2), x, w3)
            if whole < depth:
                left = depth - whole
                x = load_first(column + whole, left, 2)
                w0, w1 = fma(load_first(r0 + whole, left, 2), x, w0), fma(load_first(r1 + whole, left, 2), x, w1)
                w2, w3 = fma(load_first(r2 + whole, left, 2), x, w2), fma(load_first(r3 + whole, left, 2), x, w3)
            o0[at], o1[at], o2[at], o3[at] = reduce_sum(w0), reduce_sum(w1), reduce_sum(w2), reduce_sum(w3)
