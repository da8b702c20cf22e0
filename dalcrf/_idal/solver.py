"""The tuned solver: IDAL on random blocks, with adaptive steps. docs/method.md lists the changes."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dalcrf._data.public import public
from dalcrf._data.pytree import Pytree, static
from dalcrf._data.shapes import (
    AtEnds,
    Count,
    EdgeTables,
    NodeRows,
    PerClique,
    Scalar,
    Seed,
    Tables,
    Tensor,
    Weights,
)
from dalcrf._idal import penalties
from dalcrf._idal.blocking import choose_layout
from dalcrf._idal.cliques import CliqueSolver
from dalcrf._idal.line_search import SharedWeights, line_search, recentre
from dalcrf._idal.start import resize
from dalcrf._kernels.edge_tables import line_sums
from dalcrf._kernels.ends import at_ends, node_rows, node_tables, rows_by_block
from dalcrf._kernels.sweeps import map_blocks, sweep, take
from dalcrf._kernels.tables import divide, scaled, total, totals
from dalcrf._method.certificate import Audit
from dalcrf._method.consistency import edge_marginals, mismatch, send_to_nodes
from dalcrf._method.lagrangian import augmented_dual_gradient, multiplier_step, reparametrised_scores
from dalcrf._method.layout import Layout, Sizes
from dalcrf._method.problem import Problem, State
from dalcrf._method.steps import sdca_step
from dalcrf._runtime.driver import CHUNK

_OPTIMISM = 0.5  # The share of its last coupling that an edge's step allows for; the line search guards it.


class _EdgeMemory(NamedTuple):
    """What each edge keeps between epochs.

    Attributes:
        marginals: The row and column sums of its table.
        penalty_weight: Its 1/ρ.
        coupling: The ‖A d‖²/‖d‖² that its steps have met.
    """

    marginals: AtEnds
    penalty_weight: PerClique
    coupling: PerClique


class _Memory(NamedTuple):
    """What `IDAL` keeps between epochs. Pairs hold the nodes' value, then the edges'.

    Attributes:
        errors: Ψ(μ - y), as a running sum.
        curvature: What a block's steps meet through the weights that they share.
        proximal: σ.
        age: The epochs since this solve began.
        least_penalty_weight: The lowest 1/ρ of each edge.
    """

    errors: Weights
    curvature: Weights
    proximal: Weights
    age: Scalar
    least_penalty_weight: Tensor
    edges: _EdgeMemory


_EdgeBlock = tuple[EdgeTables, AtEnds, _EdgeMemory]


@public()
class IDAL(Pytree):
    """The default solver. Its settings adapt as it runs, so they rarely need a value.

    An epoch takes an SDCA step on each block of edges in random order, then on each block of nodes.

    Attributes:
        penalty: The largest ρ. Each edge lowers its own while it is slow to agree with its nodes.
        proximal: The first σ, the weight of the proximal term on w.
        blocks: How many blocks to cut the nodes, and the edges, into.
    """

    penalty: Scalar | float | None = None
    proximal: Scalar | float | None = dataclasses.field(default=None, kw_only=True)
    blocks: int | None = static(default=None, kw_only=True)


class BlockIDAL(CliqueSolver):
    """The steps behind `IDAL`."""

    settings: IDAL

    def layout(self, sizes: Sizes) -> Layout:
        return choose_layout(sizes, self.settings.blocks, self.active)

    def adopt(self, problem: Problem, state: State) -> State:
        return resize(problem, self, state)

    def init(self, problem: Problem, state: State) -> State:
        """Give a starting state its memory."""
        sides, least = (
            (problem.nodes, problem.edges),
            penalties.least_penalty_weight(problem, self.settings.penalty),
        )
        given = self.settings.proximal
        first, second = (penalties.first_proximal(problem, c) if given is None else given for c in sides)
        proximal: Weights = first, second
        curvature = tuple(
            (w.size > 0) / (sigma * len(c.weight))
            for w, sigma, c in zip(state.weights, proximal, sides, strict=True)
        )
        edges = _EdgeMemory(map_blocks(edge_marginals, state.edges), least, jnp.full_like(least, 3))
        errors, age = jax.tree.map(jnp.zeros_like, state.weights), jnp.zeros((), least.dtype)
        return state.replace(memory=_Memory(errors, curvature, proximal, age, least, edges))

    def resume(self, state: State) -> State:
        edges = state.memory.edges._replace(marginals=map_blocks(edge_marginals, state.edges))
        return state.replace(memory=state.memory._replace(edges=edges))

    def step(self, problem: Problem, state: State, seed: Seed) -> State:
        """Take a multiplier step and one epoch of block steps."""
        memory, rows = state.memory, node_rows(state.nodes)
        on_nodes, on_edges = map(
            partial(recentre, problem.regulariser), state.weights, *memory[:3], problem.gram
        )

        # Each node receives its edges' prices, and in a last column the sum of their 1/ρ.
        received = jnp.zeros((len(rows), rows.shape[1] + 1), rows.dtype)
        edge_step = partial(
            _edge_step, problem, rows, memory.least_penalty_weight, penalties.Limits.at(problem, memory.age)
        )
        blocks = state.edges, state.multipliers, memory.edges
        (edges, multipliers, edge_memory), (on_edges, received) = sweep(
            edge_step, blocks, (on_edges, received), seed[0]
        )

        node_step = partial(_node_step, problem, rows_by_block(received, len(state.nodes)))
        nodes, on_nodes = sweep(node_step, state.nodes, on_nodes, ~seed[1])

        _, errors, curvature, _ = zip(on_nodes, on_edges, strict=True)
        weights = on_nodes.shrunk(problem.regulariser), on_edges.shrunk(problem.regulariser)
        memory = memory._replace(errors=errors, curvature=curvature, age=memory.age + 1, edges=edge_memory)
        return State(nodes, edges, multipliers, weights, memory)

    def review(self, problem: Problem, state: State, audit: Audit, steps: Count) -> State:
        memory = state.memory
        due = (steps > 0) & (steps % CHUNK == 0)  # So that the path does not depend on the tolerance.
        lowered = penalties.next_proximal(problem, audit, memory.proximal)
        return state.replace(
            weights=audit.weights,
            memory=memory._replace(
                errors=audit.errors,
                proximal=jax.tree.map(partial(jnp.where, due), lowered, memory.proximal),
                age=memory.age * (steps > 0),
                least_penalty_weight=penalties.least_penalty_weight(problem, self.settings.penalty),
            ),
        )


def _edge_step(
    problem: Problem,
    rows: NodeRows,
    least_penalty_weight: Tensor,
    limits: penalties.Limits,
    index: Count,
    block: _EdgeBlock,
    carry: tuple[SharedWeights, NodeRows],
) -> tuple[_EdgeBlock, tuple[SharedWeights, NodeRows]]:
    """Step on one block of edges, and send their new prices to their nodes."""
    (edges, least), mirror = take((problem.edges, least_penalty_weight), index), problem.entropy._mirror
    (tables, multipliers, (marginals, penalty_weight, coupling)), (shared, received) = block, carry

    # The multiplier step that closes the last epoch happens here, where the nodes are looked up anyway.
    nodes = at_ends(rows, edges.ends)
    violation = mismatch(marginals, nodes, mirror)
    multipliers = multiplier_step(multipliers, violation, penalty_weight)

    gradient = augmented_dual_gradient(
        edges, shared.shrunk(problem.regulariser), multipliers, violation, penalty_weight
    )
    curvature = _OPTIMISM * coupling * penalty_weight + shared.curvature
    move = sdca_step(problem.entropy, tables, gradient, curvature, edges.degrees)

    reached, distance = line_sums(tables + move.change, move.distance)
    shift, lag = totals(
        (reached - marginals) * mismatch(reached, marginals, mirror), (marginals - nodes) * violation
    )
    distance = total(distance) / 2
    length, shared = line_search(problem, edges, move, distance, penalty_weight * shift, shared)
    tables, marginals = tables + scaled(move.change, length), marginals + scaled(reached - marginals, length)

    coupling = jnp.clip((coupling + divide(shift, distance, coupling)) / 2, 1, len(tables) / _OPTIMISM)
    penalty_weight = penalties.next_penalty_weight(
        penalty_weight, least, lag, length**2 * distance, coupling, limits
    )
    prices = multiplier_step(multipliers, mismatch(marginals, nodes, mirror), penalty_weight)
    received = send_to_nodes(
        edges, jnp.concatenate([prices, jnp.stack([penalty_weight] * 2)[:, None]], 1), received
    )
    return (tables, multipliers, _EdgeMemory(marginals, penalty_weight, coupling)), (shared, received)


def _node_step(
    problem: Problem, received: Tensor, index: Count, tables: Tables, shared: SharedWeights
) -> tuple[Tables, SharedWeights]:
    """Step on one block of nodes. They have received ξ + Aμ/ρ, so their priced scores are ∇D_ρ."""
    nodes, received = take((problem.nodes, received), index)
    received = node_tables(received)
    gradient, penalty_weight = (
        reparametrised_scores(nodes, shared.shrunk(problem.regulariser), received[:-1]),
        divide(received[-1], nodes.weight),
    )
    move = sdca_step(problem.entropy, tables, gradient, penalty_weight + shared.curvature, nodes.degrees)
    distance = total(move.distance)
    length, shared = line_search(problem, nodes, move, distance, penalty_weight * distance, shared)
    return tables + scaled(move.change, length), shared
