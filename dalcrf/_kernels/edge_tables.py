"""Rows and columns of edge tables, whether those hold all pairs of labels or only their `slots`."""

import jax.numpy as jnp

from dalcrf._data.shapes import AtEnds, EdgeTables, Tensor, assert_shape
from dalcrf._kernels.fusion import materialised
from dalcrf._kernels.tables import sums


def line_sums(*values: EdgeTables) -> tuple[AtEnds, ...]:
    """Sum each array along rows and along columns."""
    assert_shape(values, (None, None, None))
    return tuple(map(jnp.stack, zip(sums(values, 1), sums(values, 0), strict=True)))


def spread(values: AtEnds) -> EdgeTables:
    """Give each entry its row's value plus its column's."""
    assert_shape(values, (2, None, None))
    values = materialised(values)
    return values[0][:, None] + values[1][None]


def scale_rows(tables: EdgeTables, factors: Tensor) -> EdgeTables:
    """Multiply each row by its factor, from [K, edges]."""
    return tables * materialised(factors)[:, None]


def scale_columns(tables: EdgeTables, factors: Tensor) -> EdgeTables:
    """Multiply each column by its factor, from [K, edges]."""
    return tables * materialised(factors)


def outer(rows: Tensor, columns: Tensor) -> EdgeTables:
    """Return each edge's table of rank one."""
    return materialised(rows)[:, None] * materialised(columns)
