"""IDAL as Hu and Obozinski (2018) state it: one random clique a step."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dalcrf._data.public import public
from dalcrf._data.pytree import Pytree, static
from dalcrf._kernels.tables import cliques_first, cliques_last, divide
from dalcrf._method.consistency import add_at_ends, at_ends, edge_marginals, spread
from dalcrf._method.entropy import Entropy
from dalcrf._method.objective import Objective
from dalcrf._method.problem import State, put, take


@public()
class ScalarIDAL(Pytree):
    """The paper's solver, for study and comparison. `IDAL` reaches the same optimum much sooner.

    Each inner step draws one clique, takes a proximal gradient step on D_ρ, and updates w. Its cost does
    not grow with the graph.

    Attributes:
        penalty: ρ. Smaller values enforce consistency harder.
        passes: Epochs of inner steps per multiplier step. The paper uses ½ to 2.
    """

    penalty: Any = 1.0
    passes: float = static(default=1, kw_only=True)

    def init(self, objective: Objective, state: State) -> State:
        """Set w = w(μ)."""
        return state.replace(weights=objective.weights(state.nodes, state.edges))

    def step(self, objective: Objective, state: State, key: Array) -> State:
        """Run the inner loop, then ξ ← ξ + Aμ/ρ."""
        state = self.ascend(objective, state, key)
        mismatch = objective.consistency(state.nodes, state.edges)
        return state.replace(multipliers=state.multipliers + mismatch / self.penalty)

    def change(
        self, entropy: Entropy, table: Array, scores: Array, degrees: Array, crowding: Array, coupling: Any
    ) -> Array:
        """Return what one step adds to a table, [K, 1] or [K, K, 1]. Override it to try another inner step.

        Args:
            entropy: h.
            table: The clique's μ.
            scores: The gradient of D_ρ in this table, less that of h.
            degrees: As the entropy takes them.
            crowding: ‖x‖²/λ, the curvature that the step meets through the weights.
            coupling: The most that ‖Ad‖²/‖d‖² can be: a node's degree, or 2K for an edge.
        """
        return entropy._step(table, scores, crowding + coupling / self.penalty, degrees).change

    def ascend(self, objective: Objective, state: State, key: Array) -> State:
        """Run the inner loop alone: SDCA steps on D_ρ, with ξ fixed."""
        problem, (num_nodes, labels) = objective._problem, state.nodes.shape
        entropy, strength, stiffness = problem.entropy, problem.regularization, 1 / self.penalty
        all_ends, all_edges = problem.ends[0], problem.edges.block(0)
        incident = jnp.zeros_like(problem.nodes.weight).at[0, all_ends].add(all_edges.weight)
        loads = divide(incident, problem.nodes.weight)
        # Rows, so that one clique's data is contiguous.
        node_data, edge_data = jax.tree.map(
            lambda array: cliques_first(array[0]),
            ((problem.nodes, loads), (problem.edges, problem.ends)),
        )
        cliques = num_nodes + len(state.edges)
        draws = jax.random.randint(key, (math.ceil(self.passes * cliques) + 1,), 0, cliques)

        def one(data: Any, index: Array) -> Any:
            return jax.tree.map(lambda rows: take(rows, index)[..., None], data)

        def choose(turn: Array) -> Any:
            drawn = draws[turn]
            return drawn < num_nodes, jnp.minimum(drawn, num_nodes - 1), jnp.maximum(drawn - num_nodes, 0)

        def fetch(turn: Array, nodes: Array, edges: Array, pull: Array, weights: Any) -> Any:
            """Read what a step needs from the arrays that steps write.

            Reading a big array and writing it in one turn of a loop makes XLA copy it, so each turn reads for
            the next one, after its own writes.
            """
            _, s, e = choose(turn)
            (node, load), (edge, ends) = one(node_data, s), one(edge_data, e)
            node_table, edge_table = one(nodes, s), one(edges, e)
            node_scores = (
                node.scores(weights[0]) + divide(one(pull, s), node.weight) - load * stiffness * node_table
            )
            mismatch = edge_marginals(edge_table) - at_ends(nodes, ends)
            prices = one(state.multipliers, e) + stiffness * mismatch
            return (
                node_table,
                node_scores,
                edge_table,
                edge.scores(edge.features.tie(weights[1])) - spread(prices),
            )

        def turn(index: Array, carry: Any) -> Any:
            (nodes, edges, pull, weights), (node_table, node_scores, edge_table, edge_scores) = carry
            is_node, s, e = choose(index)
            (node, load), (edge, ends) = one(node_data, s), one(edge_data, e)

            def change(clique: Any, table: Array, scores: Array, coupling: Any) -> Array:
                crowding = clique.weight * (clique.features.values**2).sum(0) / strength
                return self.change(entropy, table, scores, clique.degrees, crowding, coupling)

            node_change, edge_change = lax.cond(
                is_node,
                lambda: (change(node, node_table, node_scores, load), jnp.zeros_like(edge_table)),
                lambda: (jnp.zeros_like(node_table), change(edge, edge_table, edge_scores, 2 * labels)),
            )
            # Slices, since XLA hands a scatter into a big array to its thread pool.
            for end, shift in zip(ends, edge_marginals(edge_change) * (stiffness * edge.weight), strict=True):
                pull = put(pull, end[0], take(pull, end[0]) + shift[:, 0])
            written = (
                put(nodes, s, (node_table + node_change)[..., 0]),
                put(edges, e, (edge_table + edge_change)[..., 0]),
                pull,
                (
                    node.features.add_moments(weights[0], node_change * (-node.weight / strength)),
                    edge.features.add_moments(weights[1], edge_change * (-edge.weight / strength)),
                ),
            )
            return written, fetch(index + 1, *written)

        # What a node's edges add to its gradient, kept as a running sum so that no step visits its edges.
        prices = cliques_last(state.multipliers) + stiffness * edge_marginals(cliques_last(state.edges))
        pull = add_at_ends(jnp.zeros_like(state.nodes), all_ends, prices * all_edges.weight)
        start = state.nodes, state.edges, pull, state.weights
        (nodes, edges, _, _), _ = lax.fori_loop(0, len(draws) - 1, turn, (start, fetch(jnp.int32(0), *start)))
        return self.init(objective, state.replace(nodes=nodes, edges=edges))
