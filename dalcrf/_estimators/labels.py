"""Between users' labels, of any type and in an example's shape, and one integer code per node."""

import numbers
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dalcrf._data.missing import AMBIGUOUS_SIGN, is_missing
from dalcrf._data.notices import warn
from dalcrf._estimators.examples import IMAGES, length, live, shaped
from dalcrf._images.graphs import GridGraph

VOID = -1


def per_example(values: Any, examples: list[Any], name: str) -> list[np.ndarray]:
    """Return an array per example, with an entry per node or, for an image, per pixel."""
    return [
        _as_array(entry, example, f"{name}[{number}]")
        for number, (entry, example) in enumerate(_paired(values, examples, name))
    ]


def find_classes(labels: list[np.ndarray], examples: list[Any], ignore_label: Any, given: Any) -> np.ndarray:
    """Return the given classes, or else the labels in use: in their own type, and sorted if they can be."""
    used = [y[live(x) if y.ndim == 1 else shaped(x, live(x))] for x, y in zip(examples, labels, strict=True)]
    seen = dict.fromkeys(label for y in used for label in distinct(y)[0])
    found = [label for label in seen if not is_void(label, ignore_label)]
    signed = any(_is_negative(label) and label != ignore_label for label in seen)
    if len(found) < 2 and (given is None or signed):
        count = "one class" if found else "no class"
        raise ValueError(
            f"Learning needs at least two classes, but the labels hold {count}, {found}. "
            + (AMBIGUOUS_SIGN if signed else "None, NaN, negative numbers and ignore_label are not classes.")
        )
    if given is not None:
        found = _given_classes(given, found, ignore_label)
    else:
        try:
            found = sorted(found)
        except TypeError:
            found = sorted(found, key=repr)
        _warn_of_marks_as_text(found, ignore_label)
        if ignore_label is None and len(found) > 2 and found[-1] == 255 and found[-2] in range(100):
            warn(f"The classes jump from {found[-2]} to 255. If 255 marks void nodes, pass ignore_label=255.")
    kinds, dtypes = set(map(type, found)), {y.dtype for y in used if y.size}
    if len(kinds) > 1 or not kinds <= {bool, int, float, str, bytes}:
        return np.fromiter(found, object)
    classes, dtype = np.array(found), dtypes.pop() if len(dtypes) == 1 else np.dtype(object)
    # Integers and floats keep the labels' own width, unless a given class does not fit in it.
    narrow = classes.astype(dtype) if {classes.dtype.kind, dtype.kind} <= set("iuf") else classes
    return narrow if (narrow == classes).all() else classes


def _given_classes(given: Any, found: list[Any], ignore_label: Any) -> list[Any]:
    if isinstance(given, str | set | frozenset) or not np.iterable(given):
        raise TypeError(f"classes must be a list of labels, in order, not {given!r}.")
    names = [_plain(name) for name in given]
    if void := [name for name in names if is_void(name, ignore_label)]:
        raise ValueError(f"classes holds {void[0]!r}, which means that a node has no label.")
    if len(set(names)) < max(len(names), 2):
        raise ValueError(f"classes must list two or more labels, each once, not {names}.")
    if others := [label for label in found if label not in names]:
        raise ValueError(f"The labels hold {others[0]!r}, but classes is {names}.")
    return names


def warn_if_misread(labels: Iterable[np.ndarray], ignore_label: Any = None) -> None:
    """Warn if labels that are to be scored are -1 and +1, or hold the mark of a missing one as text."""
    seen = {label for y in labels for label in distinct(y)[0] if not is_missing(label)}
    if seen == {-1, 1} and ignore_label != -1:
        warn(f"Only the labels of +1 are scored. {AMBIGUOUS_SIGN}")
    _warn_of_marks_as_text(seen, ignore_label)


def _warn_of_marks_as_text(labels: Container[Any], ignore_label: Any) -> None:
    for mark in ("-100", "nan", "<NA>"):
        if mark in labels and not is_void(mark, ignore_label):
            warn(
                f"The text {mark!r} counts as a class. NumPy writes a missing label so in an array of text. "
                f"If it is one, pass ignore_label={mark!r}."
            )


def encode(labels: np.ndarray, classes: np.ndarray, ignore_label: Any) -> np.ndarray:
    """Return each label's place in `classes`: `VOID` for no label, and len(classes) for an unknown one."""
    values, inverse = distinct(labels)
    places = {label: place for place, label in enumerate(classes.tolist())}
    codes = [VOID if is_void(label, ignore_label) else places.get(label, len(places)) for label in values]
    return np.array(codes, np.int32)[inverse].reshape(labels.shape)


def node_codes(
    labels: list[np.ndarray], examples: list[Any], classes: np.ndarray, ignore_label: Any
) -> list[np.ndarray]:
    """Encode each example's labels, with one code per node. A region takes its commonest."""
    codes = (encode(y, classes, ignore_label) for y in labels)
    return [
        np.where(live(x), y if y.ndim == 1 else x.node_labels(y), VOID)
        for x, y in zip(examples, codes, strict=True)
    ]


def allowed_labels(allowed: Any, examples: list[Any], classes: np.ndarray) -> list[np.ndarray]:
    """Return booleans [nodes, K] per example, given those, or for each node a set of labels or None."""
    masks, places = [], {label: place for place, label in enumerate(classes.tolist())}
    for number, (entry, example) in enumerate(_paired(allowed, examples, "allowed")):
        name, mask = f"allowed[{number}]", np.ones((length(example), len(classes)), bool)
        if isinstance(entry, list | tuple) and all(map(_is_label_set, entry)):
            if len(entry) != len(mask):
                raise ValueError(f"{name} has {len(entry)} entries, but that example has {len(mask)} nodes.")
            for node, labels in enumerate(entry):
                if labels is None:
                    continue
                if unknown := [label for label in labels if label not in places]:
                    raise ValueError(f"{name}[{node}] holds {unknown[0]!r}, but the classes are {[*places]}.")
                mask[node] = False
                mask[node, [places[label] for label in labels]] = True
        elif entry is not None:
            entry = np.asarray(entry)
            shapes = [mask.shape, *([shaped(example, mask).shape] if isinstance(example, GridGraph) else [])]
            if entry.dtype != bool or entry.shape not in shapes:
                raise ValueError(
                    f"{name} must be booleans of shape {list(mask.shape)}, or a list with a set of labels or "
                    f"None for each node, but has dtype {entry.dtype} and shape {list(entry.shape)}."
                )
            mask = entry.reshape(mask.shape)
        if (stuck := ~mask.any(axis=1) & live(example)).any():
            raise ValueError(f"{name} allows node {stuck.argmax()} no label.")
        masks.append(mask)
    return masks


def _is_label_set(entry: Any) -> bool:
    """Tell a node's labels from a row of a mask. Labels that are booleans must come in a set."""
    if isinstance(entry, list | tuple):
        return not any(isinstance(label, bool | np.bool_ | list) for label in entry)
    return entry is None or isinstance(entry, set | frozenset)


def decode(codes: np.ndarray, classes: np.ndarray, ignore_label: Any) -> np.ndarray:
    """Undo `encode`. Padding gets `ignore_label`, or else -1 among numbers and None among other labels."""
    if (codes != VOID).all():
        return classes[codes]
    numeric = classes.dtype.kind in "iuf"
    void = VOID if ignore_label is None and numeric else ignore_label
    alike = isinstance(void, numbers.Real) if numeric else classes.dtype.kind == "U" and isinstance(void, str)
    choices = [*classes.tolist(), void]
    return (np.array(choices) if alike else np.fromiter(choices, object))[codes]


def class_weights(class_weight: Any, classes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return the weight of each node's class, which is 1 for a node with no label."""
    names = classes.tolist()
    if isinstance(class_weight, str) and class_weight == "balanced":
        counts = np.bincount(codes[codes != VOID], minlength=len(names))
        weights = counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
    elif class_weight is None or isinstance(class_weight, Mapping):
        given = class_weight or {}
        # A fold of cross-validation may lack a rare class, so a spare key alone is no mistake.
        if (spare := given.keys() - names) and names - given.keys():
            raise ValueError(f"class_weight names {spare.pop()!r}, but the classes are {names}.")
        weights = np.array([given.get(name, 1) for name in names], float)
        if not ((weights >= 0) & (weights < np.inf)).all():
            raise ValueError(f"class_weight must be finite and 0 or more, not {class_weight}.")
    else:
        raise ValueError(f"class_weight must be None, 'balanced' or a dict by label, not {class_weight!r}.")
    return np.append(weights, 1)[codes]


def sample_weights(sample_weight: Any, examples: list[Any]) -> list[np.ndarray]:
    """Return each example's weights, by node or by pixel, given those or one number for the example."""
    given = np.ones(len(examples)) if sample_weight is None else sample_weight
    spread = [
        w if np.ndim(w) else np.full(length(x), w) for w, x in _paired(given, examples, "sample_weight")
    ]
    weights = [w.astype(float) for w in per_example(spread, examples, "sample_weight")]
    for number, weight in enumerate(weights):
        if (bad := weight[~((weight >= 0) & (weight < np.inf))]).size:
            raise ValueError(
                f"sample_weight must be finite and 0 or more, but example {number} has {bad[0]}."
            )
    return weights


def node_means(example: Any, values: np.ndarray) -> np.ndarray:
    """Average values by pixel over each node."""
    if values.ndim == 1:
        return values
    nodes = shaped(example, np.arange(length(example))).ravel()
    areas = np.bincount(nodes, minlength=length(example))
    return np.bincount(nodes, values.ravel(), len(areas)) / np.maximum(areas, 1)


def _paired(values: Any, examples: list[Any], name: str) -> Iterable[tuple[Any, Any]]:
    if not np.iterable(values):
        raise TypeError(f"{name} must be a list with an entry per example, not {values!r}.")
    values = list(values)
    if len(values) != len(examples):
        raise ValueError(f"{name} has {len(values)} entries, but there are {len(examples)} examples.")
    return zip(values, examples, strict=True)


def as_labels(values: Any) -> np.ndarray:
    """Return an array in which each label, and each mark of a missing one, is what it was."""
    if isinstance(values, np.ma.MaskedArray):
        values = values.tolist()
    # As objects, since NumPy would turn ["a", -100] into text, and pandas' nullable integers into floats.
    native = isinstance(getattr(values, "dtype", np.dtype(object)), np.dtype)
    return np.asarray(values, None if native and not isinstance(values, list | tuple) else object)


def _as_array(values: Any, example: Any, name: str) -> np.ndarray:
    shapes = [(length(example),), *([example.shape] if isinstance(example, IMAGES) else [])]
    values = list(values) if isinstance(values, Iterator) else values
    array = as_labels(values)
    if array.shape not in shapes and array.ndim > 1 and all(isinstance(row, tuple) for row in _rows(values)):
        array = np.fromiter(values, object)
    if array.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} has shape {list(array.shape)}, but that example needs {wanted}.")
    return array


def _rows(values: Any) -> Any:
    return values if isinstance(values, list | tuple) else [values]


def distinct(labels: np.ndarray) -> tuple[list[Any], Any]:
    """Return the different labels as Python values, and each entry's place among them."""
    if labels.dtype != object:
        values, inverse = np.unique(labels, return_inverse=True)
        return values.tolist(), inverse
    places: dict[Any, int] = {}
    try:
        inverse = np.fromiter((places.setdefault(_plain(label), len(places)) for label in labels.flat), int)
    except TypeError as error:
        raise TypeError(
            f"A node has one label, such as a number, text or a tuple, and no list of them ({error})."
        ) from error
    return list(places), inverse


def _plain(label: Any) -> Any:
    return label.item() if hasattr(label, "dtype") else label


def _is_negative(label: Any) -> bool:
    return isinstance(label, int | float) and label < 0


def is_void(label: Any, ignore_label: Any) -> bool:
    """Say whether a Python value means that a node has no label."""
    if is_missing(label) or _is_negative(label):
        return True
    # In an array of text, NumPy stores -100 as "-100".
    return not is_missing(ignore_label := _plain(ignore_label)) and label in (ignore_label, str(ignore_label))


def voids(labels: np.ndarray, ignore_label: Any) -> np.ndarray:
    """Mark the entries that mean that a node has no label."""
    values, inverse = distinct(labels)
    return np.array([is_void(label, ignore_label) for label in values], bool)[inverse].reshape(labels.shape)
