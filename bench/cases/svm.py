"""Support vector machines."""

import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler

import fastla
from bench.case import Case, Entrant, Measure
from bench.data import Split, first_rows, split

_PEERS = {"scikit-learn": "sklearn", "intelex": "sklearnex"}
_ACCURACY = Measure("accuracy", lambda data, model: model.score(data.X_test, data.y_test), 0.002, higher_is_better=True)
_R2 = Measure("R2", _ACCURACY.score, 0.002, higher_is_better=True)
_PREDICTED = Measure(
    "accuracy", lambda data, labels: float((labels == data.y_test).mean()), 0.002, higher_is_better=True
)
_GRID = {"C": [0.1, 0.3, 1, 3, 10, 30, 100], "gamma": [0.005, 0.02, 0.08]}


def _entrant(package: str, name: str, parameters: dict[str, Any], predict: bool) -> Entrant:
    def prepare(data: Split) -> Callable[[], Any]:
        with warnings.catch_warnings(action="ignore"):
            model = getattr(import_module(f"{package}.svm"), name)(**parameters)
        fit = partial(model.fit, data.X, data.y)
        return partial(fit().predict, data.X_test) if predict else fit

    return prepare


def _case(
    label: str,
    work: str,
    make: Callable[[float], Split],
    target: float,
    measure: Measure = _ACCURACY,
    **parameters: Any,
) -> Case:
    entrant = partial(
        _entrant, name="SVR" if measure is _R2 else "SVC", parameters=parameters, predict=measure is _PREDICTED
    )
    peers = {peer: entrant(package) for peer, package in _PEERS.items()}
    return Case(label, work, make, entrant("fastla"), peers, measure, target, power=1 if measure is _PREDICTED else 2)


def _cancer(scale: float) -> Split:
    X, y = load_breast_cancer(return_X_y=True)
    X, y = first_rows(StandardScaler().fit_transform(X), y, round(len(y) * max(scale, 1)))
    return Split(X, y, X, y)


def _halves(scale: float) -> Split:
    data = split("letter", 2000, 1, scale)
    return data._replace(y=data.y < 13, y_test=data.y_test < 13)


def _search(name: str, work: str, data: str, rows: int) -> Case:
    return Case(
        name,
        f"{work}, 7 values of C, 3 of gamma, 5 folds",
        partial(split, data, rows, 1000),
        lambda data: partial(fastla.SVCCV(Cs=_GRID["C"], gammas=_GRID["gamma"]).fit, data.X, data.y),
        {"GridSearchCV on fastla's SVC": lambda data: partial(GridSearchCV(fastla.SVC(), _GRID).fit, data.X, data.y)},
        Measure("CV accuracy", lambda data, search: search.best_score_, 0.002, higher_is_better=True),
        2,
        power=2,
    )


CASES = [
    _case("svc-images", "MNIST 10,000, float32, C=10", partial(split, "mnist", 10_000, 2000), 6, C=10),
    _case("svc-binary", "adult 20,000", partial(split, "adult", 20_000, 4000), 6),
    _case("svc-26-classes", "letter 16,000, C=10", partial(split, "letter", 16_000, 4000), 4, C=10),
    _case("svc-sparse", "20newsgroups 8,000, C=10", partial(split, "20newsgroups", 8000, 2000), 25, C=10),
    _case("svc-small", "breast cancer, 569 rows", _cancer, 2),
    _case("svc-predict", "3,000 MNIST rows, fitted on 5,000", partial(split, "mnist", 5000, 3000), 5, _PREDICTED, C=10),
    _case("svc-predict-one", "1 letter row, 2 classes, fitted on 2,000", _halves, 5, _PREDICTED),
    _case("svr", "California 16,000", partial(split, "california_housing", 16_000, 4000), 5, _R2),
    _search("svccv-images", "MNIST 3,000", "mnist", 3000),
    _search("svccv-binary", "adult 4,000", "adult", 4000),
]
