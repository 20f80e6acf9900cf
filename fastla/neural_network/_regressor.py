"""The perceptron for continuous targets and counts."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import column_or_1d
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if

from fastla._checks import as_floats, require_finite
from fastla._estimator import fit_method
from fastla.neural_network._base import BaseMLP, has_stochastic_solver


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, BaseMLP):
    """A multilayer perceptron for one or several continuous targets.

    The other parameters and the attributes are those of `MLPClassifier`, without `classes_`. Early stopping goes by
    R squared.

    Parameters
    ----------
    loss : {"squared_error", "poisson"}, default="squared_error"
        Half the squared error, or half the Poisson deviance of the exponential of the output, for targets that are
        not negative.
    """

    loss: str = "squared_error"
    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = BaseMLP._parameter_constraints | {
        "loss": [StrOptions({"squared_error", "poisson"})]
    }

    @available_if(has_stochastic_solver)
    @fit_method
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch on these samples, going on from any earlier call, and return the network."""
        return self._fit(X, y, sample_weight, incremental=True)

    def _targets(self, y: Any, fresh: bool, incremental: bool) -> tuple[np.ndarray, int, str]:
        y = as_floats(y, "y")
        if y.ndim not in (1, 2) or not y.size:
            raise ValueError(f"y must have shape (n_samples,) or (n_samples, n_outputs); got {y.shape}.")
        require_finite(y, "y")
        if y.shape[1:] == (1,):
            y = column_or_1d(y, warn=True)
        if self.loss == "poisson" and y.min() < 0:
            raise ValueError(f"y must not be negative for loss='poisson'; got {y.min()}.")
        return y.reshape(len(y), -1), y.size // len(y), "exp" if self.loss == "poisson" else "identity"

    def _mean(self, z: np.ndarray) -> np.ndarray:
        return np.exp(z) if self.out_activation_ == "exp" else z

    def _validation_score(self, z: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> float:
        from sklearn.metrics import r2_score

        mean = self._mean(z).astype(np.float64)
        return float(r2_score(targets, mean, sample_weight=weights)) if np.isfinite(mean).all() else -np.inf

    def predict(self, X: Any) -> np.ndarray:
        """Return the predictions for the rows of X, with a column an output if there are several."""
        mean = self._mean(self._outputs(X))
        return mean[:, 0] if mean.shape[1] == 1 else mean
