"""The table under asv: fastla's time and score on each case."""

import sys
from pathlib import Path

# Last on the path, so that fastla itself is the build that asv installed.
sys.path.append(str(Path(__file__).resolve().parents[2]))

from bench.case import default_scale
from bench.cases import CASES


class Table:
    params = (list(CASES),)
    param_names = ("case",)
    timeout = 600

    def setup(self, name: str) -> None:
        self.inputs = CASES[name].make(default_scale())
        try:
            self.call = CASES[name].ours(self.inputs)
        except AttributeError as error:
            raise NotImplementedError("this commit does not have the call") from error  # asv's way to skip
        self.answer = self.call()  # compiles

    def time_call(self, name: str) -> None:
        self.call()

    def track_score(self, name: str) -> float:
        return CASES[name].measure.score(self.inputs, self.answer)
