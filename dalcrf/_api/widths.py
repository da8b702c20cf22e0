"""Which components of given scores are too wide for one exact inference."""

from collections.abc import Sequence

import numpy as np

from dalcrf._data.factors import Fixed, Table
from dalcrf._data.shapes import EdgeList, Mask, Scopes, Tensor, as_array, is_traced, namespace, possibly
from dalcrf._elimination.pieces import live_edges, wide_nodes

# A fit finds the marginals some fifty times, and a prediction once. So a prediction can afford a wider graph.
_ENTRIES_TO_PREDICT = 2**28


def scopes_of(edges: EdgeList, factors: Sequence[Fixed], mask: Mask) -> list[Scopes] | None:
    """Return the nodes of the edges and of the factors that may be live, or None if they are traced."""
    groups = [edges, *(scopes for group in factors for scopes in _cliques(group, mask))]
    if is_traced(groups):
        return None
    return [live_edges(as_array(scopes), possibly(as_array(mask))) for scopes in groups]


def too_wide(groups: Sequence[Scopes] | None, mask: Mask, labels: int) -> Mask:
    """Mark the nodes of the components that `Exact` should not be asked for."""
    if groups is None:
        return np.ones(len(mask), bool)
    return wide_nodes(groups, len(mask), labels, entries_in_all=_ENTRIES_TO_PREDICT)


def _cliques(group: Fixed, mask: Mask) -> list[Tensor]:
    """List a group's rows by their length, without what pads a constraint or is masked in one."""
    if isinstance(group, Table) or is_traced(group.nodes, mask):
        return [namespace(group.nodes, mask).asarray(group.nodes)]
    nodes = np.sort(
        np.where(np.append(mask, False)[group.nodes.clip(-1, len(mask))], group.nodes, -1), axis=1
    )
    lengths = (nodes >= 0).sum(1)
    return [nodes[lengths == length, -length:] for length in np.unique(lengths[lengths > 0])]
