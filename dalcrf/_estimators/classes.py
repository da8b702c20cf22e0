"""An estimator's classes: finding them among the labels, and giving predictions back as them."""

import numbers
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from dalcrf._data.missing import is_missing
from dalcrf._estimators.labels import (
    NO_LABEL,
    VOID,
    is_ignored,
    is_void,
    members,
    plain,
    refuse_doubtful,
    refuse_negative_classes,
)


def find_classes(values: list[Any], dtype: np.dtype, ignore_label: Any, given: Any) -> np.ndarray:
    """Return the given classes, or else these labels: in their own type, and sorted if they can be."""
    if given is None:
        refuse_negative_classes(values, ignore_label)
    found = _sorted_classes(values, ignore_label) if given is None else _given_classes(given, ignore_label)
    refuse_doubtful(values, ignore_label, () if given is None else found)
    if len(found) < 2:
        raise ValueError(
            f"Learning needs at least two classes, but the labels hold {'one' if found else 'no'} class, "
            f"{found}. None, NaN, negative numbers and ignore_label are not classes."
        )
    kinds = set(map(type, found))
    if len(kinds) > 1 or not kinds <= {bool, int, float, str, bytes}:
        return np.fromiter(found, object)
    classes = np.array(found)
    # Integers and floats keep the labels' own width, unless a given class does not fit in it.
    narrow = classes.astype(dtype) if {classes.dtype.kind, dtype.kind} <= set("iuf") else classes
    return narrow if (narrow == classes).all() else classes


def _sorted_classes(values: list[Any], ignore_label: Any) -> list[Any]:
    found = [
        label for label in values if not isinstance(label, frozenset) and not is_void(label, ignore_label)
    ]
    if len(found) < 2:  # Otherwise a label that only sets hold is taken for a mistake.
        every = dict.fromkeys(label for value in values for label in members(value))
        found = [label for label in every if not is_void(label, ignore_label)]
    try:
        return sorted(found)
    except TypeError:
        return sorted(found, key=repr)


def _given_classes(given: Any, ignore_label: Any) -> list[Any]:
    if isinstance(given, str | set | frozenset) or not np.iterable(given):
        raise TypeError(f"classes must be a list of labels, in order, not {given!r}.")
    names = [plain(name) for name in given]
    if void := [name for name in names if is_missing(name) or is_ignored(name, ignore_label)]:
        raise ValueError(f"classes holds {void[0]!r}, which means that a node has no label.")
    if len(set(names)) < max(len(names), 2):
        raise ValueError(f"classes must list two or more labels, each once, not {names}.")
    return names


def refuse_unnamed_outside(classes: np.ndarray) -> None:
    """Refuse span tags that have no "O", in a fit that is missing some: every token would be in a span."""
    names = classes.tolist()
    if set(names) == {"B", "I"} or all(
        isinstance(name, str) and re.match("[BIMESLU]-.", name) for name in names
    ):
        raise ValueError(
            f"The labels {names} are all tags of spans, and the other tokens have no label. None means any "
            'label, so no token would be learned as outside. Tag the tokens that are outside as "O". To '
            'learn from the labels as they are, pass classes=, and list "O" there unless no token is outside.'
        )


def require_classes(labels: Iterable[Any], classes: np.ndarray, source: str) -> None:
    """Refuse an argument that names a label which is no class."""
    names = classes.tolist()
    if unknown := set(labels).difference(names):
        raise ValueError(
            f"{source} holds {plain(min(unknown, key=repr))!r}, but the classes are {names}. If that is a "
            "class too, even one that training never sees alone, list them all in classes=."
        )


def as_classes(codes: np.ndarray, classes: np.ndarray, ignore_label: Any) -> np.ndarray:
    """Look codes up. Padding gets `ignore_label`, or else -1 or -100 among numbers, and None among others."""
    if (codes != VOID).all():
        return classes[codes]
    numeric = classes.dtype.kind in "iuf"
    void = ignore_label
    if void is None and numeric:
        void = next((mark for mark in (VOID, NO_LABEL) if mark not in classes), None)
    alike = isinstance(void, numbers.Real) if numeric else classes.dtype.kind == "U" and isinstance(void, str)
    choices = [*classes.tolist(), void]
    return (np.array(choices) if alike else np.fromiter(choices, object))[codes]
