"""The optimality conditions of a fitted SVM, checked in float64 NumPy with no code of fastla's."""

import itertools

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist


def dense(X):
    return np.asarray(X.toarray() if sparse.issparse(X) else X, np.float64)


def kernel(model, X, Y, weights=None, train=None):
    """The kernel between X and Y of a model that was fitted on `train` (by default X)."""
    X, Y = dense(X), dense(Y)
    train = X if train is None else dense(train)
    gamma = getattr(model, "gamma_", None) or model.gamma
    if gamma == "scale":
        cells = None if weights is None else np.broadcast_to(weights[:, None], train.shape)
        gamma = 1 / (X.shape[1] * np.average((train - np.average(train, weights=cells)) ** 2, weights=cells))
    elif gamma == "auto":
        gamma = 1 / X.shape[1]
    if model.kernel == "rbf":
        return np.exp(-gamma * cdist(X, Y, "sqeuclidean"))
    inner = gamma * X @ Y.T + model.coef0
    return {"linear": X @ Y.T, "poly": inner**model.degree, "sigmoid": np.tanh(inner)}[model.kernel]


def _gap(values, beta, target, lower, upper, intercept, epsilon=0.0, total=0.0):
    """The violation with the intercept counted in: it must lie between every rise and every fall."""
    assert np.all((lower <= beta) & (beta <= upper))
    assert abs(beta.sum() - total) <= 1e-9 * np.abs(beta).sum()
    residual = target - values
    rise = (residual + np.where(beta < 0, epsilon, -epsilon))[beta < upper * (1 - 1e-14)]
    fall = (residual + np.where(beta > 0, -epsilon, epsilon))[beta > lower * (1 - 1e-14)]
    return rise.max(initial=intercept) - fall.min(initial=intercept)


def violation(model, X, y=None, sample_weight=None):
    """The largest KKT violation over the model's problems."""
    n, support, dual = X.shape[0], model.support_, dense(model.dual_coef_)
    K = dense(X)[:, support] if model.kernel == "precomputed" else kernel(model, X, X[support], sample_weight)
    weights = np.ones(n) if sample_weight is None else sample_weight
    beta, C = np.zeros(n), getattr(model, "C_", None) or getattr(model, "C", None)
    if not hasattr(model, "classes_"):
        beta[support] = dual[0]
        if hasattr(model, "nu"):
            return _gap(K @ dual[0], beta, 0, 0, weights, model.intercept_[0], total=model.nu * weights.sum())
        return _gap(K @ dual[0], beta, y, -C * weights, C * weights, model.intercept_[0], model.epsilon)
    group, gaps = np.repeat(np.arange(len(model.classes_)), model.n_support_), []
    assert np.array_equal(y[support], model.classes_[group])
    for pair, (a, b) in enumerate(itertools.combinations(range(len(model.classes_)), 2)):
        coef = np.where(group == a, dual[b - 1], 0) + np.where(group == b, dual[a], 0)
        beta[support] = coef
        first, second = y == model.classes_[a], y == model.classes_[b]
        rows, sign = first | second, np.where(first, 1, -1) * (-1 if len(model.classes_) == 2 else 1)
        bound = sign * (C * (np.where(first, model.class_weight_[a], model.class_weight_[b]) * weights))
        limits = np.minimum(bound, 0)[rows], np.maximum(bound, 0)[rows]
        gaps.append(_gap(K[rows] @ coef, beta[rows], sign[rows], *limits, model.intercept_[pair]))
    return max(gaps)
