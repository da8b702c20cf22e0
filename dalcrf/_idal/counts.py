"""How `IDAL` steps on nodes that meet each other in hard constraints.

Given the constraints' multipliers, each node's SDCA step has a closed form. The best multipliers minimise the
sum of those steps' values and of the constraints' `support`, which is convex. An epoch takes one damped
Newton step on that sum, by conjugate gradients, and each connected component chooses its own length for it.

Steps along the gradient would not do. With large scores the nodes fall into clusters that exchange next to no
mass, and the multipliers of a whole cluster must move far to cure a tiny violation.
"""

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
from dalcrf._method.lagrangian import reparametrised_scores
from dalcrf._method.problem import Cliques, Problem, State
from dalcrf._method.roundoff import epsilon

# A multiplier moves by about its radius at most. In units of a node's curvature, that lies between these two.
_LEAST_RADIUS = 4.0
_LARGEST_RADIUS = 1e6
_GROWTH = 3  # The next radius is this many times the longest step in the component.

_FORCING = 0.1  # Conjugate gradients stop at this share of a component's largest violation.
_ITERATIONS = 50
_SUFFICIENT = 0.1  # A step must gain this share of what its slope promises.
_SHORTEST = 1e-6  # The share of a step at which halving it ends.
_ROUNDINGS = 4  # The error of a table's entry, in units of ε.


class CountMemory(NamedTuple):
    """What each row keeps between epochs.

    Attributes:
        stride: The longest of the last steps in the row's component.
        remainder: What rounding took from the row's multiplier. A large one could not otherwise settle.
    """

    stride: PerRow
    remainder: PerRow


def count_memory(state: State) -> CountMemory | None:
    """Start with no steps behind."""
    if state.counts is None:
        return None
    return CountMemory(stride=jnp.zeros_like(state.counts), remainder=jnp.zeros_like(state.counts))


class _Nodes(NamedTuple):
    """The SDCA steps of all nodes, in one block. Each is the entropy's maximiser at its `scores`.

    Attributes:
        softness: How far a node's scores fall for each unit of a multiplier. It is 0 if the node is masked.
        component: The number of each node's connected component.
    """

    entropy: Entropy
    counts: Counts
    scores: Tables
    degrees: PerClique
    softness: PerClique
    component: Labels

    @property
    def owner(self) -> Labels:
        """The number of each row's component."""
        return self.component[self.counts.owners]

    def shift(self, step: PerRow) -> Tables:
        """Return how far the scores fall when the multipliers take a step."""
        return scaled(node_tables(self.counts.adjoint(step, self.scores.T.shape)), self.softness)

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
    memory = state.memory.counts
    nodes = _proximal_nodes(problem, state, received)
    nodes = nodes._replace(scores=nodes.scores - nodes.shift(memory.remainder))
    counts = nodes.counts
    multipliers = state.counts
    tables = problem.entropy._maximiser(nodes.scores, nodes.degrees)
    sums = counts.sums(tables.T)
    curvature = divide(modulus(problem, problem.nodes).ravel(), nodes.softness)

    # A multiplier is positive at its upper bound and negative at its lower one. Between them it rests at 0.
    side = jnp.sign(jnp.where(multipliers == 0, sums - sums.clip(counts.lower, counts.upper), multipliers))
    binding = (side != 0) | (counts.lower == counts.upper)
    excess = binding * (sums - jnp.where(side > 0, counts.upper, counts.lower))
    side *= counts.lower < counts.upper

    # One that is heading for 0 stops there, so the other rows must not count on its going much further.
    unit = curvature[counts.owners]
    radius = (_GROWTH * memory.stride).clip(_LEAST_RADIUS * unit, _LARGEST_RADIUS * unit)
    radius = jnp.where(side * excess < 0, jnp.minimum(radius, 2 * abs(multipliers)), radius)
    direction = _newton_direction(nodes, tables, binding, excess, divide(abs(excess), radius), abs(sums))

    def step_of(length: PerRow) -> PerRow:
        step = length * direction
        return jnp.where(side * (multipliers + step) < 0, -multipliers, step)

    def halve(search: tuple[PerRow, Flag]) -> tuple[PerRow, Flag]:
        """Halve the step in the components where curvature takes back too much of what the slope gains."""
        length, _ = search
        step = step_of(length)
        gaps = total(problem.entropy._fenchel_gap(tables, nodes.scores - nodes.shift(step), nodes.degrees))
        losses = divide(gaps, nodes.softness) - curvature * (_ROUNDINGS * epsilon(gaps)) ** 2
        loss = sum_by(nodes.component, losses, len(losses))[nodes.owner]
        too_long = (loss > (1 - _SUFFICIENT) * nodes.add_up(excess * step)) & (length > _SHORTEST)
        return jnp.where(too_long, length / 2, length), too_long.any()

    step = step_of(lax.while_loop(lambda search: search[1], halve, (jnp.ones_like(sums), True))[0])
    tables = problem.entropy._maximiser(nodes.scores - nodes.shift(step), nodes.degrees)
    moved = memory.remainder + step
    stepped = multipliers + moved
    memory = CountMemory(stride=nodes.peak(step), remainder=moved - (stepped - multipliers))
    state = state.replace(counts=stepped, memory=state.memory._replace(counts=memory))
    return rows_by_block(tables.T, len(state.nodes)).swapaxes(1, 2), state


def _proximal_nodes(problem: Problem, state: State, received: NodeRows) -> _Nodes:
    """Fold each node's proximal term into its scores. The last column `received` is its curvature."""
    counts = problem.counts
    assert counts is not None
    entropy = problem.entropy

    def of_block(nodes: Cliques, tables: Tables, received: NodeRows) -> tuple[Tables, PerClique]:
        received = node_tables(received)
        gradient = reparametrised_scores(nodes, state.weights[0], received[:-1])
        hold = divide(received[-1], nodes.weight * entropy.curvature(tables, nodes.degrees)[1])
        scores = scaled(gradient - scaled(entropy.gradient(tables, nodes.degrees), hold), 1 / (1 + hold))
        # Beside a best score of 0, steps that are below the rounding of the multipliers still move the tables.
        return scores - largest(scores), divide(1.0, nodes.weight * (1 + hold))

    received = received.at[:, :-1].add(-counts.adjoint(state.counts, received[:, :-1].shape))
    scores, softness = map_blocks(
        of_block, problem.nodes, state.nodes, rows_by_block(received, len(state.nodes))
    )
    return _Nodes(
        entropy=entropy,
        counts=counts,
        scores=node_tables(node_rows(scores)),
        degrees=problem.nodes.degrees.ravel(),
        softness=softness.ravel(),
        component=problem.nodes.component.ravel(),
    )


class _Iterate(NamedTuple):
    """The state of conjugate gradients. `square` is the residual's preconditioned norm, squared."""

    solution: PerRow
    residual: PerRow
    direction: PerRow
    square: PerRow
    count: Count


def _newton_direction(
    nodes: _Nodes, tables: Tables, binding: Mask, excess: PerRow, damping: PerRow, sizes: PerRow
) -> PerRow:
    """Solve (B J Bᵀ + damping) d = excess roughly, on the `binding` rows. J is the entropy's response.

    Sums of these `sizes` were rounded to find the excess.
    """
    counts = nodes.counts
    squared = counts.replace(weights=counts.weights**2)
    mobility = scaled(nodes.entropy._mobility(tables, nodes.degrees), nodes.softness)
    damping += _ROUNDINGS * epsilon(tables) * squared.sums(mobility.T)
    # An entry moves only as far as the rest of its table can make up for it.
    diagonal = damping + squared.sums((mobility * (1 - scaled(mobility, divide(1.0, total(mobility))))).T)
    goal = jnp.maximum(_FORCING * nodes.peak(excess), epsilon(tables) * sizes)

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
