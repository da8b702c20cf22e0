"""The tuned solver: IDAL on random blocks, with adaptive steps. docs/method.md lists the changes."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dalcrf._data.arrays import (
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
    divide,
)
from dalcrf._data.pytree import Pytree, public, static
from dalcrf._idal.adaptation import (
    Drift,
    Limits,
    SharedWeights,
    first_proximal,
    limits_at,
    line_search,
    modulus,
    next_penalty_weight,
    next_proximal,
    recentre,
)
from dalcrf._idal.base import CliqueSolver, choose_layout
from dalcrf._idal.counts import CountMemory, count_memory, step_under_counts
from dalcrf._idal.start import resize
from dalcrf._kernels.fusion import unfused
from dalcrf._kernels.sweeps import map_blocks, sweep, take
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

_PENALTY_WEIGHT = 0.8  # The least 1/ρ, in units of the entropy's curvature.
_OVER_RELAXATION = 0.5  # In inference, the share of a multiplier step that follows each edge's step.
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


class _EpochMemory(NamedTuple):
    """What `IDAL` keeps between epochs. The first three have the nodes' value, then each group's.

    Attributes:
        errors: Ψ(μ - y) plus the forecast of its `drift`, as a running sum.
        curvature: The curvature that a block's steps meet through the weights that they share.
        proximal: σ.
        gap: The gap at the last review of σ.
        age: The epochs since this solve began.
        least_penalty_weight: The lowest 1/ρ of each clique in each group.
        groups: What the cliques of each group keep.
        counts: What the hard constraints keep, if there are any.
    """

    errors: Weights
    curvature: Weights
    proximal: Weights
    gap: Scalar
    age: Scalar
    least_penalty_weight: tuple[Tensor, ...]
    groups: tuple[_EdgeMemory, ...]
    counts: CountMemory | None
    drift: Drift


@public()
class IDAL(Pytree):
    """The default solver. Its settings adapt as it runs, so they rarely need a value.

    An epoch takes an SDCA step on each block of edges and factors in random order, and then on the nodes.

    Attributes:
        penalty: The largest ρ. Each edge lowers its own while it is slow to agree with its nodes.
        proximal: The first σ, the weight of the proximal term on w.
        blocks: How many blocks to cut the nodes and the edges into, or else the whole examples.
    """

    penalty: Scalar | float | None = None
    proximal: Scalar | float | None = dataclasses.field(default=None, kw_only=True)
    blocks: int | None = static(default=None, kw_only=True)


class BlockIDAL(CliqueSolver):
    """The steps behind `IDAL`."""

    settings: IDAL

    def layout(self, task: Task, **options: bool) -> Layout:
        return choose_layout(task, self.settings.blocks, self.kept, **options)

    def init(self, problem: Problem, state: State) -> State:
        def first_penalty_weight(group: Cliques) -> Tensor:
            if self.settings.penalty is None:
                return _PENALTY_WEIGHT * modulus(problem, group)
            return jnp.full_like(group.weight, 1 / self.settings.penalty)

        given = self.settings.proximal
        proximal = tuple(
            first_proximal(problem, cliques) if given is None else given for cliques in problem.cliques
        )
        least = tuple(map(first_penalty_weight, problem.groups))
        errors = tuple(map(jnp.zeros_like, state.weights))
        zero = jnp.zeros((), state.nodes.dtype)
        memory = _EpochMemory(
            errors=errors,
            curvature=tuple(
                (weights.size > 0) / (sigma * cliques.blocks)
                for weights, sigma, cliques in zip(state.weights, proximal, problem.cliques, strict=True)
            ),
            proximal=proximal,
            gap=zero + jnp.inf,
            age=zero,
            least_penalty_weight=least,
            groups=tuple(
                _EdgeMemory(_marginals(state, tables), lowest, coupling=jnp.full_like(lowest, 3))
                for (tables, _), lowest in zip(state.groups, least, strict=True)
            ),
            counts=count_memory(problem.counts),
            drift=Drift(errors[1:], zero),
        )
        return state.replace(memory=memory)

    def adopt(self, problem: Problem, state: State) -> State:
        return with_fresh_marginals(resize(problem, state, self.kept))

    def step(self, problem: Problem, state: State, seed: Seed) -> State:
        """Take a multiplier step, and an SDCA step on each block of each group and then of the nodes."""
        memory = state.memory
        limits = limits_at(problem, memory.age)
        centred = partial(recentre, problem.regulariser)
        shared = [
            *map(centred, state.weights, memory.errors, memory.curvature, memory.proximal, problem.gram)
        ]

        # Each node receives its groups' multipliers, and in a last column the sum of their 1/ρ.
        rows = node_rows(state.nodes)
        received = jnp.zeros((len(rows), rows.shape[1] + 1), rows.dtype)
        blocks = [*zip(state.groups, memory.groups, strict=True)]
        for index, group in enumerate(problem.groups):
            edge_step = partial(
                _edge_step, problem, (group, memory.least_penalty_weight[index]), rows, limits
            )
            blocks[index], (shared[index + 1], received) = sweep(
                edge_step, blocks[index], (shared[index + 1], received), seed[0], group.used
            )

        if problem.counts is None:
            node_step = partial(_node_step, problem, rows_by_block(received, len(state.nodes)))
            nodes, shared[0] = sweep(node_step, state.nodes, shared[0], ~seed[1], problem.nodes.used)
        else:
            nodes, state = step_under_counts(problem, state, received)

        variables, groups = zip(*blocks, strict=True)
        _, errors, curvature, _ = zip(*shared, strict=True)
        memory = state.memory._replace(errors=errors, curvature=curvature, age=memory.age + 1, groups=groups)
        weights = tuple(each.shrunk(problem) for each in shared)
        return state.replace(nodes=nodes, weights=weights, memory=memory).with_groups(variables)

    def review(self, problem: Problem, state: State, audit: Audit, steps: Count) -> State:
        memory = state.memory
        if problem.has_weights:
            errors = memory.drift.added(audit.errors)
            reviewed = next_proximal(problem, audit, errors, memory.proximal, memory.gap)
            due = (steps > 0) & (steps % CHUNK == 0)  # So that the path does not depend on the tolerance.
            proximal, drift, gap = jax.tree.map(
                partial(jnp.where, due),
                (reviewed, memory.drift.updated(audit), audit.certificate.gap),
                (memory.proximal, memory.drift, memory.gap),
            )
            memory = memory._replace(
                errors=drift.added(audit.errors), proximal=proximal, drift=drift, gap=gap
            )
        return state.replace(weights=audit.weights, memory=memory)


_EdgeBlock = tuple[tuple[EdgeTables, AtEnds], _EdgeMemory]
_Carry = tuple[SharedWeights, NodeRows]


def _edge_step(
    problem: Problem,
    group: tuple[Cliques, Tensor],
    rows: NodeRows,
    limits: Limits,
    index: Count,
    block: _EdgeBlock,
    carry: _Carry,
) -> tuple[_EdgeBlock, _Carry]:
    """Step on one block of a group, given with its lowest 1/ρ, and send ξ + Aμ/ρ to their nodes."""
    edges, least = take(group, index)
    mirror = problem.entropy._mirror
    (tables, multipliers), (marginals, penalty_weight, coupling) = block
    shared, received = carry

    # The multiplier step that closes the last epoch happens here, where the nodes are looked up anyway.
    nodes = at_ends(rows, edges.ends)
    violation = mismatch(marginals, nodes, mirror)
    multipliers = multiplier_step(multipliers, violation, penalty_weight)

    # The SDCA step proposes a move d.
    gradient = augmented_dual_gradient(edges, shared.shrunk(problem), multipliers, violation, penalty_weight)
    curvature = _OPTIMISM * coupling * penalty_weight + shared.curvature
    move = sdca_step(problem.entropy, tables, gradient, curvature, edges.degrees)

    # The line search shortens it. `shift` is ‖Ad‖², `lag` is ‖Aμ‖², and `distance` is ‖d‖².
    reached, distance = line_sums(tables + move.change, move.distance, labels=rows.shape[1])
    shift, lag = totals(
        (reached - marginals) * mismatch(reached, marginals, mirror), (marginals - nodes) * violation
    )
    distance = total(distance) / len(nodes)
    length, shared = line_search(problem, edges, move, distance, penalty_weight * shift, shared)
    tables += scaled(move.change, length)
    marginals += scaled(reached - marginals, length)

    # Each edge adapts its step size and its 1/ρ to what it has met.
    most = sum(tables[..., 0].size / size for size in tables.shape[:-1])
    coupling = jnp.clip((coupling + divide(shift, distance, coupling)) / 2, 1, most)
    penalty_weight = next_penalty_weight(penalty_weight, least, lag, length**2 * distance, coupling, limits)

    # The nodes step next. Moving ξ before them too is ADMM's over-relaxation.
    violation = mismatch(marginals, nodes, mirror)
    if not problem.has_weights:  # In learning, this can double the epochs.
        multipliers = multiplier_step(multipliers, violation, _OVER_RELAXATION * penalty_weight)
    stepped = unfused(multiplier_step(multipliers, violation, penalty_weight))
    message = jnp.hstack([stepped, jnp.stack([penalty_weight] * len(nodes))[:, None]])
    memory = _EdgeMemory(marginals, penalty_weight, coupling)
    return ((tables, multipliers), memory), (shared, send_to_nodes(edges, message, received))


def _node_step(
    problem: Problem, received: Tensor, index: Count, tables: Tables, shared: SharedWeights
) -> tuple[Tables, SharedWeights]:
    """Step on one block of nodes. They have received ξ + Aμ/ρ, so their reparametrised scores are ∇D_ρ."""
    nodes, received = take((problem.nodes, received), index)
    received = node_tables(received)
    gradient = reparametrised_scores(nodes, shared.shrunk(problem), received[:-1])
    penalty_weight = divide(received[-1], nodes.weight)
    move = sdca_step(problem.entropy, tables, gradient, penalty_weight + shared.curvature, nodes.degrees)
    distance = total(move.distance)
    length, shared = line_search(problem, nodes, move, distance, penalty_weight * distance, shared)
    return tables + scaled(move.change, length), shared


def with_fresh_marginals(state: State) -> State:
    """Bring the memory of a problem with no factors in line with edge tables that have changed."""
    (edges,) = state.memory.groups
    edges = edges._replace(marginals=_marginals(state, state.edges))
    return state.replace(memory=state.memory._replace(groups=(edges,)))


def _marginals(state: State, tables: Tensor) -> Tensor:
    labels = state.nodes.shape[1] if state.kept is None else None
    return map_blocks(partial(edge_marginals, labels=labels), tables)
