"""Start-up: a whole process that imports an estimator, fits a small input and predicts.

Run ``python -m bench.startup [NAME ...]`` for a table of scikit-learn's time and fastla's, with an empty and a warm
cache. The exit status is 1 if a ratio is above its limit.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

COLD_LIMIT, WARM_LIMIT = 6.0, 1.6

_DATA = """
import numpy as np
rng = np.random.default_rng(0)
X = rng.random((300, 10))
y = X @ rng.normal(size=10) + 0.1 * rng.normal(size=300)
labels = y > np.median(y)
"""
_CLASSIFY, _REGRESS, _TRANSFORM = "fit(X, labels).predict(X)", "fit(X, y).predict(X)", "fit(X).transform(X)"
_LINEAR = "LinearRegression", "Ridge", "RidgeCV", "LassoCV", "ElasticNetCV"

# Each estimator's module, and the call that follows its name.
ESTIMATORS = {
    "SVC": ("svm", f"().{_CLASSIFY}"),
    "SVR": ("svm", f"().{_REGRESS}"),
    "OneClassSVM": ("svm", "().fit(X).predict(X)"),
    **dict.fromkeys(_LINEAR, ("linear_model", f"().{_REGRESS}")),
    "Lasso": ("linear_model", f"(0.01).{_REGRESS}"),
    "ElasticNet": ("linear_model", f"(0.01).{_REGRESS}"),
    "LogisticRegression": ("linear_model", f"().{_CLASSIFY}"),
    "LinearDiscriminantAnalysis": ("discriminant_analysis", f"().{_CLASSIFY}"),
    "PCA": ("decomposition", f"(2).{_TRANSFORM}"),
    "TruncatedSVD": ("decomposition", f"().{_TRANSFORM}"),
    "KernelPCA": ("decomposition", f"(2, kernel='rbf').{_TRANSFORM}"),
    "NMF": ("decomposition", f"(2).{_TRANSFORM}"),
    "MLPClassifier": ("neural_network", f"((10,)).{_CLASSIFY}"),
    "MLPRegressor": ("neural_network", f"(hidden_layer_sizes=(10,)).{_REGRESS}"),
    "NearestNeighbors": ("neighbors", "().fit(X).kneighbors(X)"),
}


class Startup(NamedTuple):
    """Seconds for a whole process."""

    sklearn: float
    cold: float
    warm: float


def script(name: str, library: str = "fastla") -> str:
    """The program that is timed."""
    module, call = ESTIMATORS[name]
    return f"{_DATA}from {library}.{module} import {name}\n{name}{call}\n"


def process_seconds(code: str, cache: str, cpu: bool = False) -> float:
    """The time that a new interpreter takes over `code`, with this cache folder; with `cpu`, its processor time."""
    clock = (lambda: os.times().children_user + os.times().children_system) if cpu else time.perf_counter
    start = clock()
    subprocess.run([sys.executable, "-Wignore", "-c", code], env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True)
    return clock() - start


def measure(name: str, repeat: int = 3, cpu: bool = False) -> Startup:
    """One cold start, and the best of `repeat` warm ones and of as many with scikit-learn."""
    with tempfile.TemporaryDirectory() as cache:
        cold = process_seconds(script(name), cache, cpu)
        rounds = [
            [process_seconds(script(name, library), cache, cpu) for library in ("sklearn", "fastla")]
            for _ in range(repeat)
        ]
    sklearn, warm = map(min, zip(*rounds, strict=True))
    return Startup(sklearn, cold, warm)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(ESTIMATORS)}")
    parser.add_argument("--repeat", type=int, default=3, help="warm starts to take the best of (default: 3)")
    parser.add_argument("--cpu", action="store_true", help="count processor time, which a busy machine disturbs less")
    options = parser.parse_args()
    if options.repeat < 1 or not ESTIMATORS.keys() >= set(options.names):
        parser.error(f"--repeat must be at least 1, and each NAME one of {', '.join(ESTIMATORS)}")
    print("| estimator | scikit-learn | empty cache | warm cache |\n|---|--:|--:|--:|")
    missed = False
    for name in options.names or ESTIMATORS:
        peer, cold, warm = measure(name, options.repeat, options.cpu)
        print(f"| `{name}` | {peer:.2f} s | {cold:.2f} s, {cold / peer:.1f}x | {warm:.2f} s, {warm / peer:.2f}x |")
        sys.stdout.flush()
        missed |= cold > COLD_LIMIT * peer or warm > WARM_LIMIT * peer
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
