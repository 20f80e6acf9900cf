"""Tables and values that invite a wrong answer."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from fastla.recommend import ALS, ImplicitALS, holdout_split

both = pytest.mark.parametrize("kind", [ALS, ImplicitALS])


@pytest.fixture
def rated(rng):
    """Pairs, their noisy ratings, and a function that gives a model's error over all cells."""
    truth = rng.normal(size=(120, 3)) @ rng.normal(size=(3, 60))
    X, cells = np.argwhere(rng.random(truth.shape) < 0.4), np.argwhere(np.isfinite(truth))
    y = truth[tuple(X.T)] + 0.1 * rng.normal(size=len(X))
    return X, y, lambda model: np.sqrt(np.mean((model.predict(cells) - truth.ravel()) ** 2))


@pytest.fixture
def table(rated):
    X, y, _ = rated
    return pd.DataFrame({"user": X[:, 0] + 1, "item": X[:, 1] + 1, "value": np.abs(y)})


@pytest.mark.parametrize(("m", "n", "share"), [(20, 10, 0.7), (60, 30, 0.4)])
def test_defaults_find_two_tastes_in_few_clicks(rng, m, n, share):
    clicks = (np.arange(m)[:, None] % 2 == np.arange(n) % 2) * (rng.random((m, n)) < share) * 1.0
    model = ImplicitALS(random_state=0).fit(clicks)
    users = np.flatnonzero((clicks.sum(axis=1) > 0) & (clicks.sum(axis=1) < n / 2))
    assert (model.recommend(users, 1)[0][:, 0] % 2 == users % 2).mean() > 0.95
    assert model.regularization_ == pytest.approx(np.linalg.norm(clicks, 2) / 2, rel=0.1)
    assert model.fit(50 * clicks).regularization_ == 10


def test_repeated_ratings_do_not_make_noise_look_predictable(rated, rng):
    X, y, _ = rated
    noise, model = rng.normal(size=len(y)), ALS(random_state=0)
    assert model.fit(np.tile(X, (3, 1)), np.tile(noise, 3)).score(X, noise) < 0.2


def test_one_huge_weight_does_not_flatten_the_model(rated):
    X, y, error = rated
    assert error(ALS(random_state=0).fit(X, y, np.where(np.arange(len(y)) == 5, 1e6, 1))) < 0.4


@both
@pytest.mark.parametrize("text", [False, True])
def test_the_labels_of_a_pivot_table_are_ids(kind, table, rng, text):
    table["item"] = table["item"].map("film {}".format) if text else table["item"]
    X, pivot = table[["user", "item"]], table.pivot(index="user", columns="item", values="value")
    features = pd.DataFrame(rng.normal(size=(60, 2)), pivot.columns)[::-1]
    model, expected = (
        kind(3, 1.0, random_state=0).fit(*data, item_features=features) for data in ([pivot], [X, table.value])
    )
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))
    train, test = holdout_split(pivot, random_state=0)
    pd.testing.assert_frame_equal(train.fillna(test), pivot)
    assert train.count().sum() + test.count().sum() == len(table)
    history = table[table.user == 7].assign(user=500)
    model.fold_in_users(history.pivot(index="user", columns="item", values="value"))
    expected.fold_in_users(history[["user", "item"]], history.value)
    np.testing.assert_array_equal(model.recommend([1, 500])[0], expected.recommend([1, 500])[0])
    with pytest.raises(ValueError, match=r"user labels of X .* sorted"):
        model.fit(pivot[::-1])


def test_row_numbers_of_features_are_not_taken_for_ids_from_one(table, rng):
    with pytest.raises(ValueError, match="60 rows and no ids"):
        ALS(3, 1.0).fit(table[["user", "item"]], table.value, item_features=pd.DataFrame(rng.normal(size=(60, 2))))


def test_features_far_from_zero_or_constant_but_for_rounding(rated, rng):
    (X, y, _), features, model = rated, rng.normal(size=(60, 2)), ALS(3, 1.0, random_state=0)
    expected = model.fit(X, y, item_features=features).predict(X)
    for form in sparse.csr_array(features + 1e9), np.column_stack([features, rng.choice([0.3, 0.1 + 0.2], 60)]):
        np.testing.assert_allclose(model.fit(X, y, item_features=form).predict(X), expected, atol=1e-3)


def test_a_history_is_not_taken_for_the_worst_ratings(rated):
    X, y, _ = rated
    with pytest.raises(ValueError, match="ratings"):
        ALS(3, 1.0).fit(X, y).recommend_for_history([1, 2])
    model = ImplicitALS(3).fit(X, 1)
    np.testing.assert_array_equal(model.recommend_for_history([1, 2]), model.recommend_for_history([1, 2], 1))


def test_a_split_of_dense_clicks_holds_out_clicks(rng):
    clicks = rng.permuted(np.tile(1.0 * (np.arange(40) < 2), (50, 1)), axis=1)
    for size in 1, 0.9:
        train, test = holdout_split(clicks, test_size=size, random_state=0)
        assert train.sum(axis=1).tolist() == test.sum(axis=1).tolist() == [1] * 50
        assert train.nnz + test.nnz == clicks.size


def test_lists_of_items():
    model = ImplicitALS(2).fit([(1, "a"), (1, "b"), (2, "c"), (2, "d"), (2, "e")], 1)
    shown = model.recommend([1, 2], 3)[0]
    assert shown[1, 2] is None
    assert np.isneginf(model.recommend([1, 2], 3, exclude=shown)[1]).all()
    for mask in [True, False, True], sparse.csr_array(np.eye(3)):
        with pytest.raises(ValueError, match="candidates must be"):
            ImplicitALS(2).fit(np.eye(3)).recommend([0, 1, 2], candidates=mask)


def test_counts_that_all_cancel():
    with pytest.raises(ValueError, match="no observed entries"):
        ImplicitALS().fit([[1, 1], [1, 1]], [1, -1])


@pytest.mark.parametrize(
    ("offset", "nonnegative"), [(-100, False), *itertools.product([20, 1000, 10_000, 100_000], [False, True])]
)
def test_ratings_far_from_zero_without_biases(rated, offset, nonnegative):
    X, y, _ = rated
    held = np.arange(len(y)) % 10 == 0
    model = ALS(8, use_bias=False, nonnegative=nonnegative, random_state=0).fit(X[~held], y[~held] + offset)
    assert np.sqrt(np.mean((model.predict(X[held]) - offset - y[held]) ** 2)) < 0.25 * y.std()


def test_users_with_one_rating_do_not_blind_the_choice_of_penalty(rated):
    X, y, _ = rated
    X, y = np.vstack([X, np.c_[200:260, :60]]), np.append(y, np.zeros(60))
    near, far = (ALS(8, use_bias=False, random_state=0).fit(X, y + offset).regularization_ for offset in (20, 10_000))
    assert far < 2 * near


@both
@pytest.mark.parametrize("name", ["user_ids_", "item_ids_"])
def test_more_ids_than_factors(kind, rng, name):
    model = kind(2).fit(rng.random((8, 8)))
    setattr(model, name, np.arange(10**6))
    for call in model.predict, lambda X: model.recommend(X[0]), lambda X: model.fold_in_users(X, 1):
        with pytest.raises(ValueError, match=f"{name} must be an array with an id for each of the 8"):
            call([[10**6 - 1, 10**6 - 1]])


@both
def test_what_memory_cannot_hold_is_refused(kind, rng, monkeypatch):
    monkeypatch.setattr("fastla._checks.memory_limit", lambda: 4 << 30)
    model = kind(2).fit(rng.random((8, 8)))
    with pytest.raises(MemoryError, match=r"4096 factors .* needs [\d,]+ bytes"):
        kind(4096).fit(sparse.eye_array(200_000))
    for call in model.recommend, model.similar_items:
        with pytest.raises(MemoryError, match=r"n=1000000000 .* needs [\d,]+ bytes"):
            call([0, 1], 10**9)
    assert len(model.recommend(0, 10**30, exclude_seen=False)[0]) == 8
