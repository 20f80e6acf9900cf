"""Store a small fitted model of every kind, with its answers, in a folder named after this version."""

import pickle
from pathlib import Path

import numpy as np
from scipy import sparse

import fastla


def entries(folder):
    rng = np.random.default_rng(0)
    X, y = rng.random((30, 4)), np.arange(30) % 3
    X[:, 0] += y
    for model, method in [
        (fastla.SVC(probability=True), "predict_proba"),
        (fastla.SVC(kernel="linear"), "decision_function"),
        (fastla.SVCCV(Cs=2), "decision_function"),
        (fastla.SVR(), "predict"),
        (fastla.OneClassSVM(), "score_samples"),
        (fastla.LinearRegression(), "predict"),
        (fastla.Ridge(), "predict"),
        (fastla.RidgeCV(), "predict"),
        (fastla.Lasso(0.01), "predict"),
        (fastla.ElasticNet(0.01), "predict"),
        (fastla.LassoCV(alphas=3), "predict"),
        (fastla.ElasticNetCV(alphas=3), "predict"),
        (fastla.LogisticRegression(), "predict_proba"),
        (fastla.PCA(2), "transform"),
        (fastla.TruncatedSVD(), "transform"),
        (fastla.KernelPCA(2, kernel="rbf"), "transform"),
        (fastla.NMF(2, max_iter=1000), "transform"),
        (fastla.LinearDiscriminantAnalysis(), "predict_proba"),
        (fastla.MLPClassifier(hidden_layer_sizes=(3,), tol=0.1, random_state=0), "predict_proba"),
        (fastla.MLPRegressor(hidden_layer_sizes=(3,), tol=0.1, random_state=0), "predict"),
        (fastla.NearestNeighbors(), "kneighbors"),
    ]:
        yield model.fit(X, y), method, (X[:3] + 0.1,)
    yield fastla.SVR().fit(sparse.csr_array(X), y), "predict", (X[:3],)
    yield fastla.Linear(4, 2), "__call__", (X[:3].astype(np.float32),)
    yield fastla.Ridge().partial_fit(X, y), "predict", (X[:3],)
    yield fastla.MultiHeadAttention(4, 2), "__call__", (X[:3].astype(np.float32),)
    pairs = np.c_[np.arange(30) % 7, np.arange(30) % 11]
    for kind in (fastla.ALS, fastla.ImplicitALS):
        model = kind(n_factors=2, regularization=0.1, random_state=0).fit(pairs, y + 1.0)
        model.save(folder / f"{kind.__name__}.npz")
        yield model, "predict", (pairs[:3],)
    words = fastla.WordVectors(["a", "b", "c"], X[:3])
    words.save(folder / "WordVectors.bin")
    yield words, "similarity", ("a", "b")


if __name__ == "__main__":
    folder = Path(__file__).parent / fastla.__version__
    folder.mkdir()
    stored = [(model, method, args, getattr(model, method)(*args)) for model, method, args in entries(folder)]
    (folder / "models.pickle").write_bytes(pickle.dumps(stored))
