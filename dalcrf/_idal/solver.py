"""The tuned solver: IDAL on random blocks, with adaptive steps. docs/method.md lists the changes."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dalcrf._data.shapes import (
    AtEnds,
    Count,
    EdgeTables,
    NodeRows,
    PerClique,
    Pytree,
    Scalar,
    Seed,
    Tables,
    Tensor,
    Weights,
    divide,
    public,
    static,
)
from dalcrf._idal import penalties
from dalcrf._idal.base import CliqueSolver, choose_layout
from dalcrf._idal.counts import CountMemory, count_memory, step_under_counts
from dalcrf._idal.drift import Drift
from dalcrf._idal.line_search import SharedWeights, line_search, recentre
from dalcrf._idal.start import resize
from dalcrf._kernels.platforms import map_blocks, sweep, take
from dalcrf._kernels.tables import (
    at_ends,
    edge_marginals,
    line_sums,
    node_rows,
    node_tables,
    rows_by_block,
    scaled,
    total,
    totals,
)
from dalcrf._method.certificate import Audit
from dalcrf._method.lagrangian import (
    augmented_dual_gradient,
    multiplier_step,
    reparametrised_scores,
    sdca_step,
)
from dalcrf._method.linear_maps import mismatch, send_to_nodes
from dalcrf._method.problem import Cliques, Problem, State
from dalcrf._planning.blocks import Layout
from dalcrf._planning.task import Task
from dalcrf._runtime.driver import CHUNK

_OPTIMISM = 0.35  # The share of its last coupling that an edge's step allows for; the line search guards it.


class _EdgeMemory(NamedTuple):
    """What each edge or factor keeps between epochs.

    Attributes:
        marginals: The sums of its table along each axis.
        penalty_weight: Its 1/ρ.
        coupling: The ‖A d‖²/‖d‖² that its steps have met.
    """

    marginals: AtEnds
    penalty_weight: PerClique
    coupling: PerClique


class _Memory(NamedTuple):
    """What `IDAL` keeps between epochs. The first three have the nodes' value, then each group's.

    Attributes:
        errors: Ψ(μ - y) and the forecast of its `drift`, as a running sum.
        curvature: What a block's steps meet through the weights that they share.
        proximal: σ.
        age: The epochs since this solve began.
        least_penalty_weight: The lowest 1/ρ of each clique in each group.
    """

    errors: Weights
    curvature: Weights
    proximal: Weights
    age: Scalar
    least_penalty_weight: tuple[Tensor, ...]
    groups: tuple[_EdgeMemory, ...]
    counts: CountMemory | None
    drift: Drift


_EdgeBlock = tuple[EdgeTables, AtEnds, _EdgeMemory]


@public()
class IDAL(Pytree):
    """The default solver. Its settings adapt as it runs, so they rarely need a value.

    An epoch takes an SDCA step on each block of edges and factors in random order, and then on the nodes.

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

    def layout(self, task: Task, **options: bool) -> Layout:
        return choose_layout(task, self.settings.blocks, self.active, **options)

    def adopt(self, problem: Problem, state: State) -> State:
        return resize(problem, self, state)

    def init(self, problem: Problem, state: State) -> State:
        """Give a starting state its memory."""
        sides = problem.cliques
        least = self._least(problem)
        given = self.settings.proximal
        given = given if problem.has_weights else jnp.ones((), least[0].dtype)
        proximal = tuple(penalties.first_proximal(problem, c) if given is None else given for c in sides)
        curvature = tuple(
            (w.size > 0) / (sigma * c.blocks)
            for w, sigma, c in zip(state.weights, proximal, sides, strict=True)
        )
        groups = tuple(
            _EdgeMemory(own, lowest, jnp.full_like(lowest, 3))
            for own, lowest in zip(_marginals(state), least, strict=True)
        )
        errors = jax.tree.map(jnp.zeros_like, state.weights)
        age = jnp.zeros((), least[0].dtype)
        counts = None if problem.counts is None else count_memory(problem, state.nodes)
        drift = Drift(jax.tree.map(jnp.zeros_like, errors[1:]), jnp.zeros_like(age))
        return state.replace(memory=_Memory(errors, curvature, proximal, age, least, groups, counts, drift))

    def resume(self, state: State) -> State:
        pairs = zip(state.memory.groups, _marginals(state), strict=True)
        groups = tuple(memory._replace(marginals=own) for memory, own in pairs)
        return state.replace(memory=state.memory._replace(groups=groups))

    def step(self, problem: Problem, state: State, seed: Seed) -> State:
        """Take a multiplier step and one epoch of block steps."""
        memory = state.memory
        rows = node_rows(state.nodes)
        shared = list(map(partial(recentre, problem.regulariser), state.weights, *memory[:3], problem.gram))
        limits = penalties.Limits.at(problem, memory.age)
        swept = []

        # Each node receives its groups' multipliers, and in a last column the sum of their 1/ρ.
        received = jnp.zeros((len(rows), rows.shape[1] + 1), rows.dtype)
        sides = zip(problem.groups, memory.least_penalty_weight, state.groups, memory.groups, strict=True)
        for place, (group, least, variables, own) in enumerate(sides, 1):
            edge_step = partial(_edge_step, problem, (group, least), rows, limits)
            blocks, (shared[place], received) = sweep(
                edge_step, (*variables, own), (shared[place], received), seed[0], group.used
            )
            swept.append(blocks)

        def node_steps(received: NodeRows) -> Tables:
            node_step = partial(_node_step, problem, rows_by_block(received, len(state.nodes)))
            nodes, shared[0] = sweep(node_step, state.nodes, shared[0], ~seed[1], problem.nodes.used)
            return nodes

        if problem.counts is None:
            nodes = node_steps(received)
            multipliers = None
            counts = None
        else:
            nodes, multipliers, counts = step_under_counts(
                problem, state, memory.counts, limits, received, node_steps
            )

        _, errors, curvature, _ = zip(*shared, strict=True)
        groups = tuple(own[2] for own in swept)
        memory = memory._replace(
            errors=errors, curvature=curvature, age=memory.age + 1, groups=groups, counts=counts
        )
        weights = tuple(own.shrunk(problem.regulariser) for own in shared)
        return State(nodes, None, None, weights, memory, counts=multipliers).with_groups(
            own[:2] for own in swept
        )

    def _least(self, problem: Problem) -> tuple[Tensor, ...]:
        return tuple(
            penalties.least_penalty_weight(problem, own, self.settings.penalty) for own in problem.groups
        )

    def review(self, problem: Problem, state: State, audit: Audit, steps: Count) -> State:
        memory = state.memory
        due = (steps > 0) & (steps % CHUNK == 0)  # So that the path does not depend on the tolerance.
        if problem.has_weights:
            lowered = penalties.next_proximal(
                problem, audit, memory.drift.added(audit.errors), memory.proximal
            )
            drift = memory.drift.updated(audit, due)
            proximal = jax.tree.map(partial(jnp.where, due), lowered, memory.proximal)
            memory = memory._replace(errors=drift.added(audit.errors), proximal=proximal, drift=drift)
        memory = memory._replace(age=memory.age * (steps > 0), least_penalty_weight=self._least(problem))
        return state.replace(weights=audit.weights, memory=memory)


def _marginals(state: State) -> list[Tensor]:
    labels = state.nodes.shape[1] if state.kept is None else state.edges.shape[1]
    return [map_blocks(partial(edge_marginals, labels=labels), tables) for tables, _ in state.groups]


def _edge_step(
    problem: Problem,
    group: tuple[Cliques, Tensor],
    rows: NodeRows,
    limits: penalties.Limits,
    index: Count,
    block: _EdgeBlock,
    carry: tuple[SharedWeights, NodeRows],
) -> tuple[_EdgeBlock, tuple[SharedWeights, NodeRows]]:
    """Step on one block of a group, given with its lowest 1/ρ, and send ξ + Aμ/ρ to their nodes."""
    edges, least = take(group, index)
    mirror = problem.entropy._mirror
    tables, multipliers, (marginals, penalty_weight, coupling) = block
    shared, received = carry

    # The multiplier step that closes the last epoch happens here, where the nodes are looked up anyway.
    nodes = at_ends(rows, edges.ends)
    violation = mismatch(marginals, nodes, mirror)
    multipliers = multiplier_step(multipliers, violation, penalty_weight)

    gradient = augmented_dual_gradient(
        edges, shared.shrunk(problem.regulariser), multipliers, violation, penalty_weight
    )
    curvature = _OPTIMISM * coupling * penalty_weight + shared.curvature
    move = sdca_step(problem.entropy, tables, gradient, curvature, edges.degrees)

    reached, distance = line_sums(tables + move.change, move.distance, labels=rows.shape[1])
    shift, lag = totals(
        (reached - marginals) * mismatch(reached, marginals, mirror), (marginals - nodes) * violation
    )
    distance = total(distance) / len(nodes)
    length, shared = line_search(problem, edges, move, distance, penalty_weight * shift, shared)
    tables = tables + scaled(move.change, length)
    marginals = marginals + scaled(reached - marginals, length)

    most = sum(tables[..., 0].size / size for size in tables.shape[:-1])
    coupling = jnp.clip((coupling + divide(shift, distance, coupling)) / 2, 1, most)
    penalty_weight = penalties.next_penalty_weight(
        penalty_weight, least, lag, length**2 * distance, coupling, limits
    )
    stepped = multiplier_step(multipliers, mismatch(marginals, nodes, mirror), penalty_weight)
    received = send_to_nodes(
        edges, jnp.concatenate([stepped, jnp.stack([penalty_weight] * len(nodes))[:, None]], 1), received
    )
    return (tables, multipliers, _EdgeMemory(marginals, penalty_weight, coupling)), (shared, received)


def _node_step(
    problem: Problem, received: Tensor, index: Count, tables: Tables, shared: SharedWeights
) -> tuple[Tables, SharedWeights]:
    """Step on one block of nodes. They have received ξ + Aμ/ρ, so their reparametrised scores are ∇D_ρ."""
    nodes, received = take((problem.nodes, received), index)
    received = node_tables(received)
    gradient = reparametrised_scores(nodes, shared.shrunk(problem.regulariser), received[:-1])
    penalty_weight = divide(received[-1], nodes.weight)
    move = sdca_step(problem.entropy, tables, gradient, penalty_weight + shared.curvature, nodes.degrees)
    distance = total(move.distance)
    length, shared = line_search(problem, nodes, move, distance, penalty_weight * distance, shared)
    return tables + scaled(move.change, length), shared
