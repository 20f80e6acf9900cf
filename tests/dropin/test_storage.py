"""However a matrix is stored, every public call gives the same result and leaves it as it was."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone, is_classifier

import fastla
from tests.dropin.calls import CALLS, DENSE_ONLY, ESTIMATORS, fitted, outputs, table, takes_weights, target
from tests.storage import DENSE, LAYOUTS, RARE, RARE_SPARSE, SPARSE

# Scores of support vector machines and distances to neighbours are float64, as in scikit-learn.
_WIDENED = ("SV", "svc", "OneClass", "Nearest", "check", "condition", "Word", "SGD", "Adam", "LinearDiscriminant")


def assert_same(results, expected, tol, label):
    for result, wanted in zip(results, expected, strict=True):
        wanted = np.asarray(wanted, float)
        assert_allclose(np.asarray(result, float), wanted, 0, tol * max(1, np.abs(wanted).max()), err_msg=label)


def test_no_array_function_is_left_out():
    modules = fastla.linalg, fastla.pairwise, fastla.nn, fastla.linear_model, fastla.svm, fastla.decomposition
    assert {name for module in modules for name in module.__all__} - set(CALLS) == {"MercerResult"}


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("name", CALLS)
def test_storage_changes_nothing(rng, name):
    X, call = table(rng), CALLS[name]
    expected = call(X)
    for label, store in (DENSE | RARE | SPARSE | RARE_SPARSE).items():
        stored = store(X.copy())
        if sparse.issparse(stored) and name in DENSE_ONLY:
            with pytest.raises((TypeError, ValueError), match=r"[Ss]parse"):
                call(stored)
            continue
        before = pickle.dumps(stored)
        assert_same(call(stored), expected, 1e-5 if name == "matmul" else 1e-6, label)
        assert label == "polars" or pickle.dumps(stored) == before, label
    assert_same(call(X > 2), call(1.0 * (X > 2)), 1e-6, "bool")


@pytest.mark.parametrize("name", CALLS)
def test_float32_stays_float32(rng, name):
    X, call = table(rng), CALLS[name]
    expected = call(X)
    for label, store in (LAYOUTS | ({} if name in DENSE_ONLY else {"csr": sparse.csr_array})).items():
        results = call(store(X.astype(np.float32)))
        assert_same(results, expected, 1e-3, label)
        assert name.startswith(_WIDENED) or {r.dtype.name for r in results} <= {"float32", "int64"}, label


@pytest.mark.parametrize("name", ESTIMATORS)
def test_targets_and_weights_in_any_storage(rng, name):
    model, X = ESTIMATORS[name], table(rng)
    y, w = target(model, len(X)), {"sample_weight": 1.0 + np.arange(len(X)) % 4} if takes_weights(model) else {}
    expected = outputs(model := fitted(model, X, **w), X)
    for label, store in (DENSE | {"pandas": lambda v: pd.Series(v, range(len(v))[::-1]), "polars": pl.Series}).items():
        model.fit(X, store(y), **{key: store(value) for key, value in w.items()})
        assert_same(outputs(model, X), expected, 1e-9, label)


@pytest.mark.parametrize("name", [name for name, model in ESTIMATORS.items() if is_classifier(model)])
def test_labels_of_any_kind(rng, name):
    X, codes, words = table(rng), np.arange(30) % 3, np.array(["ant", "bee", "cat"])
    model = clone(ESTIMATORS[name])
    expected, y = words[model.fit(X, codes).predict(X)], words[codes]
    columns = pd.Series(y), pd.Series(y, dtype="category"), pl.Series(y), pl.Series(y, dtype=pl.Categorical)
    for labels in y, y.tolist(), y.astype(object), *columns:
        assert model.fit(X, labels).predict(X).tolist() == expected.tolist()
    for labels in pd.Series(codes, dtype="Int64"), pd.Series(codes, dtype="category"), codes.astype(np.uint8):
        assert words[model.fit(X, labels).predict(X).astype(int)].tolist() == expected.tolist()
    for labels in pd.Series([None, *y[1:]]), pl.Series([None, *y[1:].tolist()]), pd.array([None, *codes[1:]], "Int64"):
        with pytest.raises(ValueError, match=r"\by\b"):
            model.fit(X, labels)
