"""The fitted factors against float64 NumPy."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold

from fastla import num_threads
from fastla._solvers import als, feature_map
from fastla.recommend import ALS, ImplicitALS, holdout_split
from tests.storage import DENSE, SPARSE

both = pytest.mark.parametrize("kind", [ALS, ImplicitALS])
solvers = pytest.mark.parametrize("solver", ["cg", "cholesky"])


def ratings(rng, m=40, n=30, share=0.5):
    """Positive, with NaN for what is missing."""
    full = 3 + rng.normal(size=(m, 3)) @ rng.normal(size=(3, n)) / 2 + rng.normal(size=(m, n)) / 4
    return np.where(rng.random((m, n)) < share, abs(full), np.nan)


def as_pairs(R):
    return np.argwhere(~np.isnan(R)), R[~np.isnan(R)]


def parts(model):
    return (
        getattr(model, f"{side}_{name}_").astype(float) for name in ("factors", "bias") for side in ("user", "item")
    )


def explicit_objective(model, R, W=1):
    """With its gradient in the items' factors and biases."""
    (P, Q, a, b), W = parts(model), W * ~np.isnan(R)
    E = np.nan_to_num(model.global_mean_ + a[:, None] + b + P @ Q.T - R)
    on_users, on_items = (
        model.regularization_ * (W.sum(axis)[:, None] if model.scale_by_count else 1) for axis in (1, 0)
    )
    penalty = (on_users * P * P).sum() + (on_items * Q * Q).sum() + model.bias_regularization * (a @ a + b @ b)
    return (W * E * E).sum() + penalty, (W * E).T @ P + on_items * Q, (W * E).sum(0) + model.bias_regularization * b


def implicit_objective(model, R):
    P, Q = model.user_factors_.astype(float), model.item_factors_.astype(float)
    C, E = np.where(R != 0, model.alpha * abs(R), 1), P @ Q.T - (R > 0)
    return (C * E * E).sum() + model.regularization * ((P * P).sum() + (Q * Q).sum()), (
        C * E
    ).T @ P + model.regularization * Q


def assert_same(a, b, tolerance=0.0):
    np.testing.assert_allclose(a.user_factors_ @ a.item_factors_.T, b.user_factors_ @ b.item_factors_.T, atol=tolerance)


@solvers
@pytest.mark.parametrize(("weighted", "by_count"), [(False, False), (True, False), (True, True)])
def test_ratings_reach_a_stationary_point(rng, dtype, solver, weighted, by_count):
    R = ratings(rng)
    W = rng.uniform(0.5, 2, R.shape) if weighted else None
    model = ALS(3, 0.1 if by_count else 2.0, 80, 0, solver=solver, dtype=dtype, scale_by_count=by_count).fit(R, None, W)
    loss, by_factor, by_bias = explicit_objective(model, R, W if weighted else 1)
    assert model.item_factors_.dtype == dtype
    assert model.loss_history_[-1] == pytest.approx(loss, rel=1e-5)
    assert (np.diff(model.loss_history_) < 1e-5 * loss).all()
    assert max(abs(by_factor).max(), abs(by_bias).max()) < 2e-3
    assert model.global_mean_ == pytest.approx(
        np.average(as_pairs(R)[1], weights=W[~np.isnan(R)] if weighted else None)
    )


@solvers
def test_implicit_feedback_reaches_a_stationary_point(rng, dtype, solver):
    R = np.nan_to_num(ratings(rng, share=0.3)) * rng.choice([1, 1, 0.05, -1], (40, 30))
    model = ImplicitALS(3, 1.0, 2.0, 300, 0, solver=solver, dtype=dtype).fit(R)
    loss, gradient = implicit_objective(model, R)
    assert model.loss_history_[-1] == pytest.approx(loss, rel=1e-5)
    assert abs(gradient).max() < 5e-3


@given(
    st.integers(1, 90),
    st.integers(3, 140),
    st.sampled_from([1, 6, 7, 8, 14, 15, 17, 33, 40, 41, 80, 81, 170]),
    st.booleans(),
)
def test_the_loss_is_right_for_any_shape(m, n, k, exact):
    R = ratings(np.random.default_rng(k), m, n, 0.9)
    R[0, 0] = 1
    options = {"max_iter": 2, "random_state": 0, "solver": "cholesky" if exact else "cg"}
    model = ALS(k, 1.0, **options).fit(R)
    assert model.loss_history_[-1] == pytest.approx(explicit_objective(model, R)[0], rel=1e-3, abs=1e-4)
    model = ImplicitALS(k, 1.0, **options).fit(R)
    assert model.loss_history_[-1] == pytest.approx(implicit_objective(model, np.nan_to_num(R))[0], rel=1e-3)


@pytest.mark.parametrize("offset", [0, 10_000])
def test_nonnegative_rows_are_those_of_nnls(rng, offset):
    R = ratings(rng) + offset
    model = ALS(4, 0.5, 10, 0, nonnegative=True, use_bias=False, dtype=np.float64).fit(R)
    P, Q, a, b = parts(model)
    assert np.sign(min(P.min(), Q.min())) == np.sign(offset)
    assert model.global_mean_ == abs(a).max() == abs(b).max() == 0
    for q, column in zip(Q, R.T, strict=True):
        seen = ~np.isnan(column)
        expected = optimize.nnls(np.vstack([P[seen], 0.5**0.5 * np.eye(4)]), np.append(column[seen], np.zeros(4)))[0]
        np.testing.assert_allclose(q, expected, atol=1e-7)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_defaults_complete_a_matrix_at_any_scale(rng, scale):
    full, hidden = rng.normal(size=(100, 5)) @ rng.normal(size=(5, 50)), rng.random((100, 50)) < 0.8
    model = ALS(random_state=0).fit(np.ma.array(scale * (full + rng.normal(size=full.shape) / 10), mask=hidden))
    assert np.std(model.predict(np.argwhere(hidden)) / scale - full[hidden]) < 0.8 * full[hidden].std()


def test_defaults_do_not_fit_noise(rng):
    noise, hidden = rng.normal(size=(100, 50)), rng.random((100, 50)) < 0.5
    assert ALS(random_state=0).fit(np.where(hidden, np.nan, noise)).score(np.where(hidden, noise, np.nan)) > -0.08


def test_ratings_and_penalty_rescaled_and_shifted_give_the_same_model(rng):
    X, y = as_pairs(ratings(rng))
    moved = ALS(8, 2e3, random_state=0).fit(X, 1e3 * y + 1e12).predict(X)
    np.testing.assert_allclose((moved - 1e12) / 1e3, ALS(8, 2.0, random_state=0).fit(X, y).predict(X), atol=1e-3)


@both
@solvers
def test_no_penalty_and_too_high_a_rank_fit_exactly(rng, kind, solver):
    R = ratings(rng, 6, 5, 0.8)
    X, y = as_pairs(R)
    model = kind(12, 0.0, max_iter=40, random_state=0, solver=solver).fit(R)
    np.testing.assert_allclose(model.predict(X), y if kind is ALS else 1, atol=1e-2)
    assert abs(model.user_factors_).max() < 100


@solvers
def test_constant_ratings(solver):
    np.testing.assert_array_equal(ALS(solver=solver).fit(np.full((20, 9), 0.1)).predict([[0, 0], [50, 50]]), 0.1)


@both
@solvers
def test_threads_and_launches_change_no_bit(rng, kind, solver, monkeypatch):
    X, y = as_pairs(ratings(rng, 400, 150))
    model, features = kind(9, 1.0, max_iter=2, random_state=3, solver=solver), rng.normal(size=(150, 3))
    with num_threads(1):
        first = clone(model).fit(X, y, item_features=features)
    monkeypatch.setattr(als, "_LAUNCH_CYCLES", 1)
    with num_threads(5):
        model.fit(X, y, item_features=features)
    assert model.user_factors_.tobytes() == first.user_factors_.tobytes()
    assert model.loss_history_.tolist() == first.loss_history_.tolist()


@pytest.mark.process
def test_large_products_give_the_same_model(rng, monkeypatch):
    R, model = ratings(rng), ImplicitALS(9, 1.0, max_iter=3, random_state=0)
    small = clone(model).fit(R)
    monkeypatch.setattr(als, "_SMALL_PRODUCT", 0)
    assert_same(model.fit(R), small, 1e-3)


@both
def test_every_storage_gives_the_same_model(rng, kind):
    R, model = ratings(rng), kind(8, 1.0, max_iter=3, random_state=0)
    expected, (X, y) = clone(model).fit(R), as_pairs(R)
    for store in DENSE.values():
        assert_same(model.fit(store(R)), expected)
        assert_same(model.fit(store(X), y), expected)
    for store in SPARSE.values():
        matrix = store(np.nan_to_num(R))
        assert_same(model.fit(matrix), expected)
        np.testing.assert_array_equal(matrix.toarray(), np.nan_to_num(R))
    assert_same(model.fit(sparse.bsr_array(np.nan_to_num(R), blocksize=(2, 2))), expected)
    assert_same(model.fit(pd.DataFrame(R).astype("Float64")), expected)
    order, names = rng.permutation(len(y)), [f"u{i:03}" for i in X[:, 0]]
    assert_same(model.fit(X[order] * 10**12 - 5, y[order]), expected, 1e-4)
    assert_same(model.fit(X.astype(np.uint64) + np.uint64(2**63 - 9), y), expected)
    for frame in pd.DataFrame, pl.DataFrame:
        assert_same(model.fit(frame({"user": names, "item": X[:, 1]}), y), expected)
        assert model.user_ids_[1] == "u001"


@both
def test_empty_rows_keep_their_places(rng, kind):
    R = ratings(rng)
    R[[0, 39]] = R[:, [4, 29]] = np.nan
    model = kind(8, 1.0, random_state=0).fit(R)
    assert np.flatnonzero(~model.user_factors_.any(axis=1)).tolist() == [0, 39]
    assert np.flatnonzero(~model.item_factors_.any(axis=1)).tolist() == [4, 29]


def test_a_stored_zero_is_a_rating_but_no_click(rng):
    R = ratings(rng)
    X, y = as_pairs(R)
    y[::3] = 0
    matrix = sparse.csr_array((y, X.T))
    assert_same(ALS(3, 1.0, 3, 0).fit(matrix), ALS(3, 1.0, 3, 0).fit(X, y))
    assert_same(*(ImplicitALS(3, 1.0, random_state=0).fit(a) for a in (matrix, matrix.toarray())))


def test_repeats_and_weights(rng):
    X, y = as_pairs(ratings(rng))
    counts = rng.integers(3, size=len(y))
    repeated = np.repeat(X, counts, axis=0), np.repeat(y, counts)
    assert_same(ALS(3, 1.0, 5, 0).fit(*repeated), ALS(3, 1.0, 5, 0).fit(X, y, counts), 1e-4)
    assert_same(*(ImplicitALS(3, 1.0, random_state=0).fit(*data) for data in (repeated, (X, y * counts))), 1e-4)


@both
def test_early_stopping_keeps_the_best_sweep(rng, kind, capsys):
    train, test = holdout_split(ratings(rng), random_state=0)
    model = kind(8, 0.5, max_iter=60, random_state=0, verbose=True).fit(train, validation=test)
    best = (np.argmin if kind is ALS else np.argmax)(model.validation_history_)
    assert len(model.loss_history_) == model.n_iter_ == best + 4
    assert "validation" in capsys.readouterr().err
    assert_same(model, kind(8, 0.5, max_iter=best + 1, random_state=0).fit(train))


@both
def test_grid_search(rng, kind):
    full = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 80))
    X, y = as_pairs(np.where(full > 0.5, full, np.nan))
    frame = pd.DataFrame({"user": X[:, 0].astype(str), "item": X[:, 1]})
    search = GridSearchCV(
        kind(4, random_state=0), {"regularization": [1e9, 1.0]}, cv=KFold(3, shuffle=True, random_state=0)
    )
    assert search.fit(frame, y).best_params_ == {"regularization": 1.0}


@pytest.fixture
def described(rng):
    """Ratings that the items' features explain; the last 20 items have none."""
    features = rng.normal(size=(100, 3))
    full = 3 + features[:, 0] + rng.normal(size=(80, 2)) @ features[:, 1:].T
    return np.where((rng.random(full.shape) < 0.4) & (np.arange(100) < 80), full, np.nan), full, features


@solvers
@pytest.mark.parametrize("side", ["user", "item"])
def test_features_predict_what_has_no_ratings(described, solver, side):
    R, full, features = described
    turn = np.transpose if side == "user" else np.asarray
    model = ALS(4, random_state=0, solver=solver).fit(turn(R), **{f"{side}_features": features})
    assert model.score(turn(np.where(np.arange(100) >= 80, full, np.nan))) > 0.85
    assert (np.diff(model.loss_history_) < 1e-5 * model.loss_history_[-1]).all()


def test_features_rank_items_without_clicks(described):
    R, full, features = described
    model = ImplicitALS(4, 1.0, 5.0, random_state=0).fit(R > 4, item_features=features)
    best = model.recommend(np.arange(80), 3, candidates=np.arange(80, 100))[0]
    assert np.take_along_axis(full, best, 1).mean() > 4.5


def test_every_form_of_features(described, monkeypatch):
    R, _, features = described
    (X, y), ids, model = as_pairs(R), np.arange(100), ALS(8, 2.0, 5, 0)
    expected, X = clone(model).fit(R, item_features=features), pd.DataFrame(X, columns=["user", "item"])
    frame = pd.DataFrame(features, columns=list("abc"))
    for form in [
        features * [1e-6, 1, 1e6] + [0, 1e8, 0],
        np.column_stack([features, np.full(100, 0.1)]),
        sparse.csr_matrix(features),
        (ids[::-1], features[::-1]),
        dict(enumerate(features)),
        frame[::-1],
        frame.assign(item=ids)[::-1].reset_index(drop=True),
        pl.DataFrame({"item": ids} | dict(zip("abc", features.T, strict=True)))[::-1],
    ]:
        assert_same(model.fit(X, y, item_features=form), expected, 1e-3)
    monkeypatch.setattr(feature_map, "_DIRECT", 0)
    assert_same(model.fit(X, y, item_features=features), expected, 1e-2)


@both
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": np.full((3, 3), np.nan)}, "no observed"),
        ({"X": np.full((3, 3), np.inf)}, "infinity"),
        ({"X": sparse.csr_array([[np.nan]])}, "NaN"),
        ({"X": sparse.csr_array(([1.0], [7], [0, 1]), shape=(1, 3))}, "not a valid sparse"),
        ({"X": np.ones((5, 2), int)}, "pass the ratings"),
        ({"X": pd.DataFrame(np.ones((20, 3)), columns=["user", "item", "rating"])}, "list of interactions"),
        ({"X": [["a", "b"]]}, "pass the ratings"),
        ({"X": np.ones((2, 3)), "y": [1, 2]}, "column of user ids"),
        ({"X": np.ones((0, 2)), "y": []}, "no observed"),
        ({"X": [[1, 2]], "y": [1, 2]}, "one value"),
        ({"X": [[1, 2]], "y": [np.nan]}, "y contains NaN"),
        ({"X": [[1, 2], ["a", 2]], "y": 1}, "all integers or all strings"),
        ({"X": [["a", 2], [None, 2]], "y": 1}, "missing"),
        ({"X": [[1.5, 2]], "y": 1}, "1.5"),
        ({"X": np.eye(3) * 1e300}, "float32"),
        ({"X": np.eye(3), "item_features": np.ones((2, 1))}, "2 rows"),
        ({"X": np.eye(3), "item_features": np.ones((4, 1))}, "4 rows"),
        ({"X": np.eye(3), "item_features": np.full((3, 1), np.nan)}, "item_features contains NaN"),
        ({"X": [[1, 2]], "y": 1, "item_features": {"2": [1]}}, "strings"),
        ({"X": [[1, 2]], "y": 1, "item_features": {3: [1]}}, "None of the ids"),
        ({"X": [[1, 2]], "y": 1, "item_features": ([2, 2], np.eye(2))}, "distinct"),
        ({"X": [[1, 2]], "y": 1, "validation": ([["1", 2]], 1)}, "strings"),
    ],
)
def test_bad_input_leaves_the_earlier_fit(kind, arguments, message):
    model = kind(2, 1.0).fit(np.eye(4))
    before = model.predict([[3, 3]])
    with pytest.raises(ValueError, match=message):
        model.fit(**arguments)
    assert model.predict([[3, 3]]) == before


@pytest.mark.process
def test_movielens(data_folder, rng):
    table = pd.read_csv(data_folder / "ml-latest-small" / "ratings.csv.gz")
    genres = pd.read_csv(data_folder / "ml-latest-small" / "movies.csv", index_col=0).genres.str.get_dummies("|")
    X, y = table[["userId", "movieId"]], table.rating

    def error(test, **features):
        return np.sqrt(
            np.mean((ALS(random_state=0).fit(X[~test], y[~test], **features).predict(X[test]) - y[test]) ** 2)
        )

    assert error(rng.random(len(y)) < 0.2) < 0.88
    unseen = X.movieId.isin(rng.choice(X.movieId.unique(), 1800))
    assert error(unseen, item_features=genres) < error(unseen) - 0.005


@pytest.mark.process
def test_lastfm(data_folder):
    table = pd.read_csv(data_folder / "lastfm-2k" / "user_artists.dat", sep="\t")
    X, X_test, y, y_test = holdout_split(table.iloc[:, :2], np.log1p(table.iloc[:, 2]), random_state=0)
    assert ImplicitALS(random_state=0).fit(X, y).score(X_test, y_test) > 0.22
