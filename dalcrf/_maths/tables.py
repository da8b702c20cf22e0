"""Sums over tables. Node tables are [K, cliques] and edge tables [K, K, cliques].

With the clique axis last, vector lanes run across cliques.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

FORBIDDEN = -1e30
"""Stands for a score of -inf. Its entry holds exactly 0, and unlike -inf it gives 0 when multiplied by that."""


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def sums(arrays: tuple[Array, ...], axis: int) -> tuple[Array, ...]:
    """Sum several arrays of one shape along one axis, in a single pass.

    On CPU, XLA fuses and vectorises a reduction with several operands along one short axis. `jnp.sum`
    takes a path that is 3 to 10 times slower.
    """
    zeros = tuple(jnp.zeros((), array.dtype) for array in arrays)
    return lax.reduce(arrays, zeros, lambda a, b: tuple(map(lax.add, a, b)), (axis,))


@sums.defjvp
def _sums_jvp(axis: int, primals: Any, tangents: Any) -> Any:
    return sums(primals[0], axis), tuple(tangent.sum(axis) for tangent in tangents[0])


def totals(*tables: Array) -> tuple[Array, ...]:
    """Sum each array over all axes but the last."""
    tables = tuple(jnp.broadcast_arrays(*tables))
    while tables[0].ndim > 1:
        tables = sums(tables, tables[0].ndim - 2)
    return tables


def total(tables: Array) -> Array:
    """Sum over all axes but the last."""
    return totals(tables)[0]


def largest(tables: Array) -> Array:
    """Take each table's maximum."""
    while tables.ndim > 1:
        tables = tables.max(axis=-2)
    return tables


def divide(numerator: Array, denominator: Array, otherwise: Any = 0.0) -> Array:
    """Divide where the denominator is positive, with no NaN elsewhere, in derivatives either."""
    positive = denominator > 0
    return jnp.where(positive, numerator / jnp.where(positive, denominator, 1), otherwise)


def cliques_last(array: Any) -> Any:
    """Move the clique axis from where users have it to where the maths has it."""
    return array.transpose(*range(1, array.ndim), 0)


def cliques_first(array: Any) -> Any:
    """Undo `cliques_last`."""
    return array.transpose(-1, *range(array.ndim - 1))
