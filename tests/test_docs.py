"""The Python blocks of each page run in order, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import dalcrf

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "experiments" / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_changelog_starts_with_this_version():
    headings = re.findall(r"^## (.*)", prose(ROOT / "CHANGELOG.md"), re.MULTILINE)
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
