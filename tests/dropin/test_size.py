"""Under a cap on memory, what is too large is refused at once with the size needed, and the process carries on."""

import json
import mmap
import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastla as fl

pytestmark = [pytest.mark.process, pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on address space")]

# `tall` is 200,000 x 2, `wide` is its transpose, `square` is sparse and of that order, and `X` is small.
TOO_LARGE = {
    "matmul": "fl.matmul(tall, wide)",
    "gram": "fl.gram(wide)",
    "svd": "fl.svd(square)",
    "condition_number": "fl.condition_number(square)",
    "rbf_kernel": "fl.rbf_kernel(tall)",
    "cosine_similarity": "fl.cosine_similarity(square)",
    "check_mercer": "fl.check_mercer(tall, 'linear')",
    "top_k": "fl.top_k(X, X, 10**12)",
    "top_k-many": "fl.top_k(tall, tall, 2000)",
    "kneighbors": "fl.NearestNeighbors(n_neighbors=10**5).fit(tall).kneighbors()",
    "radius_neighbors": "fl.NearestNeighbors(radius=1e9).fit(tall).radius_neighbors()",
    "attention": "fl.attention(np.broadcast_to(X, (10**9, 30, 5)), X, X)",
    "attention-weights": "fl.attention(tall, tall, tall, return_weights=True)",
    "linear": "fl.linear(tall, tall)",
    "Linear": "fl.Linear(10**6, 10**6)",
    "MLP": "fl.MLPRegressor(hidden_layer_sizes=(20_000, 20_000)).fit(X, y)",
    "KernelPCA": "fl.KernelPCA(kernel='rbf').fit(tall)",
    "KernelPCA-inverse": "fl.KernelPCA(2, kernel='rbf', fit_inverse_transform=True).fit(tall)",
    "KernelPCA-linear": "fl.KernelPCA(10**5).fit(tall)",
    "NMF": "fl.NMF(10**6).fit(X)",
    "PCA": "fl.PCA().fit(square)",
    "TruncatedSVD": "fl.TruncatedSVD(10**5).fit(square)",
    "LinearDiscriminantAnalysis": "fl.LinearDiscriminantAnalysis('eigen').fit(np.r_[wide, wide**2], [0, 1, 0, 1])",
    "RidgeCV": "fl.RidgeCV().fit(square, tall[:, 0])",
    "lasso_path": "fl.lasso_path(X, y, alphas=10**11)",
    "LassoCV": "fl.LassoCV(alphas=10**11).fit(X, y)",
    "LogisticRegression": "fl.LogisticRegression().fit(tall, np.arange(len(tall)) // 4)",
    "SVC": "fl.SVC().fit(tall, np.arange(len(tall)) // 4)",
    "svc_path": "fl.svc_path(X, y, 10**11)",
    "ALS": "fl.ALS(4096).fit(sparse.eye_array(10**6))",
    "ImplicitALS": "fl.ImplicitALS(4096).fit(sparse.eye_array(10**6))",
    "recommend": "fl.ImplicitALS(2).fit(X).recommend([0, 1], 10**12)",
}
_SCRIPT = """
import json, resource, signal
import numpy as np
from scipy import sparse
import fastla as fl

def give_up(*_):
    raise TimeoutError("still at work")

rng = np.random.default_rng(0)
tall, X, y, outcomes = rng.random((200_000, 2)), rng.random((30, 5)), np.arange(30) % 2, {}
wide, square = tall.T, sparse.diags_array(tall[:, 0]).tocsr()
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
signal.signal(signal.SIGVTALRM, give_up)
for name, call in CALLS.items():
    signal.setitimer(signal.ITIMER_VIRTUAL, 60)  # a hang is to fail one case, not all
    try:
        outcomes[name] = f"returned {type(eval(call))}"
    except Exception as error:
        outcomes[name] = f"{type(error).__name__}: {error}"
outcomes["afterwards"] = fl.matmul(X, X.T).shape
print(json.dumps(outcomes))
"""
_outcomes = {}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_what_is_too_large_is_refused(python, name):
    if not _outcomes:
        script = f"CALLS = {TOO_LARGE!r}\n{_SCRIPT}"
        _outcomes.update(json.loads(python(script, OPENBLAS_NUM_THREADS=1, FASTLA_NUM_THREADS=2, MALLOC_ARENA_MAX=2)))
    assert re.search(r"MemoryError: .*\d\.? (bytes|[MGTPE]iB)", _outcomes[name]), _outcomes[name]
    assert _outcomes["afterwards"] == [30, 30]


@pytest.mark.slow
def test_more_than_two_to_the_31_elements(rng):
    """Pages of zeros that are only read take no memory."""
    pages = mmap.mmap(-1, 4 * 64 * (2**25 + 1000), mmap.MAP_PRIVATE)
    X, last = np.frombuffer(pages, np.float32).reshape(-1, 64), rng.normal(size=(3, 64)).astype(np.float32)
    X[-3:] = last
    assert_allclose(fl.gram(X), last.T @ last, atol=1e-4)
    assert_allclose(fl.matmul(X, last[0])[-3:], last @ last[0], atol=1e-4)
    assert_allclose(fl.linear(X, last[:1])[-3:, 0], last @ last[0], atol=1e-4)
    assert_allclose(fl.euclidean_distances(X, last[:1])[-3:, 0], np.linalg.norm(last - last[0], axis=1), atol=1e-4)
    assert fl.top_k(last, X, 1, metric="dot")[1][:, 0].tolist() == list(range(len(X) - 3, len(X)))
    assert_allclose(fl.attention(10 * last, X, X), last, atol=1e-4)
