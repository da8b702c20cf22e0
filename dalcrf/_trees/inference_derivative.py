"""Derivatives of the tree-reweighted bound and of its marginals.

The marginals are the bound's gradient. So their own derivative is a symmetric map, and one pass of forward
differentiation through the messages serves reverse mode as well.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from dalcrf._data.arrays import constant
from dalcrf._data.entry import usual_settings
from dalcrf._data.shapes import EdgeTables, NodeRows, PerClique, Scalar, Tables
from dalcrf._kernels.pair_scores import PairScores, Tabled
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._method.roundoff import accurate_sum, epsilon
from dalcrf._runtime import krylov
from dalcrf._runtime.derivatives import first_order_only
from dalcrf._trees.descent import centred
from dalcrf._trees.reweighted import Beliefs, Field, edge_tables, edge_terms, pair_slopes, sum_product

Slopes = tuple[NodeRows, PairScores]
Solution = tuple[Beliefs, Tables | None]
"""The beliefs at the optimum, and with loops the messages that give them. Neither carries a derivative."""

_MEMORY, _MOST_STEPS = 24, 2400  # The directions that the linear solve keeps, and those that it may try.


@jax.custom_jvp
def bound(field: Field, weight: PerClique, solution: Solution) -> Scalar:
    """Return the bound, with a weight for each node that is constant within a component."""
    return accurate_sum(weight * solution[0].bounds)[0]


@bound.defjvp
@usual_settings()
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
@usual_settings()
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
@usual_settings()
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
@usual_settings()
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
    inputs, field = field, constant(field)

    def found(scores: Slopes, messages: Tables | None) -> Slopes:
        moved = Field(field.schedule, *scores)
        return read(moved, sum_product(moved, messages))

    def respond(change: Slopes) -> Slopes:
        moved = None if messages is None else _message_change(field, messages, change)
        return jax.jvp(found, (_scores(field), messages), (change, moved))[1]

    return krylov.self_adjoint(respond, change, inputs)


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

    direct, unit = next_change(change, jnp.zeros_like(messages)), epsilon(messages)
    return krylov.solve(
        unexplained, direct, memory=_MEMORY, steps=_MOST_STEPS, aim=unit**0.75, limit=unit**0.4
    )
