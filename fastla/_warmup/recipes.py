"""For each public name, calls that between them reach its kernels. A recipe yields the results of its calls."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse as sp

import fastla
from fastla._solvers.products import gram_matrix
from fastla.kernels.gram import partial_grams
from fastla.kernels.matmul import multiply_batch, multiply_small

Results = Iterator[Any]
Recipe = Callable[[str, "Sample"], Results]
RECIPES: dict[str, Recipe] = {}


class Sample:
    """Inputs of one dtype, large enough to take the paths that large inputs take."""

    def __init__(self, dtype: np.dtype, sparse: bool, rows: int = 4200, columns: int = 64) -> None:
        self.dtype, self.sparse, self.rng = dtype, sparse, np.random.default_rng(0)
        self.X = self.rng.random((rows, columns), dtype) / np.sqrt(np.arange(1, columns + 1), dtype=dtype)
        self.y = self.X[:, 0] - self.X[:, 1] + self.rng.random(rows, dtype) / 8
        self.labels = np.digitize(self.y, [0.0, 0.4])
        self.zeros = self.X * (self.rng.random(self.X.shape) < 0.05)  # dense, but sparse enough to be compressed

    def matrices(self) -> list[Any]:
        return [np.asfortranarray(self.X), self.zeros, *([sp.csr_array(self.zeros)] if self.sparse else [])]

    def problems(self, y: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
        """Tall, small and wide ones in each storage."""
        for X in self.matrices():
            yield X, y
            yield X[:90], y[:90]
            yield X[:1500].T, y[: X.shape[1]]

    def spectra(self) -> list[Any]:
        """Those that take the other routes to a few singular vectors: of low rank, nearly square, and very wide."""
        wide = self.rng.random((24, 1 << 17), self.dtype) ** 4
        wide[wide < 0.6] = 0
        dense = [self.normal(1500, 3) @ self.normal(3, 1200), self.normal(400, 300), wide]
        return [*dense, *([sp.csr_array(wide), sp.csr_array(self.zeros.reshape(420, -1))] if self.sparse else [])]

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, self.dtype)


def _recipe(*names: str) -> Callable[[Recipe], Recipe]:
    def register(recipe: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(names, recipe))
        return recipe

    return register


def _used(model: Any, X: Any) -> Results:
    """Apply a fitted model to many rows and to one."""
    for method in ("predict", "decision_function", "predict_proba", "transform"):
        if hasattr(model, method):
            yield from map(getattr(model, method), (X, X[:1]))


def other_products() -> Results:
    """Every routine of a product, in each dtype in which one has been taken: other sizes of input pick the others."""
    taken = {signature[2].dtype.name for kernel in (multiply_batch, multiply_small) for signature in kernel.signatures}
    for dtype in sorted(taken):
        tall = np.ones((4200, 4), dtype)
        yield fastla.matmul(tall, tall[:4]), fastla.matmul(tall, tall[0]), fastla.matmul(tall.ravel(), tall.ravel())
    for _, rows, *_, scratch in partial_grams.signatures:
        yield gram_matrix(np.ones((4200, 4), rows[0].dtype.name), np.empty((4, 4)), dtype=np.dtype(scratch.dtype.name))


@_recipe("matmul")
def _matmul(name: str, s: Sample) -> Results:
    yield from (fastla.matmul(a, b) for a, b in ((s.X, s.X[:99].T), (s.X.T, s.X), (s.X, s.X[0]), (s.X, s.X[:3].T)))


@_recipe("gram")
def _gram(name: str, s: Sample) -> Results:
    yield from (fastla.gram(s.X), fastla.gram(s.X[:99]), fastla.gram(s.X, center=True), fastla.gram(s.X[:, :3]))
    yield fastla.gram(s.X.reshape(-1, 2))


def _nearly_dependent(s: Sample) -> np.ndarray:
    return s.X[:, :1] + s.X[:, 1:] * np.finfo(s.dtype).eps ** 0.6


@_recipe("lstsq", "condition_number")
def _least_squares(name: str, s: Sample) -> Results:
    for X, y in [*s.problems(s.y), (_nearly_dependent(s), s.y)]:
        yield fastla.lstsq(X, y) if name == "lstsq" else fastla.condition_number(X)


@_recipe("svd")
def _svd(name: str, s: Sample) -> Results:
    for X in [*s.matrices(), *s.spectra(), s.X[:, :4]]:
        yield fastla.svd(X, 2)


@_recipe("linear_kernel", "polynomial_kernel", "sigmoid_kernel", "rbf_kernel", "laplacian_kernel")
@_recipe("cosine_similarity", "euclidean_distances")
def _pairwise(name: str, s: Sample) -> Results:
    for X in s.matrices():
        yield getattr(fastla, name)(X, X[:99])
        yield getattr(fastla, name)(X[:300])
    if s.sparse:  # rows that seldom overlap
        yield getattr(fastla, name)(sp.eye_array(600, dtype=s.dtype, format="csr"))


@_recipe("pairwise_kernels", "check_mercer")
def _kernel_matrices(name: str, s: Sample) -> Results:
    yield from _pairwise("linear_kernel", s)
    yield from _pairwise("rbf_kernel", s)


@_recipe("top_k")
def _top_k(name: str, s: Sample) -> Results:
    yield from (fastla.top_k(queries, s.X, 5, metric="cosine") for queries in (s.X[:300], s.X[:1]))
    yield fastla.top_k(s.X[:300], np.asfortranarray(s.X), 5)


@_recipe("WordVectors")
def _word_vectors(name: str, s: Sample) -> Results:
    words = fastla.WordVectors(map(str, range(len(s.X))), s.X)
    yield words.most_similar(["0", "1"], ["2"]), words.similarity("0", "1")
    yield from _top_k(name, s)


@_recipe("attention", "attention_backward", "MultiHeadAttention")
def _attention(name: str, s: Sample) -> Results:
    q, k = s.normal(2, 200, 32), s.normal(2, len(s.X), 32)
    yield fastla.attention(q[:, :1], k, k)
    yield fastla.attention(q, k, k, return_weights=True)
    if name != "attention":
        yield fastla.attention_backward(q, q, k, k)
    if name == "MultiHeadAttention":
        yield from _layers(name, s)


@_recipe("linear", "linear_backward", "Linear")
def _layers(name: str, s: Sample) -> Results:
    weight = s.normal(48, s.X.shape[1])
    yield from (
        fastla.linear(x, w, activation="relu") for x, w in ((s.X, weight), (s.X[:1], weight), (s.X, weight[:1]))
    )
    yield fastla.linear_backward(s.normal(len(s.X), 48), s.X, weight, activation="relu")
    yield fastla.Linear(s.X.shape[1], 48, dtype=s.dtype, random_state=0).freeze()(s.X)


@_recipe("SGD", "Adam")
def _optimizers(name: str, s: Sample) -> Results:
    parameter = s.X.copy()
    getattr(fastla, name)([parameter], lr=0.1).step([s.zeros])
    yield parameter


@_recipe("kernels")
def _public_kernels(name: str, s: Sample) -> Results:
    kernels, x = fastla.kernels, s.X[:99, :8]
    gram = kernels.gram_matrix(x)
    yield kernels.matrix_product(x, gram), kernels.rbf_block(x, x, 1.0), kernels.cholesky_solve(gram, x[0])
    yield kernels.descent_epoch(gram, x[0], x[1].copy(), 0.1, 0.1)


@_recipe("SVC", "SVR", "OneClassSVM", "SVCCV", "svc_path")
def _svm(name: str, s: Sample) -> Results:
    name, y = "SVCCV" if name == "svc_path" else name, s.y if name == "SVR" else s.labels

    def model(**options: Any) -> Any:
        search = {"Cs": 2, "cv": 2} if name == "SVCCV" else {}
        return getattr(fastla, name)(tol=0.01, **search, **options)

    for X in s.matrices():
        for rows in (90, 2000):
            yield from _used(model().fit(X[:rows], y[:rows]), X)
        yield from _used(model(kernel="linear").fit(X[:90], y[:90]), X)
        if name == "SVC":
            yield from _used(model(probability=True, random_state=0).fit(X[:1500], y[:1500]), X)
    if name != "SVCCV":
        K = fastla.rbf_kernel(s.X[:90])
        yield from _used(model(kernel="precomputed").fit(K, y[:90]), K)


@_recipe("LinearRegression", "Ridge", "RidgeCV")
def _regressors(name: str, s: Sample) -> Results:
    for X, y in [*s.problems(s.y), (_nearly_dependent(s), s.y), (s.X, s.zeros[:, :20])]:
        yield from _used(getattr(fastla, name)().fit(X, y), X)


@_recipe("Lasso", "ElasticNet", "LassoCV", "ElasticNetCV", "lasso_path", "enet_path")
def _elastic_nets(name: str, s: Sample) -> Results:
    for X, y in s.problems(s.y):
        if name.endswith("_path"):
            yield getattr(fastla, name)(X, y, alphas=4, eps=0.03)
            yield getattr(fastla, name)(X, np.c_[y, y * y], alphas=2, eps=0.3)
        else:
            options = {"alphas": 4, "eps": 0.03, "cv": 2} if name.endswith("CV") else {"alpha": 1e-4}
            yield from _used(getattr(fastla, name)(**options).fit(X, y), X)


@_recipe("LogisticRegression")
def _logistic(name: str, s: Sample) -> Results:
    for X, y in [*s.problems(s.labels), (s.X[:90, :3], s.labels[:90])]:
        yield from _used(fastla.LogisticRegression().fit(X, y), X)
        yield from _used(fastla.LogisticRegression().fit(X, y > 0), X)
    if s.sparse:  # too many columns for a Hessian
        yield fastla.LogisticRegression(C=1e3, l1_ratio=1).fit(sp.csr_array(s.zeros[:2000].T), s.y[:64] > 0.2).coef_


@_recipe("LinearDiscriminantAnalysis")
def _discriminant(name: str, s: Sample) -> Results:
    for X, y in s.problems(s.labels):
        if not sp.issparse(X):
            yield from _used(fastla.LinearDiscriminantAnalysis().fit(X, y), X)


@_recipe("PCA", "TruncatedSVD")
def _components(name: str, s: Sample) -> Results:
    for X in [X for X, _ in s.problems(s.y)] + s.spectra():
        yield from _used(getattr(fastla, name)(2, random_state=0).fit(X), X)
    for X in s.X, s.X[:1500].T:
        yield from _used(getattr(fastla, name)(min(X.shape), random_state=0).fit(X), X)


@_recipe("KernelPCA")
def _kernel_pca(name: str, s: Sample) -> Results:
    for X in s.matrices():
        for rows, kernel in (90, "linear"), (90, "rbf"), (1500, "rbf"):
            yield from _used(fastla.KernelPCA(2, kernel=kernel, random_state=0).fit(X[:rows]), X)


@_recipe("NMF")
def _nmf(name: str, s: Sample) -> Results:
    for X in s.matrices():
        for options in {}, {"solver": "mu"}, {"solver": "mu", "beta_loss": "kullback-leibler"}:
            yield from _used(fastla.NMF(4, max_iter=10, random_state=0, **options).fit(X), X)
    for X in s.spectra()[1:]:
        yield fastla.NMF(2, max_iter=2, random_state=0).fit(abs(X)).components_


@_recipe("MLPClassifier", "MLPRegressor")
def _perceptrons(name: str, s: Sample) -> Results:
    for X in s.matrices():
        for solver in "adam", "lbfgs":
            model = getattr(fastla, name)(hidden_layer_sizes=(64,), solver=solver, max_iter=2, random_state=0)
            yield from _used(model.fit(X, s.y if name == "MLPRegressor" else s.labels), X)


@_recipe("NearestNeighbors")
def _neighbors(name: str, s: Sample) -> Results:
    for X in s.matrices():
        for metric in "euclidean", "cosine", "manhattan":
            model = fastla.NearestNeighbors(metric=metric).fit(X)
            yield model.kneighbors(X[:300]), model.kneighbors(X[:1]), model.radius_neighbors(X[:40], 0.2)
    model = fastla.NearestNeighbors().fit(X := s.X[:, :3])
    yield model.kneighbors(X[:300]), model.radius_neighbors(X[:40], 0.2)


@_recipe("ALS", "ImplicitALS")
def _recommenders(name: str, s: Sample) -> Results:
    pairs = np.unique(s.rng.integers([len(s.X) // 4, len(s.X) // 2], size=(8 * len(s.X), 2)), axis=0)
    ratings = s.rng.integers(1, 6, len(pairs)).astype(s.dtype)
    for solver, dtype in itertools.product(("cg", "cholesky"), sorted({"float32", s.dtype.name})):  # the default too
        model = getattr(fastla, name)(16, 0.1, max_iter=2, random_state=0, solver=solver, dtype=dtype)
        model.fit(pairs, ratings, **({"sample_weight": ratings} if (name, solver) == ("ALS", "cg") else {}))
        yield model.predict(pairs), model.recommend(pairs[:1, 0]), model.recommend(np.unique(pairs[:, 0]))
        yield model.similar_items(pairs[:99, 1]), model.recommend_for_history(pairs[:5, 1], ratings[:5])
        model.fold_in_users(pairs[:999], ratings[:999]).fold_in_items(pairs[:999], ratings[:999])
        yield model.user_factors_, model.item_factors_, model.recommend(np.unique(pairs[:, 0]))
