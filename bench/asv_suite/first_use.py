"""What a new process pays: the import, and a first call with and without compiled kernels on disk."""

from typing import ClassVar

from bench.cases import CASES

from . import ROOT

_EMPTY_CACHE = """
import os, tempfile
folder = tempfile.TemporaryDirectory()
os.environ["NUMBA_CACHE_DIR"] = folder.name
"""
_PREPARE = """
import sys
sys.path.append({root!r})
from bench.cases import CASES
case = CASES[{name!r} + "/small"]
call = case.ours(case.make(1))
"""


class Import:
    params: ClassVar = [["fastla", "fastla.linalg", "fastla.nn", "fastla.svm", "fastla.linear_model"]]
    param_names: ClassVar = ["module"]

    def timeraw_import(self, module: str) -> str:
        return f"import {module}"


class FirstCall:
    params: ClassVar = [
        ["matmul", "rbf_kernel", "top_k-cosine", "attention"]
        + [f"{name}.fit" for name in ("SVC", "Ridge", "Lasso", "PCA", "NMF", "MLPClassifier", "ImplicitALS")]
    ]
    param_names: ClassVar = ["call"]
    timeout = 600
    number, rounds, repeat = 1, 1, 3

    def timeraw_cold(self, name: str) -> tuple[str, str]:
        return "call()", _EMPTY_CACHE + _PREPARE.format(root=ROOT, name=name)

    def timeraw_cached(self, name: str) -> tuple[str, str]:
        case = CASES[f"{name}/small"]
        case.ours(case.make(1))()  # fills the cache
        return "call()", _PREPARE.format(root=ROOT, name=name)
