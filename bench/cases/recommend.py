"""Recommenders, on synthetic ratings."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

import fastla
from bench.case import Case, Measure
from bench.data import scaled

_ALPHA = _LAMBDA = 10.0
_SWEEPS = 10


class Ratings(NamedTuple):
    train: Any  # users x items
    pairs: np.ndarray  # held out
    values: np.ndarray


@functools.lru_cache(maxsize=1)
def ratings(scale: float) -> Ratings:
    return synthetic(scaled(60_000, scale), scaled(20_000, scale), scaled(5_100_000, scale))


def synthetic(m: int, n: int, draws: int) -> Ratings:
    """Users of log-normal activity rate items of popularity 1 / (rank + 30); ratings have rank 10, plus noise."""
    rng = np.random.default_rng(0)
    activity, popularity = rng.lognormal(size=m), 1 / (np.arange(n) + 30)
    users = np.repeat(np.arange(m), rng.multinomial(draws, activity / activity.sum()))
    items = rng.permutation(n)[rng.choice(n, draws, p=popularity / popularity.sum())]
    keys = np.sort(users * n + items)
    users, items = np.divmod(keys[np.diff(keys, prepend=-1) > 0], n)
    p, q = rng.standard_normal((m, 10), np.float32), rng.standard_normal((n, 10), np.float32)
    values = 3.5 + 0.3 * np.einsum("ij,ij->i", p[users], q[items]) + 0.5 * rng.standard_normal(len(users), np.float32)
    kept = rng.random(len(users)) < 0.95
    train = sparse.csr_matrix((values[kept], (users[kept], items[kept])), shape=(m, n))
    return Ratings(train, np.column_stack([users, items])[~kept], values[~kept])


def _clicks(scale: float) -> Any:
    return (ratings(scale).train != 0).astype(np.float32)


def _implicit_loss(clicks: Any, factors: Any) -> float:
    p, q = (np.asarray(side, np.float64) for side in factors)
    total = np.vdot(p.T @ p, q.T @ q) + _LAMBDA * (np.vdot(p, p) + np.vdot(q, q))
    for row, items in enumerate(np.split(clicks.indices, clicks.indptr[1:-1])):
        scores = q[items] @ p[row]
        total += (_ALPHA * (1 - scores) ** 2 - scores**2).sum()
    return float(total)


def _ours_implicit(clicks: Any) -> Callable[[], Any]:
    from fastla.recommend import ImplicitALS

    def fit() -> Any:
        model = ImplicitALS(64, regularization=_LAMBDA, alpha=_ALPHA, max_iter=_SWEEPS, random_state=0).fit(clicks)
        return model.user_factors_, model.item_factors_

    return fit


def _implicit(clicks: Any) -> Callable[[], Any]:
    from implicit.cpu.als import AlternatingLeastSquares

    def fit() -> Any:
        with threadpool_limits(1, "blas"):  # as the library asks
            model = AlternatingLeastSquares(
                64, _LAMBDA, _ALPHA, iterations=_SWEEPS, num_threads=fastla.get_num_threads(), random_state=0
            )
            model.fit(clicks, show_progress=False)
        return model.user_factors, model.item_factors

    return fit


def _ours_explicit(data: Ratings) -> Callable[[], Any]:
    from fastla.recommend import ALS

    model = ALS(32, regularization=_LAMBDA, bias_regularization=_LAMBDA, max_iter=_SWEEPS, random_state=0)
    return lambda: model.fit(data.train).predict


def _cmfrec(data: Ratings) -> Callable[[], Any]:
    from cmfrec import CMF

    train, threads = data.train.tocoo(), fastla.get_num_threads()

    def fit() -> Any:
        options = {"finalize_chol": False, "precompute_for_predictions": False, "verbose": False, "nthreads": threads}
        model = CMF(k=32, lambda_=_LAMBDA, niter=_SWEEPS, use_cg=True, use_float=True, **options).fit(train)
        return lambda pairs: model.predict(pairs[:, 0], pairs[:, 1])

    return fit


def _rmse(data: Ratings, predict: Any) -> float:
    return float(np.sqrt(np.mean((predict(data.pairs) - data.values) ** 2)))


CASES = [
    Case(
        "als-implicit",
        "4.4 M clicks, 64 factors, 10 sweeps",
        _clicks,
        _ours_implicit,
        {"implicit": _implicit},
        Measure("loss", _implicit_loss, 0.005, relative=True),
        6,
    ),
    Case(
        "als-explicit",
        "4.4 M ratings, 32 factors and biases, 10 sweeps",
        ratings,
        _ours_explicit,
        {"cmfrec": _cmfrec},
        Measure("held-out RMSE", _rmse, 0.003),
        5,
    ),
]
