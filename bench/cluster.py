"""Fits on a cluster of two one-thread worker processes: ``python -m bench.cluster [--scale S] [CASE ...]``.

"pca" and "ridge" read files that hold four times the workers' total memory limit. "als" and "implicit" read 20 million
ratings from Parquet files, against reading and fitting them in this process on two threads; the better of two fits
counts. Each entrant gets a new cluster, which is warmed by a small fit. The exit status is 1 if a fit of fastla's has
the wrong answer.
"""

import argparse
import contextlib
import importlib.util
import logging
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, KilledWorker, LocalCluster

import fastla
from bench.cases.recommend import ratings
from bench.data import scaled

WORKERS, LIMIT, RATINGS_LIMIT = 2, 1_000_000_000, 4_000_000_000  # bytes a worker
COLUMNS, BLOCK_ROWS, COMPONENTS = 100, 25_000, 10
RATINGS_SCALE, PARTITIONS = 4.36, 8  # of `bench.cases.recommend.ratings`
EQUAL = 1e-6  # the largest relative error of an answer that counts as the same


class Table(NamedTuple):
    X: Any
    y: Any
    scatter: np.ndarray  # of [X, y], by NumPy


class Run(NamedTuple):
    seconds: float
    error: float
    between_workers: int = 0  # bytes
    peak: int = 0  # the resident bytes of the largest worker


@contextlib.contextmanager
def cluster(limit: int) -> Iterator[Client]:
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        LocalCluster(WORKERS, threads_per_worker=1, memory_limit=limit, **options) as workers,
        Client(workers) as client,
    ):
        yield client


def _usage(dask_worker: Any) -> tuple[int, int]:
    return dask_worker.transfer_outgoing_bytes_total, max(dask_worker.monitor.quantities["memory"])


class OutOfTime(BaseException):
    """Not an `Exception`, which Dask would catch and retry."""


def _give_up(*_: Any) -> None:
    raise OutOfTime


def measure(
    limit: int, fit: Any, small: Any, data: Any, error: Callable[[Any], float], patience: int = 0, rounds: int = 1
) -> Run:
    signal.signal(signal.SIGALRM, _give_up)
    with cluster(limit) as client:
        fit(small)
        runs = []
        for _ in range(rounds):
            before, start = sum(sent for sent, _ in client.run(_usage).values()), time.perf_counter()
            signal.alarm(patience)
            try:
                model = fit(data)
            finally:
                signal.alarm(0)
            seconds = time.perf_counter() - start
            sent, peaks = zip(*client.run(_usage).values(), strict=True)
            runs.append(Run(seconds, error(model), sum(sent) - before, max(peaks)))
    return min(runs)


def write_table(folder: Path, scale: float) -> Table:
    """Correlated normal columns whose singular values fall as 1 / rank, and a noisy linear target."""
    rng, blocks = np.random.default_rng(0), scaled(4 * WORKERS * LIMIT // (8 * COLUMNS * BLOCK_ROWS), scale, 4)
    mix = np.linalg.qr(rng.normal(size=(COLUMNS, COLUMNS)))[0] / np.arange(1, COLUMNS + 1)[:, None]
    coef, sums = rng.normal(size=COLUMNS), np.zeros((COLUMNS + 2, COLUMNS + 2))
    kept = folder / f"sums{blocks}.npy"
    for block in range(0 if kept.exists() else blocks):
        X = rng.standard_normal((BLOCK_ROWS, COLUMNS)) @ mix + 1
        y = X @ coef + rng.standard_normal(BLOCK_ROWS)
        np.save(folder / f"X{block}.npy", X)
        np.save(folder / f"y{block}.npy", y)
        z = np.column_stack([X - 1, y - coef.sum(), np.ones(BLOCK_ROWS)])
        sums += z.T @ z
    np.save(kept, sums := np.load(kept) if kept.exists() else sums)

    def stored(name: str, *shape: int) -> Any:
        files = [dask.delayed(np.load)(str(folder / f"{name}{block}.npy")) for block in range(blocks)]
        return da.concatenate([da.from_delayed(file, shape, float) for file in files])

    scatter = sums[:-1, :-1] - np.outer(sums[-1, :-1], sums[-1, :-1]) / sums[-1, -1]
    return Table(stored("X", BLOCK_ROWS, COLUMNS), stored("y", BLOCK_ROWS), scatter)


def lost_variance(table: Table, model: Any) -> float:
    scatter, axes = table.scatter[:-1, :-1], np.asarray(model.components_)
    return abs(1 - np.trace(axes @ scatter @ axes.T) / np.linalg.eigvalsh(scatter)[-COMPONENTS:].sum())


def excess_error(table: Table, model: Any) -> float:
    """The squared error over that of least squares, less 1."""
    v = np.append(model.coef_, -1)
    return abs(v @ table.scatter @ v * np.linalg.inv(table.scatter)[-1, -1] - 1)


def _peer_pca(table: Table, **options: Any) -> Any:
    from dask_ml.decomposition import PCA

    return PCA(COMPONENTS, random_state=0, **options).fit(table.X)


def _peer_incremental(table: Table) -> Any:
    from dask_ml.decomposition import IncrementalPCA

    return IncrementalPCA(COMPONENTS, batch_size=BLOCK_ROWS, svd_solver="full").fit(table.X)


def _peer_regression(table: Table, **options: Any) -> Any:
    from dask_ml.linear_model import LinearRegression

    return LinearRegression(**options).fit(table.X, table.y)


TABLE_CASES: dict[str, tuple[Callable[[Table, Any], float], dict[str, Callable[[Table], Any]]]] = {
    "pca": (
        lost_variance,
        {
            "fastla": lambda table: fastla.PCA(COMPONENTS).fit(table.X),
            "dask-ml full": partial(_peer_pca, svd_solver="full"),
            "dask-ml randomized": partial(_peer_pca, svd_solver="randomized", iterated_power=3),
            "dask-ml incremental": _peer_incremental,
        },
    ),
    "ridge": (
        excess_error,
        {
            "fastla": lambda table: fastla.Ridge(1e-3).fit(table.X, table.y),
            # One Newton step solves least squares, and its loop takes that one before it looks at max_iter.
            "dask-ml newton": partial(_peer_regression, solver="newton", max_iter=0),
        },
    ),
}
RATINGS_CASES = {
    "als": partial(fastla.ALS, 32, regularization=10.0, max_iter=10, random_state=0),
    "implicit": partial(fastla.ImplicitALS, 64, regularization=10.0, alpha=10.0, max_iter=10, random_state=0),
}


def table_runs(case: str, table: Table, only: str, patience: int) -> Iterator[tuple[str, Run | str]]:
    error, entrants = TABLE_CASES[case]
    small = Table(table.X[: 4 * BLOCK_ROWS : 50], table.y[: 4 * BLOCK_ROWS : 50], table.scatter)
    for name, fit in entrants.items():
        if not re.search(only, name):
            continue
        if name != "fastla" and not importlib.util.find_spec("dask_ml"):
            yield name, "not installed"
            continue
        try:
            yield name, measure(LIMIT, fit, small, table, partial(error, table), patience)
        except OutOfTime:
            yield name, f"not done after {patience} s"
        except KilledWorker:
            yield name, "its workers ran out of memory"


def write_ratings(folder: Path, scale: float) -> Path:
    """In a random order."""
    if not (stored := folder / f"ratings{scale}").exists():
        matrix = ratings(RATINGS_SCALE * scale).train.tocoo()
        frame = pd.DataFrame({"user": matrix.row, "item": matrix.col, "value": matrix.data, "click": np.float32(1)})
        frame = frame.sample(frac=1, random_state=0, ignore_index=True)
        dd.from_pandas(frame, npartitions=PARTITIONS).to_parquet(stored, write_index=False)
    return stored


def ratings_runs(case: str, stored: Path) -> Iterator[tuple[str, Run | str]]:
    make, columns = RATINGS_CASES[case], ["user", "item", "value" if case == "als" else "click"]
    data, times = dd.read_parquet(stored, columns=columns), []
    small = data.head(200_000).copy()
    with fastla.num_threads(WORKERS):
        make().fit(small[columns[:2]], small[columns[2]])
        for _ in range(2):
            start, frame = time.perf_counter(), pd.read_parquet(stored, columns=columns)
            expected = make().fit(frame[columns[:2]], frame[columns[2]])
            times.append(time.perf_counter() - start)
    print(f"{case}: {len(frame):,} ratings, {len(expected.user_ids_):,} users, {len(expected.item_ids_):,} items")
    del frame
    yield "fastla in memory", Run(min(times), 0.0)

    def error(model: Any) -> float:
        return abs(model.loss_history_[-1] / expected.loss_history_[-1] - 1)

    warm = dd.from_pandas(small, npartitions=4)
    yield "fastla", measure(RATINGS_LIMIT, lambda frame: make().fit(frame), warm, data, error, rounds=2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="pca, ridge, als or implicit; by default all")
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the full data")
    parser.add_argument("--only", default="", help="the entrants of pca and ridge whose names match this pattern")
    parser.add_argument("--patience", type=int, default=0, help="seconds after which to give up on one of these")
    parser.add_argument("--data", type=Path, help="a folder in which to keep the generated files for the next run")
    arguments = parser.parse_args()
    cases, table, wrong = arguments.cases or [*TABLE_CASES, *RATINGS_CASES], None, False
    if unknown := set(cases) - {*TABLE_CASES, *RATINGS_CASES}:
        parser.error(f"unknown cases: {sorted(unknown)}")
    with tempfile.TemporaryDirectory() as name:
        folder = arguments.data or Path(name)
        for case in cases:
            if case in TABLE_CASES:
                table = table or write_table(folder, arguments.scale)
                print(f"{case}: {table.X.shape[0]:,} x {COLUMNS}, {table.X.nbytes / (WORKERS * LIMIT):.2f} x the limit")
                runs = table_runs(case, table, arguments.only, arguments.patience)
            else:
                runs = ratings_runs(case, write_ratings(folder, arguments.scale))
            for entrant, run in runs:
                if isinstance(run, Run):
                    wrong |= entrant == "fastla" and not run.error < (EQUAL if case in TABLE_CASES else 1e-4)
                    run = f"{run.seconds:7.2f} s  error {run.error:.0e}" + bool(run.peak) * (
                        f"  between workers {run.between_workers / 1e6:,.1f} MB  peak {run.peak / 1e6:,.0f} MB"
                    )
                print(f"  {entrant:22}{run}", flush=True)
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
