"""Reading interactions and side features in the forms that users have them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastla._checks import as_floats, as_matrix, as_sparse, as_weights, is_sparse, require_finite, require_unmasked
from fastla._estimator import is_dask
from fastla._solvers.als import Arranged
from fastla._solvers.entries import group, row_numbers, transposed
from fastla.kernels.als import IMPLICIT, UNWEIGHTED, WEIGHTED, Entries
from fastla.recommend._ids import as_ids, encode, find, is_text, union

SIDES = ("user", "item")
_PAIRS_HINT = "With two columns of user and item ids, pass the ratings or counts as y (y=1 for plain clicks)."


class Interactions(NamedTuple):
    """Observations. Each pair of attributes is for users and then items."""

    ids: tuple[np.ndarray, np.ndarray]  # sorted
    codes: tuple[np.ndarray, np.ndarray]  # int32 places in `ids`, one an observation
    values: np.ndarray
    weights: np.ndarray | None = None
    indptr: np.ndarray | None = None  # if they come in the order of a canonical CSR matrix

    def take(self, kept: np.ndarray) -> "Interactions":
        """Those where the mask `kept` is set."""
        users, items = (codes[kept] for codes in self.codes)
        indptr = None if self.indptr is None else users.searchsorted(np.arange(len(self.indptr), dtype=np.int32))
        weights = None if self.weights is None else self.weights[kept]
        return Interactions(self.ids, (users, items), self.values[kept], weights, indptr)

    def each(self, func: Callable[["Interactions"], Any]) -> list[Any]:
        """`func` of each block of the observations. In memory there is one."""
        return [func(self)]

    def split(self, drawn: Callable[["Interactions"], np.ndarray]) -> tuple["Interactions", "Interactions"]:
        """Those outside the mask that `drawn` gives, and those in it."""
        return self.take(~(mask := drawn(self))), self.take(mask)

    def arranged(self, convert: Callable[[np.ndarray], np.ndarray], implicit: bool) -> Arranged:
        """The converted values by user and by item."""
        return Arranged(*arrange(self, convert(self.values), implicit))

    @property
    def size(self) -> int:
        return len(self.values)

    def among(self, ids: tuple[np.ndarray, np.ndarray]) -> "Interactions":
        """The same with other known ids, and -1 for an id that is not one of them."""
        users, items = (
            self.codes[side]
            if ids[side] is self.ids[side]
            else find(ids[side], self.ids[side], f"The {SIDES[side]} ids")[self.codes[side]]
            for side in range(2)
        )
        return Interactions(
            ids, (users, items), self.values, self.weights, self.indptr if users is self.codes[0] else None
        )


class Features(NamedTuple):
    ids: np.ndarray
    matrix: Any  # float64, dense or CSR
    names: list[str] | None
    labelled: bool  # whether the ids were given


def read_pairs(X: Any, name: str = "X") -> tuple[np.ndarray, np.ndarray]:
    """The two columns of ids."""
    if not hasattr(X, "shape"):
        X = np.array(X, object)
        X = X.reshape(0, 2) if X.shape == (0,) else X
    if is_sparse(X) or len(X.shape) != 2 or X.shape[1] != 2:
        kind = "a sparse matrix of " * is_sparse(X)
        raise ValueError(f"{name} must have a column of user ids and one of item ids; got {kind}shape {X.shape}.")
    require_unmasked(X, name)
    table = X.iloc if hasattr(X, "iloc") else np.asarray(X) if isinstance(X, np.ndarray) else X
    return as_ids(table[:, 0], f"The user ids in {name}"), as_ids(table[:, 1], f"The item ids in {name}")


def with_values(X: Any, y: Any, names: Sequence[str] = ()) -> tuple[Any, Any]:
    """X and y, where a Dask data frame of user, item and value stands for both. `names` are the ids' in a fit."""
    if y is None and is_dask(X) and len(columns := list(getattr(X, "columns", []))) == 3:
        ids = list(names) if names and set(names) <= set(columns) else columns[:2]
        return X[ids], X[next((column for column in columns if column not in ids), columns[2])]
    return X, y


def read_interactions(X: Any, y: Any, sample_weight: Any, implicit: bool, name: str = "X") -> Interactions:
    """From a matrix, or from pairs and `y`. Observations of weight 0 are dropped; their ids are kept."""
    if is_dask(X):
        from fastla.recommend._spread import read_spread

        return read_spread(X, y, sample_weight, implicit, name).gathered()
    if y is None:
        data = _from_matrix(X, sample_weight, implicit, name)
    else:
        (users, rows), (items, columns) = map(encode, read_pairs(X, name))
        data = Interactions(
            (users, items), (rows, columns), read_values(y, len(rows)), as_weights(sample_weight, len(rows))
        )
    if data.weights is not None and not data.weights.all():
        data = data.take(data.weights > 0)
    return data.take(data.values != 0) if implicit and not data.values.all() else data


def read_values(y: Any, count: int) -> np.ndarray:
    """A contiguous value for each of `count` pairs."""
    values = as_floats(y, "y")
    if values.shape not in ((), (count,), (count, 1)):
        raise ValueError(f"y must have one value for each of the {count} pairs; got shape {values.shape}.")
    if np.count_nonzero(np.isfinite(values)) < values.size:
        require_finite(values, "y")
    return values.ravel() if values.ndim else np.full(count, values)


def has_ids(X: Any, side: int) -> bool:
    """Whether X is a pandas matrix whose labels on this side are ids, as those of a pivot table are."""
    if not hasattr(X, "iloc") or X.ndim != 2 or _is_default(labels := X.axes[side]):
        return False
    return labels.inferred_type in (("integer",) if labels.name is None else ("integer", "string", "categorical"))


def _is_default(labels: Any) -> bool:
    """Whether a pandas index only counts the rows."""
    return labels.name is None and np.array_equal(labels, np.arange(len(labels)))


def _matrix_ids(X: Any, side: int, count: int, name: str) -> np.ndarray:
    if not has_ids(X, side):
        return np.arange(count)
    name = f"The {SIDES[side]} labels of {name}"
    ids = encode(labels := as_ids(X.axes[side], name))[0]
    if not np.array_equal(ids, labels):
        raise ValueError(f"{name} are its ids, and must be distinct and sorted. To go by position, pass an array.")
    return ids


def _from_matrix(X: Any, sample_weight: Any, implicit: bool, name: str) -> Interactions:
    if is_sparse(X):
        matrix = as_sparse(X, name)
        shape, indptr, values = matrix.shape, matrix.indptr.astype(np.int64), np.ascontiguousarray(matrix.data)
        rows, columns = row_numbers(indptr), np.ascontiguousarray(matrix.indices, np.int32)
    else:
        dense = _dense(X, name)
        observed = ~np.isnan(dense) & (dense != 0) if implicit else ~np.isnan(dense)
        shape, indptr, values = dense.shape, np.append(0, observed.sum(axis=1).cumsum()), dense[observed]
        rows, columns = (index.astype(np.int32) for index in observed.nonzero())
    require_finite(values, name)
    users, items = (_matrix_ids(X, side, shape[side], name) for side in range(2))
    data = Interactions((users, items), (rows, columns), values, None, indptr)
    if is_sparse(X) and X.format == "bsr" and X.blocksize != (1, 1):
        data = data.take(values != 0)  # the zeros that fill a block are no ratings
    if sample_weight is None or not len(data.values):
        return data
    weights = (as_sparse if is_sparse(sample_weight) else as_floats)(sample_weight, "sample_weight")
    if weights.shape not in ((), shape):
        raise ValueError(f"sample_weight must have the shape of the matrix {name}, {shape}; got {weights.shape}.")
    return data._replace(weights=as_weights(weights[data.codes] if weights.shape else weights, len(data.values)))


def _dense(X: Any, name: str) -> np.ndarray:
    """With NaN for what is missing."""
    if np.ma.isMaskedArray(X):
        return np.where(np.ma.getmaskarray(X), np.nan, as_matrix(X.data, name))
    try:
        dense = as_matrix(X.astype(float) if hasattr(X, "iloc") else X, name)
    except ValueError as error:
        raise ValueError(f"Without y, {name} must be a users x items matrix. {_PAIRS_HINT} ({error})") from error
    named = all(isinstance(label, str) for label in getattr(X, "columns", [0]))
    if named and dense.shape[1] <= 4 and len(dense) > 10 and not np.isnan(dense).any():
        raise ValueError(f"{name} looks like a list of interactions. {_PAIRS_HINT} For a matrix, pass an array.")
    if dense.shape[1] == 2 and len(dense) > 2 and np.asarray(X).dtype.kind in "iu":
        raise ValueError(f"{name} has two columns of integers. {_PAIRS_HINT} For a matrix of two items, pass floats.")
    return dense


def by_items(data: Interactions, values: np.ndarray, implicit: bool) -> Entries:
    """`values` by item, in their given order."""
    weights = None if data.weights is None else data.weights.astype(values.dtype)
    return group(data.codes[1], len(data.ids[1]), data.codes[0], values, weights, implicit)


def arrange(data: Interactions, values: np.ndarray, implicit: bool) -> tuple[Entries, Entries]:
    """`values` by user, in the order of the items, and by item. Implicit values of one pair are added."""
    (m, n), by_item = map(len, data.ids), by_items(data, values, implicit)
    if data.indptr is not None:
        weights = by_item.weights if data.weights is None else data.weights.astype(values.dtype)
        return Entries(data.indptr, data.codes[1], values, weights, by_item.kind), by_item
    by_user = transposed(by_item, m)
    if implicit:
        matrix = sparse.csr_array((by_user.values, by_user.indices, by_user.indptr), shape=(m, n))
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        if matrix.nnz < len(values):
            indptr, indices = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32)
            by_user = by_user._replace(indptr=indptr, indices=indices, values=matrix.data)
        by_item = transposed(by_user, n)
    return by_user, by_item


def by_rows(rows: Any, count: int, columns: np.ndarray, values: np.ndarray, weights: Any, implicit: bool) -> Entries:
    """One side of `arrange`, in a time that does not grow with the other. A single row needs no `rows`."""
    keys = columns if count == 1 else rows.astype(np.int64) << 31 | columns
    order = keys.argsort(kind="stable")
    keys, values = keys[order], values[order]
    if implicit and np.count_nonzero(repeated := keys[1:] == keys[:-1]):
        starts = np.flatnonzero(np.append(True, ~repeated))
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.add.reduceat(values, starts)
        kept = starts[values != 0]
        keys, order, values = keys[kept], order[kept], values[values != 0]
    indptr = np.array([0, len(keys)]) if count == 1 else keys.searchsorted(np.arange(count + 1) << 31)
    if weights is None:
        return Entries(indptr, columns[order], values, values[:0], IMPLICIT if implicit else UNWEIGHTED)
    return Entries(indptr, columns[order], values, weights[order].astype(values.dtype), WEIGHTED)


def read_features(
    features: Any, known: np.ndarray, column: Any, name: str, by_row: bool = False, first: int = 0
) -> Features:
    """Side features with their ids. `column` is the name of the ids' column in X, and `known` the ids in X.

    With `by_row`, X is a matrix without ids, which a data frame's rows match in order. Rows without ids count from
    `first`.
    """
    ids: Any = None
    if isinstance(features, Mapping):
        ids, features = list(features), list(features.values())
    elif isinstance(features, tuple) and len(features) == 2:
        ids, features = features
    elif column is not None and column in list(getattr(features, "columns", [])):
        ids, features = features[column], features[[other for other in features.columns if other != column]]
    elif hasattr(features, "iloc") and not by_row and not _is_default(features.index):
        ids = features.index
    names = [str(label) for label in features.columns] if hasattr(features, "columns") else None
    matrix = (as_sparse if is_sparse(features) else as_matrix)(features, name).astype(np.float64, copy=False)
    require_finite(matrix.data if is_sparse(matrix) else matrix, name)
    rows, labelled = matrix.shape[0], ids is not None
    if ids is None:
        if by_row and rows != len(known):
            raise ValueError(f"{name} has {rows} rows, but the matrix X has {len(known)} of these.")
        if len(known) and (is_text(known) or known[0] < 0 or known[-1] >= first + rows):
            raise ValueError(
                f"{name} has {rows} rows and no ids, so row i is id i, but the ids reach {known[-1].item()!r}. "
                "Give a row for each, or pass (ids, matrix), a dict, or a data frame indexed by id."
            )
        ids = np.arange(first, first + rows)
    ids = as_ids(ids, f"The ids of {name}")
    if len(ids) != rows or len(encode(ids)[0]) != rows:
        raise ValueError(f"{name} must have one distinct id for each of its {rows} rows.")
    if len(known) and not (find(known, ids, f"The ids of {name}") >= 0).any():
        raise ValueError(f"None of the ids of {name} is in X. A data frame must be indexed by id.")
    return Features(ids, matrix, names, labelled)


def with_ids(known: np.ndarray, features: Features | None) -> np.ndarray:
    """`known` and the ids that have only features."""
    if features is None or (np.array_equal(known, features.ids)):
        return known
    return union(known, features.ids, "The ids of the features")


def align(features: Features, known: np.ndarray, mean: np.ndarray | None = None) -> Any:
    """A row for each of `known`, which include the features' ids. One without features gets their mean."""
    rows = np.full(len(known), -1)
    rows[find(known, features.ids, "The ids of the features")] = np.arange(len(features.ids))
    matrix = features.matrix
    if (rows < 0).any():
        # A sparse row's zeros mean "has no such tag", and the mean would not be sparse.
        if is_sparse(matrix):
            matrix = sparse.vstack([matrix, sparse.csr_array((1, matrix.shape[1]))], format="csr")
        else:
            matrix = np.vstack([matrix, matrix.mean(axis=0) if mean is None else mean])
    return matrix[rows]
