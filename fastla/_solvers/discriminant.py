"""The class means and the within-class covariance of linear discriminant analysis, and solving with the latter.

Everything is in float64. X is a checked dense array, which is copied only if it has more columns than rows.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from fastla._checks import require_finite, require_memory
from fastla._runtime.team import launch, threads_for
from fastla._solvers.lanczos import dense_eigenpairs
from fastla._solvers.moments import EPSILON, count_rows
from fastla._solvers.operators import product
from fastla._solvers.products import gram_matrix
from fastla._solvers.sharing import side_by_side
from fastla._solvers.triangles import lapack_threads, triangle
from fastla.kernels.classes import add_among, class_residuals, class_sums

_BLOCK_CELLS = 1 << 19  # of the residuals that one thread holds
_LARGEST_SHARED = 1500  # columns from which a block for each thread would take too much memory
_WORTH_SORTING = 1 << 27  # multiplications that taking each class over its own varying columns must save it

Solve = Callable[[np.ndarray], np.ndarray]  # B to B times the inverse of the covariance


class Classes(NamedTuple):
    """A class with no weight has zeros throughout."""

    counts: np.ndarray  # of rows with positive weight
    weights: np.ndarray
    origins: np.ndarray  # a mean is origin + offset, so that a column which is constant in a class is exactly so
    offsets: np.ndarray

    def gaps(self, origin: np.ndarray) -> np.ndarray:
        """The means less `origin`."""
        return np.where(self.weights[:, None] > 0, (self.origins - origin) + self.offsets, 0)


def merge_classes(a: Classes, b: Classes) -> tuple[Classes, np.ndarray]:
    """The union, and for each class the row r such that r r' is the scatter between its two parts."""
    weights, old = a.weights + b.weights, a.weights[:, None] > 0
    origins, offsets = np.where(old, a.origins, b.origins), np.where(old, a.offsets, b.offsets)
    gaps, share = b.gaps(origins) - offsets, b.weights / np.where(weights > 0, weights, 1)
    merged = Classes(a.counts + b.counts, weights, origins, offsets + share[:, None] * gaps)
    return merged, np.sqrt(a.weights * share)[:, None] * gaps


class Pool(NamedTuple):
    """A summary of labelled rows that can be merged."""

    labels: np.ndarray  # sorted
    classes: Classes
    scatters: list[np.ndarray]  # about the class means: one for all the classes, or one for each

    def among(self, labels: np.ndarray, each: bool) -> "Pool":
        """The same with more labels, whose classes are empty."""
        places = np.searchsorted(labels, self.labels)
        classes = Classes(*(np.zeros((len(labels), *part.shape[1:]), part.dtype) for part in self.classes))
        for wide, part in zip(classes, self.classes, strict=True):
            wide[places] = part
        if not each:
            return Pool(labels, classes, self.scatters)
        own, none = dict(zip(places.tolist(), self.scatters, strict=True)), np.zeros_like(self.scatters[0])
        return Pool(labels, classes, [own.get(place, none) for place in range(len(labels))])


def merge_pools(each: bool, parts: list[Pool]) -> Pool:
    """Of parts that have a scatter matrix for `each` class, or else one for all."""
    labels = np.unique(np.concatenate([part.labels for part in parts]))
    total, *others = (part.among(labels, each) for part in parts)
    for other in others:
        classes, gaps = merge_classes(total.classes, other.classes)
        triples = zip(total.scatters, other.scatters, gaps[:, None] if each else [gaps], strict=True)
        total = Pool(labels, classes, [a + b + product(between.T, between) for a, b, between in triples])
    return total


class Labelled:
    """The rows of X with their class numbers and weights. NaN and infinity raise an error."""

    def __init__(self, x: np.ndarray, codes: np.ndarray, n_classes: int, weights: np.ndarray | None) -> None:
        (n, p), w = x.shape, np.ones(len(x)) if weights is None else weights
        count_rows(x, weights, None)  # which refuses weights whose sum overflows
        self.x, self.codes, self.w = x, codes, w
        self.rows = np.arange(n) if weights is None else np.flatnonzero(weights)
        counts = np.bincount(codes if weights is None else codes[self.rows], minlength=n_classes)
        totals = counts.astype(np.float64) if weights is None else np.bincount(codes, w, n_classes)
        heaviest, some = np.zeros(n_classes, np.int64), self.rows if weights is None else np.argsort(w, kind="stable")
        heaviest[codes if weights is None else codes[some]] = some
        origins = np.where(counts[:, None] > 0, x[heaviest], 0).astype(np.float64, order="C")
        chunk = max(32 * n_classes, 1024, -(-n // 64))
        width = p if n > 4 * chunk else 512
        sums = np.zeros((-(-n // chunk), 2, n_classes, p))
        launch(class_sums, threads_for(x.size), x, codes, w, origins, (chunk, width), sums.reshape(-1, p))
        with np.errstate(all="ignore"):
            offsets, sizes = sums.sum(axis=0) / np.where(totals > 0, totals, 1)[:, None]
        if not sizes.max() < 1e140:
            require_finite(x, "X")
            raise ValueError("X is too large: its sums of squares overflow float64. Scale it down.")
        if 0 < sizes.max() < 1e-140:
            raise ValueError("X is too small: its sums of squares underflow float64. Scale it up.")
        self.classes, self.varies = Classes(counts, totals, origins, offsets), sizes > 0

    def residuals(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """These `rows` and `columns` of X, less the class means."""
        centres = self.classes.origins.take(columns, axis=1) + self.classes.offsets.take(columns, axis=1)
        out = np.empty((len(rows), len(columns)))
        launch(class_residuals, threads_for(2 * out.size), self.x, rows, columns, self.codes[rows], centres, out)
        return out

    def members(self) -> list[np.ndarray]:
        """The rows of each class."""
        ranked = self.rows[np.argsort(self.codes[self.rows], kind="stable")]
        return np.split(ranked, np.cumsum(self.classes.counts)[:-1])

    def add_scatter(self, groups: list[tuple[np.ndarray, np.ndarray]], w: np.ndarray, total: np.ndarray) -> None:
        """Add the scatter about the class means, with weights `w`, of groups of rows with the columns that vary."""
        blocks = [(some, live) for rows, live in groups if len(live) for some in _blocks(rows, len(live))]

        def gram(block: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            out = np.empty((len(block[1]),) * 2)
            gram_matrix(self.residuals(*block), out, None, w[block[0]])
            return out

        # A thread that has a block to itself finds the residuals in its own cache.
        cells = sum(len(rows) * len(live) for rows, live in groups)
        shared = len(total) < _LARGEST_SHARED and cells > 8 * _BLOCK_CELLS
        for (_, live), part in zip(blocks, (side_by_side if shared else map)(gram, blocks), strict=True):
            add_among(total, live, part)

    def scatter(self, factors: np.ndarray) -> np.ndarray:
        """The sum of each class's scatter times its factor."""
        p, counts, w = self.x.shape[1], self.classes.counts, self.w * factors[self.codes]
        require_memory(5 * p * p, f"The {p} x {p} covariance matrix, with its workspace,")
        total, live = np.zeros((p, p)), np.flatnonzero(self.varies.any(axis=0))
        # Images and one-hot tables have columns that are constant in some classes, which then need no products.
        saved = counts * (len(live) ** 2 - np.square(self.varies.sum(axis=1))) - 200 * len(live) ** 2
        alone = (saved > _WORTH_SORTING) & (self.x.strides[1] == self.x.itemsize)
        groups = [(self.rows, live)]
        if alone.any():
            codes = self.codes[self.rows]
            groups = [(self.rows[codes == own], np.flatnonzero(self.varies[own])) for own in np.flatnonzero(alone)]
            groups.append((self.rows[~alone[codes]], live))
        self.add_scatter(groups, w, total)
        return total

    def pool(self, labels: np.ndarray, each: bool) -> Pool:
        """The summary, with a scatter matrix for `each` class or one for all."""
        if not each:
            return Pool(labels, self.classes, [self.scatter(np.ones(len(labels)))])
        p = self.x.shape[1]
        require_memory(2 * len(labels) * p * p, f"A {p} x {p} scatter matrix for each of {len(labels)} classes")
        scatters = [np.zeros((p, p)) for _ in labels]
        for rows, varies, scatter in zip(self.members(), self.varies, scatters, strict=True):
            self.add_scatter([(rows, np.flatnonzero(varies))], self.w, scatter)
        return Pool(labels, self.classes, scatters)

    def root(self, factors: np.ndarray) -> np.ndarray:
        """Z with a row for each row of positive weight, such that Z'Z is `scatter`."""
        z = self.residuals(self.rows, np.arange(self.x.shape[1]))
        z *= np.sqrt(self.w * factors[self.codes])[self.rows, None]
        return z

    def ledoit_wolf(self) -> tuple[np.ndarray, np.ndarray]:
        """Each class's shrinkage, estimated on its standardised rows, and the diagonal that it shrinks towards."""
        (c, p), every = self.varies.shape, np.arange(self.x.shape[1])
        amounts, targets = np.zeros(c), np.zeros((c, p))
        for own, rows in enumerate(self.members()):
            weight, live = self.classes.weights[own], np.count_nonzero(self.varies[own])
            if live == 0:
                continue
            if len(rows) < p:
                z = self.residuals(rows, every) * np.sqrt(self.w[rows] / weight)[:, None]
                variances = _or_one(np.einsum("np,np->p", z, z))
                size = np.square(product(z / variances, z.T)).sum()
            else:
                covariance = np.zeros((p, p))
                self.add_scatter([(rows, np.flatnonzero(self.varies[own]))], self.w / weight, covariance)
                variances, size = _standardised(covariance)
            fourth = self.fourth_powers(rows, variances) / weight
            amounts[own], targets[own] = _shrinkage(variances, live, size, fourth, max(weight, len(rows)))
        return amounts, targets

    def fourth_powers(self, rows: np.ndarray, variances: np.ndarray) -> float:
        """The weighted sum of |z|^4 over `rows`, less their class means and standardised."""
        p, inverse = self.x.shape[1], 1 / variances
        blocks = ((some, self.residuals(some, np.arange(p))) for some in _blocks(rows, p))
        return sum((self.w[some] * np.einsum("np,np,p->n", z, z, inverse) ** 2).sum() for some, z in blocks)


def _blocks(rows: np.ndarray, columns: int) -> list[np.ndarray]:
    """`rows` in blocks of about equal height."""
    count = max(1, round(len(rows) / max(_BLOCK_CELLS / columns, 4 * columns)))
    height = -(-len(rows) // count) or 1
    return [rows[start : start + height] for start in range(0, len(rows), height)]


def pooled_ledoit_wolf(pool: Pool, fourth_powers: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Like `Labelled.ledoit_wolf`, from a scatter for each class and a function from their variances to those sums."""
    counts, weights = pool.classes.counts, _or_one(pool.classes.weights)
    variances, sizes = zip(*(_standardised(s / w) for s, w in zip(pool.scatters, weights, strict=True)), strict=True)
    live = [np.count_nonzero(scatter.diagonal() > 0) for scatter in pool.scatters]
    fourths = fourth_powers(np.array(variances)) / weights
    amounts, targets = zip(*map(_shrinkage, variances, live, sizes, fourths, np.maximum(weights, counts)), strict=True)
    return np.array(amounts), np.array(targets)


def _or_one(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values, 1)


def _standardised(covariance: np.ndarray) -> tuple[np.ndarray, float]:
    """The variances, with 1 for a constant column, and the squared norm of the correlation matrix."""
    variances = _or_one(covariance.diagonal())
    return variances, np.square(covariance / np.sqrt(variances) / np.sqrt(variances)[:, None]).sum()


def _shrinkage(variances: np.ndarray, live: Any, size: float, fourth: float, samples: float) -> tuple[Any, np.ndarray]:
    # With S the correlation matrix, the amount is (mean |z|^4 - |S|^2) / n over |S - mu I|^2.
    p = len(variances)
    distance = size - live * live / p
    return np.clip((fourth - size) / samples / distance, 0, 1) if distance > 1e-12 * p else 0.0, variances * live / p


def covariance_solver(covariance: np.ndarray, between: np.ndarray, freedom: int, tol: float, wide: bool) -> Solve:
    """Solving with a covariance that may be singular, in units of each column's standard deviation.

    Directions whose deviation is under `tol` are dropped, as by a pseudo-inverse. But where the rows of `between`
    (the weighted class means) differ along one, and it is not for want of rows, its deviation is raised to `tol`.
    """
    variances, apart = covariance.diagonal(), np.sqrt(np.einsum("cp,cp->p", between, between))
    live, floor = np.flatnonzero(variances > 0), max(tol * tol, 16 * math.sqrt(len(covariance)) * EPSILON)
    fixed = np.flatnonzero((variances <= 0) & (apart > 0) & (not wide))
    scale = np.sqrt(variances[live])
    unit = covariance if len(live) == len(covariance) else covariance[live].take(live, axis=1)
    unit = unit / scale
    unit /= scale[:, None]
    rank, basis, sharp = 0, np.empty((len(live), 0)), np.empty((len(live), 0))
    with lapack_threads(len(live)):
        if len(live):
            r, order, rank, _ = linalg.lapack.dpstrf(unit.T, min(floor, 0.5), overwrite_a=True)
            live, scale, root = live[order - 1], scale[order - 1], np.asfortranarray(r[:rank, :rank])
        if rank < len(live):
            tail = linalg.solve_triangular(root, r[:rank, rank:], check_finite=False)
            spanning = [np.eye(rank), tail.T] if 2 * rank < len(live) else [-tail, np.eye(len(live) - rank)]
            basis = np.linalg.qr(np.vstack(spanning))[0]
            if not wide and len(live) - rank <= rank < freedom:
                _, gaps, turn = np.linalg.svd((between[:, live] / scale) @ basis, full_matrices=False)
                sharp = basis @ turn[gaps * gaps > floor].T

    def in_range(v: np.ndarray) -> np.ndarray:
        """`basis` spans the range or the null space, whichever is smaller."""
        along = basis @ (basis.T @ v)
        return along if 2 * rank < len(live) else v - along

    def solve(b: np.ndarray) -> np.ndarray:
        out = np.zeros_like(b)
        out[:, fixed] = b[:, fixed] / apart[fixed] / apart[fixed] / floor
        if rank:
            with lapack_threads(len(live)):
                given = (b[:, live] / scale).T
                inside, found = in_range(given), np.zeros_like(given)
                found[:rank] = linalg.lapack.dpotrs(root, inside[:rank])[0]
                found = in_range(found) + sharp @ (sharp.T @ given) / floor
            out[:, live] = found.T / scale
        return out

    return solve


def root_solver(z: np.ndarray, diagonal: np.ndarray, tol: float) -> Solve:
    """Solving with ``Z'Z + diag(diagonal)`` for a wide Z, which is overwritten, through the eigenpairs of Z Z'.

    The diagonal is either positive or zero; then this is the pseudo-inverse of `covariance_solver`.
    """
    variances = np.einsum("np,np->p", z, z)
    shrunk = bool((diagonal > 1e-12 * variances).all())
    scale = np.sqrt(diagonal if shrunk else np.where(variances > 0, variances, np.inf))
    z /= scale
    gram = np.empty((len(z),) * 2)
    gram_matrix(z.T, gram)
    values, vectors, _ = dense_eigenpairs(gram, len(z))
    # (I + Z'Z)^-1 = I - Z'(I + ZZ')^-1 Z, and (Z'Z)^+ = Z'(ZZ')^+2 Z
    kept = values > max(tol * tol, 16 * EPSILON * values[0])
    factors = -1 / (1 + np.maximum(values, 0)) if shrunk else 1 / np.square(np.where(kept, values, np.inf))

    def solve(b: np.ndarray) -> np.ndarray:
        b = b / scale
        found = product(product(product(product(b, z.T), vectors) * factors, vectors.T), z)
        return (found + b if shrunk else found) / scale

    return solve


def discriminants(between: np.ndarray, solve: Solve, count: int, tol: float) -> tuple[np.ndarray, np.ndarray]:
    """The `count` directions of unit within-class variance that part the classes most, and their shares of that.

    Directions beyond the rank of `between` are zero.
    """
    rows = triangle(between.copy()) if len(between) > between.shape[1] else between
    solved = solve(rows)
    values, vectors, _ = dense_eigenpairs(product(solved, rows.T), len(rows))
    real = values > max(tol * tol * min(values[0], 1), 16 * EPSILON * values[0], 0)
    values = np.where(real, values, 0)
    directions = product(solved.T, vectors[:, :count] / np.sqrt(np.where(real, values, np.inf))[:count])
    return directions, values[:count] / (values.sum() or 1)
