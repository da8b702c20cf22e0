"""Lists of edges, and of the nodes of factors: how they are built and checked."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from dalcrf._data.arrays import EdgeList, Mask, Scopes, as_array, as_floats, as_integers, namespace, refuse
from dalcrf._data.pytree import public

_ADJACENCY = " For an adjacency matrix, use dalcrf.edges_from_adjacency."


def as_edges(edges: Any, nodes: int) -> EdgeList:
    """Convert an edge list to int32 [edges, 2], and check its values unless they are traced."""
    if scipy.sparse.issparse(edges):
        raise ValueError(f"edges must have shape [edges, 2], but is a sparse matrix.{_ADJACENCY}")
    edges = as_array(list(edges) if isinstance(edges, Iterator | set | frozenset) else edges)
    if edges.size == 0:
        return np.zeros((0, 2), np.int32)
    if edges.ndim != 2 or edges.shape[1] != 2:
        hint = " Transpose it." if edges.ndim == 2 and edges.shape[0] == 2 else ""
        hint = _ADJACENCY if edges.shape == (nodes, nodes) else hint
        raise ValueError(f"edges must have shape [edges, 2], but has shape {list(edges.shape)}.{hint}")
    edges = as_integers(edges, "edges")

    def describe(edge: int) -> str:
        first, second = edges[edge]
        cause = f"names a node outside 0 to {nodes - 1}; only (-1, -1) is padding"
        if 0 <= first == second < nodes:
            cause = "joins a node to itself"
        return f"Edge {edge}, ({first}, {second}), {cause}."

    refuse(bad_edges(edges, nodes), describe)
    return edges


def is_chain(edges: EdgeList, nodes: int) -> bool:
    """Say whether concrete edges join each of so many nodes to the next, in order."""
    return len(edges) == nodes - 1 and np.array_equal(edges, chain_edges(nodes))


def bad_edges(edges: EdgeList, nodes: int) -> Mask:
    """Mark the edges that are neither padding nor a pair of different nodes."""
    first, second = edges.T
    wrong = (first < 0) | (second < 0) | (first >= nodes) | (second >= nodes) | (first == second)
    return wrong & ((first != -1) | (second != -1))


def bad_scopes(scopes: Scopes, nodes: int, name: str, *, ragged: bool = False) -> Mask:
    """Mark the rows that are neither padding nor different nodes. Concrete ones raise.

    Args:
        ragged: Whether -1 may also pad some of a row.
    """
    padding = scopes == -1
    ordered = namespace(scopes).sort(scopes, axis=1)
    outside = ((scopes < -1) | (scopes >= nodes)).any(1) | ((not ragged) & padding.any(1) & ~padding.all(1))
    refuse(
        outside,
        lambda row: (
            f"Row {row} of {name}, {scopes[row].tolist()}, names a node outside 0 to {nodes - 1}."
            + " Only a whole row of -1 is padding." * (not ragged)
        ),
    )
    repeats = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(1)
    refuse(repeats, lambda row: f"Row {row} of {name}, {scopes[row].tolist()}, names a node twice.")
    return outside | repeats


@public()
def chain_edges(length: int) -> Int[np.ndarray, "edges 2"]:
    """Return the edges from each position of a sequence to the next.

    Example:
        >>> chain_edges(3).tolist()
        [[0, 1], [1, 2]]
    """
    nodes = np.arange(as_size(length, "length"), dtype=np.int32)
    return paired(nodes[:-1], nodes[1:])


def paired(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Join each node of one array to the node at the same place in the other."""
    return np.stack([first.ravel(), second.ravel()], axis=1)


def as_size(size: int, name: str) -> int:
    """Check the length of an axis."""
    if not isinstance(size, int | np.integer) or size < 0:
        raise ValueError(f"{name} must be an integer of at least 0, not {size!r}.")
    return int(size)


@public()
def edges_from_adjacency(matrix: Any) -> tuple[Int[np.ndarray, "edges 2"], Float[np.ndarray, " edges"]]:
    """Return each undirected edge of an adjacency matrix once, and its weight.

    Nodes i < j are joined by the edge (i, j) if either of their two entries is not 0. The edges are sorted.
    The diagonal is dropped, since no edge may join a node to itself. The matrix need not be symmetric: it
    may be one triangle, or list each node's nearest neighbours. An edge's weight is its entry, or the mean
    of its two entries if neither is 0. Direction is lost; to keep it, use `np.argwhere(matrix)` as the edges.

    Args:
        matrix: [nodes, nodes], dense or `scipy.sparse`, of numbers or booleans.

    Returns:
        The edges, and their weights. `weights[:, None]` can be a `Graph`'s edge features.

    Example:
        >>> edges, weights = edges_from_adjacency([[9, 2, 0], [2, 0, 0], [5, 0, 0]])
        >>> edges.tolist(), weights.tolist()
        ([[0, 1], [0, 2]], [2.0, 5.0])
    """
    matrix = matrix if scipy.sparse.issparse(matrix) else as_floats(matrix, "matrix")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"matrix must have shape [nodes, nodes], but has shape {list(matrix.shape)}. "
            "A list of edges needs no converting: Graph takes [edges, 2]."
        )
    compressed = scipy.sparse.csr_array(matrix, copy=True)
    compressed.sum_duplicates()
    entries = compressed.tocoo()
    kept = (entries.data != 0) & (entries.row != entries.col)
    rows = entries.row[kept]
    columns = entries.col[kept]
    values = as_floats(entries.data[kept], "matrix")
    refuse(
        ~np.isfinite(values),
        lambda entry: (
            f"matrix must be finite, but has {values[entry]} at ({rows[entry]}, {columns[entry]}). "
            "Only 0 means that there is no edge."
        ),
    )
    ends = np.minimum(rows, columns), np.maximum(rows, columns)
    totals = scipy.sparse.csr_array((values.astype(float), ends), matrix.shape).tocoo()
    counts = scipy.sparse.csr_array((np.ones(len(values)), ends), matrix.shape)
    return paired(*totals.coords).astype(np.int32), (totals.data / counts.data).astype(values.dtype)
