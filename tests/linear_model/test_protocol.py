import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastla import linear_model as lm

ESTIMATORS = [
    lm.LinearRegression(),
    lm.Ridge(),
    lm.RidgeCV(),
    lm.Lasso(),
    lm.ElasticNet(),
    lm.LassoCV(alphas=10, cv=3),
    lm.ElasticNetCV(alphas=10, cv=3),
    lm.LogisticRegression(),
]


@pytest.mark.estimator_checks
@parametrize_with_checks(ESTIMATORS)
def test_estimator_checks(estimator, check):
    check(estimator)
