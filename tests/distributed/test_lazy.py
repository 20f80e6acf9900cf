import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import fastla
from tests.distributed.helpers import Counted, blocks, frame, table, unknown

METHODS = ["predict", "predict_proba", "predict_log_proba", "decision_function", "score_samples", "transform"]
PARAMETERS = {
    "SVC": {"probability": True},
    "NMF": {"n_components": 2, "tol": 1e-10, "max_iter": 5},
    "KernelPCA": {"n_components": 2, "kernel": "rbf", "fit_inverse_transform": True},
    "MLPClassifier": {"max_iter": 2},
    "MLPRegressor": {"max_iter": 2},
}
CLASSES = [getattr(fastla, name) for name in fastla.__all__ if name[0].isupper() and "ALS" not in name]
MODELS = [
    cls(**PARAMETERS.get(cls.__name__, {}))
    for cls in CLASSES
    if issubclass(cls, BaseEstimator) and (hasattr(cls, "predict") or hasattr(cls, "transform"))
]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_every_row_wise_method_is_lazy(rng, model):
    X, y = table(rng, 90, 4)
    X, y = np.abs(X), np.array(list("abc"))[y.argsort().argsort() // 30] if is_classifier(model) else y
    model = clone(model).fit(X, y)
    inputs = {name: X for name in METHODS if hasattr(model, name)}
    if hasattr(model, "inverse_transform"):
        inputs["inverse_transform"] = model.transform(X)
    for name, given in inputs.items():
        counted, expected = Counted(given), getattr(model, name)(given)
        lazy = getattr(model, name)(counted.array)
        assert isinstance(lazy, da.Array) and counted.passes == 0
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "f":
            assert_allclose(lazy.compute(), expected, rtol=1e-4, atol=1e-4)
        else:
            assert_array_equal(lazy.compute(), expected)
    if hasattr(model, "score"):
        assert model.score(unknown(X), unknown(y)) == pytest.approx(model.score(X, y))


def test_mistakes_are_raised_at_once(rng):
    X, y = table(rng)
    with pytest.raises(NotFittedError):
        fastla.Ridge().predict(blocks(X))
    with pytest.raises(ValueError, match="3 features"):
        fastla.Ridge().fit(X, y).predict(blocks(X[:, :3]))
    named = pd.DataFrame(X, columns=list("abcdefg"))
    with pytest.raises(ValueError, match="feature names"):
        fastla.Ridge().fit(named, y).predict(frame(named[list("gfedcba")]))
    assert not hasattr(fastla.SVC(), "predict_proba")


def test_a_later_fit_does_not_change_a_lazy_result(rng):
    X, y = table(rng)
    model = fastla.Ridge().fit(X, y)
    expected, lazy = model.predict(X), model.predict(X=frame(X))
    model.fit(X, -y)
    assert_allclose(lazy.compute(), expected)


def test_pandas_output_is_a_dask_frame_with_the_index(rng):
    X = pd.DataFrame(table(rng)[0], index=np.arange(300) * 2, columns=list("abcdefg"))
    with config_context(transform_output="pandas"):
        expected, lazy = fastla.PCA(2).fit_transform(X), fastla.PCA(2).fit_transform(frame(X))
    assert isinstance(lazy, dd.DataFrame)
    pd.testing.assert_frame_equal(lazy.compute(), expected)


def test_a_pipeline_stays_lazy(rng):
    X, y = table(rng)
    model = make_pipeline(fastla.TruncatedSVD(5), fastla.PCA(4), fastla.Ridge())
    lazy = clone(model).fit(frame(X), frame(y)).predict(frame(X))
    assert isinstance(lazy, da.Array)
    assert_allclose(lazy.compute(), model.fit(X, y).predict(X))


@pytest.mark.process
def test_nothing_needs_dask_until_it_is_given(python):
    script = """
        import sys
        sys.modules["dask"] = None
        import numpy as np, fastla
        X = np.random.default_rng(0).random((30, 3))
        fastla.Ridge().fit(fastla.PCA().fit_transform(X), X[:, 0]).score(X.tolist(), X[:, 0])
        fastla.ALS(2, 1.0).fit(X).predict([[0, 1]])
        print([name for name in sys.modules if "_distributed" in name])
    """
    assert python(script) == "[]"
