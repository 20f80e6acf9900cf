"""Linear models."""

import os
import pickle
import subprocess
import weakref
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bench.case import ROOT, Case, Entrant, Measure
from bench.data import scaled, whole
from fastla import get_num_threads

OURS, SKLEARN, INTELEX = "fastla.linear_model", "sklearn.linear_model", "sklearnex.linear_model"


class Problem(NamedTuple):
    X: Any
    y: np.ndarray
    params: dict[str, Any]  # for every entrant


def _fit(module: str, name: str, **own: Any) -> Entrant:
    def entrant(problem: Problem) -> Callable[[], Any]:
        call = partial(getattr(import_module(module), name)(**problem.params, **own).fit, problem.X, problem.y)
        if module == "skglm":
            call()  # compiles
        return call

    return entrant


def _path(module: str, **own: Any) -> Entrant:
    return lambda problem: partial(import_module(module).lasso_path, problem.X, problem.y, **problem.params, **own)


def _adelie(problem: Problem) -> Callable[[], Any]:
    """adelie needs NumPy 1, so it runs in the interpreter that ``FASTLA_ADELIE_PYTHON`` names."""
    if not (python := os.environ.get("FASTLA_ADELIE_PYTHON")):
        raise ImportError("FASTLA_ADELIE_PYTHON is not set")
    command = [python, "-I", str(ROOT / "bench" / "adelie_server.py"), str(get_num_threads())]
    server: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    alphas = problem.params["alphas"]

    def ask(message: Any) -> Any:
        pickle.dump(message, server.stdin)
        server.stdin.flush()
        return pickle.load(server.stdout)

    def call() -> tuple[np.ndarray, np.ndarray]:
        return alphas, sparse.csr_array(ask(None), shape=(len(alphas), problem.X.shape[1])).toarray().T

    weakref.finalize(call, server.communicate)
    ask([array.tolist() for array in (problem.X, problem.y, alphas)])  # NumPy 1 cannot unpickle NumPy 2's arrays
    return call


def _pixels(scale: float, **params: Any) -> Problem:
    X, y = whole("mnist", scale, 2000)
    return Problem(X[:, 200:600].astype(np.float64), y.astype(np.float64), params)


def _lasso(name: str, scale: float) -> Problem:
    X, y = whole(name, scale, 300)
    y = np.where(y < (y.max() + 1) / 2, 1.0, -1.0)
    X = sparse.csc_matrix(X) if sparse.issparse(X) else np.asfortranarray(X)
    return Problem(X, y, {"alpha": np.abs(X.T @ (y - y.mean())).max() / len(y) / (100 if scale >= 1 else 10)})


def _correlated(scale: float, **params: Any) -> Problem:
    rng = np.random.default_rng(0)
    side = min(scale, scale**0.5)  # X grows with the scale
    n, p = scaled(500, side, 60), scaled(5000, side, 200)
    X = np.asfortranarray(rng.normal(size=(n, p)))
    for j in range(1, p):
        X[:, j] = 0.6 * X[:, j - 1] + 0.8 * X[:, j]
    signal = X[:, rng.choice(p, p // 100, replace=False)] @ rng.normal(size=p // 100)
    y = signal + signal.std() / 3 * rng.normal(size=n)
    X, y = X - X.mean(axis=0), y - y.mean()
    return Problem(X, y, params or {"alphas": np.abs(X.T @ y).max() / n * np.geomspace(1, 0.01, 100)})


def _adult(scale: float) -> Problem:
    X, y = whole("adult", scale, 1000)
    return Problem(np.ascontiguousarray(X), y, {})


def _lasso_objective(problem: Problem, model: Any) -> float:
    errors = problem.y - problem.X @ model.coef_ - model.intercept_
    return float((np.mean(errors**2) + 2 * problem.params["alpha"] * np.abs(model.coef_).sum()) / problem.y.var())


def _path_objective(problem: Problem, path: Any) -> float:
    errors = problem.y[:, None] - problem.X @ path[1]
    return float(np.mean(np.mean(errors**2, axis=0) + 2 * path[0] * np.abs(path[1]).sum(axis=0)) / problem.y.var())


def _logistic_loss(problem: Problem, model: Any) -> float:
    margins = (2.0 * problem.y - 1) * (problem.X @ model.coef_[0] + model.intercept_[0])
    return float(np.logaddexp(0, -margins).mean() + np.square(model.coef_).sum() / 2 / len(margins))


_R2 = Measure("R2", lambda problem, model: model.score(problem.X, problem.y), 1e-8, higher_is_better=True)
_OBJECTIVE = Measure("objective over the null model's", _lasso_objective, 1e-6)
_PIXELS = "MNIST columns 200-599, float64"
_CORRELATED = "500 x 5,000, neighbours correlated 0.6, 100 alphas, eps 0.01"


def _squares(name: str, model: str) -> Case:
    peers = {"scikit-learn": _fit(SKLEARN, model), "intelex": _fit(INTELEX, model)}
    ours = _fit(OURS, model)
    return Case(name, _PIXELS, _pixels, ours, peers, _R2, 2, lambda p: p.X.size * p.X.shape[1], "float64")


def _single(name: str, data: str) -> Case:
    peers = {
        "scikit-learn": _fit(SKLEARN, "Lasso", max_iter=100_000),
        "celer": _fit("celer", "Lasso", tol=1e-5 if data == "leukemia" else 1e-4),
        "skglm": _fit("skglm", "Lasso", tol=1e-5 if data == "leukemia" else 1e-7),
    }
    return Case(name, f"{data}, alpha_max/100", partial(_lasso, data), _fit(OURS, "Lasso"), peers, _OBJECTIVE, 2)


CASES = [
    _squares("ols", "LinearRegression"),
    _squares("ridge", "Ridge"),
    Case(
        "ridge-cv",
        f"{_PIXELS}, 20 alphas",
        partial(_pixels, alphas=np.geomspace(1e-3, 1e4, 20)),
        _fit(OURS, "RidgeCV"),
        {"scikit-learn": _fit(SKLEARN, "RidgeCV")},
        _R2,
        10,
    ),
    _single("lasso-wide", "leukemia"),
    _single("lasso-sparse", "20newsgroups"),
    Case(
        "lasso-path",
        _CORRELATED,
        _correlated,
        _path(OURS),
        {"scikit-learn": _path(SKLEARN, max_iter=100_000), "adelie": _adelie},
        Measure("mean objective over the null model's", _path_objective, 1e-5),
        2,
        power=1.5,
    ),
    Case(
        "lasso-cv",
        f"{_CORRELATED}, 5 folds",
        partial(_correlated, eps=0.01),
        _fit(OURS, "LassoCV"),
        {"scikit-learn": _fit(SKLEARN, "LassoCV", n_jobs=-1, max_iter=100_000)},
        Measure("CV error over y's variance", lambda p, model: model.mse_path_.mean(axis=1).min() / p.y.var(), 0.002),
        10,
        power=1.5,
    ),
    Case(
        "logistic",
        "adult 48,842",
        _adult,
        _fit(OURS, "LogisticRegression"),
        {
            "scikit-learn Newton": _fit(SKLEARN, "LogisticRegression", solver="newton-cholesky"),
            "scikit-learn L-BFGS": _fit(SKLEARN, "LogisticRegression", max_iter=1000),
            "intelex": _fit(INTELEX, "LogisticRegression", max_iter=1000),
        },
        Measure("loss", _logistic_loss, 1e-4),
        3,
    ),
]
