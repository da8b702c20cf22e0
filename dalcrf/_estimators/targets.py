"""What is said of each example's nodes: their labels, their candidates and their weights."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dalcrf._estimators.examples import IMAGES, Example, length, live, shaped
from dalcrf._estimators.labels import (
    VOID,
    IndexedLabels,
    Shapes,
    as_labels,
    index_labels,
    is_ignored,
    is_void,
    members,
    per_example,
    positions,
    present,
    require_classes,
    with_shape,
)
from dalcrf._images.graphs import GridGraph

IGNORED = -2
"""The code of `ignore_label` and of padding, whose nodes are dropped."""


class Targets(NamedTuple):
    """The classes that each node, or each pixel, may have.

    Attributes:
        codes: For each example, rows of `candidates`. One below K is a class, and one above it a set.
        candidates: [rows, K] booleans. The last two rows, `IGNORED` and `VOID`, allow every class.
    """

    codes: list[np.ndarray]
    candidates: np.ndarray


def label_shapes(example: Example) -> Shapes:
    """List the shapes of an example's labels: one per node or, for an image, one per pixel."""
    by_node = (length(example),)
    return [by_node, example.shape] if isinstance(example, IMAGES) else [by_node]


def read_labels(given: Any, examples: list[Example], name: str) -> tuple[IndexedLabels, list[Any]]:
    """Read an entry per example. Return the labels, and the values that some node has, other than padding."""
    arrays = []
    for number, entry in per_example(given, len(examples), name):
        shapes = label_shapes(examples[number])
        array = as_labels(entry)
        # NumPy takes labels that are tuples for one more axis.
        if array.shape not in shapes and array.ndim > 1 and all(isinstance(row, tuple) for row in entry):
            array = np.fromiter(entry, object)
        arrays.append(with_shape(array, shapes, f"{name}[{number}]"))
    labels = index_labels(arrays)
    used = np.zeros(len(labels.values), bool)
    for example, places in zip(examples, labels.places, strict=True):
        used[places[shaped_like(places, example, live(example))]] = True
    return labels, [*itertools.compress(labels.values, used)]


def encode(labels: IndexedLabels, classes: list[Any], ignore_label: Any) -> Targets:
    """Turn labels into codes. A label that is no class gets a row that allows none."""
    class_codes = positions(frozenset([name]) for name in classes) | positions(classes)
    sets: list[list[bool]] = []

    def code(label: Any) -> int:
        if label in class_codes:
            return class_codes[label]
        if is_void(label, ignore_label):
            return IGNORED if is_ignored(label, ignore_label) else VOID
        candidates = members([label])
        sets.append([name in candidates for name in classes])
        return len(classes) + len(sets) - 1

    codes = np.fromiter(map(code, labels.values), np.int32)
    rows = np.vstack([np.eye(len(classes), dtype=bool), *sets, np.ones((2, len(classes)), bool)])
    return Targets([codes[places] for places in labels.places], rows)


def node_targets(
    labels: IndexedLabels,
    used: list[Any],
    examples: list[Example],
    classes: list[Any],
    ignore_label: Any,
    name: str,
) -> Targets:
    """Encode what `read_labels` gave, with one code for each node. All labels in use must be classes."""
    require_classes(members(present(set(used).difference(classes), ignore_label)), classes, name)
    codes, candidates = encode(labels, classes, ignore_label)
    return Targets([*map(_on_nodes, examples, codes)], candidates)


def _on_nodes(example: Example, codes: np.ndarray) -> np.ndarray:
    """Give a region the commonest code of its pixels, and ignore padding."""
    if codes.ndim > 1:
        codes = np.where(node_means(example, codes == IGNORED) == 1, IGNORED, example.node_labels(codes))
    return np.where(live(example), codes, IGNORED)


def shaped_like(labels: np.ndarray, example: Example, values: np.ndarray) -> np.ndarray:
    """Give a value to each of an example's labels, where either may go by node or by pixel."""
    if labels.ndim == 1:
        return node_means(example, values)
    return shaped(example, values) if values.ndim == 1 else values


def allowed_labels(allowed: Any, examples: list[Example], classes: list[Any]) -> Iterator[np.ndarray]:
    """Yield booleans [nodes, K] per example, given those, or for each node a set of labels or None."""
    for number, entry in per_example(allowed, len(examples), "allowed"):
        example = examples[number]
        name = f"allowed[{number}]"
        mask = np.ones((length(example), len(classes)), bool)
        if isinstance(entry, list | tuple) and all(map(_is_label_set, entry)):
            if len(entry) != len(mask):
                raise ValueError(f"{name} has {len(entry)} entries, but that example has {len(mask)} nodes.")
            for node, labels in enumerate(entry):
                if labels is not None:
                    require_classes(labels, classes, f"{name}[{node}]")
                    mask[node] = [*map(set(labels).__contains__, classes)]
        elif entry is not None:
            entry = np.asarray(entry)
            image = shaped(example, mask) if isinstance(example, GridGraph) else mask
            if entry.dtype != bool or entry.shape not in (mask.shape, image.shape):
                raise ValueError(
                    f"{name} must be booleans of shape {list(mask.shape)}, or a list with a set of labels or "
                    f"None for each node, but has dtype {entry.dtype} and shape {list(entry.shape)}."
                )
            mask = entry.reshape(mask.shape)
        stuck = ~mask.any(1) & live(example)
        if stuck.any():
            raise ValueError(f"{name} allows node {stuck.argmax()} no label.")
        yield mask


def _is_label_set(entry: Any) -> bool:
    """Tell a node's labels from a row of a mask. Labels that are booleans must come in a set."""
    if isinstance(entry, list | tuple):
        return not any(isinstance(label, bool | np.bool_ | list) for label in entry)
    return entry is None or isinstance(entry, set | frozenset)


def node_means(example: Example, values: np.ndarray) -> np.ndarray:
    """Average values by pixel over each node."""
    if values.ndim == 1:
        return values
    count = length(example)
    nodes = shaped(example, np.arange(count)).ravel()
    values = values.ravel()
    # Measured from one of its own pixels, a node whose pixels are equal gets their value with no rounding.
    base = np.zeros(count)
    base[nodes] = values
    return base + np.bincount(nodes, values - base[nodes], count) / np.bincount(nodes, None, count).clip(1)
