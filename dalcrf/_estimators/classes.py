"""An estimator's classes: finding them among the labels, and giving predictions back as them."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from dalcrf._estimators.labels import VOID, is_void, members, plain, refuse_doubtful, refuse_signs


def find_classes(values: list[Any], dtype: np.dtype, ignore_label: Any, given: Any) -> np.ndarray:
    """Return the given classes, or else these labels: in their own type, and sorted if they can be."""
    refuse_signs(values, ignore_label, "recode the labels as y > 0")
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
    if void := [name for name in names if is_void(name, ignore_label)]:
        raise ValueError(f"classes holds {void[0]!r}, which means that a node has no label.")
    if len(set(names)) < max(len(names), 2):
        raise ValueError(f"classes must list two or more labels, each once, not {names}.")
    return names


def require_classes(labels: Iterable[Any], classes: np.ndarray, source: str) -> None:
    """Refuse an argument that names a label which is no class."""
    names = classes.tolist()
    if unknown := set(labels).difference(names):
        raise ValueError(
            f"{source} holds {plain(min(unknown, key=repr))!r}, but the classes are {names}. If that is a "
            "class too, even one that training never sees alone, list them all in classes=."
        )


def as_classes(codes: np.ndarray, classes: np.ndarray, ignore_label: Any) -> np.ndarray:
    """Look codes up. Padding gets `ignore_label`, or else -1 among numbers and None among other labels."""
    if (codes != VOID).all():
        return classes[codes]
    numeric = classes.dtype.kind in "iuf"
    void = VOID if ignore_label is None and numeric else ignore_label
    alike = isinstance(void, numbers.Real) if numeric else classes.dtype.kind == "U" and isinstance(void, str)
    choices = [*classes.tolist(), void]
    return (np.array(choices) if alike else np.fromiter(choices, object))[codes]
