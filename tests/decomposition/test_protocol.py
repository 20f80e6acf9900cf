import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastla.decomposition import NMF, PCA, KernelPCA, TruncatedSVD
from fastla.discriminant_analysis import LinearDiscriminantAnalysis

ESTIMATORS = [
    PCA(),
    PCA(1, whiten=True),
    TruncatedSVD(1),
    KernelPCA(),
    KernelPCA(2, kernel="rbf"),
    NMF(),
    NMF(2, beta_loss="kullback-leibler"),
    LinearDiscriminantAnalysis(),
    LinearDiscriminantAnalysis("lsqr", shrinkage=0.2),
]


def expected_failures(estimator):
    if not isinstance(estimator, PCA) or estimator.n_components is not None:
        return {}
    reason = "the default number of components is at most that of the rows, which repeating them changes"
    return {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")}


@pytest.mark.estimator_checks
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(ESTIMATORS, expected_failed_checks=expected_failures)
def test_scikit_learn_checks(estimator, check):
    check(estimator)
