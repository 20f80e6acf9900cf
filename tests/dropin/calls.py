"""Every public estimator and function that takes a matrix, in a form in which one test can call them all."""

import inspect

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier

import fastla as fl

# Tolerances are tight, so that two routes to one model agree.
ESTIMATORS = {
    "SVC": fl.SVC(tol=1e-9, probability=True),
    "SVC-linear": fl.SVC(kernel="linear", C=0.05, tol=1e-9, decision_function_shape="ovo"),
    "SVCCV": fl.SVCCV(Cs=[1.0], cv=2, tol=1e-9),
    "SVR": fl.SVR(tol=1e-9),
    "OneClassSVM": fl.OneClassSVM(tol=1e-9),
    "LinearRegression": fl.LinearRegression(),
    "Ridge": fl.Ridge(),
    "RidgeCV": fl.RidgeCV(),
    "Lasso": fl.Lasso(0.01, tol=1e-12),
    "ElasticNet": fl.ElasticNet(0.01, tol=1e-12),
    "LassoCV": fl.LassoCV(alphas=3, cv=2, tol=1e-12),
    "ElasticNetCV": fl.ElasticNetCV(alphas=3, cv=2, tol=1e-12),
    "LogisticRegression": fl.LogisticRegression(tol=1e-10),
    "LogisticRegression-l1": fl.LogisticRegression(l1_ratio=0.9, tol=1e-9),
    "PCA": fl.PCA(2),
    "TruncatedSVD": fl.TruncatedSVD(2),
    "KernelPCA": fl.KernelPCA(2, kernel="rbf", fit_inverse_transform=True),
    "KernelPCA-linear": fl.KernelPCA(2),
    "NMF": fl.NMF(2, tol=1e-7, max_iter=2000),
    "NMF-kl": fl.NMF(2, beta_loss="kullback-leibler", tol=0, max_iter=20),
    "LinearDiscriminantAnalysis": fl.LinearDiscriminantAnalysis(),
    "MLPClassifier": fl.MLPClassifier(5, max_iter=20, tol=1e3, n_iter_no_change=3, random_state=0),
    "MLPRegressor": fl.MLPRegressor("squared_error", 5, max_iter=20, tol=1e3, n_iter_no_change=3, random_state=0),
    "NearestNeighbors": fl.NearestNeighbors(n_neighbors=3, radius=3.1),
}
RECOMMENDERS = {
    "ALS": fl.ALS(2, regularization=1.0, random_state=0),
    "ImplicitALS": fl.ImplicitALS(2, regularization=1.0, random_state=0),
}
_METHODS = "decision_function", "predict_proba", "predict_log_proba", "transform", "score_samples", "predict"


def table(rng, n=30, p=5):
    """Small whole numbers, a third of them zero."""
    return rng.integers(1, 7, (n, p)) * (rng.random((n, p)) < 2 / 3).astype(float)


def target(model, n):
    return np.arange(n) % 3 if is_classifier(model) else np.cos(np.arange(n))


def rows(X):
    return np.shape(X)[0] if np.ndim(X) else 1


def fitted(model, X, **params):
    return clone(model).fit(X, target(model, rows(X)), **params)


def methods(model):
    """What a fitted model can do with a matrix, each as a function that returns an array of numbers."""
    if isinstance(model, fl.NearestNeighbors):
        return [lambda X: model.kneighbors(X)[0], lambda X: model.radius_neighbors_graph(X, mode="distance").toarray()]
    if isinstance(model, fl.ALS | fl.ImplicitALS):
        return [model.predict, lambda X: model.recommend([0, 1], 2)[1], lambda X: model.similar_items([0, 1], 2)[1]]
    # The sign of a decision on the boundary is down to rounding.
    found = [getattr(model, name) for name in _METHODS[: 5 if hasattr(model, "offset_") else 6] if hasattr(model, name)]
    if hasattr(model, "components_") or getattr(model, "fit_inverse_transform", False):
        found.append(lambda X: model.inverse_transform(model.transform(X)))
    return found


def outputs(model, X):
    return [method(X) for method in methods(model)]


def takes_weights(model):
    return "sample_weight" in inspect.signature(model.fit).parameters


def _through(layer, X):
    return [layer(X), layer.backward(X), *layer.gradients, layer.freeze()(X)]


def _stepped(optimizer, X):
    weights = np.ones(np.shape(X))
    optimizer([weights]).step([X])
    return [weights]


def _waves(*shape):
    return np.cos(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)


def _words(X):
    return fl.WordVectors([str(row) for row in range(rows(X))], X)


def _kernel(function):
    return lambda X: [function(X), function(X, _waves(3, 5)), function(_waves(3, 5), X)]


# Each takes a matrix with 5 columns, and returns a list of arrays.
FUNCTIONS = {
    name: _kernel(getattr(fl, name))
    for name in fl.pairwise.__all__
    if name.endswith(("_kernel", "_kernels", "_similarity", "_distances"))
} | {
    "check_mercer": lambda X: [fl.check_mercer(X, "rbf").min_eigenvalue],
    "top_k": lambda X: [fl.top_k(X, X, 3)[0], fl.top_k(X, X, 3, metric="euclidean")[0]],
    "gram": lambda X: [fl.gram(X), fl.gram(X, center=True)],
    "lstsq": lambda X: [fl.lstsq(X, _waves(rows(X))).x],
    "svd": lambda X: list(fl.svd(X, 2)),
    "condition_number": lambda X: [fl.condition_number(X)],
    "lasso_path": lambda X: [fl.lasso_path(X, _waves(rows(X)), alphas=3, tol=1e-12)[1]],
    "enet_path": lambda X: [fl.enet_path(X, _waves(rows(X)), alphas=3, tol=1e-12)[1]],
    "svc_path": lambda X: [m.decision_function(X) for m in fl.svc_path(X, np.arange(rows(X)) % 2, 2, tol=1e-9)],
    "WordVectors": lambda X: [[score for _, score in _words(X).most_similar("0")]],
}
# These let NaN through, and take empty arrays and those of other ranks.
ARITHMETIC = {
    "matmul": lambda X: [fl.matmul(X, _waves(5, 3)), fl.matmul(_waves(3, rows(X)), X)],
    "linear": lambda X: [fl.linear(X, X, activation="gelu")],
    "linear_backward": lambda X: list(fl.linear_backward(X, X, _waves(5, 5), activation="tanh")),
    "attention": lambda X: list(fl.attention(X, X, X, is_causal=True, return_weights=True)),
    "attention_backward": lambda X: list(fl.attention_backward(X, X, X, X)),
    "Linear": lambda X: _through(fl.Linear(5, 5, random_state=0), X),
    "MultiHeadAttention": lambda X: _through(fl.MultiHeadAttention(5, 1, random_state=0), X),
    "SGD": lambda X: _stepped(fl.SGD, X),
    "Adam": lambda X: _stepped(fl.Adam, X),
}
FITS = {name: lambda X, model=model: outputs(fitted(model, X), X) for name, model in ESTIMATORS.items()}
CALLS = FITS | FUNCTIONS | ARITHMETIC
DENSE_ONLY = {*ARITHMETIC, "top_k", "gram", "WordVectors", "LinearDiscriminantAnalysis"}


def public_estimators():
    values = (getattr(fl, name) for name in fl.__all__)
    return {value for value in values if isinstance(value, type) and issubclass(value, BaseEstimator)}
