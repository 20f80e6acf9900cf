"""The sweep, the comparison and the report reach the right verdicts. None of these tests depends on a clock."""

import inspect
import math
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import sparse

import fastla
from bench import compare, growth, report, sweep
from bench.call import dense
from bench.cases import CALLS, WORKLOADS
from bench.data import first_rows

METHODS = {"fit", "partial_fit", "predict", "predict_proba", "transform", "inverse_transform", "forward", "step"}
NOT_TIMED = {"get_num_threads", "num_threads", "set_num_threads", "warmup", "SVCCV.predict_proba"}


def test_every_public_call_has_a_row():
    rows = {name.split("-")[0] + ("." + name.split(".")[1] if "-" in name and "." in name else "") for name in CALLS}
    wanted = set()
    for name in fastla.__all__:
        value = getattr(fastla, name)
        wanted |= {f"{name}.{m}" for m in METHODS if hasattr(value, m)} if inspect.isclass(value) else {name}
    assert wanted - rows - NOT_TIMED == set()


def test_the_sweep_reports_a_wrong_answer(monkeypatch, capsys):
    arguments = ["matmul", "--shapes", "100x5", "--layouts", "F", "--dtypes", "float64"]
    assert sweep.main(arguments) == 0
    monkeypatch.setattr(fastla, "matmul", lambda a, b: a @ b * 1.00001)
    assert sweep.main(arguments) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(("power", "mark"), [(1, "!"), (2, " ")])
def test_memory_that_grows_too_fast_is_marked(power, mark):
    case = replace(growth.cases()["matmul"], ours=lambda inputs: lambda: np.empty((len(inputs[0][0]),) * 2))
    measured = growth.measure(case, 0.01)._replace(seconds=[1, 1])
    assert growth.row("matmul", replace(case, memory_power=power), measured)[0] == mark


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_made_up_rows_mix_rows_of_one_class(form):
    y = np.arange(200) % 2
    X = 1000 * y[:, None] + np.arange(200.0)[:, None] + np.zeros(30)
    rows, labels = first_rows(form(X), y, 530)
    rows = dense(rows)
    assert np.array_equal(rows[:200], X)
    assert len(np.unique(rows, axis=0)) == len(labels) == 530
    assert np.mean(rows // 1000 == labels[:, None]) > 0.99


@pytest.mark.parametrize("slowdown", [1, 1.2])
def test_the_comparison_sees_through_bursts_of_noise(slowdown):
    rng = np.random.default_rng(0)

    def turn(seconds):
        return lambda: seconds * rng.lognormal(0, 0.03) * (rng.uniform(1, 3) if rng.random() < 0.3 else 1)

    for _ in range(50):
        assert (compare.pairs_of_turns(turn(1), turn(slowdown), 1.1)[0] > 1.1) == (slowdown > 1)


@pytest.mark.parametrize(
    ("old", "new", "word"),
    [(0.9, 0.8, "WORSE"), (0.9, math.nan, "WORSE"), (0.9, "Error", "FAILS"), ("Error", 0.9, "new")],
)
def test_the_comparison_judges_answers_before_times(old, new, word):
    assert compare.judge("svc-small", lambda _: old, lambda _: new, 1.1).word == word


def record(ours, peer, intelex=None):
    entrants = {"fastla": ours, "scikit-learn": peer, "intelex": intelex}
    results = {name: pair and {"seconds": pair[0], "score": pair[1]} for name, pair in entrants.items()}
    return {"results": results, "generated": []}


def test_the_report_replaces_only_its_block(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"before\n{report.BEGIN}\nstale\n{report.END}\nafter\n")
    records = {
        "svc-images": record((1, 0.9), (8, 0.9), (2, 0.5)),  # the quicker peer is less accurate, so it does not count
        "svc-binary": record((2, 0.9), (1, 0.9)),
        "svc-small": record((1, 0.8), (9, 0.9)),
    }
    report.write(page, "- facts", records)
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert "1 of 3 targets are met. Slower than a peer: svc-binary." in text
    for cells in (
        "**8.00x** scikit-learn | 6x, met",
        "**0.50x** scikit-learn | 6x, **missed**",
        "less accurate | 2x, **m",
    ):
        assert cells in text
    assert all(name in text for name in WORKLOADS)  # the others as not measured
    assert "0.50x scikit-learn" in ElementTree.parse(tmp_path / "page.svg").getroot().itertext()
    report.write(page, "- facts", records)
    assert page.read_text() == text


def test_the_report_leaves_a_page_without_markers_alone(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("prose")
    with pytest.raises(ValueError, match="needs a line"):
        report.write(page, "", {})
    assert page.read_text() == "prose"
