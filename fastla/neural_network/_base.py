"""What the two perceptrons share: starting a network, the schedule of its training, and its forward pass."""

import itertools
import math
import warnings
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, Options, StrOptions

from fastla._checks import FLOAT64, as_floats, as_weights, require_finite, require_memory, working_dtype
from fastla._estimator import LazyOnDask, check_features, fit_method
from fastla._solvers.layers import ACTIVATIONS
from fastla._solvers.mlp import Trainer, forward
from fastla._solvers.progress import progress
from fastla.kernels.mlp import BINARY, POISSON, SOFTMAX, SQUARED
from fastla.kernels.optimizer import ADAM, MOMENTUM, Rule

_LOSSES = {"identity": SQUARED, "exp": POISSON, "logistic": BINARY, "softmax": SOFTMAX}
_FULL_BATCH_CHUNK = 1024  # rows of L-BFGS's gradient that are computed together
_PROBE = 64  # rows on which the loss is checked before and after training
_EXPLODED = 100  # times an untrained network's loss

_COUNT = Interval(Integral, 1, None, closed="left")
_POSITIVE, _NOT_NEGATIVE = Interval(Real, 0, None, closed="neither"), Interval(Real, 0, None, closed="left")
_SHARE = Interval(Real, 0, 1, closed="left")


def has_stochastic_solver(model: Any) -> bool:
    if model.solver == "lbfgs":
        raise AttributeError("partial_fit needs solver='adam' or 'sgd'; 'lbfgs' is not stochastic.")
    return True


@dataclass(kw_only=True, eq=False, repr=False)
class BaseMLP(LazyOnDask, BaseEstimator):
    """The keyword-only parameters. Each estimator is a dataclass too, and adds its positional ones."""

    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "hidden_layer_sizes": ["array-like", _COUNT],
        "activation": [StrOptions({"identity", "logistic", "tanh", "relu"})],
        "solver": [StrOptions({"lbfgs", "sgd", "adam"})],
        "alpha": [_NOT_NEGATIVE],
        "batch_size": [StrOptions({"auto"}), _COUNT],
        "learning_rate": [StrOptions({"constant", "invscaling", "adaptive"})],
        "learning_rate_init": [_POSITIVE],
        "power_t": [_NOT_NEGATIVE],
        "max_iter": [_COUNT],
        "shuffle": ["boolean"],
        "random_state": ["random_state"],
        "tol": [_NOT_NEGATIVE],
        "verbose": ["verbose"],
        "warm_start": ["boolean"],
        "momentum": [Interval(Real, 0, 1, closed="both")],
        "nesterovs_momentum": ["boolean"],
        "early_stopping": ["boolean"],
        "validation_fraction": [_SHARE],
        "beta_1": [_SHARE],
        "beta_2": [_SHARE],
        "epsilon": [_POSITIVE],
        "n_iter_no_change": [_COUNT, Options(Real, {np.inf})],
        "max_fun": [_COUNT],
    }

    def _targets(self, y: Any, fresh: bool, incremental: bool) -> tuple[np.ndarray, int, str]:
        """`y` as the kernel's matrix of targets, the number of outputs, and the name of their link function."""
        raise NotImplementedError

    def _validation_score(self, z: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> float:
        """The score of outputs `z` that have not been through the link function."""
        raise NotImplementedError

    @fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train the network, and return it.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), optional

        Raises
        ------
        ValueError
            If training diverges. The estimator then stays as it was.
        """
        return self._fit(X, y, sample_weight, incremental=False)

    def _fit(self, X: Any, y: Any, sample_weight: Any, incremental: bool) -> Self:
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True.")
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        fresh = not (hasattr(self, "coefs_") and (self.warm_start or incremental))
        x = check_features(self, X, reset=fresh, sparse="csr")
        targets, outputs, link = self._targets(y, fresh, incremental)
        if len(targets) != x.shape[0]:
            raise ValueError(f"X and y have inconsistent numbers of samples: {x.shape[0]} and {len(targets)}.")
        weights = as_weights(sample_weight, len(targets))
        units, random = [x.shape[1], *self._hidden_units(), outputs], check_random_state(self.random_state)
        cells = 7 * sum(a * b for a, b in itertools.pairwise(units))  # weights, gradient, moments and their copies
        require_memory(cells * x.dtype.itemsize // 8, f"Training with hidden_layer_sizes={self.hidden_layer_sizes}")
        if fresh:
            self._start(units, link, x.dtype, random)
        coefs, intercepts = self._layers()
        had = [len(coefs[0]), *map(len, intercepts)]
        if had != units or link != self.out_activation_:
            raise ValueError(
                f"A network with layers of {had} units and output {self.out_activation_!r} cannot go on as one with "
                f"{units} and {link!r}: hidden_layer_sizes, the loss and the columns of y must stay the same."
            )

        rows = np.arange(len(targets)) if weights is None else np.flatnonzero(weights)
        rows, held_out = self._hold_out(rows, targets, random)
        with np.errstate(over="ignore"):
            x, targets = x.astype(coefs[0].dtype, copy=False), targets.astype(coefs[0].dtype, copy=False)
        require_finite(targets, f"y, in the dtype {x.dtype} of the network,")
        if len(rows) < len(targets):  # among the rows that are trained on, NaN and infinity spoil the fit and so show
            _require_finite_features(x)
        kinds = ACTIVATIONS[self.activation], _LOSSES[link]
        trainer = Trainer(x, targets, weights, units, kinds, float(self.alpha), self._batch(len(rows)))
        for view, array in zip(trainer.split(trainer.parameters), coefs + intercepts, strict=True):
            view[...] = array
        if fresh or not hasattr(self, "_untrained_loss"):  # the weights may have been set by hand
            self._untrained_loss = trainer.loss(rows[:_PROBE])

        if self.solver == "lbfgs":
            peak = self._fit_full_batch(trainer, rows)
        else:
            validation = None if held_out is None else (x[held_out], targets[held_out], _take(weights, held_out))
            peak = self._fit_stochastic(trainer, rows, validation, random, incremental)
        if not (math.isfinite(peak) and np.isfinite(trainer.parameters).all() and np.isfinite(trainer.moments).all()):
            _require_finite_features(x)
            self._raise_diverged(math.inf)
        if self.solver != "lbfgs":
            peak = max(trainer.loss(rows[:_PROBE]), peak)
            if not peak <= _EXPLODED * self._untrained_loss:
                start = np.concatenate([array.ravel() for array in coefs + intercepts])
                self._check_divergence(trainer, rows, start, peak, fresh, incremental)
        layers = [view.copy() for view in trainer.split(trainer.parameters)]
        self.coefs_, self.intercepts_ = layers[: len(coefs)], layers[len(coefs) :]
        return self

    def _hidden_units(self) -> list[int]:
        given = self.hidden_layer_sizes
        sizes = list(given) if np.iterable(given) else [given]
        if not all(isinstance(n, Integral) and int(n) > 0 for n in sizes):
            raise ValueError(f"hidden_layer_sizes must be > 0 and integers; got {given!r}.")
        return [int(n) for n in sizes]

    def _start(self, units: list[int], link: str, dtype: np.dtype, random: np.random.RandomState) -> None:
        """Forget any earlier fit, and draw the parameters by Glorot and Bengio's rule."""
        for name in ("loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_", "_optimizer"):
            self.__dict__.pop(name, None)
        self.n_layers_, self.n_outputs_, self.out_activation_, self.t_ = len(units), units[-1], link, 0
        self.coefs_, self.intercepts_ = [], []
        for inputs, outputs in itertools.pairwise(units):
            bound = math.sqrt((2 if self.activation == "logistic" else 6) / (inputs + outputs))
            self.coefs_.append(random.uniform(-bound, bound, (inputs, outputs)).astype(dtype, copy=False))
            self.intercepts_.append(random.uniform(-bound, bound, outputs).astype(dtype, copy=False))

    def _layers(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """`coefs_` and `intercepts_` as kernels take them. Users replace them, so they are checked at each use."""
        coefs, intercepts, inputs = [], [], self.n_features_in_
        dtype = working_dtype(np.asarray(self.coefs_[0]).dtype)
        for layer, (coef, intercept) in enumerate(zip(self.coefs_, self.intercepts_, strict=True)):
            w, b = as_floats(coef, "coefs_"), as_floats(intercept, "intercepts_")
            if b.ndim != 1 or w.shape != (inputs, b.size) or not b.size:
                raise ValueError(
                    f"coefs_[{layer}] of shape {w.shape} and intercepts_[{layer}] of shape {b.shape} do not make a "
                    f"layer with {inputs} inputs."
                )
            coefs.append(w.astype(dtype, copy=False))
            intercepts.append(np.ascontiguousarray(b, dtype))
            inputs = len(b)
        return coefs, intercepts

    def _hold_out(self, rows: np.ndarray, targets: np.ndarray, random: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """The rows to train on, and those that early stopping scores."""
        if not self.early_stopping or self.solver == "lbfgs":
            return rows, None
        from sklearn.model_selection import train_test_split

        binary = self.out_activation_ == "logistic" and self.n_outputs_ == 1
        if math.ceil(self.validation_fraction * len(rows)) < 2:
            raise ValueError(
                f"The validation set is too small, with n_samples={len(rows)}: raise validation_fraction, or turn "
                "early_stopping off."
            )
        strata = targets[rows, 0] if binary else None
        return train_test_split(rows, test_size=self.validation_fraction, random_state=random, stratify=strata)

    def _batch(self, n: int) -> int:
        if self.solver == "lbfgs":
            return min(n, _FULL_BATCH_CHUNK)
        if self.batch_size == "auto":
            return min(n, 200)
        if int(self.batch_size) > n:
            warnings.warn(f"batch_size={self.batch_size} is clipped to the {n} samples to train on.", stacklevel=2)
        return min(n, int(self.batch_size))

    def _reported(self, loss: float, penalty: float) -> float:
        """scikit-learn reports the mean of the squared error over the outputs, while it descends on their sum."""
        return loss / (self.n_outputs_ if self.out_activation_ == "identity" else 1) + penalty

    def _fit_full_batch(self, trainer: Trainer, rows: np.ndarray) -> float:
        options = {"maxfun": self.max_fun, "maxiter": self.max_iter, "gtol": self.tol}
        with progress(self.verbose, type(self).__name__, self.max_iter, "iterations") as report:
            done = itertools.count(1)
            result = trainer.minimize(rows, options, lambda loss: report(next(done), loss=loss))
        if not math.isfinite(result.fun + result.jac.sum()):
            return math.inf
        if result.status:
            warnings.warn(
                f"lbfgs stopped after {result.nit} iterations without converging ({result.message}). Raise max_iter "
                "or max_fun, or scale the data.",
                ConvergenceWarning,
                stacklevel=2,
            )
        loss = trainer.loss(rows)
        self.n_iter_, self.loss_ = min(int(result.nit), self.max_iter), self._reported(loss, float(result.fun) - loss)
        return loss

    def _rule(self, rate: float, dtype: np.dtype) -> Rule:
        if self.solver == "adam":
            beta1, eps = float(self.beta_1), max(float(self.epsilon), math.sqrt(np.finfo(dtype).tiny))
            return Rule(ADAM, float(self.learning_rate_init), 0.0, beta1, 1 - beta1, float(self.beta_2), eps)
        # The velocity holds the learning rate, so a change of the rate takes effect gradually.
        momentum = float(self.momentum)
        return Rule(MOMENTUM, *((momentum, rate) if self.nesterovs_momentum else (1.0, 0.0)), momentum, rate)

    def _resume_history(self, validated: bool) -> None:
        """Start the curves or copy them, so that a failed fit leaves the earlier ones as they were."""
        self.best_loss_: Any
        if not hasattr(self, "loss_curve_") or validated != (self.best_loss_ is None):
            self._stalled = 0
            history: tuple[Any, ...] = (None, [], -math.inf) if validated else (math.inf, None, None)
            self.best_loss_, self.validation_scores_, self.best_validation_score_ = history
        self.loss_curve_ = list(getattr(self, "loss_curve_", ()))
        if validated:
            self.validation_scores_ = list(self.validation_scores_)

    def _fit_stochastic(
        self, trainer: Trainer, rows: np.ndarray, validation: Any, random: Any, incremental: bool
    ) -> float:
        """Run epochs until the score stalls, and return the largest loss of an epoch."""
        rate, earlier = float(self.learning_rate_init), getattr(self, "_optimizer", None)
        if incremental and earlier and earlier["solver"] == self.solver:
            trainer.steps, trainer.moments[: len(earlier["moments"])] = earlier["steps"], earlier["moments"]
            rate *= earlier["slowdown"]
        self._resume_history(validation is not None)
        best = None if validation is None else trainer.parameters.copy()
        peak, epochs, schedule = 0.0, 1 if incremental else self.max_iter, self.learning_rate
        with progress(self.verbose, type(self).__name__, epochs, "epochs") as report:
            for epoch in range(1, epochs + 1):
                if self.shuffle:
                    rows = rows[random.permutation(len(rows))]
                loss, penalty = trainer.epoch(rows, self._rule(rate, trainer.parameters.dtype))
                if not math.isfinite(loss + penalty):
                    return math.inf
                peak, self.n_iter_, self.loss_ = max(peak, loss), epoch, self._reported(loss, penalty)
                self.t_ += len(rows)
                self.loss_curve_.append(self.loss_)
                if best is None:
                    improved = self.loss_ <= self.best_loss_ - self.tol
                    self.best_loss_ = min(self.best_loss_, self.loss_)
                    report(epoch, loss=self.loss_)
                else:
                    improved = self._validate(trainer, validation, best)
                    report(epoch, loss=self.loss_, validation_score=self.validation_scores_[-1])
                self._stalled = 0 if improved else self._stalled + 1
                if self.solver == "sgd" and schedule == "invscaling":
                    rate = float(self.learning_rate_init / (self.t_ + 1) ** self.power_t)
                if self._stalled > self.n_iter_no_change:
                    if self.solver != "sgd" or schedule != "adaptive" or rate <= 1e-6:
                        break
                    rate, self._stalled = rate / 5, 0
            else:
                if not incremental:
                    message = f"Maximum iterations ({epochs}) reached and the optimization hasn't converged yet."
                    warnings.warn(f"Stochastic Optimizer: {message}", ConvergenceWarning, stacklevel=2)
        if best is not None:
            trainer.parameters[:] = best
        moments = trainer.moments[: 2 if self.solver == "adam" else 1].copy()
        slowdown = rate / self.learning_rate_init
        self._optimizer = {"solver": self.solver, "steps": trainer.steps, "moments": moments, "slowdown": slowdown}
        return peak

    def _validate(self, trainer: Trainer, validation: Any, best: np.ndarray) -> bool:
        """Score the held-out rows, keep the parameters in `best` if they are, and say if they improved by `tol`."""
        x, targets, weights = validation
        layers, depth = trainer.split(trainer.parameters), self.n_layers_ - 1
        z = forward(x, layers[:depth], layers[depth:], ACTIVATIONS[self.activation])
        with np.errstate(all="ignore"):
            score = self._validation_score(z, targets, weights)
        self.validation_scores_.append(score)
        improved = score >= self.best_validation_score_ + self.tol
        if score > self.best_validation_score_:
            self.best_validation_score_, best[:] = score, trainer.parameters
        return improved

    def _check_divergence(
        self, trainer: Trainer, rows: np.ndarray, start: np.ndarray, peak: float, fresh: bool, incremental: bool
    ) -> None:
        """Refuse a network whose loss exploded, unless it has since learnt to beat the best constant."""
        before, after = trainer.loss(rows, start), trainer.loss(rows)
        untrained = max(self._untrained_loss, trainer.loss(rows, np.zeros_like(start)), before if fresh else 0.0)
        if peak <= _EXPLODED * untrained:
            return
        if incremental:  # unusual rows have a large loss too, but a step on them does not multiply it
            sound = after <= before or (after <= 10 * before and after <= _EXPLODED**3 * untrained)
        else:
            sound = after < 0.95 * trainer.constant_loss(rows)
        if not sound:
            self._raise_diverged(peak)

    def _raise_diverged(self, peak: float) -> NoReturn:
        course = (
            f"rose from {self._untrained_loss:.3g} to {peak:.3g}"
            if math.isfinite(peak)
            else "or its gradient overflowed"
        )
        remedy = "" if self.solver == "lbfgs" else f", or lower learning_rate_init from {self.learning_rate_init:g}"
        raise ValueError(f"Training diverged: the loss {course}. Scale the data, as StandardScaler does{remedy}.")

    def _outputs(self, X: Any) -> np.ndarray:
        """The last layer's values before its link function."""
        x = check_features(self, X, reset=False, sparse="csr")
        _require_finite_features(x)
        coefs, intercepts = self._layers()
        if x.dtype != coefs[0].dtype:
            x = x.astype(FLOAT64, copy=False)
            coefs, intercepts = (
                [array.astype(FLOAT64, copy=False) for array in arrays] for arrays in (coefs, intercepts)
            )
        z = forward(x, coefs, intercepts, ACTIVATIONS[self.activation])
        if not np.isfinite(z).all():
            raise ValueError(f"X is too large for this network: its output is not finite in {z.dtype}.")
        return z

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _require_finite_features(x: Any) -> None:
    require_finite(x if isinstance(x, np.ndarray) else x.data, "X")


def _take(weights: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    return None if weights is None else weights[rows]
