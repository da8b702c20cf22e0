"""The Python blocks of each page run in order. The build of the site checks its links."""

import re
from pathlib import Path

import pytest

import dalcrf

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "experiments" / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: str(page.relative_to(ROOT)))


def test_the_changelog_starts_with_this_version():
    headings = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert headings[0] == dalcrf.__version__


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@each(PAGES)
def test_no_example_is_fenced_so_that_it_would_not_run(page):
    assert len(re.findall(r"(?:```|~~~) *py", page.read_text(encoding="utf-8"), re.I)) == len(blocks(page))


@each(filter(blocks, PAGES))
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page)), page.name, "exec", dont_inherit=True), {"__name__": "__main__"})
