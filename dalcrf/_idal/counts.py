"""How `IDAL` steps on nodes that meet each other in hard constraints.

A row's 1/ρ is a gain over how far its sum moves per unit of its multiplier. By Cauchy and Schwarz, the gains
of the rows through a node then bound the curvature that it meets when all nodes move at once. That holds
while the same labels have mass, and a line search over each component guards the rest.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dalcrf._data.arrays import NodeRows, Tensor, divide
from dalcrf._data.segments import sum_by
from dalcrf._idal.adaptation import Limits, modulus, next_penalty_weight
from dalcrf._kernels.tables import node_rows
from dalcrf._method.counts import Counts, PerRow
from dalcrf._method.linear_maps import mismatch
from dalcrf._method.problem import Problem, State

_LEAST_GAIN = 0.5


class CountMemory(NamedTuple):
    """What each row keeps between epochs: its sum, its gain, and a slow estimate of its mobility.

    The mobility is how far the sum moves per unit of the row's multiplier.
    """

    sums: PerRow
    gain: PerRow
    mobility: PerRow


def count_memory(problem: Problem, state: State) -> CountMemory | None:
    """Start every row at the least gain."""
    if problem.counts is None:
        return None
    rows = node_rows(state.nodes)
    sums, _, mobility = _measure(problem, problem.counts, rows, rows)
    return CountMemory(sums, jnp.full_like(mobility, _LEAST_GAIN), mobility)


def step_under_counts(
    problem: Problem, state: State, limits: Limits, received: NodeRows, sweep_nodes: Callable[..., tuple]
) -> tuple[Tensor, State]:
    """Step on all nodes, given what they have `received` from the groups, and then on the rows' multipliers.

    Return the nodes' tables, and the state with its new multipliers and memory.
    """
    counts = problem.counts
    component = problem.nodes.component
    assert counts is not None and component is not None
    memory = state.memory.counts
    penalty_weight = memory.gain / memory.mobility
    stiffness = _stiffness(problem)
    rows = node_rows(state.nodes)
    pushed, gains = _together(
        partial(Counts.adjoint, shape=rows.shape),
        counts,
        [counts.weights, counts.weights != 0],
        [counts.multiplier_step(state.counts, memory.sums, penalty_weight), memory.gain],
    )
    curvature = stiffness * gains.max(1)
    nodes, _ = sweep_nodes(received + jnp.column_stack([-pushed, curvature]))

    # Each component's move is shortened, if it has met more curvature than its steps allowed for.
    reached = node_rows(nodes)
    distances = (reached - rows) * mismatch(reached, rows, problem.entropy._mirror)
    sums, moved, mobility = _measure(problem, counts, reached, distances * stiffness[:, None])
    owner = component.ravel()[counts.owners]
    allowed = sum_by(component, curvature * distances.sum(1), len(rows))
    met = sum_by(owner, penalty_weight * (sums - memory.sums) ** 2, len(rows))
    length = jnp.minimum(divide(allowed, met, 1), 1)
    nodes = state.nodes + length[component][:, None] * (nodes - state.nodes)
    sums -= (1 - length[owner]) * (sums - memory.sums)
    multipliers = counts.multiplier_step(state.counts, sums, penalty_weight)

    # In these units, the squared violation and the squared move of the row's entries can be compared.
    lag = ((multipliers - state.counts) / penalty_weight) ** 2 / memory.mobility
    gain = next_penalty_weight(memory.gain, _LEAST_GAIN, lag, moved, 1, limits)
    change = jnp.clip(mobility / memory.mobility, limits.pace**-2, limits.pace**2)
    memory = state.memory._replace(counts=CountMemory(sums, gain, memory.mobility * change))
    return nodes, state.replace(counts=multipliers, memory=memory)


def _measure(problem: Problem, counts: Counts, rows: NodeRows, distances: NodeRows) -> tuple[PerRow, ...]:
    """Return each row's sum, its entries' total distance, and its mobility: at least that of one entry."""
    nodes = problem.nodes
    entries = problem.entropy._mobility(rows.T, nodes.degrees.ravel()) * divide(1.0, nodes.weight.ravel())
    weights = counts.weights
    sums, moved, mobility = _together(
        Counts.sums, counts, [weights, weights != 0, weights**2], [rows, distances, entries.T]
    )
    return sums, moved, jnp.maximum(mobility, divide(1.0, _stiffness(problem)[counts.owners], 1))


def _together(apply: Callable[..., Tensor], counts: Counts, weights: list, arrays: list) -> Tensor:
    """Apply B or Bᵀ to several arrays, each with its own weights, in one pass over the entries."""
    each = jax.vmap(lambda weights, array: apply(counts.replace(weights=weights), array), -1)
    return each(jnp.stack(weights, -1), jnp.stack(arrays, -1))


def _stiffness(problem: Problem) -> Tensor:
    """Return the least curvature of each node's weighted entropy."""
    return (problem.nodes.weight * modulus(problem, problem.nodes)).ravel()
