"""Multilayer perceptrons with scikit-learn's interface."""

from fastla.neural_network._classifier import MLPClassifier
from fastla.neural_network._regressor import MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]
