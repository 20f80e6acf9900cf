import numpy as np
import pytest

from fastla._solvers.svm import precision


@pytest.fixture
def blobs(rng):
    """Overlapping classes in ``n`` rows and ``d`` columns, of which a share ``density`` is not zero."""

    def make(n, d=5, classes=2, density=1.0):
        y = rng.permutation(n) % classes
        X = rng.normal(size=(n, d)) + 2 * rng.normal(size=(classes, d))[y] / np.sqrt(d * density)
        return X * (rng.random((n, d)) < density), y

    return make


@pytest.fixture
def stages(monkeypatch):
    """The kind of source and the dtype of each run of the solver."""
    seen, run = [], precision.run

    def recording(view, *args):
        seen.append((type(view.source).__name__, view.source.norms.dtype.name))
        run(view, *args)

    monkeypatch.setattr(precision, "run", recording)
    return seen
