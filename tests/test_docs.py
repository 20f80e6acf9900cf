"""The code of every page and every example runs, as a script in an empty folder."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK = {"README.md", "svm.md", "matrices.md", "runtime.md", "neural.md", "decomposition.md", "two_tower.py"}

# The data that a page leaves to its reader.
GIVEN = {
    "linear-models.md": """
X = rng.normal(size=(100, 4))
y = X.sum(axis=1) + rng.normal(size=100)
chunks = zip(np.split(X, 4), np.split(y, 4))
""",
    "recommenders.md": """
rows = [f"{user},{item},{rng.integers(1, 6)}" for user in range(40) for item in rng.permutation(30)[:12]]
Path("ratings.csv").write_text("\\n".join(["userId,movieId,rating", *rows]))
Path("movies.csv").write_text("movieId,genres\\n" + "".join(f"{i},g{i % 3}|h{i % 4}\\n" for i in range(30)))
""",
    "search.md": """
from fastla import WordVectors
queries, corpus = rng.normal(size=(2, 20, 8))
WordVectors("king queen man woman cat dog".split(), corpus[:6]).save("glove.6B.50d.txt.gz", "glove")
Path("questions-words.txt").write_text(": family\\nman woman king queen\\n")
""",
}
IMPORTS = "from pathlib import Path\nimport numpy as np\nrng = np.random.default_rng(0)\n"

# What the numbers after the colons of an example's output must show.
CLAIMS = {
    "cold_start.py": lambda without, with_features, *_: with_features < 0.7 * without,
    "curved.py": lambda line, curve: line < 0.75 and curve > 0.98,
    "digits.py": lambda components, accuracy: 25 <= components <= 32 and accuracy > 0.93,
    "feature_selection.py": lambda kept, true: kept < 60 and true == 6,
    "optimizers.py": lambda descent, momentum, adam: max(momentum, adam) < descent / 100,
    "perceptron.py": lambda accuracy: accuracy > 0.95,
    "topics.py": lambda themes: themes == 4,
    "two_tower.py": lambda popularity, model: model > 5 * popularity,
}


def code_of(page):
    return "".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def each(paths):
    marks = {True: [pytest.mark.process], False: [pytest.mark.process, pytest.mark.slow]}
    return [pytest.param(path, id=path.name, marks=marks[path.name in QUICK]) for path in paths]


@pytest.fixture
def run(python, tmp_path):
    def run(script):
        code = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
        return python(code, cwd=tmp_path, PYTHONPATH=ROOT, MPLBACKEND="agg")

    return run


@pytest.mark.parametrize("page", each(filter(code_of, PAGES)))
def test_the_code_runs(page, run, tmp_path):
    given = IMPORTS + GIVEN[page.name] if page.name in GIVEN else ""
    (tmp_path / "page.py").write_text(f"{given}{code_of(page)}\nprint('the end')", "utf-8")
    assert "the end" in run(tmp_path / "page.py")


@pytest.mark.parametrize("example", each(ROOT / "examples" / name for name in CLAIMS))
def test_the_example_shows_what_it_claims(example, run, tmp_path):
    output = run(example)
    assert CLAIMS[example.name](*map(float, re.findall(r": (\d[\d.e+-]*)", output))), output
    assert (tmp_path / f"{example.stem}.png").exists() == (example.name != "two_tower.py")


def test_every_example_is_tested():
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == set(CLAIMS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
