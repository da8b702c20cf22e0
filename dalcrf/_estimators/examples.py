"""The examples of `CRFClassifier`: graphs, or sentences of feature dicts."""

import itertools
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
import scipy.sparse

from dalcrf._data.edges import as_edges
from dalcrf._data.graph import Graph
from dalcrf._data.sparse import overflow_of, stored_values
from dalcrf._estimators.features import Sentence, is_token
from dalcrf._images.graphs import GridGraph, RegionGraph

IMAGES = (GridGraph, RegionGraph)
Example: TypeAlias = Any  # A Graph or a Sentence. All the examples of one call are of one kind.


def as_examples(examples: Any) -> list[Example]:
    """Return a list in which all are graphs, or all are sentences."""
    if isinstance(examples, Graph | Mapping | str) or not np.iterable(examples):
        raise TypeError(f"X must be a list of examples, not one {type(examples).__name__}. Put it in a list.")
    examples = [_as_example(example, number) for number, example in enumerate(examples)]
    for number, example in enumerate(examples):
        if isinstance(example, Graph) != isinstance(examples[0], Graph):
            raise TypeError(f"Examples 0 and {number} mix a Graph with a list of feature dicts.")
    return examples


def length(example: Example) -> int:
    """Count an example's nodes."""
    return example.num_nodes if isinstance(example, Graph) else len(example.tokens)


def are_chains(examples: list[Example]) -> bool:
    """Say whether all are sentences with no edges of their own."""
    return all(isinstance(example, Sentence) and example.edges is None for example in examples)


def size(example: Example, labels: int, tables: bool) -> int:
    """Count the scores and features that predicting an example holds, with or without its edges' tables."""
    table = tables * labels**2
    if isinstance(example, Graph):
        features = sum(part.size for part in jax.tree.leaves((example.node_features, example.edge_features)))
        factors = sum(len(own.nodes) * labels ** own.nodes.shape[1] for own in example.factors)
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
    lengths = [len(sentence.tokens) for sentence in sentences]
    chain = np.arange(max(lengths), dtype=np.int32)[:, None] + np.arange(2, dtype=np.int32)
    parts = [
        chain[: max(count - 1, 0)] if sentence.edges is None else sentence.edges
        for sentence, count in zip(sentences, lengths, strict=True)
    ]
    starts = np.array([0, *itertools.accumulate(lengths[:-1])], np.int32)
    return np.concatenate(parts, dtype=np.int32) + starts.repeat([*map(len, parts)])[:, None]


def sentence_graph(sentences: list[Sentence], rows: scipy.sparse.csr_array) -> Graph:
    """Return the sentences' union, given a row of features per token."""
    ids = np.repeat(np.arange(len(sentences), dtype=np.int32), [*map(length, sentences)])
    return Graph(rows, sentence_edges(sentences)).replace(graph_ids=ids)


def refuse_non_finite(bad: np.ndarray, examples: list[Example], first: int = 0) -> None:
    """Raise if any node of the union is marked. The examples are numbered from `first`."""
    if bad.any():
        starts = np.cumsum([0, *map(length, examples)])
        number = np.searchsorted(starts, bad.argmax(), "right") - 1
        raise ValueError(
            f"Features must be finite, but node {bad.argmax() - starts[number]} of example {first + number} "
            "has NaN, None or an infinity."
        )


def non_finite(graph: Graph) -> np.ndarray:
    """Mark the nodes with a feature that is not finite."""
    bad = ~np.isfinite(stored_values(graph.node_features)).all(axis=1)
    if (more := overflow_of(graph.node_features)) is not None:
        bad[np.asarray(more.owners)[~np.isfinite(np.asarray(more.values)).all(axis=1)]] = True
    return bad


def _as_example(example: Any, number: int) -> Example:
    if type(example) is list and set(map(type, example)) == {dict}:  # The common case, without a loop.
        return Sentence(example)
    if isinstance(example, Graph):
        return example
    if not isinstance(example, list | tuple) or not _is_pair(example):
        return _as_sentence(example, number)
    sentence = _as_sentence(example[0], number)
    try:
        edges = as_edges(example[1], len(sentence.tokens))
    except (TypeError, ValueError) as error:
        raise ValueError(f"Example {number} is (tokens, edges), but its edges are wrong: {error}") from error
    return sentence._replace(edges=edges[edges[:, 0] >= 0])


def _is_pair(example: list[Any] | tuple[Any, ...]) -> bool:
    """Tell (tokens, edges) from a sentence of two tokens."""
    if len(example) != 2 or isinstance(example[0], str | bytes):
        return False
    return not is_token(example[0]) or (isinstance(example, tuple) and not any(map(len, example)))


def _as_sentence(example: Any, number: int) -> Sentence:
    if not isinstance(example, Iterable) and hasattr(example, "items"):  # pycrfsuite.ItemSequence
        return Sentence(example.items(), from_crfsuite=True)
    found = f"is a {type(example).__name__}"
    advice = "Put one sentence in a list."
    if isinstance(example, Iterable) and not isinstance(example, Mapping | str | bytes):
        tokens = list(example)
        if not (others := [token for token in tokens if not is_token(token)]):
            return Sentence(tokens)
        found += f" that holds {reprlib.repr(others[0])}"
        advice = (
            "Write a word as {'word': word}, and a data frame as .to_dict('records')."
            if isinstance(others[0], str)
            else "For arrays of features, use dalcrf.chain, dalcrf.grid or dalcrf.Graph."
        )
    raise TypeError(
        f"Example {number} {found}, but an example is a Graph, a list with a dict of features per token, or "
        f"such a list and its edges. {advice}"
    )
