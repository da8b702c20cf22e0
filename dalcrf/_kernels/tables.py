"""Sums and products over tables, and moves between the ends of cliques and their nodes.

Node tables are [K, cliques], edge tables [K, K, cliques], and so on. With the clique axis last, vector lanes
run across cliques. Whatever lives at the ends of cliques is [ends, K, cliques], with zeros for the labels
past the end of an axis. Cliques look their nodes up in an array with a row for each.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dalcrf._data.arrays import AtEnds, EdgeTables, Ends, NodeRows, PerClique, Tables, pad_rows
from dalcrf._kernels.fusion import materialised, out_of_place, unfused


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


def contract(subscripts: str, *operands: Array) -> Array:
    """Take an `einsum` in full precision, which GPUs and TPUs do not by default."""
    return jnp.einsum(subscripts, *operands, precision="highest")


def axis_sums(values: tuple[Tables, ...], axis: int) -> tuple[Array, ...]:
    """Sum each array over all axes of its tables but one."""
    *table, cliques = values[0].shape
    if len(table) == 2:
        return sums(values, 1 - axis)
    shape = math.prod(table[:axis]), table[axis], math.prod(table[axis + 1 :]), cliques
    return sums(sums(tuple(tables.reshape(shape) for tables in values), 2), 0)


def line_sums(*values: Tables, labels: int | None = None) -> tuple[AtEnds, ...]:
    """Take each array's `axis_sums` along every axis. K is `labels`, or else the length of the first."""
    axes = [axis_sums(values, axis) for axis in range(values[0].ndim - 1)]
    return tuple(
        jnp.stack([pad_rows(line, labels or len(values[0])) for line in lines])
        for lines in zip(*axes, strict=True)
    )


def spread(values: AtEnds, table: Sequence[int] | None = None) -> Tables:
    """Give each entry the sum of its labels' values. The default shape of a table is K along each axis."""
    table = table or [values.shape[1]] * len(values)
    return _outer(
        operator.add, [line[:length] for line, length in zip(materialised(values), table, strict=True)]
    )


def scale_axis(tables: Tables, factors: Array, axis: int) -> Tables:
    """Multiply each entry by the factor of its label along one axis."""
    return tables * _along(materialised(factors), axis, tables.ndim - 1)


def outer(*lines: Array) -> Tables:
    """Give each entry the product of its labels' values, one from each line."""
    return _outer(operator.mul, [*map(materialised, lines)])


def outer_sum(*lines: Array) -> Tables:
    """Give each entry the sum of its labels' values, one from each line."""
    return _outer(operator.add, [*map(materialised, lines)])


def _outer(combine: Callable[[Array, Array], Array], lines: list[Array]) -> Tables:
    return functools.reduce(combine, (_along(line, axis, len(lines)) for axis, line in enumerate(lines)))


def _along(line: Array, axis: int, axes: int) -> Tables:
    return jnp.expand_dims(line, [other for other in range(axes) if other != axis])


IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def lanes(array: Array, index: Array) -> Array:
    """Look up cliques along the last axis."""
    return jnp.asarray(array).at[..., index].get(**IN_BOUNDS)


def add_in_lanes(array: Array, index: Array, values: Array) -> Array:
    """Add to cliques along the last axis."""
    # XLA transposes the values. It does so several times faster in a kernel that also computes something.
    return array.at[..., index].add(out_of_place(values.T).T, **IN_BOUNDS)


def at_ends(rows: NodeRows, ends: Ends) -> AtEnds:
    """Look up the nodes at the ends of each edge or factor."""
    return unfused(rows.at[ends].get(**IN_BOUNDS).swapaxes(1, 2))


def add_at_ends(rows: NodeRows, ends: Ends, values: AtEnds) -> NodeRows:
    """Add each end's values to its node."""
    return rows.at[ends].add(unfused(values).swapaxes(1, 2), **IN_BOUNDS)


def node_rows(blocks: Array) -> NodeRows:
    """Turn node tables [blocks, K, nodes] into a row per node."""
    return blocks.swapaxes(1, 2).reshape(-1, blocks.shape[1])


def rows_by_block(rows: NodeRows, blocks: int) -> Array:
    """Cut rows into [blocks, nodes, K]. `node_tables` finishes undoing `node_rows`, a block at a time."""
    return rows.reshape(blocks, -1, rows.shape[1])


def node_tables(rows: NodeRows) -> Tables:
    """Put the clique axis of one block's rows last."""
    return unfused(rows.T)


def edge_marginals(tables: EdgeTables, labels: int | None = None) -> AtEnds:
    """Take the row sums and the column sums: the edges' half of A."""
    return line_sums(tables, labels=labels)[0]
