"""Time fastla beside its peers on the workloads, and print a Markdown table or write it into the manual."""

import argparse
import json
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from cpuinfo import get_cpu_info

from bench import data, peak
from bench.case import ROOT, SCRATCH, Case, default_scale, matching
from bench.cases import WORKLOADS
from bench.chart import Bar, chart
from bench.timing import Result, duration, race, rival, warn_of_held_blas
from fastla._atomic import replacing
from fastla._cli.info import describe

BEGIN, END = "<!-- report: begin -->", "<!-- report: end -->"
_PAGE, _SAVED = ROOT / "docs" / "performance.md", SCRATCH / "report.json"
_HEADER = (
    "| case | work | score | fastla (score) | peers (score) | speed-up | target | share of peak |\n" + "|---" * 8 + "|"
)
_PEERS = {"scikit-learn-intelex", "torch", "implicit", "cmfrec", "celer", "skglm", "faiss-cpu", "gensim"}

Record = dict[str, Any]  # one case's measurements, as they are saved


def measure(case: Case, scale: float, rounds: int, only: list[str] | None) -> Record:
    inputs = case.make(scale)
    [results] = race([(case, inputs)], rounds, only=only)
    record: Record = {"results": {name: result and asdict(result) for name, result in results.items()}}
    if case.traffic:
        record["bound"] = [case.traffic(inputs), peak.bandwidth(case.traffic(inputs)), "GB/s"]
    elif case.flops:
        record["bound"] = [case.flops(inputs), peak.flops(case.dtype), "GFLOP/s"]
    return record | {"generated": sorted(data.generated)}


def bar(case: Case, record: Record) -> Bar:
    """The speed-up is over the fastest peer that is as accurate, and is not given if fastla is less accurate."""
    results = {name: fields and Result(**fields) for name, fields in record["results"].items()}
    if not (fastest := rival(case, results)):
        return Bar(case.name, None, case.target, "no peer")
    ours, (name, peer) = results["fastla"], fastest
    if not case.measure.matches(ours.score, peer.score):
        return Bar(case.name, None, case.target, "less accurate")
    return Bar(case.name, peer.seconds / ours.seconds, case.target, name)


def row(case: Case, record: Record) -> str:
    def timed(name: str) -> str:
        if result := record["results"].get(name):
            return f"{duration(result['seconds'])} ({result['score']:.6g})"
        return "missing" if name in record["results"] else "not run"

    _, speedup, target, note = bar(case, record)
    verdict = f"**{speedup:.2f}x** {note}" if speedup else note
    outcome = "" if note == "no peer" else ", met" if speedup and speedup >= target else ", **missed**"
    share = ""
    if "bound" in record:
        amount, most, unit = record["bound"]
        share = f"{amount / record['results']['fastla']['seconds'] / most:.0%} of {most / 1e9:.0f} {unit}"
    peers = "; ".join(f"{name} {timed(name)}" for name in case.peers)
    cells = case.name, case.work, case.measure.name, timed("fastla"), peers, verdict, f"{target:g}x{outcome}", share
    return f"| {' | '.join(cells)} |"


def conditions(scale: float) -> str:
    """What the figures depend on, as a Markdown list."""
    facts = {name: value for name, value in describe().items() if name != "cache folder"}
    facts["processor"] = f"{get_cpu_info().get('brand_raw', 'unnamed')}, {facts['processor']}"
    peers = {f"{d.name} {d.version}" for d in metadata.distributions() if d.name.replace("_", "-") in _PEERS}
    facts |= {"other peers": ", ".join(sorted(peers)) or "none", "scale": f"{scale:g}"}
    return "\n".join(f"- {name}: {value}" for name, value in facts.items())


def summary(records: dict[str, Record]) -> str:
    bars = [bar(WORKLOADS[name], record) for name, record in records.items()]
    met = sum((b.speedup or 0) >= b.target for b in bars)
    slower = ", ".join(b.name for b in bars if b.speedup and b.speedup < 1)
    lines = [f"{met} of {len(bars)} targets are met.", f"Slower than a peer: {slower or 'none'}."]
    if generated := sorted({name for record in records.values() for name in record["generated"]}):
        lines.append(f"Generated data stood in for: {', '.join(generated)}. Set FASTLA_DATA for the real sets.")
    return " ".join(lines)


def split_page(page: Path) -> tuple[str, str]:
    """The text before and after the generated block."""
    before, _, rest = page.read_text("utf-8").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise ValueError(f"{page} needs a line {BEGIN} and, below it, a line {END}.")
    return before, after


def write(page: Path, facts: str, saved: dict[str, Record]) -> None:
    """Replace the marked block of `page`, and draw the chart beside it."""
    before, after = split_page(page)
    records = {name: saved[name] for name in WORKLOADS if name in saved}
    picture, absent = page.with_suffix(".svg"), ", ".join(name for name in WORKLOADS if name not in saved)
    table = "\n".join([_HEADER, *(row(WORKLOADS[name], record) for name, record in records.items())])
    verdict = summary(records) + (f" Not measured: {absent}." if absent else "")
    block = "\n\n".join([BEGIN, facts, verdict, f"![Speed-up on each workload]({picture.name})", table, END])
    _save(picture, chart([bar(WORKLOADS[name], record) for name, record in records.items()]))
    _save(page, before + block + after)


def _save(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as file:
        file.write(text.encode())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("patterns", nargs="*", help=f"shell patterns for: {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=default_scale(), help="a factor on every case's size")
    parser.add_argument("--peers", nargs="*", help="run only these peers")
    parser.add_argument("--write", action="store_true", help="put every saved row into docs/performance.md")
    parser.add_argument("--saved", action="store_true", help="time nothing, and use the saved rows")
    options = parser.parse_args(arguments)
    if not (names := matching(WORKLOADS, options.patterns)) or options.rounds < 1:
        parser.error("no case matches, or --rounds is below 1")
    if options.write:
        try:
            split_page(_PAGE)
        except (OSError, ValueError) as error:
            parser.error(str(error))
    warn_of_held_blas()
    facts = conditions(options.scale)
    saved = json.loads(_SAVED.read_text("utf-8")) if _SAVED.exists() else {}
    records = saved.setdefault(facts, {})  # rows that were measured under other conditions are never mixed in
    if options.saved and not (names := [name for name in names if name in records]):
        parser.error(f"no such row was saved under these conditions:\n{facts}")
    print(facts, _HEADER, sep="\n\n")
    for name in names:
        if not options.saved:
            records[name] = measure(WORKLOADS[name], options.scale, options.rounds, options.peers)
            _save(_SAVED, json.dumps(saved, indent=1))
        print(row(WORKLOADS[name], records[name]), flush=True)
    print("\n" + summary({name: records[name] for name in names}))
    if options.write:
        write(_PAGE, facts, records)


if __name__ == "__main__":
    main()
