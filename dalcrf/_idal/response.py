"""How the optimum moves with a small change of its conditions: a linear solve, by conjugate gradients.

In (w, ξ) the system is λ + B J Bᵀ, where B = (Ψ, -A) and J is the entropy's response: symmetric and positive
semi-definite. `conjugate_residuals` cannot solve it, for two reasons:

- On a chain of n nodes its condition grows as n², and ξ dwarfs the answer, which float32 cannot bear. So this
  iteration never forms ξ. It keeps the move of the tables, and measures its residual on that.
- Each connected component of an inference has its own scale, step lengths and stop, so that its accuracy owes
  nothing to the others. Where weights join the components, all count as one.

Every problem here is a single block, whose arrays have no block axis.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dalcrf._data.arrays import AtEnds, Count, Mask, Tables, Tensor, Weights, divide
from dalcrf._idal.base import AllTables, received_by_nodes
from dalcrf._kernels.tables import at_ends, edge_marginals, largest, scaled, total
from dalcrf._method.lagrangian import reparametrised_scores
from dalcrf._method.linear_maps import consistency, moments
from dalcrf._method.problem import Cliques, Problem
from dalcrf._method.roundoff import epsilon
from dalcrf._runtime.engine import Multipliers

_TOLERANCE = 16  # The residual to reach, in units of ε times the size of the answer.
_FLOOR = 2  # Or in units of ε times the size of the first guess, whose rounding stays in the answer.
_FINEST = 1e-11  # Aiming lower in float64 gains nothing.
_LEAST_ITERATIONS = 2000
_PER_CLIQUE = 4  # Each clique allows so many more iterations, since news crosses only one in each.
_MOST_ITERATIONS = 200_000


class Vector(NamedTuple):
    """Values on the cliques and on the weights.

    Attributes:
        cliques: In a move, the tables of the nodes and of each group. In a point (w, ξ), the `Multipliers`.
        weights: An array for the nodes' weights, and one for each group's.
    """

    cliques: Any
    weights: Weights


class _Iterate(NamedTuple):
    """The state of the iteration. `square`, `floor` and `going` have an entry for each component.

    Attributes:
        moved: The move of the tables and of the weights so far.
        residual: What that move leaves of the conditions, with the opposite sign.
        direction: The next direction, in (w, ξ).
        square: The residual's squared norm, preconditioned.
        floor: The least square to aim for.
        going: Whether the goal is still unmet.
    """

    moved: Vector
    residual: Vector
    direction: Vector
    square: Tensor
    floor: Tensor
    going: Mask
    count: Count


def reparametrised_tables(problem: Problem, point: Vector) -> AllTables:
    """Return z = θ(w) - Aᵀξ for the nodes and for each group."""
    multipliers = received_by_nodes(problem, point.cliques).T, *point.cliques.groups
    return tuple(map(reparametrised_scores, problem.cliques, problem.tied(point.weights), multipliers))


def violations(problem: Problem, tables: AllTables) -> tuple[AtEnds, ...]:
    """Apply each group's rows of A to the tables of the nodes and of the groups."""
    return tuple(map(consistency, problem.groups, itertools.repeat(tables[0].T), tables[1:]))


def respond(problem: Problem, best: AllTables, prices: Tensor | None, forces: Vector) -> Vector:
    """Return the move of the tables and the weights, or NaN in a component whose solve fails.

    Args:
        best: Each clique's maximiser at the optimum.
        prices: The multipliers of the hard constraints there, if there are any.
        forces: The change of z + ∇h, times the cliques' weights, and of λw + Ψ(p - y), with p, w and ξ fixed.
    """
    import optax  # It is slow to load, and only derivatives need it.

    problem, support = _linearised(problem, best, prices)
    diagonal = _diagonal(problem, support)
    regularization = problem.regulariser.strength
    weight = tuple(cliques.weight for cliques in problem.cliques)
    # The `mass` weighs the terms of the curvature along a step, and the `modulus` those of a move's size.
    mass = Vector(weight, (regularization,) * len(weight))
    modulus = tuple(
        cliques.weight * problem.entropy.curvature(tables, cliques.degrees)[0]
        for cliques, tables in zip(problem.cliques, support, strict=True)
    )

    def response(cliques: Cliques, support: Tables, scores: Tables) -> Tables:
        """Apply J."""
        return jnp.where(cliques.weight > 0, problem.entropy._response(support, scores, cliques.degrees), 0)

    def first_guess(cliques: Cliques, support: Tables, force: Tables) -> Tables:
        return response(cliques, support, jnp.where(support > 0, force, 0) * divide(1.0, cliques.weight))

    # At unit size, squares neither underflow nor overflow.
    guess = forces._replace(cliques=tuple(map(first_guess, problem.cliques, support, forces.cliques)))
    unit = _largest(problem, guess)
    tables, weight_forces = _times(problem, divide(1.0, unit), guess)

    def imbalance(cliques: Cliques, tables: Tables, weights: Tensor, force: Tensor) -> Tensor:
        return -(regularization * weights + moments(cliques, tables) + force)

    def iterate(now: _Iterate) -> _Iterate:
        scores = now.direction._replace(cliques=reparametrised_tables(problem, now.direction))
        step = scores._replace(cliques=tuple(map(response, problem.cliques, support, scores.cliques)))
        length = divide(_dot(problem, now.residual, now.direction), _dot(problem, mass, scores, step))
        step = _times(problem, jnp.where(now.going, length, 0), step)
        tables, weights = optax.tree.add(now.moved, step)
        # No step could undo what rounding adds to a table's sum, and the search for one would diverge.
        tables = jax.tree.map(lambda move, support: move - scaled(support, total(move)), tables, support)
        moved = Vector(tables, weights)

        on_groups = tuple(map(jnp.multiply, weight[1:], violations(problem, tables)))
        on_counts = None if problem.counts is None else problem.counts.sums(tables[0].T)
        on_weights = tuple(map(imbalance, problem.cliques, tables, weights, weight_forces))
        residual = Vector(Multipliers(on_groups, on_counts), on_weights)
        eased = optax.tree.div(residual, diagonal)
        square = _dot(problem, residual, eased)

        size = _dot(problem, mass._replace(cliques=modulus), moved, moved)
        floor = jnp.where(now.count == 0, (_FLOOR * epsilon(unit)) ** 2 * (size + square), now.floor)
        going = now.going & (square > max(_TOLERANCE * epsilon(unit), _FINEST) ** 2 * size + floor)
        carried = _times(problem, jnp.where(going, divide(square, now.square), 0), now.direction)
        direction = optax.tree.add(eased, carried)
        return _Iterate(
            moved=moved,
            residual=residual,
            direction=direction,
            square=square,
            floor=floor,
            going=going,
            count=now.count + 1,
        )

    # With no direction the first turn only measures, which then need not be compiled twice.
    nothing = optax.tree.zeros_like(diagonal._replace(weights=weight_forces))
    zero = jnp.zeros_like(unit)
    first = _Iterate(
        moved=nothing._replace(cliques=tables),
        residual=nothing,
        direction=nothing,
        square=zero,
        floor=zero,
        going=zero == 0,
        count=0,
    )
    limit = min(_LEAST_ITERATIONS + _PER_CLIQUE * sum(map(len, weight)), _MOST_ITERATIONS)
    last = lax.while_loop(lambda now: now.going.any() & (now.count < limit), iterate, first)
    return _times(problem, jnp.where(last.going | ~jnp.isfinite(last.square), jnp.nan, unit), last.moved)


def _linearised(problem: Problem, best: AllTables, prices: Tensor) -> tuple[Problem, AllTables]:
    """Drop the offsets and the hard constraints that do not bind, and clear the maximisers of stray entries.

    Where ξ sits at the end of its interval, maximisers have such entries, as large as the residual.
    """
    problem = problem.with_cliques(cliques.replace(offsets=None) for cliques in problem.cliques)
    counts = problem.counts
    missed = None
    if counts is not None:
        binding = (prices != 0) | (counts.lower == counts.upper)
        missed = binding * (counts.sums(best[0].T) - jnp.where(prices > 0, counts.upper, counts.lower))
        problem = problem.replace(counts=counts.replace(weights=counts.weights * binding[counts.rows]))
    residual = _largest(problem, Vector(Multipliers(violations(problem, best), missed), ()))
    noise = jnp.minimum(residual + epsilon(residual), 1e-3)
    noises = (noise[number] for number in _components(problem, best))
    return problem, tuple(map(problem.entropy._support, best, noises))


def _diagonal(problem: Problem, support: AllTables) -> Vector:
    """Estimate the system's diagonal, to precondition with."""
    mobility = [*map(problem.entropy._mobility, support, (cliques.degrees for cliques in problem.cliques))]
    rows = divide(mobility[0], problem.nodes.weight).T

    def on_weights(cliques: Cliques, mobility: Tables, gram: Tensor) -> Tensor:
        mean = divide((cliques.weight * total(mobility)).sum(), cliques.weight.sum() * mobility[..., 0].size)
        return problem.regulariser.strength + gram * mean

    def on_group(group: Cliques, mobility: Tables) -> AtEnds:
        diagonal = edge_marginals(mobility, rows.shape[1]) + group.weight * at_ends(rows, group.ends)
        # A label of next to no mass moves by less than rounding, which must not be scaled up.
        return group.weight * (diagonal + epsilon(rows) * largest(diagonal))

    counts = problem.counts
    on_counts = None
    if counts is not None:
        on_counts = counts.replace(weights=counts.weights**2).sums(rows + epsilon(rows) * rows.max())
    multipliers = Multipliers(tuple(map(on_group, problem.groups, mobility[1:])), on_counts)
    multipliers = jax.tree.map(lambda diagonal: jnp.where(diagonal > 0, diagonal, 1), multipliers)
    return Vector(multipliers, tuple(map(on_weights, problem.cliques, mobility, problem.gram)))


def _components(problem: Problem, like: Any) -> Any:
    """Give the number of each clique's component, for tables or for `Multipliers` that are `like` these."""
    if problem.nodes.component is None:
        return jax.tree.map(lambda _: 0, like)
    numbers = tuple(cliques.component for cliques in problem.cliques)
    if not isinstance(like, Multipliers):
        return numbers
    counts = None if problem.counts is None else problem.nodes.component[problem.counts.owners]
    return Multipliers(numbers[1:], counts)


def _times(problem: Problem, factors: Tensor, vector: Vector) -> Vector:
    """Multiply each component of a vector by its factor."""
    numbers = Vector(_components(problem, vector.cliques), (0,) * len(vector.weights))
    return jax.tree.map(lambda array, number: scaled(array, factors[number]), vector, numbers)


def _dot(problem: Problem, *vectors: Vector) -> Tensor:
    """Sum the product of some vectors over each component."""
    products = jax.tree.map(lambda *factors: math.prod(factors), *vectors)
    return _reduce(problem, products, total, jnp.sum, jax.ops.segment_sum)


def _largest(problem: Problem, vector: Vector) -> Tensor:
    """Return the largest magnitude in each component of a vector."""
    return _reduce(problem, jax.tree.map(abs, vector), largest, jnp.max, jax.ops.segment_max).clip(0)


def _reduce(
    problem: Problem, vector: Vector, over_tables: Callable, over_all: Callable, over_segments: Callable
) -> Tensor:
    """Reduce each clique's table, and then each component. In a fit there is one, which has the weights."""
    values = [*map(over_tables, jax.tree.leaves(vector.cliques))]
    if problem.nodes.component is None:
        return over_all(jnp.stack([over_all(array, initial=0) for array in (*values, *vector.weights)]))[None]
    numbers = jax.tree.leaves(_components(problem, vector.cliques))
    return over_segments(jnp.concatenate(values), jnp.concatenate(numbers), len(problem.nodes.weight))
