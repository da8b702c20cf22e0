"""The two linear maps of the problem, and their adjoints.

A says how far the table of each edge or factor disagrees with its nodes. Ψ sums features ⊗ tables into the
shape of the weights. Whatever lives at the ends of cliques, such as Aμ and ξ, is [ends, K, cliques].
"""

from collections.abc import Callable

import jax.numpy as jnp

from dalcrf._data.arrays import AtEnds, EdgeTables, NodeRows, PerClique, Tables, Tensor, divide
from dalcrf._kernels.tables import add_at_ends, at_ends, edge_marginals, spread
from dalcrf._method.problem import Cliques
from dalcrf._method.regulariser import tie


def consistency(edges: Cliques, nodes: NodeRows, tables: EdgeTables) -> AtEnds:
    """Apply A: each edge's row sums and column sums, less its nodes' tables. Masked edges give 0."""
    marginals = edge_marginals(tables, nodes.shape[1])
    return jnp.where(edges.weight > 0, mismatch(marginals, at_ends(nodes, edges.ends)), 0)


def mismatch(marginals: AtEnds, nodes: AtEnds, mirror: Callable[[AtEnds], AtEnds] = lambda x: x) -> AtEnds:
    """Join the two halves of Aμ, for callers that hold them already, in an entropy's own coordinates."""
    return mirror(marginals) - mirror(nodes)


def send_to_nodes(edges: Cliques, multipliers: AtEnds, received: NodeRows) -> NodeRows:
    """Add each end's multipliers, times its edge's weight, to what its node has `received`."""
    return add_at_ends(received, edges.ends, multipliers * edges.weight)


def consistency_adjoint(cliques: Cliques, multipliers: Tables) -> Tables:
    """Apply Aᵀ, per unit of clique weight, to edges' own multipliers or to their sums at the nodes."""
    if cliques.ends is not None:
        return spread(multipliers, cliques.features.table)
    return multipliers * divide(-1.0, cliques.weight)


def moments(cliques: Cliques, tables: Tables, shares: PerClique | float = 1.0) -> Tensor:
    """Apply Ψ: Σ a x ⊗ table per type, projected onto the ties. Each table may count by a share only."""
    return tie(cliques.features.outer_sum(tables, cliques.weight * shares), cliques.ties)


def moments_adjoint(cliques: Cliques, weights: Tensor) -> Tables:
    """Apply Ψᵀ, per unit of clique weight, to weights that satisfy their ties."""
    return cliques.features.times(weights)


def moment_errors(cliques: Cliques, tables: Tables) -> Tensor:
    """Return Ψ(μ - y), which is -λw at the optimum."""
    return moments(cliques, tables - cliques.truth())
