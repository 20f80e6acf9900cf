"""Every method of every estimator that scikit-learn also has."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from sklearn.decomposition import IncrementalPCA
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

from bench.call import DENSE, Call, Sample, dense
from bench.case import Measure


def _accuracy(target: str, labels_of: Callable[[Any], Any]) -> Measure:
    return Measure("accuracy", lambda s, out: float(np.mean(labels_of(out) == getattr(s, target))), 0.021, True)


def _size(name: str, tolerance: float, value: Callable[[Any], Any]) -> Measure:
    return Measure(name, lambda _, out: float(value(out)), tolerance, relative=True, either_way=True)


def _classifier(target: str, *methods: str) -> dict[str, Measure]:
    def brier(s: Sample, probabilities: np.ndarray) -> float:
        return float(np.mean((probabilities - np.eye(probabilities.shape[1])[getattr(s, target)]) ** 2))

    measures = {
        "predict": _accuracy(target, np.asarray),
        "decision_function": _accuracy(target, lambda out: out.argmax(axis=1) if out.ndim == 2 else out > 0),
        "predict_proba": Measure("Brier score", brier, 0.005),
        "predict_log_proba": Measure("Brier score", lambda s, out: brier(s, np.exp(out)), 0.005),
    }
    return {method: measures[method] for method in methods or measures}


_NORM = _size("mean square", 0.02, lambda out: np.mean(np.square(out), dtype=np.float64))
_MEAN = _size("mean", 0.01, np.mean)
_DISTANCE = _size("mean distance", 1e-3, lambda out: np.mean(out[0]))
_EDGES = _size("edges", 1e-3, lambda graph: graph.nnz)
_REGRESSOR = {"predict": Measure("R2", lambda s, out: r2_score(s.y, out), 0.005, higher_is_better=True)}
_PROJECTION = {"transform": _NORM, "inverse_transform": _NORM}
_LOOSE = {"transform": replace(_NORM, tolerance=0.05), "inverse_transform": replace(_NORM, tolerance=0.05)}
# Rows on the boundary, which are many in a small sample, fall on either side.
_INLIERS = Measure("share of inliers", lambda _, out: float(np.mean(out > 0)), 0.15, either_way=True)
_NOVELTY = {"score_samples": _MEAN, "decision_function": _size("spread", 0.01, np.std), "predict": _INLIERS}
_NEIGHBOURS = {
    "kneighbors": _DISTANCE,
    "kneighbors_graph": _EDGES,
    "radius_neighbors": _size("edges", 1e-3, lambda out: sum(map(len, out[1]))),
    "radius_neighbors_graph": _EDGES,
}


class Model(NamedTuple):
    path: str  # module and class, in both libraries; then, in brackets, what tells this row from another
    target: str | None  # the attribute of the sample to fit
    methods: dict[str, Measure]  # a fit is judged by the first
    params: dict[str, Any] = {}  # noqa: RUF012
    fits: tuple[str, ...] = ("fit",)
    solvers: tuple[str, ...] = ()  # scikit-learn's others that may be faster
    options: dict[str, Any] = {}  # noqa: RUF012  (of `Call`)


_STREAM, _BOTH = ("fit", "partial_fit"), ("fit", "fit_transform")
_K = {"n_components": 3, "random_state": 0}
_MLP = {"hidden_layer_sizes": (64,), "max_iter": 3, "random_state": 0}
_CV = {"alphas": 20, "eps": 0.03, "cv": 3}
_CS = [0.3, 3]
_COSTLY = {"share": 0.2}
_PAIRS = {"share": 0.03, "power": 2, "memory_power": 2}  # a kernel matrix, or a cache of its rows

_MODELS = [
    Model("linear_model.LinearRegression", "y", _REGRESSOR, fits=_STREAM),
    Model("linear_model.Ridge", "y", _REGRESSOR, fits=_STREAM),
    Model("linear_model.RidgeCV", "y", _REGRESSOR, options=_COSTLY),
    Model("linear_model.Lasso", "y", _REGRESSOR, {"alpha": 0.02}),
    Model("linear_model.ElasticNet", "y", _REGRESSOR, {"alpha": 0.02}),
    Model("linear_model.LassoCV", "y", _REGRESSOR, _CV, options=_COSTLY),
    Model("linear_model.ElasticNetCV", "y", _REGRESSOR, _CV, options=_COSTLY),
    Model("linear_model.LogisticRegression", "binary", _classifier("binary"), solvers=("newton-cholesky",)),
    Model("linear_model.LogisticRegression[3]", "labels", _classifier("labels"), options=_COSTLY),
    Model(
        "discriminant_analysis.LinearDiscriminantAnalysis",
        "labels",
        _classifier("labels") | {"transform": _LOOSE["transform"]},
        fits=_STREAM,
        solvers=("lsqr",),
        options={"layouts": DENSE},
    ),
    Model("decomposition.PCA", None, _PROJECTION | {"score_samples": _MEAN}, _K, (*_BOTH, "partial_fit")),
    Model("decomposition.TruncatedSVD", None, _PROJECTION, _K, _BOTH),
    Model("decomposition.KernelPCA", None, {"transform": _NORM}, _K | {"kernel": "rbf"}, _BOTH, options=_PAIRS),
    Model(
        "decomposition.KernelPCA[inverse]",
        None,
        {"inverse_transform": _NORM},
        _K | {"kernel": "rbf", "fit_inverse_transform": True},
        options=_PAIRS | {"layouts": DENSE, "power": 3},
    ),
    Model("decomposition.NMF", None, _LOOSE, _K | {"init": "nndsvda"}, options=_COSTLY),
    Model("svm.SVC", "binary", _classifier("binary", "predict", "decision_function"), options=_PAIRS),
    Model("svm.SVC[3]", "labels", _classifier("labels", "predict", "decision_function"), options=_PAIRS),
    Model(
        "svm.SVC[linear]", "binary", _classifier("binary", "predict"), {"kernel": "linear", "C": 0.1}, options=_PAIRS
    ),
    Model(
        "svm.SVC[probability]",
        "binary",
        {k: replace(m, tolerance=0.03) for k, m in _classifier("binary", "predict_proba", "predict_log_proba").items()},
        {"probability": True, "random_state": 0},
        options=_PAIRS,
    ),
    Model("svm.SVCCV", "binary", _classifier("binary", "predict"), {"Cs": _CS, "cv": 3}, options=_PAIRS),
    Model("svm.SVR", "y", _REGRESSOR, options=_PAIRS),
    Model("svm.OneClassSVM", None, _NOVELTY, options=_PAIRS),
    Model("neighbors.NearestNeighbors", None, _NEIGHBOURS, options={"share": 0.1, "power": 2, "memory_power": 2}),
    Model(
        "neural_network.MLPClassifier",
        "labels",
        _classifier("labels", "predict", "predict_proba", "predict_log_proba"),
        _MLP,
        _STREAM,
        options=_COSTLY,
    ),
    Model("neural_network.MLPRegressor", "y", _REGRESSOR, _MLP, _STREAM, options=_COSTLY),
]


def _input(model: Model, s: Sample) -> Any:
    return s.keep("absolute", lambda: abs(s.X)) if model.path.endswith("NMF") else s.X


def _fit(package: str, model: Model, method: str, s: Sample, **own: Any) -> Callable[[], Any]:
    module, name = model.path.split("[")[0].split(".")
    params = model.params | own
    if name == "NearestNeighbors":  # about one row in a hundred is within the radius
        params["radius"] = 1.01 * float(np.quantile(np.linalg.norm(dense(s.few[1:]) - dense(s.few[:1]), axis=1), 0.01))
    if (package, name) == ("sklearn", "SVCCV"):
        new: Callable[[], Any] = partial(GridSearchCV, SVC(), {"C": _CS}, cv=params["cv"])
    elif (package, name, method) == ("sklearn", "PCA", "partial_fit"):
        new = partial(IncrementalPCA, params["n_components"])
    else:
        new = partial(getattr(import_module(f"{package}.{module}"), name), **params)
    method = method if hasattr(new(), method) else "fit"
    extra = {"classes": np.arange(3)} if (method, model.target) == ("partial_fit", "labels") else {}
    X, y = _input(model, s), getattr(s, model.target) if model.target else None

    def call() -> Any:
        with warnings.catch_warnings(action="ignore"):
            return getattr(new(), method)(X, y, **extra)

    return call


def _bound(model: Model, method: str, s: Sample, fitted: Any) -> Callable[[], Any]:
    X = _input(model, s)
    return partial(getattr(fitted, method), fitted.transform(X) if method == "inverse_transform" else X)


def _method(package: str, model: Model, method: str, s: Sample) -> Callable[[], Any]:
    def fitted(package: str) -> Any:
        return s.keep((package, model.path), _fit(package, model, "fit", s))

    if model.path.endswith("NMF"):  # the fits may end in different minima, so both libraries use fastla's
        fitted(package).components_ = fitted("fastla").components_
    return _bound(model, method, s, fitted(package))


def _fit_measure(model: Model) -> Measure:
    if model.path.endswith("NMF"):
        return Measure("error", lambda _, fitted: float(fitted.reconstruction_err_), 0.01, relative=True)
    method, measure = next(iter(model.methods.items()))
    return replace(measure, score=lambda s, fitted: measure.score(s, _bound(model, method, s, fitted)()))


def _calls(model: Model) -> list[Call]:
    label, calls = model.path.split(".")[1].replace("[", "-").rstrip("]"), []
    for method in (*model.fits, *model.methods):
        entrant = _fit if method in model.fits else _method
        peers = {"scikit-learn": partial(entrant, "sklearn", model, method)}
        if method == "fit":
            peers |= {f"scikit-learn {k}": partial(_fit, "sklearn", model, method, solver=k) for k in model.solvers}
        measure = _NORM if method == "fit_transform" else model.methods.get(method) or _fit_measure(model)
        options = dict(model.options)
        if label == "PCA" and method in ("partial_fit", "score_samples"):  # scikit-learn's need dense input
            options["layouts"] = DENSE
        calls.append(Call(f"{label}.{method}", partial(entrant, "fastla", model, method), peers, measure, **options))
    return calls


CALLS = [call for model in _MODELS for call in _calls(model)]
