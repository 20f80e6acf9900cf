"""Every function of `fastla.linalg` and `fastla.pairwise`, and the regularisation paths."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import lsqr, svds
from sklearn import linear_model
from sklearn.metrics import pairwise
from sklearn.svm import SVC
from sklearn.utils.extmath import randomized_svd

import fastla
from bench.call import DENSE, SPARSE, Call, Sample, function
from bench.case import Measure

_KERNELS = "linear_kernel", "polynomial_kernel", "sigmoid_kernel", "rbf_kernel", "laplacian_kernel"
_DISTANCES = "cosine_similarity", "euclidean_distances"
_SQUARE: dict[str, Any] = {"share": 0.03, "power": 2, "memory_power": 2}
_CS = 0.3, 1, 3


def _ours(name: str, *args: Any, **params: Any) -> Any:
    return getattr(fastla, name)(*args, **params)


def _product(label: str, arguments: Callable[[Sample], tuple[Any, ...]]) -> Call:
    return function(label, partial(_ours, "matmul"), {"NumPy": np.matmul}, arguments, layouts=DENSE)


def _stacks(s: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Matrices of ten rows and up to 24 columns, each with its own transpose."""
    stack = s.X[: len(s.X) // 10 * 10, :24].reshape(len(s.X) // 10, 10, -1).copy(s.setting.layout)
    return stack, stack.mT.copy()


def _centred_gram(X: np.ndarray, weights: np.ndarray) -> np.ndarray:
    rows = (X - weights @ X / weights.sum()) * np.sqrt(weights)[:, None]
    return rows.T @ rows


def _pairwise(name: str) -> list[Call]:
    entrants = partial(_ours, name), {"scikit-learn": getattr(pairwise, name)}
    share = 0.03 if name == "laplacian_kernel" else 0.1
    return [
        function(name, *entrants, lambda s: (s.X, s.few), share=share),
        function(f"{name}-self", *entrants, lambda s: (s.X,), **_SQUARE),
    ]


def _top_k(metric: str) -> Call:
    score = {"dot": lambda a, b: a @ b.T, "cosine": pairwise.cosine_similarity}.get(metric)

    def twin(queries: np.ndarray, corpus: np.ndarray) -> np.ndarray:
        costs = -score(queries, corpus) if score else pairwise.euclidean_distances(queries, corpus)
        best = np.take_along_axis(costs, np.argpartition(costs, 10)[:, :10], 1)
        return np.sort(best) * (-1 if score else 1)

    def ours(queries: np.ndarray, corpus: np.ndarray) -> np.ndarray:
        return fastla.top_k(queries, corpus, 10, metric=metric)[0]

    return function(f"top_k-{metric}", ours, {"NumPy": twin}, lambda s: (s.few + 0.1, s.X), layouts=DENSE, share=0.2)


def _residual(s: Sample, x: np.ndarray) -> float:
    return float(np.linalg.norm(s.X @ x.astype(np.float64) - s.y) / np.linalg.norm(s.y))


def _lstsq(label: str, layouts: tuple[str, ...], **peers: Callable[..., Any]) -> Call:
    def entrant(solve: Callable[..., Any]) -> Callable[[Sample], Callable[[], Any]]:
        return lambda s: lambda: solve(s.X, s.y)[0]

    twins = {name: entrant(peer) for name, peer in peers.items()}
    return Call(label, entrant(partial(_ours, "lstsq")), twins, Measure("residual", _residual, 1e-4), layouts)


def _path(name: str) -> Call:
    def entrant(module: Any) -> Callable[[Sample], Callable[[], Any]]:
        def call(s: Sample) -> Any:
            with warnings.catch_warnings(action="ignore"):
                return getattr(module, name)(s.X, s.y, alphas=20, eps=0.03)

        return lambda s: partial(call, s)

    def objective(s: Sample, path: Any) -> float:
        ratio, coefs = 1 if name == "lasso_path" else 0.5, path[1].astype(np.float64)
        penalty = path[0] * (2 * ratio * np.abs(coefs) + (1 - ratio) * coefs**2).sum(axis=0)
        return float(np.mean(np.mean((s.y[:, None] - s.X @ coefs) ** 2, axis=0) + penalty))

    return Call(name, entrant(fastla), {"scikit-learn": entrant(linear_model)}, Measure("objective", objective, 2e-4))


def _mercer_input(s: Sample) -> tuple[np.ndarray]:
    return (pairwise.sigmoid_kernel(s.X[: s.X.shape[0] // 2], coef0=-1),)


CALLS = [
    _product("matmul", lambda s: (s.X, s.normal(s.X.shape[1], 61))),
    _product("matmul-vector", lambda s: (s.X, s.normal(s.X.shape[1]))),
    _product("matmul-transposed", lambda s: (s.X.T, s.normal(s.X.shape[0], 13))),
    _product("matmul-stacks", _stacks),
    function("gram", partial(_ours, "gram"), {"NumPy": lambda X: X.T @ X}, lambda s: (s.X,), layouts=DENSE),
    function(
        "gram-centred",
        partial(_ours, "gram", center=True),
        {"NumPy": _centred_gram},
        lambda s: (s.X, np.abs(s.y)),
        layouts=DENSE,
    ),
    _lstsq("lstsq", DENSE, NumPy=np.linalg.lstsq, SciPy=partial(linalg.lstsq, lapack_driver="gelsy")),
    _lstsq("lstsq-sparse", SPARSE, SciPy=lambda X, y: lsqr(X, y, atol=1e-8, btol=1e-8)),
    function(
        "svd",
        lambda X: fastla.svd(X)[1],
        {"NumPy": lambda X: np.linalg.svd(X, full_matrices=False)[1]},
        lambda s: (s.X,),
        layouts=DENSE,
        share=0.2,
    ),
    function(
        "svd-top",
        lambda X: fastla.svd(X, 3)[1],
        {
            "SciPy": lambda X: np.sort(svds(X, 3, random_state=0)[1])[::-1],
            "scikit-learn": lambda X: randomized_svd(X, 3, random_state=0)[1],
        },
        lambda s: (s.X,),
        1e-3,
    ),
    function(
        "condition_number",
        partial(_ours, "condition_number"),
        {"NumPy": np.linalg.cond},
        lambda s: (s.X,),
        layouts=DENSE,
        share=0.2,
    ),
    *(call for name in (*_KERNELS, *_DISTANCES) for call in _pairwise(name)),
    function(
        "pairwise_kernels",
        partial(_ours, "pairwise_kernels", metric="rbf"),
        {"scikit-learn": partial(pairwise.pairwise_kernels, metric="rbf")},
        lambda s: (s.X, s.few),
        share=0.1,
    ),
    function(
        "check_mercer",
        lambda K: fastla.check_mercer(K).min_eigenvalue,
        {"NumPy": lambda K: np.linalg.eigvalsh(K)[0] if np.allclose(K, K.T, atol=1e-5) else np.nan},
        _mercer_input,
        layouts=("C",),
        share=0.03,
        power=3,
        memory_power=2,
    ),
    *map(_top_k, ("cosine", "dot", "euclidean")),
    *map(_path, ("lasso_path", "enet_path")),
    Call(
        "svc_path",
        lambda s: partial(fastla.svc_path, s.X, s.binary, _CS),
        {"scikit-learn": lambda s: lambda: [SVC(C=C).fit(s.X, s.binary) for C in _CS]},
        Measure("accuracy", lambda s, models: models[-1].score(s.few, s.binary[: s.few.shape[0]]), 0.021, True),
        **_SQUARE,
    ),
]
