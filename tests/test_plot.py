import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.contour import ContourSet
from scipy import sparse
from sklearn import linear_model
from sklearn.exceptions import NotFittedError

import fastla
from fastla import plot

AWKWARD = ["$\\nonsense{$", "_hidden", "a $5 and a $6"]  # broken mathtext, and a label that legends skip


@pytest.fixture(autouse=True)
def figures():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def legend(ax):
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.get_legend().get_texts()]


def contours(ax):
    """The vertices of each level's lines."""
    sets = [artist for artist in ax.collections if isinstance(artist, ContourSet)]
    return {level: np.vstack(lines) for each in sets for level, lines in zip(each.levels, each.allsegs, strict=True)}


def test_explained_variance(rng):
    X = rng.normal(size=(80, 5)) * [5, 3, 2, 1, 1]
    shares = np.linalg.eigvalsh(np.cov(X.T))[::-1] / X.var(axis=0, ddof=1).sum()
    ax = pyplot.subplots()[1]
    assert plot.explained_variance(fastla.PCA(3).fit(X), ax=ax) is ax
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], shares[:3])
    np.testing.assert_allclose(ax.lines[0].get_xydata(), np.c_[[1, 2, 3], shares[:3].cumsum()])


def test_projection_puts_each_point_with_its_label(rng):
    Z, labels = rng.normal(size=(30, 3)), rng.choice(AWKWARD, 30)
    ax = plot.projection(Z, labels)
    assert legend(ax) == sorted(AWKWARD)
    for label, points in zip(legend(ax), ax.collections, strict=True):
        np.testing.assert_array_equal(points.get_offsets(), Z[labels == label, :2])
    assert len({tuple(points.get_facecolor()[0]) for points in ax.collections}) == 3


def test_projection_of_a_quantity_or_without_labels(rng):
    Z, values = rng.normal(size=(30, 2)), rng.normal(size=30)
    np.testing.assert_array_equal(plot.projection(Z, values).collections[0].get_array(), values)
    np.testing.assert_array_equal(plot.projection(Z).collections[0].get_offsets(), Z)


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array, lambda X: pd.DataFrame(X, columns=AWKWARD[:2])])
@pytest.mark.filterwarnings("error")
def test_svm_lines_lie_where_the_decision_function_says(rng, store):
    X = rng.normal(size=(80, 2)) * [1, 2]
    y = np.where(X[:, 0] + X[:, 1] ** 2 / 4 > 1, "in", "out")
    model = fastla.SVC(C=10).fit(store(X), y)
    ax = plot.svm_boundary(model, store(X), y, resolution=100)
    assert legend(ax) == ["in", "out", "support vector", "boundary", "margin"]
    assert sorted(contours(ax)) == [-1, 0, 1]
    for level, vertices in contours(ax).items():
        np.testing.assert_allclose(model.decision_function(store(vertices)), level, atol=0.02)
    np.testing.assert_array_equal(ax.collections[3].get_offsets(), X[model.support_])


def test_svm_regions_have_their_points_colour_when_a_class_is_not_shown(rng):
    y = np.arange(60) % 3
    X = 0.3 * rng.normal(size=(60, 2)) + np.array([[0, 0], [3, 0], [0, 3]])[y]
    ax = plot.svm_boundary(fastla.SVC().fit(X, y), X[y > 0], y[y > 0], resolution=40)
    mesh, corners = ax.collections[0], ax.collections[0].get_coordinates()
    for points in ax.collections[2:4]:
        x, height = points.get_offsets().mean(axis=0)
        cell = mesh.get_array()[np.searchsorted(corners[:, 0, 1], height) - 1, np.searchsorted(corners[0, :, 0], x) - 1]
        np.testing.assert_allclose(mesh.to_rgba(cell)[:3], points.get_facecolor()[0, :3])
    assert not contours(ax)


def test_one_class_svm_has_a_boundary_and_no_margin(rng):
    X = rng.normal(size=(60, 2))
    assert list(contours(plot.svm_boundary(fastla.OneClassSVM().fit(X), X, resolution=30))) == [0]


@pytest.mark.parametrize("alphas", [8, [1, 0.1, 0.01]])
@pytest.mark.parametrize("ratio", [None, 0.5, [0.2, 1.0]])
def test_regularization_path(rng, ratio, alphas):
    X, weights = rng.normal(size=(60, 3)) + 5, rng.uniform(1, 3, 60)
    y = X @ [3, -2, 1] + rng.normal(size=60)
    options = {"alphas": alphas, "cv": 3, "tol": 1e-10}
    model = fastla.LassoCV(**options) if ratio is None else fastla.ElasticNetCV(l1_ratio=ratio, **options)
    model.fit(X, y, weights)
    top, bottom = plot.regularization_path(model, X, y, sample_weight=weights, feature_names=AWKWARD)
    assert legend(top) == AWKWARD
    grid, errors = bottom.lines[0].get_data()
    assert grid[errors.argmin()] == model.alpha_ == bottom.lines[1].get_xdata()[0]
    for i, alpha in enumerate(grid):
        exact = linear_model.ElasticNet(alpha, l1_ratio=getattr(model, "l1_ratio_", 1), tol=1e-12).fit(X, y, weights)
        np.testing.assert_allclose([line.get_ydata()[i] for line in top.lines[:3]], exact.coef_, atol=1e-4)


def test_attention_weights(rng):
    weights = rng.dirichlet(np.ones(120), size=(1, 1, 3))
    ax = plot.attention_weights(weights, AWKWARD, range(1000, 1120))
    ax.figure.canvas.draw()
    np.testing.assert_array_equal(ax.images[0].get_array(), weights[0, 0])
    assert [text.get_text() for text in ax.get_yticklabels()] == AWKWARD
    assert (
        [int(text.get_text()) - 1000 for text in ax.get_xticklabels()] == list(ax.get_xticks()) == [*range(0, 120, 3)]
    )


def test_bad_input_is_refused_before_a_figure_opens(rng):
    X, y = rng.normal(size=(30, 2)), np.arange(30) % 2
    svc, lasso = fastla.SVC().fit(X, y), fastla.LassoCV(alphas=3, cv=2).fit(X, y)
    for message, call, *arguments in [
        ("fitted PCA", plot.explained_variance, svc),
        ("two columns", plot.projection, X[:, :1]),
        ("NaN", plot.projection, X * np.nan),
        (r"labels must have shape \(30,\)", plot.projection, X, y[1:]),
        ("none missing", plot.projection, X, ["a", None] * 15),
        ("at most 20", plot.projection, X, np.arange(30).astype(str)),
        ("fitted SVC", plot.svm_boundary, fastla.SVR().fit(X, y), X),
        ("two features", plot.svm_boundary, svc, np.c_[X, X]),
        ("the model's classes", plot.svm_boundary, svc, X, y + 1),
        ("kernel with a name", plot.svm_boundary, fastla.SVC(kernel="precomputed").fit(X @ X.T, y), X),
        ("at most 2,000", lambda: plot.svm_boundary(svc, X, resolution=10**6)),
        ("fitted LassoCV", plot.regularization_path, svc, X, y),
        ("2 features", plot.regularization_path, lasso, X[:, :1], y),
        ("one head", plot.attention_weights, np.ones((2, 3, 3))),
        ("negative", plot.attention_weights, -np.ones((3, 3))),
        ("queries must have shape", plot.attention_weights, np.ones((3, 3)), ["a"]),
    ]:
        with pytest.raises(ValueError, match=message):
            call(*arguments)
    with pytest.raises(NotFittedError):
        plot.explained_variance(fastla.PCA())
    assert not pyplot.get_fignums()
