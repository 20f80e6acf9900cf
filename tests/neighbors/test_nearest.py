import pickle

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import neighbors
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastla._solvers import kd_tree
from fastla._solvers.kd_tree import KDTree
from fastla.neighbors import NearestNeighbors, _index
from fastla.neighbors._metrics import arcs

SETTINGS = [
    {},
    {"algorithm": "brute"},
    {"p": 1},
    {"p": 1, "algorithm": "brute"},
    {"p": 3},
    {"p": 3, "metric_params": {"w": np.array([1.0, 2, 3])}},
    {"metric": "chebyshev"},
    {"metric": "cosine", "radius": 0.05},
    {"metric": "sqeuclidean"},
    {"metric": "canberra"},
    {"metric": "mahalanobis", "metric_params": {"VI": np.diag([1.0, 2, 3])}},
    {"metric": "seuclidean", "metric_params": {"V": np.array([1.0, 2, 3])}},
    {"metric": "mahalanobis", "metric_params": {"VI": np.eye(3) + 0.4}, "algorithm": "brute"},
    {"metric": lambda a, b: abs(a - b).sum()},
]


def assert_same(ours, theirs, queries):
    for found, expected in zip(ours.kneighbors(queries), theirs.kneighbors(queries), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-7)
    lists = (model.radius_neighbors(queries, sort_results=True) for model in (ours, theirs))
    for found, expected in zip(*lists, strict=True):
        assert list(map(len, found)) == list(map(len, expected))
        np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), atol=1e-7)
    for method in "kneighbors_graph", "radius_neighbors_graph":
        for mode in "connectivity", "distance":
            found, expected = (getattr(model, method)(queries, mode=mode) for model in (ours, theirs))
            assert type(found) is type(expected)
            assert abs(found - expected).max() < 1e-7


@pytest.mark.parametrize("settings", SETTINGS)
def test_like_scikit_learn(rng, settings, monkeypatch):
    monkeypatch.setattr(_index, "_BLOCK_CELLS", 5000)
    X = rng.normal(size=(30 if callable(settings.get("metric")) else 200, 3))
    ours, theirs = NearestNeighbors(**settings).fit(X), neighbors.NearestNeighbors(**settings).fit(X)
    assert_same(ours, theirs, None)
    assert_same(ours, theirs, rng.normal(size=(40, 3)))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_sparse(rng, metric):
    X = sparse.random_array((120, 30), density=0.4, rng=rng, format="csr")
    ours, theirs = (kind(metric=metric).fit(X[:100]) for kind in (NearestNeighbors, neighbors.NearestNeighbors))
    assert_same(ours, theirs, X[100:])
    assert_same(ours, theirs, X[100:].toarray())


@pytest.mark.parametrize("metric", ["precomputed", "haversine"])
def test_metrics_with_their_own_input(rng, metric):
    X = rng.uniform(-1.5, 1.5, (50, 2))
    X = cdist(X, X) if metric == "precomputed" else X
    assert_same(*(kind(metric=metric).fit(X) for kind in (NearestNeighbors, neighbors.NearestNeighbors)), None)


@pytest.mark.parametrize("rows", [50, 5000])
def test_far_from_the_origin(rng, rows):
    X = rng.normal(size=(rows, 2)) + 1e8 * rng.integers(2, size=(rows, 1))
    found = NearestNeighbors().fit(X).kneighbors(X[:40])[0]
    np.testing.assert_allclose(found, np.sort(cdist(X[:40], X))[:, :5], rtol=1e-12)


def test_a_row_among_its_copies_is_not_its_own_neighbour():
    indices = NearestNeighbors(n_neighbors=2).fit(np.ones((9, 3))).kneighbors(return_distance=False)
    assert (indices != np.arange(9)[:, None]).all()


def test_the_tree_is_not_pickled(rng):
    model = NearestNeighbors(p=1).fit(rng.normal(size=(200, 2)))
    expected = model.kneighbors()
    assert model._index().tree
    assert b"KDTree" not in pickle.dumps(model)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).kneighbors(), expected)


def test_bad_input():
    model = NearestNeighbors().fit(np.eye(5))
    for call, message in [
        (model.kneighbors, "n_neighbors < n_samples_fit"),
        (lambda: model.kneighbors(np.full((1, 5), np.nan)), "NaN"),
        (lambda: model.radius_neighbors(radius=-1), "radius"),
        (lambda: model.kneighbors_graph(n_neighbors=1, mode="x"), "mode"),
        (lambda: NearestNeighbors(p=3).fit(sparse.eye_array(5)), "dense"),
        (lambda: NearestNeighbors(metric="seuclidean").fit(np.eye(5)), "needs V"),
        (lambda: NearestNeighbors(n_neighbors=1, metric_params={"q": 1}).fit(np.eye(5)).kneighbors(), "metric_params"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.estimator_checks
@parametrize_with_checks([NearestNeighbors()])
def test_protocol(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("p", "scale"), [(50, 1e-8), (3, 1e-120), (100, 1e4)])
@pytest.mark.parametrize("w", [None, [1, 0, 5]])
def test_powers_beyond_float64(rng, p, scale, w):
    X = rng.normal(size=(40, 3))
    found = NearestNeighbors(p=p, metric_params={"w": w}).fit(X * scale).kneighbors()[0]
    np.testing.assert_allclose(found / scale, np.sort(cdist(X, X, "minkowski", p=p, w=w))[:, 1:6])


@pytest.mark.parametrize(
    ("metric", "scale", "shift"), [("cosine", 1, 1e3), ("sqeuclidean", 1e25, 0), ("sqeuclidean", 1e-25, 0)]
)
def test_sparse_float32_keeps_its_digits(rng, metric, scale, shift):
    X = (rng.normal(size=(40, 5)) * scale + shift).astype(np.float32)
    found = NearestNeighbors(metric=metric).fit(sparse.csr_array(X)).kneighbors()[0]
    np.testing.assert_allclose(found, np.sort(cdist(X, X, metric))[:, 1:6], rtol=1e-6)


def test_distances_that_overflow_are_an_error():
    with pytest.raises(ValueError, match="overflow"):
        NearestNeighbors(n_neighbors=1, metric="manhattan").fit([[1e308], [-1e308]]).kneighbors()


def test_a_sparse_graph_offers_only_its_stored_entries(rng):
    X = rng.normal(size=(30, 3))
    exact = NearestNeighbors(n_neighbors=3).fit(X)
    graph = exact.kneighbors_graph(X, 6, "distance")
    model = NearestNeighbors(n_neighbors=3, metric="precomputed").fit(graph)
    np.testing.assert_array_equal(model.kneighbors(), exact.kneighbors())
    assert (model.radius_neighbors_graph(graph, np.inf, "distance") != graph).nnz == 0
    assert model.radius_neighbors_graph(graph, 0).nnz == 30
    with pytest.raises(ValueError, match="must store 7 distances"):
        model.kneighbors(graph, 7)


def test_a_radius_for_each_query(rng):
    X, radii = rng.normal(size=(300, 2)), rng.random(300)
    graph = NearestNeighbors().fit(X).radius_neighbors_graph(X, radii)
    np.testing.assert_array_equal(graph.toarray(), cdist(X, X) <= radii[:, None])


def test_distances_over_the_columns_that_are_not_missing():
    X = np.array([[0, 0, np.nan], [3, np.nan, 1], [np.nan, np.nan, 3]]) + 1e9
    model = NearestNeighbors(metric="nan_euclidean").fit(X)
    np.testing.assert_allclose(model.kneighbors(n_neighbors=1)[0][:, 0], np.sqrt([27, 12, 12]))
    with pytest.raises(ValueError, match="not defined"):
        model.kneighbors(n_neighbors=2)


TABLES = {
    "normal": lambda x: x,
    "grid": np.rint,
    "constant": lambda x: 0 * x + 1,
    "sorted": lambda x: np.sort(x, axis=0),
    "heavy tails": lambda x: np.exp(20 * x),
}


def assert_pairs(model, queries, exact, radii):
    for ordered in False, True:
        found, indices = model.radius_neighbors(queries, radii, sort_results=ordered)
        for row, radius, near, places in zip(exact, radii, found, indices, strict=True):
            expected = np.argsort(row, kind="stable") if ordered else np.arange(len(row))
            np.testing.assert_allclose(near, row[expected[row[expected] <= radius]], rtol=1e-12)
            np.testing.assert_array_equal(np.sort(places) if ordered else places, np.flatnonzero(row <= radius))
            np.testing.assert_allclose(near, row[places], rtol=1e-12)


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("p", [1, 2, np.inf, 0.5, 3])
@pytest.mark.parametrize(("rows", "columns", "leaf_size"), [(7, 2, 30), (300, 1, 1), (700, 9, 30), (5000, 3, 12)])
def test_the_tree_against_all_distances(rng, kind, p, rows, columns, leaf_size):
    X = TABLES[kind](rng.normal(size=(rows + 10, columns)))
    queries, X = X[:20], X[10:]
    model, exact = NearestNeighbors(p=p, leaf_size=leaf_size).fit(X), cdist(queries, X, "minkowski", p=p)
    for k in 1, 7, min(rows, 100):
        found, indices = model.kneighbors(queries, k)
        np.testing.assert_allclose(found, np.sort(exact)[:, :k], rtol=1e-12)
        np.testing.assert_allclose(found, np.take_along_axis(exact, indices, 1), rtol=1e-12)
        if kind in ("grid", "constant") and p in (1, 2, np.inf):
            np.testing.assert_array_equal(indices, np.argsort(exact, kind="stable")[:, :k])
    assert model._index().tree
    assert_pairs(model, queries, exact, np.quantile(exact, 0.2, axis=1) * (1 + 1e-9))


def test_grouped_queries_get_their_own_neighbours(rng, monkeypatch):
    monkeypatch.setattr(kd_tree, "_SCATTERED", 0)
    X = rng.normal(size=(700, 3))
    np.testing.assert_array_equal(KDTree(X, 2, 30).nearest(X[:300], 4)[1], np.argsort(cdist(X[:300], X))[:, :4])


def test_copies_of_a_row_do_not_slow_the_tree():
    assert KDTree(np.ones((20_000, 2)), 2, 30).points_seen(np.ones((1, 2)), 3) < 500


@pytest.mark.parametrize("algorithm", ["auto", "brute"])
@pytest.mark.parametrize("columns", [6, 40])
@pytest.mark.parametrize("threads", [1, 3])
def test_few_pairs_within_a_radius_include_its_boundary(rng, dtype, monkeypatch, algorithm, columns, threads):
    monkeypatch.setattr(kd_tree, "_BATCH_SIZES", (50, 50))
    X = rng.integers(-3, 4, (3000, columns)).astype(dtype)
    exact = cdist(X[:150], X)
    radii = np.sort(exact)[np.arange(150), rng.integers(30, size=150)]
    assert_pairs(NearestNeighbors(algorithm=algorithm, n_jobs=threads).fit(X), X[:150], exact, radii)


@pytest.mark.parametrize("spread", [1e-7, 3])
def test_haversine_against_all_arcs(rng, spread):
    X = [0.7, np.pi] + spread * rng.normal(size=(600, 2))
    model, exact = NearestNeighbors(metric="haversine").fit(X), arcs(X[:, None], X)
    np.testing.assert_allclose(model.kneighbors()[0], np.sort(exact)[:, 1:6], rtol=1e-14)
    for radii in np.zeros(600), np.sort(exact)[:, 5], np.full(600, 4):
        np.testing.assert_array_equal(model.radius_neighbors_graph(X, radii).toarray(), exact <= radii[:, None])


@pytest.mark.parametrize("columns", [3, 70])
@pytest.mark.parametrize("kind", ["V", "w", "zero w", "VI", "uneven VI", "singular VI", "squares", "canberra"])
def test_scaled_metrics_far_from_the_origin(rng, kind, columns):
    X, w = rng.normal(size=(900, columns)) + 1e6 * rng.integers(1, 3, (900, 1)), rng.random(columns) + 0.1
    metric, params = {
        "V": ("seuclidean", {"V": w}),
        "w": ("minkowski", {"w": w, "p": 1.5}),
        "zero w": ("minkowski", {"w": w * (w > w.min()), "p": 1}),
        "VI": ("mahalanobis", {"VI": np.diag(w) + 0.3}),
        "uneven VI": ("mahalanobis", {"VI": (np.eye(columns) + 0.3) * np.outer(w**9, w**9)}),
        "singular VI": ("mahalanobis", {"VI": np.diag(w * (w > w.min()))}),
        "squares": ("sqeuclidean", {}),
        "canberra": ("canberra", {}),
    }[kind]
    model, exact = NearestNeighbors(metric=metric, metric_params=params).fit(X), cdist(X[:40], X, metric, **params)
    np.testing.assert_allclose(model.kneighbors(X[:40])[0], np.sort(exact)[:, :5], rtol=1e-12)
    assert_pairs(model, X[:40], exact, np.sort(exact)[:, 6] * (1 + 1e-11))


@pytest.mark.parametrize("columns", [3, 70])
@pytest.mark.parametrize("metric", ["seuclidean", "minkowski", "mahalanobis"])
def test_scaled_metrics_in_a_tight_group_far_from_most_rows(rng, metric, columns):
    X, w = rng.normal(size=(300, columns)), rng.random(columns) + 0.1
    X[:60] *= 1e-5
    X[60:] += 1e12
    params = {"seuclidean": {"V": w}, "minkowski": {"w": w}, "mahalanobis": {"VI": np.diag(w) + 0.3}}[metric]
    found, indices = NearestNeighbors(metric=metric, metric_params=params).fit(X).kneighbors(X[40:80])
    exact = cdist(X[40:80], X, metric, **params)
    np.testing.assert_allclose(found, np.sort(exact)[:, :5], rtol=1e-12)
    np.testing.assert_allclose(found, np.take_along_axis(exact, indices, 1), rtol=1e-12)


@pytest.mark.parametrize("metric", ["sqeuclidean", "seuclidean"])
def test_squares_that_underflow_still_rank_the_rows(rng, metric):
    X, params = rng.normal(size=(50, 3)), {"V": np.ones(3)} if metric == "seuclidean" else None
    indices = NearestNeighbors(metric=metric, metric_params=params).fit(X * 1e-200).kneighbors()[1]
    np.testing.assert_array_equal(indices, np.argsort(cdist(X, X))[:, 1:6])


@pytest.mark.parametrize("stored", [np.asarray, sparse.csr_array, sparse.csr_matrix])
@pytest.mark.parametrize("asked", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("count", [1, 40])
def test_float32_rows_on_the_boundary_are_within_the_radius(rng, stored, asked, count):
    X = rng.integers(2, size=(300, 20)).astype(np.float32)
    model, exact = NearestNeighbors().fit(stored(X)), cdist(X[:count], X)
    for radius in [*np.sqrt(np.arange(13)), np.sqrt(10) * (1 - 1e-6), np.inf]:
        graph = model.radius_neighbors_graph(asked(X[:count]), radius)
        np.testing.assert_array_equal(graph.toarray(), exact <= radius)


def test_a_power_whose_distances_overflow_is_an_error(rng):
    with pytest.raises(ValueError, match="infinity"):
        NearestNeighbors(p=1e-3).fit(rng.normal(size=(50, 3))).radius_neighbors(radius=np.inf, sort_results=True)
