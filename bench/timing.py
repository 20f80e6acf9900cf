"""Timing entrants against each other, and measuring a call's memory."""

import math
import os
import sys
import time
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bench.case import Case

PAUSE = 0.15  # seconds for the last entrant's idle threads to stop spinning
_SLOW = 4.0  # a peer that takes this many seconds runs once


@dataclass
class Result:
    seconds: float = math.inf
    score: float = math.nan


Results = dict[str, Result | None]  # by entrant, with None for a peer that is not installed


def best_time(call: Callable[[], Any], turn: float) -> tuple[float, Any]:
    """The shortest of the runs that start within `turn` seconds, at least one, and the last answer."""
    best, until = math.inf, time.perf_counter() + turn
    while True:
        answer = None
        start = time.perf_counter()
        answer = call()
        end = time.perf_counter()
        best = min(best, end - start)
        if end >= until:
            return best, answer


def race(
    entries: Sequence[tuple[Case, Any]],
    rounds: int,
    *,
    turn: float = 0.2,
    pause: float = PAUSE,
    only: list[str] | None = None,
) -> list[Results]:
    """Each entrant's best time over interleaved rounds, for each case and its input."""
    table: list[Results] = [{} for _ in entries]
    lanes: dict[str, list[tuple[Case, Any, Callable[[], Any], Result]]] = {}
    for (case, inputs), results in zip(entries, table, strict=True):
        peers = {name: peer for name, peer in case.peers.items() if only is None or name in only}
        for name, entrant in {"fastla": case.ours, **peers}.items():
            try:
                call = entrant(inputs)
            except ImportError:
                if name == "fastla":
                    raise
                results[name] = None
                continue
            if name == "fastla":
                call()  # compiles
            result = results[name] = Result()
            lanes.setdefault(name, []).append((case, inputs, call, result))
    for lap in range(rounds):
        for name, lane in lanes.items():
            time.sleep(pause)
            answers = []
            for *_, call, result in lane:
                if lap == 0 or name == "fastla" or result.seconds <= _SLOW:
                    seconds, answer = best_time(call, turn)
                    result.seconds = min(result.seconds, seconds)
                    answers.append(answer)
            if lap == 0:  # after the whole lane, since scoring wakes BLAS threads
                for (case, inputs, _, result), answer in zip(lane, answers, strict=True):
                    result.score = float(case.measure.score(inputs, answer))
    return table


def rival(case: Case, results: Results) -> tuple[str, Result] | None:
    """The fastest peer that is as accurate as fastla, or else the fastest of all."""
    ran = {name: result for name, result in results.items() if result}
    ours = ran.pop("fastla")
    equal = {name: result for name, result in ran.items() if case.measure.matches(result.score, ours.score)} or ran
    return min(equal.items(), key=lambda item: item[1].seconds, default=None)


def peak_bytes(call: Callable[[], Any]) -> int:
    """The most that a call holds at once, its answer included. Kernels allocate nothing, so tracemalloc sees it all."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def duration(seconds: float) -> str:
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def warn_of_held_blas() -> None:
    if "OPENBLAS_CORETYPE" in os.environ:
        print("OPENBLAS_CORETYPE is set and may slow the peers; unset it and OPENBLAS_L2_SIZE.", file=sys.stderr)
