import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from fastla import ALS, ImplicitALS, holdout_split
from fastla._distributed import als
from tests.distributed.helpers import Counted, assert_same_fit, blocks, frame, ratings

PAIRS = ["user", "item"]
COMMON = {"max_iter": 3, "random_state": 0, "dtype": np.float64}


def same(model, df, tolerance=1e-7, **more):
    found, expected = clone(model).fit(frame(df), **more), clone(model).fit(df[PAIRS], df.value, **more)
    assert_same_fit(found, expected, tolerance, skip=())
    assert_array_equal(found.recommend(found.user_ids_, 3)[0], expected.recommend(found.user_ids_, 3)[0])
    return found


@pytest.mark.parametrize(
    "model",
    [
        ALS(8, 2.0, **COMMON),
        ALS(3, **COMMON),
        ALS(8, 0.1, use_bias=False, scale_by_count=True, **COMMON),
        ALS(4, 2.0, nonnegative=True, **COMMON),
        ImplicitALS(8, alpha=20, **COMMON),
        ImplicitALS(3, alpha=0.01, **COMMON),
    ],
    ids=repr,
)
def test_the_same_seed_gives_the_same_model(rng, model):
    same(model, ratings(rng, 5000))


def test_float32(rng):
    df, model = ratings(rng), ImplicitALS(8, max_iter=3, random_state=0)
    assert_same_fit(clone(model).fit(frame(df)), model.fit(df[PAIRS], df.value), 1e-3)


def test_weights_features_and_validation(rng):
    df, held, weights = ratings(rng), ratings(rng, 200), rng.integers(3, size=3000) * 1.5
    weights[1000] = 0  # a whole block
    features = {"user_features": {i: rng.normal(size=2) for i in range(-20, 900, 7)}}
    features["item_features"] = rng.normal(size=(55, 3))
    model = ALS(8, 0.1, scale_by_count=True, **COMMON)
    same(model, df, sample_weight=weights, validation=(held[PAIRS], held.value), **features)
    same(ImplicitALS(8, **COMMON), df, validation=(frame(held[PAIRS]), 1), **features)


def test_text_ids_in_a_folder_of_parquet_files(rng, tmp_path):
    df = ratings(rng).astype({"user": str})
    frame(df).to_parquet(tmp_path)
    stored, model = dd.read_parquet(tmp_path), ALS(8, 2.0, **COMMON)
    found, expected = clone(model).fit(stored), clone(model).fit(df[PAIRS], df.value)
    assert_same_fit(found, expected, 1e-7)
    lazy = found.predict(stored)
    assert isinstance(lazy, da.Array)
    assert_allclose(lazy.compute(), expected.predict(df[PAIRS]), rtol=1e-6)
    assert found.score(stored[PAIRS], stored.value) == pytest.approx(expected.score(df[PAIRS], df.value))


@pytest.mark.parametrize("model", [ALS(2, 1.0, **COMMON), ImplicitALS(2, **COMMON)], ids=repr)
def test_a_frame_of_three_columns_serves_after_the_fit_too(rng, model):
    df, held = ratings(rng), ratings(rng, 200)
    found = clone(model).fit(frame(df.astype({"user": "category"})), validation=frame(held))
    expected = clone(model).fit(df[PAIRS], df.value, validation=(held[PAIRS], held.value))
    assert found.score(frame(held)) == pytest.approx(expected.score(held[PAIRS], held.value))
    assert_same_fit(found.fold_in_users(frame(held)), expected.fold_in_users(held[PAIRS], held.value), 1e-7)


def test_the_source_is_read_once(rng):
    pairs = ratings(rng)[PAIRS].to_numpy()
    counted, model = Counted(pairs), ImplicitALS(8, **COMMON)
    assert_same_fit(clone(model).fit(counted.array, 1), model.fit(pairs, 1), 1e-7)
    assert counted.passes == 1


@pytest.mark.parametrize("model", [ALS(8, **COMMON), ImplicitALS(2, **COMMON)], ids=repr)
def test_fewer_users_than_blocks(rng, model):
    df = ratings(rng, 8, 1, 9)
    df.loc[0, "value"] = 0
    found, expected = clone(model).fit(frame(df)), clone(model).fit(df[PAIRS], df.value)
    assert_allclose(found.predict(df[PAIRS]), expected.predict(df[PAIRS]), atol=1e-6)


def test_a_block_is_sent_only_the_factors_that_it_needs(rng, monkeypatch):
    users = np.arange(3000) // 10
    pairs, sent, send = np.c_[users, users // 10 * 10 + np.arange(3000) % 10], [], als._send
    monkeypatch.setattr(als, "_send", lambda *inputs: sent.append(rows := send(*inputs)) or rows)
    ImplicitALS(8, max_iter=1).fit(blocks(pairs), 1)
    # Communities of ten users and ten items, of which a cut between blocks can part two on each side.
    assert 600 <= sum(map(len, sent[: 2 * 3 * 3])) <= 640


def test_bad_input_is_named(rng):
    df = ratings(rng)
    holed, texts = df.assign(value=df.value.where(df.index != 2000)), df.astype({"user": str})
    mixed = dd.from_map(lambda part: (df, texts)[part], [0, 1], meta=df[:0], enforce_metadata=False)
    cases = [
        ("three columns", frame(df[PAIRS])),
        ("three columns", blocks(df.to_numpy())),
        ("y contains NaN", frame(holed)),
        ("user ids are strings", mixed),
        ("no observed entries", frame(df)[frame(df).value > 99]),
        ("all are zero", frame(df), None, 0),
    ]
    for message, *arguments in cases:
        with pytest.raises(ValueError, match=message):
            ALS(2, 1.0).fit(*arguments)
    with pytest.raises(ValueError, match="overflowed"):
        ImplicitALS(8, alpha=1e38).fit(frame(df))


def test_three_columns_are_matched_by_name_after_the_fit(rng):
    df = ratings(rng)
    model = ALS(2, 1.0, **COMMON).fit(frame(df))
    assert model.score(frame(df[["value", "item", "user"]])) == pytest.approx(model.score(df[PAIRS], df.value))
    with pytest.raises(ValueError, match="in memory"):
        holdout_split(frame(df[PAIRS]), frame(df.value))
