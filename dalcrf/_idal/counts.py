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

from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import NodeRows, Tables, Tensor, divide
from dalcrf._idal.penalties import Limits, next_penalty_weight
from dalcrf._kernels.tables import node_rows
from dalcrf._method.counts import Counts, PerRow
from dalcrf._method.problem import Problem, State

_LEAST_GAIN = 0.5


class CountMemory(NamedTuple):
    """What each row keeps between epochs: its sum, its gain, and a slow estimate of its mobility.

    The mobility is how far the sum moves per unit of the row's multiplier.
    """

    sums: PerRow
    gain: PerRow
    mobility: PerRow


def count_memory(problem: Problem, nodes: Tensor) -> CountMemory:
    """Start every row at the least gain."""
    sums, _, mobility = _measure(problem, rows := node_rows(nodes), rows)
    return CountMemory(sums, jnp.full_like(mobility, _LEAST_GAIN), mobility)


def step_under_counts(
    problem: Problem,
    state: State,
    memory: CountMemory,
    limits: Limits,
    received: NodeRows,
    node_steps: Callable[[NodeRows], Tables],
) -> tuple[Tables, PerRow, CountMemory]:
    """Step on all nodes, given what they have `received` from the groups, and then on the multipliers."""
    counts = problem.counts
    mirror = problem.entropy._mirror
    rows = node_rows(state.nodes)
    assert counts is not None and problem.nodes.component is not None
    weight = problem.nodes.weight.ravel()
    component = problem.nodes.component.ravel()
    penalty_weight = memory.gain / memory.mobility
    owner = component[counts.owners]
    pushed, gains = _together(
        partial(Counts.adjoint, shape=rows.shape),
        counts,
        (counts.weights, counts.multiplier_step(state.counts, memory.sums, penalty_weight)),
        (counts.weights != 0, memory.gain),
    )
    curvature = weight * _modulus(problem) * gains.max(1)
    nodes = node_steps(received + jnp.column_stack([-pushed, curvature]))

    distances = ((new := node_rows(nodes)) - rows) * (mirror(new) - mirror(rows))
    sums, moved, mobility = _measure(problem, new, distances * (weight * _modulus(problem))[:, None])
    met = sum_by(owner, penalty_weight * (sums - memory.sums) ** 2, len(rows))
    length = jnp.minimum(divide(sum_by(component, curvature * distances.sum(1), len(rows)), met, 1), 1)
    nodes = state.nodes + length[problem.nodes.component][:, None] * (nodes - state.nodes)
    sums -= (1 - length[owner]) * (sums - memory.sums)
    multipliers = counts.multiplier_step(state.counts, sums, penalty_weight)

    # In these units, the squared violation and the squared move of the row's entries can be compared.
    lag = ((multipliers - state.counts) / penalty_weight) ** 2 / memory.mobility
    gain = next_penalty_weight(memory.gain, _LEAST_GAIN, lag, moved, 1, limits)
    change = jnp.clip(mobility / memory.mobility, limits.pace**-2, limits.pace**2)
    return nodes, multipliers, CountMemory(sums, gain, memory.mobility * change)


def _measure(problem: Problem, rows: NodeRows, distances: NodeRows) -> tuple[PerRow, PerRow, PerRow]:
    """Return each row's sum, its entries' total distance, and its mobility: at least that of one entry."""
    counts = problem.counts
    weight = problem.nodes.weight.ravel()
    assert counts is not None
    entries = (
        problem.entropy._mobility(rows.T, problem.nodes.degrees.ravel()).T * divide(1.0, weight)[:, None]
    )
    parts = (counts.weights, rows), (counts.weights != 0, distances), (counts.weights**2, entries)
    sums, moved, moving = _together(Counts.sums, counts, *parts)
    return sums, moved, jnp.maximum(moving, divide(1.0, (_modulus(problem) * weight)[counts.owners], 1))


def _together(apply: Callable[..., Tensor], counts: Counts, *parts: tuple[Tensor, Tensor]) -> Tensor:
    """Apply B or Bᵀ with other weights to several arrays, in one pass over the entries."""
    stacked = (jnp.stack(own, -1) for own in zip(*parts, strict=True))
    return jax.vmap(lambda weights, own: apply(counts.replace(weights=weights), own), -1)(*stacked)


def _modulus(problem: Problem) -> Tensor:
    """Return the entropy's curvature at each node. Those that take factors have one for all tables."""
    degrees = problem.nodes.degrees.ravel()
    return jnp.broadcast_to(problem.entropy.curvature(degrees, degrees)[0], degrees.shape)
