"""Every estimator in scikit-learn's tools, on arrays and on data frames."""

import copy
import pickle

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.validation import check_is_fitted

from tests.dropin.calls import (
    ESTIMATORS,
    RECOMMENDERS,
    methods,
    outputs,
    public_estimators,
    table,
    takes_weights,
    target,
)

pytestmark = pytest.mark.estimator_checks

MODELS = ESTIMATORS | RECOMMENDERS
FRAMES = {
    "numpy": lambda X: X,
    "pandas": lambda X: pd.DataFrame(X, np.arange(len(X))[::-1], list("abcde")[: X.shape[1]]),
    "polars": lambda X: pl.DataFrame(X, list("abcde")[: X.shape[1]], orient="row"),
}
FOLDS = KFold(2, shuffle=True, random_state=0)


def _size(model, X, y=None):
    """A score that every estimator has."""
    return np.abs(np.asarray(methods(model)[0](X))).mean()


def _assert_same(model, X, expected):
    for result, wanted in zip(outputs(model, X), expected, strict=True):
        assert_allclose(np.asarray(result), wanted, atol=1e-7)


def test_no_estimator_is_left_out():
    assert {type(model) for model in MODELS.values()} == public_estimators()


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("name", MODELS)
def test_scikit_learns_tools(rng, tmp_path, name, frame):
    model = clone(MODELS[name])
    array = np.argwhere(table(rng, 8, 8)) if name in RECOMMENDERS else table(rng)
    X, y, w = FRAMES[frame](array), target(model, len(array)), 1 + rng.random(len(array))
    expected = outputs(clone(model).fit(array, y), array)

    # Cloning and parameters
    assert model.fit(X, y) is model
    assert clone(model).get_params() == model.get_params() == MODELS[name].get_params()
    assert type(model)().set_params(**model.get_params()).get_params() == model.get_params()
    with pytest.raises(NotFittedError):
        check_is_fitted(clone(model))
    assert type(model).__name__ in model._repr_html_()
    _assert_same(model, X, expected)

    # Saving, and a model whose arrays are read-only
    joblib.dump(model, tmp_path / "model")
    mapped = joblib.load(tmp_path / "model", mmap_mode="r")
    for loaded in pickle.loads(pickle.dumps(model)), copy.deepcopy(model), mapped, pickle.loads(pickle.dumps(mapped)):
        _assert_same(loaded, X, expected)
    if hasattr(mapped, "partial_fit"):
        _assert_same(mapped.partial_fit(X, y), X, outputs(copy.deepcopy(model).partial_fit(X, y), X))
    _assert_same(mapped.fit(X, y), X, expected)

    # Column names
    if frame != "numpy":
        assert_array_equal(model.feature_names_in_, list(X.columns))
    if frame != "numpy" and name not in RECOMMENDERS:
        with pytest.raises(ValueError, match="same order"):
            outputs(model, X[list(X.columns)[::-1]])
    if frame != "numpy" and hasattr(model, "transform"):
        framed = clone(model).set_output(transform=frame)
        for Z in framed.fit_transform(X, y), framed.transform(X):
            assert type(Z) is type(X)
            assert list(Z.columns) == [f"{type(model).__name__.lower()}{i}" for i in range(2)]
            assert frame == "polars" or Z.index.equals(X.index)
            assert_allclose(np.asarray(Z), model.transform(X), atol=1e-7)
        with config_context(transform_output=frame):
            _assert_same(clone(model).fit(X, y), X, expected)

    # A search over a pipeline, with weights routed to the estimator under another name
    weights = {"sample_weight": w} if takes_weights(model) else {}
    with config_context(enable_metadata_routing=True):
        step = clone(model).set_fit_request(sample_weight="heft") if weights else clone(model)
        pipeline = make_pipeline(FunctionTransformer(), step)
        grid = {f"{pipeline.steps[1][0]}__{key}": [value] for key, value in model.get_params().items()}
        search = GridSearchCV(pipeline, grid, scoring=lambda p, X, y: _size(p[-1], X), cv=FOLDS, error_score="raise")
        search.fit(X, y, **({"heft": w} if weights else {}))
    train, test = next(FOLDS.split(array))
    alone = clone(model).fit(array[train], y[train], **{key: value[train] for key, value in weights.items()})
    assert_allclose(search.cv_results_["split0_test_score"], _size(alone, array[test]), atol=1e-7)
    _assert_same(search.best_estimator_[-1], X, outputs(clone(model).fit(array, y, **weights), array))
