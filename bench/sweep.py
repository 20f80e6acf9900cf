"""Time every public call beside its twin on many kinds of input, and rank them worst first.

The exit status is 1 if a call fails or its answer is worse than its twin's.
"""

import argparse
import itertools
import sys
import time
import traceback
from typing import NamedTuple

from threadpoolctl import ThreadpoolController

import fastla
from bench.call import DENSE, SPARSE, Call, Setting
from bench.case import default_scale, matching
from bench.cases import CALLS
from bench.timing import PAUSE, duration, race, rival, warn_of_held_blas

# Each dtype meets each layout, and each is small, odd, tall or wide somewhere. Only the last also runs on one thread.
_SETTINGS = [
    Setting(100, 10),
    Setting(100, 10, "float32", "F"),
    Setting(101, 403, "float64", "F"),
    Setting(150, 60, "float32", "csc"),
    Setting(997, 500, "float64", "csr"),
    Setting(20_011, 7),
    Setting(5003, 97, "float32"),
]
_SHAPES = "100x10", "101x403", "997x37", "20011x7", "5003x97"
_DTYPES = "float32", "float64"
_TURN = 0.01
_SHARE, _SECONDS = 1.1, 10e-6  # what a call may take beyond its twin


class Row(NamedTuple):
    excess: float  # above 1 is a miss
    text: str
    wrong: bool = False


def compare(call: Call, settings: list[Setting], threads: int, options: argparse.Namespace) -> list[Row]:
    """A row for each setting that has a twin installed."""
    fitted = [s if options.shapes else call.fitted_to(s, options.scale) for s in settings if s.layout in call.layouts]
    entries = [(case, case.make(1)) for case in (call.case(str(s), s) for s in dict.fromkeys(fitted))]
    table, rows = race(entries, options.rounds, turn=_TURN, pause=PAUSE * (threads > 1)), []
    for (case, _), results in zip(entries, table, strict=True):
        if (ours := results["fastla"]) and (fastest := rival(case, results)):
            name, peer = fastest
            wrong = not case.measure.matches(ours.score, peer.score)
            text = (
                f"{ours.seconds / peer.seconds:6.2f}  {call.name:45} {case.work:24} {threads:2}  "
                f"{duration(ours.seconds):>8} {duration(peer.seconds):>8} {name}"
            )
            note = f"  WRONG: {case.measure.name} {ours.score:.6g} against {peer.score:.6g}" if wrong else ""
            rows.append(Row(ours.seconds / (_SHARE * peer.seconds + _SECONDS), text + note, wrong))
    return rows


def show(rows: list[Row], top: int) -> None:
    """Print every miss and wrong answer, and the next worst up to `top` rows."""
    title = "fastla's time over the fastest peer's, which may be 10% and 10 us less"
    print(f"\n{title}: {sum(row.excess > 1 for row in rows)} of {len(rows)} miss (!)")
    print(f"  {'ratio':>6}  {'call':45} {'input':19} threads  {'fastla':>8} {'peer':>8}")
    for place, row in enumerate(sorted(rows, key=lambda row: (row.wrong, row.excess), reverse=True)):
        if place < top or row.excess > 1 or row.wrong:
            print("!" if row.excess > 1 else " ", row.text)


def shape(text: str) -> tuple[int, int]:
    rows, columns = map(int, text.split("x"))
    if rows < 100 or columns < 4:
        raise argparse.ArgumentTypeError("a shape needs at least 100 rows and 4 columns")
    return rows, columns


def _arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="shell patterns for the calls, such as 'PCA.*' or '*.predict'")
    parser.add_argument("--list", action="store_true", help="print the calls' names")
    parser.add_argument("--scale", type=float, default=default_scale(), help="a factor on the rows")
    parser.add_argument("--rounds", type=int, default=1, help="interleaved rounds; use 3 to confirm a miss")
    parser.add_argument("--top", type=int, default=25, help="rows to print, if fewer miss")
    grid = parser.add_argument_group("a full grid", "With any of these, every combination runs.")
    grid.add_argument("--full", action="store_true")
    grid.add_argument("--shapes", nargs="+", type=shape, metavar="ROWSxCOLUMNS", help="used exactly, never scaled")
    grid.add_argument("--dtypes", nargs="+", choices=_DTYPES)
    grid.add_argument("--layouts", nargs="+", choices=DENSE + SPARSE)
    grid.add_argument("--threads", nargs="+", type=int)
    return parser


def _plan(options: argparse.Namespace) -> dict[int, list[Setting]]:
    """The settings for each number of threads."""
    most = fastla.get_num_threads()
    if not (options.full or options.shapes or options.dtypes or options.layouts or options.threads):
        return {1: _SETTINGS[-1:], most: _SETTINGS}
    axes = options.shapes or map(shape, _SHAPES), options.dtypes or _DTYPES, options.layouts or (*DENSE, "csr")
    settings = [Setting(size[0], size[1], dtype, layout) for size, dtype, layout in itertools.product(*axes)]
    return dict.fromkeys(options.threads or (1, most), settings)


def main(arguments: list[str] | None = None) -> int:
    parser = _arguments()
    options = parser.parse_args(arguments)
    names = matching(CALLS, options.patterns)
    if not names or options.rounds < 1:
        parser.error("no call matches (see --list), or --rounds is below 1")
    if options.list:
        print(*names, sep="\n")
        return 0
    warn_of_held_blas()
    speeds, failed, pools = list[Row](), list[str](), ThreadpoolController()
    for name in names:
        start = time.perf_counter()
        try:
            for threads, settings in sorted(_plan(options).items(), reverse=True):
                with fastla.num_threads(threads), pools.limit(limits=threads):
                    speeds += compare(CALLS[name], settings, threads, options)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        print(f"{name} ({time.perf_counter() - start:.1f} s)", end=" ", file=sys.stderr, flush=True)
    show(speeds, options.top)
    if failed:
        print(f"\nFailed: {', '.join(failed)}")
    return int(bool(failed) or any(row.wrong for row in speeds))


if __name__ == "__main__":
    sys.exit(main())
