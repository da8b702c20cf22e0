"""What is said of each example's nodes: their labels, their candidates and their weights."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dalcrf._estimators.classes import require_classes
from dalcrf._estimators.examples import IMAGES, Example, length, live, shaped
from dalcrf._estimators.labels import VOID, Labels, as_labels, is_ignored, is_void, members
from dalcrf._images.graphs import GridGraph

IGNORED = -2


class Targets(NamedTuple):
    """The classes that each node, or each pixel, may have.

    Attributes:
        codes: For each example, rows of `candidates`. One below K is a class, and one above it a set.
        candidates: [rows, K] booleans. The last two rows, `IGNORED` and `VOID`, allow every class.
    """

    codes: list[np.ndarray]
    candidates: np.ndarray

    @classmethod
    def of(cls, labels: Labels, classes: np.ndarray, ignore_label: Any) -> "Targets":
        """Encode labels. One that is no class gets a row that allows none."""
        places = {label: place for place, label in enumerate(classes.tolist())}
        codes: list[int] = []
        sets: list[list[bool]] = []
        for label in labels.values:
            if label in places:
                codes.append(places[label])
            elif is_void(label, ignore_label):
                codes.append(IGNORED if is_ignored(label, ignore_label) else VOID)
            elif len(own := members(label)) == 1 and own[0] in places:
                codes.append(places[own[0]])
            else:
                codes.append(len(places) + len(sets))
                sets.append([name in own for name in places])
        rows = np.vstack([np.eye(len(places), dtype=bool), *sets, np.ones((2, len(places)), bool)])
        table = np.array(codes, np.int32)
        return cls([table[own] for own in labels.places], rows)

    @classmethod
    def of_nodes(
        cls, labels: Labels, examples: list[Example], classes: np.ndarray, ignore_label: Any, name: str
    ) -> "Targets":
        """Encode labels that must all be classes, with one code for each node."""
        named = set(labels_in_use(labels, examples)).difference(classes.tolist())
        require_classes(
            (label for value in named if not is_void(value, ignore_label) for label in members(value)),
            classes,
            name,
        )
        codes, candidates = cls.of(labels, classes, ignore_label)
        return cls([*map(_on_nodes, examples, codes)], candidates)


def _on_nodes(example: Example, codes: np.ndarray) -> np.ndarray:
    """Give a region the commonest code of its pixels, and ignore padding."""
    if codes.ndim > 1:
        ignored = node_means(example, codes == IGNORED) == 1
        codes = np.where(ignored, IGNORED, example.node_labels(codes))
    return np.where(live(example), codes, IGNORED)


def read_labels(values: Any, examples: list[Example], name: str) -> Labels:
    """Read an entry per example, with a label per node or, for an image, per pixel."""
    return Labels.of(_per_example(values, examples, name))


def labels_in_use(labels: Labels, examples: list[Example]) -> list[Any]:
    """List the values that some node has, other than padding."""
    used = np.zeros(len(labels.values), bool)
    for example, places in zip(examples, labels.places, strict=True):
        used[places[live(example) if places.ndim == 1 else shaped(example, live(example))]] = True
    return [labels.values[place] for place in np.flatnonzero(used)]


def allowed_labels(allowed: Any, examples: list[Example], classes: np.ndarray) -> list[np.ndarray]:
    """Return booleans [nodes, K] per example, given those, or for each node a set of labels or None."""
    masks = []
    places = {label: place for place, label in enumerate(classes.tolist())}
    for number, (entry, example) in enumerate(_paired(allowed, examples, "allowed")):
        name = f"allowed[{number}]"
        mask = np.ones((length(example), len(classes)), bool)
        if isinstance(entry, list | tuple) and all(map(_is_label_set, entry)):
            if len(entry) != len(mask):
                raise ValueError(f"{name} has {len(entry)} entries, but that example has {len(mask)} nodes.")
            for node, labels in enumerate(entry):
                if labels is not None:
                    require_classes(labels, classes, f"{name}[{node}]")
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


def sample_weights(sample_weight: Any, examples: list[Example]) -> list[np.ndarray]:
    """Return each example's weights, by node or by pixel, given those or one number for the example."""
    if sample_weight is None:
        return [np.ones(length(example)) for example in examples]
    spread = [
        w if np.ndim(w) else np.full(length(x), w)
        for w, x in _paired(sample_weight, examples, "sample_weight")
    ]
    return [*map(as_weights, _per_example(spread, examples, "sample_weight"), range(len(examples)))]


def as_weights(values: Any, number: int) -> np.ndarray:
    """Check the weights of the example with this number."""
    weights = np.asarray(values, float)
    if (bad := weights[~((weights >= 0) & (weights < np.inf))]).size:
        raise ValueError(f"sample_weight must be finite and 0 or more, but example {number} has {bad[0]}.")
    return weights


def node_means(example: Example, values: np.ndarray) -> np.ndarray:
    """Average values by pixel over each node."""
    if values.ndim == 1:
        return values
    nodes = shaped(example, np.arange(length(example))).ravel()
    areas = np.bincount(nodes, minlength=length(example))
    # Measured from one of its own pixels, a node whose pixels are equal gets their value with no rounding.
    base = np.zeros(len(areas))
    base[nodes] = values.ravel()
    return base + np.bincount(nodes, values.ravel() - base[nodes], len(areas)) / np.maximum(areas, 1)


def _per_example(values: Any, examples: list[Example], name: str) -> Iterator[np.ndarray]:
    for number, (entry, example) in enumerate(_paired(values, examples, name)):
        shapes = [(length(example),), *([example.shape] if isinstance(example, IMAGES) else [])]
        entry = list(entry) if isinstance(entry, Iterator) else entry
        array = as_labels(entry)
        rows = entry if isinstance(entry, list | tuple) else [entry]
        if array.shape not in shapes and array.ndim > 1 and all(isinstance(row, tuple) for row in rows):
            array = np.fromiter(entry, object)
        if array.shape not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            raise ValueError(
                f"{name}[{number}] has shape {list(array.shape)}, but that example needs {wanted}."
            )
        yield array


def _paired(values: Any, examples: list[Example], name: str) -> Iterable[tuple[Any, Example]]:
    if not np.iterable(values):
        raise TypeError(f"{name} must be a list with an entry per example, not {values!r}.")
    values = list(values)
    if len(values) != len(examples):
        raise ValueError(f"{name} has {len(values)} entries, but there are {len(examples)} examples.")
    return zip(values, examples, strict=True)
