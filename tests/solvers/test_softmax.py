import numpy as np
import pytest
from scipy import special

from fastla._solvers.logistic import Newton
from fastla._solvers.softmax import softmax


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1, 3), (9001, 2), (9001, 3), (301, 17), (5, 2500)])
@pytest.mark.parametrize("spread", [0.01, 10])
def test_probabilities_and_their_logarithms(shape, dtype, spread):
    scores = np.random.default_rng(0).normal(100, spread, shape).astype(dtype)
    logs, eps = special.log_softmax(scores.astype(np.float64), axis=1), np.finfo(dtype).eps
    found = softmax(scores.copy("F"))
    assert found.dtype == dtype
    np.testing.assert_allclose(found, np.exp(logs), rtol=100 * eps, atol=1e-37)
    np.testing.assert_allclose(softmax(scores, logs=True), logs, rtol=10 * eps, atol=1e-15)


def test_ties_certainty_and_overflow():
    scores = np.array([[2, 2, 2], [0, -50, -50], [np.inf, 0, -np.inf], [np.nan, 1, 2], [1, np.nan, 2]])
    tiny, unknown = np.exp(-50), [[np.nan] * 3] * 2
    np.testing.assert_allclose(softmax(scores.copy()), [[1 / 3] * 3, [1, tiny, tiny], [1, 0, 0], *unknown])
    logs = [[-np.log(3)] * 3, [-2 * tiny, -50, -50], [0, -np.inf, -np.inf], *unknown]
    np.testing.assert_allclose(softmax(scores, logs=True), logs)
    np.testing.assert_allclose(softmax(np.array([50.0, -1e4]), logs=True), [[-50, -tiny], [0, -1e4]])


@pytest.mark.parametrize("n, p, k", [(37, 4, 9), (4501, 8, 3)])
def test_the_multinomial_loss_and_its_derivatives(n, p, k):
    rng = np.random.default_rng(0)
    x, labels, w = rng.normal(3, 1, (n, p)), np.arange(n) % k, rng.dirichlet(np.ones(n))
    theta, v = rng.normal(0, 0.3, (2, k, p + 1))
    newton = Newton(x, labels, k, w, 0.0, True)
    z, point = np.c_[x - w @ x, np.ones(n)], newton.at(theta)
    chances = special.softmax(z @ theta.T, axis=1)
    curvature = chances[:, :, None] * (np.eye(k) - chances[:, None])
    hessian = np.einsum("n,nab,ni,nj->aibj", w, curvature, z, z, optimize=True).reshape(theta.size, -1)
    assert point.objective == pytest.approx(-w @ np.log(chances[np.arange(n), labels]), rel=1e-13)
    np.testing.assert_allclose(point.descent, (np.eye(k)[labels] - chances).T * w @ z, atol=1e-14)
    np.testing.assert_allclose(newton.hessian(point), hessian, atol=1e-14)
    np.testing.assert_allclose(newton.times(point, False, v).ravel(), hessian @ v.ravel(), atol=1e-14)
