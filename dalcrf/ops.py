"""The method's own pieces, as pure functions for `jit`, `vmap` and `grad`.

Node tables are [nodes, K], edge tables [edges, K, K] and multipliers [edges, 2, K]. The conjugates f* and f
are an entropy's `value` and `conjugate`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from dalcrf._api.checks import Checks, with_defaults, zero_unless
from dalcrf._api.fit import fit
from dalcrf._api.learning_task import checked_cliques, learning_task, training_set
from dalcrf._api.predict import features_of, weigh_features
from dalcrf._data.arrays import Flag, Weights, as_array, as_floats, cliques_first, cliques_last, float_type
from dalcrf._data.edges import as_edges
from dalcrf._data.environment import usual_settings
from dalcrf._data.graph import Graph
from dalcrf._data.segments import at_nodes
from dalcrf._kernels.maxima import project
from dalcrf._method.certificate import Certificate, certify
from dalcrf._method.lagrangian import Objective
from dalcrf._method.problem import Problem, State
from dalcrf._method.regulariser import tie
from dalcrf._planning.blocks import Layout, in_blocks
from dalcrf._planning.task import Group
from dalcrf._runtime.derivatives import diagnostic
from dalcrf._runtime.engine import backend_for

__all__ = [
    "Certificate",
    "Objective",
    "State",
    "augmented_dual",
    "certificate",
    "consistency",
    "consistency_adjoint",
    "moments",
    "moments_adjoint",
    "project_simplex",
]


@usual_settings()
def consistency(node_tables: Any, edge_tables: Any, edges: Any) -> Float[Array, "edges 2 labels"]:
    """Apply A: each edge's row sums and column sums, less its two nodes' tables. Padding gives 0.

    Example:
        >>> consistency([[1.0, 0.0], [0.5, 0.5]], [[[0.25, 0.25], [0.25, 0.25]]], [[0, 1]]).tolist()
        [[[-0.5, 0.5], [0.0, 0.0]]]
    """
    nodes = jnp.asarray(node_tables)
    count, labels = nodes.shape
    edges = as_edges(edges, count)
    tables = _with_shape(edge_tables, len(edges), labels, labels)
    sums = jnp.stack([tables.sum(2), tables.sum(1)], 1)
    return jnp.where(edges[..., None] >= 0, sums - at_nodes(as_array(nodes), edges), 0)


@usual_settings()
def consistency_adjoint(multipliers: Any, edges: Any, num_nodes: int) -> tuple[Array, Array]:
    """Apply Aᵀ to multipliers [edges, 2, K], giving node tables and edge tables."""
    return _consistency_adjoint(jnp.asarray(multipliers), as_edges(edges, num_nodes), num_nodes)


@partial(jax.jit, static_argnums=2)
def _consistency_adjoint(multipliers: Array, edges: Array, num_nodes: int) -> tuple[Array, Array]:
    multipliers = jnp.where(edges[..., None] >= 0, multipliers, 0)
    on_nodes = jnp.zeros((num_nodes, multipliers.shape[2]), multipliers.dtype).at[edges].add(-multipliers)
    return on_nodes, multipliers[:, 0, :, None] + multipliers[:, 1, None]


@usual_settings()
def moments(
    graph: Graph, node_tables: Any, edge_tables: Any, *, pairwise: str | Sequence[str] = "full"
) -> Weights:
    """Apply Ψ: sum features ⊗ tables over the live cliques of each type, giving the shapes of the weights."""
    nodes = jnp.asarray(node_tables)
    return tuple(map(_moment, _groups(graph, nodes, pairwise), (nodes, jnp.asarray(edge_tables))))


@jax.jit
def _moment(group: Group, tables: Array) -> Array:
    tables = cliques_last(_with_shape(tables, len(group), *group.table))
    return tie(features_of(group).outer_sum(tables, group.weight), group.ties)


@usual_settings()
def moments_adjoint(
    graph: Graph, weights: Any, *, pairwise: str | Sequence[str] = "full"
) -> tuple[Array, Array]:
    """Apply Ψᵀ to (node weights, edge weights), giving scores without offsets. Masked cliques get 0."""
    node_weights, edge_weights = map(jnp.asarray, weights)
    nodes, edges, *_ = _groups(graph, node_weights, pairwise)
    return _scores(nodes, node_weights), _scores(edges, edge_weights)


@jax.jit
def _scores(group: Group, weights: Array) -> Array:
    return zero_unless(group.weight > 0, weigh_features(group, tie(weights, group.ties)))


def _groups(graph: Graph, like: Array, pairwise: Any) -> tuple[Group, ...]:
    """Return a graph's cliques with weights of 0 and 1, for arrays `like` one whose last axis is K."""
    weight = as_array(graph.node_mask).astype(float_type(like, graph.node_features, graph.edge_features))
    groups = checked_cliques(Checks(), graph.replace(node_offsets=None), weight, like.shape[-1], pairwise)
    return backend_for(groups, like).put(groups)


def _with_shape(tables: Any, *shape: int) -> Array:
    """Convert tables, and check that there is one of the right size for each clique."""
    import chex  # It takes 0.1 s to load, which a program that only solves need not spend.

    tables = jnp.asarray(tables)
    chex.assert_shape(tables, shape, exception_type=ValueError)
    return tables


@usual_settings()
def project_simplex(points: Any) -> Array:
    """Project along the last axis onto the probability simplex, without sorting. Entries may be -inf.

    Example:
        >>> project_simplex([0.75, 0.25, -1.0]).tolist()
        [0.75, 0.25, 0.0]
    """
    points = jnp.asarray(as_floats(points, "points"))
    return jax.jit(project)(points.reshape(-1, points.shape[-1]).T).T.reshape(points.shape)


@usual_settings()
def augmented_dual(
    graph: Graph,
    labels: Any,
    node_tables: Any,
    edge_tables: Any,
    multipliers: Any,
    *,
    penalty: Any = 1.0,
    **objective: Any,
) -> Array:
    """Evaluate D_ρ(μ, ξ) = D(μ) - ⟨ξ, Aμ⟩ - ‖Aμ‖²/2ρ, for tables in their simplices.

    `objective` takes `regularization`, `entropy`, `pairwise`, `sample_weight` and `margin`, as `fit` does.
    An edge's weight multiplies its terms in Aμ too.
    """
    problem, state, valid = _as_block(graph, labels, node_tables, edge_tables, multipliers, **objective)
    return _augmented_dual(problem, state, valid, penalty)


@jax.jit
def _augmented_dual(problem: Problem, state: State, valid: Flag, penalty: Any) -> Array:
    nodes, edges, multipliers = _rows(state)
    value = Objective(problem).augmented_dual(nodes, edges, multipliers, penalty)
    return jnp.where(valid, value, jnp.nan)


@usual_settings()
def certificate(
    graph: Graph,
    labels: Any,
    node_tables: Any,
    edge_tables: Any,
    multipliers: Any,
    *,
    weights: Any = None,
    **objective: Any,
) -> Certificate:
    """Bound the optimum from both sides, from any tables in their simplices and any multipliers.

    `weights` are the (node, edge) weights whose objective `primal` bounds. The default is -Ψ(μ - y)/λ.
    `objective` is as in `augmented_dual`.
    """
    problem, state, valid = _as_block(graph, labels, node_tables, edge_tables, multipliers, **objective)
    return _certificate(problem, state.replace(weights=weights), valid)


@jax.jit
def _certificate(problem: Problem, state: State, valid: Flag) -> Certificate:
    inputs = problem, state
    problem, state = jax.lax.stop_gradient(inputs)
    weights = state.weights or Objective(problem).weights(*_rows(state)[:2])
    bounds = certify(problem, state.replace(weights=tuple(weights))).certificate
    return diagnostic(jax.tree.map(lambda bound: jnp.where(valid, bound, jnp.nan), bounds), inputs)


def _rows(state: State) -> list[Array]:
    return [cliques_first(blocks[0]) for blocks in (state.nodes, state.edges, state.multipliers)]


def _as_block(graph: Graph, labels: Any, *tables: Any, **objective: Any) -> tuple[Problem, State, Flag]:
    """Check the arguments, and return the problem and the state as one block, and whether they are valid."""
    nodes, edges, multipliers = (as_floats(array, "tables") for array in tables)
    count = nodes.shape[-1]
    wanted = (graph.num_nodes, count), (graph.num_edges, count, count), (graph.num_edges, 2, count)
    given = nodes.shape, edges.shape, multipliers.shape
    if given != wanted:
        raise ValueError(f"The node tables, edge tables and multipliers have shapes {given}, not {wanted}.")
    options = with_defaults(fit, graph, labels, num_labels=count, l1=0.0, **objective)
    checks = Checks()
    task = learning_task(checks, training_set(checks, options), options)
    state = Layout.whole(task).partition(State(nodes, edges, multipliers, None))
    return *backend_for(task, state).put((in_blocks(task), state)), checks.valid
