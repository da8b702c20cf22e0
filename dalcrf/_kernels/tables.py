"""Sums over tables. Node tables are [K, cliques], edge tables [K, K, cliques], and so on.

With the clique axis last, vector lanes run across cliques.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from dalcrf._data.shapes import PerClique, Tables
from dalcrf._kernels.fusion import materialised


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def sums(arrays: tuple[Array, ...], axis: int) -> tuple[Array, ...]:
    """Sum several arrays of one shape along one axis, in a single pass."""
    return _reduce(arrays, 0, lax.add, axis)


@sums.defjvp
def _sums_jvp(
    axis: int, primals: tuple[tuple[Array, ...]], tangents: tuple[tuple[Array, ...]]
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    return sums(primals[0], axis), tuple(tangent.sum(axis) for tangent in tangents[0])


def totals(*tables: Array) -> tuple[Array, ...]:
    """Sum each array over all axes but the last."""
    tables = tuple(map(_with_few_axes, jnp.broadcast_arrays(*tables)))
    while tables[0].ndim > 1:
        tables = sums(tables, tables[0].ndim - 2)
    return tables


def total(tables: Array) -> Array:
    """Sum over all axes but the last."""
    return totals(tables)[0]


def largest(tables: Array) -> Array:
    """Take each table's maximum, as a constant that has no derivative."""
    tables = _with_few_axes(tables)
    while tables.ndim > 1:
        tables = largest_along(tables, tables.ndim - 2)
    return tables


def _with_few_axes(tables: Array) -> Array:
    """Each axis costs a kernel. On two long ones, that is still quicker than one kernel for both."""
    entries = math.prod(tables.shape[:-1])
    return tables if tables.ndim <= 3 and entries > 16 else tables.reshape(entries, tables.shape[-1])


def largest_along(array: Array, axis: int) -> Array:
    """Take the maximum along one axis, as a constant that has no derivative."""
    return _reduce((lax.stop_gradient(array),), -jnp.inf, lax.max, axis)[0]


def first_largest(tables: Array) -> Array:
    """Return `argmax` along the first axis, which XLA itself does not vectorise."""
    places = jnp.arange(len(tables), dtype=tables.dtype)[:, None]
    at_peak = jnp.where(tables == largest_along(tables, 0), -places, 1 - len(tables))
    return (-largest_along(at_peak, 0)).astype(jnp.int32)


def _reduce(
    arrays: tuple[Array, ...], start: float, combine: Callable[[Array, Array], Array], axis: int
) -> tuple[Array, ...]:
    """Reduce along one axis, by the path that XLA fuses and vectorises on CPU.

    That path takes reductions with several operands over at most 32 entries, and is 3 to 10 times faster
    than that of `jnp.sum`. So a lone operand gets a companion, and a long axis is split if it can be.
    """
    shape = arrays[0].shape
    if 32 < shape[axis] <= 1024 and axis < len(shape) - 1 and (inner := _largest_factor(shape[axis])) > 1:
        split = *shape[:axis], shape[axis] // inner, inner, *shape[axis + 1 :]
        return _reduce(
            _reduce(tuple(a.reshape(split) for a in arrays), start, combine, axis + 1), start, combine, axis
        )
    if len(arrays) == 1:
        # The companion changes nothing, but XLA cannot know that, and so cannot drop it.
        companion = jnp.where(arrays[0] == arrays[0], start, arrays[0])
        return (combine(*_reduce((arrays[0], companion), start, combine, axis)),)
    starts = tuple(jnp.full((), start, array.dtype) for array in arrays)
    return lax.reduce(arrays, starts, lambda a, b: tuple(map(combine, a, b)), (axis,))


def _largest_factor(length: int) -> int:
    return max(factor for factor in range(1, 17) if length % factor == 0)


def scaled(tables: Tables, factors: PerClique) -> Tables:
    """Multiply each table by its own factor."""
    return tables * materialised(jnp.asarray(factors))


def positive(array: Array) -> Array:
    """Return max(array, 0), keeping NaN. On CPU this takes fewer instructions than `jnp.maximum`."""
    return jnp.where(array < 0, 0, array)


def rough_power(array: Array, exponent: float) -> Array:
    """Raise numbers from 0 up to a power below 1, to within 7%. On CPU, sqrt is not vectorised."""
    one = 127 << 23  # The bits of a float, less those of 1, are nearly its logarithm.
    bits = lax.bitcast_convert_type(array.astype(jnp.float32), jnp.int32) - one
    power = (bits.astype(jnp.float32) * exponent).astype(jnp.int32) + one
    return lax.bitcast_convert_type(power, jnp.float32).astype(array.dtype)
