"""Which labels of a multi-label table to join."""

from typing import Any

import numpy as np
import scipy.sparse.csgraph
import scipy.special

from dalcrf._data.edges import as_edges
from dalcrf._data.environment import require_memory


def label_edges(structure: Any, labels: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the pairs of columns that a structure joins, given weighted rows of 0, 1 or negative."""
    count = labels.shape[1]
    if not isinstance(structure, str):
        edges = as_edges(structure, count)
        return edges[edges[:, 0] >= 0]
    if structure not in ("complete", "tree", "none"):
        raise ValueError(
            f"structure must be 'complete', 'tree', 'none' or a list of pairs, not {structure!r}."
        )
    if structure == "none":
        return as_edges([], count)
    require_memory(
        128 * count**2, f"Pairing {count:,} labels", "Pass a list of pairs as structure.", on_host=True
    )
    if structure == "complete":
        return as_edges(np.transpose(np.triu_indices(count, 1)), count)
    # SciPy reads a length of 0 as no edge, and the information is at most log 2.
    tree = scipy.sparse.csgraph.minimum_spanning_tree(np.triu(1 - _mutual_information(labels, weight), 1))
    return as_edges(np.transpose(tree.nonzero()), count)


def _mutual_information(labels: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Compare every two columns, over the rows where both are present."""
    indicators = np.stack([labels.T == 0, labels.T == 1]).astype(float)
    joint = np.einsum("air,bjr->abij", indicators * weight, indicators, optimize=True)
    joint /= np.maximum(joint.sum((0, 1)), 1e-300)
    return scipy.special.rel_entr(joint, joint.sum(1)[:, None] * joint.sum(0)).sum((0, 1))
