"""What a fitted recommender can answer."""

import itertools
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from fastla._checks import as_count, require_memory
from fastla._estimator import LazyOnDask
from fastla._solvers.als import ITEMS, USERS, paired_dots
from fastla._solvers.top_k import COSINE, DOT, Exclusions, exclusions, search
from fastla.pairwise._top_k import flatten_lists
from fastla.recommend._data import SIDES, read_pairs, with_values
from fastla.recommend._ids import as_ids, decode, find

Ranking = tuple[np.ndarray, np.ndarray]


class Served(LazyOnDask, BaseEstimator):
    """The fitted state, and the queries on it.

    Each side has a table with a row for each id and a last row for unknown ids. A score is the global mean plus the
    dot product of two rows, which hold the biases too (see `_solvers.als`).
    """

    user_ids_: np.ndarray
    item_ids_: np.ndarray
    _tables: tuple[np.ndarray, np.ndarray]
    _seen: tuple[np.ndarray, np.ndarray]  # CSR pointers, and each user's items in order
    _popularity: np.ndarray  # for implicit feedback, the share of the users that has each item; then a 0
    _model: dict[str, Any]  # the settings as they were at the fit, the global mean, and the names of columns

    def _require_fitted(self) -> None:
        if "_tables" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet. Call 'fit' before using it.")
        for name, ids, table in zip(SIDES, (self.user_ids_, self.item_ids_), self._tables, strict=True):
            if getattr(ids, "shape", None) != (len(table) - 1,):
                raise ValueError(f"{name}_ids_ must be an array with an id for each of the {len(table) - 1} factors.")

    @property
    def _ids(self) -> tuple[np.ndarray, np.ndarray]:
        self._require_fitted()
        return self.user_ids_, self.item_ids_

    def _factors(self, side: int) -> np.ndarray:
        self._require_fitted()
        return self._tables[side][:-1, : self._model["settings"]["n_factors"]]

    @property
    def user_factors_(self) -> np.ndarray:
        """The factors of `user_ids_`, a row each."""
        return self._factors(USERS)

    @property
    def item_factors_(self) -> np.ndarray:
        """The factors of `item_ids_`, a row each."""
        return self._factors(ITEMS)

    @property
    def regularization_(self) -> float:
        """The regularization that was used."""
        self._require_fitted()
        return self._model["settings"]["regularization"]

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the user and item columns, after a fit to pairs in a data frame that has such names."""
        self._require_fitted()
        if not self._model["id_columns"]:
            raise AttributeError("feature_names_in_ is there only after a fit to pairs in named columns.")
        return np.array(self._model["id_columns"], object)

    def _ordered(self, X: Any) -> Any:
        """A data frame with the two columns of the fit, in their order."""
        self._require_fitted()
        names, given = self._model["id_columns"], list(getattr(X, "columns", []))
        return X[names] if names and given != names and all(name in given for name in names) else X

    def _observed(self, X: Any, y: Any) -> tuple[Any, Any]:
        """X and y as `read_interactions` takes them, by the column names of the fit."""
        self._require_fitted()
        X, y = with_values(X, y, self._model["id_columns"])
        return self._ordered(X), y

    def _example_row(self, X: Any) -> np.ndarray:
        """For a lazy `predict`: a pair of known ids."""
        if self._ordered(X).ndim != 2 or self._ordered(X).shape[1] != 2:
            raise ValueError("X must have a column of user ids and one of item ids.")
        return np.array([[ids[0].item() for ids in self._ids]], object)

    def predict(self, X: Any) -> np.ndarray:
        """Score pairs of a user and an item.

        Parameters
        ----------
        X : array-like or data frame of shape (n_pairs, 2)
            User and item ids. An id that the model does not know falls back to biases or popularity.

        Returns
        -------
        ndarray of shape (n_pairs,)
            Ratings, which are not clipped to any range, or preferences.
        """
        users, items = read_pairs(self._ordered(X))
        return self._scores(find(self.user_ids_, users, "The user ids"), find(self.item_ids_, items, "The item ids"))

    def _scores(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        users, items = self._tables
        rows, columns = np.where(rows < 0, len(users) - 1, rows), np.where(columns < 0, len(items) - 1, columns)
        scores = paired_dots(users, items, rows, columns)
        if len(self._popularity):
            zero = np.flatnonzero(scores == 0)
            cold = zero[~users[rows[zero]].any(axis=1)]
            scores[cold] = self._popularity[columns[cold]]
        return scores + self._model["mean"]

    def recommend(
        self, users: Any, n: int = 10, *, exclude_seen: bool = True, candidates: Any = None, exclude: Any = None
    ) -> Ranking:
        """Find the items with the highest scores for each user, exactly.

        Parameters
        ----------
        users : id or sequence of ids
            A user that the model does not know gets items by their biases or popularity.
        n : int
        exclude_seen : bool
            Whether to leave out the items that the user had in the training data.
        candidates, exclude : sequence, optional
            The only items to consider, and items to leave out: a list of ids for all users, or a list for each.
            Ids that the model does not know are ignored.

        Returns
        -------
        items, scores : ndarrays of shape (n_users, n)
            Best first. Where fewer than `n` items are left, the score is -inf and the item -1 (None among strings).
            For a single id they are flat, and as long as the list really is.
        """
        single, rows = self._lookup(USERS, users, "users")
        return self._labelled(
            *self._recommend(rows, self._length(n, single), exclude_seen, candidates, exclude), single
        )

    def _recommend(
        self, rows: np.ndarray, n: int, exclude_seen: bool = True, candidates: Any = None, exclude: Any = None
    ) -> Ranking:
        indptr, indices = self._seen
        left_out = (rows >= 0) & bool(exclude_seen)
        seen = Exclusions(indptr[rows] * left_out, indptr[rows + 1] * left_out, indices)
        return self._rank(self._tables[USERS][rows], n, seen, candidates, exclude)

    def similar_items(self, items: Any, n: int = 10, *, candidates: Any = None, exclude: Any = None) -> Ranking:
        """Find the other items whose factors have the highest cosine with each of `items`.

        The parameters and the result are as in `recommend`, but an item that the model does not know is an error.
        """
        single, rows = self._lookup(ITEMS, items, "items")
        if (rows < 0).any():
            raise ValueError(f"The model does not know item {np.atleast_1d(items).tolist()[rows.argmin()]!r}.")
        factors, order = self.item_factors_, np.arange(len(rows) + 1)
        itself, n = Exclusions(order[:-1], order[1:], rows), self._length(n, single)
        return self._labelled(*self._search(factors[rows], factors, COSINE, n, itself, candidates, exclude), single)

    def _lookup(self, side: int, ids: Any, name: str) -> tuple[bool, np.ndarray]:
        """Whether `ids` is a single one, and the rows."""
        single = isinstance(ids, str) or not hasattr(ids, "__len__") or getattr(ids, "ndim", 1) == 0
        return single, find(self._ids[side], as_ids(np.array([ids]) if single else ids, name), name)

    def _length(self, n: int, single: bool) -> int:
        """A single list is not padded."""
        return min(as_count(n, "n"), len(self.item_ids_)) if single else as_count(n, "n")

    def _labelled(self, scores: np.ndarray, places: np.ndarray, single: bool) -> Ranking:
        if single:
            count = np.count_nonzero(places >= 0)
            return decode(self.item_ids_, places[0, :count]), scores[0, :count]
        return decode(self.item_ids_, places), scores

    def _rank(self, queries: np.ndarray, n: int, seen: Exclusions, candidates: Any, exclude: Any) -> Ranking:
        """Scores and places of the best items for rows of the users' table."""
        scores, places = self._search(queries, self._tables[ITEMS][:-1], DOT, n, seen, candidates, exclude)
        zeros = len(self._popularity) and np.count_nonzero(queries) < queries.size
        if zeros and (cold := np.asarray(~queries.any(axis=1))).any():
            # The other users get a query of 0, which costs little.
            weights, corpus = cold[:, None].astype(queries.dtype), self._popularity[:-1, None]
            popular = self._search(weights, corpus, DOT, n, seen, candidates, exclude)
            scores[cold], places[cold] = popular[0][cold], popular[1][cold]
        return scores + self._model["mean"], places

    def _item_lists(self, lists: Any, count: int, name: str) -> tuple[np.ndarray | None, np.ndarray]:
        owners, ids = flatten_lists(lists, count, name)
        if not isinstance(ids, np.ndarray) or ids.dtype == object:  # an earlier result may be padded with None
            real = np.array([item is not None for item in ids], bool)
            owners, ids = None if owners is None else owners[real], list(itertools.compress(ids, real))
        places = find(self.item_ids_, as_ids(ids, name), name)
        return None if owners is None else owners[places >= 0], places[places >= 0]

    def _search(
        self, queries: Any, corpus: Any, metric: int, n: int, seen: Exclusions, candidates: Any, exclude: Any
    ) -> Ranking:
        m = len(queries)
        require_memory(4 * m * n, f"The result of {m} lists, which has n={n} places for each,")
        if candidates is None and exclude is None:
            return search(queries, corpus, n, metric, seen)
        counts = seen.stops - seen.starts
        owners = np.repeat(np.arange(m), counts)
        banned = seen.indices[np.arange(len(owners)) + (seen.stops - counts.cumsum())[owners]]
        allowed = np.ones(len(corpus), bool)
        if exclude is not None:
            whose, places = self._item_lists(exclude, m, "exclude")
            if whose is None:
                allowed[places] = False
            else:
                owners, banned = np.concatenate([owners, whose]), np.concatenate([banned, places])
        if candidates is not None:
            whose, places = self._item_lists(candidates, m, "candidates")
            if whose is not None:
                keys = np.setdiff1d((whose * len(corpus) + places)[allowed[places]], owners * len(corpus) + banned)
                return _best_of_each(queries, corpus, metric, n, *np.divmod(keys, len(corpus)))
            allowed &= np.bincount(places, minlength=len(corpus)) > 0
        subset, relevant = np.flatnonzero(allowed), allowed[banned]
        left_out = exclusions(owners[relevant], subset.searchsorted(banned[relevant]), m)
        scores, places = search(queries, corpus[subset], n, metric, left_out)
        return scores, np.append(subset, -1)[places]


def _best_of_each(queries: Any, corpus: Any, metric: int, n: int, owners: np.ndarray, places: np.ndarray) -> Ranking:
    """Search for each query among its own rows of the corpus; the pairs are sorted."""
    scores, best = np.empty((len(queries), n)), np.empty((len(queries), n), np.int64)
    bounds = owners.searchsorted(np.arange(len(queries) + 1))
    for i in range(len(queries)):
        own = places[bounds[i] : bounds[i + 1]]
        scores[i], found = search(queries[i : i + 1], corpus[own], n, metric)
        best[i] = np.append(own, -1)[found]
    return scores, best
