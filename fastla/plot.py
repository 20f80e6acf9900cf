"""Pictures of fitted models, drawn with Matplotlib (the ``plot`` extra).

Each function draws on the axes that it is given, or in a new figure, and returns the axes. None shows or saves it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from fastla._checks import as_count, as_floats, as_matrix, is_sparse, require_finite
from fastla.linear_model import ElasticNet

try:
    from matplotlib import colormaps, pyplot
    from matplotlib.axes import Axes
    from matplotlib.colors import ListedColormap
    from matplotlib.ticker import MaxNLocator, PercentFormatter
except ImportError as error:
    raise ImportError("fastla.plot needs Matplotlib: install fastla with its 'plot' extra.") from error

__all__ = ["attention_weights", "explained_variance", "projection", "regularization_path", "svm_boundary"]

_MOST_CLASSES = 20  # that have a colour and a line of the legend each
_MOST_NAMES = 10  # of features in a path's legend
_MOST_TICKS = 50


def explained_variance(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw each component's share of the variance, and their running total.

    Parameters
    ----------
    model : PCA, TruncatedSVD or LinearDiscriminantAnalysis
        Fitted.
    ax : Axes, optional
    """
    _require(model, "explained_variance_ratio_", "PCA, TruncatedSVD or LinearDiscriminantAnalysis")
    shares, ax = model.explained_variance_ratio_, _axes(ax)
    numbers = np.arange(1, len(shares) + 1)
    ax.bar(numbers, shares, label="each")
    ax.plot(numbers, np.cumsum(shares), ".-", color="C1", label="total")
    ax.set(xlabel="component", ylabel="variance explained", xlim=(0.4, len(shares) + 0.6), ylim=(0, 1.02))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend()
    return ax


def projection(Z: ArrayLike, labels: ArrayLike | None = None, *, ax: Axes | None = None) -> Axes:
    """Scatter the first two columns of Z, coloured by label.

    Parameters
    ----------
    Z : array-like of shape (n_samples, n_components)
        What a ``transform`` returned, with two columns or more.
    labels : array-like of shape (n_samples,), optional
        Up to 20 distinct values get a legend. More must be numbers, and get a colour bar.
    ax : Axes, optional
    """
    points = as_matrix(Z, "Z")[:, :2]
    if points.shape[1] < 2:
        raise ValueError("Z must have at least two columns; got one.")
    require_finite(points, "Z")
    groups, ax = _groups(labels, len(points), "labels"), _axes(ax)
    _legend(ax, _scatter(ax, points, groups))
    ax.set(xlabel="component 1", ylabel="component 2")
    return ax


def svm_boundary(
    model: Any, X: Any, y: ArrayLike | None = None, *, resolution: int = 300, ax: Axes | None = None
) -> Axes:
    """Draw the regions of a classifier of two features, with its margins and support vectors.

    The margins, where the decision function is -1 and 1, are drawn for two classes only.

    Parameters
    ----------
    model : SVC, SVCCV or OneClassSVM
        Fitted on two features, with a kernel that has a name.
    X : {array-like, sparse matrix} of shape (n_samples, 2)
        The points to show.
    y : array-like of shape (n_samples,), optional
        Their classes; by default those that the model predicts.
    resolution : int, default=300
        The grid's points along each axis, at most 2,000.
    ax : Axes, optional
    """
    _require(model, "decision_function", "SVC, SVCCV or OneClassSVM")
    _require(model, "support_vectors_", "SVC, SVCCV or OneClassSVM")
    if model.kernel == "precomputed" or callable(model.kernel):
        raise ValueError("model must have a kernel with a name, since no other keeps its support vectors.")
    if model.n_features_in_ != 2 or np.shape(X)[1:] != (2,):
        raise ValueError(f"model and X must have two features; got {model.n_features_in_} and shape {np.shape(X)}.")
    if as_count(resolution, "resolution", 2) > 2000:
        raise ValueError(f"resolution must be at most 2,000; got {resolution}.")
    predicted = model.predict(X)  # also checks the values and the columns' names
    points, supports = (as_floats(a.toarray() if is_sparse(a) else a, "X") for a in (X, model.support_vectors_))
    classes = np.asarray(getattr(model, "classes_", [-1, 1]))
    shown = _vector(predicted if y is None else y, len(points), "y")
    if len(classes) > _MOST_CLASSES or not np.isin(shown, classes).all():
        raise ValueError(f"y must hold only the model's classes, and there may be at most {_MOST_CLASSES}.")

    both = np.vstack([points, supports]).astype(float)
    border = 0.08 * np.where(np.ptp(both, axis=0) > 0, np.ptp(both, axis=0), 1)
    xs, ys = np.linspace(both.min(axis=0) - border, both.max(axis=0) + border, resolution).T
    grid: Any = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
    names = getattr(model, "feature_names_in_", ["feature 1", "feature 2"])
    if hasattr(model, "feature_names_in_") and hasattr(X, "columns"):
        grid = type(X)(dict(zip(names, grid.T, strict=True)))
    regions = np.searchsorted(classes, model.predict(grid)).reshape(resolution, resolution)

    ax, colours = _axes(ax), ListedColormap(_colours(len(classes)))
    ax.pcolormesh(xs, ys, regions, cmap=colours, vmin=-0.5, vmax=len(classes) - 0.5, alpha=0.15, rasterized=True)
    entries = _scatter(ax, points, (classes, np.searchsorted(classes, shown)))
    rings = ax.scatter(supports[:, 0], supports[:, 1], s=60, facecolors="none", edgecolors="k", linewidths=0.6)
    entries.append((rings, "support vector"))
    if len(classes) == 2:
        values = model.decision_function(grid).reshape(regions.shape)
        lines = [("boundary", [0], "solid"), ("margin", [-1, 1], "dashed")]
        for name, levels, style in lines if hasattr(model, "classes_") else lines[:1]:
            contours = ax.contour(xs, ys, values, levels, colors="k", linestyles=style, linewidths=1)
            entries.append((contours.legend_elements()[0][0], name))
    ax.set_xlabel(names[0], parse_math=False)
    ax.set_ylabel(names[1], parse_math=False)
    _legend(ax, entries)
    return ax


def regularization_path(
    model: Any,
    X: Any,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    feature_names: Sequence[Any] | None = None,
    axes: Sequence[Axes] | None = None,
) -> tuple[Axes, Axes]:
    """Draw the coefficients along a model's alphas, and below them the cross-validated error.

    Parameters
    ----------
    model : LassoCV or ElasticNetCV
        Fitted, and left unchanged. Of several values of ``l1_ratio``, the chosen one is drawn.
    X, y, sample_weight
        What it was fitted on. The model does not keep the coefficients of its path, so they are fitted again.
    feature_names : sequence of length n_features, optional
        For the legend, which names the ten largest of the chosen coefficients. By default a data frame's columns.
    axes : pair of Axes, optional

    Returns
    -------
    coefficients, errors : Axes
        The band around the error is one standard error over the folds.
    """
    _require(model, "mse_path_", "LassoCV or ElasticNetCV")
    count = model.n_features_in_
    if np.shape(X)[1:] != (count,):
        raise ValueError(f"X must have the model's {count} features; got shape {np.shape(X)}.")
    default = getattr(model, "feature_names_in_", [f"x{j}" for j in range(count)])
    names = _vector(default if feature_names is None else feature_names, count, "feature_names")
    if axes is not None and np.shape(axes) != (2,):  # type: ignore[arg-type]
        raise ValueError("axes must be a pair: one for the coefficients and one for the error.")
    ratios, ratio = np.ravel(getattr(model, "l1_ratio", 1.0)), getattr(model, "l1_ratio_", 1.0)
    grids, chosen = np.atleast_2d(model.alphas_), int(np.argmax(ratios == ratio))
    alphas = grids[chosen if len(grids) > 1 else 0]
    errors = model.mse_path_.reshape(len(ratios), len(alphas), -1)[chosen]
    shared = "fit_intercept", "positive", "penalty_weights", "max_iter", "tol"
    net = ElasticNet(l1_ratio=ratio, warm_start=True, **{k: v for k, v in model.get_params().items() if k in shared})
    coefs = np.array([net.set_params(alpha=alpha).fit(X, y, sample_weight).coef_.copy() for alpha in alphas])

    top, bottom = pyplot.subplots(2, sharex=True, figsize=(7, 6), layout="constrained")[1] if axes is None else axes
    named = np.argsort(-np.abs(model.coef_), kind="stable")[: min(_MOST_NAMES, np.count_nonzero(model.coef_))]
    top.plot(alphas, coefs[:, np.setdiff1d(np.flatnonzero(coefs.any(axis=0)), named)], color="0.8", linewidth=0.7)
    _legend(top, [(top.plot(alphas, coefs[:, j], color=f"C{i}")[0], names[j]) for i, j in enumerate(named)])
    mean, spread = errors.mean(axis=1), errors.std(axis=1) / max(errors.shape[1] - 1, 1) ** 0.5
    bottom.plot(alphas, mean)
    bottom.fill_between(alphas, mean - spread, mean + spread, alpha=0.25)
    for ax, label in (top, "coefficient"), (bottom, "cross-validated squared error"):
        line = ax.axvline(model.alpha_, color="k", linestyle="dashed", linewidth=1)
        ax.set(xscale="log" if alphas.min() > 0 else "linear", ylabel=label)
    bottom.set_xlabel("alpha")
    _legend(bottom, [(line, f"alpha = {model.alpha_:.3g}")])
    return top, bottom


def attention_weights(
    weights: ArrayLike,
    queries: Sequence[Any] | None = None,
    keys: Sequence[Any] | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw how much each query attends to each key.

    Parameters
    ----------
    weights : array-like of shape (n_queries, n_keys)
        One head of what ``attention(..., return_weights=True)`` returns. Leading axes of length 1 are dropped.
    queries, keys : sequence, optional
        The tokens. Of more than 50, evenly spaced ones are written.
    ax : Axes, optional
    """
    values = as_floats(weights, "weights")
    if values.ndim < 2 or not values.size or values.size != values.shape[-2] * values.shape[-1]:
        raise ValueError(f"weights must be one head's queries x keys, such as weights[0, 0]; got shape {values.shape}.")
    values = values.reshape(values.shape[-2:])
    require_finite(values, "weights")
    if values.min() < 0:
        raise ValueError(f"weights must not be negative; got {values.min()}.")
    sides: Any = zip((queries, keys), values.shape, ("queries", "keys"), strict=True)
    tokens = [None if given is None else _vector(given, count, name) for given, count, name in sides]
    ax = _axes(ax)
    ax.figure.colorbar(ax.imshow(values, vmin=0, vmax=values.max() or 1, aspect="auto"), ax=ax, label="weight")
    for axis, words, rotation in zip((ax.yaxis, ax.xaxis), tokens, (0, 90), strict=True):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if words is not None:
            places = np.arange(0, len(words), -(-len(words) // _MOST_TICKS))
            axis.set_ticks(places, [str(word) for word in words[places]], rotation=rotation, parse_math=False)
    ax.set(xlabel="key", ylabel="query")
    return ax


def _axes(ax: Axes | None) -> Axes:
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def _require(model: Any, attribute: str, kinds: str) -> None:
    if hasattr(model, "fit"):
        check_is_fitted(model)
    if not hasattr(model, attribute):
        raise ValueError(f"model must be a fitted {kinds}; got {type(model).__name__}.")


def _vector(values: Any, count: int, name: str) -> np.ndarray:
    vector = np.asarray(values)
    if vector.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},); got {vector.shape}.")
    return vector


def _groups(labels: Any, count: int, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """The distinct labels, and each point's place among them."""
    if labels is None:
        return None
    values = _vector(labels, count, name)
    try:
        classes, codes = np.unique(values, return_inverse=True)
    except TypeError as error:
        raise ValueError(f"{name} must be all numbers or all text, with none missing.") from error
    if len(classes) > _MOST_CLASSES:
        if classes.dtype.kind not in "iuf":
            raise ValueError(f"{name} must be numbers, or have at most {_MOST_CLASSES} values; got {len(classes)}.")
        require_finite(classes, name)
    return classes, codes


def _colours(count: int) -> list[Any]:
    return [colormaps["tab10" if count <= 10 else "tab20"](i) for i in range(count)]


def _scatter(ax: Axes, points: np.ndarray, groups: tuple[np.ndarray, np.ndarray] | None) -> list[tuple[Any, Any]]:
    """Draw the points, and return the entries of their legend."""
    style: dict[str, Any] = {"s": 14, "linewidths": 0}
    if groups is None:
        ax.scatter(*points.T, **style)
        return []
    classes, codes = groups
    if len(classes) > _MOST_CLASSES:
        ax.figure.colorbar(ax.scatter(points[:, 0], points[:, 1], c=classes[codes], **style), ax=ax)
        return []
    colours = _colours(len(classes))
    return [(ax.scatter(*points[codes == i].T, color=colours[i], **style), label) for i, label in enumerate(classes)]


def _legend(ax: Axes, entries: list[tuple[Any, Any]]) -> None:
    """Beside the axes. The labels are the user's, so a dollar sign or a leading underscore means nothing."""
    if entries:
        handles, labels = zip(*entries, strict=True)
        legend = ax.legend(handles, ["label"] * len(labels), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=str(label), parse_math=False)
