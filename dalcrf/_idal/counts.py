"""How `IDAL` steps on nodes that meet each other in hard constraints.

Given the constraints' multipliers, each node's SDCA step has a closed form. The best multipliers minimise the
sum of those steps' values and of the constraints' `support`, which is convex. An epoch takes one damped
Newton step on that sum, and each connected component chooses its own length for it.

Steps along the gradient would not do. With large scores the nodes fall into clusters that exchange next to no
mass, and the multipliers of a whole cluster must move far to cure a tiny violation.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dalcrf._data.arrays import Count, Flag, Labels, Mask, NodeRows, PerClique, Tables, Tensor, divide
from dalcrf._data.segments import sum_by
from dalcrf._idal.adaptation import modulus
from dalcrf._kernels.sweeps import map_blocks
from dalcrf._kernels.tables import largest, node_rows, node_tables, rows_by_block, scaled, total
from dalcrf._method.counts import Counts, PerRow
from dalcrf._method.entropy import Entropy
from dalcrf._method.problem import Problem, State
from dalcrf._method.roundoff import epsilon

_RADII = 4.0, 1e6  # The limits on how far a multiplier aims to move, in units of a node's curvature.
_GROWTH = 3  # Within those, it is this many times the last `stride`.
_FORCING = 0.1  # Conjugate gradients stop at this share of a component's largest excess,
_ITERATIONS = 500  # or after so many iterations.
_SUFFICIENT = 0.1  # A step must gain this share of what its slope promises,
_SHORTEST = 1e-6  # unless it has been halved to this length.
_ROUNDINGS = 4  # The error of a table, in units of ε.


class CountMemory(NamedTuple):
    """What each row keeps between epochs.

    Attributes:
        stride: The longest of the last steps in the row's component.
        remainder: What rounding took from the row's multiplier. A large one could not otherwise settle.
    """

    stride: PerRow
    remainder: PerRow


def count_memory(counts: Counts | None) -> CountMemory | None:
    """Start with no steps behind."""
    if counts is None:
        return None
    return CountMemory(stride=jnp.zeros_like(counts.lower), remainder=jnp.zeros_like(counts.lower))


class _Nodes(NamedTuple):
    """The SDCA steps of all nodes, in one block. Each is the entropy's maximiser at its `scores`.

    Attributes:
        softness: How far a node's scores fall for each unit of a multiplier. It is 0 if the node is masked.
        component: The number of each node's connected component.
        owner: The same for each row.
    """

    entropy: Entropy
    counts: Counts
    scores: Tables
    degrees: PerClique
    softness: PerClique
    component: Labels
    owner: Labels

    def shift(self, step: PerRow) -> Tables:
        """Return how far the scores fall when the multipliers take a step."""
        return scaled(node_tables(self.counts.adjoint(step, self.scores.shape[::-1])), self.softness)

    def add_up(self, values: PerRow) -> PerRow:
        """Give each row the sum over its component."""
        return sum_by(self.owner, values, len(self.component))[self.owner]

    def peak(self, values: PerRow) -> PerRow:
        """Give each row the largest magnitude in its component."""
        return jax.ops.segment_max(abs(values), self.owner, len(self.component))[self.owner]


def step_under_counts(problem: Problem, state: State, received: NodeRows) -> tuple[Tensor, State]:
    """Step on all nodes and on the rows' multipliers, given what the nodes have `received` from the groups.

    Return the nodes' tables, and the state with its new multipliers and memory.
    """
    nodes = _proximal_nodes(problem, state, received)
    counts = nodes.counts
    multipliers = jnp.asarray(state.counts)
    memory = state.memory.counts
    tables = problem.entropy._maximiser(nodes.scores, nodes.degrees)
    sums = counts.accurate_sums(tables.T)

    # A multiplier is positive at its upper bound and negative at its lower one. Between them it rests at 0.
    side = jnp.sign(jnp.where(multipliers == 0, sums - sums.clip(counts.lower, counts.upper), multipliers))
    side *= counts.lower < counts.upper
    binding = (side != 0) | (counts.lower == counts.upper)
    excess = binding * (sums - jnp.where(side > 0, counts.upper, counts.lower))

    # Damping holds a step to about its radius. One that heads for 0 stops there, so its radius is shorter.
    unit = (problem.nodes.weight * modulus(problem, problem.nodes)).ravel()[counts.owners]
    radius = (_GROWTH * memory.stride).clip(*(limit * unit for limit in _RADII))
    radius = jnp.where(side * excess < 0, jnp.minimum(radius, 2 * abs(multipliers)), radius)
    # Noise must not drive away the multipliers of redundant rows, nor that of a sum which only tends to 0.
    noise = epsilon(sums) * (counts.sizes(tables.T) + counts.lightest**2)
    damping = divide(abs(excess), radius) + divide(_ROUNDINGS * noise, unit)
    direction = _newton_direction(nodes, tables, binding, excess, damping, noise)

    def step_of(length: PerRow) -> PerRow:
        return jnp.where(side * (multipliers + length * direction) < 0, -multipliers, length * direction)

    step = _line_search(nodes, tables, excess, step_of)
    tables = problem.entropy._maximiser(nodes.scores - nodes.shift(step), nodes.degrees)
    moved = memory.remainder + step
    stepped = multipliers + moved
    memory = memory._replace(stride=nodes.peak(step), remainder=moved - (stepped - multipliers))
    state = state.replace(counts=stepped, memory=state.memory._replace(counts=memory))
    return rows_by_block(tables.T, len(state.nodes)).swapaxes(1, 2), state


def _proximal_nodes(problem: Problem, state: State, received: NodeRows) -> _Nodes:
    """Fold each node's proximal term into its scores. The last column `received` is that term's curvature."""
    counts = problem.counts
    assert counts is not None
    entropy = problem.entropy
    degrees = problem.nodes.degrees.ravel()
    weight = problem.nodes.weight.ravel()
    component = problem.nodes.component.ravel()
    tables = node_tables(node_rows(state.nodes))
    offsets = node_tables(node_rows(map_blocks(lambda nodes: nodes.fixed_scores(), problem.nodes)))
    messages = received[:, :-1] - counts.adjoint(state.counts, tables.shape[::-1])
    gradient = offsets + scaled(node_tables(messages), divide(1.0, weight))

    hold = divide(received[:, -1], weight * entropy.curvature(tables, degrees)[1])
    scores = scaled(gradient - scaled(entropy.gradient(tables, degrees), hold), 1 / (1 + hold))
    nodes = _Nodes(
        entropy=entropy,
        counts=counts,
        scores=scores,
        degrees=degrees,
        softness=divide(1.0, weight * (1 + hold)),
        component=component,
        owner=component[counts.owners],
    )
    # Beside a best score of 0, moves that are finer than the multipliers' rounding still count.
    return nodes._replace(scores=scores - largest(scores) - nodes.shift(state.memory.counts.remainder))


class _Iterate(NamedTuple):
    """The state of conjugate gradients. `square` is the residual's preconditioned norm, squared."""

    solution: PerRow
    residual: PerRow
    direction: PerRow
    square: PerRow
    count: Count


def _newton_direction(
    nodes: _Nodes, tables: Tables, binding: Mask, excess: PerRow, damping: PerRow, noise: PerRow
) -> PerRow:
    """Solve (B J Bᵀ + damping) d = excess roughly, on the `binding` rows. J is the entropy's response."""
    counts = nodes.counts
    squared = counts.replace(weights=counts.weights**2)
    mobility = scaled(nodes.entropy._mobility(tables, nodes.degrees), nodes.softness)
    # An entry moves only as far as the rest of its table can make up for it.
    diagonal = damping + squared.sums((mobility * (1 - scaled(mobility, divide(1.0, total(mobility))))).T)
    goal = jnp.maximum(_FORCING * nodes.peak(excess), noise)

    def iterate(now: _Iterate) -> _Iterate:
        eased = divide(now.residual, diagonal)
        square = nodes.add_up(now.residual * eased)
        direction = eased + divide(square, now.square) * now.direction
        moved = nodes.entropy._response(tables, nodes.shift(direction), nodes.degrees)
        image = binding * counts.sums(moved.T) + damping * direction
        length = divide(square, nodes.add_up(direction * image))
        return _Iterate(
            solution=now.solution + length * direction,
            residual=now.residual - length * image,
            direction=direction,
            square=square,
            count=now.count + 1,
        )

    def going(now: _Iterate) -> Flag:
        return (now.count == 0) | ((abs(now.residual) > goal).any() & (now.count < _ITERATIONS))

    zero = jnp.zeros_like(excess)
    first = _Iterate(solution=zero, residual=excess, direction=zero, square=zero, count=0)
    return lax.while_loop(going, iterate, first).solution


def _line_search(
    nodes: _Nodes, tables: Tables, excess: PerRow, step_of: Callable[[PerRow], PerRow]
) -> PerRow:
    """Halve each component's step while curvature takes back too much of what its slope gains.

    That loss is the Fenchel gap of the tables at their new scores, which does not cancel as values would.
    """
    entropy = nodes.entropy
    rounding = entropy.curvature(tables, nodes.degrees)[1] * (_ROUNDINGS * epsilon(tables)) ** 2
    before = entropy._fenchel_gap(tables, nodes.scores, nodes.degrees)  # Forbidden labels keep this above 0.

    def halve(search: tuple[PerRow, Flag]) -> tuple[PerRow, Flag]:
        length, _ = search
        step = step_of(length)
        gaps = total(entropy._fenchel_gap(tables, nodes.scores - nodes.shift(step), nodes.degrees) - before)
        loss = sum_by(nodes.component, divide(gaps - rounding, nodes.softness), len(gaps))[nodes.owner]
        too_long = (loss > (1 - _SUFFICIENT) * nodes.add_up(excess * step)) & (length > _SHORTEST)
        return jnp.where(too_long, length / 2, length), too_long.any()

    return step_of(lax.while_loop(lambda search: search[1], halve, (jnp.ones_like(excess), True))[0])
