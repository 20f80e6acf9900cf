"""Time fastla beside its peers and print a Markdown table: ``python -m bench.report [PATTERN ...]``."""

import argparse
import fnmatch
import math
import os
import sys
import time
from dataclasses import dataclass

from bench import data
from bench.case import Case, default_scale
from bench.cases import CASES
from fastla._cli.info import describe

_PAUSE = 0.15  # seconds for the last entrant's idle threads to stop spinning
_TURN = 0.2  # a quick call is repeated for this many seconds a round
_SLOW = 4.0  # a peer that takes this many seconds runs once


@dataclass
class Result:
    seconds: float = math.inf
    score: float = math.nan


def run(case: Case, scale: float, rounds: int, only: list[str] | None) -> tuple[dict[str, Result | None], float | None]:
    """Each entrant's best time over interleaved rounds (None if it is not installed), and the case's operations."""
    inputs = case.make(scale)
    calls, results = {"fastla": case.ours(inputs)}, dict[str, Result | None](fastla=None)
    calls["fastla"]()  # compiles
    for name, peer in case.peers.items():
        if only is None or name in only:
            try:
                results[name] = None
                calls[name] = peer(inputs)
            except ImportError:
                pass
    for turn in range(rounds):
        for name, call in calls.items():
            result = results[name] = results[name] or Result()
            if turn and name != "fastla" and result.seconds > _SLOW:
                continue
            time.sleep(_PAUSE)
            until = time.perf_counter() + _TURN
            while (start := time.perf_counter()) < until:
                answer = None
                answer = call()
                result.seconds = min(result.seconds, time.perf_counter() - start)
            if turn == 0:
                result.score = case.measure.score(inputs, answer)
    return results, case.flops(inputs) if case.flops else None


def _cell(result: Result | None) -> str:
    if result is None:
        return "missing"
    unit, size = ("s", 1) if result.seconds >= 1 else ("ms", 1e-3) if result.seconds >= 1e-3 else ("us", 1e-6)
    return f"{float(f'{result.seconds / size:.3g}'):g} {unit} ({result.score:.6g})"


def row(case: Case, results: dict[str, Result | None], flops: float | None) -> str:
    """The speed-up is over the fastest peer that is as accurate, and is not given if fastla is less accurate."""
    ours = results.pop("fastla")
    assert ours is not None
    ran = {name: result for name, result in results.items() if result}
    equal = {name: result for name, result in ran.items() if case.measure.matches(result.score, ours.score)} or ran
    verdict = "no peer"
    if equal:
        fastest = min(equal, key=lambda name: equal[name].seconds)
        accurate = case.measure.matches(ours.score, equal[fastest].score)
        verdict = f"**{equal[fastest].seconds / ours.seconds:.2f}x** {fastest}" if accurate else "less accurate"
    peers = "; ".join(f"{name} {_cell(result)}" for name, result in results.items())
    rate = f", {flops / ours.seconds / 1e9:.0f} GFLOP/s" if flops else ""
    cells = case.name, case.work, case.measure.name, _cell(ours) + rate, peers, verdict, f"{case.target:g}x"
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"shell patterns for: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=default_scale(), help="a factor on every case's size")
    parser.add_argument("--peers", nargs="*", help="run only these peers")
    options = parser.parse_args()
    cases = [case for name, case in CASES.items() if any(fnmatch.fnmatch(name, p) for p in options.patterns)]
    if not cases or options.rounds < 1:
        parser.error("no case matches, or --rounds is below 1")
    if "OPENBLAS_CORETYPE" in os.environ:
        print("OPENBLAS_CORETYPE is set and may slow the peers; unset it and OPENBLAS_L2_SIZE.", file=sys.stderr)
    print(*(f"- {name}: {value}" for name, value in describe().items() if name != "cache folder"), sep="\n")
    print(f"- scale: {options.scale:g}\n")
    print("| case | work | score | fastla (score) | peers (score) | speed-up | target |\n" + "|---" * 7 + "|")
    for case in cases:
        print(row(case, *run(case, options.scale, options.rounds, options.peers)), flush=True)
    if data.generated:
        print(f"\nGenerated data stood in for: {', '.join(sorted(data.generated))}. Set FASTLA_DATA for the real sets.")


if __name__ == "__main__":
    main()
