"""On worker processes, which the tests start on the loopback interface."""

import contextlib
import itertools
import os

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from distributed import Client, LocalCluster, futures_of
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import fastla
from fastla._distributed.als import SpreadSide
from fastla._distributed.graph import compute, task
from tests.distributed.helpers import assert_same_fit, blocks, both, frame, ratings, table
from tests.distributed.test_als import COMMON, PAIRS, same
from tests.distributed.test_fit import MORE_PASSES, ONE_PASS, problem

pytestmark = [pytest.mark.slow, pytest.mark.process]


@contextlib.contextmanager
def started():
    options = {"host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="2GB", **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def shared():
    with started() as client:
        yield client


@pytest.fixture(autouse=True)
def client(request):
    """A test that ends a worker has a cluster of its own."""
    own = "dies" in request.node.name
    manager = started() if own else contextlib.nullcontext(request.getfixturevalue("shared"))
    with manager as client, client.as_current():
        yield client


def die_once(block, marker, block_id=None):
    """End the worker that first gets the fourth block."""
    if block_id[0] == 3:
        with contextlib.suppress(FileExistsError):
            marker.touch(exist_ok=False)
            os._exit(1)
    return block


@pytest.mark.parametrize("model", ONE_PASS + MORE_PASSES, ids=repr)
def test_the_fit_is_that_in_memory(rng, model):
    assert_same_fit(*both(model, *problem(rng, model, True), spread=frame))


def test_ill_conditioned_data(rng):
    X = np.linspace(0.2, 1.5, 300)[:, None] ** np.arange(1, 11)
    found, expected = both(fastla.LinearRegression(), X, rng.normal(size=300))
    assert_allclose(found.coef_, expected.coef_, rtol=1e-11)


@pytest.mark.parametrize("model", [fastla.ALS(8, **COMMON), fastla.ImplicitALS(8, **COMMON)], ids=type)
def test_recommenders(rng, model):
    same(model, ratings(rng), item_features=rng.normal(size=(55, 3)))


def test_lazy_predictions(rng):
    X, y = table(rng)
    model = fastla.SVC().fit(X, y > 2)
    lazy = model.predict(frame(X))
    assert isinstance(lazy, da.Array)
    assert_array_equal(lazy.compute(), model.predict(X))


@pytest.mark.parametrize("model", [fastla.Ridge(), fastla.PCA(3)], ids=repr)
def test_a_worker_dies_during_a_pass(rng, tmp_path, model):
    X, y = table(rng)
    marker = tmp_path / "died"
    found = clone(model).fit(blocks(X).map_blocks(die_once, marker, meta=X[:0]), y)
    assert marker.exists()
    assert_same_fit(found, clone(model).fit(X, y))


@pytest.mark.parametrize("model", [fastla.ALS(8, 2.0, **COMMON), fastla.ImplicitALS(8, **COMMON)], ids=type)
def test_a_worker_dies_between_sweeps(rng, tmp_path, client, monkeypatch, model):
    df, calls, solve, before = ratings(rng), itertools.count(), SpreadSide.solve, set(client.nthreads())

    def solve_after_a_loss(side, *arguments):
        if next(calls) == 3:
            (holder, *_), *_ = client.who_has(futures_of(side.blocks[0])).values()
            with contextlib.suppress(OSError):
                client.run(os._exit, 1, workers=[holder])
        return solve(side, *arguments)

    frame(df).to_parquet(tmp_path)
    monkeypatch.setattr(SpreadSide, "solve", solve_after_a_loss)
    found = clone(model).fit(dd.read_parquet(tmp_path))
    assert before - set(client.nthreads())
    assert_same_fit(found, clone(model).fit(df[PAIRS], df.value), 1e-7)


def test_each_worker_keeps_its_blocks_of_ratings(rng, client, monkeypatch):
    holders, solve = set(), SpreadSide.solve

    def watched(side, *arguments):
        holders.update((b, *client.who_has(futures_of(block))[block.key]) for b, block in enumerate(side.blocks))
        return solve(side, *arguments)

    monkeypatch.setattr(SpreadSide, "solve", watched)
    fastla.ImplicitALS(8, max_iter=4).fit(frame(ratings(rng)))
    assert holders == set(enumerate(sorted(client.nthreads())))


def test_a_task_takes_one_core(client):
    client.run(fastla.set_num_threads, 4)
    assert compute(task(fastla.get_num_threads)) == (1,)


def test_a_width_beyond_a_workers_limit_is_refused():
    with pytest.raises(MemoryError, match="a worker is limited to 2,000,000,000"):
        fastla.PCA().fit(da.zeros((10, 7000)))


@pytest.mark.parametrize("parts", [1, 3])
def test_a_frame_that_the_workers_shuffle(rng, parts):
    df, model = ratings(rng), fastla.RidgeCV(scoring="neg_mean_absolute_error")
    spread = dd.from_pandas(df, npartitions=2).shuffle("item", npartitions=parts, shuffle_method="p2p")
    assert_same_fit(fastla.Ridge().fit(spread[PAIRS], spread.value), fastla.Ridge().fit(df[PAIRS], df.value))
    assert_same_fit(clone(model).fit(spread[PAIRS], spread.value), model.fit(df[PAIRS], df.value))


def test_blocks_that_are_on_the_workers_already(rng):
    X, y = table(rng)
    assert_same_fit(fastla.Ridge().fit(2 * blocks(X).persist(), y), fastla.Ridge().fit(2 * X, y))
