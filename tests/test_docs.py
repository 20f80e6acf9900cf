import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.process
@pytest.mark.parametrize(
    "name",
    ["README.md", "docs/svm.md", "docs/matrices.md", "docs/runtime.md", "docs/neural.md", "docs/decomposition.md"],
)
def test_the_code_runs(name):
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", (ROOT / name).read_text("utf-8"), re.DOTALL)), names)
    assert len(names) > 1


@pytest.mark.process
def test_the_two_tower_example(python):
    output = python("import runpy; runpy.run_path('examples/two_tower.py', run_name='__main__')", cwd=ROOT)
    popularity, model = map(float, re.findall(r"\d\.\d+", output)[-2:])
    assert model > 5 * popularity


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
