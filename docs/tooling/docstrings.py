"""A Griffe extension, which fits the package's docstrings and signatures to the reference."""

import dataclasses
import importlib
import inspect
import re
from typing import Any

import griffe


class ForTheReference(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        _adapt(pkg)


def _adapt(thing: griffe.Object) -> None:
    if thing.docstring:
        thing.docstring.value = _reworded(thing.docstring.value)
    if isinstance(thing, griffe.Class):
        _add_generated_init(thing)
    # The docstrings give types and shapes. Most annotations are `Any`, or private aliases.
    if isinstance(thing, griffe.Function):
        thing.returns = None
        for parameter in thing.parameters:
            parameter.annotation = None
    if isinstance(thing, griffe.Attribute):
        thing.annotation = None
    for member in list(thing.members.values()):
        if not member.is_alias:
            _adapt(member)


def _reworded(docstring: str) -> str:
    # Griffe reads doctests only under the plural.
    docstring = re.sub(r"^Example:$", "Examples:", docstring, flags=re.MULTILINE)
    # It would take this section for a list of typed values, but here it is a paragraph.
    return re.sub(r"^Returns:\n +", "**Returns:** ", docstring, flags=re.MULTILINE)


def _add_generated_init(documented: griffe.Class) -> None:
    """Give a public dataclass its signature. A pytree becomes one at run time, which the source hides."""
    if not any("public" in str(decorator.value) for decorator in documented.decorators):
        return
    real = getattr(importlib.import_module(documented.module.path), documented.name)
    if not dataclasses.is_dataclass(real):
        return
    arguments = inspect.signature(real.__init__).parameters.values()
    if any(argument.name.startswith("_") for argument in arguments):
        return  # It is a result, which only the package builds.
    parameters = [
        griffe.Parameter(
            argument.name,
            kind=griffe.ParameterKind[argument.kind.name.lower()],
            default=None if argument.default is argument.empty else repr(argument.default),
        )
        for argument in arguments
    ]
    documented.set_member("__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters)))
