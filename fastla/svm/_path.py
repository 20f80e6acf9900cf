"""Classifiers along a path of C, and cross-validation over it."""

import inspect
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import _safe_indexing
from sklearn.utils._param_validation import Interval

from fastla._checks import as_floats, is_sparse
from fastla._estimator import fit_method
from fastla._runtime.threads import num_threads, threads_for_jobs
from fastla._solvers.svm.duals import classify
from fastla.svm._base import BaseSVM, documented
from fastla.svm._classifier import SVC, BaseSVC
from fastla.svm._folds import held_out_scores
from fastla.svm._kernel import KernelSpec, kernel_data, kernel_spec


def _checked_Cs(Cs: Any) -> np.ndarray:
    if isinstance(Cs, Integral) and int(Cs) > 0:
        return np.logspace(-2, 3, int(Cs)) if int(Cs) > 1 else np.ones(1)
    values = as_floats(Cs, "Cs").astype(float)
    if values.ndim != 1 or len(values) == 0 or not (values > 0).all():
        raise ValueError(f"Cs must be a positive count, or a list of positive numbers; got {Cs!r}.")
    return values


def svc_path(X: Any, y: Any, Cs: Any, *, sample_weight: Any = None, **params: Any) -> list[SVC]:
    """Fit an `SVC` for each value of C. They share kernel rows, and each starts from the answer for the next smaller C.

    Parameters
    ----------
    X, y, sample_weight
        As for `SVC.fit`.
    Cs : int or array-like
        The values, in any order; or a count of them from 0.01 to 1,000, evenly spaced in the logarithm.
    **params
        Other parameters of `SVC`.

    Returns
    -------
    list of SVC
        Fitted, in the order of `Cs`.
    """
    values, template = _checked_Cs(Cs), SVC(C=1.0, **params)
    template._validate_params()
    x, weights = template._training_input(X, sample_weight)
    task, template.classes_, template.class_weight_ = template._task(*template._labels(y, x.shape[0]), weights)
    spec = kernel_spec(template, template.gamma, x, weights)
    data, (increasing, places) = kernel_data(spec, x, weights, True), np.unique(values, return_inverse=True)
    [path] = classify(data, [task], increasing, template._options(), template.verbose)
    models = [SVC() for _ in values]
    for model, C, place in zip(models, values.tolist(), places, strict=True):
        model.__dict__.update(vars(template), C=C)
        model._adopt_calibrated(X, data, spec, path[place], task, C, weights)
    return models


class _FoldModel(SVC):
    """What a scorer gets: a fitted classifier that already knows its decisions for the held-out rows."""

    _known: tuple[Any, np.ndarray]

    def _scores(self, X: Any, soft: bool) -> Iterator[np.ndarray]:
        rows, scores = self._known
        if X is not rows:
            return super()._scores(X, soft)
        return iter([scores.copy() if soft or len(self.classes_) == 2 else scores.round()])


def _takes_weights(scorer: Any) -> bool:
    if hasattr(scorer, "_accept_sample_weight"):  # scikit-learn's own scorers look at their metric
        return bool(scorer._accept_sample_weight())
    return "sample_weight" in inspect.signature(scorer).parameters


@documented
class SVCCV(BaseSVC):
    """An `SVC` whose C and gamma are chosen by cross-validation.

    It scores the same models as ``GridSearchCV(SVC(), {"C": Cs, "gamma": gammas})``, within `tol`, and breaks ties
    the same way. It is quicker because each fold follows one path over C, and the folds share kernel values.

    Parameters
    ----------
    Cs : int or array-like, default=6
        The values of C; or a count of them from 0.01 to 1,000, evenly spaced in the logarithm.
    gammas : {"scale", "auto"}, float or a list of those, default="scale"
        "scale" is computed on each training fold alone.
    cv : int, splitter or iterable of (train, test), optional
        Five stratified folds by default.
    scoring : str or callable, optional
        A scikit-learn scorer; accuracy by default.
    n_jobs : int, optional
        Threads; `get_num_threads` by default.
    {kernel_parameters}
    {classifier_parameters}
    {solver_parameters}

    Attributes
    ----------
    C_, gamma_ : float or str
        The best candidates. The other attributes describe the model refitted with them on all rows.
    best_params_ : dict
        The same, under the keys "C" and "gamma".
    best_score_ : float
        Their mean score over the folds.
    Cs_ : ndarray
    gammas_ : list
    scores_ : ndarray of shape (n_folds, n_Cs, n_gammas)
    classes_, class_weight_ : ndarray of shape (n_classes,)
    {attributes}
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = BaseSVC._parameter_constraints | {
        "Cs": [Interval(Integral, 1, None, closed="left"), "array-like"],
        "gammas": [*BaseSVM._parameter_constraints["gamma"], "array-like"],
        "cv": ["cv_object"],
        "scoring": [str, callable, None],
        "n_jobs": [Integral, None],
    }
    del _parameter_constraints["gamma"]

    def __init__(
        self,
        *,
        Cs: Any = 6,
        gammas: Any = "scale",
        cv: Any = None,
        scoring: Any = None,
        n_jobs: int | None = None,
        kernel: Any = "rbf",
        degree: int = 3,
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
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Choose C and gamma, then fit on all rows. Weights reach fits and scores; `groups` goes to the splitter."""
        from sklearn.model_selection import check_cv

        self.Cs_, self.gammas_ = _checked_Cs(self.Cs), self._checked_gammas()
        x, weights = self._training_input(X, sample_weight)
        classes, codes = self._labels(y, x.shape[0])
        self._task(classes, codes, weights)
        every = np.arange(len(codes))
        splits = check_cv(self.cv, classes[codes], classifier=True).split(x, classes[codes], groups)
        folds = [(every[train], every[test]) for train, test in splits]
        if not folds or not all(len(train) and len(test) for train, test in folds):
            raise ValueError("cv must give at least one split, with rows on both sides of each.")
        if weights is not None and not all(weights[test].any() for _, test in folds):
            raise ValueError("sample_weight is zero on a whole test fold of cv, which therefore has no score.")
        with num_threads(threads_for_jobs(self.n_jobs)):
            scores = [self._cross_validate(X, x, classes, codes, weights, folds, gamma) for gamma in self.gammas_]
            self.scores_ = np.stack(scores, axis=-1)
            means = self.scores_.mean(axis=0)
            if np.isnan(means).all():
                raise ValueError("scoring gave NaN on some fold for every candidate.")
            best_C, best_gamma = np.unravel_index(np.nanargmax(means), means.shape)
            self.C_, self.gamma_ = float(self.Cs_[best_C]), self.gammas_[best_gamma]
            self.best_params_, self.best_score_ = {"C": self.C_, "gamma": self.gamma_}, float(np.nanmax(means))
            self._fit_checked(X, x, classes, codes, weights, self.C_, self.gamma_)
        return self

    def _checked_gammas(self) -> list[Any]:
        gammas: list[Any] = [self.gammas] if isinstance(self.gammas, str | Real) else list(self.gammas)
        valid = (
            g in ("scale", "auto") if isinstance(g, str) else isinstance(g, Real) and 0 <= float(g) < np.inf
            for g in gammas
        )
        if not gammas or not all(valid):
            raise ValueError(f"gammas must hold 'scale', 'auto' or numbers of at least 0; got {self.gammas!r}.")
        return [str(gamma) if isinstance(gamma, str) else float(gamma) for gamma in gammas]

    def _cross_validate(
        self, X: Any, x: Any, classes: np.ndarray, codes: np.ndarray, weights: Any, folds: list[Any], gamma: Any
    ) -> np.ndarray:
        """The score of each fold and C. Folds with the same kernel are solved together."""
        from sklearn.metrics import get_scorer

        scorer = None if self.scoring is None else get_scorer(self.scoring)
        if getattr(scorer, "_response_method", None) == "predict_proba" and not self._calibrates:
            raise ValueError(f"scoring={self.scoring!r} needs probability=True.")
        repeats = [np.bincount(train, minlength=len(codes)) for train, _ in folds]
        trains = [own * (1.0 if weights is None else weights) for own in repeats]
        tasks = [self._task(classes, codes, train, own) for train, own in zip(trains, repeats, strict=True)]
        weighted = weights is not None and (scorer is None or _takes_weights(scorer))
        by_kernel: dict[KernelSpec, list[int]] = {}
        for fold, train in enumerate(trains):
            by_kernel.setdefault(kernel_spec(self, gamma, x, train), []).append(fold)
        increasing, places = np.unique(self.Cs_, return_inverse=True)
        scores, model = np.empty((len(folds), len(increasing))), _FoldModel()
        model.__dict__.update({name: value for name, value in vars(self).items() if name in vars(model)}, gamma=gamma)
        model.__dict__.update({name: value for name, value in vars(self).items() if name.endswith("_in_")})
        for spec, members in by_kernel.items():
            data = kernel_data(spec, x, weights, True, shared=len(members) > 2)
            paths = classify(data, [tasks[fold][0] for fold in members], increasing, self._options(), self.verbose)
            for fold, path in zip(members, paths, strict=True):
                (task, model.classes_, model.class_weight_), test = tasks[fold], folds[fold][1]
                truth, extra = classes[codes[test]], {"sample_weight": weights[test]} if weighted else {}
                held = test if scorer is None else _safe_indexing(X.tocsr() if is_sparse(X) else X, test)
                for step, decisions in enumerate(held_out_scores(data, path, test)):
                    model.C, model._known = float(increasing[step]), (held, decisions)
                    if scorer is None:
                        scores[fold, step] = np.average(
                            model.predict(held) == truth, weights=extra.get("sample_weight")
                        )
                        if not path[step].converged:
                            self._warn(path[step])
                    else:
                        model._adopt_calibrated(X, data, spec, path[step], task, model.C, weights)
                        scores[fold, step] = scorer(model, held, truth, **extra)
        return scores[:, places]
