import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone


def cut(n):
    """Uneven blocks, among them an empty one and one of a single row."""
    return (n // 3, 0, 1, n // 4, n - n // 3 - 1 - n // 4)


def blocks(a):
    return None if a is None else da.from_array(a, chunks=(cut(len(a)), *a.shape[1:]))


def unknown(a):
    return None if a is None else blocks(a)[blocks(np.ones(len(a), bool))]


def frame(a):
    if a is None:
        return None
    table = a if hasattr(a, "iloc") else pd.Series(a) if a.ndim == 1 else pd.DataFrame(a)
    stops = np.cumsum(cut(len(a)))
    return dd.from_map(lambda span: table.iloc[span], list(map(slice, stops - cut(len(a)), stops)), meta=table.iloc[:0])


class Counted:
    """An array in blocks that counts the passes over it."""

    def __init__(self, a):
        self.reads = []
        self.array = blocks(a).map_blocks(self._read, meta=a[:0], name=f"counted-{id(self)}")

    def _read(self, block):
        self.reads.append(len(block))
        return block

    @property
    def passes(self):
        return sum(self.reads) / len(self.array)


def assert_same_fit(found, expected, tolerance=1e-9, skip=("n_iter_", "dual_gap_", "solver_")):
    """Every public fitted attribute agrees, relative to its largest entry."""
    names = {name for name in dir(expected) if name.endswith("_") and name[0] != "_" and hasattr(expected, name)}
    assert len(names) > 2
    for name in names - set(skip):
        a, b = getattr(found, name), getattr(expected, name)
        a, b = (np.asarray(v.toarray() if hasattr(v, "toarray") else v) for v in (a, b))
        assert a.shape == b.shape, name
        if b.dtype.kind == "f":
            assert a.dtype == b.dtype, name
            assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b[np.isfinite(b)]).max(initial=0), err_msg=name)
        else:
            assert_array_equal(a, b, err_msg=name)


def both(model, *arrays, spread=blocks):
    """The model fitted on Dask collections, and in memory."""
    return clone(model).fit(*map(spread, arrays)), clone(model).fit(*arrays)


def table(rng, n=300, p=7):
    X = rng.normal(size=(n, p)) @ (np.eye(p) + 0.3 * rng.normal(size=(p, p))) + rng.normal(size=p)
    return X, X @ np.where(np.arange(p) % 2, 0, rng.normal(size=p)) + 2 + 0.5 * rng.normal(size=n)


def ratings(rng, n=3000, users=120, items=50):
    u, i = rng.integers(users, size=n), (items * rng.random(n) ** 2).astype(int)
    p, q = rng.normal(size=(users, 3)), rng.normal(size=(items, 3))
    values = np.round(3 + (p[u] * q[i]).sum(axis=1) + 0.3 * rng.normal(size=n), 1)
    return pd.DataFrame({"user": 7 * u - 20, "item": i, "value": values})
