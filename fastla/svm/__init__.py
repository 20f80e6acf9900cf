"""Support vector machines with scikit-learn's interface."""

from fastla.svm._classifier import SVC
from fastla.svm._path import SVCCV, svc_path
from fastla.svm._regressors import SVR, OneClassSVM

__all__ = ["SVC", "SVCCV", "SVR", "OneClassSVM", "svc_path"]
