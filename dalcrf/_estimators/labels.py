"""Users' labels, of any type: which are classes, which are missing, and which could be read either way."""

import collections
import itertools
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from dalcrf._data.missing import is_missing

VOID = -1
NO_LABEL = -100
"""The negative label that is never taken for a class."""

_MARKS_AS_TEXT = ("-100", "nan", "<NA>")
_VOID_PIXELS = (255, 65535)
_FEW_CLASSES = 100


class Labels(NamedTuple):
    """The labels of some examples.

    Attributes:
        values: The different ones, as Python values. A set of candidates is a frozenset.
        places: For each example, in the shape of its labels, their places among the values.
        dtype: The type that all the examples' arrays had, or else object.
    """

    values: list[Any]
    places: list[np.ndarray]
    dtype: np.dtype

    @classmethod
    def of(cls, arrays: Iterable[np.ndarray]) -> "Labels":
        """Read what `as_labels` gave for each example."""
        seen: dict[Any, int] = collections.defaultdict(itertools.count().__next__)
        places = []
        dtypes = set()
        for number, labels in enumerate(arrays):
            own, inverse = (labels, ...) if labels.dtype == object else np.unique(labels, return_inverse=True)
            try:
                found = [*map(seen.__getitem__, own.ravel().tolist())]
            except TypeError:
                found = [seen[_hashable(label, number)] for label in own.flat]
            if frozenset() in seen:
                raise ValueError(f"Example {number} has an empty set, which allows its node no label.")
            places.append(np.array(found, np.int32)[inverse].reshape(labels.shape))
            dtypes |= {labels.dtype} if labels.size else set()
        return cls([*map(plain, seen)], places, dtypes.pop() if len(dtypes) == 1 else np.dtype(object))


def as_labels(values: Any) -> np.ndarray:
    """Return an array in which each label, and each mark of a missing one, is what it was."""
    if isinstance(values, np.ma.MaskedArray):
        values = values.tolist()
    # As objects, since NumPy would turn ["a", -100] into text, and pandas' nullable integers into floats.
    native = isinstance(getattr(values, "dtype", np.dtype(object)), np.dtype)
    return np.asarray(values, None if native and not isinstance(values, list | tuple) else object)


def plain(label: Any) -> Any:
    """Turn NumPy's and JAX's scalars into Python's."""
    if isinstance(label, set | frozenset):
        return frozenset(map(plain, label))
    return label.item() if hasattr(label, "dtype") else label


def is_void(label: Any, ignore_label: Any) -> bool:
    """Say whether a Python value means that a node has no label."""
    negative = isinstance(label, int | float) and label < 0
    return negative or is_missing(label) or is_ignored(label, ignore_label)


def is_ignored(label: Any, ignore_label: Any) -> bool:
    """Say whether a Python value is `ignore_label`. In an array of text, NumPy stores -100 as "-100"."""
    if ignore_label is None:
        return False
    if is_missing(label):
        return is_missing(ignore_label)
    ignore_label = plain(ignore_label)
    return label == str(ignore_label) or (not is_missing(ignore_label) and label == ignore_label)


def members(label: Any) -> list[Any]:
    """List a set's candidates in an order that repeats, or else the label alone."""
    return sorted(label, key=repr) if isinstance(label, frozenset) else [label]


def refuse_negative_classes(values: Collection[Any], ignore_label: Any) -> None:
    """Refuse negative labels that may be classes: -1 with 1 and perhaps 0, or two different ones."""
    found = {label for value in values for label in members(value) if not is_missing(label)}
    found = {label for label in found if label != NO_LABEL and not is_ignored(label, ignore_label)}
    negative = {label for label in found if is_void(label, None)}
    if len(negative) > 1 or found in ({-1, 1}, {-1, 0, 1}):
        known = sorted(found - negative, key=repr)
        as_missing = f"classes={known}" if len(known) > 1 else f"ignore_label={max(negative)}"
        raise ValueError(
            f"The labels {sorted(negative) + known} can be read two ways, since a negative label means that "
            f"there is none. If the negative ones are classes, pass classes={sorted(negative) + known}. If "
            f"they mark nodes with no label, pass {as_missing}, or mark those with None or -100."
        )


def refuse_doubtful(values: Collection[Any], ignore_label: Any, classes: Collection[Any] = ()) -> None:
    """Refuse labels that would count as classes, but probably are none. Those in `classes` are."""
    found = [label for value in values for label in members(value) if not is_void(label, ignore_label)]
    doubtful = [label for label in found if label not in classes]
    every = {*classes, *found}
    spellings = collections.defaultdict(set)
    for label in (*every, ignore_label):
        if isinstance(label, str | bytes):
            spellings[label.strip()].add(label)
    for label in doubtful:
        if isinstance(label, str | bytes) and (others := spellings[label.strip()] - {label}):
            raise ValueError(
                f"The labels {label!r} and {min(others)!r} differ only in the space around them. If they are "
                "one label, strip them. If they are two, list all the classes in classes=."
            )
        if isinstance(label, str) and label in _MARKS_AS_TEXT:
            cause = f"The labels hold the text {label!r}, as NumPy writes a missing one in an array of text."
            raise ValueError(f"{cause} {_either_reading(label)}")
    numbers = sorted(label for label in every if isinstance(label, int | float))
    jumps = len(numbers) > 2 and numbers[-1] in _VOID_PIXELS and numbers[-2] < _FEW_CLASSES
    if jumps and ignore_label is None and numbers[-1] in doubtful:
        raise ValueError(
            f"The labels jump from {numbers[-2]} to {numbers[-1]}. {_either_reading(numbers[-1])}"
        )


def _either_reading(label: Any) -> str:
    return (
        f"If {label!r} marks nodes with no label, pass ignore_label={label!r}. If it is a class, list all "
        "the classes in classes=."
    )


def _hashable(label: Any, number: int) -> Any:
    try:
        hash(label := plain(label))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"A node has one label, such as a number, text or a tuple, or a set of candidates, but example "
            f"{number} has {label!r}."
        ) from error
    return label
