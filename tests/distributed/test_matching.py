"""Each row of X must meet its own target and weight."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastla import LinearDiscriminantAnalysis as LDA
from fastla import Ridge, RidgeCV
from fastla._distributed.blocks import Blocks
from fastla._distributed.graph import compute, fused
from tests.distributed.helpers import assert_same_fit, blocks, frame, table

NAMES = ["a", "b", "c"]


@pytest.fixture
def df(rng):
    X, y = table(rng, p=3)
    return pd.DataFrame(X, columns=NAMES).assign(y=y, key=rng.integers(7, size=300))


@pytest.fixture
def shuffled(df):
    """Its rows come in a new order in every pass, as they may after any shuffle."""
    rng, spread = np.random.default_rng(0), dd.from_pandas(df, npartitions=4).shuffle("key", shuffle_method="disk")
    return spread.map_partitions(lambda part: part.iloc[rng.permutation(len(part))], meta=df[:0])


def test_the_same_index_in_another_order_is_refused(df):
    mixed = df.sample(frac=1, random_state=0)
    within = frame(df[NAMES]).map_partitions(lambda part: part[::-1])
    for X, y in (dd.from_pandas(mixed[NAMES], npartitions=3), mixed.y), (within, frame(df.y)), (within, df.y):
        with pytest.raises(ValueError, match="same index in different orders"):
            Ridge().fit(X, y)
    expected = Ridge().fit(mixed[NAMES], mixed.y)
    assert_same_fit(Ridge().fit(dd.from_pandas(mixed[NAMES], npartitions=3, sort=False), mixed.y), expected)
    assert_same_fit(Ridge().fit(frame(mixed[NAMES]), frame(mixed.y.set_axis(range(500, 800)))), expected)


def test_an_array_beside_a_frame_that_dask_sorted_is_refused(df):
    mixed, expected = df.sample(frac=1, random_state=0), Ridge().fit(df[NAMES], df.y)
    X, y = dd.from_pandas(mixed, npartitions=3)[NAMES] + 0, mixed.y.to_numpy()
    for call, args in (Ridge().fit, [y]), (expected.score, [list(y)]), (Ridge().fit, [df.y, np.abs(y)]):
        with pytest.raises(ValueError, match="has no index"):
            call(X, *args)
    assert_same_fit(Ridge().fit(X, mixed.y.sort_index()), expected)
    assert_same_fit(Ridge().fit(dd.from_pandas(mixed[NAMES], npartitions=3, sort=False), y), expected)
    assert_same_fit(Ridge().fit(dd.from_pandas(df[NAMES], npartitions=3), df.y.to_numpy()), expected)


def test_columns_of_a_shuffled_frame_stay_together_beside_an_array(df, shuffled):
    found = Ridge().fit(shuffled[NAMES], shuffled.y, np.full(300, 2.0))
    assert_same_fit(found, Ridge().fit(df[NAMES], df.y, 2.0))


@pytest.mark.parametrize("method", ["disk", "p2p"])
def test_arrays_that_are_shuffled_apart_are_refused(df, method):
    spread = dd.from_pandas(df, npartitions=4).shuffle("key", shuffle_method=method)
    for X in spread[NAMES], spread[NAMES].values:
        with pytest.raises(ValueError, match="shuffled separately"):
            Ridge().fit(X, spread.y.values)


def test_arrays_from_one_shuffle_are_taken(df, shuffled):
    both, kept, expected = shuffled.values, shuffled.persist(), Ridge().fit(df[NAMES].to_numpy(), df.y)
    assert_same_fit(Ridge().fit(both[:, :3], both[:, 3]), expected)
    assert_same_fit(Ridge().fit(kept[NAMES].values, kept.y.values), expected)


@pytest.mark.parametrize("cv", [None, 3])
def test_a_scorer_gets_predictions_and_targets_in_one_order(df, shuffled, cv):
    model = RidgeCV([0.1, 30], scoring="neg_mean_absolute_error", cv=cv)
    found = model.fit(shuffled[NAMES], shuffled.y).best_score_
    assert found == pytest.approx(model.fit(df[NAMES], df.y).best_score_, rel=0.1 if cv else 1e-9)


@pytest.mark.parametrize("dtype", ["Int64", "boolean", "category", "string"])
@pytest.mark.parametrize("parts", [1, 2, 7])
def test_labels_that_are_cut_anew_keep_their_type(df, dtype, parts):
    y = (df.y > df.y.median()).astype(int).astype(dtype)
    assert_same_fit(LDA().fit(frame(df[NAMES]), dd.from_pandas(y, npartitions=parts)), LDA().fit(df[NAMES], y))


def test_columns_are_judged_by_their_values(df):
    X, expected = frame(df[["a", "key"]]).astype({"key": "category"}), Ridge().fit(df[["a", "key"]], df.y)
    assert_same_fit(Ridge().fit(X, df.y), expected)
    assert_allclose(expected.predict(X).compute(), expected.predict(df[["a", "key"]]))
    with pytest.raises(ValueError, match=r"X.*'word'"):
        Ridge().fit(frame(df[NAMES].assign(c="word")), df.y)


def test_other_forms_of_targets_and_weights(rng):
    X, y = table(rng)
    assert_same_fit(Ridge().fit(blocks(X), y, da.full(4, 3.0).mean()), Ridge().fit(X, y, 3.0))
    for other in dask.delayed(y), sparse.csr_array(X):
        with pytest.raises(ValueError, match="y must be a dense array"):
            Ridge().fit(blocks(X), other)


def test_blocks_that_share_nothing_are_one_task_each():
    def stored(*shape):
        return da.concatenate([da.from_delayed(dask.delayed(np.full)(shape, i), shape, int) for i in range(3)])

    def sums(X, y):
        return fused(Blocks(X, y=y).map(lambda x, y: x.sum() + y.sum()))

    apart, centred = sums(stored(5, 2), stored(5)), sums(stored(5, 2), (y := stored(5)) - y.max())
    assert compute(*apart) == (0, 15, 30) and len(apart[0].dask) == 3
    assert compute(*centred) == (-10, 5, 20) and len(centred[0].dask) > 3
    with dask.annotate(retries=2):
        assert len(sums(stored(5, 2), stored(5))[0].dask) > 3
