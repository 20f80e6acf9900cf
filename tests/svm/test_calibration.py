import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.model_selection import StratifiedKFold

from fastla._solvers.svm.calibration import fit_sigmoid
from fastla.svm._folds import stratified_folds


@given(
    st.integers(0, 999),
    st.integers(2, 300),
    st.sampled_from([0, 1, 30]),
    st.sampled_from([1e-6, 1, 1e6]),
    st.sampled_from([1, 1e4]),
)
def test_the_gradient_of_the_loss_vanishes(seed, n, gap, weight, outlier):
    rng = np.random.default_rng(seed)
    positive, weights = np.arange(n) <= rng.integers(n - 1), weight * rng.uniform(0.1, 2, n)
    scores = rng.standard_normal(n) + gap * positive
    scores[0] *= outlier
    a, b = fit_sigmoid(scores, positive, weights)
    ones, zeros = weights[positive].sum(), weights[~positive].sum()
    pull = weights * (expit(-a * scores - b) - np.where(positive, (ones + 1) / (ones + 2), 1 / (zeros + 2)))
    assert_allclose([pull.sum(), pull @ scores / np.abs(scores).max()], 0, atol=1e-9 * weights.sum())


@pytest.mark.parametrize(("unit", "origin"), [(1e-9, 0), (1e-6, -1), (1e12, 0)])
def test_the_units_of_the_scores_change_no_probability(rng, unit, origin):
    positive = rng.random(200) < 0.3
    scores, ones = rng.standard_normal(200) + 2 * positive, np.ones(200)
    (a, b), (c, d) = fit_sigmoid(scores, positive, ones), fit_sigmoid(scores * unit + origin, positive, ones)
    assert_allclose(c * (scores * unit + origin) + d, a * scores + b, atol=1e-6)


def test_equal_scores_give_the_mean_target():
    a, b = fit_sigmoid(np.full(4, 3.0), np.arange(4) < 1, np.ones(4))
    assert a == 0
    assert expit(-b) == pytest.approx((2 / 3 + 3 / 5) / 4)


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("count", [2, 5])
def test_folds_are_scikit_learns(rng, count, seed):
    labels = rng.choice([7, 0, 2], 83, p=[0.6, 0.2, 0.2])
    folds = stratified_folds(labels, count, seed)
    splits = StratifiedKFold(count, shuffle=seed is not None, random_state=seed).split(labels, labels)
    assert [np.flatnonzero(folds == fold).tolist() for fold in range(count)] == [test.tolist() for _, test in splits]
