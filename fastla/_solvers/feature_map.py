"""The linear map from side features to factors."""

from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg

_DIRECT = 2000  # most features for which the normal equations are factorised
_ROUNDING = 2.0**-49  # a feature that varies by less than this share of its size is constant
_STEPS = 40  # most conjugate gradients in one update


class FeatureMap:
    """Ridge regression of changing targets T on fixed features F, with an intercept. For M = F W + a, it minimises

        sum_i weight_i (|t_i - m_i|^2 + shrink |m_i|^2) + ridge * mean(weight) * variance * |range * W|^2

    where `range` is each feature's largest value less its smallest, so that units do not matter, and `variance` is
    the total of the features so scaled, so that their number does not. A sparse F is centred implicitly. Rows of
    weight 0 take no part.
    """

    def __init__(self, features: Any, weights: np.ndarray, ridge: float, shrink: float, columns: int) -> None:
        self.weights, self.shrink = weights, shrink
        self.mean = weights @ features / weights.sum()
        seen = features[weights > 0]
        low, high = (end.toarray() if sparse.issparse(end) else end for end in (seen.min(axis=0), seen.max(axis=0)))
        varies = high - low > np.maximum(_ROUNDING * np.abs(high), np.finfo(float).tiny)
        self.scale = np.divide(1, high - low, out=np.zeros_like(high), where=varies)
        if sparse.issparse(features):
            shift = self.mean * ((low > 0) | (high < 0))  # a column without zeros is centred at no cost in storage
            features = features - sparse.csr_array(np.ones((len(weights), 1))) @ sparse.csr_array(shift[None])
            self.features, self.centre = features @ sparse.diags_array(self.scale), (self.mean - shift) * self.scale
        else:
            self.features, self.centre = (features - self.mean) * self.scale, np.zeros_like(self.mean)
        self.squares = np.maximum(weights @ self.features**2 - weights.sum() * self.centre**2, 0)
        self.ridge = ridge * (self.squares.sum() / seen.shape[0] or 1)
        self.coef, self.offset = np.zeros((len(self.mean), columns)), np.zeros(columns)
        self.factor = None
        if len(self.mean) <= _DIRECT:
            gram = self.features.T @ (sparse.diags_array(weights) @ self.features)
            gram = (1 + shrink) * (gram - weights.sum() * np.outer(self.centre, self.centre))
            self.factor = linalg.cho_factor(gram + self.ridge * np.eye(len(gram)))

    def _forward(self, coef: np.ndarray) -> np.ndarray:
        return self.features @ coef - self.centre @ coef

    def _backward(self, targets: np.ndarray) -> np.ndarray:
        weighted = self.weights[:, None] * targets
        return self.features.T @ weighted - np.outer(self.centre, weighted.sum(axis=0))

    def update(self, targets: np.ndarray) -> tuple[np.ndarray, float]:
        """Fit `targets`; return M and the two penalties' sum."""
        right = self._backward(targets)
        if self.factor:
            self.coef = linalg.cho_solve(self.factor, right, check_finite=False)
        else:

            def normal(flat: np.ndarray) -> np.ndarray:
                product = self._backward(self._forward(flat.reshape(right.shape)))
                return (1 + self.shrink) * product.ravel() + self.ridge * flat

            diagonal = (1 + self.shrink) * self.squares + self.ridge
            scaling = sparse.diags_array(np.repeat(1 / diagonal, right.shape[1]))
            operator = LinearOperator(scaling.shape, normal, dtype=float)
            flat, _ = cg(operator, right.ravel(), self.coef.ravel(), rtol=1e-4, maxiter=_STEPS, M=scaling)
            self.coef = flat.reshape(right.shape)
        self.offset = self.weights @ targets / (self.weights.sum() * (1 + self.shrink))
        fitted = self._forward(self.coef) + self.offset
        size = self.weights @ np.einsum("ij,ij->i", fitted, fitted)
        return fitted, float(self.shrink * size + self.ridge * np.vdot(self.coef, self.coef))

    def rotate(self, basis: np.ndarray) -> None:
        """Follow the targets into another basis, so that the next update starts near its answer."""
        self.coef = self.coef @ basis

    def table(self) -> np.ndarray:
        """W in the features' own units, and under it M at the features' mean."""
        return np.vstack([self.coef * self.scale[:, None], self.offset])
