"""Derivatives of the tree-reweighted bound and of its marginals.

The marginals are the bound's gradient. So their own derivative is a symmetric map, and one pass of forward
differentiation through the messages serves reverse mode as well.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from dalcrf._data.shapes import EdgeTables, NodeRows, PerClique, Scalar, Tables
from dalcrf._kernels.pair_scores import PairScores, Tabled
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._method.roundoff import epsilon
from dalcrf._runtime.derivatives import first_order_only
from dalcrf._trees.descent import centred
from dalcrf._trees.reweighted import Beliefs, Field, edge_tables, edge_terms, pair_slopes, sum_product

Slopes = tuple[NodeRows, PairScores]
Solution = tuple[Beliefs, Tables | None]
"""The beliefs at the optimum, and with loops the messages that give them. Neither carries a derivative."""

_RESTART, _RESTARTS = 24, 100  # The directions that the linear solve keeps, and how often it starts afresh.


@jax.custom_jvp
def bound(field: Field, weight: PerClique, solution: Solution) -> Scalar:
    """Return the bound, with a weight for each node that is constant within a component."""
    return (weight * solution[0].bounds).sum()


@bound.defjvp
def _bound_jvp(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    (field, weight, solution), (change, weight_change, _) = primals, tangents
    slopes = jax.tree.leaves(_gradient(field, weight, solution))
    along = sum(
        (slope * part).sum() for slope, part in zip(slopes, jax.tree.leaves(_scores(change)), strict=True)
    )
    return bound(*primals), along + (_shares(field, solution) * weight_change).sum()


def marginals(field: Field, solution: Solution, tables: EdgeTables) -> tuple[NodeRows, EdgeTables]:
    """Return the nodes' marginals and the given tables of the slots, as functions of the field."""
    return _marginals(
        field.replace(pairs=Tabled(jnp.broadcast_to(field.pairs.tables(), tables.shape))), solution, tables
    )


@jax.custom_jvp
def _marginals(field: Field, solution: Solution, tables: EdgeTables) -> tuple[NodeRows, EdgeTables]:
    return solution[0].nodes.T, tables


@_marginals.defjvp
def _marginals_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    def read(field: Field, beliefs: Beliefs) -> Slopes:
        return beliefs.nodes.T, Tabled(edge_tables(field, beliefs))

    nodes, pairs = _curvature(read, primals[0], primals[1][1], _scores(tangents[0]))
    return _marginals(*primals), (nodes, pairs.tables())


@jax.custom_jvp
def _shares(field: Field, solution: Solution) -> PerClique:
    """Return each node's share of the bound."""
    return solution[0].bounds


@_shares.defjvp
def _shares_jvp(primals: tuple, tangents: tuple) -> tuple[PerClique, PerClique]:
    (field, (beliefs, _)), change = first_order_only(primals), tangents[0]
    on_edges = jax.jvp(
        lambda pairs: edge_terms(field.replace(pairs=pairs), beliefs), (field.pairs,), (change.pairs,)
    )[1]
    return _shares(*primals), (beliefs.nodes.T * change.nodes).sum(1) + field.schedule.onto_later(on_edges)


@jax.custom_jvp
def _gradient(field: Field, weight: PerClique, solution: Solution) -> Slopes:
    return _slopes(field, solution[0], weight)


@_gradient.defjvp
def _gradient_jvp(primals: tuple, tangents: tuple) -> tuple[Slopes, Slopes]:
    field, weight, (beliefs, messages) = primals
    bent = _curvature(functools.partial(_slopes, weight=weight), field, messages, _scores(tangents[0]))
    weighed = jax.jvp(lambda weight: _slopes(field, beliefs, weight), (weight,), (tangents[1],))[1]
    return _gradient(*primals), jax.tree.map(jnp.add, bent, weighed)


def _scores(field: Field) -> Slopes:
    return field.nodes, field.pairs


def _slopes(field: Field, beliefs: Beliefs, weight: PerClique) -> Slopes:
    return (beliefs.nodes * weight).T, pair_slopes(field, beliefs, weight[field.schedule.later])


def _curvature(
    read: Callable[[Field, Beliefs], Slopes], field: Field, messages: Tables | None, change: Slopes
) -> Slopes:
    """Return how a gradient of the bound, which `read` takes from the beliefs, moves with the scores."""
    field = first_order_only(field)

    def found(scores: Slopes, messages: Tables | None) -> Slopes:
        moved = Field(field.schedule, *scores)
        return read(moved, sum_product(moved, messages))

    def respond(_: object, change: Slopes) -> Slopes:
        moved = None if messages is None else _message_change(field, messages, change)
        return jax.jvp(found, (_scores(field), messages), (change, moved))[1]

    return lax.custom_linear_solve(lambda change: change, change, respond, symmetric=True)


def _message_change(field: Field, messages: Tables, change: Slopes) -> Tables:
    """Solve for the change that keeps the messages a fixed point. It is NaN if the solve fails."""
    plan, beliefs = field.schedule, sum_product(field, messages)
    chances, counts = beliefs.nodes[:, plan.later], plan.live & (beliefs.messages > FORBIDDEN / 2)

    def next_change(scores: Slopes, own: Tables) -> Tables:
        def passed(scores: Slopes, messages: Tables) -> Tables:
            return sum_product(Field(plan, *scores), messages).messages

        moved = jax.jvp(passed, (_scores(field), messages), (scores, own))[1]
        return jnp.where(counts, centred(jnp.where(counts, moved, 0), chances), 0)

    def unexplained(own: Tables) -> Tables:
        return own - next_change(jax.tree.map(jnp.zeros_like, change), own)

    direct = next_change(change, jnp.zeros_like(messages))
    size, unit = jnp.linalg.norm(direct), epsilon(direct)
    direct /= jnp.where(size > 0, size, 1)
    own = _least_residual(unexplained, direct, unit**0.75)
    return jnp.where(jnp.linalg.norm(unexplained(own) - direct) <= unit**0.4, own * size, jnp.nan)


def _least_residual(apply: Callable[[Tables], Tables], target: Tables, tolerance: float) -> Tables:
    """Solve apply(x) = target by restarted conjugate residuals. JAX's GMRES needs a transposable `apply`."""

    def cycle(carry: tuple) -> tuple:
        solution, residual, cycles = carry

        def extend(carry: tuple) -> tuple:
            directions, images, solution, residual, count = carry
            direction, image = residual, apply(residual)
            for _ in range(2):
                overlaps = jnp.tensordot(images, image, 2, precision="highest")
                direction -= jnp.tensordot(overlaps, directions, 1, precision="highest")
                image -= jnp.tensordot(overlaps, images, 1, precision="highest")
            scale = lax.rsqrt((image * image).sum() + 1e-36)
            direction, image = scale * direction, scale * image
            step = (image * residual).sum()
            history = directions.at[count].set(direction), images.at[count].set(image)
            return *history, solution + step * direction, residual - step * image, count + 1

        empty = jnp.zeros((_RESTART, *target.shape), target.dtype)
        start = empty, empty, solution, residual, 0
        inner = lax.while_loop(lambda carry: unmet(carry[3]) & (carry[4] < _RESTART), extend, start)
        return *inner[2:4], cycles + 1

    def unmet(residual: Tables) -> Scalar:
        return jnp.linalg.norm(residual) > tolerance

    start = jnp.zeros_like(target), target, 0
    return lax.while_loop(lambda carry: unmet(carry[1]) & (carry[2] < _RESTARTS), cycle, start)[0]
