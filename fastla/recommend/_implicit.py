"""Matrix factorisation of clicks, plays and purchases."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.utils._param_validation import Interval

from fastla._estimator import fit_method
from fastla._solvers.als import ITEMS, Settings
from fastla.recommend._base import Recommender
from fastla.recommend._data import Interactions
from fastla.recommend._evaluation import rank_held_out, ranking_metrics

_PENALTY = 10.0
_POWER_STEPS = 6


class ImplicitALS(Recommender):
    """Rank items from implicit feedback, by the weighted matrix factorisation of Hu, Koren and Volinsky.

    The objective is the sum over all pairs of ``confidence * (preference - p . q)^2``, plus `regularization` times the
    squared norms of all factors. A pair with a positive value has preference 1 and confidence ``alpha * value``; any
    other has preference 0, and confidence 1 or, if its value is negative, ``alpha * -value``.

    Parameters
    ----------
    n_factors : int, default=64
    regularization : float or "auto", default="auto"
        "auto" is 10, or less on data so small that 10 would shrink the factors to nothing.
    alpha : float, default=1.0
    max_iter : int, default=15
        Sweeps over the users and then the items.
    random_state : int, RandomState or None
    feature_regularization : float, default=1.0
        The ridge penalty on the map from side features to factors. It does not depend on their units.
    n_iter_no_change : int, default=3
        Stop after this many sweeps that do not raise NDCG at 10 on `validation`.
    solver : {"auto", "cg", "cholesky"}, default="auto"
        Improve each row by conjugate gradients, or solve it exactly. "auto" is exact for a few factors.
    dtype : {numpy.float32, numpy.float64}, default=numpy.float32
        Of the factors.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
    user_ids_, item_ids_ : ndarray
        The ids in sorted order. After a fit to a matrix they are 0, 1, 2, ...
    user_factors_, item_factors_ : ndarray of shape (n_ids, n_factors)
    loss_history_, validation_history_ : ndarray
        The objective, and NDCG at 10 on `validation`, after each sweep.
    regularization_ : float
    n_iter_ : int
    """

    _implicit = True
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = Recommender._parameter_constraints | {
        "alpha": [Interval(Real, 0, None, closed="neither")]
    }

    def __init__(
        self,
        n_factors: int = 64,
        regularization: float | str = "auto",
        alpha: float = 1.0,
        max_iter: int = 15,
        random_state: Any = None,
        *,
        feature_regularization: float = 1.0,
        n_iter_no_change: int = 3,
        solver: str = "auto",
        dtype: Any = np.float32,
        verbose: bool = False,
    ) -> None:
        self.n_factors = n_factors
        self.regularization = regularization
        self.alpha = alpha
        self.max_iter = max_iter
        self.random_state = random_state
        self.feature_regularization = feature_regularization
        self.n_iter_no_change = n_iter_no_change
        self.solver = solver
        self.dtype = dtype
        self.verbose = verbose

    @fit_method
    def fit(
        self, X: Any, y: Any = None, *, user_features: Any = None, item_features: Any = None, validation: Any = None
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : matrix of shape (n_users, n_items), or ids of shape (n_interactions, 2)
            Without `y`, a sparse or dense matrix, in which a zero is no interaction. With `y`, user and item ids, each
            all integers or all strings. The values of a pair that occurs twice add up.
        y : number or array-like of shape (n_interactions,), optional
            Counts or strengths; 1 for plain clicks.
        user_features, item_features : optional
            Numeric side features, as in `ALS.fit`.
        validation : matrix or (ids, y), optional
            Interactions on which to stop early. The model of the best sweep is kept.

        Returns
        -------
        self
        """
        return self._fit(X, y, None, (user_features, item_features), validation)

    def score(self, X: Any, y: Any = None) -> float:
        """Return NDCG at 10 on held-out interactions that are given as in `fit`."""
        return ranking_metrics(self, X, y)["ndcg"]

    def _converter(self, unit: float, dtype: np.dtype) -> Callable[[np.ndarray], np.ndarray]:
        return partial(_confidences, self._model["alpha"], dtype)

    def _validate(self, held: Interactions) -> float:
        return rank_held_out(self, held, 10)["ndcg"]

    def _plan(self, data: Interactions, settings: Settings, trial: Any, held: Any) -> tuple[Settings, float]:
        self._model["alpha"] = float(self.alpha)
        chosen = _penalty(data, self._model["alpha"]) if self.regularization == "auto" else self.regularization
        return settings._replace(regularization=float(chosen)), 1.0


def _confidences(alpha: float, dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return (values * alpha).astype(dtype, copy=False)


def _penalty(data: Interactions, alpha: float) -> float:
    """At most half the largest singular value of the positive confidences. From that value on, all factors are 0."""
    vector, size = np.ones(len(data.ids[ITEMS])), 0.0
    with np.errstate(all="ignore"):
        for step in range(_POWER_STEPS):  # each gives a higher lower bound
            vector = np.sum(data.each(partial(_times, vector / np.sqrt(np.square(vector).sum()), step % 2)), axis=0)
            size = 0.5 * alpha * float(np.sqrt(np.square(vector).sum()))
            if not 0 < size < _PENALTY:
                return _PENALTY
    return size


def _times(vector: np.ndarray, transposed: int, block: Interactions) -> np.ndarray:
    matrix = sparse.coo_array((np.maximum(block.values, 0), block.codes), shape=tuple(map(len, block.ids)))
    return np.atleast_1d((matrix.T if transposed else matrix) @ vector.astype(matrix.dtype))
