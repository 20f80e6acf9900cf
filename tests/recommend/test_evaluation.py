import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import ndcg_score

from fastla.recommend import (
    ImplicitALS,
    holdout_split,
    map_at_k,
    ndcg_at_k,
    precision_at_k,
    ranking_metrics,
    recall_at_k,
)

METRICS = {"precision": precision_at_k, "recall": recall_at_k, "map": map_at_k, "ndcg": ndcg_at_k}


def test_metrics_of_a_worked_example():
    relevant, listed = [{"a", "c"}, set(), set("abcde")], [["a", "x", "c", "b"], ["a"], ["b", "b", None]]
    second = 1 / np.log2(3)
    ndcg = (1.5 / (1 + second) + 1 / (1.5 + second)) / 2
    expected = [(2 / 3 + 1 / 3) / 2, (1 + 1 / 5) / 2, ((1 + 2 / 3) / 2 + 1 / 3) / 2, ndcg]
    assert [metric(relevant, listed, 3) for metric in METRICS.values()] == pytest.approx(expected)


def test_ndcg_is_scikit_learns(rng):
    truth, scores = rng.random((30, 40)) < 0.3, rng.random((30, 40))
    assert ndcg_at_k(sparse.csr_array(truth), np.argsort(-scores), 7) == pytest.approx(ndcg_score(truth, scores, k=7))


def test_a_models_metrics_are_those_of_its_lists(rng):
    X, y = rng.integers(40, size=(500, 2)) * 3, rng.integers(1, 6, 500)
    model = ImplicitALS(4, 1.0).fit(X[:300], y[:300])
    X, y = np.vstack([X[300:], [[1, 0], [0, 1], [0, 2]]]), np.append(y[300:], [5, 5, 5])  # with unknown ids
    users = np.unique(X[:, 0])
    relevant, listed = [X[(X[:, 0] == user) & (y >= 3), 1] for user in users], model.recommend(users, 5)[0]
    expected = {name: metric(relevant, listed, 5) for name, metric in METRICS.items()}
    assert ranking_metrics(model, X, y, k=5, threshold=3) == pytest.approx(expected)


@pytest.mark.parametrize("size", [0.25, 0.99, 2])
def test_split_of_a_matrix(rng, size):
    X = sparse.random_array((300, 40), density=0.1, rng=rng, format="csr")
    train, test = holdout_split(X, test_size=size, random_state=0)
    counts, held = np.diff(X.indptr), np.diff(test.indptr)
    assert (train + test != X).nnz == (train * test).nnz == 0
    assert (abs(held - np.minimum(size if size == 2 else size * counts, np.maximum(counts - 1, 0))) < 1).all()
    assert (holdout_split(X, test_size=size, random_state=0)[1] != test).nnz == 0
    assert (holdout_split(X, test_size=size, random_state=1)[1] != test).nnz > 0


def test_split_of_pairs_keeps_repeats_together(rng):
    X = pd.DataFrame({"user": rng.choice(list("abcde"), 200), "item": rng.integers(12, size=200)})
    train, test, y_train, y_test = holdout_split(X, np.arange(200), random_state=0)
    assert sorted([*y_train, *y_test]) == list(range(200))
    assert test.index.tolist() == y_test.tolist()
    assert set(test.user) == set("abcde")
    assert train.merge(test).empty


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: holdout_split(np.eye(3), test_size=1.0), "test_size"),
        (lambda: recall_at_k([[]], [[1]]), "No user"),
        (lambda: recall_at_k([[1]], [["1"]]), "integers"),
        (lambda: recall_at_k([[1], [2]], [[1]]), "relevant must"),
        (lambda: recall_at_k([1], [1]), "list of items"),
        (lambda: recall_at_k([[1]], [[1]], 0), "k must"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
