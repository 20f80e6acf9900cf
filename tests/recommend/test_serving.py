"""Recommendations, fold-in and files."""

import io
import json
import os
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.exceptions import NotFittedError

from fastla.recommend import ALS, ImplicitALS

USERS, ITEMS = np.array([f"u{i:02}" for i in range(30)]), 10 * np.arange(1, 26)


@pytest.fixture
def table(rng):
    rows, columns = np.nonzero(rng.random((30, 25)) < np.linspace(0.2, 0.7, 25))
    return pd.DataFrame({"user": USERS[rows], "item": ITEMS[columns], "value": rng.integers(1, 6, len(rows))})


@pytest.fixture(params=[ALS, ImplicitALS])
def kind(request):
    return request.param


@pytest.fixture
def model(kind, table):
    return kind(5, 1.0, random_state=0).fit(table[["user", "item"]], table.value)


def ranked(model, user, items):
    scores = model.predict([(user, item) for item in items])
    return np.array(items, int)[np.argsort(-scores, kind="stable")].tolist(), -np.sort(-scores)


def test_predict_is_the_formula(model):
    expected = model.user_factors_[3] @ model.item_factors_[4]
    if isinstance(model, ALS):
        expected += model.global_mean_ + model.user_bias_[3] + model.item_bias_[4]
    assert model.predict([["u03", 50]]) == pytest.approx([expected], abs=1e-5)
    assert model.predict(pd.DataFrame({"item": [50], "user": ["u03"]})) == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize("candidates", [None, [*ITEMS[::2], 7], [ITEMS[i : i + 9] for i in range(31)]])
@pytest.mark.parametrize("exclude", [None, {30, 250, 7}, [ITEMS[i % 5 :: 5] for i in range(31)]])
@pytest.mark.parametrize("exclude_seen", [True, False])
def test_recommend(model, table, candidates, exclude, exclude_seen):
    users = [*USERS, "stranger"]
    items, scores = model.recommend(users, 6, exclude_seen=exclude_seen, candidates=candidates, exclude=exclude)
    for i, user in enumerate(users):
        allowed, banned = (lists[i] if lists and len(lists) == 31 else lists for lists in (candidates, exclude))
        left = set(ITEMS) & set(ITEMS if allowed is None else allowed) - set(() if banned is None else banned)
        best, values = (
            ranked(model, user, sorted(left - set(table.item[(table.user == user) & exclude_seen])))
            if left
            else ([], [])
        )
        assert items[i].tolist() == [*best, *[-1] * 6][:6]
        np.testing.assert_allclose(scores[i], [*values, *[-np.inf] * 6][:6], atol=1e-12)


def test_too_few_results(kind):
    model = kind(2, 1.0).fit([(1, "a"), (1, "b"), (1, "c"), (2, "d"), (2, "e")], [1, 2, 3, 4, 5])
    assert sorted(model.recommend(1, 8)[0]) == ["d", "e"]
    items, scores = model.recommend([1], 8)
    assert (items[0, 2:].tolist(), scores[0, 2:].tolist()) == ([None] * 6, [-np.inf] * 6)
    assert model.recommend([], 8)[0].shape == (0, 8)
    assert len(model.recommend(1, candidates=[])[0]) == 0


def test_unknown_ids_fall_back(model, table):
    found = model.predict([["u000", 10], ["u00", 11], ["zz", -1]])
    if isinstance(model, ALS):
        np.testing.assert_allclose(
            found - model.global_mean_, [model.item_bias_[0], model.user_bias_[0], 0], atol=1e-12
        )
    else:
        np.testing.assert_allclose(found, [(table.item == 10).sum() / 30, 0, 0], rtol=1e-6)


def test_ids_of_the_wrong_type_are_an_error(model):
    for call in (
        lambda: model.predict([[1, 10]]),
        lambda: model.predict([["u00", "10"]]),
        lambda: model.recommend([1, 2]),
        lambda: model.recommend("u00", exclude=["10"]),
        lambda: model.similar_items("10"),
        lambda: model.fold_in_users([[1, 10]], [1]),
    ):
        with pytest.raises(ValueError, match=r"(integers|strings), such as .* but the model's ids are"):
            call()


def test_similar_items(model):
    unit = model.item_factors_ / np.linalg.norm(model.item_factors_, axis=1, keepdims=True)
    items, scores = model.similar_items(ITEMS, 4)
    np.testing.assert_array_equal(items, ITEMS[np.argsort(-unit @ unit.T)[:, 1:5]])
    np.testing.assert_allclose(scores, -np.sort(-unit @ unit.T)[:, 1:5], atol=1e-6)
    assert model.similar_items(10, 3, exclude=items[0, :1])[0].tolist() == items[0, 1:].tolist()
    with pytest.raises(ValueError, match="does not know item 11"):
        model.similar_items([10, 11])


def test_folding_in_a_copy_of_an_item_gives_its_factor(model, table):
    """The items were solved last, so theirs are exact."""
    history, users, old = table[table.item == 50], model.user_factors_.copy(), model.item_factors_.copy()
    model.fold_in_items(history[["user", "item"]].assign(item=5), history.value)
    assert model.item_ids_.tolist() == [5, *ITEMS]
    np.testing.assert_allclose(model.item_factors_, old[[4, *range(25)]], atol=1e-4)
    np.testing.assert_array_equal(model.user_factors_, users)
    for user in *USERS, "stranger":
        assert set(model.recommend(user, 99)[0]) & {5, 50} == (set() if user in set(history.user) else {5, 50})
        assert model.predict([[user, 5]]) == pytest.approx(model.predict([[user, 50]]), abs=1e-4)


@pytest.mark.parametrize("user", ["a new one", "u07"])
def test_folding_in_a_user_solves_the_normal_equations(model, user):
    rows, values, Q = [2, 9, 11], np.array([5.0, 1, 3]), model.item_factors_.astype(float)
    if isinstance(model, ALS):
        Y = np.column_stack([Q[rows], np.ones(3)])
        targets = values - model.global_mean_ - model.item_bias_[rows]
        expected = np.linalg.solve(Y.T @ Y + np.diag([1] * 5 + [5]), Y.T @ targets)[:5]
    else:
        expected = np.linalg.solve(Q.T @ Q + Q[rows].T * (values - 1) @ Q[rows] + np.eye(5), values @ Q[rows])
    others, anonymous = model.recommend(USERS[8:]), model.recommend_for_history([*ITEMS[rows], 7], [*values, 1], 99)
    model.set_params(n_factors=2, regularization=9.0).fold_in_users(
        [(user, i) for i in [*ITEMS[rows], 7]], [*values, 1]
    )
    np.testing.assert_allclose(model.user_factors_[model.user_ids_ == user][0], expected, atol=1e-5)
    np.testing.assert_allclose(model.recommend(user, 99), anonymous)
    assert set(anonymous[0]) == set(ITEMS) - set(ITEMS[rows])
    np.testing.assert_array_equal(model.recommend(USERS[8:]), others)


def test_fold_in_of_matrices_and_features(kind, rng):
    R, F, G = rng.random((20, 15)) * (rng.random((20, 15)) < 0.5), rng.normal(size=(20, 2)), rng.normal(size=(15, 3))
    R[0] = R[:, 0] = 0
    model = kind(3, 0.5, max_iter=100, random_state=0).fit(sparse.csr_array(R), user_features=F, item_features=G)
    np.testing.assert_allclose(model.recommend_for_history([], features=F[0]), model.recommend(0), atol=1e-5)
    model.fold_in_items(sparse.csr_array(R[:, :2]), item_features=G[:2]).fold_in_users(user_features=F[:1])
    np.testing.assert_allclose(model.item_factors_[15:], model.item_factors_[:2], atol=2e-2)
    np.testing.assert_allclose(model.predict([[20, 3], [3, 15]]), model.predict([[0, 3], [3, 0]]), atol=1e-5)
    with pytest.raises(ValueError, match="column for each of the model's 17 items"):
        model.fold_in_users(R)
    with pytest.raises(ValueError, match="fitted with 2 user features"):
        model.fold_in_users(user_features={99: [1, 2, 3]})


def test_a_table_of_all_features_changes_only_the_newcomers(kind, table, rng):
    features = pd.DataFrame(rng.normal(size=(27, 2)), [*ITEMS, 300, 310])
    model = kind(5, 1.0, random_state=0).fit(table[["user", "item"]], table.value, item_features=features[:25])
    before = model.item_factors_.copy()
    model.fold_in_items([["u00", 300]], [5], item_features=features).fold_in_items(item_features=features)
    np.testing.assert_array_equal(model.item_factors_[:25], before)
    assert model.item_factors_[25:].any(axis=1).tolist() == [True, True]
    with pytest.raises(ValueError, match="need ids"):
        model.fold_in_items(item_features=np.ones((1, 2)))


def test_not_fitted(kind, tmp_path):
    for call in kind().predict, kind().recommend, kind().similar_items, kind().fold_in_users, kind().save:
        with pytest.raises(NotFittedError):
            call(tmp_path / "x")


def test_the_model_does_not_share_the_callers_matrix(kind):
    matrix = sparse.csr_array(np.eye(4, dtype=np.float32))
    model = kind(2, 1.0).fit(matrix)
    matrix.indices[:] = 3
    assert 0 not in model.recommend(0)[0]


def test_save_load_and_pickle(kind, table, rng, tmp_path):
    model = kind(np.int64(5), random_state=0, dtype=np.float64)
    model.fit(table[["user", "item"]], table.value, item_features=(ITEMS, rng.normal(size=(25, 2))))
    model.save(tmp_path / "model")
    assert os.listdir(tmp_path) == ["model"]
    copies = kind.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))
    assert pickle.dumps(model).count(b"fastla") == 1
    for copy in model, *copies:
        copy.fold_in_items(item_features={7: [1, 2]})
        assert copy.get_params() == model.get_params()
        assert vars(copy).keys() == vars(model).keys()
        np.testing.assert_array_equal(copy.recommend([*USERS, "x"]), model.recommend([*USERS, "x"]))


def test_damaged_files(model, tmp_path):
    path, kind = tmp_path / "model", type(model)
    model.save(path)
    whole = path.read_bytes()
    arrays = dict(np.load(io.BytesIO(whole), allow_pickle=False))
    with pytest.raises(ValueError, match=f"use {kind.__name__}.load"):
        (ImplicitALS if kind is ALS else ALS).load(path)
    at = whole.index(model._tables[0].tobytes())
    for content in b"", whole[:-30], whole[:200], whole[:at] + b"abcd" + whole[at + 4 :], pickle.dumps(model):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            kind.load(path)
    later = json.dumps(json.loads(arrays["header"].item()) | {"version": 2})
    for change, message in [
        ({"header": later}, "upgrade fastla"),
        ({"seen_indptr": 2 * arrays["seen_indptr"]}, "do not fit"),
        ({"item_table": arrays["item_table"][:, 1:]}, "do not fit"),
        ({"user_ids": arrays["user_ids"].astype(object)}, "damaged"),
    ]:
        with path.open("wb") as file:
            np.savez(file, **arrays | change)
        with pytest.raises(ValueError, match=message):
            kind.load(path)


def test_a_failed_save_keeps_the_file(model, tmp_path, monkeypatch):
    def full(_):
        raise OSError("no space")

    (tmp_path / "model").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        model.save(tmp_path / "model")
    assert ((tmp_path / "model").read_text(), os.listdir(tmp_path)) == ("old", ["model"])


def test_the_names_of_the_id_columns(model, table):
    assert model.feature_names_in_.tolist() == ["user", "item"]
    assert not hasattr(model.fit(table[["user", "item"]].to_numpy(), table.value), "feature_names_in_")
    assert not hasattr(type(model)(), "feature_names_in_")


@pytest.mark.parametrize("side", ["user", "item"])
def test_after_a_fold_in_each_user_has_seen_the_new_history(model, table, rng, side):
    ids = {"user": USERS, "item": ITEMS} | {side: {"user": ["a", "u07", "u075", "z"], "item": [5, 70, 75, 999]}[side]}
    new = pd.DataFrame({name: rng.choice(own, 60) for name, own in ids.items()})
    getattr(model, f"fold_in_{side}s")(new, rng.integers(1, 6, 60))
    seen = pd.concat([table[~table[side].isin(new[side])], new]).groupby("user")["item"].agg(set)
    for user in model.user_ids_.tolist():
        assert set(model.recommend(user, 99)[0]) == set(model.item_ids_) - seen[user]


def test_counts_of_one_item_in_a_history_add_up(table):
    model = ImplicitALS(5, 1.0, random_state=0).fit(table[["user", "item"]], table.value)
    found = model.recommend_for_history([30, 10, 30, 50, 50, 7, 60], [1, 2, 3, 2, -2, 1, 0], 99)
    np.testing.assert_equal(found, model.recommend_for_history([10, 30], [2, 4], 99))
