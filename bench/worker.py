"""One side of `bench.compare`: it reads a case's name from each line, and answers with a line of JSON."""

import json
import os
import sys
import traceback

import fastla
from bench.case import default_scale
from bench.cases import CASES
from bench.timing import best_time

_TURN = 0.01


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints stays out of the answers
    print(json.dumps(fastla.__file__), file=answers)
    current = None
    for name in map(str.strip, sys.stdin):
        try:
            if name != current:
                case, current = CASES[name], name
                inputs = case.make(default_scale())
                call = case.ours(inputs)
                reply = float(case.measure.score(inputs, call()))  # the first answer is the score
            else:
                reply = best_time(call, _TURN)[0]
            print(json.dumps(reply), file=answers)
        except Exception:
            print(json.dumps(traceback.format_exc(limit=0).strip()), file=answers)


if __name__ == "__main__":
    main()
