"""The edges of an adjacency matrix."""

from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from dalcrf._data.arrays import as_floats
from dalcrf._data.pytree import public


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
    entries = scipy.sparse.coo_array(matrix, copy=True)
    entries.sum_duplicates()
    kept = (entries.data != 0) & (entries.row != entries.col)
    rows = entries.row[kept]
    columns = entries.col[kept]
    values = as_floats(entries.data[kept], "matrix")
    if (bad := np.flatnonzero(~np.isfinite(values))).size:
        raise ValueError(
            f"matrix must be finite, but has {values[bad[0]]} at ({rows[bad[0]]}, {columns[bad[0]]}). "
            "Only 0 means that there is no edge."
        )
    keys = np.minimum(rows, columns).astype(np.int64) * matrix.shape[0] + np.maximum(rows, columns)
    keys, edge, counts = np.unique(keys, return_inverse=True, return_counts=True)
    edges = np.stack(np.divmod(keys, matrix.shape[0]), axis=1).astype(np.int32)
    return edges, (np.bincount(edge, values) / counts).astype(values.dtype)
