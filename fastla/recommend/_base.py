"""Fitting, fold-in and storage, which the two recommenders share."""

import os
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, Options, StrOptions

from fastla._checks import require_memory
from fastla._estimator import is_dask
from fastla._runtime.blas import single_blas_thread
from fastla._solvers.als import ITEMS, USERS, Factors, Settings, alternate, blank_rows, exact_gram, fold_in
from fastla._solvers.entries import group, positive_counts, row_numbers, spliced
from fastla._solvers.progress import progress
from fastla._solvers.top_k import Exclusions
from fastla.kernels.als import Entries
from fastla.recommend import _files
from fastla.recommend._data import (
    SIDES,
    Features,
    Interactions,
    align,
    by_rows,
    has_ids,
    read_features,
    read_interactions,
    read_values,
    with_ids,
    with_values,
)
from fastla.recommend._ids import as_ids, find, is_range, union
from fastla.recommend._serving import Ranking, Served

_EXACT_FACTORS = 6  # up to this rank an exact solve is about as quick as a few gradients
_SOMEONE = np.zeros(1, np.int64)  # the id of a user who is not added


class Recommender(Served):
    _implicit: ClassVar[bool]
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "n_factors": [Interval(Integral, 1, 4096, closed="both")],
        "regularization": [Interval(Real, 0, None, closed="left"), StrOptions({"auto"})],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "random_state": ["random_state"],
        "feature_regularization": [Interval(Real, 0, None, closed="neither")],
        "n_iter_no_change": [Interval(Integral, 1, None, closed="left")],
        "solver": [StrOptions({"auto", "cg", "cholesky"})],
        "dtype": [Options(type, {np.float32, np.float64}), StrOptions({"float32", "float64"}), np.dtype],
        "verbose": ["verbose"],
    }
    _maps: tuple[np.ndarray, np.ndarray]  # each side's `FeatureMap.table`, with no rows if it has no features
    _feature_means: tuple[np.ndarray, np.ndarray]
    _grams: dict[int, np.ndarray]  # Y'Y of a side, from the first fold-in of implicit feedback that needs it

    def _converter(self, unit: float, dtype: np.dtype) -> Callable[[np.ndarray], np.ndarray]:
        """A function from values to what the row solvers take. It does not hold on to the model."""
        raise NotImplementedError

    def _plan(self, data: Interactions, settings: Settings, trial: Any, held: Any) -> tuple[Settings, float]:
        """Put what `_converter` needs in `_model`; return the full settings, and the unit of the ratings.

        ``trial(data, settings, unit, sweeps)`` makes the estimator a model of part of the data.
        """
        raise NotImplementedError

    def _validate(self, held: Interactions) -> float:
        """The figure for early stopping: a loss, or for implicit data a gain."""
        raise NotImplementedError

    def _fit(self, X: Any, y: Any, sample_weight: Any, given: tuple[Any, Any], validation: Any) -> Self:
        dtype = np.dtype(self.dtype)
        if dtype not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64; got {dtype}.")
        data: Any
        X, y = with_values(X, y)
        if is_dask(X):
            from fastla.recommend._spread import read_spread

            data = read_spread(X, y, sample_weight, self._implicit, "X")
        else:
            data = read_interactions(X, y, sample_weight, self._implicit)
        if not data.size:
            raise ValueError("X has no observed entries.")
        columns = list(getattr(X, "columns", [])) if y is not None else []
        columns = columns if all(isinstance(column, str) for column in columns) else []
        in_order = [y is None and not has_ids(X, side) for side in (USERS, ITEMS)]
        found = [
            None if table is None else read_features(table, ids, column, f"{side}_features", by_row)
            for table, ids, column, side, by_row in zip(
                given, data.ids, columns or [None] * 2, SIDES, in_order, strict=True
            )
        ]
        data = data.among((with_ids(data.ids[USERS], found[USERS]), with_ids(data.ids[ITEMS], found[ITEMS])))
        exact = self.solver == "cholesky" or (self.solver == "auto" and self.n_factors <= _EXACT_FACTORS)
        (m, n), k = map(len, data.ids), int(self.n_factors)
        copies = 2 if exact else 3  # the solver's, the model's, and one to rotate into
        require_memory(copies * (m + n) * k * dtype.itemsize // 8, f"Fitting {k} factors to {m} users and {n} items")
        features = [None if f is None else align(f, ids) for f, ids in zip(found, data.ids, strict=True)]
        self.user_ids_, self.item_ids_ = data.ids
        self._model = {"mean": 0.0, "id_columns": columns, "feature_names": [f and f.names for f in found]}
        self._popularity = np.empty(0, dtype)
        self._tables = np.empty((m + 1, 0)), np.empty((n + 1, 0))
        held = None if validation is None else self._read_validation(validation)
        seed = int(check_random_state(self.random_state).randint(np.iinfo(np.int32).max))
        settings = Settings(k, 0.0, exact=exact, feature_regularization=self.feature_regularization)

        def trial(part: Interactions, settings: Settings, unit: float, sweeps: int, watch: Any = None) -> None:
            entries = part.arranged(self._converter(unit, dtype), self._implicit)
            if not entries.size:
                raise ValueError("X has no observed entries: the values of each pair add up to 0.")
            if watch:  # the fit itself
                self._seen = entries.seen()
            if self._implicit:
                self._popularity = np.append(entries.fans() / len(data.ids[USERS]), 0).astype(dtype)
            scaled = settings._replace(regularization=settings.regularization / unit)
            self._adopt(alternate(entries, features, scaled, seed, sweeps, watch), settings, unit)

        settings, unit = self._plan(data, settings, trial, held)
        self._sweep(lambda watch: trial(data, settings, unit, self.max_iter, watch), settings, unit, held)
        self._seen = self._seen[0], self._seen[1].copy()  # they may be the caller's
        return self

    def _read_validation(self, validation: Any) -> Interactions:
        X, y = validation if isinstance(validation, tuple) and len(validation) == 2 else (validation, None)
        held = read_interactions(*self._observed(X, y), None, self._implicit, "validation")
        if not len(held.values):
            raise ValueError("validation has no observed entries.")
        return held

    def _sweep(self, run: Callable[..., None], settings: Settings, unit: float, held: Interactions | None) -> None:
        """Call ``run(watch)``, record its progress, and keep the sweep that is best on `held`."""
        losses: list[float] = []
        figures: list[float] = []
        best: dict[str, Any] = {}
        with progress(self.verbose, type(self).__name__, self.max_iter, "sweeps") as report:

            def watch(loss: float, model: Callable[[], tuple[Factors, Factors]]) -> bool:
                losses.append(loss * unit * unit)
                if held is None:
                    report(len(losses), loss=losses[-1])
                    return False
                self._adopt(model(), settings, unit)
                figures.append(self._validate(held))
                report(len(losses), loss=losses[-1], validation=figures[-1])
                since = len(figures) - 1 - int((np.argmax if self._implicit else np.argmin)(figures))
                if since == 0:
                    best.update(vars(self))
                return since >= self.n_iter_no_change

            run(watch)
        self.__dict__.update(best)
        self.loss_history_, self.validation_history_, self.n_iter_ = np.array(losses), np.array(figures), len(losses)

    def _adopt(self, sides: tuple[Factors, Factors], settings: Settings, unit: float) -> None:
        """Take on factors that were fitted to ratings in this `unit`."""
        k, tables, maps = settings.n_factors, [], []
        self._model = self._model | {"settings": settings._asdict()}
        for side, (rows, coef, _) in enumerate(sides):
            scale = np.where(np.arange(settings.columns) < k, unit**0.5, 1)
            scale[k + side : k + side + 1] = unit
            table = np.empty((len(rows) + 1, settings.columns), rows.dtype)
            maps.append(np.multiply(coef, np.append(scale[:k], unit)[: coef.shape[1]], order="C"))
            with np.errstate(over="ignore", invalid="ignore"):
                np.multiply(rows[:, : settings.columns], scale.astype(rows.dtype), out=table[:-1])
            # An unknown id has average features, except that for implicit feedback popularity stands in.
            table[-1] = _prior(side, settings, maps[-1][-1:] * (not self._implicit), 1, rows.dtype)[0, : len(scale)]
            tables.append(table)
        self._tables, self._maps = (tables[0], tables[1]), (maps[0], maps[1])
        self._grams = {}
        self._feature_means = sides[0].feature_mean, sides[1].feature_mean

    def fold_in_users(
        self, X: Any = None, y: Any = None, *, sample_weight: Any = None, user_features: Any = None
    ) -> Self:
        """Add users to the model, or replace them, without changing any other factor.

        Parameters
        ----------
        X, y, sample_weight
            Each user's whole history, as in `fit`. Items that the model does not know are ignored. The rows of a
            matrix without ids become the ids after the last; its columns are `item_ids_`. X may be None if there are
            features.
        user_features : optional
            As in `fit`, which must have had them too. A row for a known user who is not in X is not used. Without
            `y` they need no ids, and then stand for the ids after the last. The model keeps no features, so a user
            who is replaced without them counts as having average ones.

        Returns
        -------
        self
        """
        return self._fold_in(USERS, X, y, sample_weight, user_features)

    def fold_in_items(
        self, X: Any = None, y: Any = None, *, sample_weight: Any = None, item_features: Any = None
    ) -> Self:
        """Like `fold_in_users`, for items. A matrix has a row for each user and a column for each new item."""
        return self._fold_in(ITEMS, X, y, sample_weight, item_features)

    def recommend_for_history(
        self,
        items: Any,
        y: Any = None,
        n: int = 10,
        *,
        features: Any = None,
        candidates: Any = None,
        exclude: Any = None,
    ) -> Ranking:
        """Like `recommend` for one user who is not in the model, and is not added to it.

        Parameters
        ----------
        items : sequence of ids
        y : number or sequence, optional
            The user's ratings for `items`, which `ALS` needs; or counts, which are 1 by default.
        n, candidates, exclude
            As in `recommend`.
        features : array-like of shape (n_user_features,), optional
        """
        ids = as_ids(items, "items")
        if y is None and len(ids) and not self._implicit:
            raise ValueError("Pass the user's ratings of the items as y.")
        values, places = read_values(1 if y is None else y, len(ids)), find(self._ids[ITEMS], ids, "The item ids")
        kept = (places >= 0) & (values != 0) if self._implicit else places >= 0
        if features is not None:
            row = features if len(np.shape(features)) == 2 else np.reshape(features, (1, -1))
            features = read_features(([0], row), _SOMEONE, None, "features")
        entries = self._entries(None, 1, places[kept], values[kept], None)
        seen = Exclusions(entries.indptr[:1], entries.indptr[1:], entries.indices)
        row = self._solve(USERS, _SOMEONE, entries, features)
        return self._labelled(*self._rank(row, self._length(n, True), seen, candidates, exclude), True)

    def _read_newcomers(
        self, side: int, X: Any, y: Any, weights: Any, table: Any
    ) -> tuple[Interactions, Features | None]:
        """Observations whose ids on `side` are the newcomers', and on the other side the model's."""
        known, name, none = self._ids, f"{SIDES[side]}_features", np.empty(0, np.int32)
        if X is None and table is None:
            raise ValueError(f"Pass X, {name} or both.")
        data = Interactions((none, none), (none, none), np.empty(0))
        if X is not None:
            data = read_interactions(X, y, weights, self._implicit)
        column, matrix = (self._model["id_columns"] or [None] * 2)[side], X is not None and y is None
        ids, first = list(data.ids), len(known[side]) if y is None and not has_ids(X, side) else 0
        by_row = matrix and first > 0
        if by_row:
            ids[side] = ids[side] + first
        if matrix and not has_ids(X, 1 - side):
            if len(ids[1 - side]) != len(known[1 - side]):
                sizes = f"{len(known[1 - side])} {SIDES[1 - side]}s; got {len(ids[1 - side])}"
                raise ValueError(f"X must have a {('column', 'row')[side]} for each of the model's {sizes}.")
            ids[1 - side] = known[1 - side]
        data = data._replace(ids=(ids[0], ids[1]))
        features = None if table is None else read_features(table, ids[side], column, name, by_row, first)
        if (by_row or (first and features and not features.labelled)) and not is_range(known[side]):
            raise ValueError(f"The new {SIDES[side]}s need ids: pass pairs and y, and features with their ids.")
        if features:  # a table of all features must not wipe out the history of those that are not in X
            wanted = (find(known[side], features.ids, name) < 0) | (find(ids[side], features.ids, name) >= 0)
            features = features._replace(ids=features.ids[wanted], matrix=features.matrix[wanted])
        ids[side], ids[1 - side] = with_ids(ids[side], features), known[1 - side]
        data = data.among((ids[0], ids[1]))
        kept = data.codes[1 - side] >= 0
        return data if kept.all() else data.take(kept), features

    def _entries(self, rows: Any, count: int, columns: np.ndarray, values: np.ndarray, weights: Any) -> Entries:
        converted = self._converter(1, self._tables[USERS].dtype)(values)
        return by_rows(rows, count, columns, converted, weights, self._implicit)

    def _solve(self, side: int, ids: np.ndarray, entries: Entries, features: Features | None) -> np.ndarray:
        """The table rows for `ids`, which have a row of `entries` each."""
        settings, coef, other = Settings(**self._model["settings"]), self._maps[side], self._tables[1 - side][:-1]
        fitted = coef[-1:]
        if features is not None:
            names, mean = self._model["feature_names"][side], self._feature_means[side]
            if features.matrix.shape[1] != len(mean):
                count = features.matrix.shape[1]
                raise ValueError(f"The model was fitted with {len(mean)} {SIDES[side]} features; got {count}.")
            if names and features.names and names != features.names:
                raise ValueError(f"The {SIDES[side]} features must be the columns {names}, in that order.")
            with single_blas_thread():
                fitted = align(features, ids, mean) @ coef[:-1] + (coef[-1] - mean @ coef[:-1])
        prior = _prior(side, settings, fitted, len(ids), other.dtype)
        if self._implicit and 1 - side not in self._grams:
            self._grams = self._grams | {1 - side: exact_gram(other)}
        rows = fold_in(side, entries, settings, other, self._grams.get(1 - side), prior)
        if self._implicit and features is None and len(fitted):
            rows[np.diff(entries.indptr) == 0] = 0
        if np.count_nonzero(np.isfinite(rows)) < rows.size:
            raise ValueError(f"The values or weights are too large for {other.dtype}.")
        return rows

    def _fold_in(self, side: int, X: Any, y: Any, sample_weight: Any, table: Any) -> Self:
        data, features = self._read_newcomers(side, *self._observed(X, y), sample_weight, table)
        if not len(data.ids[side]):
            return self
        name, ids, tables = f"The {SIDES[side]} ids", list(self._ids), list(self._tables)
        ids[side] = union(ids[side], data.ids[side], name)
        old, new = find(ids[side], self._ids[side], name), find(ids[side], data.ids[side], name)
        entries = self._entries(data.codes[side], len(new), data.codes[1 - side], data.values, data.weights)
        sources = np.full(len(ids[side]) + 1, -1, np.int32)  # the earlier place of each row that is kept
        sources[old] = np.arange(len(old))
        sources[new] = -1
        tables[side] = tables[side].take(sources, axis=0)
        tables[side][new] = self._solve(side, data.ids[side], entries, features)
        if side == ITEMS and self._implicit:
            self._popularity = self._popularity[sources]
            self._popularity[new] = positive_counts(entries) / len(ids[USERS])
        own, others = new[row_numbers(entries.indptr)], np.arange(len(ids[1 - side]), dtype=np.int32)
        users, items = (own, entries.indices) if side == USERS else (entries.indices, own)
        added = group(users, len(ids[USERS]), items, entries.values, None, False)
        rows, columns = (sources[:-1], others) if side == USERS else (others, np.where(sources[old] < 0, -1, old))
        self._seen = spliced(self._seen, rows, columns, (added.indptr, added.indices))
        self.user_ids_, self.item_ids_ = ids
        self._grams = {key: gram for key, gram in self._grams.items() if key != side}
        self._tables = tables[0], tables[1]
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to a file that holds no pickle. If that fails, an earlier file is left as it was."""
        self._require_fitted()
        _files.save(self, "ImplicitALS" if self._implicit else "ALS", path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a model that `save` wrote. A damaged file, or one of another kind, raises ValueError."""
        return _files.load(cls, "ImplicitALS" if cls._implicit else "ALS", path)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.target_tags.required = False
        return tags


def _prior(side: int, settings: Settings, fitted: np.ndarray, count: int, dtype: np.dtype) -> np.ndarray:
    """Padded rows from what a feature map gives, or zeros if that has no rows."""
    rows, k = blank_rows(count, side, settings, dtype), settings.n_factors
    if len(fitted):
        rows[:, :k] = fitted[:, :k]
        rows[:, k + side : k + side + fitted.shape[1] - k] = fitted[:, k:]
    return rows
