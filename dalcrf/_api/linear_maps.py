"""A, Ψ and their adjoints on a whole graph, with the clique axis first."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dalcrf._data.environment import usual_settings
from dalcrf._data.graph import Graph
from dalcrf._data.shapes import Weights, cliques_first, cliques_last, public
from dalcrf._method import linear_maps
from dalcrf._method.problem import Cliques
from dalcrf._method.regulariser import as_ties, tie
from dalcrf._planning.blocks import features_in_blocks
from dalcrf._planning.task import Group, cliques_of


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
    return cliques_first(linear_maps.consistency(cliques, nodes, _tables(edge_tables, cliques)))


@public("dalcrf.ops")
@usual_settings()
def consistency_adjoint(multipliers: Any, edges: Any, num_nodes: int) -> tuple[Array, Array]:
    """Apply Aᵀ to multipliers [edges, 2, K], giving node tables and edge tables."""
    multipliers = cliques_last(jnp.asarray(multipliers))
    nodes, cliques = _cliques(Graph(np.zeros((num_nodes, 0)), edges), multipliers.shape[1])
    multipliers = jnp.where(cliques.weight > 0, multipliers, 0)
    received = linear_maps.send_to_nodes(
        cliques, multipliers, jnp.zeros((num_nodes, multipliers.shape[1]), multipliers.dtype)
    )
    on_nodes, on_edges = map(linear_maps.consistency_adjoint, (nodes, cliques), (received.T, multipliers))
    return cliques_first(on_nodes), cliques_first(on_edges)


@public("dalcrf.ops")
@usual_settings()
def moments(
    graph: Graph, node_tables: Any, edge_tables: Any, *, pairwise: str | Sequence[str] = "full"
) -> Weights:
    """Apply Ψ: sum features ⊗ tables over the live cliques of each type, giving the shapes of the weights."""
    nodes, edges = _cliques(graph, jnp.asarray(node_tables).shape[-1], pairwise)
    return linear_maps.moments(nodes, _tables(node_tables, nodes)), linear_maps.moments(
        edges, _tables(edge_tables, edges)
    )


@public("dalcrf.ops")
@usual_settings()
def moments_adjoint(
    graph: Graph, weights: Any, *, pairwise: str | Sequence[str] = "full"
) -> tuple[Array, Array]:
    """Apply Ψᵀ to (node weights, edge weights), giving scores without offsets. Masked cliques get 0."""
    nodes, edges = map(jnp.asarray, weights)
    on_nodes, on_edges = _cliques(graph, nodes.shape[-1], pairwise)
    scores = (
        linear_maps.moments_adjoint(on_nodes, nodes),
        linear_maps.moments_adjoint(on_edges, tie(edges, on_edges.ties)),
    )
    return cliques_first(scores[0]), cliques_first(scores[1])


def _tables(given: Any, cliques: Cliques) -> Array:
    """Check that there is a table for each clique, and put the clique axis last."""
    import chex  # It takes 0.1 s to load, which a program that only solves need not spend.

    tables = jnp.asarray(given)
    chex.assert_shape(tables, (len(cliques.weight), *cliques.features.table), exception_type=ValueError)
    return cliques_last(tables)


def _cliques(graph: Graph, labels: int, pairwise: str | Sequence[str] = "full") -> list[Cliques]:
    """View a graph's nodes and edges as one block, with weights of 0 and 1, and only what A and Ψ read."""

    def block(group: Group) -> Cliques:
        live = jnp.asarray(group.weight > 0)
        features = jax.tree.map(
            lambda array: jnp.asarray(array)[0],
            features_in_blocks(group, lambda rows: cliques_last(rows)[None]),
        )
        if (pieces := features.pieces) is not None:
            features = features.replace(
                pieces=pieces.replace(values=jnp.where(live[features.owners], pieces.values, 0))
            )
        return Cliques._assemble(
            weight=live,
            features=features.replace(values=jnp.where(live, features.values, 0)),
            ties=group.ties,
            ends=jnp.asarray(group.nodes).T.clip(0) if len(group.table) > 1 else None,
        )

    ties = as_ties(pairwise, graph.edge_features.shape[1])
    return [*map(block, cliques_of(graph, graph.node_mask.astype(np.float32), labels, ties)[:2])]
