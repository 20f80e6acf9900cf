"""The table under asv: fastla's time, memory and score, in a class for each workload and each public call."""

import functools
import re
from collections.abc import Callable
from typing import Any, ClassVar

from bench.call import SIZES
from bench.case import default_scale
from bench.cases import CALLS, CASES, WORKLOADS
from bench.timing import peak_bytes


@functools.lru_cache(maxsize=1)  # asv sets up before every sample
def _prepared(name: str) -> tuple[Any, Callable[[], Any], Any]:
    try:
        inputs = CASES[name].make(default_scale())
        call = CASES[name].ours(inputs)
        return inputs, call, call()  # compiles
    except (AttributeError, ImportError) as error:
        raise NotImplementedError("this commit does not have the call") from error  # asv's way to skip


class _Row:
    row: ClassVar[str]
    timeout = 600
    rounds = 2
    repeat = (2, 10, 1.0)  # samples a round: at least, at most, and within these seconds

    def setup(self, *size: str) -> None:
        self.case = CASES["/".join([self.row, *size])]
        self.inputs, self.call, self.answer = _prepared(self.case.name)

    def time_call(self, *size: str) -> None:
        self.call()

    def track_memory(self, *size: str) -> int:
        return peak_bytes(self.call)

    def track_loss(self, *size: str) -> float:
        """The score, turned so that lower is better, as asv assumes: an accuracy of 0.98 is a loss of 1 / 0.98."""
        score = float(self.case.measure.score(self.inputs, self.answer))
        return 1 / max(score, 1e-9) if self.case.measure.higher_is_better else abs(score)

    track_memory.unit = "bytes"  # type: ignore[attr-defined]
    track_loss.unit = "loss"  # type: ignore[attr-defined]


for _row in (*WORKLOADS, *CALLS):
    _name = re.sub(r"\W", "_", _row if _row in CALLS else f"workload {_row}")
    _sizes = {"params": [list(SIZES)], "param_names": ["size"]} if _row in CALLS else {}
    globals()[_name] = type(_name, (_Row,), {"row": _row, **_sizes})
