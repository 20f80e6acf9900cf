"""Least squares and ridge regression: minimise sum of w (y - x'coef - intercept)^2 + alpha |coef|^2.

Each route gives way to the next when it cannot deliver the digits:

1. Conjugate gradient, for large sparse X.
2. Cholesky on the Gram matrix of the shorter side, refined with residuals from X itself. Where it pays, that of a
   float32 X is first tried in float32: it then only steers the refinement, which sets the accuracy.
3. QR, refined with double-double residuals.

A pass over data that is not in memory is dear. Such data takes Cholesky on the columns' Gram matrix only where that
needs no refinement, and otherwise QR.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from fastla._checks import FLOAT32, FLOAT64, require_memory
from fastla._solvers.design import MANY_TARGETS
from fastla._solvers.dual import Dual
from fastla._solvers.iterative_ridge import ridge_by_iteration
from fastla._solvers.lazy import lazy
from fastla._solvers.moments import EPSILON, Factor, Moments, moments, underflows
from fastla._solvers.regression import Regression
from fastla._solvers.roots import Root, cholesky_root, column_norms, qr_root
from fastla._solvers.triangles import lapack_threads, stacked_triangle

# Limits on the condition number of a Gram matrix with unit diagonal.
_PLAIN_CONDITION = 1e6  # for float32 products to steer, and for float64 residuals to be exact enough
_GRAM_CONDITION = 1e10  # for float64 products to steer
_STEPS = 12
ITERATIVE_TOL = 1e-10  # the relative gradient at which conjugate gradient stops, unless told
_ALWAYS_DIRECT, _LARGEST_DIRECT = 256, 8000  # the shorter side of a sparse X


class Solution(NamedTuple):
    coef: np.ndarray  # a row a target
    intercept: np.ndarray
    method: str  # "cg", "cholesky", "qr", or "cd" for coordinate descent
    passes: int = 1  # over X
    freedom: Any = np.nan  # the effective degrees of freedom, without the intercept; the rank if alpha is 0
    summary: Moments | Factor | None = None  # of the data, if the route made one
    root: Root | None = None
    shortfall: float = 0.0  # the relative gradient, if an iteration ran out of steps


def by_penalty(solve: Callable[[float, Any], Solution], alphas: np.ndarray) -> Solution:
    """The fit with one alpha for all targets or one for each, from ``solve(alpha, which targets)``."""
    if len(alphas) == 1:
        return solve(float(alphas[0]), slice(None))
    groups = {float(alpha): np.flatnonzero(alphas == alpha) for alpha in np.unique(alphas)}
    parts = [solve(*group) for group in groups.items()]
    order = np.argsort(np.concatenate(list(groups.values())))
    return max(parts, key=lambda part: (part.shortfall, part.passes))._replace(
        coef=np.vstack([part.coef for part in parts])[order],
        intercept=np.concatenate([part.intercept for part in parts])[order],
        freedom=np.concatenate([np.full(len(part.coef), part.freedom) for part in parts])[order],
    )


def rounding_noise(summary: Moments | Factor, norms: np.ndarray, epsilon: float, floor: float = 0.0) -> np.ndarray:
    """How far rounding may have moved each column of X, of these `norms`, whose entries are right to `epsilon`."""
    p = len(norms)
    stored = epsilon * np.hypot(norms, np.sqrt(summary.weight) * summary.mean[:p])
    computed = max(2 * EPSILON * (np.sqrt(summary.n_rows) + p), floor) * norms
    # A combination gathers the errors of its columns, but a column that varies by more than its own error counts.
    return np.maximum(np.minimum(stored * np.sqrt(p), norms / 10), stored) + computed


def solve_factor(
    summary: Factor, p: int, intercept: bool, alpha: float, which: Any, epsilon: float, floor: float = 0.0
) -> Solution:
    """The fit to the targets `which` from a factor alone. See `rounding_noise` for `epsilon` and `floor`.

    With a positive alpha it leaves out the degrees of freedom, which its root has.
    """
    a, b = augmented(summary, p, intercept, alpha, which)
    with lapack_threads(min(a.shape)):
        root, coef = qr_root(a, b, rounding_noise(summary, column_norms(a), 0 if alpha else epsilon, floor))
        offsets = factor_intercepts(summary, coef, intercept, which)
        return Solution(coef, offsets, "qr", 1, np.nan if alpha else len(root.kept), summary, root)


def with_freedom(fit: Solution, alpha: float) -> Solution:
    assert fit.root is not None
    with lapack_threads(len(fit.root.kept)):
        return fit._replace(freedom=fit.root.degrees_of_freedom(alpha))


def drops_real_columns(fit: Solution, data: Regression, epsilon: float) -> bool:
    """Whether most rows break a dependence that an unpenalised fit put down to rounding its entries to `epsilon`.

    `rounding_noise` is a norm, so the rounding of one huge or heavy row can outweigh all that the other rows hold.
    """
    root, summary, p = fit.root, fit.summary, data.n_features
    if epsilon <= EPSILON or root is None or summary is None or len(root.kept) == p or summary.n_rows <= p:
        return False
    constant = np.setdiff1d(np.flatnonzero(root.scale), np.r_[root.kept, root.dropped])
    columns, null = np.r_[root.dropped, constant], np.vstack([root.null_vectors(), constant[:, None] == np.arange(p)])
    if len(columns) == 0 or data.n_rows == 0:
        return False
    x = data.sample()
    scores, sizes, used = x @ null.T, np.abs(x) @ np.abs(null).T, x[:, columns] != 0
    gaps = np.abs(scores - np.median(scores, axis=0) * data.intercept)
    broken = used & (gaps > 1000 * epsilon * (sizes + np.median(sizes, axis=0)))
    return bool((2 * broken.sum(axis=0) > used.sum(axis=0)).any())


def augmented(summary: Factor, p: int, intercept: bool, alpha: float, which: Any) -> tuple[np.ndarray, np.ndarray]:
    """A and B such that the objective is |A coef' - B|^2, less a constant if alpha is positive."""
    r = summary.r if intercept else summary.about_zero()
    if alpha:
        require_memory(6 * p * p, f"The {p} x {p} triangular factor, with its workspace,")
        penalty = np.zeros((r.shape[1],) * 2, order="F")
        np.fill_diagonal(penalty[:p], np.sqrt(alpha))
        r = stacked_triangle([penalty, r])[:p]
    return r[:, :p], r[:, p:][:, which]


def factor_intercepts(summary: Factor, coef: np.ndarray, intercept: bool, which: Any) -> np.ndarray:
    p = coef.shape[1]
    return summary.mean[p:][which] - coef @ summary.mean[:p] if intercept else np.zeros(len(coef))


def _refine(step: Callable[[], float], rate: float, goal: float) -> int:
    """Repeat `step`, which returns the relative size of its correction. The steps taken, or 0 if they did not settle.

    A step shrinks the error by about `rate`, so the last need not be checked by another.
    """
    last = np.inf
    for count in range(1, _STEPS + 1):
        size = step()
        if size * (rate if count == 1 else min(1, 2 * size / last)) <= goal:
            return count
        if not size < last / 2:
            return count if size < 1e4 * goal else 0
        last = size
    return 0


def _relative(change: np.ndarray, coef: np.ndarray, scale: Any, floor: Any = 0.0) -> float:
    size = np.maximum(np.abs(coef * scale).max(axis=1), floor)
    return float((np.abs(change * scale).max(axis=1) / np.where(size == 0, 1, size)).max())


class LeastSquares:
    """Fits to one set of data, which share its summaries.

    `goal` is the relative error to reach where that can be. Unless `counts`, a penalised fit may leave out its degrees
    of freedom, which cost as much as the factorisation.
    """

    def __init__(self, data: Regression, goal: float | None = None, counts: bool = True) -> None:
        self.data, self.counts, self.epsilon = data, counts, float(np.finfo(data.dtype).eps)
        self.goal = goal or (3e-8 if data.dtype == FLOAT32 else 1e-14)

    @lazy
    def dual(self) -> Dual:
        return Dual(self.data)

    @lazy
    def _rough_moments(self) -> Moments:
        return moments(self.data.x, self.data.y, self.data.weights, dtype=FLOAT32)

    @property
    def may_iterate(self) -> bool:
        return self.data.sparse and min(self.data.n_rows, self.data.n_features) > _ALWAYS_DIRECT

    def solve(self, alpha: float, which: Any = slice(None), tol: float = 0.0, max_iter: int | None = None) -> Solution:
        """The fit to the targets `which`. A positive `tol` allows conjugate gradient, to that relative gradient."""
        data, order = self.data, min(self.data.n_rows, self.data.n_features)
        with np.errstate(all="ignore"), lapack_threads(order):
            if tol and self.may_iterate:
                # Iterate for as long as a factorisation would take, with the singular values that a wide fit then owes.
                direct = order**2 * (order / (30 if alpha or data.tall else 3) + 60)
                affordable = int(direct / (2 * data.x.nnz + 1e5) / len(data.y_shift[which]))
                final = order > _LARGEST_DIRECT or (max_iter is not None and max_iter <= affordable)
                solution = self._iterate(
                    alpha, which, tol, (max_iter or 10 * order) if final else affordable, not final
                )
                if final or not solution.shortfall:
                    return solution
            found = self.by_cholesky(alpha, which)
            if found and (alpha or not drops_real_columns(found, data, self.epsilon)):
                return found
            return self.by_qr(alpha, which)

    def by_cholesky(self, alpha: float, which: Any) -> Solution | None:
        """None if it cannot deliver the digits."""
        data = self.data
        try:
            return self._by_gram(alpha, which) if data.tall or not data.in_memory else self._by_dual(alpha, which)
        except ValueError:  # QR has the range for squares that overflow
            data.require_finite()
            return None

    def by_qr(self, alpha: float, which: Any = slice(None)) -> Solution:
        data = self.data
        if alpha and data.in_memory and data.n_features > max(2 * data.n_rows, _ALWAYS_DIRECT):
            return self._in_row_space(alpha, which)
        first = solve_factor(data.factor, data.n_features, data.intercept, alpha, which, self.epsilon)
        if not alpha and drops_real_columns(first, data, self.epsilon):
            self.epsilon = EPSILON
            return self.by_qr(alpha, which)
        first = with_freedom(first, alpha) if self.counts else first
        if not data.in_memory and first.root and first.root.condition <= _PLAIN_CONDITION:
            return first
        return self.refined(first, alpha, which) or first

    def refined(self, first: Solution, alpha: float, which: Any = slice(None)) -> Solution | None:
        """A solution corrected with double-double residuals, or None if the corrections do not settle."""
        data, root, summary = self.data, first.root, first.summary
        assert root is not None and summary is not None
        p = data.n_features
        coef, intercept, shift = first.coef.copy(), first.intercept.copy(), summary.mean[:p] * data.intercept
        rest = ((summary.origin[:p] - shift) + summary.offset[:p]) * data.intercept

        def step() -> float:
            _, total, slope = data.exact_gradient(shift, coef, intercept, which)
            change = root.solve(slope - total[:, None] * rest - alpha * coef)
            coef[...] += change
            intercept[...] += (total / data.weight - change @ shift) * data.intercept
            return _relative(change, coef, root.scale)

        # Squares of the data must neither overflow nor underflow.
        sizes = np.r_[root.scale[root.kept], data.y_peaks()[which]]
        if not ((sizes == 0) | ((sizes > 1e-130) & (sizes < 1e130))).all():
            return None
        steps = _refine(step, min(1, 10 * EPSILON * root.condition), max(self.goal / 100, EPSILON))
        return first._replace(coef=coef, intercept=intercept, passes=first.passes + steps) if steps else None

    def _by_gram(self, alpha: float, which: Any) -> Solution | None:
        data, p = self.data, self.data.n_features
        pays = data.dtype == FLOAT32 and p >= 48 * data.n_targets and data.n_rows >= 3 * p and data.in_memory
        rough = pays and not data.sparse and "moments" not in vars(data) and data.n_targets < MANY_TARGETS
        found = self._by_moments(self._rough_moments, alpha, which) if rough else None
        return found or self._by_moments(data.moments, alpha, which)

    def _by_moments(self, summary: Moments, alpha: float, which: Any) -> Solution | None:
        data, p = self.data, self.data.n_features
        whole = data.gram(summary)
        if underflows(summary, squares := whole.diagonal()):
            return None
        gram, rough = whole[:p, :p], summary.epsilon > EPSILON
        if alpha:
            gram = gram.copy()
            gram.flat[:: p + 1] += alpha
        limit = _PLAIN_CONDITION if rough else _GRAM_CONDITION
        root, noise = cholesky_root(gram), rounding_noise(summary, np.sqrt(squares[:p]), self.epsilon)
        if (root is None or root.condition > limit) and not alpha:
            root = cholesky_root(gram, 4 / limit, None if rough else noise)
        if root is None or not root.condition <= limit or (rough and len(root.dropped) > p // 32):
            return None
        if not alpha and (noise[root.kept] / root.scale[root.kept]).max(initial=0) * np.sqrt(root.condition) > 1:
            return None
        if not data.in_memory and (len(root.dropped) or root.condition > _PLAIN_CONDITION):
            return None
        coef = Root(*root[:4]).solve(whole[p:, :p][which])
        fit: Solution | None = Solution(coef, data.intercepts(coef, which), "cholesky", 1, 0, summary, root)
        error = summary.epsilon * max(root.condition / 10, 1)  # the estimate is in the 1-norm, which overstates
        inexact = data.in_memory and error > self.goal and root.condition <= _PLAIN_CONDITION
        if fit and (rough or len(root.dropped) or inexact):
            fit = self._corrected(fit, alpha, which, error, noise, whole)
        if fit and root.condition > _PLAIN_CONDITION:
            fit = self.refined(fit, alpha, which)
        return fit and fit._replace(freedom=self._freedom(root, alpha))

    def _freedom(self, root: Root, alpha: float) -> float:
        return root.degrees_of_freedom(alpha) if self.counts or not alpha else np.nan

    def _corrected(
        self, fit: Solution, alpha: float, which: Any, error: float, noise: np.ndarray, whole: np.ndarray
    ) -> Solution | None:
        """A fit corrected with float64 residuals, if those settle and show that the dropped columns are dependent.

        Null vectors are fitted alongside the targets: all of them if their digits are wanted, or else one mixture.
        """
        data, root, k = self.data, fit.root, len(fit.coef)
        assert root is not None and isinstance(fit.summary, Moments)
        basis, null, rough = Root(*root[:4]), root.null_vectors(), fit.summary.epsilon > EPSILON
        if len(null) and not rough:
            null = np.random.default_rng(0).uniform(1, 2, (1, len(null))) @ null
        coef, y = np.vstack([fit.coef, null]), data.targets[which]
        y = np.vstack([y, np.zeros((len(null), y.shape[1]))]) if len(null) else y
        p = data.n_features
        y_norms, explained = np.sqrt(whole.diagonal()[p:][which]), (fit.coef * whole[p:, :p][which]).sum(axis=1)
        misfit = np.sqrt(np.clip(1 - explained / np.where(y_norms > 0, y_norms, 1) ** 2, 0, 1).min())
        constant, outside, floor = np.zeros(len(y)), np.zeros(len(y)), np.append(y_norms / 100, np.ones(len(null)))

        def step() -> float:
            loss, total, slope = data.design.residual(coef, constant, y, data.weights)
            change, move = basis.solve(slope - alpha * coef), total / data.weight * data.intercept
            outside[...] = loss - move * total - np.einsum("kp,kp->k", slope, change) * (1 + error)
            coef[...] += change
            constant[...] += move
            return _relative(change, coef, basis.scale, floor)

        # The goal is the bound on the error of QR, which grows with the share of y that is not fitted.
        steps = _refine(step, error, max(self.goal, EPSILON * (np.sqrt(root.condition) + misfit * root.condition)))
        if not steps or (outside[k:] > np.square(coef[k:] * noise).sum(axis=1)).any():
            return None
        if len(null) and rough:
            root = root.with_null_vectors(coef[k:], noise)
        coef = root.shortest(coef[:k])
        intercept = data.intercepts(coef, which) + constant[:k]
        summary = fit.summary
        if rough:
            # Move X'y and y'y with the correction, so that the summary gives this fit and keeps its residual.
            targets, scatter = np.arange(p, len(whole))[which], summary.scatter.copy()
            move = coef - fit.coef
            cross = move @ whole[:p, :p] + alpha * move
            scatter[targets, :p] += cross
            scatter[:p, targets] += cross.T
            scatter[np.ix_(targets, targets)] += cross @ coef.T + fit.coef @ cross.T
            # Dependent columns must be so in the summary too, or a later `partial_fit` would count their rounding.
            combos = (root.null_vectors() * root.scale[root.dropped, None])[:, root.kept]
            scatter[root.dropped] = combos @ scatter[root.kept]
            scatter[:, root.dropped] = scatter[:, root.kept] @ combos.T
            summary = summary._replace(scatter=scatter)
        return fit._replace(coef=coef, intercept=intercept, passes=1 + steps, summary=summary, root=root)

    def _by_dual(self, alpha: float, which: Any) -> Solution | None:
        data, dual = self.data, self.dual
        pays = (
            data.dtype == FLOAT32
            and alpha > 0
            and data.n_rows >= 200 * data.y.shape[1]
            and data.n_features >= 2 * data.n_rows
        )
        rough = pays and not data.sparse and "gram" not in vars(dual) and 1e-20 < data.columns[1].max() < 1e20
        found = self._by_row_gram(dual.rough_gram, FLOAT32, alpha, which) if rough else None
        return found or self._by_row_gram(dual.gram, FLOAT64, alpha, which)

    def _by_row_gram(self, gram: np.ndarray, dtype: np.dtype, alpha: float, which: Any) -> Solution | None:
        # coef = Z'c with (Z Z' + alpha I) c = y
        dual = self.dual
        gram, y, limit = gram.copy(), dual.targets[which], _PLAIN_CONDITION if dtype == FLOAT32 else _GRAM_CONDITION
        gram.flat[:: len(gram) + 1] += alpha
        root = cholesky_root(gram) if self.data.columns[1].max() > 1e-260 else None
        if root is None or len(root.kept) < len(gram) or not root.condition <= limit:
            return None
        c = root.solve(y)
        coef, error = dual.to_primal(c), float(np.finfo(dtype).eps) * max(root.condition / 10, 1)

        def step() -> float:
            change = root.solve(y - dual.scores(coef) - alpha * c)
            c[...] += change
            change = dual.to_primal(change)
            coef[...] += change
            return _relative(change, coef, 1)

        steps = 0
        if error > self.goal and not (steps := _refine(step, error, max(self.goal, EPSILON * np.sqrt(root.condition)))):
            return None
        freedom = self._freedom(root, alpha) - (dual.lift and dual.lift / (dual.lift + alpha))
        return Solution(coef, self.data.intercepts(coef, which), "cholesky", 2 + 2 * steps, freedom)

    def _in_row_space(self, alpha: float, which: Any) -> Solution:
        """With Z' = Q R, the coefficients are Q times those of the square problem R'."""
        data = self.data
        require_memory(4 * data.n_rows * data.n_features, "QR of this wide and ill-conditioned X")
        by_size = np.argsort(-data.columns[1], kind="stable")
        z = np.hstack(list(self.dual.blocks()))[:, by_size]
        q, r, order = linalg.qr(z.T, overwrite_a=True, mode="economic", pivoting=True, check_finite=False)
        rank = min(np.count_nonzero(np.abs(r.diagonal()) > 0), data.n_rows - data.intercept)
        reduced = Regression(r[: max(rank, 1)].T, self.dual.targets[which].T[order], None, False)
        small = LeastSquares(reduced, self.goal, self.counts).by_qr(alpha)
        coef = np.empty((len(small.coef), data.n_features))
        coef[:, by_size] = small.coef @ q[:, : max(rank, 1)].T
        return Solution(coef, data.intercepts(coef, which), "qr", 2, small.freedom)

    def _iterate(self, alpha: float, which: Any, tol: float, max_iter: int, paced: bool) -> Solution:
        coef, passes, shortfall = ridge_by_iteration(self.data, alpha, which, tol, max_iter, paced)
        return Solution(coef, self.data.intercepts(coef, which), "cg", passes, shortfall=shortfall)
