"""What is not valid gets an error that names it, from every public call, and leaves an earlier fit as it was."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import is_classifier, is_regressor

from fastla.linear_model import Ridge
from fastla.neural_network import MLPClassifier
from fastla.recommend import ALS
from tests.dropin.calls import (
    ARITHMETIC,
    CALLS,
    DENSE_ONLY,
    ESTIMATORS,
    RECOMMENDERS,
    fitted,
    methods,
    outputs,
    table,
    takes_weights,
    target,
)

_NAMED = r"\b(X|Y|a|queries|corpus|vectors)\b"


def _with(X, value, place=7):
    X = X.astype(np.result_type(X, np.array(value)) if value is not None else object)
    X.flat[place] = value
    return X


def _corrupt(X, layout, part, place, value):
    A = sparse.csr_array(X).asformat(layout)
    getattr(A, part)[place] = value
    return A


def bad_matrices(X, with_sparse):
    yield from (_with(X, value) for value in (np.nan, np.inf, -np.inf, 1j, "a", None))
    yield from (_with(X, np.nan, -1).astype(np.float32), np.ma.masked_equal(X, 3))
    yield from (pd.DataFrame(_with(X, np.nan)).convert_dtypes(), pl.DataFrame(_with(X, np.nan)).fill_nan(None))
    yield from (X[:0], X[:, :0], X[:, :, None], 1.0, [[1.0, 2.0], [3.0]])
    if with_sparse:
        yield from (sparse.csr_array(_with(X, value)) for value in (np.nan, np.inf, 1j))
        yield from (sparse.csr_array(X[:0]), sparse.coo_array(X[:, 0]))
        for index in -1, 10**9:
            yield from (_corrupt(X, layout, "indices", 3, index) for layout in ("csr", "csc", "bsr"))
            yield from (_corrupt(X, "csr", "indptr", place, index) for place in (0, 3, -1))
            yield _corrupt(X, "coo", "col", 3, index)


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ARITHMETIC])
def test_a_bad_matrix_is_named(rng, name):
    for X in bad_matrices(table(rng), name not in DENSE_ONLY):
        with pytest.raises(ValueError, match=_NAMED):
            CALLS[name](X)


def test_a_missing_date_is_no_number(rng):
    X = table(rng).astype("datetime64[s]")
    X[3, 2] = "NaT"
    for name in CALLS.keys() - {"matmul"}:
        with pytest.raises(ValueError, match="datetime64"):
            CALLS[name](X)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("unit", ["datetime64[ms]", "timedelta64[ms]"])
def test_a_column_of_times_is_no_number(frame, unit):
    with pytest.raises(ValueError, match="X must hold real numbers"):
        Ridge().fit(frame({"a": np.arange(5.0), "b": np.arange(5).astype(unit)}), np.arange(5.0))


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_passes_nan_on(rng, name):
    assert np.isnan(CALLS[name](_with(table(rng), np.nan))[0]).any()


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_bad_query_is_named(rng, name):
    X = table(rng)
    for method in methods(fitted(ESTIMATORS[name], X)):
        for bad in *bad_matrices(X, name not in DENSE_ONLY), X[:, :4], np.c_[X, X], X[0]:
            with pytest.raises(ValueError, match=_NAMED):
                method(bad)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_bad_targets_and_weights_are_named_and_leave_the_fit(rng, name):
    X = table(rng)
    model, w = fitted(ESTIMATORS[name], X), np.ones(len(X))
    y, expected = target(model, len(X)), outputs(model, X)
    targets = [None, y[:-1], y[:0], y[:, None, None], _with(y, np.nan), _with(y, np.inf), _with(y, 1j), _with(y, None)]
    targets += [np.ma.masked_array(y, np.arange(len(y)) == 7)]
    targets += [0 * y, y + 0.5] if is_classifier(model) else [_with(y, "a")]
    for bad in targets if is_classifier(model) or is_regressor(model) else ():
        with pytest.raises(ValueError, match=r"\by\b|label|Complex|dim 3"):
            model.fit(X[:, :4], bad)
    weights = [w[:-1], 0 * w, w[:, None], *(_with(w, value) for value in (np.nan, np.inf, -1, "a"))]
    for bad in weights if takes_weights(model) else ():
        with pytest.raises(ValueError, match="sample_weight"):
            model.fit(X[:, :4], y, sample_weight=bad)
    with pytest.raises(ValueError, match="X"):
        model.fit(_with(X[:, :4], np.nan), y)
    for result, wanted in zip(outputs(model, X), expected, strict=True):
        assert_array_equal(result, wanted)


def test_masked_labels_and_ids_are_refused(rng):
    X = table(rng)
    hidden = np.ma.masked_array(X[:, :2] > X.mean(), np.eye(len(X), 2), dtype=int)
    with pytest.raises(ValueError, match="y has masked"):
        MLPClassifier().fit(X, hidden)
    with pytest.raises(ValueError, match="X has masked"):
        ALS().fit(hidden, X[:, 0])


@pytest.mark.parametrize("name", RECOMMENDERS)
def test_a_recommender_refuses_indices_out_of_range(rng, name):
    for layout in "csr", "csc":
        with pytest.raises(ValueError, match="X"):
            RECOMMENDERS[name].fit(_corrupt(table(rng), layout, "indices", 3, 10**9))
