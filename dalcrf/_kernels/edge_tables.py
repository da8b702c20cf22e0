"""The axes of tables over several nodes: an edge's rows and columns, whole or in slots, or a factor's.

Whatever lives at the ends is [n, K, cliques], with zeros for the labels past the end of an axis.
"""

import functools
import math
import operator
from collections.abc import Sequence

import jax.numpy as jnp

from dalcrf._data.shapes import AtEnds, Tables, Tensor
from dalcrf._kernels.fusion import materialised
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
    values = materialised(values)
    return functools.reduce(operator.add, (_along(own, axis, table) for axis, own in enumerate(values)))


def scale_axis(tables: Tables, factors: Tensor, axis: int) -> Tables:
    """Multiply each entry by the factor of its label along one axis."""
    return tables * _along(materialised(factors), axis, tables.shape[:-1])


def outer(*lines: Tensor) -> Tables:
    """Return each clique's table of rank one."""
    table = [len(line) for line in lines]
    return functools.reduce(
        operator.mul, (_along(materialised(line), axis, table) for axis, line in enumerate(lines))
    )


def outer_sum(*lines: Tensor) -> Tables:
    """Give each entry of each clique's table the sum of its labels' values, one from each line."""
    table = [len(line) for line in lines]
    return functools.reduce(
        operator.add, (_along(materialised(line), axis, table) for axis, line in enumerate(lines))
    )


def _along(line: Tensor, axis: int, table: Sequence[int]) -> Tables:
    return jnp.expand_dims(line[: table[axis]], [other for other in range(len(table)) if other != axis])
