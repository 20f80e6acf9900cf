import pickle
import pickletools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import fastla
from fastla import linear_model as lm
from tests.storage import DENSE, SPARSE

MODELS = [
    lm.LinearRegression(),
    lm.Ridge(),
    lm.RidgeCV(),
    lm.Lasso(0.01, tol=1e-10),
    lm.ElasticNetCV(alphas=4, cv=2, eps=0.1, tol=0),
    lm.LogisticRegression(tol=1e-10),
]
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)


def problem(rng, n, p):
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.2)
    return X, (X[:, :3].sum(axis=1) + rng.normal(size=n) > 0).astype(int)


@each_model
@pytest.mark.parametrize("shape", [(41, 7), (19, 33)])
def test_storage_changes_nothing(rng, model, shape):
    X, y = problem(rng, *shape)
    expected = clone(model).fit(X, y)
    for name, store in (DENSE | SPARSE).items():
        given = store(X.copy())
        fitted = clone(model).fit(given, y)
        assert_allclose(fitted.coef_, expected.coef_, atol=1e-8, err_msg=name)
        assert_allclose(fitted.predict(given), expected.predict(X), atol=1e-8, err_msg=name)
        assert_array_equal(given.toarray() if sparse.issparse(given) else np.asarray(given), X)


@each_model
@pytest.mark.parametrize(
    ("shape", "store"), [((5000, 60), np.asarray), ((150, 1300), np.asfortranarray), ((3000, 280), sparse.csr_array)]
)
@pytest.mark.process
def test_threads_change_no_bit(rng, model, shape, store):
    X, y = problem(rng, *shape)
    fits = []
    for threads in (1, 3):
        with fastla.num_threads(threads):
            fits.append(clone(model).fit(store(X), y).coef_)
    assert_array_equal(*fits)


@each_model
@pytest.mark.parametrize("shape", [(41, 7), (19, 33)])
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_bad_values_are_named_and_leave_the_fit(rng, model, shape, store):
    X, y = problem(rng, *shape)
    model = clone(model).fit(X, y)
    before, w = model.coef_, np.ones(len(y))
    X[5, 2], w[5] = np.inf, 0
    for call in lambda: model.fit(store(X), y), lambda: model.fit(store(X), y, w), lambda: model.predict(store(X)):
        with pytest.raises(ValueError, match="X contains infinity"):
            call()
    assert model.coef_ is before


@each_model
def test_a_pickle_holds_no_private_class(rng, model):
    saved = pickle.dumps(vars(clone(model).fit(*problem(rng, 41, 7))))
    assert not any("fastla" in str(argument) for _, argument, _ in pickletools.genops(saved))
