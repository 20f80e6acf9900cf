import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from sklearn import neural_network as theirs
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastla
from fastla._runtime.machine import VECTOR_BYTES
from fastla._solvers.layers import ACTIVATIONS
from fastla._solvers.mlp import Trainer
from fastla.kernels.mlp import BINARY, POISSON, SOFTMAX, SQUARED
from fastla.neural_network import MLPClassifier, MLPRegressor
from tests.nn import reference

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

TARGETS = {
    "binary": lambda X: np.where(X[:, 0] > X[:, 1], "yes", "no"),
    "multiclass": lambda X: 10 * X[:, :3].argmax(axis=1),
    "multilabel": lambda X: (X[:, :3] > 0).astype(int),
    "continuous": lambda X: X[:, 0] - np.sin(X[:, 1]),
    "several": lambda X: np.abs(X[:, :2]),
    "counts": lambda X: np.floor(np.exp(X[:, 0] / 2)),
}


def make(task, library=fastla.neural_network, **options):
    options = {"hidden_layer_sizes": (9, 5), "max_iter": 4, "batch_size": 32, "random_state": 0} | options
    if task in ("binary", "multiclass", "multilabel"):
        return library.MLPClassifier(**options)
    return library.MLPRegressor(loss="poisson" if task == "counts" else "squared_error", **options)


def assert_same(model, other, tolerance=1e-9):
    for ours, expected in zip(model.coefs_ + model.intercepts_, other.coefs_ + other.intercepts_, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=tolerance, strict=True)
    assert model.loss_ == pytest.approx(other.loss_, abs=tolerance)


@pytest.fixture
def X(rng):
    return rng.normal(size=(101, 6))


@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic", "identity"])
@pytest.mark.parametrize("loss", [SQUARED, POISSON, BINARY, SOFTMAX])
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_the_gradient_agrees_with_finite_differences(rng, activation, loss, storage):
    X, weights = rng.normal(size=(40, 3)), rng.random(40)
    y = rng.integers(3, size=(40, 1)) if loss == SOFTMAX else rng.integers(2 if loss == BINARY else 4, size=(40, 3))
    trainer = Trainer(storage(X), y, weights, [3, 4, 2, 3], (ACTIVATIONS[activation], loss), 0.3, 33)
    parameters = rng.normal(size=len(trainer.parameters)) / 2

    def objective():
        layers, f = trainer.split(parameters), reference.ACTIVATIONS.get(activation, lambda z: z)
        z = f(f(X @ layers[0] + layers[3]) @ layers[1] + layers[4]) @ layers[2] + layers[5]
        terms = {
            SQUARED: lambda: (z - y) ** 2 / 2,
            POISSON: lambda: special.kl_div(y, np.exp(z)),
            BINARY: lambda: np.logaddexp(0, z) - y * z,
            SOFTMAX: lambda: -np.take_along_axis(special.log_softmax(z, axis=1), y, 1),
        }[loss]()
        return (weights @ terms.sum(axis=1) + 0.15 * sum(np.square(w).sum() for w in layers[:3])) / weights.sum()

    value, gradient = trainer.objective(parameters, np.arange(40))
    assert value == pytest.approx(objective(), rel=1e-12)
    np.testing.assert_allclose(gradient, reference.finite_differences(objective, parameters), atol=1e-7)


@pytest.mark.parametrize("solver", ["sgd", "lbfgs"])
@pytest.mark.parametrize("vectors", [1, 2, 3, 4, 5, 7, 8, 13])
def test_sparse_input_gives_the_dense_network_at_every_width(X, solver, vectors):
    X = np.maximum(X, 0)
    for units in vectors * VECTOR_BYTES // 8 - np.arange(2):
        options = {"hidden_layer_sizes": (units,), "solver": solver, "max_iter": 2}
        dense, ours = (make("several", **options).fit(data, X[:, :2]) for data in (X, sparse.csr_array(X)))
        assert_same(ours, dense)
        np.testing.assert_allclose(ours.predict(sparse.csr_array(X)), dense.predict(X), atol=1e-9)


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 0.1},
        {"activation": "tanh", "shuffle": False, "beta_1": 0.5, "beta_2": 0.9, "epsilon": 1e-3},
        {"solver": "sgd", "activation": "logistic", "learning_rate": "invscaling", "power_t": 0.1},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 1, "n_iter_no_change": 1, "max_iter": 30},
        {"solver": "sgd", "nesterovs_momentum": False, "momentum": 0.5, "hidden_layer_sizes": (), "batch_size": "auto"},
        {"early_stopping": True, "validation_fraction": 0.3, "learning_rate_init": 0.05, "max_iter": 20, "tol": 0.01},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_a_seed_gives_the_network_of_scikit_learn(X, task, options):
    y = TARGETS[task](X)
    model, other = (make(task, library, **options).fit(X, y) for library in (fastla.neural_network, theirs))
    assert_same(model, other)
    for name in ["n_iter_", "t_", "n_layers_", "n_outputs_", "out_activation_", "best_loss_", "best_validation_score_"]:
        assert getattr(model, name) == pytest.approx(getattr(other, name))
    assert model.loss_curve_ == pytest.approx(other.loss_curve_)
    assert model.validation_scores_ == pytest.approx(other.validation_scores_)
    assert model.predict(X).ravel() == pytest.approx(other.predict(X).ravel())
    for method in ("predict_proba", "predict_log_proba") if hasattr(other, "classes_") else ():
        np.testing.assert_allclose(getattr(model, method)(X), getattr(other, method)(X), atol=1e-9)


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel", "continuous", "counts"])
def test_lbfgs_takes_the_steps_of_scikit_learn(rng, task):
    X, weights = rng.normal(size=(1030, 6)), rng.random(1030)
    models = [make(task, library, solver="lbfgs", max_iter=8) for library in (fastla.neural_network, theirs)]
    with pytest.warns(ConvergenceWarning, match="lbfgs"):
        models[0].fit(X, TARGETS[task](X), weights)
    assert_same(models[0], models[1].fit(X, TARGETS[task](X), weights), 1e-7)
    assert not hasattr(models[0], "partial_fit")


@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.parametrize("task", ["multiclass", "multilabel", "several"])
def test_partial_fit_warm_start_and_pickles_go_on_as_in_scikit_learn(X, solver, task):
    y, models = TARGETS[task](X), []
    classes = {"multiclass": {"classes": [0, 10, 20]}, "multilabel": {"classes": [0, 1, 2]}}.get(task, {})
    for library in fastla.neural_network, theirs:
        model = make(task, library, solver=solver, batch_size="auto", learning_rate="invscaling")
        for rows in slice(1), slice(50), slice(50, None):
            model = pickle.loads(pickle.dumps(model.partial_fit(X[rows], y[rows], **classes)))
        models.append(model.set_params(warm_start=True).fit(X, y).partial_fit(X, y))
    assert_same(*models)
    assert models[0].loss_curve_ == pytest.approx(models[1].loss_curve_)


@pytest.mark.parametrize("density", [0.1, 1])
@pytest.mark.parametrize("units", [(64,), (131, 33), (530,)])
def test_wide_layers_on_any_threads(rng, dtype, density, units):
    X = (rng.normal(size=(300, 270)) * (rng.random((300, 270)) < density)).astype(dtype)
    X[7] = 0
    y, options = rng.integers(19, size=300), {"hidden_layer_sizes": units, "batch_size": 130, "max_iter": 1}
    options |= {"solver": "sgd", "learning_rate_init": 0.1, "activation": "tanh"}
    models = []
    for threads in (1, 3):
        with fastla.num_threads(threads):
            models.append(make("multiclass", **options).fit(X, y))
    assert_same(*models, 0)
    other = make("multiclass", theirs, **options).fit(X, y)
    assert_same(models[0], other, 100 * float(np.finfo(dtype).eps))
    for data in X, X[:1], sparse.csr_array(X):
        reference.close(models[0].predict_proba(data), other.predict_proba(data))
    assert models[0].predict_proba(X).dtype == dtype


def test_labels_in_other_containers(X):
    y, labels = TARGETS["binary"](X), TARGETS["multilabel"](X)
    expected = make("binary").fit(X, y).predict(X).tolist()
    for stored in y.tolist(), y.astype(object), pd.Series(y), pd.Series(y, dtype="category"):
        assert make("binary").fit(X, stored).predict(X).tolist() == expected
    chosen = make("multilabel").fit(X, sparse.csr_matrix(labels)).predict(X)
    np.testing.assert_array_equal(chosen.toarray(), make("multilabel").fit(X, labels).predict(X))


def test_rows_of_weight_zero_are_as_if_dropped(rng, X):
    y, weights = TARGETS["multiclass"](X), rng.random(101) * (np.arange(101) >= 60)
    options = {"batch_size": 2, "early_stopping": True}
    dropped = make("multiclass", **options).fit(X[60:], y[60:], weights[60:])
    assert_same(make("multiclass", **options).fit(X, y, weights), dropped)


def test_weights_count_even_in_batches_of_one():
    X, y = np.zeros((200, 1)), np.arange(200) % 2
    model = make("continuous", batch_size=1, max_iter=20).fit(X, y, sample_weight=1 + 8 * y)
    assert model.predict(X[:1]) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("task", ["continuous", "multiclass", "counts"])
@pytest.mark.parametrize("epochs", [1, 20])
def test_divergence_is_an_error_that_leaves_the_earlier_fit(rng, dtype, task, epochs):
    X = rng.normal(size=(300, 6)).astype(dtype)
    y = TARGETS[task](X)
    model = make(task, solver="sgd", hidden_layer_sizes=100, batch_size="auto", max_iter=epochs).fit(X, y)
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"diverged.*Scale the data"):
        model.fit(X * (1e6 if task == "multiclass" else 1e4), rng.permutation(y))
    assert_same(model, before, 0)
    assert model.loss_curve_ == before.loss_curve_


def test_divergence_is_an_error_under_the_defaults(rng):
    X = rng.normal(size=(500, 5))
    for scale in 1e2, 1e4:
        with pytest.raises(ValueError, match="diverged"):
            MLPRegressor(solver="sgd", random_state=1).fit(X * scale, X.sum(axis=1))


def test_a_stream_that_diverges_is_told_from_one_with_an_outlier(X):
    y = TARGETS["continuous"](X)
    model = make("continuous").partial_fit(X, y)
    for scale in 1, 1e4, 1:
        model.partial_fit(X * scale, y)
    with pytest.raises(ValueError, match="diverged"):
        make("continuous", solver="sgd").partial_fit(X * 1e4, y)


def test_extreme_outputs_have_finite_log_probabilities(X):
    for task in "binary", "multiclass":
        assert -np.inf < make(task).fit(X, TARGETS[task](X)).predict_log_proba(X * 1e6).min() < -1000


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_values_that_are_not_finite(X, solver, activation, value, name):
    y, bad = TARGETS["binary"](X), X.copy()
    bad[-1, 2] = value
    model = make("binary", solver=solver, activation=activation).fit(X, y)
    for call in (
        lambda: model.predict(bad),
        lambda: model.fit(bad, y),
        lambda: model.fit(sparse.csr_array(bad), y),
        lambda: model.fit(bad, y, np.arange(101) < 100),
    ):
        with pytest.raises(ValueError, match=f"X contains {name}"):
            call()


def test_bad_input(X):
    y, real = TARGETS["multiclass"](X), X[:, 0]
    warm = make("multiclass", warm_start=True).fit(X, y)
    broken = copy.deepcopy(warm)
    broken.coefs_[1] = broken.coefs_[1][:-1]
    for call, message in [
        (lambda: make("binary").fit(X, y * 0), "one class"),
        (lambda: make("binary").fit(X, real), "Unknown label type"),
        (lambda: make("binary").fit(X, y[1:]), "inconsistent numbers"),
        (lambda: make("binary").partial_fit(X, y), "classes must be passed"),
        (lambda: make("binary").partial_fit(X, y, classes=[0, 10]), "y has the classes"),
        (lambda: make("binary", hidden_layer_sizes=(3, 0)).fit(X, y), "hidden_layer_sizes"),
        (lambda: make("binary", early_stopping=True).fit(X[:9], y[:9]), "validation set is too small"),
        (lambda: make("counts").fit(X, real), "must not be negative"),
        (lambda: make("continuous").fit(X.astype(np.float32), real * 1e60), "y, in the dtype float32"),
        (lambda: make("continuous", early_stopping=True).partial_fit(X, real), "early_stopping"),
        (lambda: warm.fit(X, y.clip(0, 10)), "y has the classes"),
        (lambda: warm.fit(X, TARGETS["multilabel"](X)), "must not have a column a label"),
        (lambda: warm.set_params(hidden_layer_sizes=4).fit(X, y), "must stay the same"),
        (lambda: broken.predict(X), r"coefs_\[1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_warnings_and_progress(X, capsys):
    with pytest.warns(ConvergenceWarning, match="Maximum iterations"), pytest.warns(UserWarning, match="clipped"):
        make("continuous", verbose=True, batch_size=500).fit(X, X[:, 0])
    make("continuous", verbose=True, solver="lbfgs").fit(X, X[:, 0])
    assert capsys.readouterr().err.count("4/4") >= 2


def test_fitted_state_is_plain(X):
    assert pickle.dumps(make("binary").fit(X, TARGETS["binary"](X))).count(b"fastla") == 1


@pytest.mark.process
def test_mnist(data_folder):
    with np.load(data_folder / "mnist" / "mnist.npz") as z:
        X, y = z["X"].astype(np.float32) / 255, z["y"]
    model = MLPClassifier((256,), batch_size=128, max_iter=5, random_state=0).fit(X[:60_000], y[:60_000])
    assert model.score(X[60_000:], y[60_000:]) > 0.97


@pytest.mark.estimator_checks
@parametrize_with_checks([MLPClassifier(max_iter=100), MLPRegressor(max_iter=100)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_training_goes_on_from_weights_that_were_set_by_hand(X):
    y = TARGETS["continuous"](X)
    trained, copied = make("continuous").fit(X, y), make("continuous")
    vars(copied).update({name: value for name, value in vars(trained).items() if name.endswith("_")})
    assert copied.partial_fit(X, y).loss_ < trained.loss_curve_[0]
