"""Support vector classification."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import log_expit
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils._param_validation import Hidden, StrOptions
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from fastla._estimator import class_labels, fit_method, target_vector
from fastla._solvers.softmax import softmax
from fastla._solvers.svm.calibration import fit_sigmoid
from fastla._solvers.svm.duals import Classes, Solution, classify
from fastla._solvers.svm.precision import KernelData
from fastla.svm._base import POSITIVE_C, BaseSVM, documented, joined
from fastla.svm._folds import held_out_scores, stratified_folds, tally
from fastla.svm._kernel import KernelSpec, kernel_data, kernel_spec


def _has_probability(model: "BaseSVC") -> bool:
    if not model._calibrates:
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class BaseSVC(ClassifierMixin, BaseSVM):
    """One function for each pair of classes, and their vote."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = BaseSVM._parameter_constraints | {
        "probability": ["boolean", Hidden(StrOptions({"deprecated"}))],  # the default in scikit-learn's get_params
        "class_weight": [StrOptions({"balanced"}), dict, None],
        "decision_function_shape": [StrOptions({"ovr", "ovo"})],
        "break_ties": ["boolean"],
        "random_state": ["random_state"],
    }

    def _labels(self, y: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
        """The sorted classes, and each row's number among them."""
        classes, codes = class_labels(y := target_vector(self, y, n))
        if 2 * len(classes) > n:  # it warns that y may be a regression target
            check_classification_targets(y)
        return classes, codes

    def _task(
        self, classes: np.ndarray, codes: np.ndarray, weights: np.ndarray | None, repeats: np.ndarray | None = None
    ) -> tuple[Classes, np.ndarray, np.ndarray]:
        """The task on the rows of positive weight, with the classes that it has and their weights.

        `repeats` is how often each row counts towards "balanced".
        """
        rows = np.arange(len(codes)) if weights is None else np.flatnonzero(weights)
        factors = np.ones(len(classes))
        if self.class_weight == "balanced":
            counts = np.bincount(codes[rows], None if repeats is None else repeats[rows], len(classes))
            factors = counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
        elif self.class_weight:
            factors = compute_class_weight(self.class_weight, classes=classes, y=classes)
            if not (np.isfinite(factors) & (factors >= 0)).all():
                raise ValueError(f"class_weight must be finite and not negative; got {self.class_weight}.")
            rows = rows[factors[codes[rows]] > 0]
        rows = rows[np.argsort(codes[rows], kind="stable")]
        counts = np.bincount(codes[rows], minlength=len(classes))
        if (present := np.count_nonzero(counts)) < 2:
            among = "" if present == len(classes) else " among the rows of positive weight"
            raise ValueError(f"The number of classes in y has to be greater than one; got {present} class{among}.")
        bounds = factors[codes[rows]] * (1 if weights is None else weights[rows])
        return Classes(rows, counts[counts > 0], bounds), classes[counts > 0], factors[counts > 0]

    def _fit_checked(
        self, X: Any, x: Any, classes: np.ndarray, codes: np.ndarray, weights: Any, C: float, gamma: str | float
    ) -> None:
        task, self.classes_, self.class_weight_ = self._task(classes, codes, weights)
        spec = kernel_spec(self, gamma, x, weights)
        data = kernel_data(spec, x, weights, True, shared=self._calibrates)
        [[solution]] = classify(data, [task], np.array([C], float), self._options(), self.verbose)
        self._adopt_calibrated(X, data, spec, solution, task, C, weights)

    @property
    def _calibrates(self) -> bool:
        return self.probability != "deprecated" and bool(self.probability)

    def _adopt_calibrated(
        self, X: Any, data: KernelData, spec: KernelSpec, solution: Solution, task: Classes, C: float, weights: Any
    ) -> None:
        self._adopt(X, data, spec, solution)
        self._sigmoids = self._calibrate(data, solution, task, C, weights) if self._calibrates else None

    def _calibrate(self, data: KernelData, whole: Solution, task: Classes, C: float, weights: Any) -> np.ndarray:
        """The slope and offset of each class's sigmoid, fitted to held-out scores as `CalibratedClassifierCV` does."""
        count = len(task.counts)
        scores = np.empty((len(task.rows), count if count > 2 else 1))
        labels = np.repeat(np.arange(count), task.counts)
        lone = task.counts[labels] == 1  # the only row of a class cannot be held out
        if lone.any():
            scores[lone] = held_out_scores(data, [whole], task.rows[lone])[0]
        if len(places := np.flatnonzero(~lone)):
            places = places[np.argsort(task.rows[places])]
            splits = min(5, task.counts[task.counts > 1].min())
            folds = stratified_folds(labels[places], splits, self.random_state)
            tests = [places[folds == fold] for fold in range(splits)]
            kept = [np.bincount(test, minlength=len(labels)) == 0 for test in tests]
            tasks = [Classes(task.rows[keep], np.bincount(labels[keep]), task.weights[keep]) for keep in kept]
            paths = classify(data, tasks, np.array([C], float), self._options(), self.verbose)
            for test, path in zip(tests, paths, strict=True):
                scores[test] = held_out_scores(data, path, task.rows[test])[0]
        each = np.ones(len(labels)) if weights is None else weights[task.rows]
        return np.array([fit_sigmoid(s, labels == c, each) for c, s in enumerate(scores.T, int(count == 2))])

    def _scores(self, X: Any, soft: bool) -> Iterator[np.ndarray]:
        pieces, count = self._pieces(X), len(self.classes_)
        return (tally(piece, count, soft) for piece in pieces)

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the decision values.

        With two classes there is one a row, positive for ``classes_[1]``. With more, "ovo" gives a column for each
        pair of classes, and "ovr" each class's votes, with its summed margins as a fraction that breaks ties.
        """
        values = joined(self._pieces(X) if self.decision_function_shape == "ovo" else self._scores(X, True))
        return values[:, 0] if len(self.classes_) == 2 else values

    def predict(self, X: Any) -> np.ndarray:
        """Return the class with the most votes. A tie goes to the first class, or with `break_ties` by margin."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        scores = self._scores(X, bool(self.break_ties))
        if len(self.classes_) == 2:
            return self.classes_.take(joined(scores)[:, 0] >= 0)
        return self.classes_.take(joined(piece.argmax(axis=1) for piece in scores))

    def _log_scores(self, X: Any) -> np.ndarray:
        """The logarithm of each class's sigmoid; for two classes, the log-odds."""
        scores = joined(self._scores(X, True))
        if self._sigmoids is None:
            raise NotFittedError("predict_proba is not available when fitted with probability=False")
        odds = -(scores * self._sigmoids[:, 0] + self._sigmoids[:, 1])
        return odds[:, 0] if len(self.classes_) == 2 else log_expit(odds)

    @available_if(_has_probability)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each class's calibrated probability. The likeliest class can differ from `predict`'s."""
        return softmax(self._log_scores(X))

    @available_if(_has_probability)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`."""
        return softmax(self._log_scores(X), logs=True)


@documented
class SVC(BaseSVC):
    """C-support vector classification; with several classes, one against one.

    Parameters
    ----------
    C : float, default=1.0
        The cost of a margin error, times the row's and its class's weights.
    {kernel_parameters}
    {gamma}
    {classifier_parameters}
    {solver_parameters}

    Attributes
    ----------
    classes_, class_weight_ : ndarray of shape (n_classes,)
        The classes that have rows of positive weight, and their factors on C.
    {attributes}
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = BaseSVC._parameter_constraints | {"C": POSITIVE_C}

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    @fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X, or to its kernel matrix if that is "precomputed". Rows of weight zero are left out."""
        x, weights = self._training_input(X, sample_weight)
        self._fit_checked(X, x, *self._labels(y, x.shape[0]), weights, self.C, self.gamma)
        return self
