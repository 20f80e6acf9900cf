"""Say whether the working tree is slower or less accurate than a commit, and exit with 1 if so.

The two versions run in a process each and take short turns, so that both meet the same noise. A case that looks slower
is timed again in new processes, since a process can also be unlucky in where its memory lies.
"""

import argparse
import contextlib
import io
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bench.case import ROOT, SCRATCH, default_scale, matching
from bench.cases import CASES
from bench.timing import duration

_ATTEMPTS = 3
_PAIRS, _PATIENCE = 300, 20  # the most pairs of turns, and the seconds after which ten are enough
_SIGMAS = 2.8

Ask = Callable[[str], Any]


class Outcome(NamedTuple):
    word: str
    detail: str


def checkout(commit: str) -> Path:
    """A folder with that commit's package, which is kept together with its compiled kernels."""

    def git(*words: str) -> bytes:
        return subprocess.run(["git", "-C", str(ROOT), *words], check=True, capture_output=True).stdout

    tree = git("rev-parse", "--verify", "--end-of-options", f"{commit}:fastla").decode().strip()
    folder = SCRATCH / "commits" / tree
    if not (folder / "fastla").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            zipfile.ZipFile(io.BytesIO(git("archive", "--format=zip", "--prefix=fastla/", tree))).extractall(draft)
            Path(draft, "fastla").rename(folder / "fastla")
    return folder


@contextlib.contextmanager
def worker(folder: Path, scale: float, cpus: list[int]) -> Iterator[Ask]:
    """Today's benchmarks on the package in `folder`, with a thread for each of `cpus`."""
    env = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "FASTLA_BENCH_SCALE": str(scale)}
    env |= dict.fromkeys(("FASTLA_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), str(len(cpus)))
    command = [sys.executable, "-P", "-m", "bench.worker"]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        if hasattr(os, "sched_setaffinity"):  # or else each side would stay on its own core, under a different load
            os.sched_setaffinity(process.pid, cpus)

        def ask(name: str) -> Any:
            assert process.stdin and process.stdout
            if name:
                print(name, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise ChildProcessError(f"The benchmarks ended early on the package in {folder}.")
            return json.loads(line)

        if not Path(ask("")).is_relative_to(folder / "fastla"):
            raise ChildProcessError(f"Another fastla was imported in place of the one in {folder}.")
        yield ask


def pairs_of_turns(before: Callable[[], float], after: Callable[[], float], limit: float) -> tuple[float, float]:
    """The median of `after` over `before`, and of `before`, once a sign test says which side of `limit` it is on."""
    ratios, times, until = list[float](), list[float](), time.perf_counter() + _PATIENCE
    while len(ratios) < 10 or (len(ratios) < _PAIRS and time.perf_counter() < until):
        old, new = (before(), after()) if random.getrandbits(1) else (after(), before())[::-1]
        ratios.append(new / old)
        times.append(old)
        if abs(2 * sum(ratio > limit for ratio in ratios) - len(ratios)) > _SIGMAS * math.sqrt(len(ratios)):
            break
    return statistics.median(ratios), statistics.median(times)


def judge(name: str, before: Ask, after: Ask, limit: float) -> Outcome:
    old, new, measure = before(name), after(name), CASES[name].measure
    if isinstance(new, str):
        return Outcome("FAILS", new)
    if isinstance(old, str):
        return Outcome("new", f"the commit gives {old}")
    if not measure.matches(new, old):
        return Outcome("WORSE", f"{measure.name} {old:.6g} -> {new:.6g}")
    ratio, seconds = pairs_of_turns(lambda: before(name), lambda: after(name), limit)
    word = "SLOWER" if ratio > limit else "faster" if ratio < 1 / limit else "same"
    return Outcome(word, f"{ratio:.2f} times {duration(seconds)}")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("patterns", nargs="*", help="shell patterns for the cases, such as 'svc-*' or '*/small'")
    parser.add_argument("--limit", type=float, default=1.1, help="the ratio of times above which a case is slower")
    parser.add_argument("--scale", type=float, default=default_scale(), help="a factor on every case's size")
    parser.add_argument("--threads", type=int, default=1, help="more than one needs a quiet machine")
    options = parser.parse_args(arguments)
    allowed = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    if not 1 <= options.threads <= len(allowed):
        parser.error(f"--threads must be from 1 to {len(allowed)}")
    if not (names := matching(CASES, options.patterns)) or not options.limit > 1:
        parser.error("no case matches, or --limit is not above 1")
    try:
        folder = checkout(options.commit)
    except subprocess.CalledProcessError as error:
        parser.error(f"git finds no fastla at {options.commit!r}: {error.stderr.decode().strip()}")
    outcomes = {}
    for attempt in range(_ATTEMPTS):
        if attempt:
            print("Again, in new processes:")
        cpus = random.sample(allowed, options.threads)
        with worker(folder, options.scale, cpus) as before, worker(ROOT, options.scale, cpus) as after:
            for name in names:
                outcome = outcomes[name] = judge(name, before, after, options.limit)
                print(f"{outcome.word:7}{name:52}{outcome.detail}", flush=True)
        if not (names := [name for name in names if outcomes[name].word == "SLOWER"]):
            break
    bad = [f"{name} ({outcome.word.lower()})" for name, outcome in outcomes.items() if outcome.word.isupper()]
    print(f"Against {options.commit}: {', '.join(bad) or 'nothing is slower or less accurate'}.")
    return int(bool(bad))


if __name__ == "__main__":
    sys.exit(main())
