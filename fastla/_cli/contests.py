"""The models that ``fastla compare`` fits. Each has the same module, name and parameters in both libraries."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


def _own_score(model: Any, X: Any, y: Any) -> float:
    return float(model.score(X, y))


class Contest(NamedTuple):
    module: str
    name: str
    task: str  # "classification", "regression", or "any" if y is not used
    datasets: tuple[str, ...]  # loaders of sklearn.datasets, without "load_"
    measure: str
    parameters: Mapping[str, Any] = {}
    method: str = "predict"  # timed on the held-out rows
    score: Callable[[Any, Any, Any], float] = _own_score
    sparse: bool = True  # whether both libraries take sparse X


_REGRESSORS = "LinearRegression", "Ridge", "RidgeCV", "Lasso", "LassoCV"

CONTESTS = [
    Contest("svm", "SVC", "classification", ("digits", "breast_cancer"), "accuracy"),
    Contest("svm", "SVR", "regression", ("diabetes",), "R2", {"C": 100}),
    *(Contest("linear_model", name, "regression", ("diabetes",), "R2") for name in _REGRESSORS),
    Contest("linear_model", "LogisticRegression", "classification", ("digits", "breast_cancer"), "accuracy"),
    Contest("neural_network", "MLPClassifier", "classification", ("digits",), "accuracy", {"random_state": 0}),
]
