"""The public surface, and the wheel."""

import enum
import importlib.metadata
import inspect
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from flax import nnx

import dalcrf

PINNED = Path(__file__).with_name("public_api.txt")


def public_api():
    """List each name that the manual or a docstring shows, and each argument with its place and default."""
    root = PINNED.parents[1]
    pages = [root / "README.md", *root.glob("docs/*.md"), *root.glob("notebooks/*.ipynb")]
    manual = "\n".join(page.read_text(encoding="utf-8") for page in pages)

    def describe(name, thing):
        yield name
        if inspect.ismodule(thing):
            for member in set(dir(thing)) - {"__version__"} if thing is dalcrf else thing.__all__:
                yield from describe(f"{name}.{member}", getattr(thing, member))
        elif inspect.isfunction(thing) or (inspect.isclass(thing) and not issubclass(thing, RESULTS)):
            function = thing.__init__ if inspect.isclass(thing) else thing
            given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
            for position, parameter in enumerate(given):
                place = (
                    position
                    if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
                    else parameter.kind.name.lower()
                )
                default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
                yield re.sub(r" at 0x\w+", "", f"{name}({parameter.name}: {place}{default})")
        if inspect.isclass(thing):
            ours = [base for base in thing.__mro__ if base.__module__.startswith("dalcrf")]
            members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
            if issubclass(thing, nnx.Module):  # `nnx.tabulate` copies the inherited methods into the class.
                members -= set(dir(nnx.Module))
            shown = re.findall(r"\w+", "\n".join([manual, *(base.__doc__ or "" for base in ours)]))
            for member in sorted(members if issubclass(thing, enum.Enum) else members.intersection(shown)):
                if not re.fullmatch(r"_.*|set_\w+_request", member):
                    yield from describe(f"{name}.{member}", getattr(thing, member, None))

    return list(describe("dalcrf", dalcrf))


RESULTS = (
    dalcrf.FitResult,
    dalcrf.Inference,
    dalcrf.Decoding,
    dalcrf.TopK,
    dalcrf.Status,
    dalcrf.ops.Objective,
    tuple,
    BaseException,
)


def test_the_public_api_is_the_pinned_one():
    """Removing or changing a line breaks users' programs, and needs its step in CHANGELOG.md."""
    assert sorted(public_api()) == sorted(PINNED.read_text(encoding="utf-8").splitlines())


def test_the_package_imports_every_dependency_but_those_listed_for_their_versions():
    root, owners = Path(__file__).parents[1], importlib.metadata.packages_distributions()
    project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}

    def imported_by(pattern):
        source = "\n".join(path.read_text(encoding="utf-8") for path in root.glob(pattern))
        modules = re.findall(r'^[ "]*(?:import|from) (\w+)', source, re.MULTILINE)
        return {owner.lower().replace("_", "-") for module in modules for owner in owners.get(module, ())}

    assert declared - imported_by("dalcrf/**/*.py") == {"jaxlib", "ml-dtypes"}


def test_the_wheel_imports_away_from_the_checkout_and_loads_no_heavy_library(tmp_path):
    pytest.importorskip("hatchling", reason="Building the wheel needs hatchling, of the test extra.")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {"dalcrf/py.typed", "dalcrf/__main__.py"} <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    heavy = "{'chex', 'flax', 'jax.extend', 'matplotlib', 'skimage', 'sklearn'} & set(sys.modules)"
    program = f"import sys, dalcrf; print(dalcrf.__file__, *{heavy})"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True
    )
    assert printed.strip() == str(tmp_path / "site" / "dalcrf" / "__init__.py")


if __name__ == "__main__":  # Pins the API as it now is.
    PINNED.write_text("".join(f"{line}\n" for line in sorted(public_api())), encoding="utf-8")
