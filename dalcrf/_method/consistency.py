"""A, which says how far the table of each edge or factor disagrees with its nodes, and its adjoint.

Whatever lives at their ends, such as Aμ and ξ, is [n, K, cliques]: first ends, then second ends, and so on.
"""

from collections.abc import Callable

import jax.numpy as jnp

from dalcrf._data.shapes import AtEnds, EdgeTables, NodeRows, Tables
from dalcrf._kernels.edge_tables import line_sums, spread
from dalcrf._kernels.ends import add_at_ends, at_ends
from dalcrf._kernels.tables import divide
from dalcrf._method.problem import Cliques, Edges


def consistency(edges: Edges, nodes: NodeRows, tables: EdgeTables) -> AtEnds:
    """Apply A: each edge's row sums and column sums, less its nodes' tables. Masked edges give 0."""
    marginals = edge_marginals(tables, nodes.shape[1])
    return jnp.where(edges.weight > 0, mismatch(marginals, at_ends(nodes, edges.ends)), 0)


def edge_marginals(tables: EdgeTables, labels: int | None = None) -> AtEnds:
    """Take the row sums and the column sums: the edges' half of A."""
    return line_sums(tables, labels=labels)[0]


def mismatch(marginals: AtEnds, nodes: AtEnds, mirror: Callable[[AtEnds], AtEnds] = lambda x: x) -> AtEnds:
    """Join the two halves of Aμ, for callers that hold them already, in an entropy's own coordinates."""
    return mirror(marginals) - mirror(nodes)


def send_to_nodes(edges: Edges, multipliers: AtEnds, received: NodeRows) -> NodeRows:
    """Add each end's multipliers, times its edge's weight, to what its node has `received`."""
    return add_at_ends(received, edges.ends, multipliers * edges.weight)


def consistency_adjoint(cliques: Cliques, multipliers: Tables) -> Tables:
    """Apply Aᵀ, per unit of clique weight, to edges' own multipliers or to their sums at the nodes."""
    if isinstance(cliques, Edges):
        return spread(multipliers, cliques.features.table)
    return multipliers * divide(-1.0, cliques.weight)
