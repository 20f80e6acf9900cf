"""The linear algebra of machine learning, fitted fast on the CPU.

Every public name is reachable as ``fastla.NAME``, and its module is imported on first use.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_EXPORTS = {
    "_runtime.threads": ["get_num_threads", "num_threads", "set_num_threads"],
    "_warmup": ["warmup"],
    "decomposition": ["NMF", "PCA", "KernelPCA", "TruncatedSVD"],
    "discriminant_analysis": ["LinearDiscriminantAnalysis"],
    "embeddings": ["AnalogyResult", "WordVectors"],
    "linalg": ["condition_number", "gram", "lstsq", "matmul", "svd"],
    "linear_model": [
        "ElasticNet",
        "ElasticNetCV",
        "Lasso",
        "LassoCV",
        "LinearRegression",
        "LogisticRegression",
        "Ridge",
        "RidgeCV",
        "enet_path",
        "lasso_path",
    ],
    "neighbors": ["NearestNeighbors"],
    "neural_network": ["MLPClassifier", "MLPRegressor"],
    "nn": [
        "SGD",
        "Adam",
        "Linear",
        "MultiHeadAttention",
        "attention",
        "attention_backward",
        "linear",
        "linear_backward",
    ],
    "pairwise": [
        "MercerResult",
        "check_mercer",
        "cosine_similarity",
        "euclidean_distances",
        "laplacian_kernel",
        "linear_kernel",
        "pairwise_kernels",
        "polynomial_kernel",
        "rbf_kernel",
        "sigmoid_kernel",
        "top_k",
    ],
    "recommend": [
        "ALS",
        "ImplicitALS",
        "holdout_split",
        "map_at_k",
        "ndcg_at_k",
        "precision_at_k",
        "ranking_metrics",
        "recall_at_k",
    ],
    "svm": ["SVC", "SVCCV", "SVR", "OneClassSVM", "svc_path"],
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
_MODULES = ["kernels", *(module for module in _EXPORTS if not module.startswith("_"))]
_EXTRAS = ["plot"]  # left out of `dir`, so that tools which read every attribute need no optional package

__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name in _MODULES or name in _EXTRAS:
        return import_module(f"{__name__}.{name}")
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES, "__version__"])
