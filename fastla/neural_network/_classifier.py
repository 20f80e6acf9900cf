"""The perceptron for classes and for sets of labels."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse, special
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target

from fastla._checks import require_unmasked
from fastla._estimator import class_labels, fit_method
from fastla._solvers.softmax import softmax
from fastla.neural_network._base import BaseMLP, has_stochastic_solver


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, BaseMLP):
    """A multilayer perceptron that minimises the cross-entropy, for binary, multiclass and multilabel targets.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int, default=(100,)
        The units of each hidden layer.
    activation : {"relu", "tanh", "logistic", "identity"}, default="relu"
    solver : {"adam", "sgd", "lbfgs"}, default="adam"
        "lbfgs" uses all samples at each step. Of the parameters below it reads only `alpha`, `max_iter`,
        `random_state`, `tol`, `verbose`, `warm_start` and `max_fun`.
    alpha : float, default=0.0001
        A batch's loss has ``alpha / 2`` times the squared weights added, over the number of its samples.
    batch_size : int or "auto", default="auto"
        "auto" is 200, or all samples if there are fewer.
    learning_rate : {"constant", "invscaling", "adaptive"}, default="constant"
        The schedule of "sgd". "invscaling" divides the first rate by the samples seen to the power `power_t`.
        "adaptive" divides the rate by 5 whenever training would stop, until it is 1e-6.
    learning_rate_init : float, default=0.001
    power_t : float, default=0.5
    max_iter : int, default=200
        The most epochs, or iterations of "lbfgs".
    shuffle : bool, default=True
        Take the samples in a new order in each epoch.
    random_state : int or RandomState, optional
        Draws the first weights, the held-out samples and the orders.
    tol : float, default=1e-4
        The least improvement of an epoch that counts. For "lbfgs", the largest entry of a converged gradient.
    verbose : bool, default=False
        Show a progress bar.
    warm_start : bool, default=False
        Let `fit` go on from the current weights.
    momentum : float, default=0.9
    nesterovs_momentum : bool, default=True
        The momentum of "sgd".
    early_stopping : bool, default=False
        Judge epochs by the score on held-out samples instead of by the loss, and keep the weights of the best.
    validation_fraction : float, default=0.1
        The share of the samples that is held out.
    beta_1 : float, default=0.9
    beta_2 : float, default=0.999
    epsilon : float, default=1e-8
        The constants of "adam".
    n_iter_no_change : int, default=10
        Stop after more than this many epochs in a row without improvement.
    max_fun : int, default=15000
        The most evaluations of the loss by "lbfgs".

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    coefs_ : list of ndarray
        Each layer's weights, as (inputs, outputs). float32 if the first X was, and float64 otherwise.
    intercepts_ : list of ndarray
    loss_ : float
        The penalised loss in the last epoch.
    loss_curve_ : list of float
        The same for every epoch. This and the next three are not set by "lbfgs".
    best_loss_ : float, or None with `early_stopping`
    validation_scores_ : list of float, or None without `early_stopping`
    best_validation_score_ : float, or None without `early_stopping`
    n_iter_ : int
        The epochs or iterations of the last call.
    t_ : int
        The samples seen by "adam" or "sgd".
    n_layers_, n_outputs_, n_features_in_ : int
    out_activation_ : str
    feature_names_in_ : ndarray of str
        Only if X had column names.
    """

    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"
    _sparse_labels = False

    @available_if(has_stochastic_solver)
    @fit_method
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch on these samples, going on from any earlier call, and return the network.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.
        classes : array-like, optional
            Every class that will occur. The first call needs it.
        """
        if classes is None and not hasattr(self, "classes_"):
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if classes is not None:
            classes = np.unique(classes)
            if not np.array_equal(classes, self.__dict__.setdefault("classes_", classes)):
                raise ValueError(f"classes={classes} is not the same as in the earlier fit, {self.classes_}.")
        return self._fit(X, y, sample_weight, incremental=True)

    def _targets(self, y: Any, fresh: bool, incremental: bool) -> tuple[np.ndarray, int, str]:
        was_sparse = sparse.issparse(y)
        y = y.toarray() if was_sparse else y if hasattr(y, "shape") else np.asarray(y)
        if multilabel := len(y.shape) > 1 and y.shape[1:] != (1,):
            require_unmasked(y, "y")
            y = check_array(y, dtype=None, input_name="y")
            if (kind := type_of_target(y, input_name="y")) != "multilabel-indicator" or (y != (y == 1)).any():
                raise ValueError(f"Unknown label type: {kind}. y must hold classes, or 0 and 1 in a column a label.")
        if fresh:
            self._sparse_labels = was_sparse
        if not fresh and multilabel != self._is_multilabel():
            raise ValueError(f"y must {'not ' * multilabel}have a column a label, as in the earlier fit.")
        if multilabel:
            self.classes_ = np.arange(y.shape[1])
            return y, y.shape[1], "logistic"

        present, codes = class_labels(y)
        if fresh and not incremental:
            self.classes_ = present
        else:
            places = {label: place for place, label in enumerate(self.classes_.tolist())}
            if not places.keys() >= set(present.tolist()) or not (incremental or len(present) == len(places)):
                raise ValueError(f"y has the classes {present}, but this network is for {self.classes_}.")
            codes = np.array([places[label] for label in present.tolist()], np.intp)[codes]
        count = len(self.classes_)
        if count < 2:
            raise ValueError("y must have at least two classes; got one class.")
        return (codes[:, None], 1, "logistic") if count == 2 else (codes[:, None], count, "softmax")

    def _is_multilabel(self) -> bool:
        return self.out_activation_ == "logistic" and self.n_outputs_ > 1

    def _choose(self, z: np.ndarray) -> np.ndarray:
        """The likeliest targets, in the kernel's form."""
        return z.argmax(axis=1)[:, None] if self.out_activation_ == "softmax" else (z > 0).astype(np.int64)

    def _validation_score(self, z: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> float:
        return float(np.average((self._choose(z) == targets).all(axis=1), weights=weights))

    def predict(self, X: Any) -> Any:
        """Return the likeliest class of each row of X, or for a multilabel fit a matrix of 0 and 1."""
        chosen = self._choose(self._outputs(X))
        if self._is_multilabel():
            return sparse.csr_matrix(chosen) if self._sparse_labels else chosen
        return self.classes_[chosen[:, 0]]

    def _logits(self, X: Any) -> np.ndarray:
        z = self._outputs(X)
        return np.concatenate([-z, z], axis=1) if z.shape[1] == 1 else z

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each class or label, in the order of `classes_`."""
        z = self._logits(X)
        return softmax(z) if self.out_activation_ == "softmax" else special.expit(z)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`, which stays finite where the probability underflows."""
        z = self._logits(X)
        return softmax(z, logs=True) if self.out_activation_ == "softmax" else special.log_expit(z)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
