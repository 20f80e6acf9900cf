"""What a row of the benchmark table holds."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# Given a case's input, an entrant does its untimed set-up and returns the call to time. A peer imports its library in
# the set-up, and counts as missing if that raises ImportError.
Entrant = Callable[[Any], Callable[[], Any]]


def default_scale() -> float:
    """The factor on every case's size: ``FASTLA_BENCH_SCALE``, or 1."""
    return float(os.environ.get("FASTLA_BENCH_SCALE", 1))


@dataclass(frozen=True)
class Measure:
    """How good an answer is, given the input and what the timed call returned."""

    name: str
    score: Callable[[Any, Any], float]
    tolerance: float  # scores this close count as equal
    higher_is_better: bool = False
    relative: bool = False  # whether the tolerance is a share of the other score

    def matches(self, score: float, other: float) -> bool:
        """Whether `score` is as good as `other`."""
        shortfall = other - score if self.higher_is_better else score - other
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
