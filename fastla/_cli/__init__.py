"""The ``fastla`` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import fastla
from fastla._cli.contests import CONTESTS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastla", description=fastla.__doc__.splitlines()[0])
    parser.add_argument("--version", action="version", version=f"fastla {fastla.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the vector width, threads, BLAS and cache folder")
    about = "fit fastla and scikit-learn side by side, and print time, speed-up and held-out score"
    compare = commands.add_parser("compare", help=about, description=about)
    compare.add_argument(
        "file",
        nargs="?",
        type=Path,
        help="an .npz file with arrays X and y, or an svmlight file (default: data that ships with scikit-learn)",
    )
    names = list(dict.fromkeys(contest.name for contest in CONTESTS))
    compare.add_argument("--model", action="append", choices=names, help="compare only this model; may be repeated")
    compare.add_argument("--task", choices=["classification", "regression"], help="what y is (default: guess from y)")
    compare.add_argument("--no-scale", action="store_true", help="leave the columns unscaled")
    compare.add_argument("--max-rows", type=int, metavar="N", help="use a random sample of at most N rows")
    compare.add_argument("--repeat", type=int, default=3, metavar="N", help="report the best of N runs (default: 3)")
    about = "compile kernels into the disk cache, so that later processes start quickly"
    warmup = commands.add_parser("warmup", help=about, description=about)
    warmup.add_argument("names", nargs="*", metavar="NAME", help="a class, function or module of fastla (default: all)")
    warmup.add_argument("--dtype", choices=["float32", "float64"], help="only for inputs of this dtype (default: both)")
    warmup.add_argument("--no-sparse", action="store_true", help="only for dense inputs")
    warmup.add_argument("--quiet", action="store_true", help="show no progress bar")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    parser = _parser()
    options = parser.parse_args(argv)
    if options.command == "info":
        from fastla._cli.info import describe

        print("\n".join(f"{name:<14}{value}" for name, value in describe().items()))
        return 0
    try:
        if options.command == "warmup":
            names = options.names or None
            fastla.warmup(names, dtype=options.dtype, sparse=not options.no_sparse, verbose=not options.quiet)
            return 0
        if options.repeat < 1 or (options.max_rows is not None and options.max_rows < 8):
            parser.error("--repeat must be at least 1, and --max-rows at least 8")
        from fastla._cli.compare import compare

        compare(options)
    except (OSError, ValueError) as error:
        print(f"fastla {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
