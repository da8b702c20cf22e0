"""The method's own pieces, as pure functions for `jit`, `vmap` and `grad`.

Node tables are [nodes, K], edge tables [edges, K, K] and multipliers [edges, 2, K]. The conjugates f* and f
are an entropy's `value` and `conjugate`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dalcrf._api.checked_graph import training_set
from dalcrf._api.checks import Checks
from dalcrf._api.learning_task import learning_task
from dalcrf._api.linear_maps import consistency, consistency_adjoint, moments, moments_adjoint
from dalcrf._data.environment import usual_settings
from dalcrf._data.graph import Graph
from dalcrf._data.shapes import Flag, as_floats, cliques_first
from dalcrf._kernels.maxima import project
from dalcrf._method.certificate import Certificate, certify
from dalcrf._method.entropies import Gini
from dalcrf._method.entropy import Entropy
from dalcrf._method.lagrangian import Objective
from dalcrf._method.problem import Problem, State
from dalcrf._planning.blocks import Layout, in_blocks
from dalcrf._runtime.derivatives import diagnostic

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
def project_simplex(points: Any) -> Array:
    """Project along the last axis onto the probability simplex, without sorting. Entries may be -inf.

    Example:
        >>> project_simplex([0.75, 0.25, -1.0]).tolist()
        [0.75, 0.25, 0.0]
    """
    points = jnp.asarray(as_floats(points, "points"))
    return project(points.reshape(-1, points.shape[-1]).T).T.reshape(points.shape)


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


def _as_block(
    graph: Graph,
    labels: Any,
    *tables: Any,
    regularization: Any = 1.0,
    entropy: Entropy = Gini(1.0),
    pairwise: str | Sequence[str] = "full",
    sample_weight: Any = None,
    margin: Any = 0.0,
) -> tuple[Problem, State, Flag]:
    nodes, edges, multipliers = (as_floats(array, "tables") for array in tables)
    count = nodes.shape[-1]
    checks = Checks()
    wanted = (graph.num_nodes, count), (graph.num_edges, count, count), (graph.num_edges, 2, count)
    if (given := (nodes.shape, edges.shape, multipliers.shape)) != wanted:
        raise ValueError(f"The node tables, edge tables and multipliers have shapes {given}, not {wanted}.")
    data = training_set(checks, graph, labels, count, sample_weight)
    task = learning_task(
        checks, data, regularization=regularization, entropy=entropy, pairwise=pairwise, margin=margin
    )
    layout = Layout.whole(task)
    state = layout.partition(State(nodes, edges, multipliers, None))
    return *jax.tree.map(jnp.asarray, (in_blocks(task), state)), checks.valid
