"""The examples of `CRFClassifier`, and what is said of their nodes: labels, candidates and weights.

An example is a `Graph`, or a `Sentence` of feature dicts. An array or a data frame becomes the graph of a
chain. The labels of an image may go by node or by pixel.
"""

import itertools
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from scipy.sparse import csr_array

from dalcrf._data.edges import as_edges, chain_edges
from dalcrf._data.graph import Graph, chain
from dalcrf._data.sparse import overflow_of, stored_values
from dalcrf._estimators.features import Sentence, is_token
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
    require_classes,
    with_shape,
    without_void,
)
from dalcrf._images.graphs import GridGraph, RegionGraph

IMAGES = (GridGraph, RegionGraph)
Example: TypeAlias = Any  # A Graph or a Sentence. All the examples of one call are of one kind.

IGNORED = -2
"""The code of `ignore_label` and of padding, whose nodes are dropped."""


def as_examples(X: Any) -> list[Example]:
    """Return a list in which all are graphs, or all are sentences."""
    if isinstance(X, Graph | Mapping | str) or not np.iterable(X) or hasattr(X, "columns"):
        raise TypeError(f"X must be a list of examples, not one {type(X).__name__}. Put it in a list.")
    examples = [*map(_as_example, X, itertools.count())]
    for number, example in enumerate(examples):
        if isinstance(example, Graph) != isinstance(examples[0], Graph):
            raise TypeError(f"Examples 0 and {number} mix a Graph or an array with a list of feature dicts.")
    return examples


def length(example: Example) -> int:
    """Count an example's nodes."""
    return example.num_nodes if isinstance(example, Graph) else len(example.tokens)


def are_chains(examples: list[Example]) -> bool:
    """Say whether all are sentences with no edges of their own."""
    return all(isinstance(example, Sentence) and example.edges is None for example in examples)


def is_plain_chain(example: Example) -> bool:
    """Say whether an example is a chain with no mask, whose edges all have the model's first table."""
    if isinstance(example, Sentence):
        return example.edges is None
    edges = chain_edges(example.num_nodes)
    return (
        np.array_equal(example.edges, edges)
        and np.array_equal(example.edge_features, np.ones((len(edges), 1)))
        and bool(example.node_mask.all())
        and not (example.factors or example.edge_types.any())
    )


def prediction_size(example: Example, labels: int, tables: bool) -> int:
    """Count the scores and features that predicting an example holds, with or without its edges' tables."""
    table = tables * labels**2
    if isinstance(example, Graph):
        features = sum(map(np.size, jax.tree.leaves((example.node_features, example.edge_features))))
        factors = sum(len(group.nodes) * labels ** group.nodes.shape[1] for group in example.factors)
        return example.num_nodes * labels + example.num_edges * table + factors + features
    tokens, edges, _ = example
    return len(tokens) * labels + len(tokens if edges is None else edges) * table + sum(map(len, tokens))


def live(example: Example) -> np.ndarray:
    """Mark the nodes that are not padding."""
    return np.asarray(example.node_mask) if isinstance(example, Graph) else np.ones(length(example), bool)


def shaped(example: Example, values: np.ndarray) -> np.ndarray:
    """Put a row per node in the shape of the example's image, if it has one."""
    return example.to_image(values) if isinstance(example, IMAGES) else values


def sentence_edges(sentences: list[Sentence]) -> np.ndarray:
    """Return the edges of the sentences' union."""
    lengths = [*map(length, sentences)]
    longest = np.arange(max(lengths))[:, None] + [0, 1]
    starts = itertools.accumulate(lengths, initial=0)
    edges = [
        start + (longest[:count][:-1] if sentence.edges is None else sentence.edges)
        for sentence, count, start in zip(sentences, lengths, starts, strict=False)
    ]
    return np.concatenate(edges, dtype=np.int32)


def sentence_graph(sentences: list[Sentence], rows: csr_array) -> Graph:
    """Return the sentences' union, given a row of features per token."""
    ids = np.repeat(np.arange(len(sentences), dtype=np.int32), [*map(length, sentences)])
    return Graph(rows, sentence_edges(sentences)).replace(graph_ids=ids)


def refuse_non_finite(graph: Graph, mask: Any, examples: list[Example], first: int = 0) -> None:
    """Raise if a node that the mask keeps has a feature that is not finite.

    The graph is the union of the examples, which are numbered from `first`.
    """
    bad = ~np.isfinite(stored_values(graph.node_features)).all(1)
    overflow = overflow_of(graph.node_features)
    if overflow is not None:
        bad[overflow.owners[~np.isfinite(overflow.values).all(1)]] = True
    bad &= np.asarray(mask)
    if bad.any():
        starts = np.cumsum([0, *map(length, examples)])
        number = starts.searchsorted(bad.argmax(), "right") - 1
        raise ValueError(
            f"Features must be finite, but node {bad.argmax() - starts[number]} of example {first + number} "
            "has NaN, None or an infinity."
        )


def _as_example(example: Any, number: int) -> Example:
    if type(example) is list and set(map(type, example)) == {dict}:  # The common case, without a loop.
        return Sentence(example)
    if isinstance(example, Graph):
        return example
    if _is_table(example):
        try:
            return chain(example)
        except TypeError as error:
            raise TypeError(
                f"Example {number} is a table, and so a chain, whose {error} For features that are text, "
                "write a data frame as .to_dict('records')."
            ) from error
    if not _is_pair(example):
        return _as_sentence(example, number)
    tokens, edges = example
    sentence = _as_sentence(tokens, number)
    try:
        edges = as_edges(edges, length(sentence))
    except (TypeError, ValueError) as error:
        raise ValueError(f"Example {number} is (tokens, edges), but its edges are wrong: {error}") from error
    return sentence._replace(edges=edges[edges[:, 0] >= 0])


def _is_table(example: Any) -> bool:
    """Say whether an example has two axes, and is no array with the names of each token's features."""
    if len(getattr(example, "shape", ())) != 2:
        return False
    return not (isinstance(example, np.ndarray) and example.size and is_token(example[0]))


def _is_pair(example: Any) -> bool:
    """Tell (tokens, edges) from a sentence of two tokens."""
    if not isinstance(example, list | tuple) or len(example) != 2 or isinstance(example[0], str | bytes):
        return False
    return not is_token(example[0]) or (isinstance(example, tuple) and not any(map(len, example)))


def _as_sentence(example: Any, number: int) -> Sentence:
    if not isinstance(example, Iterable) and hasattr(example, "items"):  # pycrfsuite.ItemSequence
        return Sentence(example.items(), from_crfsuite=True)
    description = f"is a {type(example).__name__}"
    advice = "Put one sentence in a list."
    if isinstance(example, Iterable) and not isinstance(example, Mapping | str | bytes):
        tokens = list(example)
        others = [*itertools.filterfalse(is_token, tokens)]
        if not others:
            return Sentence(tokens)
        description += f" that holds {reprlib.repr(others[0])}"
        advice = (
            "Write a word as {'word': word}."
            if isinstance(others[0], str)
            else "Put one array in a list, or use dalcrf.chain, dalcrf.grid or dalcrf.Graph."
        )
    raise TypeError(
        f"Example {number} {description}, but an example is a Graph, an array [steps, features], a list "
        f"with a dict of features per token, or such a list and its edges. {advice}"
    )


class Targets(NamedTuple):
    """The classes that each node, or each pixel, may have.

    Attributes:
        codes: For each example, rows of `candidates`. One below K is a class, and one above it a set.
        candidates: [rows, K] booleans. The last two rows, `IGNORED` and `VOID`, allow every class.
    """

    codes: list[np.ndarray]
    candidates: np.ndarray

    def of(self, examples: slice) -> np.ndarray:
        """Return [nodes, K], the candidates of these examples end to end."""
        return self.candidates[np.concatenate(self.codes[examples])]


def label_shapes(example: Example) -> Shapes:
    """List the shapes of an example's labels: one per node or, for an image, one per pixel."""
    by_node = (length(example),)
    return [by_node, example.shape] if isinstance(example, IMAGES) else [by_node]


def read_labels(given: Any, examples: list[Example], name: str) -> IndexedLabels:
    """Read an entry per example. A value that only padding has becomes None."""
    arrays = []
    for number, entry in per_example(given, len(examples), name):
        shapes = label_shapes(examples[number])
        entry = list(entry) if isinstance(entry, Iterator) else entry
        array = as_labels(entry)
        # NumPy takes labels that are tuples for one more axis.
        too_deep = array.ndim > 1 and array.shape not in shapes and isinstance(entry, list | tuple)
        if too_deep and all(isinstance(row, tuple) for row in entry):
            array = np.fromiter(entry, object)
        arrays.append(with_shape(array, shapes, f"{name}[{number}]"))
    labels = index_labels(arrays)
    used = np.zeros(len(labels.values), bool)
    for example, places in zip(examples, labels.places, strict=True):
        used[places[shaped_like(places, example, live(example))]] = True
    for place in np.flatnonzero(~used):
        labels.values[place] = None
    return labels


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
    labels: IndexedLabels, examples: list[Example], classes: list[Any], ignore_label: Any, name: str
) -> Targets:
    """Encode labels that must all be classes, with one code for each node."""
    require_classes(
        members(without_void(set(labels.values).difference(classes), ignore_label)), classes, name
    )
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
