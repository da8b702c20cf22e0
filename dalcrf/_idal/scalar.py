"""IDAL as Hu and Obozinski (2018) state it: one random clique a step."""

import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from dalcrf._data.arrays import (
    Count,
    EdgeRows,
    NodeRows,
    PerClique,
    Scalar,
    Tables,
    Tensor,
    Weights,
    cliques_first,
    cliques_last,
    divide,
)
from dalcrf._data.pytree import Pytree, public, static
from dalcrf._kernels.features import Features
from dalcrf._kernels.sweeps import Block, put, take
from dalcrf._kernels.tables import edge_marginals
from dalcrf._method.entropy import Entropy
from dalcrf._method.lagrangian import Objective, augmented_dual_gradient, multiplier_step, sdca_step
from dalcrf._method.linear_maps import consistency, send_to_nodes
from dalcrf._method.problem import Cliques, State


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
        cliques = len(state.nodes) + len(state.edges)
        draws = jax.random.randint(key, (math.ceil(self.passes * cliques) + 1,), 0, cliques)
        end = _inner_loop(self, objective, state, draws)
        return self.init(objective, state.replace(nodes=end.nodes, edges=end.edges))


class _InnerState(NamedTuple):
    """What the inner loop writes. `received` sums ξ + marginals/ρ over each node's edges, to save visits."""

    nodes: NodeRows
    edges: EdgeRows
    received: NodeRows
    weights: Weights


class _Reading(NamedTuple):
    """What a step needs to know of its clique: μ, and the gradient of D_ρ less that of h."""

    table: Tables
    gradient: Tables


def _inner_loop(solver: ScalarIDAL, objective: Objective, state: State, draws: Array) -> _InnerState:
    """Step on each drawn clique but the last, which is only read. The nodes are numbered before the edges.

    Every turn reads and writes one node and one edge. Only the one that was drawn changes.
    """
    problem = objective._problem
    nodes, edges = objective._block()
    count, labels = state.nodes.shape
    regularization = problem.regulariser.strength
    penalty_weight = 1 / solver.penalty
    incident = jnp.zeros_like(nodes.weight).at[edges.ends].add(edges.weight)
    node_rows, edge_rows = jax.tree.map(cliques_first, (nodes, edges))

    def drawn(turn: Count) -> tuple[Count, Count]:
        return draws[turn].clip(max=count - 1), (draws[turn] - count).clip(0)

    def read(turn: Count, now: _InnerState) -> tuple[_Reading, _Reading]:
        s, e = drawn(turn)
        node, degree, node_table, received = _one((node_rows, incident, now.nodes, now.received), s)
        edge, multipliers, edge_table = _one((edge_rows, state.multipliers, now.edges), e)
        node_weights, edge_weights = problem.tied(now.weights)
        violation = consistency(edge, now.nodes, edge_table)
        on_node = augmented_dual_gradient(node, node_weights, received, -degree * node_table, penalty_weight)
        on_edge = augmented_dual_gradient(edge, edge_weights, multipliers, violation, penalty_weight)
        return _Reading(node_table, on_node), _Reading(edge_table, on_edge)

    def change(clique: Cliques, reading: _Reading, coupling: PerClique) -> Tables:
        through_weights = clique.weight * (_features(clique).values ** 2).sum(0) / regularization
        return solver.change(problem.entropy, *reading, clique.degrees, through_weights, coupling)

    def moved(weights: Tensor, clique: Cliques, change: Tables) -> Tensor:
        return _features(clique).add_outer(weights, change * (-clique.weight / regularization))

    def step(turn: Count, carry: tuple) -> tuple:
        now, (at_node, at_edge) = carry
        s, e = drawn(turn)
        node, degree = _one((node_rows, incident), s)
        edge = _one(edge_rows, e)
        node_change, edge_change = lax.cond(
            draws[turn] < count,
            lambda: (change(node, at_node, divide(degree, node.weight)), jnp.zeros_like(at_edge.table)),
            lambda: (jnp.zeros_like(at_node.table), change(edge, at_edge, 2 * labels)),
        )
        received = now.received
        shifts = edge_marginals(edge_change) * (edge.weight / solver.penalty)
        # These are slices, since XLA hands a scatter into a big array to its thread pool.
        for (end,), shift in zip(edge.ends, shifts, strict=True):
            received = put(received, end, take(received, end) + shift[:, 0])
        now = _InnerState(
            nodes=put(now.nodes, s, (at_node.table + node_change)[..., 0]),
            edges=put(now.edges, e, (at_edge.table + edge_change)[..., 0]),
            received=received,
            weights=tuple(map(moved, now.weights, (node, edge), (node_change, edge_change))),
        )
        # Reading a big array and writing it in one turn of a loop makes XLA copy it, so each turn reads for
        # the next one, after its own writes.
        return now, read(turn + 1, now)

    marginals = edge_marginals(cliques_last(state.edges))
    prices = multiplier_step(cliques_last(state.multipliers), marginals, penalty_weight)
    received = send_to_nodes(edges, prices, jnp.zeros_like(state.nodes))
    start = _InnerState(state.nodes, state.edges, received, state.weights)
    return lax.fori_loop(0, len(draws) - 1, step, (start, read(0, start)))[0]


def _one(rows: Block, index: Count) -> Block:
    """Take one clique's row of each array, as a block of one."""
    return jax.tree.map(lambda row: row[..., None], take(rows, index))


def _features(clique: Cliques) -> Features:
    return cast(Features, clique.features)
