"""The examples in docstrings. Pytest's own search passes over objects that carry their public path."""

import ast
import doctest
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def examples():
    for path in sorted((ROOT / "dalcrf").rglob("*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and ">>>" in (ast.get_docstring(node) or ""):
                yield pytest.param(module, ast.get_docstring(node), id=f"{module}.{node.name}")


@pytest.mark.parametrize(("module", "text"), list(examples()))
def test_example(module, text):
    names = dict(vars(importlib.import_module(module)))
    outcome = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, names, module, None, 0))
    assert outcome.attempted and not outcome.failed
