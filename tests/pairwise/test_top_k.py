import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from fastla import num_threads
from fastla._solvers import top_k as plan
from fastla.pairwise._top_k import top_k
from tests.storage import DENSE

metrics = pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean"])
ROUTES = {
    "scan": {"_FEW": 10**9},
    "shorts": {"_FEW": 0, "_SMALL": 0, "_MANY": 10**9, "_SLAB_BYTES": 1},
    "bytes": {"_FEW": 0, "_SMALL": 0, "_MANY": 0, "_YOUNG": 2, "_BYTE_SIZES": (1, 1000), "_MISS_CYCLES": -(10**9)},
}


@pytest.fixture(params=ROUTES)
def route(request, monkeypatch):
    for name, value in ROUTES[request.param].items():
        monkeypatch.setattr(plan, name, value)


def all_scores(queries, corpus, metric):
    """Higher is better."""
    q, c = np.asarray(queries, float), np.asarray(corpus, float)
    if metric == "euclidean":
        return -np.hypot.reduce(q[:, None] - c, axis=2, initial=0)
    if metric == "cosine":
        q, c = (x / np.maximum(np.hypot.reduce(x, axis=1, keepdims=True, initial=0), 5e-324) for x in (q, c))
    return q @ c.T


def check(queries, corpus, k, metric):
    scores, indices = top_k(queries, corpus, k, metric=metric)
    exact = all_scores(queries, corpus, metric)
    best, kept = -np.sort(-exact)[:, :k], min(k, len(corpus))
    slack = 0 if metric == "euclidean" else 1e-14 * np.abs(exact).max(axis=1, keepdims=True)
    assert (np.take_along_axis(exact, indices[:, :kept], 1) >= best - 1e-14 * abs(best) - slack).all()
    assert (np.diff(np.sort(indices[:, :kept])) > 0).all()
    signed = -scores if metric == "euclidean" else scores
    assert (abs(signed[:, :kept] - best) <= 50 * np.finfo(scores.dtype).eps * abs(best) + slack).all()
    assert (indices[:, kept:] == -1).all()
    assert (signed[:, kept:] == -np.inf).all()
    return scores, indices


@metrics
@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 9, 16, 17, 50, 130])
def test_sizes(rng, dtype, route, metric, size):
    queries, corpus = rng.normal(size=(67, size)).astype(dtype), rng.normal(size=(523, size)).astype(dtype)
    assert check(queries, corpus, 5, metric)[0].dtype == dtype


@given(
    st.integers(1, 70), st.integers(1, 700), st.integers(1, 40), st.integers(1, 40), st.sampled_from(list(plan.METRICS))
)
def test_any_shape(m, n, size, k, metric):
    rng = np.random.default_rng(m + n)
    check(rng.normal(size=(m, size)), rng.normal(size=(n, size)), k, metric)


HARD = {
    "far": lambda x, rng: x + 1e6,
    "distant groups": lambda x, rng: x + 1e6 * rng.integers(-1, 2, (len(x), 1)),
    "uneven rows": lambda x, rng: x * 10.0 ** rng.uniform(-18, 18, (len(x), 1)),
    "uneven columns": lambda x, rng: x * np.geomspace(1, 1e7, x.shape[1]),
    "tiny": lambda x, rng: x * 1e-18,
    "zero rows": lambda x, rng: x * rng.integers(2, size=(len(x), 1)),
    "one-hot": lambda x, rng: np.sign(x) * (abs(x) == abs(x).max(axis=1, keepdims=True)),
    "signs": lambda x, rng: np.sign(x),
    "one half": lambda x, rng: np.sign(x) * (np.arange(x.shape[1]) % 4 < 2),
    "near copies": lambda x, rng: x[:3][rng.integers(3, size=len(x))] + 1e-5 * x,
    "constant": lambda x, rng: 0 * x + 0.1,
}


@metrics
@pytest.mark.parametrize("kind", HARD)
def test_hard_data(rng, dtype, route, metric, kind):
    corpus = HARD[kind](rng.normal(size=(400, 20)), rng).astype(dtype)
    check(corpus[-40:], corpus, 4, metric)


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e170, 1e300])
def test_squares_beyond_float64(rng, route, metric, scale):
    corpus = scale * rng.normal(size=(200, 9))
    check(corpus[:20], corpus, 3, metric)


def test_cosine_with_itself_is_one_at_any_scale(rng, route):
    rows = (rng.normal(size=(3, 30)) * [[1e-8], [1e20], [1e-30]]).astype(np.float32)
    scores, indices = top_k(rows, rows, 1)
    assert (scores == 1).all()
    assert indices.ravel().tolist() == [0, 1, 2]


@pytest.mark.parametrize("metric", ["dot", "euclidean"])
def test_ties_go_to_the_first_row_on_any_threads(rng, route, metric):
    corpus = rng.integers(-1, 2, (3000, 4)).astype(float)
    squares = ((corpus[:20, None] - corpus) ** 2).sum(axis=2)
    expected = np.argsort(-corpus[:20] @ corpus.T if metric == "dot" else squares, kind="stable")[:, :60]
    for threads in 1, 2, 7:
        with num_threads(threads):
            np.testing.assert_array_equal(top_k(corpus[:20], corpus, 60, metric=metric)[1], expected)


@pytest.mark.parametrize("k", [64, 65, 200, 2999, 3100])
@pytest.mark.parametrize("kind", ["normal", "rising", "few values", "powers", "denormal"])
def test_long_lists(rng, route, kind, k):
    x = rng.normal(size=3000)
    column = {"rising": np.sort(x), "few values": np.rint(x), "powers": x**151, "denormal": x * 1e-322}.get(kind, x)
    expected = np.argsort([-column, column], kind="stable")[:, :k]
    for threads in 1, 3:
        with num_threads(threads):
            found = top_k([[1.0], [-1.0]], column[:, None], k, metric="dot")[1]
        np.testing.assert_array_equal(found[:, :3000], expected)
        assert (found[:, 3000:] == -1).all()


@metrics
def test_long_search_with_the_real_plan(rng, metric):
    """Bytes suit the first set. They fail on the second, whose rows lie near a line, and are given up."""
    corpus = rng.standard_normal((6000, 16), np.float32)
    for rows in corpus, corpus[:, :1] + corpus / 1000:
        check(rows[-100:], rows, 1, metric)


@metrics
def test_excluded_rows_do_not_count_towards_the_best(rng, route, metric):
    queries, corpus = rng.normal(size=(20, 6)), rng.normal(size=(900, 6))
    order = np.argsort(-all_scores(queries, corpus, metric))
    for gone in 1, 9, 200:
        found = top_k(queries, corpus, 2, metric=metric, exclude=order[:, :gone])[1]
        np.testing.assert_array_equal(found, order[:, gone : gone + 2])


def test_batches_of_queries(rng, monkeypatch):
    monkeypatch.setattr(plan, "_BATCH", 1)
    corpus = rng.normal(size=(1100, 5))
    expected = np.argsort(-all_scores(corpus, corpus, "cosine"))[:, 1:3]
    np.testing.assert_array_equal(top_k(corpus, corpus, 2, exclude=np.arange(1100)[:, None])[1], expected)


@pytest.mark.parametrize("storage", DENSE)
def test_storage(rng, route, storage):
    queries, corpus = rng.normal(size=(9, 11)), rng.normal(size=(300, 11))
    stored = top_k(DENSE[storage](queries), DENSE[storage](corpus), 4)
    np.testing.assert_array_equal(stored, top_k(queries, corpus, 4))


def test_float64_queries_keep_their_digits_against_float32(rng, route):
    corpus = (1e4 + rng.normal(size=(300, 6)) / 100).astype(np.float32)
    assert check(1e4 + rng.normal(size=(20, 6)) / 100, corpus, 3, "euclidean")[0].dtype == np.float64


def test_exclusions(rng, route):
    queries, corpus = rng.normal(size=(12, 6)), rng.normal(size=(90, 6))
    mask = rng.random((12, 90)) < np.linspace(0, 1, 12)[:, None]
    exact = np.where(mask, -np.inf, all_scores(queries, corpus, "cosine"))
    expected = np.where(np.sort(-exact)[:, :10] < np.inf, np.argsort(-exact)[:, :10], -1)
    lists = [rng.permutation(np.flatnonzero(row)).tolist() for row in mask]
    for exclude in mask, sparse.coo_array(mask), lists, list(map(set, lists)), np.where(mask, np.arange(90), -1):
        np.testing.assert_array_equal(top_k(queries, corpus, 10, exclude=exclude)[1], expected)
    np.testing.assert_array_equal(top_k(queries[5], corpus, 10, exclude=lists[5])[1], expected[5])
    assert not np.isin(top_k(queries, corpus, 10, exclude=lists[5])[1], lists[5]).any()


@metrics
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_values_that_are_not_finite(rng, route, metric, value):
    good = rng.normal(size=(300, 5))
    bad = good.copy()
    bad[298, 4] = value
    with pytest.raises(ValueError, match="corpus contains"):
        top_k(good[:3], bad, 2, metric=metric)
    with pytest.raises(ValueError, match="queries contains"):
        top_k(bad, good, 2, metric=metric)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 0}, "k must"),
        ({"k": 1.5}, "k must"),
        ({"metric": "l1"}, "metric must"),
        ({"queries": np.ones((2, 4))}, "4 columns"),
        ({"corpus": np.ones((0, 3))}, "corpus must"),
        ({"exclude": [5]}, "exclude must"),
        ({"exclude": [0.5]}, "exclude must"),
        ({"exclude": [[0]] * 3}, "2 lists"),
        ({"exclude": np.ones((2, 4), bool)}, "shape"),
        ({"queries": np.full((2, 3), 1e200), "corpus": np.full((5, 3), 1e200), "metric": "dot"}, "overflow"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        top_k(**{"queries": np.ones((2, 3)), "corpus": np.ones((5, 3)), "k": 1} | change)


@pytest.mark.process
def test_the_score_matrix_never_exists(rng):
    corpus = rng.standard_normal((50_000, 32), np.float32)
    top_k(corpus[:200], corpus, 5)
    tracemalloc.start()
    top_k(corpus[:2000], corpus, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16e6  # the matrix would take 400e6
