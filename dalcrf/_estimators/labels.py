"""Users' labels, of any type, and the weights that go with them.

The estimators, the metrics and the plots all read labels here: which are classes, which are missing, and
which could be read either way and so are refused.
"""

import collections
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dalcrf._data.missing import is_missing

VOID = -1
"""The code of a label that is not known, and of a prediction for padding."""

NO_LABEL = -100
"""The negative label that is never taken for a class."""

_MARKS_AS_TEXT = ("-100", "nan", "<NA>")
_VOID_PIXELS = (255, 65535)
_FEW_CLASSES = 100

Shapes: TypeAlias = list[tuple[int, ...]]
"""The shapes that an example's labels or weights may have. One number is spread over the first."""


class IndexedLabels(NamedTuple):
    """The labels of some examples.

    Attributes:
        values: The different labels, as Python values. A set of candidates is a frozenset.
        places: For each example, in the shape of its labels, their places among the values.
        dtype: The type that all the examples' arrays had, or else object.
    """

    values: list[Any]
    places: list[np.ndarray]
    dtype: np.dtype


def index_labels(*sides: Sequence[np.ndarray]) -> IndexedLabels:
    """Number the different labels in what `as_labels` gave for each example, on one or more sides."""
    seen: dict[Any, int] = collections.defaultdict(itertools.count().__next__)
    places = []
    for number, labels in itertools.chain(*map(enumerate, sides)):
        entries, inverse = (labels, ...) if labels.dtype == object else _distinct(labels)
        try:
            indices = [*map(seen.__getitem__, entries.ravel().tolist())]
        except TypeError:
            indices = [seen[_hashable(label, number)] for label in entries.flat]
        if frozenset() in seen:
            raise ValueError(f"Example {number} has an empty set, which allows its node no label.")
        places.append(np.array(indices, np.int32)[inverse].reshape(labels.shape))
    dtypes = {labels.dtype for labels in itertools.chain(*sides) if labels.size}
    return IndexedLabels([*map(plain, seen)], places, dtypes.pop() if len(dtypes) == 1 else np.dtype(object))


def _distinct(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the different labels in order, and each label's place. Counting is far quicker than sorting."""
    if labels.dtype.kind in "iu" and labels.size and labels.min() >= NO_LABEL and labels.max() < labels.size:
        shifted = labels.astype(np.intp).ravel() - NO_LABEL
        present = np.bincount(shifted) > 0
        return np.flatnonzero(present) + NO_LABEL, (present.cumsum() - 1).take(shifted)
    return np.unique(labels, return_inverse=True)


def positions(names: Iterable[Any]) -> dict[Any, int]:
    """Map each name to its place."""
    return dict(zip(names, itertools.count()))


def as_labels(values: Any) -> np.ndarray:
    """Return an array in which each label, and each mark of a missing one, is what it was."""
    if isinstance(values, (list, tuple, Iterator)):  # NumPy would turn ["a", -100] into text.
        return np.array(list(values), object)
    if isinstance(values, np.ma.MaskedArray):
        return np.array(values.tolist(), object)
    # It would also turn pandas' nullable integers, whose dtype is not its own, into floats.
    foreign = hasattr(values, "dtype") and not isinstance(values.dtype, np.dtype)
    return np.asarray(values, object if foreign else None)


def plain(label: Any) -> Any:
    """Turn NumPy's and JAX's scalars into Python's."""
    if isinstance(label, set | frozenset):
        return frozenset(map(plain, label))
    return label.item() if hasattr(label, "dtype") else label


def is_void(label: Any, ignore_label: Any) -> bool:
    """Say whether a Python value means that a node has no label, unless it is listed as a class."""
    return (isinstance(label, int | float) and label < 0) or _is_absent(label, ignore_label)


def _is_absent(label: Any, ignore_label: Any) -> bool:
    """Say whether a Python value can never be a class."""
    return is_missing(label) or is_ignored(label, ignore_label)


def is_ignored(label: Any, ignore_label: Any) -> bool:
    """Say whether a Python value is `ignore_label`. In an array of text, NumPy stores -100 as "-100"."""
    if ignore_label is None:
        return False
    if is_missing(label):
        return is_missing(ignore_label)
    return label == str(ignore_label) or (not is_missing(ignore_label) and label == plain(ignore_label))


def members(values: Iterable[Any]) -> list[Any]:
    """List the labels, with each set replaced by its candidates in an order that repeats."""
    return [
        label
        for value in values
        for label in (sorted(value, key=repr) if isinstance(value, frozenset) else [value])
    ]


def without_void(labels: Iterable[Any], ignore_label: Any) -> list[Any]:
    """List the labels that are not void."""
    return [label for label in labels if not is_void(label, ignore_label)]


def sorted_labels(labels: Collection[Any]) -> list[Any]:
    """Sort labels, by how they print if they cannot be compared."""
    try:
        return sorted(labels)
    except TypeError:
        return sorted(labels, key=repr)


def refuse_negative_classes(values: Iterable[Any], ignore_label: Any) -> None:
    """Refuse negative labels that may be classes: -1 with 1 and perhaps 0, or two different ones."""
    labels = {label for label in members(values) if not _is_absent(label, ignore_label)} - {NO_LABEL}
    known = sorted_labels(without_void(labels, None))
    negative = sorted(labels.difference(known))
    if len(negative) > 1 or labels - {0} == {-1, 1}:
        as_missing = f"classes={known}" if len(known) > 1 else f"ignore_label={negative[-1]}"
        raise ValueError(
            f"The labels {negative + known} can be read two ways, since a negative label means that "
            f"there is none. If the negative ones are classes, pass classes={negative + known}. If "
            f"they mark nodes with no label, pass {as_missing}, or mark those with None or -100."
        )


def refuse_doubtful(values: Iterable[Any], ignore_label: Any, classes: Collection[Any] = ()) -> None:
    """Refuse labels that would count as classes, but probably are none. Those in `classes` are."""
    doubtful = [label for label in without_void(members(values), ignore_label) if label not in classes]
    spellings: dict[Any, Any] = {}
    for label in (*doubtful, *classes, ignore_label):
        if isinstance(label, str | bytes):
            first = spellings.setdefault(label.strip(), label)
            if first != label and first in doubtful:
                raise ValueError(
                    f"The labels {first!r} and {label!r} differ only in the space around them. If they are "
                    "one label, strip them. If they are two, list all the classes in classes=."
                )
    for mark in _MARKS_AS_TEXT:
        if mark in doubtful:
            _refuse_mark(mark, f"hold the text {mark!r}, as NumPy writes a missing one in an array of text")
    numbers = sorted({label for label in (*doubtful, *classes) if isinstance(label, int | float)})
    if len(numbers) > 2 and ignore_label is None:
        second, largest = numbers[-2:]
        if second < _FEW_CLASSES and largest in _VOID_PIXELS and largest in doubtful:
            _refuse_mark(largest, f"jump from {second} to {largest}")


def _refuse_mark(label: Any, cause: str) -> None:
    raise ValueError(
        f"The labels {cause}. If {label!r} marks nodes with no label, pass ignore_label={label!r}. If it is "
        "a class, list all the classes in classes=."
    )


def _hashable(label: Any, number: int) -> Any:
    try:
        label = plain(label)
        hash(label)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"A node has one label, such as a number, text or a tuple, or a set of candidates, but example "
            f"{number} has {label!r}."
        ) from error
    return label


def find_classes(values: Collection[Any], dtype: np.dtype, ignore_label: Any, given: Any) -> np.ndarray:
    """Return the given classes, or else these labels: in their own type, and sorted if they can be."""
    if given is None:
        refuse_negative_classes(values, ignore_label)
        refuse_doubtful(values, ignore_label)
        labels = set(without_void(members(values), ignore_label))
        # A label that only sets hold is taken for a mistake, unless too few labels stand alone.
        alone = labels.intersection(values)
        names = sorted_labels(alone if len(alone) > 1 else labels)
    else:
        names = _given_classes(given, ignore_label)
        refuse_doubtful(values, ignore_label, names)
    if len(names) < 2:
        raise ValueError(
            f"Learning needs at least two classes, but the labels hold {'one' if names else 'no'} class, "
            f"{names}. None, NaN, negative numbers and ignore_label are not classes."
        )
    if set(map(type, names)) not in ({bool}, {int}, {float}, {str}, {bytes}):
        return np.fromiter(names, object)
    classes = np.array(names)
    # Integers and floats keep the labels' own width, unless a given class does not fit in it.
    narrow = classes.astype(dtype) if classes.dtype.kind in "iuf" and dtype.kind in "iuf" else classes
    return narrow if (narrow == classes).all() else classes


def _given_classes(given: Any, ignore_label: Any) -> list[Any]:
    if isinstance(given, str | set | frozenset) or not np.iterable(given):
        raise TypeError(f"classes must be a list of labels, in order, not {given!r}.")
    names = [*map(plain, given)]
    for name in names:
        if _is_absent(name, ignore_label):
            raise ValueError(f"classes holds {name!r}, which means that a node has no label.")
    if len(set(names)) < max(len(names), 2):
        raise ValueError(f"classes must list two or more labels, each once, not {names}.")
    return names


def require_classes(labels: Iterable[Any], classes: list[Any], source: str) -> None:
    """Refuse an argument that names a label which is no class."""
    if unknown := set(labels).difference(classes):
        raise ValueError(
            f"{source} holds {plain(min(unknown, key=repr))!r}, but the classes are {classes}. If that is a "
            "class too, even one that training never sees alone, list them all in classes=."
        )


def per_example(values: Any, count: int, name: str) -> Iterable[tuple[int, Any]]:
    """Number the entries of an argument that has one for each of `count` examples."""
    if not np.iterable(values):
        raise TypeError(f"{name} must be a list with an entry per example, not {values!r}.")
    values = list(values)
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries, but there are {count} examples.")
    return enumerate(values)


def with_shape(array: np.ndarray, shapes: Shapes, name: str) -> np.ndarray:
    """Return an example's labels or weights, if they have one of the shapes."""
    if array.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} has shape {list(array.shape)}, but that example needs {wanted}.")
    return array


def as_weights(values: Any, name: str, subject: str = "it") -> np.ndarray:
    """Return sample weights or class weights as floats, if they are finite and not negative."""
    weights = np.ma.filled(np.asanyarray(values, float), np.nan)
    bad = weights[~np.isfinite(weights) | (weights < 0)]
    if bad.size:
        raise ValueError(f"{name} must be finite and 0 or more, but {subject} has {bad[0]}.")
    return weights


def sample_weights(sample_weight: Any, shapes: list[Shapes]) -> list[np.ndarray]:
    """Return an array of weights for each example, given that, one number for the example, or None."""
    if sample_weight is None:
        return [np.ones(choices[0]) for choices in shapes]
    weights = []
    for number, entry in per_example(sample_weight, len(shapes), "sample_weight"):
        weight = as_weights(entry, "sample_weight", f"example {number}")
        weight = weight if weight.ndim else np.full(shapes[number][0], weight)
        weights.append(with_shape(weight, shapes[number], f"sample_weight[{number}]"))
    return weights
