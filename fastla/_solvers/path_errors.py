"""The test errors of elastic-net paths on the folds of a cross-validation."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastla._solvers.descent_sources import product
from fastla._solvers.design import linear_scores
from fastla._solvers.elastic_net import Certificate, Descent, source_of
from fastla._solvers.moments import Moments
from fastla._solvers.regression import Regression
from fastla._solvers.sharing import side_by_side

_Fold = tuple[np.ndarray, np.ndarray]
_Errors = tuple[np.ndarray, list[Certificate]]


class Paths(NamedTuple):
    l1: np.ndarray  # a row for each path
    l2: np.ndarray
    penalty: np.ndarray
    positive: bool
    tol: float
    max_iter: int


def fold_errors(
    data: Regression, folds: Sequence[_Fold], paths: Paths, summaries: Iterator[Moments] | None
) -> Generator[_Errors, None, None]:
    """For each fold in turn, the mean squared error at every point of `paths`, and the fits' certificates.

    The folds work on `summaries`, the moments of each one's training and then test rows, or else share out the threads.
    """
    stop = threading.Event()
    if summaries:
        for train, _ in folds:
            part, test = data.masked(train, next(summaries)), next(summaries)
            yield _follow(part, True, paths, stop, lambda *fit, test=test: errors_by_moments(test, *fit))
        return

    def run(fold: _Fold) -> _Errors:
        return _follow(data.masked(fold[0]), False, paths, stop, lambda *fit: _errors(data, fold[1], *fit))

    yield from side_by_side(run, folds, stop)


def _follow(
    part: Regression, whole: bool, paths: Paths, stop: threading.Event, score: Callable[..., np.ndarray]
) -> _Errors:
    errors, certificates, source = np.empty(paths.l1.shape), list[Certificate](), source_of(part, 0, whole)
    for out, l1s, l2s in zip(errors, paths.l1, paths.l2, strict=True):
        descent, values = Descent(source, paths.penalty, paths.positive), []
        for known, certificate in descent.path(l1s, l2s, paths.tol, paths.max_iter):
            if stop.is_set():
                return errors, certificates
            certificates.append(certificate)
            values.append(known)
        coef = np.zeros((len(values), len(descent.features)))
        for row, known in zip(coef, values, strict=True):
            row[: len(known)] = known
        out[:] = score(descent.features, coef, part.columns[0][descent.features], part.y_shift[0])
    return errors, certificates


def _errors(
    data: Regression, test: np.ndarray, features: np.ndarray, coef: np.ndarray, shift: np.ndarray, y_shift: float
) -> np.ndarray:
    errors = np.tile(y_shift - data.y[test], len(coef))
    if len(features) and data.sparse:
        errors += linear_scores(data.by_columns[:, features].tocsr()[test], coef, -coef @ shift)
    elif len(features):
        errors += product(data.x[np.ix_(test, features)] - shift, coef.T)
    return np.average(errors * errors, axis=0, weights=None if data.weights is None else data.weights[test])


def errors_by_moments(
    test: Moments, features: np.ndarray, coef: np.ndarray, shift: np.ndarray, y_shift: float, column: int = -1
) -> np.ndarray:
    """The mean squared error of each row of `coef` on the target in `column`: the variance plus the squared mean."""
    columns, v = np.append(features, column), np.column_stack([coef, np.full(len(coef), -1)])
    bias = v @ ((test.origin[columns] - np.append(shift, y_shift)) + test.offset[columns])
    variance = np.einsum("ap,ap->a", product(v, test.scatter[np.ix_(columns, columns)]), v) / test.weight
    return np.maximum(variance, 0) + bias * bias
