"""How `IDAL` steps on nodes that meet each other in hard constraints.

A row's 1/ρ is a gain over how far its sum moves per unit of its multiplier. By Cauchy and Schwarz, the gains
of the rows through a node then bound the curvature that it meets when all nodes move at once. That holds
while the same labels have mass, and a line search over each component guards the rest.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import NodeRows, Tables, Tensor
from dalcrf._idal.penalties import Limits, next_penalty_weight
from dalcrf._kernels.ends import node_rows
from dalcrf._kernels.tables import divide
from dalcrf._method.counts import PerRow
from dalcrf._method.problem import Problem, State

_LEAST_GAIN = 0.5


class CountMemory(NamedTuple):
    """What each row keeps between epochs: its gain, and a slow estimate of its `_mobility`."""

    gain: PerRow
    mobility: PerRow


def count_memory(problem: Problem, nodes: Tensor) -> CountMemory:
    """Start every row at the least gain."""
    mobility = _mobility(problem, node_rows(nodes))
    return CountMemory(jnp.full_like(mobility, _LEAST_GAIN), mobility)


def step_under_counts(
    problem: Problem,
    state: State,
    memory: CountMemory,
    limits: Limits,
    received: NodeRows,
    node_steps: Callable[[NodeRows], Tables],
) -> tuple[Tables, PerRow, CountMemory]:
    """Step on all nodes, given what they have `received` from the groups, and then on the multipliers."""
    counts, entropy, rows = problem.counts, problem.entropy, node_rows(state.nodes)
    assert counts is not None and problem.nodes.component is not None
    weight, component = problem.nodes.weight.ravel(), problem.nodes.component.ravel()
    penalty_weight, sums = memory.gain / memory.mobility, counts.sums(rows)
    gains = counts.replace(weights=jnp.sign(jnp.abs(counts.weights))).adjoint(memory.gain, rows.shape)
    curvature = weight * _modulus(problem) * gains.max(1)
    pushed = counts.adjoint(counts.multiplier_step(state.counts, sums, penalty_weight), rows.shape)
    nodes = node_steps(received + jnp.column_stack([-pushed, curvature]))

    new = node_rows(nodes)
    distance = ((new - rows) * (entropy._mirror(new) - entropy._mirror(rows))).sum(1)
    shift, owner = counts.sums(new - rows), component[counts.owners]
    met = sum_by(owner, penalty_weight * shift**2, len(rows))
    length = jnp.minimum(divide(sum_by(component, curvature * distance, len(rows)), met, 1), 1)
    nodes = state.nodes + length[problem.nodes.component][:, None] * (nodes - state.nodes)
    multipliers = counts.multiplier_step(state.counts, sums + length[owner] * shift, penalty_weight)

    # In these units, the squared violation and the squared move of the row's entries can be compared.
    lag = ((multipliers - state.counts) / penalty_weight) ** 2 / memory.mobility
    moves = counts.replace(weights=jnp.sign(jnp.abs(counts.weights)))
    moved = moves.sums((new - rows) * (entropy._mirror(new) - entropy._mirror(rows)) * weight[:, None])
    gain = next_penalty_weight(memory.gain, _LEAST_GAIN, lag, _modulus(problem) * moved, 1, limits)
    change = jnp.clip(_mobility(problem, new) / memory.mobility, limits.pace**-2, limits.pace**2)
    return nodes, multipliers, CountMemory(gain, memory.mobility * change)


def _mobility(problem: Problem, rows: NodeRows) -> PerRow:
    """Estimate how far each row's sum moves per unit of its multiplier: at least as far as one entry."""
    counts, weight = problem.counts, problem.nodes.weight.ravel()
    assert counts is not None
    squares = counts.replace(weights=counts.weights**2)
    moving = squares.sums(
        problem.entropy._mobility(rows, problem.nodes.degrees.reshape(-1, 1)) * divide(1.0, weight)[:, None]
    )
    return jnp.maximum(moving, divide(1.0, _modulus(problem) * weight[counts.owners], 1))


def _modulus(problem: Problem) -> Tensor:
    """The entropies that take factors have one curvature for all tables."""
    return problem.entropy.curvature(problem.nodes.weight, problem.nodes.degrees)[0]
