"""Matrix factorisation of ratings."""

import math
from collections.abc import Callable
from functools import cache, partial
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils._param_validation import Interval

from fastla._estimator import fit_method
from fastla._solvers.als import ITEMS, USERS, Settings
from fastla.recommend._base import Recommender
from fastla.recommend._data import Interactions, read_interactions

_HELD_SHARE, _HELD_MOST, _HELD_LEAST = 0.1, 200_000, 10  # of the ratings, to choose the regularization on
_TRIAL_SWEEPS = 5
_TRIAL_STEPS = 12  # most doublings or halvings
_GAIN = 1e-3  # least relative fall in the error that justifies another
_FAR_SPREAD, _LEAST_SPREAD = 0.05, 1e-6  # of the ratings' size
_CHUNK = 1 << 16
_SCRAMBLE = np.uint32(2654435761)  # odd, and near 2^32 over the golden ratio


class ALS(RegressorMixin, Recommender):
    """Predict ratings as ``mean + user bias + item bias + p . q``, fitted by alternating least squares.

    The objective is the squared error over the observed ratings, plus `regularization` times the squared norms of all
    factors, plus `bias_regularization` times the squared biases.

    Parameters
    ----------
    n_factors : int, default=32
    regularization : float or "auto", default="auto"
        "auto" chooses it by a few short fits, on `validation` or else on a tenth of the ratings held out.
    max_iter : int, default=15
        Sweeps over the users and then the items.
    random_state : int, RandomState or None
    use_bias : bool, default=True
        Whether there are a global mean and biases.
    bias_regularization : float, default=5.0
        It has no unit: a bias shrinks as if it had this many more ratings at the mean.
    scale_by_count : bool, default=False
        Multiply each factor's penalty by the number, or total weight, of its ratings.
    nonnegative : bool, default=False
        Keep the factors non-negative. With ``use_bias=False`` this is NMF with missing values.
    feature_regularization : float, default=1.0
        The ridge penalty on the map from side features to factors and biases. It does not depend on their units.
    n_iter_no_change : int, default=3
        Stop after this many sweeps that do not lower the error on `validation`.
    solver : {"auto", "cg", "cholesky"}, default="auto"
        Improve each row by conjugate gradients, or solve it exactly. "auto" is exact for a few factors, and for
        ratings far from 0 without biases. Non-negative factors are always solved exactly.
    dtype : {numpy.float32, numpy.float64}, default=numpy.float32
        Of the factors.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
    user_ids_, item_ids_ : ndarray
        The ids in sorted order. After a fit to a matrix they are 0, 1, 2, ...
    user_factors_, item_factors_ : ndarray of shape (n_ids, n_factors)
    user_bias_, item_bias_ : ndarray of shape (n_ids,)
    global_mean_, regularization_ : float
    loss_history_, validation_history_ : ndarray
        The objective, and the root mean squared error on `validation`, after each sweep.
    n_iter_ : int
    """

    _implicit = False
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = Recommender._parameter_constraints | {
        "use_bias": ["boolean"],
        "bias_regularization": [Interval(Real, 0, None, closed="left")],
        "scale_by_count": ["boolean"],
        "nonnegative": ["boolean"],
    }

    def __init__(
        self,
        n_factors: int = 32,
        regularization: float | str = "auto",
        max_iter: int = 15,
        random_state: Any = None,
        *,
        use_bias: bool = True,
        bias_regularization: float = 5.0,
        scale_by_count: bool = False,
        nonnegative: bool = False,
        feature_regularization: float = 1.0,
        n_iter_no_change: int = 3,
        solver: str = "auto",
        dtype: Any = np.float32,
        verbose: bool = False,
    ) -> None:
        self.n_factors = n_factors
        self.regularization = regularization
        self.max_iter = max_iter
        self.random_state = random_state
        self.use_bias = use_bias
        self.bias_regularization = bias_regularization
        self.scale_by_count = scale_by_count
        self.nonnegative = nonnegative
        self.feature_regularization = feature_regularization
        self.n_iter_no_change = n_iter_no_change
        self.solver = solver
        self.dtype = dtype
        self.verbose = verbose

    @fit_method
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        user_features: Any = None,
        item_features: Any = None,
        validation: Any = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : matrix of shape (n_users, n_items), or ids of shape (n_ratings, 2)
            Without `y`, a sparse matrix, in which a stored zero is a rating, or a dense one with NaN or a NumPy mask
            where there is none. With `y`, user and item ids, each all integers or all strings. A pair that occurs
            twice is two ratings.
        y : array-like of shape (n_ratings,), optional
        sample_weight : array-like, optional
            One for each of `y`, or a matrix like X.
        user_features, item_features : optional
            Numeric side features: ``(ids, matrix)``, a dict from id to vector, a data frame that is indexed by id or
            has X's id column, or a dense or sparse matrix whose row i is id i. An id may have features and no ratings.
        validation : matrix or (ids, y), optional
            Ratings on which to stop early. The model of the best sweep is kept.

        Returns
        -------
        self
        """
        return self._fit(X, y, sample_weight, (user_features, item_features), validation)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return R squared on ratings that are given as in `fit`."""
        data = read_interactions(*self._observed(X, y), sample_weight, False).among(self._ids)
        return float(r2_score(data.values, self._scores(*data.codes), sample_weight=data.weights))

    def _bias(self, side: int) -> np.ndarray:
        count, k = self._factors(side).shape
        table = self._tables[side]
        return table[:-1, k + side] if table.shape[1] > k else np.zeros(count, table.dtype)

    @property
    def user_bias_(self) -> np.ndarray:
        """The biases of `user_ids_`."""
        return self._bias(USERS)

    @property
    def item_bias_(self) -> np.ndarray:
        """The biases of `item_ids_`."""
        return self._bias(ITEMS)

    @property
    def global_mean_(self) -> float:
        """The weighted mean rating, or 0 without biases."""
        self._require_fitted()
        return self._model["mean"]

    def _converter(self, unit: float, dtype: np.dtype) -> Callable[[np.ndarray], np.ndarray]:
        return partial(_standardised, self._model["mean"], unit, dtype)

    def _validate(self, held: Interactions) -> float:
        return _root_mean_square([_squares(self._scores(*held.among(self._ids).codes) - held.values, 0, held.weights)])

    def _plan(self, data: Interactions, settings: Settings, trial: Any, held: Any) -> tuple[Settings, float]:
        totals, weights, lows, highs = np.transpose(data.each(_totals))
        mean = float(np.clip(totals.sum() / weights.sum(), lows.min(), highs.max()))
        deviation = _root_mean_square(data.each(lambda block: _squares(block.values, mean, block.weights)))
        self._model["mean"] = mean if self.use_bias else 0.0
        # The solvers see ratings of size 1, whatever their scale.
        unit = math.hypot(deviation, mean - self._model["mean"]) or 1.0
        if not 1e3 * float(np.finfo(self.dtype).tiny) < unit < 1e-3 * float(np.finfo(self.dtype).max):
            raise ValueError(f"Ratings that vary by {unit:.3g} are beyond {np.dtype(self.dtype)}; rescale them.")
        spread = 1.0 if self.use_bias else min(1.0, max(deviation / unit, _LEAST_SPREAD))
        far = spread < _FAR_SPREAD
        settings = settings._replace(
            bias_regularization=float(self.bias_regularization) if self.use_bias else None,
            scale_by_count=bool(self.scale_by_count),
            nonnegative=bool(self.nonnegative),
            exact=settings.exact or bool(self.nonnegative) or (far and self.solver == "auto"),
            start=1.0 if far else settings.start,
            spread=spread,
        )
        chosen = (
            self._choose(data, settings, unit, trial, held) if self.regularization == "auto" else self.regularization
        )
        return settings._replace(regularization=float(chosen)), unit

    def _choose(self, data: Interactions, settings: Settings, unit: float, trial: Any, held: Any) -> float:
        """Walk downhill in factors of 2 on held-out error, and finish with a parabola."""
        count, weight = data.size, 1.0
        weights, *tallies = zip(*data.each(_weights_and_presence), strict=True)
        if weights[0] is not None:  # a few huge weights must not set a penalty that flattens all the other rows
            every = np.concatenate(weights)
            weight = np.minimum(every, np.quantile(every, 0.99, method="lower")).mean()
        depths = [count / np.count_nonzero(np.any(present, axis=0)) for present in tallies]
        # The penalty lowers singular values by its size, and those of noise reach about twice this.
        start = 0.5 * unit * settings.spread * sum(map(math.sqrt, depths))
        start *= 1 / math.sqrt(math.prod(depths)) if self.scale_by_count else weight
        if held is None:
            data, held = data.split(partial(_drawn_pairs, share=min(_HELD_SHARE, _HELD_MOST / count)))
            if not _HELD_LEAST <= held.size <= count / 2:
                return start
        if not self.use_bias:  # an id without ratings scores 0 at any penalty, and that error could drown all others
            _, *tallies = zip(*data.each(_weights_and_presence), strict=True)
            users, items = (np.append(np.any(present, axis=0), False) for present in tallies)
            held = held.among(self._ids)
            warm = users[held.codes[USERS]] & items[held.codes[ITEMS]]
            held = held.take(warm) if warm.any() else held

        # In so few sweeps, factors that start small would not be fully grown, and gradients would fit only a far mean.
        quick = settings._replace(start=1.0, exact=settings.exact or settings.spread < _FAR_SPREAD)

        @cache
        def error(step: int) -> float:
            trial(data, quick._replace(regularization=start * 2.0**step), unit, min(self.max_iter, _TRIAL_SWEEPS))
            return self._validate(held)

        at, way = 0, 1 if error(1) < error(0) else -1
        while abs(at) < _TRIAL_STEPS and error(at + way) < (1 - _GAIN) * error(at):
            at += way
        low, middle, high = map(error, (at - 1, at, at + 1))
        bend = low - 2 * middle + high
        return start * 2.0 ** (at + (min(1, max(-1, (low - high) / (2 * bend))) if bend > 0 else 0))


def _drawn_pairs(data: Interactions, share: float) -> np.ndarray:
    """A mask of about this share of the pairs. Repeats stay together, or memorising them would look like a gain."""
    rng = np.random.default_rng(0)
    users, items = (rng.integers(1 << 32, size=len(ids), dtype=np.uint32) for ids in data.ids)
    keys = users[data.codes[USERS]]
    keys ^= items[data.codes[ITEMS]]
    keys *= _SCRAMBLE
    return keys < int(share * 2**32)


def _standardised(mean: float, unit: float, dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    out = np.empty(len(values), dtype)
    with np.errstate(over="ignore"):
        for at in range(0, len(out), _CHUNK):
            out[at : at + _CHUNK] = (values[at : at + _CHUNK].astype(float) - mean) / unit
    return out


def _weights_and_presence(block: Interactions) -> tuple[Any, ...]:
    return block.weights, *(np.bincount(block.codes[side], minlength=len(block.ids[side])) > 0 for side in range(2))


def _totals(block: Interactions) -> tuple[float, ...]:
    """The weighted sum of the values, their weight, the least and the greatest."""
    values, weights = block.values, block.weights
    sums = (values.sum(dtype=float), len(values)) if weights is None else ((values * weights).sum(), weights.sum())
    return *sums, float(values.min()), float(values.max())


def _squares(values: np.ndarray, centre: float, weights: np.ndarray | None) -> tuple[float, float, float]:
    """The largest size of ``values - centre``, their weighted sum of squares in that unit, and their weight."""
    peak, total = max(float(values.max()) - centre, centre - float(values.min())), 0.0
    for at in range(0, len(values) if peak else 0, _CHUNK):
        squares = np.square((values[at : at + _CHUNK].astype(float) - centre) / peak)
        total += (squares if weights is None else squares * weights[at : at + _CHUNK]).sum()
    return peak, total, len(values) if weights is None else weights.sum()


def _root_mean_square(parts: list[tuple[float, float, float]]) -> float:
    """From `_squares`, without overflow."""
    peak = max(part[0] for part in parts)
    total = sum(squares * (own / (peak or 1)) ** 2 for own, squares, _ in parts)
    return peak * math.sqrt(total / sum(part[2] for part in parts))
