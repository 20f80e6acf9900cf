"""The table under pytest-benchmark: each case is a group, with fastla beside the peers that are installed."""

import functools

import pytest

from bench import data
from bench.case import default_scale
from bench.cases import CASES


@functools.lru_cache(maxsize=1)
def inputs_of(name):
    return CASES[name].make(default_scale())


def reference_scores(case, inputs):
    for peer in case.peers.values():
        try:
            yield case.measure.score(inputs, peer(inputs)())
        except ImportError:
            continue


@pytest.mark.filterwarnings("ignore:divide by zero encountered in log:RuntimeWarning:sklearn")
@pytest.mark.parametrize(("name", "entrant"), [(name, e) for name in CASES for e in ("fastla", *CASES[name].peers)])
def test_case(benchmark, name, entrant):
    case, inputs = CASES[name], inputs_of(name)
    if entrant == "fastla":
        call = case.ours(inputs)
        call()  # compiles
    else:
        try:
            call = case.peers[entrant](inputs)
        except ImportError:
            pytest.skip(f"{entrant} is not installed")
    benchmark.group = name
    score = float(case.measure.score(inputs, benchmark(call)))
    benchmark.extra_info.update({case.measure.name: score, "generated data": sorted(data.generated)})
    if entrant == "fastla":
        if (reference := next(reference_scores(case, inputs), None)) is None:
            pytest.skip("no peer is installed to check the answer against")
        assert case.measure.matches(score, reference)
