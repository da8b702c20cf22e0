"""Which connected components are narrow enough to be solved exactly. Only a component's own shape decides."""

import math
from collections.abc import Sequence

import numpy as np
import scipy.sparse

from dalcrf._data.segments import components, links
from dalcrf._data.shapes import Mask, Scopes
from dalcrf._elimination.order import HOPELESS, fixed_orders
from dalcrf._elimination.plan import Factors, adjacency_of, pieces

LARGEST_TABLE = 4096
"""A component is narrow if eliminating it needs no table with more entries, or none beyond its own."""


def wide_nodes(groups: Sequence[Scopes], count: int, labels: int, *, entries_in_all: int = 0) -> Mask:
    """Mark the nodes of the components that are not narrow.

    Args:
        groups: The nodes of the edges and of each group of factors. A row of -1 is padding.
        count: The number of nodes.
        entries_in_all: A component is narrow too if all its tables together have no more.
    """
    wide = np.zeros(count, bool)
    tables = [Factors(np.arange(count)[:, None], ()), *(Factors(scopes, ()) for scopes in groups)]
    if any(scopes.shape[1] > HOPELESS for scopes in groups):
        huge = [scopes[scopes[:, 0] >= 0, 0] for scopes in groups if scopes.shape[1] > HOPELESS]
        wide[np.concatenate(huge)] = True
        wide = spread_over_components(wide, groups)
        tables = [table for table in tables if table.nodes.shape[1] <= HOPELESS]
    for alike in pieces(with_loops(groups, count) & ~wide, tables, math.inf):
        if len(alike.scopes[0]) > 1:
            own_table = max(scopes.shape[1] for scopes in alike.scopes if len(scopes))
            wide[alike.rows[0]] = not _is_narrow(
                adjacency_of(alike.scopes), labels, own_table, entries_in_all
            )
    return wide


def _is_narrow(adjacency: scipy.sparse.csr_array, labels: int, own_table: int, entries_in_all: int) -> bool:
    return any(
        order.width < own_table
        or labels ** (order.width + 1) <= LARGEST_TABLE
        or order.bits <= math.log2(max(entries_in_all, 1))
        for order in fixed_orders(adjacency, labels, max(LARGEST_TABLE, entries_in_all, labels**own_table))
    )


def with_loops(groups: Sequence[Scopes], count: int) -> Mask:
    """Mark the nodes of the components that are no trees of edges and factors."""
    pairs = links(*groups)
    live = pairs[:, 0] >= 0
    component = components(pairs, live, count)
    surplus = np.bincount(component[pairs[live, 0]], minlength=count) - np.bincount(
        component, minlength=count
    )
    return surplus[component] >= 0


def spread_over_components(marks: Mask, groups: Sequence[Scopes]) -> Mask:
    """Mark the whole of each component that has a marked node."""
    pairs = links(*groups)
    component = components(pairs, pairs[:, 0] >= 0, len(marks))
    return np.isin(component, component[marks])
