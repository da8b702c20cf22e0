"""The graph of a sequence."""

from typing import Any

import numpy as np
from jaxtyping import Int

from dalcrf._data.arrays import as_array
from dalcrf._data.graph import Graph
from dalcrf._data.pytree import public


@public()
def chain_edges(length: int) -> Int[np.ndarray, "edges 2"]:
    """Return the edges from each position of a sequence to the next.

    Example:
        >>> chain_edges(3).tolist()
        [[0, 1], [1, 2]]
    """
    nodes = np.arange(as_size(length, "length"), dtype=np.int32)
    return paired(nodes[:-1], nodes[1:])


@public()
def chain(features: Any, **options: Any) -> Graph:
    """Build the graph of a sequence.

    Args:
        features: [length, d], dense or `scipy.sparse`.
        **options: Those of `Graph`, such as `edge_features`, `node_offsets` and `node_mask`.

    Example:
        >>> chain([[0.5], [1.0], [2.0]])
        Graph(3 nodes × 1 features, 2 edges × 1 features)
    """
    features = features if hasattr(features, "shape") else as_array(features)
    return Graph(features, chain_edges(features.shape[0] if features.shape else 0), **options)


def paired(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Join each node of one array to the node at the same place in the other."""
    return np.stack([first.ravel(), second.ravel()], axis=1)


def as_size(size: int, name: str) -> int:
    """Check the length of an axis."""
    if not isinstance(size, int | np.integer) or size < 0:
        raise ValueError(f"{name} must be an integer of at least 0, not {size!r}.")
    return int(size)
