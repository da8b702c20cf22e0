"""How the tables of a block of edges are held.

A store says which entries of each table exist. Values on those entries, be they μ, a change of μ or scores,
are arrays with the edge axis last, and an entropy sees them as it would whole tables.
"""

from typing import Protocol

import chex
import jax.numpy as jnp

from dalcrf._data.pytree import Pytree
from dalcrf._data.shapes import AtEnds, EdgeTables, Tables, Tensor
from dalcrf._kernels.fusion import materialised
from dalcrf._kernels.tables import sums


class EdgeStore(Protocol):
    """What A and Aᵀ need to know of the entries."""

    def sums(self, *values: Tables) -> tuple[AtEnds, ...]:
        """Sum each array along rows and along columns."""

    def spread(self, values: AtEnds) -> Tables:
        """Give each entry its row's value plus its column's."""


class AllEntries(Pytree):
    """The store that holds all K² entries of each table."""

    def sums(self, *values: EdgeTables) -> tuple[AtEnds, ...]:
        chex.assert_rank(values, 3)
        return tuple(map(jnp.stack, zip(sums(values, 1), sums(values, 0), strict=True)))

    def spread(self, values: AtEnds) -> EdgeTables:
        chex.assert_shape(values, (2, None, None))
        values = materialised(values)
        return values[0][:, None] + values[1][None]


DENSE = AllEntries()


def scale_rows(tables: EdgeTables, factors: Tensor) -> EdgeTables:
    """Multiply each row by its factor, from [K, edges]."""
    return tables * materialised(factors)[:, None]


def scale_columns(tables: EdgeTables, factors: Tensor) -> EdgeTables:
    """Multiply each column by its factor, from [K, edges]."""
    return tables * materialised(factors)


def outer(rows: Tensor, columns: Tensor) -> EdgeTables:
    """Return each edge's table of rank one."""
    return materialised(rows)[:, None] * materialised(columns)
