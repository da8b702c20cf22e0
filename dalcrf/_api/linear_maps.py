"""A, Ψ and their adjoints on a whole graph, with the clique axis first."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dalcrf._data.entry import usual_settings
from dalcrf._data.graph import Graph, edge_weight
from dalcrf._data.public import public
from dalcrf._data.shapes import Weights
from dalcrf._data.sparse import Rows
from dalcrf._kernels.features import Features
from dalcrf._kernels.tables import cliques_first, cliques_last
from dalcrf._method import consistency as constraint
from dalcrf._method import moments as psi
from dalcrf._method.problem import Edges, Nodes
from dalcrf._method.ties import as_ties, tie


@public("dalcrf.ops")
@usual_settings()
def consistency(node_tables: Any, edge_tables: Any, edges: Any) -> Float[Array, "edges 2 labels"]:
    """Apply A: each edge's row sums and column sums, less its two nodes' tables. Padding gives 0.

    Example:
        >>> consistency([[1.0, 0.0], [0.5, 0.5]], [[[0.25, 0.25], [0.25, 0.25]]], [[0, 1]]).tolist()
        [[[-0.5, 0.5], [0.0, 0.0]]]
    """
    nodes = jnp.asarray(node_tables)
    _, cliques = _cliques(Graph(np.zeros((len(nodes), 0)), edges), nodes.shape[1])
    return cliques_first(constraint.consistency(cliques, nodes, _tables(edge_tables, cliques)))


@public("dalcrf.ops")
@usual_settings()
def consistency_adjoint(multipliers: Any, edges: Any, num_nodes: int) -> tuple[Array, Array]:
    """Apply Aᵀ to multipliers [edges, 2, K], giving node tables and edge tables."""
    multipliers = cliques_last(jnp.asarray(multipliers))
    nodes, cliques = _cliques(Graph(np.zeros((num_nodes, 0)), edges), multipliers.shape[1])
    multipliers = jnp.where(cliques.weight > 0, multipliers, 0)
    received = constraint.send_to_nodes(
        cliques, multipliers, jnp.zeros((num_nodes, multipliers.shape[1]), multipliers.dtype)
    )
    on_nodes, on_edges = map(constraint.consistency_adjoint, (nodes, cliques), (received.T, multipliers))
    return cliques_first(on_nodes), cliques_first(on_edges)


@public("dalcrf.ops")
@usual_settings()
def moments(
    graph: Graph, node_tables: Any, edge_tables: Any, *, pairwise: str | Sequence[str] = "full"
) -> Weights:
    """Apply Ψ: sum features ⊗ tables over the live cliques of each type, giving the shapes of the weights."""
    nodes, edges = _cliques(graph, jnp.asarray(node_tables).shape[-1], pairwise)
    return psi.moments(nodes, _tables(node_tables, nodes)), psi.moments(edges, _tables(edge_tables, edges))


@public("dalcrf.ops")
@usual_settings()
def moments_adjoint(
    graph: Graph, weights: Any, *, pairwise: str | Sequence[str] = "full"
) -> tuple[Array, Array]:
    """Apply Ψᵀ to (node weights, edge weights), giving scores without offsets. Masked cliques get 0."""
    nodes, edges = map(jnp.asarray, weights)
    on_nodes, on_edges = _cliques(graph, nodes.shape[-1], pairwise)
    scores = psi.moments_adjoint(on_nodes, nodes), psi.moments_adjoint(on_edges, tie(edges, on_edges.ties))
    return cliques_first(scores[0]), cliques_first(scores[1])


def _tables(given: Any, cliques: Nodes | Edges) -> Array:
    """Check that there is a table for each clique, and put the clique axis last."""
    import chex  # It takes 0.1 s to load, which a program that only solves need not spend.

    tables = jnp.asarray(given)
    chex.assert_shape(tables, (len(cliques.weight), *cliques.features.table), exception_type=ValueError)
    return cliques_last(tables)


def _cliques(graph: Graph, labels: int, pairwise: str | Sequence[str] = "full") -> tuple[Nodes, Edges]:
    """View a graph as one block, with weights of 0 and 1, and only the fields that A and Ψ read."""

    def features(rows: Rows, types: Array, live: Array, count: int, *table: int) -> Features:
        blocked = Features.partitioned(
            rows, types, (count, rows.shape[1], *table), lambda x: cliques_last(x)[None]
        )
        own = jax.tree.map(lambda x: jnp.asarray(x)[0], blocked)
        if own.pieces is not None:
            own = own.replace(
                pieces=own.pieces.replace(
                    values=jnp.where(jnp.asarray(live)[own.owners], own.pieces.values, 0)
                )
            )
        return own.replace(values=jnp.where(live, own.values, 0))

    mask = graph.node_mask
    ties = as_ties(pairwise, graph.edge_features.shape[1])
    live = edge_weight(graph.edges, mask.astype(np.float32)) > 0
    on_nodes = features(graph.node_features, graph.node_types, mask, graph.num_node_types, labels)
    on_edges = features(graph.edge_features, graph.edge_types, live, graph.num_edge_types, labels, labels)
    return (
        Nodes._assemble(weight=jnp.asarray(mask), features=on_nodes, ties=("full",)),
        Edges._assemble(
            weight=jnp.asarray(live), features=on_edges, ties=ties, ends=jnp.asarray(graph.edges).T.clip(0)
        ),
    )
