"""Holding out training rows, and scoring them."""

from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from fastla._solvers.expansion import Expansion
from fastla._solvers.space import shifted
from fastla._solvers.svm.duals import Solution
from fastla._solvers.svm.precision import KernelData
from fastla.kernels.expansion import Terms, vote
from fastla.kernels.panel import Formula
from fastla.svm._base import joined
from fastla.svm._kernel import pair_columns


def tally(decisions: np.ndarray, classes: int, soft: bool) -> np.ndarray:
    """Each class's votes, with its margins as a fraction if `soft`. Two classes keep their one decision."""
    if classes * (classes - 1) != 2 * decisions.shape[1]:
        raise ValueError(f"classes_ has {classes} entries, which does not agree with the other fitted attributes.")
    if classes == 2:
        return decisions
    votes = np.empty((len(decisions), classes))
    vote(decisions, soft, votes)
    return votes


def stratified_folds(labels: np.ndarray, count: int, seed: Any) -> np.ndarray:
    """Each row's test fold in `StratifiedKFold`, shuffled if there is a seed. Its checks would outlast a small fit."""
    folds, dealt = np.empty(len(labels), np.int64), 0
    random = None if seed is None else check_random_state(seed)
    for label in dict.fromkeys(labels.tolist()):
        rows = np.flatnonzero(labels == label)
        hand, dealt = np.sort(np.arange(dealt, dealt + len(rows)) % count), dealt + len(rows)
        folds[rows] = hand if random is None else random.permutation(hand)
    return folds


def held_out_scores(data: KernelData, path: list[Solution], rows: np.ndarray) -> list[np.ndarray]:
    """The soft tally of each classifier on a path, for some rows of the data. Kernel values are shared."""
    union = path[0]._replace(coef=np.vstack([solution.coef for solution in path])).pruned()
    pairs, sign = len(union.report), -1 if len(union.counts) == 2 else 1
    columns = np.hstack([pair_columns(len(union.counts)) + step * pairs for step in range(len(path))])
    intercept = np.concatenate([solution.intercept for solution in path])
    basis, queries, index = None, data.x[rows], union.rows
    if data.formula is not None:
        basis, index = data.x[union.rows], np.arange(len(index))
        basis, queries = shifted(basis, data.origin), shifted(queries, data.origin)
    terms = Terms(index, np.r_[0, np.cumsum(union.counts)], sign * union.coef, columns, sign * intercept)
    expansion = Expansion(data.formula or Formula(0, 0), basis, terms, union.tol)
    count = len(union.counts)
    pieces = ([tally(own, count, True) for own in np.hsplit(piece, len(path))] for piece in expansion.pieces(queries))
    return [joined(own) for own in zip(*pieces, strict=True)]
