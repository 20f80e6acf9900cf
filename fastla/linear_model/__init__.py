"""Linear models: least squares, ridge, the lasso and elastic net, and logistic regression."""

from fastla.linear_model._elastic_net import ElasticNet, Lasso
from fastla.linear_model._elastic_net_cv import ElasticNetCV, LassoCV
from fastla.linear_model._least_squares import LinearRegression, Ridge
from fastla.linear_model._logistic import LogisticRegression
from fastla.linear_model._paths import enet_path, lasso_path
from fastla.linear_model._ridge_cv import RidgeCV

__all__ = [
    "ElasticNet",
    "ElasticNetCV",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "LogisticRegression",
    "Ridge",
    "RidgeCV",
    "enet_path",
    "lasso_path",
]
