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
    nonnegative: bool = False  # whether X must be


def _unsupervised(name: str, measure: str, score: Callable[[Any], Any], **parameters: Any) -> Contest:
    return Contest(
        "decomposition",
        name,
        "any",
        ("digits",),
        measure,
        parameters,
        "transform",
        lambda model, X, y: float(score(model)),
        nonnegative=name == "NMF",
    )


_REGRESSORS = "LinearRegression", "Ridge", "RidgeCV", "Lasso", "LassoCV"

CONTESTS = [
    Contest("svm", "SVC", "classification", ("digits", "breast_cancer"), "accuracy"),
    Contest("svm", "SVR", "regression", ("diabetes",), "R2", {"C": 100}),
    *(Contest("linear_model", name, "regression", ("diabetes",), "R2") for name in _REGRESSORS),
    Contest("linear_model", "LogisticRegression", "classification", ("digits", "breast_cancer"), "accuracy"),
    Contest(
        "discriminant_analysis", "LinearDiscriminantAnalysis", "classification", ("digits",), "accuracy", sparse=False
    ),
    _unsupervised("PCA", "variance kept", lambda model: model.explained_variance_ratio_.sum(), n_components=2),
    _unsupervised("TruncatedSVD", "variance kept", lambda model: model.explained_variance_ratio_.sum()),
    _unsupervised("KernelPCA", "eigenvalue sum", lambda model: model.eigenvalues_.sum(), n_components=5, kernel="rbf"),
    _unsupervised("NMF", "error", lambda model: model.reconstruction_err_, n_components=4, max_iter=1000),
    Contest("neural_network", "MLPClassifier", "classification", ("digits",), "accuracy", {"random_state": 0}),
]
