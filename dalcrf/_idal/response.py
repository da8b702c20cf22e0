"""How the optimum moves with a small change of its conditions: a linear solve, by conjugate gradients.

In (w, ξ) the system is λ + B J Bᵀ, where B = (Ψ, -A) and J is the entropy's response: symmetric and positive
semi-definite. On a chain of n nodes its condition grows as n², and ξ dwarfs the answer, which float32 cannot
bear. So the iteration never forms ξ. It keeps the move of the tables, and measures its residual on that.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dalcrf._data.shapes import AtEnds, Count, Mask, PerClique, Pytree, Tables, Tensor, divide
from dalcrf._kernels.platforms import take
from dalcrf._kernels.tables import at_ends, edge_marginals, largest, scaled, total
from dalcrf._method.lagrangian import reparametrised_scores
from dalcrf._method.linear_maps import consistency, moments, send_to_nodes
from dalcrf._method.problem import Cliques, Problem
from dalcrf._method.roundoff import epsilon
from dalcrf._runtime.derivatives import self_adjoint

_TOLERANCE = 16  # The residual to reach, in units of ε times the size of the answer.
_FLOOR = 2  # Or in units of ε times the size of the first guess, whose rounding stays in the answer.
_FINEST = 1e-11  # Aiming lower in float64 gains nothing.
_LEAST_ITERATIONS, _PER_CLIQUE, _MOST_ITERATIONS = 2000, 4, 200_000  # News crosses one clique an iteration.


class Change(NamedTuple):
    """Something in the shapes of the nodes' and the groups' tables, and of the weights."""

    tables: tuple[Tables, ...]
    weights: tuple[Tensor, ...]


class Point(NamedTuple):
    """A vector of the system: w, each group's ξ, and that of any hard constraints."""

    weights: tuple[Tensor, ...]
    multipliers: tuple[AtEnds, ...]
    counts: Tensor | None


def one_block(problem: Problem) -> tuple[Any, ...]:
    """Return the nodes and the groups of a problem that is one block."""
    return take(problem.cliques, 0)


def reparametrised_tables(problem: Problem, point: Point) -> tuple[Tables, ...]:
    """Return z for the nodes and for each group of a problem that is one block."""
    nodes, *groups = one_block(problem)
    weights = problem.tied(point.weights)
    received = jnp.zeros((len(nodes.weight), *nodes.features.table), nodes.weight.dtype)
    for group, multipliers in zip(groups, point.multipliers, strict=True):
        received = send_to_nodes(group, multipliers, received)
    if problem.counts is not None:
        received -= problem.counts.adjoint(point.counts, received.shape)
    return tuple(map(reparametrised_scores, (nodes, *groups), weights, (received.T, *point.multipliers)))


class Linearisation(Pytree):
    """A problem of one block, without its offsets, and the tables at which it is linearised.

    Each connected component of an inference is solved for itself, so that its accuracy owes nothing to the
    others. Where weights join them, all count as one.
    """

    problem: Problem
    support: tuple[Tables, ...]

    @classmethod
    def at(cls, problem: Problem, best: tuple[Tables, ...], multipliers: Tensor | None) -> "Linearisation":
        """Linearise at the cliques' maximisers. The hard constraints with no multiplier do not bind."""
        problem = problem.with_cliques(cliques.replace(offsets=None) for cliques in problem.cliques)
        counts = problem.counts
        off = None
        if counts is not None and multipliers is not None:
            binding = (multipliers != 0) | (counts.lower == counts.upper)
            off = binding * jnp.abs(
                counts.sums(best[0].T) - jnp.where(multipliers > 0, counts.upper, counts.lower)
            )
            counts = counts.replace(weights=counts.weights * binding[counts.rows])
        self = cls(problem.replace(counts=counts), best)
        # Where ξ sits at the end of its interval, maximisers have stray entries as large as the residual.
        residual = self.highest((None, *(largest(jnp.abs(own)) for own in self.violations(best)), off))
        noise = self.on_cliques(jnp.minimum(residual + epsilon(residual), 1e-3))
        return self.replace(support=tuple(map(problem.entropy._support, best, noise)))

    @property
    def block(self) -> tuple[Any, ...]:
        return one_block(self.problem)

    def violations(self, tables: tuple[Tables, ...]) -> list[AtEnds]:
        """Apply each group's rows of A."""
        return [consistency(c, tables[0].T, own) for c, own in zip(self.block[1:], tables[1:], strict=True)]

    def response(self, scores: tuple[Tables, ...]) -> tuple[Tables, ...]:
        """Apply J."""
        sides = zip(self.block, self.support, scores, strict=True)
        return tuple(
            jnp.where(c.weight > 0, self.problem.entropy._response(p, z, c.degrees), 0) for c, p, z in sides
        )

    def residual(self, moved: Change, direct: tuple[Tensor, ...]) -> Point:
        """Return minus what a move leaves of the two conditions."""
        sides = zip(self.block, moved.tables, moved.weights, direct, strict=True)
        counts = self.problem.counts
        regularization = self.problem.regulariser.strength
        return Point(
            tuple(-(regularization * w + moments(c, tables) + own) for c, tables, w, own in sides),
            tuple(
                c.weight * own for c, own in zip(self.block[1:], self.violations(moved.tables), strict=True)
            ),
            counts and counts.sums(moved.tables[0].T),
        )

    def diagonal(self) -> Point:
        """Estimate the system's diagonal, to precondition with."""
        problem = self.problem
        nodes, *groups = self.block
        mobility = tuple(map(problem.entropy._mobility, self.support, (c.degrees for c in self.block)))
        weights = tuple(
            problem.regulariser.strength
            + gram * divide((c.weight * total(m)).sum(), c.weight.sum() * m[..., 0].size)
            for c, m, gram in zip(self.block, mobility, problem.gram, strict=True)
        )
        rows = divide(mobility[0], nodes.weight).T
        counts = problem.counts

        def at_the_ends(group: Cliques, own: Tables) -> AtEnds:
            diagonal = edge_marginals(own, rows.shape[1]) + group.weight * at_ends(rows, group.ends)
            # A label of next to no mass moves by less than rounding, which must not be scaled up.
            return group.weight * (diagonal + epsilon(rows) * largest(diagonal))

        on_counts = counts and counts.replace(weights=counts.weights**2).sums(
            rows + epsilon(rows) * rows.max()
        )
        rest = tuple(map(at_the_ends, groups, mobility[1:])), on_counts
        return Point(weights, *jax.tree.map(lambda own: jnp.where(own > 0, own, 1), rest))

    def summed(self, cliques: Iterable[PerClique | None], weights: Iterable[Tensor] = ()) -> Tensor:
        """Sum values on the nodes, the groups, the hard constraints and the weights, over each component."""
        return self._reduce(jnp.sum, jax.ops.segment_sum, cliques, weights)

    def highest(self, cliques: Iterable[PerClique | None], weights: Iterable[Tensor] = ()) -> Tensor:
        """Take the maximum of values that are not negative, over each component."""
        return jnp.maximum(self._reduce(jnp.max, jax.ops.segment_max, cliques, weights), 0)

    def on_cliques(self, values: Tensor) -> tuple[PerClique, ...]:
        """Give each node, each clique of each group and each hard constraint the value of its component."""
        return tuple(values[0] if own is None else values[own] for own in self._components())

    def _components(self) -> list[Tensor | None]:
        own = [cliques.component for cliques in self.block]
        counts = self.problem.counts
        return [*own, counts and own[0][counts.owners]]

    def times(self, factors: Tensor, change: Change) -> Change:
        """Multiply each component's part by its factor."""
        tables = tuple(map(jnp.multiply, change.tables, self.on_cliques(factors)))
        return Change(tables, tuple(factors[0] * w for w in change.weights))

    def _reduce(
        self,
        whole: Callable[..., Array],
        by_segment: Callable[..., Array],
        cliques: Iterable[PerClique | None],
        weights: Iterable[Tensor],
    ) -> Tensor:
        sides = [(c, v) for c, v in zip(self._components(), cliques, strict=False) if v is not None]
        if self.block[0].component is None:
            parts = [whole(values, initial=0) for values in (*(v for _, v in sides), *weights)]
            return whole(jnp.stack(parts))[None]
        components, values = (jnp.concatenate(parts) for parts in zip(*sides, strict=True))
        return by_segment(values, components, len(self.block[0].weight))


def respond(
    problem: Problem, linearise: Callable[[], Linearisation], direct: Change, inputs: object
) -> Change:
    """Return the move of the tables and the weights, or NaN in a component whose solve fails.

    Args:
        linearise: Gives the problem at its optimum. It runs only if the move is used.
        direct: The change of z + ∇h and of λw + Ψ(p - y), with p, w and ξ held.
        inputs: What the problem depends on, as `self_adjoint` takes them.
    """
    # With the cliques' weights in, the map is symmetric.
    forces = tuple(c.weight * scores for c, scores in zip(one_block(problem), direct.tables, strict=True))
    return self_adjoint(lambda change: _solve(linearise(), change), direct._replace(tables=forces), inputs)


class _Iterate(NamedTuple):
    """The state of the iteration. `square` is the residual's, preconditioned, and `floor` its least goal."""

    moved: Change
    residual: Point
    direction: Point
    square: Tensor
    floor: Tensor
    going: Mask
    count: Count


def _solve(system: Linearisation, forces: Change) -> Change:
    block = system.block
    diagonal = system.diagonal()
    regularization = system.problem.regulariser.strength
    scores = [
        jnp.where(p > 0, f, 0) * divide(1.0, c.weight)
        for c, p, f in zip(block, system.support, forces.tables, strict=True)
    ]
    start = Change(system.response(tuple(scores)), forces.weights)
    # At unit size, squares neither underflow nor overflow.
    unit = system.highest((largest(jnp.abs(t)) for t in start.tables), tuple(map(jnp.abs, start.weights)))
    tables, direct = system.times(divide(1.0, unit), start)
    start = Change(tables, tuple(map(jnp.zeros_like, direct)))

    def dot(first: Point, second: Point) -> Tensor:
        products = jax.tree.map(jnp.multiply, first, second)
        return system.summed((None, *map(total, products.multipliers), products.counts), products.weights)

    def size(moved: Change) -> Tensor:
        squares = (
            c.weight * system.problem.entropy.curvature(p, c.degrees)[0] * total(t * t)
            for c, p, t in zip(block, system.support, moved.tables, strict=True)
        )
        return system.summed(squares, tuple(regularization * w * w for w in moved.weights))

    def iterate(now: _Iterate) -> _Iterate:
        scores = reparametrised_tables(system.problem, now.direction)
        step = Change(system.response(scores), now.direction.weights)
        terms = (c.weight * total(z * d) for c, z, d in zip(block, scores, step.tables, strict=True))
        curvature = system.summed(terms, tuple(regularization * w * w for w in step.weights))
        length = jnp.where(now.going, divide(dot(now.residual, now.direction), curvature), 0)
        moved = jax.tree.map(jnp.add, now.moved, system.times(length, step))
        # No step could undo what rounding adds to a table's sum, and the search for one would diverge.
        moved = moved._replace(
            tables=tuple(t - scaled(p, total(t)) for t, p in zip(moved.tables, system.support, strict=True))
        )

        residual = system.residual(moved, direct)
        eased = jax.tree.map(jnp.divide, residual, diagonal)
        square = dot(residual, eased)
        reached = size(moved)
        eps = epsilon(unit)
        floor = jnp.where(now.count == 0, (_FLOOR * eps) ** 2 * (reached + square), now.floor)
        going = now.going & (square > jnp.maximum(_TOLERANCE * eps, _FINEST) ** 2 * reached + floor)
        keep = jnp.where(going, divide(square, now.square), 0)
        _, *groups, on_counts = system.on_cliques(keep)
        keeps = Point((keep[0],) * len(direct), tuple(groups), None if eased.counts is None else on_counts)
        direction = jax.tree.map(lambda new, own, old: new + own * old, eased, keeps, now.direction)
        return _Iterate(moved, residual, direction, square, floor, going, now.count + 1)

    limit = min(_LEAST_ITERATIONS + _PER_CLIQUE * sum(len(c.weight) for c in block), _MOST_ITERATIONS)
    # With no direction the first turn only measures, which then need not be compiled twice.
    none = jax.tree.map(jnp.zeros_like, diagonal._replace(weights=direct))
    zero = jnp.zeros_like(unit)
    first = _Iterate(start, none, none, zero, zero, zero == 0, jnp.int32(0))
    last = lax.while_loop(lambda now: now.going.any() & (now.count < limit), iterate, first)
    return system.times(jnp.where(last.going | ~jnp.isfinite(last.square), jnp.nan, unit), last.moved)
