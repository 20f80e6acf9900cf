"""Platt's sigmoids, which turn decision values into probabilities."""

import numpy as np
from scipy.special import expit

_MOST_STEPS = 100


def fit_sigmoid(scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The a and b for which ``1 / (1 + exp(a * score + b))`` has the least log loss, by Newton's method.

    The labels are moved off 0 and 1 by one imagined row of each class, so the optimum is finite.
    """
    ones, zeros = float(weights[positive].sum()), float(weights[~positive].sum())
    targets = np.where(positive, (ones + 1) / (ones + 2), 1 / (zeros + 2))
    centre = np.sort(scores)[len(scores) // 2]
    unit = np.abs(scores - centre).max() or 1.0
    x, w = (scores - centre) / unit, weights / (ones + zeros)
    slope, offset = 0.0, float(np.log((ones + 1) / (zeros + 1)))
    z = np.full(len(x), offset)
    for _ in range(_MOST_STEPS):
        p = expit(z)
        pull, curvature = w * (targets - p), w * p * (1 - p)
        # About the curvature's mean of x, the Hessian is diagonal.
        total = curvature.sum()
        mean = (curvature * x).sum() / total
        away, level = x - mean, pull.sum()
        tilt, spread = (pull * away).sum(), (curvature * away * away).sum()
        turn, lift = tilt / spread if spread > 1e-290 else 0.0, level / total
        gain, step, move = tilt * turn + level * lift, 1.0, turn * away + lift
        # The curvature changes little within a move of 1, so such a move always lowers the loss.
        if (reach := np.abs(move).max()) > 1:
            loss = _loss(z, targets, w)
            while step * reach > 1 and not _loss(z + step * move, targets, w) < loss - step * gain / 4:
                step /= 2
        slope, offset, z = slope + step * turn, offset + step * (lift - turn * mean), z + step * move
        if gain < 1e-12 * total and reach <= 1:
            break
    return -slope / unit, slope * centre / unit - offset


def _loss(z: np.ndarray, targets: np.ndarray, w: np.ndarray) -> float:
    return float((w * (np.logaddexp(0, z) - targets * z)).sum())
