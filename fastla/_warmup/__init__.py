"""Filling the disk cache ahead of time."""

import itertools
import warnings
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

import fastla
from fastla._checks import FLOAT32, FLOAT64
from fastla._runtime import cache
from fastla._runtime.team import compile_helpers
from fastla._solvers.progress import progress
from fastla._warmup.recipes import RECIPES, Sample, other_products


def warmup(
    names: str | Iterable[str] | None = None,
    *,
    dtype: DTypeLike | None = None,
    sparse: bool = True,
    verbose: bool = True,
) -> None:
    """Compile kernels into the disk cache, by making each call on small inputs.

    Parameters
    ----------
    names : str or iterable of str, optional
        Classes, functions or modules of fastla, such as ``"SVC"`` or ``"linear_model"``. The default is all.
    dtype : {"float32", "float64"}, optional
        Compile only for inputs of this dtype. The default is both.
    sparse : bool, default=True
        Whether to compile for sparse inputs too.
    verbose : bool, default=True
        Whether to show a progress bar on standard error.

    Raises
    ------
    OSError
        If a kernel that this process compiled could not be stored.
    """
    dtypes: list[np.dtype] = [FLOAT32, FLOAT64] if dtype is None else [np.dtype(dtype)]
    if dtypes[0] not in (FLOAT32, FLOAT64):
        raise ValueError(f"dtype must be float32 or float64; got {dtype!r}.")
    chosen = list(RECIPES) if names is None else _expanded([names] if isinstance(names, str) else names)
    steps = [(name, kind) for name in chosen for kind in dtypes]
    with progress(verbose, "Compiling", len(steps), "calls") as report, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the fits are cut short
        compile_helpers()
        for done, (name, kind) in enumerate(steps, 1):
            _require_saved()
            for _ in itertools.chain(RECIPES[name](name, Sample(kind, sparse)), other_products()):
                pass
            report(done)
        _require_saved()


def _expanded(names: Iterable[str]) -> list[str]:
    """The calls that have kernels, among these names and in these modules."""
    wanted: set[str] = set()
    for name in names:
        if name not in dir(fastla) or name.startswith("_"):
            raise ValueError(f"{name!r} is not a class, function or module of fastla.")
        wanted.update([name], fastla._EXPORTS.get(name, ()))
    return [name for name in RECIPES if name in wanted]


def _require_saved() -> None:
    if cache.unsaved:
        raise OSError(f"The cache cannot be written ({cache.unsaved[-1]}); set NUMBA_CACHE_DIR to a folder that can.")
