"""The ends of edges and factors: sums along the axes of their tables, and moves to and from their nodes.

Whatever lives at the ends is [ends, K, cliques], with zeros for the labels past the end of an axis. Cliques
look their nodes up in an array with a row for each.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from dalcrf._data.shapes import AtEnds, EdgeTables, Ends, NodeRows, Tables, Tensor
from dalcrf._kernels.fusion import materialised, out_of_place, unfused
from dalcrf._kernels.tables import sums


def axis_sums(values: tuple[Tables, ...], axis: int) -> tuple[Tensor, ...]:
    """Sum each array over all axes of its tables but one."""
    *table, cliques = values[0].shape
    if len(table) == 2:
        return sums(values, 1 - axis)
    shape = math.prod(table[:axis]), table[axis], math.prod(table[axis + 1 :]), cliques
    return sums(sums(tuple(own.reshape(shape) for own in values), 2), 0)


def line_sums(*values: Tables, labels: int | None = None) -> tuple[AtEnds, ...]:
    """Take each array's `axis_sums` along every axis. K is `labels`, or else the length of the first."""
    axes = [axis_sums(values, axis) for axis in range(values[0].ndim - 1)]
    return tuple(
        jnp.stack([padded_line(line, labels or len(values[0])) for line in lines])
        for lines in zip(*axes, strict=True)
    )


def padded_line(line: Tensor, labels: int) -> Tensor:
    """Add zeros to [k, cliques] until it has so many labels."""
    return line if len(line) == labels else jnp.pad(line, [(0, labels - len(line)), (0, 0)])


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


def lanes(array: Array, index: Tensor) -> Array:
    """Look up cliques along the last axis."""
    return jnp.asarray(array).at[..., index].get(**IN_BOUNDS)


def add_in_lanes(array: Array, index: Tensor, values: Array) -> Array:
    """Add to cliques along the last axis."""
    # XLA transposes the values. It does so several times faster in a kernel that also computes something.
    return array.at[..., index].add(out_of_place(values.T).T, **IN_BOUNDS)


def at_ends(rows: NodeRows, ends: Ends) -> AtEnds:
    """Look up the nodes at the ends of each edge or factor."""
    return unfused(rows.at[ends].get(**IN_BOUNDS).swapaxes(1, 2))


def add_at_ends(rows: NodeRows, ends: Ends, values: AtEnds) -> NodeRows:
    """Add each end's values to its node."""
    return rows.at[ends].add(unfused(values).swapaxes(1, 2), **IN_BOUNDS)


def node_rows(blocks: Tensor) -> NodeRows:
    """Turn node tables [blocks, K, nodes] into a row per node."""
    return blocks.swapaxes(1, 2).reshape(-1, blocks.shape[1])


def rows_by_block(rows: NodeRows, blocks: int) -> Tensor:
    """Cut rows into [blocks, nodes, K]. `node_tables` finishes undoing `node_rows`, a block at a time."""
    return rows.reshape(blocks, -1, rows.shape[1])


def node_tables(rows: NodeRows) -> Tables:
    """Put the clique axis of one block's rows last."""
    return unfused(rows.T)


def edge_marginals(tables: EdgeTables, labels: int | None = None) -> AtEnds:
    """Take the row sums and the column sums: the edges' half of A."""
    return line_sums(tables, labels=labels)[0]
