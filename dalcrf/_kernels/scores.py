"""Summaries of tables of fixed scores, on the host or in a trace. The clique axis is last."""

import numpy as np

from dalcrf._data.arrays import constant, namespace, surely
from dalcrf._data.shapes import NodeRows, PerClique, Tables
from dalcrf._kernels.tables import FORBIDDEN


def max_normalise(tables: Tables) -> tuple[Tables, PerClique]:
    """Subtract each table's best score, since float32 could not hold the differences beside a large one.

    Also return those best scores, with no derivative. A table that allows nothing becomes all 0.
    """
    xp = namespace(tables)
    best = constant(tables).max(_axes(tables))
    dead = best <= FORBIDDEN
    tables = tables - xp.where(dead, 0, best)
    return tables if surely(~dead.any()) else xp.where(dead, 0, tables), best


def max_normalised_rows(rows: NodeRows) -> NodeRows:
    """Subtract the best score from each row that allows some label."""
    best = constant(rows).max(1, keepdims=True)
    return rows - namespace(rows).where(best > FORBIDDEN, best, 0)


def worst(tables: Tables) -> PerClique:
    """Return each max-normalised table's lowest score that is not forbidden."""
    return tables.min(_axes(tables), where=tables > FORBIDDEN, initial=0)


def top_two_margins(tables: Tables) -> PerClique:
    """Return how far each max-normalised table's best score lies above its next, or inf if all are equal."""
    return -tables.max(_axes(tables), where=tables < 0, initial=-np.inf)


def finite(scores: Tables) -> Tables:
    """Put `FORBIDDEN` in the place of -inf."""
    return namespace(scores).maximum(scores, np.array(FORBIDDEN, scores.dtype))


def _axes(tables: Tables) -> tuple[int, ...]:
    return tuple(range(tables.ndim - 1))
