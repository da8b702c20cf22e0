"""Derivatives of a forest's log Z and of its marginals. The `Beliefs` themselves carry none.

The marginals are the gradient of log Z. So their own derivative is a symmetric map, and one pass of forward
differentiation through the messages serves reverse mode as well.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from dalcrf._data.arrays import constant
from dalcrf._data.entry import usual_settings
from dalcrf._data.shapes import EdgeTables, NodeRows, PerClique, Scalar
from dalcrf._kernels.pair_scores import PairScores, Tabled
from dalcrf._method.roundoff import accurate_sum
from dalcrf._runtime import krylov
from dalcrf._runtime.derivatives import first_order_only
from dalcrf._trees.sum_product import Beliefs, Field, edge_tables, edge_terms, pair_slopes, sum_product

Slopes = tuple[NodeRows, PairScores]


@jax.custom_jvp
def log_partition(field: Field, weight: PerClique, beliefs: Beliefs) -> Scalar:
    """Return log Z, with a weight for each node that is constant within a tree."""
    return accurate_sum(weight * beliefs.values)[0]


@log_partition.defjvp
@usual_settings()
def _log_partition_jvp(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    field, weight, beliefs = primals
    change, weight_change, _ = tangents
    slopes = jax.tree.leaves(_gradient(field, weight, beliefs))
    along = sum(
        (slope * part).sum() for slope, part in zip(slopes, jax.tree.leaves(_scores(change)), strict=True)
    )
    return log_partition(*primals), along + (_shares(field, beliefs) * weight_change).sum()


def marginals(field: Field, beliefs: Beliefs, tables: EdgeTables) -> tuple[NodeRows, EdgeTables]:
    """Return the nodes' marginals and the given tables of the slots, as functions of the field."""
    pairs = Tabled(jnp.broadcast_to(field.pairs.tables(), tables.shape))
    return _marginals(field.replace(pairs=pairs), beliefs, tables)


@jax.custom_jvp
def _marginals(field: Field, beliefs: Beliefs, tables: EdgeTables) -> tuple[NodeRows, EdgeTables]:
    return beliefs.nodes.T, tables


@_marginals.defjvp
@usual_settings()
def _marginals_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    def read(field: Field, beliefs: Beliefs) -> Slopes:
        return beliefs.nodes.T, Tabled(edge_tables(field, beliefs))

    nodes, pairs = _curvature(read, primals[0], _scores(tangents[0]))
    return _marginals(*primals), (nodes, pairs.tables())


@jax.custom_jvp
def _shares(field: Field, beliefs: Beliefs) -> PerClique:
    """Return each node's share of log Z."""
    return beliefs.values


@_shares.defjvp
@usual_settings()
def _shares_jvp(primals: tuple, tangents: tuple) -> tuple[PerClique, PerClique]:
    field, beliefs = first_order_only(primals)
    change = tangents[0]
    on_edges = jax.jvp(
        lambda pairs: edge_terms(field.replace(pairs=pairs), beliefs), (field.pairs,), (change.pairs,)
    )[1]
    return _shares(*primals), (beliefs.nodes.T * change.nodes).sum(1) + field.schedule.onto_later(on_edges)


@jax.custom_jvp
def _gradient(field: Field, weight: PerClique, beliefs: Beliefs) -> Slopes:
    return _slopes(field, beliefs, weight)


@_gradient.defjvp
@usual_settings()
def _gradient_jvp(primals: tuple, tangents: tuple) -> tuple[Slopes, Slopes]:
    field, weight, beliefs = primals
    bent = _curvature(functools.partial(_slopes, weight=weight), field, _scores(tangents[0]))
    weighed = jax.jvp(lambda weight: _slopes(field, beliefs, weight), (weight,), (tangents[1],))[1]
    return _gradient(*primals), jax.tree.map(jnp.add, bent, weighed)


def _scores(field: Field) -> Slopes:
    return field.nodes, field.pairs


def _slopes(field: Field, beliefs: Beliefs, weight: PerClique) -> Slopes:
    return (beliefs.nodes * weight).T, pair_slopes(field, beliefs, weight[field.schedule.later])


def _curvature(read: Callable[[Field, Beliefs], Slopes], field: Field, change: Slopes) -> Slopes:
    """Return how a gradient of log Z, which `read` takes from the beliefs, moves with the scores."""
    inputs = field
    field = constant(field)

    def found(scores: Slopes) -> Slopes:
        moved = Field(field.schedule, *scores)
        return read(moved, sum_product(moved))

    return krylov.self_adjoint(lambda change: jax.jvp(found, (_scores(field),), (change,))[1], change, inputs)
