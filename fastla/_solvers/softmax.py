"""Class probabilities from scores."""

import numpy as np

from fastla._runtime.machine import LINE_BYTES
from fastla._runtime.team import launch, threads_for
from fastla.kernels.softmax import probabilities

_TASK_CELLS = 2048


def softmax(scores: np.ndarray, logs: bool = False) -> np.ndarray:
    """The softmax of each row of float `scores`, which may be overwritten, or its `logs`.

    A vector is the log-odds of the second of two classes.
    """
    if scores.ndim == 1:
        z = np.zeros((len(scores), 2), scores.dtype)
        z[:, 1] = scores
    else:
        z = np.ascontiguousarray(scores)
    height, threads = -(-_TASK_CELLS // z.shape[1]), threads_for(6 * z.size)
    scratch = np.empty((threads, height * (z.shape[1] + 1) + LINE_BYTES), z.dtype)
    launch(probabilities, threads, z, height, logs, scratch)
    return z
