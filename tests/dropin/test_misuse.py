"""Kernels check no bounds, so nothing that a user can do to a fitted model may reach one unchecked.

Guard pages surround every array that a kernel gets here: a stray read or write ends the test run.
"""

import contextlib
import copy
import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

import fastla
from fastla._runtime.jit import Kernel
from tests.dropin.calls import DENSE_ONLY, ESTIMATORS, RECOMMENDERS, methods, table, target
from tests.guard import guarded_call

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

MODELS = ESTIMATORS | RECOMMENDERS
_REFUSALS = ValueError, TypeError, IndexError, KeyError, AttributeError, MemoryError
_OTHER_VALUES = {
    "kernel": ["linear", "precomputed", "poly"],
    "metric": ["cosine", "precomputed"],
    "hidden_layer_sizes": [(300, 2)],
    "beta_loss": [1, 2],
    "use_bias": [False],
    "dtype": [np.float64],
}


@pytest.fixture(autouse=True)
def _guard_pages(monkeypatch):
    monkeypatch.setattr(Kernel, "__call__", guarded_call)


def spoiled(value):
    """Values like this one, but of another size, type or range."""
    if isinstance(value, list) and value:
        yield from (value[:-1], value * 2, *([other, *value[1:]] for other in spoiled(value[0])))
    elif sparse.issparse(value):
        wild = value.copy()
        wild.indices[-1] = 10**9
        yield from (wild, value[:1], value[:, :1], value.tocsc(), value.toarray())
    elif isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "fi":
        yield from (value[:1], value[..., :1], value[:0], np.repeat(value, 50, 0), np.repeat(value, 50, -1))
        yield from (value.astype(np.float32), value.astype(np.int8), value + 10**6, -value - 1, value.T, value.ravel())
    elif isinstance(value, int | np.integer) and not isinstance(value, bool):
        yield from (1, 50 * value)


def use(model, X, y):
    """Call everything, on data of the width that the model now claims; return the number of calls that were refused."""
    width, refused = getattr(model, "n_features_in_", X.shape[1]), 0
    X = X[:, np.arange(width) % X.shape[1]]
    calls = methods(model) + [
        lambda X, name=name: getattr(copy.copy(model), name)(X, y)
        for name in ("partial_fit", "fold_in_users", "fold_in_items")
        if hasattr(model, name)
    ]
    if hasattr(model, "inverse_transform"):
        calls += [lambda X, k=k: model.inverse_transform(np.ones((3, k))) for k in (1, 2, 100)]
    if hasattr(model, "warm_start"):
        calls.append(lambda X: copy.copy(model).set_params(warm_start=True).fit(X, y))
    for call in calls:
        try:
            call(X)
        except _REFUSALS:
            refused += 1
    return refused


def data(rng, name, store):
    X = np.argwhere(table(rng, 8, 8)) if name in RECOMMENDERS else store(table(rng))
    return X, target(MODELS[name], X.shape[0])


@pytest.mark.parametrize("name", MODELS)
def test_fitted_attributes_that_do_not_agree(rng, name):
    for store in [np.asarray, sparse.csr_array][: 1 if name in DENSE_ONLY or name in RECOMMENDERS else 2]:
        X, y = data(rng, name, store)
        model, refused = clone(MODELS[name]).fit(X, y), 0
        saved = pickle.dumps(model)
        for attribute in [key for key in vars(model) if key.endswith("_") and key[0] != "_"]:
            for value in spoiled(getattr(model, attribute)):
                changed = pickle.loads(saved)
                use(changed, X, y) if attribute == "n_features_in_" else None
                setattr(changed, attribute, value)
                refused += use(changed, X, y)
                if hasattr(changed, "support_"):
                    with contextlib.suppress(*_REFUSALS):
                        use(pickle.loads(pickle.dumps(changed)), X, y)
        assert refused


@pytest.mark.parametrize("name", MODELS)
def test_parameters_set_after_the_fit(rng, name):
    X, y = data(rng, name, np.asarray)
    model = clone(MODELS[name]).fit(X, y)
    expected = methods(model)[0](X)
    for key, value in model.get_params().items():
        numbers = [0, -1, 40] if type(value) in (int, float, type(None)) and key != "verbose" else []
        for other in [not value] if isinstance(value, bool) else _OTHER_VALUES.get(key, numbers):
            use(copy.copy(model).set_params(**{key: other}), X, y)
    np.testing.assert_array_equal(methods(model)[0](X), expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_layers_whose_parts_do_not_agree(rng, frozen):
    x, refused = table(rng, 9, 8), 0
    for part in "weight", "bias":
        for value in spoiled(getattr(fastla.Linear(8, 8), part)):
            for early in True, False:
                layer = fastla.MultiHeadAttention(8, 2)
                try:
                    layer(x) if early else None
                    setattr(layer.k_proj, part, value)
                    layer.freeze() if frozen else None
                    layer.backward(x if early and not frozen else layer(x))
                except (*_REFUSALS, RuntimeError):
                    refused += 1
    assert refused
