"""``fastla compare``."""

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import numpy as np
from numba.core import event
from scipy import sparse
from sklearn import datasets
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler

import fastla
from fastla._checks import is_sparse
from fastla._cli.contests import CONTESTS, Contest
from fastla._cli.files import read_data

_ROW = "{:<{width}} {:<18} {:<9} {:>10} {:>13} {:>9}   {}"
_SLOW = 2.0  # seconds: a run this long is not repeated
_PAUSE = 0.15  # seconds for the other library's idle threads to stop spinning


def compare(options: argparse.Namespace) -> None:
    """Print two rows for each model and data set: the fit, and its use on held-out rows."""
    jobs = list(_jobs(options))
    if not jobs:
        raise ValueError("none of the chosen models suits this data; see --task and --model.")
    width = max(len("model"), *(len(contest.name) for contest, _, _ in jobs))
    print(f"Threads: {fastla.get_num_threads()}. Best of {options.repeat}. A quarter of the rows are held out.\n")
    print(_ROW.format("model", "data", "step", "fastla", "scikit-learn", "speed-up", "score of each", width=width))
    compiling = 0.0
    for contest, label, parts in jobs:
        times, scores, spent = _race(contest, parts, options.repeat)
        compiling += spent
        notes = "", f"{contest.measure} {scores[0]:.4f}, {scores[1]:.4f}"
        for step, (ours, theirs), note in zip(("fit", contest.method), times.T, notes, strict=True):
            cells = contest.name, label[:18], step, _duration(ours), _duration(theirs), f"{theirs / ours:.1f}x", note
            print(_ROW.format(*cells, width=width).rstrip(), flush=True)
    print(f"\nCompiling fastla's kernels, or loading them from the cache, took {compiling:.1f} s, not counted above.")


def _jobs(options: argparse.Namespace) -> Iterator[tuple[Contest, str, list[Any]]]:
    chosen = [contest for contest in CONTESTS if not options.model or contest.name in options.model]
    if options.file is None:
        for contest in (contest for contest in chosen if options.task in (None, contest.task)):
            for name in contest.datasets:
                X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
                yield contest, name, _split(X, y, options, contest.nonnegative)
        return
    X, y = read_data(options.file)
    tasks = {contest.task for contest in chosen} - {"any"}
    task = options.task or (tasks.pop() if len(tasks) == 1 else _guess_task(y))
    parts = functools.cache(lambda nonnegative: _split(X, y, options, nonnegative))
    for contest in chosen:
        if contest.task in (task, "any") and (contest.sparse or not is_sparse(X)):
            split = parts(contest.nonnegative)
            if not contest.nonnegative or min(part.min() for part in split[:2]) >= 0:
                yield contest, options.file.name, split


def _guess_task(y: np.ndarray) -> str:
    if y.dtype.kind not in "fiu":
        return "classification"
    few = len(np.unique(y)) <= max(2, min(100, len(y) // 5))
    return "classification" if few and (y == y.round()).all() else "regression"


def _split(X: Any, y: np.ndarray, options: argparse.Namespace, nonnegative: bool) -> list[Any]:
    rows = np.random.default_rng(0).permutation(len(y))[: options.max_rows]
    train, test = train_test_split(rows, test_size=0.25, shuffle=False)
    parts = [X[train], X[test]]
    if not options.no_scale:
        dense = MinMaxScaler(clip=True) if nonnegative else StandardScaler()
        scaler = (MaxAbsScaler() if is_sparse(X) else dense).fit(parts[0])
        parts = [scaler.transform(part) for part in parts]
    if is_sparse(X):  # scikit-learn's solvers need the 32-bit indices that this constructor picks
        parts = [sparse.csr_matrix((part.data, part.indices, part.indptr), shape=part.shape) for part in parts]
    return [*parts, y[train], y[test]]


def _race(contest: Contest, parts: list[Any], repeat: int) -> tuple[np.ndarray, list[float], float]:
    """The best times by library and step, each library's score, and the seconds spent compiling."""
    X_train, X_test, y_train, y_test = parts
    classes = [getattr(import_module(f"{package}.{contest.module}"), contest.name) for package in ("fastla", "sklearn")]
    models = [cls(**contest.parameters) for cls in classes]
    times, compiling = np.full((2, 2), np.inf), 0.0
    for turn in range(repeat):
        for best, model in zip(times, models, strict=True):
            if turn and best.sum() > _SLOW:
                continue
            time.sleep(_PAUSE)
            for step, call in enumerate([(model.fit, X_train, y_train), (getattr(model, contest.method), X_test)]):
                seconds, spent = _clock(*call)
                if spent and seconds < _SLOW:  # the first call also pays for imports
                    seconds = _clock(*call)[0]
                best[step], compiling = min(best[step], seconds), compiling + spent
    return times, [contest.score(model, X_test, y_test) for model in models], compiling


def _clock(call: Callable[..., Any], *args: Any) -> tuple[float, float]:
    """The seconds that a call takes apart from compiling, and those that it spends compiling."""
    spent: list[float] = []
    with event.install_timer("numba:compiler_lock", spent.append):
        start = time.perf_counter()
        call(*args)
        seconds = time.perf_counter() - start
    return seconds - sum(spent), sum(spent)


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"
