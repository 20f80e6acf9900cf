"""Decompositions and linear discriminant analysis."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from bench.case import Case, Entrant, Measure
from bench.data import Split, split, whole

_LDA = "LinearDiscriminantAnalysis"
_SCATTERS = {"pca-tall": "float32", "lda": "float64"}  # fits whose work is the half of X'X
_KEPT = Measure("variance kept", lambda _, model: float(model.explained_variance_ratio_.sum()), 1e-4, True)
_ENERGY = Measure("energy", lambda _, model: float(np.square(model.singular_values_).sum()), 1e-3, True, True)
_EIGENVALUES = Measure("eigenvalue sum", lambda _, model: float(model.eigenvalues_.sum()), 1e-4, True, True)
_ACCURACY = Measure("accuracy", lambda data, model: model.score(data.X_test, data.y_test), 0.002, True)
_ERROR = Measure("error", lambda _, model: float(model.reconstruction_err_), 1e-3, relative=True)
_SPREAD = Measure("variance", lambda _, Z: float(Z.var(axis=0, dtype=np.float64).sum()), 1e-3, True, True)


def _entrant(package: str, *, name: str, transform: bool = False, **parameters: Any) -> Entrant:
    def prepare(data: Split) -> Callable[[], Any]:
        module = import_module(f"{package}.{'discriminant_analysis' if name == _LDA else 'decomposition'}")
        model = getattr(module, name)(**parameters)

        def fit() -> Any:
            with warnings.catch_warnings(action="ignore"):
                return model.fit(data.X, data.y)

        return partial(fit().transform, data.X_test) if transform else fit

    return prepare


def _images(rows: int, dtype: type, scale: float, test: int = 2000) -> Split:
    data = split("mnist", rows, test, scale)
    return data._replace(X=data.X.astype(dtype), X_test=data.X_test.astype(dtype))


def _whole(name: str, scale: float) -> Split:
    X, y = whole(name, scale, 400)
    return Split(X, y, X, y)


def _pixels(scale: float) -> Split:
    X = np.ascontiguousarray(_images(8000, np.float32, scale).X.T)
    return Split(X, np.zeros(len(X)), X, np.zeros(len(X)))


def _cases(
    label: str,
    work: str,
    make: Callable[[float], Split],
    measure: Measure,
    target: float,
    name: str,
    peers: dict[str, dict[str, Any]],
    **parameters: Any,
) -> list[Case]:
    """The fit against `peers`, each with its own settings, and `transform` against scikit-learn's."""
    entrant: Callable[..., Entrant] = partial(_entrant, name=name, **parameters)
    fits = {peer: entrant("sklearnex" if peer == "intelex" else "sklearn", **own) for peer, own in peers.items()}
    fit = Case(label, work, make, entrant("fastla"), fits, measure, target)
    if label in _SCATTERS:
        fit = replace(fit, flops=lambda data: data.X.size * data.X.shape[1], dtype=_SCATTERS[label])
    ours = entrant("fastla", transform=True)
    theirs = entrant("sklearn", transform=True, **({} if name == _LDA else next(iter(peers.values()))))
    if name == "NMF":  # the two fits differ, so both libraries transform by fastla's components
        theirs = partial(_with_our_components, parameters)
    return [fit, Case(f"{label}-transform", work, make, ours, {"scikit-learn": theirs}, _SPREAD, 1)]


def _with_our_components(parameters: dict[str, Any], data: Split) -> Callable[[], Any]:
    model = _entrant("sklearn", name="NMF", **parameters, max_iter=1)(data)().set_params(max_iter=200)
    model.components_ = _entrant("fastla", name="NMF", **parameters)(data)().components_
    return partial(model.transform, data.X_test)


_BOTH: dict[str, dict[str, Any]] = {"scikit-learn": {}, "intelex": {}}
_ONE: dict[str, dict[str, Any]] = {"scikit-learn": {}}
_SOLVERS = {f"scikit-learn {solver}": {"eigen_solver": solver} for solver in ("arpack", "randomized")}
_LSQR = {"scikit-learn lsqr": {"solver": "lsqr"}}
_MNIST, _NEWS = partial(_whole, "mnist"), partial(_whole, "20newsgroups")
_MANY = partial(_images, 60_000, np.float64, test=10_000)

CASES = [
    *_cases("pca-tall", "MNIST 70,000, float32, k=50", _MNIST, _KEPT, 1.3, "PCA", _BOTH, n_components=50),
    *_cases("pca-wide", "784 x 8,000, float32, k=50", _pixels, _KEPT, 2, "PCA", _BOTH, n_components=50),
    *_cases("truncated-svd", "20newsgroups, k=100", _NEWS, _ENERGY, 3, "TruncatedSVD", _ONE, n_components=100),
    *_cases(
        "kernel-pca",
        "MNIST 5,000, float64, RBF, k=20",
        lambda scale: _images(5000, np.float64, min(scale, scale**0.5)),  # the kernel matrix grows with the scale
        _EIGENVALUES,
        3,
        "KernelPCA",
        _SOLVERS,
        n_components=20,
        kernel="rbf",
    ),
    *_cases("lda", "MNIST 60,000, float64", _MANY, _ACCURACY, 3, _LDA, _LSQR),
    *_cases("nmf", "20newsgroups, k=20, nndsvda", _NEWS, _ERROR, 8, "NMF", _ONE, n_components=20, init="nndsvda"),
]
