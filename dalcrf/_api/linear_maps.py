"""A, Ψ and their adjoints on a whole graph, with the clique axis first."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from dalcrf._data.graph import Graph, as_edges
from dalcrf._data.public import public
from dalcrf._kernels.tables import cliques_first, cliques_last
from dalcrf._method.consistency import add_at_ends, at_ends, edge_marginals, spread
from dalcrf._method.moments import Features, as_ties
from dalcrf._method.problem import Weights
from dalcrf._method.task import as_features, edge_weight


@public("dalcrf.ops")
def consistency(node_tables: Any, edge_tables: Any, edges: Any) -> Float[Array, "edges 2 labels"]:
    """Apply A: each edge's row sums and column sums, less its two nodes' tables. Padding gives 0.

    Example:
        >>> consistency([[1.0, 0.0], [0.5, 0.5]], [[[0.25, 0.25], [0.25, 0.25]]], [[0, 1]]).tolist()
        [[[-0.5, 0.5], [0.0, 0.0]]]
    """
    nodes = jnp.asarray(node_tables)
    ends = jnp.asarray(as_edges(edges, len(nodes))).T
    mismatch = edge_marginals(cliques_last(jnp.asarray(edge_tables))) - at_ends(nodes, ends.clip(0))
    return cliques_first(jnp.where(ends[0] >= 0, mismatch, 0))


@public("dalcrf.ops")
def consistency_adjoint(multipliers: Any, edges: Any, num_nodes: int) -> tuple[Array, Array]:
    """Apply Aᵀ to multipliers [edges, 2, K], giving node tables and edge tables."""
    ends = jnp.asarray(as_edges(edges, num_nodes)).T
    prices = jnp.where(ends[0] >= 0, cliques_last(jnp.asarray(multipliers)), 0)
    nodes = add_at_ends(jnp.zeros((num_nodes, prices.shape[1]), prices.dtype), ends.clip(0), -prices)
    return nodes, cliques_first(spread(prices))


@public("dalcrf.ops")
def moments(
    graph: Graph, node_tables: Any, edge_tables: Any, *, pairwise: str | Sequence[str] = "full"
) -> Weights:
    """Apply Ψ: sum features ⊗ tables over the live cliques of each type, giving the shapes of the weights."""
    nodes, edges = cliques_last(jnp.asarray(node_tables)), cliques_last(jnp.asarray(edge_tables))
    on_nodes, on_edges = _features(graph, len(nodes), pairwise)
    return on_nodes.moments(nodes), on_edges.moments(edges)


@public("dalcrf.ops")
def moments_adjoint(
    graph: Graph, weights: Any, *, pairwise: str | Sequence[str] = "full"
) -> tuple[Array, Array]:
    """Apply Ψᵀ to (node weights, edge weights), giving scores without offsets. Masked cliques get 0."""
    nodes, edges = map(jnp.asarray, weights)
    on_nodes, on_edges = _features(graph, nodes.shape[-1], pairwise)
    return cliques_first(on_nodes.scores(nodes)), cliques_first(on_edges.scores(on_edges.tie(edges)))


def _features(graph: Graph, labels: int, pairwise: str | Sequence[str]) -> tuple[Features, Features]:
    def side(rows: Any, types: Any, count: int, live: Any, table: tuple[int, ...], ties: Any) -> Features:
        features = as_features(
            rows, types, (count, rows.shape[1], *table), ties, move=lambda a: jnp.asarray(a).T
        )
        return features.replace(values=jnp.where(live, features.values, 0))

    ties = as_ties(pairwise, graph.edge_features.shape[1])
    live = edge_weight(graph.edges, graph.node_mask.astype(float)) > 0
    return (
        side(
            graph.node_features, graph.node_types, graph.num_node_types, graph.node_mask, (labels,), ("full",)
        ),
        side(graph.edge_features, graph.edge_types, graph.num_edge_types, live, (labels, labels), ties),
    )
