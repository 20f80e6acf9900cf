"""What a row of the benchmark table holds."""

import fnmatch
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SCRATCH = ROOT / ".bench"  # what the commands keep between runs; not committed

# Given a case's input, an entrant does its untimed set-up and returns the call to time. A peer imports its library in
# the set-up, and counts as missing if that raises ImportError.
Entrant = Callable[[Any], Callable[[], Any]]


def default_scale() -> float:
    """The factor on every case's size: ``FASTLA_BENCH_SCALE``, or 1."""
    return float(os.environ.get("FASTLA_BENCH_SCALE", 1))


def matching(names: Iterable[str], patterns: list[str]) -> list[str]:
    """The names that match a shell pattern, or all of them if there is none."""
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns or ["*"])]


@dataclass(frozen=True)
class Measure:
    """How good an answer is, given the input and what the timed call returned."""

    name: str
    score: Callable[[Any, Any], float]
    tolerance: float  # scores this close count as equal
    higher_is_better: bool = False
    relative: bool = False  # whether the tolerance is a share of the other score
    either_way: bool = False  # whether the score only identifies the answer, so that neither direction is better

    def matches(self, score: float, other: float) -> bool:
        """Whether `score` is as good as `other`."""
        shortfall = other - score if self.higher_is_better else score - other
        shortfall = abs(shortfall) if self.either_way else shortfall
        return shortfall <= self.tolerance * (abs(other) if self.relative else 1)


@dataclass(frozen=True)
class Case:
    name: str
    work: str  # the input at scale 1, in words
    make: Callable[[float], Any]  # the input at a scale
    ours: Entrant
    peers: Mapping[str, Entrant]  # the first is the reference for accuracy, and needs no extra install if possible
    measure: Measure
    target: float  # the speed-up to reach over the fastest peer that is as accurate
    flops: Callable[[Any], float] | None = None
    dtype: str = "float32"  # of those operations
    traffic: Callable[[Any], float] | None = None  # the bytes that any method must read, if that is the bound
    power: float = 1  # time may grow as this power of the scale
    memory_power: float = 1
