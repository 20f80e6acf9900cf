"""A public call beside its twin, which gives a `Case` for any shape, dtype and layout of input."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bench.case import Case, Entrant, Measure
from bench.data import scaled

DENSE, SPARSE = ("C", "F"), ("csr", "csc")


class Setting(NamedTuple):
    rows: int
    columns: int
    dtype: str = "float64"
    layout: str = "C"

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} {self.dtype} {self.layout}"


SIZES = {"small": Setting(100, 10), "large": Setting(50_000, 100, "float32")}  # the rows that each call has in `CASES`


class Sample:
    """Generated input: correlated columns, or 2% of them stored in each row, and targets that depend on them."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self.kept = setting, dict[Any, Any]()
        n, p, dtype, layout = setting
        rng = np.random.default_rng(0)
        if layout in SPARSE:
            row = np.repeat(np.arange(n), max(3, p // 50))
            column = (p * rng.random(len(row)) ** 2).astype(int)
            X: Any = sparse.csr_matrix((rng.lognormal(0, 0.3, len(row)), (row, column)), shape=(n, p), dtype=dtype)
            self.X = X.asformat(layout)
        else:
            X = rng.standard_normal((n, p), np.float32)
            X += (rng.standard_normal((n, 8)) * 0.8 ** np.arange(8)) @ rng.standard_normal((8, p))
            self.X = np.asarray(X / 2, dtype, "F" if layout == "F" else "C")
        signal = X @ (rng.standard_normal(p) * (np.arange(p) < 20))
        self.y = (signal / signal.std() + 0.3 * rng.standard_normal(n)).astype(dtype)
        self.labels = self.y.argsort().argsort() * 3 // n
        self.binary = (self.y > np.median(self.y)).astype(int)
        self.few = self.X[: min(n // 2, 500)].copy()

    def keep(self, key: Any, make: Callable[[], Any]) -> Any:
        """What `make` returns, made once for this sample."""
        if key not in self.kept:
            self.kept[key] = make()
        return self.kept[key]

    def normal(self, *shape: int) -> np.ndarray:
        return np.random.default_rng(shape).standard_normal(shape).astype(self.setting.dtype)


sample = functools.lru_cache(maxsize=24)(Sample)


@dataclass(frozen=True)
class Call:
    name: str
    ours: Entrant
    peers: Mapping[str, Entrant]
    measure: Measure | Callable[[Setting], Measure]
    layouts: tuple[str, ...] = DENSE + SPARSE
    power: float = 1  # time may grow as this power of the rows
    memory_power: float = 1
    share: float = 1  # of a setting's rows beyond 1,000, so that a costly call takes about as long as the others
    make: Callable[[Sample], Any] = lambda sample: sample

    def fitted_to(self, setting: Setting, scale: float = 1) -> Setting:
        rows = min(setting.rows, 1000) + round(self.share * max(setting.rows - 1000, 0))
        return setting._replace(rows=scaled(rows, scale))

    def case(self, label: str, setting: Setting) -> Case:
        def make(scale: float) -> Any:
            return self.make(sample(setting._replace(rows=scaled(setting.rows, scale))))

        measure = self.measure if isinstance(self.measure, Measure) else self.measure(setting)
        case = Case(f"{self.name}/{label}", str(setting), make, self.ours, self.peers, measure, 1)
        return replace(case, power=self.power, memory_power=self.memory_power)


def _in_float64(value: Any) -> Any:
    return value.astype(np.float64) if hasattr(value, "astype") and value.dtype == np.float32 else value


def dense(value: Any) -> np.ndarray:
    return value.toarray() if sparse.issparse(value) else np.asarray(value)


def relative_error(answer: Any, exact: Any) -> float:
    """The largest error over the largest entry, in the worst of the arrays if there are several."""
    if isinstance(exact, (tuple, list)):
        return max(relative_error(*pair) for pair in zip(answer, exact, strict=True))
    answer, exact = dense(answer), dense(exact)
    return float(np.abs(answer - exact).max() / (np.abs(exact).max() or 1)) if answer.shape == exact.shape else np.inf


def function(
    name: str,
    ours: Callable[..., Any],
    peers: Mapping[str, Callable[..., Any]],
    arguments: Callable[[Sample], tuple[Any, ...]],
    tolerance: float = 0,
    **options: Any,
) -> Call:
    """Functions of the same arguments, judged by their distance from the first peer's answer in float64."""

    def make(sample: Sample) -> tuple[tuple[Any, ...], Callable[[], Any]]:
        given = arguments(sample)
        return given, functools.cache(lambda: next(iter(peers.values()))(*map(_in_float64, given)))

    def entrant(call: Callable[..., Any]) -> Entrant:
        return lambda inputs: functools.partial(call, *inputs[0])

    def measure(setting: Setting) -> Measure:
        allowed = max(tolerance, 1e-4 if setting.dtype == "float32" else 1e-7)
        return Measure("relative error", lambda inputs, answer: relative_error(answer, inputs[1]()), allowed)

    return Call(name, entrant(ours), {k: entrant(peer) for k, peer in peers.items()}, measure, make=make, **options)
