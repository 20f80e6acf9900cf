"""Time fastla against itself: on ten times the input, and on one thread. A miss is marked with "!"."""

import argparse
from typing import NamedTuple

import fastla
from bench.call import Setting
from bench.case import Case, default_scale, matching
from bench.cases import CALLS, WORKLOADS
from bench.timing import best_time, duration, peak_bytes

_TURN = 0.2
_TIME_SLACK, _MEMORY_SLACK = 2, 1.3  # on the growth that an algorithm needs: larger input leaves the cache
_LONG = 0.02  # seconds of work in which threads can show what they gain
_HEADER = f"  {'case':45} {'time':>8} {'at 10x':>8} {'grows':>6} needs {'MiB':>7} {'grows':>6} needs threads"


class Growth(NamedTuple):
    seconds: list[float]  # at each size
    memory: list[int]
    gain: float  # of all threads over one, at the first size that is long enough


def cases() -> dict[str, Case]:
    """The workloads, and each call on 20,000 x 100 in float32, with fewer rows if it is costly."""
    table = dict(WORKLOADS)
    for name, call in CALLS.items():
        setting = Setting(20_000 if call.power < 3 else 500, 100, "float32", call.layouts[0])
        table[name] = call.case("growth", call.fitted_to(setting))
    return table


def measure(case: Case, scale: float) -> Growth:
    seconds, memory, gain = [], [], 0.0
    for factor in 1, 10:
        run = case.ours(case.make(scale * factor))
        run()  # compiles
        memory.append(peak_bytes(run))
        seconds.append(best_time(run, _TURN)[0])
        if not gain and (seconds[-1] > _LONG or factor == 10):
            with fastla.num_threads(1):
                gain = best_time(run, _TURN)[0] / seconds[-1]
    return Growth(seconds, memory, gain)


def row(name: str, case: Case, growth: Growth) -> str:
    (short, long), (small, large) = growth.seconds, growth.memory
    slower, larger = long / short, large / max(small, 1 << 16)
    time_needed, memory_needed = 10**case.power, 10**case.memory_power
    missed = slower > _TIME_SLACK * time_needed or larger > _MEMORY_SLACK * memory_needed
    return (
        f"{'!' if missed else ' '} {name:45} {duration(short):>8} {duration(long):>8} {slower:6.1f} {time_needed:5.0f} "
        f"{large / 2**20:7.1f} {larger:6.1f} {memory_needed:5.0f} {growth.gain:7.2f}"
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.growth", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="shell patterns for workloads and calls: 'svc-*', 'PCA.*'")
    parser.add_argument("--scale", type=float, default=default_scale(), help="a factor on both sizes")
    options, table = parser.parse_args(arguments), cases()
    if not (names := matching(table, options.patterns)):
        parser.error("no case matches")
    print(_HEADER)
    for name in names:
        print(row(name, table[name], measure(table[name], options.scale)), flush=True)


if __name__ == "__main__":
    main()
