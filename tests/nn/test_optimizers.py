import pickle

import numpy as np
import pytest

from fastla.nn import SGD, Adam
from tests.nn.reference import close
from tests.storage import LAYOUTS


def descend(w, grads, lr, momentum=0, nesterov=False, weight_decay=0):
    m = 0
    for g in grads:
        g = g + weight_decay * w
        m = momentum * m + g
        w = w - lr * (g + momentum * m if nesterov else m)
    return w


def adam(w, grads, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, decoupled_weight_decay=False):
    m = v = 0
    for t, g in enumerate(grads, 1):
        w, g = (w * (1 - lr * weight_decay), g) if decoupled_weight_decay else (w, g + weight_decay * w)
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g * g
        w = w - lr * m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)
    return w


@pytest.mark.parametrize(
    ("kind", "textbook", "options"),
    [
        (SGD, descend, {}),
        (SGD, descend, {"momentum": 0.9, "weight_decay": 0.1}),
        (SGD, descend, {"momentum": 0.9, "nesterov": True}),
        (Adam, adam, {}),
        (Adam, adam, {"betas": (0.0, 0.5), "eps": 0.1, "weight_decay": 0.1}),
        (Adam, adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ],
)
def test_steps_follow_the_textbook(rng, dtype, kind, textbook, options):
    shapes = (), (0,), (7,), (3, 2, 5), (4095,), (4097,), (300, 150)
    arrays = [rng.normal(size=shape).astype(dtype) for shape in shapes]
    grads = [rng.normal(size=(4, *shape)).astype(dtype) for shape in shapes]
    expected = [textbook(w.astype(float), g.astype(float), 0.1, **options) for w, g in zip(arrays, grads, strict=True)]
    optimizer = kind(arrays, 0.1, **options)
    for step in zip(*grads, strict=True):
        optimizer.step(step)
    for actual, exact in zip(arrays, expected, strict=True):
        close(actual, exact)


@pytest.mark.parametrize("layout", ["fortran", "strided", "reversed", "unaligned"])
@pytest.mark.parametrize("gradient_layout", LAYOUTS)
def test_storage(rng, layout, gradient_layout):
    start, grads = rng.normal(size=(5, 9)), rng.normal(size=(3, 5, 9))
    w = LAYOUTS[layout](start.copy())
    optimizer = Adam([w], 0.1)
    for grad in grads:
        optimizer.step([LAYOUTS[gradient_layout](grad)])
    close(w, adam(start, grads, 0.1))


def test_skipping_scheduling_and_pickling(rng):
    grads = rng.normal(size=(3, 4))
    optimizer = Adam([np.zeros(4), np.zeros(4)], 0.1)
    optimizer.step([grads[0], None])
    optimizer = pickle.loads(pickle.dumps(optimizer))
    optimizer.step(grads[1:])
    optimizer.lr = 0
    optimizer.step(grads[1:])
    close(optimizer.parameters[0], adam(0, grads[:2], 0.1))
    close(optimizer.parameters[1], adam(0, grads[2:], 0.1))


def test_a_gradient_may_be_a_view_of_a_parameter():
    w = np.arange(100.0)
    SGD([w[1:]], 1).step([w[:-1]])
    assert (w[1:] == 1).all()
    a, b = np.ones(3), np.full(3, 2.0)
    SGD([a, b], 0.5).step([b, a])  # the gradient of a'b
    assert (a == 0).all() and (b == 1.5).all()


def test_subnormal_numbers_still_work_after_a_step():
    Adam([np.ones(3)]).step([np.ones(3)])
    assert (np.array([1e-308]) / 100).view(np.int64) > 0


def test_adam_is_far_quicker_than_descent_on_an_ill_conditioned_quadratic():
    curvature = np.geomspace(1, 1000, 20)

    def steps(kind, lr):
        w = np.ones(20)
        optimizer = kind([w], lr)
        while np.abs(w).max() > 1e-3 and optimizer.steps[0] < 5000:
            optimizer.step([curvature * w])
        return optimizer.steps[0]

    assert 20 * steps(Adam, 0.1) < steps(SGD, 2 / 1001)  # the best fixed rate for descent


def test_a_refused_step_changes_nothing():
    arrays = [np.zeros(2), np.zeros(3)]
    optimizer = Adam(arrays)
    for grads, message in ([np.ones(2)], "one entry for each"), ([np.ones(2)] * 2, r"gradients\[1\] must have shape"):
        with pytest.raises(ValueError, match=message):
            optimizer.step(grads)
    assert not arrays[0].any() and optimizer.steps == [0, 0]


W = np.ones(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SGD(W), "in a list"),
        (lambda: SGD([]), "empty"),
        (lambda: SGD([W, W]), "twice"),
        (lambda: SGD([[1.0]]), "got list"),
        (lambda: SGD([np.arange(3)]), "got int"),
        (lambda: SGD([np.broadcast_to(W, (2, 3))]), "read-only"),
        (lambda: SGD([W], -1), "lr"),
        (lambda: SGD([W], momentum=1), "momentum"),
        (lambda: Adam([W], betas=0.9), "betas"),
        (lambda: Adam([W], betas=(0.9, 1)), r"betas\[1\]"),
        (lambda: Adam([W], eps=0), "eps"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
