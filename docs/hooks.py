"""MkDocs hooks: they add the README, the examples and an API reference to the pages in this folder."""

import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File

import fastla

ROOT = Path(__file__).parents[1]
_OUTSIDE = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "LICENSE": "licence.md"}


class Choices(griffe.Extension):
    """Write ``{a, b}`` as ``a or b``. Otherwise the first choice is shown as the default, whatever the default is."""

    def on_instance(self, *, obj: Any, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(
                r" : \{(.+?)\}", lambda match: " : " + match[1].replace(", ", " or "), obj.docstring.value
            )


def _reference() -> dict[str, str]:
    """A page for each public module, and one for the names that belong to none."""
    modules = {
        name: import_module(f"fastla.{name}").__all__
        for name in dir(fastla)
        if name not in fastla.__all__ and name[0] != "_"
    }
    modules["plot"] = import_module("fastla.plot").__all__
    listed = {name for names in modules.values() for name in names}
    groups = {"fastla": [name for name in fastla.__all__ if name not in listed]}
    groups |= {f"fastla.{module}": names for module, names in sorted(modules.items())}
    pages = {}
    for title, names in groups.items():
        module = import_module(title)
        entries = [f"::: {value.__module__}.{value.__name__}" for value in (getattr(module, name) for name in names)]
        pages[f"api/{title}.md"] = "\n\n".join([f"# {title}", inspect.getdoc(module) or "", *entries])
    return pages


def _generated() -> dict[str, str]:
    pages = {page: (ROOT / source).read_text("utf-8") for source, page in _OUTSIDE.items()}
    for path in sorted((ROOT / "examples").glob("*.py")):
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```python\n{path.read_text('utf-8')}```\n"
    return pages | _reference()


def on_files(files: Any, config: Any) -> Any:
    """The manual's pages come in the order of the README's table."""
    pages = _generated()
    linked = re.findall(r"\| \[.*?\]\(docs/([\w-]+\.md)", pages["index.md"])
    manual = dict.fromkeys([*linked, *(file.src_uri for file in files.documentation_pages())])
    config.nav = [
        {"Home": "index.md"},
        {"Manual": list(manual)},
        {"Examples": [page for page in pages if page.startswith("examples/")]},
        {"API reference": [page for page in pages if page.startswith("api/")]},
        {"Project": ["changelog.md", "licence.md"]},
    ]
    for page, text in pages.items():
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Turn links between the repository's files into links between the site's pages."""
    markdown = re.sub(r"\]\((?:\.\./)?examples/(\w+)\.py\)", r"](examples/\1.md)", markdown)
    for source, page in _OUTSIDE.items():
        markdown = re.sub(rf"\]\((?:\.\./)?{re.escape(source)}", f"]({page}", markdown)
    return markdown.replace("](docs/", "](")
