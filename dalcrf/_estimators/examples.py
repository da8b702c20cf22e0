"""The examples of `CRFClassifier`: graphs, or sequences of feature dicts."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.feature_extraction import DictVectorizer

from dalcrf._data.chains import chain_edges
from dalcrf._data.graph import Graph, batch
from dalcrf._data.sparse import stored_values
from dalcrf._images.graphs import GridGraph, RegionGraph

IMAGES = (GridGraph, RegionGraph)


def as_examples(examples: Any) -> list[Any]:
    """Return a list in which all are graphs, or all are sequences of tokens."""
    if isinstance(examples, Graph | Mapping | str) or not np.iterable(examples):
        raise TypeError(f"examples must be a list, not one {type(examples).__name__}. Put it in a list.")
    examples = list(examples)
    for number, example in enumerate(examples):
        if not isinstance(example, Graph) and not _is_sequence(example):
            raise TypeError(
                f"Example {number} is a {type(example).__name__}, but an example is a Graph or a list with a "
                "dict of features per token. For arrays of features, use dalcrf.chain or dalcrf.grid."
            )
        if isinstance(example, Graph) != isinstance(examples[0], Graph):
            raise TypeError(f"Examples 0 and {number} mix a Graph with a list of feature dicts.")
    return examples


def length(example: Any) -> int:
    """Count an example's nodes."""
    return example.num_nodes if isinstance(example, Graph) else len(example)


def size(example: Any, labels: int) -> int:
    """Count the scores and features that predicting an example holds."""
    if not isinstance(example, Graph):
        return len(example) * (labels + labels**2) + sum(map(len, example))
    features = stored_values(example.node_features).size + stored_values(example.edge_features).size
    return example.num_nodes * labels + example.num_edges * labels**2 + features


def live(example: Any) -> np.ndarray:
    """Mark the nodes that are not padding."""
    return np.asarray(example.node_mask) if isinstance(example, Graph) else np.ones(len(example), bool)


def shaped(example: Any, values: np.ndarray) -> np.ndarray:
    """Put a row per node in the shape of the example's image, if it has one."""
    return example.to_image(values) if isinstance(example, IMAGES) else values


def join(examples: list[Any], vocabulary: dict[str, int] | None) -> tuple[Graph, dict[str, int] | None]:
    """Return the examples' union, and the column of each named feature, which is learned if not given."""
    if isinstance(examples[0], Graph):
        return batch(examples), None
    tokens = (dict(_flat(token)) for example in examples for token in example)
    vectoriser = DictVectorizer(dtype=np.float32)
    if vocabulary is None:
        features: scipy.sparse.csr_matrix = vectoriser.fit_transform(tokens)
    else:
        vectoriser.vocabulary_, vectoriser.feature_names_ = vocabulary, vocabulary.keys()
        features = vectoriser.transform(tokens)
    ids = np.repeat(np.arange(len(examples), dtype=np.int32), [len(example) for example in examples])
    graph = Graph(features, chain_edges(len(ids))[ids[:-1] == ids[1:]])
    return graph.replace(graph_ids=ids), vectoriser.vocabulary_


def check_finite(graph: Graph, used: np.ndarray, first: int = 0) -> None:
    """Raise if a node in use has a feature that is not finite. The graph joins the examples from `first`."""
    bad = np.flatnonzero(used & ~np.isfinite(stored_values(graph.node_features)).all(axis=1))
    if bad.size:
        ids = np.asarray(graph.graph_ids)
        node = bad[0] - np.searchsorted(ids, ids[bad[0]])
        raise ValueError(
            f"Features must be finite, but node {node} of example {first + ids[bad[0]]} has NaN, None or "
            "an infinity."
        )


def _is_sequence(example: Any) -> bool:
    def is_token(token: Any) -> bool:
        names = isinstance(token, list | tuple | set) and all(isinstance(name, str) for name in token)
        return names or isinstance(token, Mapping)

    return isinstance(example, list | tuple | np.ndarray) and all(map(is_token, example))


def _flat(token: Mapping[Any, Any] | Iterable[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Reduce the forms that sklearn-crfsuite takes to those that `DictVectorizer` takes."""
    for name, value in (token if isinstance(token, Mapping) else dict.fromkeys(token, 1)).items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}:")
        else:
            yield f"{prefix}{name}", value.item() if isinstance(value, np.generic) else value
