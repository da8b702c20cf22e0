"""IDAL as Hu and Obozinski (2018) state it: one random clique a step."""

import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from dalcrf._data.shapes import (
    Count,
    EdgeRows,
    EndRows,
    Flag,
    NodeRows,
    PerClique,
    Pytree,
    Scalar,
    Tables,
    Weights,
    cliques_first,
    cliques_last,
    divide,
    public,
    static,
)
from dalcrf._kernels.features import Features
from dalcrf._kernels.platforms import put, take
from dalcrf._kernels.tables import edge_marginals
from dalcrf._method.entropy import Entropy
from dalcrf._method.lagrangian import Objective, augmented_dual_gradient, multiplier_step, sdca_step
from dalcrf._method.linear_maps import consistency, send_to_nodes
from dalcrf._method.problem import Cliques, Problem, State
from dalcrf._method.regulariser import tie

Tree = TypeVar("Tree")


class _Data(NamedTuple):
    """What the inner loop only reads, with a row per clique. `incident` is the weight of a node's edges."""

    nodes: Cliques
    edges: Cliques
    incident: PerClique
    multipliers: EndRows


class _Iterate(NamedTuple):
    """What it writes. `received` sums ξ + marginals/ρ over a node's edges, so that no step visits them."""

    nodes: NodeRows
    edges: EdgeRows
    received: NodeRows
    weights: Weights


class _Visit(NamedTuple):
    """What one step needs of that."""

    node_table: Tables
    node_gradient: Tables
    edge_table: Tables
    edge_gradient: Tables


@public()
class ScalarIDAL(Pytree):
    """The paper's solver, for study and comparison. `IDAL` reaches the same optimum much sooner.

    Each inner step draws one clique, takes a proximal gradient step on D_ρ, and updates w. Its cost does
    not grow with the graph.

    Attributes:
        penalty: ρ. Smaller values enforce consistency harder.
        passes: Epochs of inner steps per multiplier step. The paper uses ½ to 2.
    """

    penalty: Scalar | float = 1.0
    passes: float = static(default=1, kw_only=True)

    def init(self, objective: Objective, state: State) -> State:
        """Set w = w(μ)."""
        return state.replace(weights=objective.weights(state.nodes, state.edges))

    def step(self, objective: Objective, state: State, key: Array) -> State:
        """Run the inner loop, then ξ ← ξ + Aμ/ρ."""
        state = self.ascend(objective, state, key)
        violation = objective.consistency(state.nodes, state.edges)
        return state.replace(multipliers=multiplier_step(state.multipliers, violation, 1 / self.penalty))

    def change(
        self,
        entropy: Entropy,
        table: Array,
        scores: Array,
        degrees: Array,
        curvature: Array,
        coupling: PerClique,
    ) -> Array:
        """Return what one step adds to a table, [K, 1] or [K, K, 1]. Override it to try another inner step.

        Args:
            entropy: h.
            table: The clique's μ.
            scores: The gradient of D_ρ in this table, less that of h.
            degrees: As the entropy takes them.
            curvature: ‖x‖²/λ, the curvature that the step meets through the weights.
            coupling: The most that ‖Ad‖²/‖d‖² can be: a node's degree, or 2K for an edge.
        """
        return sdca_step(entropy, table, scores, curvature + coupling / self.penalty, degrees).change

    def ascend(self, objective: Objective, state: State, key: Array) -> State:
        """Run the inner loop alone: SDCA steps on D_ρ, with ξ fixed."""
        nodes, edges = objective._block()
        penalty_weight = 1 / self.penalty
        cliques = len(state.nodes) + len(state.edges)
        draws = jax.random.randint(key, (math.ceil(self.passes * cliques) + 1,), 0, cliques)
        incident = jnp.zeros_like(nodes.weight).at[edges.ends].add(edges.weight)
        data = _Data(
            jax.tree.map(cliques_first, nodes),
            jax.tree.map(cliques_first, edges),
            incident,
            state.multipliers,
        )

        def turn(index: Count, carry: tuple[_Iterate, _Visit]) -> tuple[_Iterate, _Visit]:
            # Reading a big array and writing it in one turn of a loop makes XLA copy it, so each turn reads
            # for the next one, after its own writes.
            iterate = _write(self, objective._problem, data, draws[index], *carry)
            return iterate, _read(data, draws[index + 1], iterate, penalty_weight)

        marginals = edge_marginals(cliques_last(state.edges))
        prices = multiplier_step(cliques_last(state.multipliers), marginals, penalty_weight)
        received = send_to_nodes(edges, prices, jnp.zeros_like(state.nodes))
        start = _Iterate(state.nodes, state.edges, received, state.weights)
        end, _ = lax.fori_loop(0, len(draws) - 1, turn, (start, _read(data, draws[0], start, penalty_weight)))
        return self.init(objective, state.replace(nodes=end.nodes, edges=end.edges))


def _drawn(data: _Data, draw: Count) -> tuple[Flag, Count, Count]:
    """Say whether a draw is a node. Also give a node and an edge, of which one is the drawn clique."""
    nodes = len(data.incident)
    return draw < nodes, jnp.minimum(draw, nodes - 1), jnp.maximum(draw - nodes, 0)


def _one(rows: Tree, index: Count) -> Tree:
    """Take one clique's row of each array, as a block of one."""
    return jax.tree.map(lambda row: row[..., None], take(rows, index))


def _read(data: _Data, draw: Count, iterate: _Iterate, penalty_weight: Scalar) -> _Visit:
    """Look up the drawn table, and its gradient."""
    _, s, e = _drawn(data, draw)
    node, incident, node_table, received = _one(
        (data.nodes, data.incident, iterate.nodes, iterate.received), s
    )
    edge, multipliers, edge_table = _one((data.edges, data.multipliers, iterate.edges), e)
    violation = consistency(edge, iterate.nodes, edge_table)
    weights = iterate.weights
    return _Visit(
        node_table,
        augmented_dual_gradient(node, weights[0], received, -incident * node_table, penalty_weight),
        edge_table,
        augmented_dual_gradient(edge, tie(weights[1], edge.ties), multipliers, violation, penalty_weight),
    )


def _write(
    solver: ScalarIDAL, problem: Problem, data: _Data, draw: Count, iterate: _Iterate, visit: _Visit
) -> _Iterate:
    """Step on the drawn clique, and update the running sums."""
    is_node, s, e = _drawn(data, draw)
    node, incident = _one((data.nodes, data.incident), s)
    edge = _one(data.edges, e)

    def change(clique: Cliques, table: Tables, gradient: Tables, coupling: PerClique) -> Tables:
        through_weights = clique.weight * (_whole(clique).values ** 2).sum(0) / problem.regulariser.strength
        return solver.change(problem.entropy, table, gradient, clique.degrees, through_weights, coupling)

    node_change, edge_change = lax.cond(
        is_node,
        lambda: (change(node, *visit[:2], divide(incident, node.weight)), jnp.zeros_like(visit.edge_table)),
        lambda: (jnp.zeros_like(visit.node_table), change(edge, *visit[2:], 2 * len(visit.node_table))),
    )
    received = iterate.received
    # Slices, since XLA hands a scatter into a big array to its thread pool.
    for end, shift in zip(
        edge.ends, edge_marginals(edge_change) * (edge.weight / solver.penalty), strict=True
    ):
        received = put(received, end[0], take(received, end[0]) + shift[:, 0])
    return _Iterate(
        put(iterate.nodes, s, (visit.node_table + node_change)[..., 0]),
        put(iterate.edges, e, (visit.edge_table + edge_change)[..., 0]),
        received,
        (
            _whole(node).add_outer(
                iterate.weights[0], node_change * (-node.weight / problem.regulariser.strength)
            ),
            _whole(edge).add_outer(
                iterate.weights[1], edge_change * (-edge.weight / problem.regulariser.strength)
            ),
        ),
    )


def _whole(clique: Cliques) -> Features:
    assert isinstance(clique.features, Features)
    return clique.features
