"""Tables of fixed scores, which are prepared on the host or in a trace. The clique axis is last."""

import numpy as np

from dalcrf._data.arrays import constant, namespace, surely
from dalcrf._data.shapes import NodeRows, PerClique, Scalar, Tables, Tensor

FORBIDDEN = -1e30
"""Stands for a score of -inf. Its entry holds exactly 0, which times -inf would be NaN."""


def cliques_last(array: Tensor) -> Tensor:
    """Move the clique axis from where users have it to where the maths has it."""
    return array.transpose(*range(1, array.ndim), 0)


def cliques_first(array: Tensor) -> Tensor:
    """Undo `cliques_last`."""
    return array.transpose(-1, *range(array.ndim - 1))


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


def scale(scores: Tensor, factor: Scalar) -> Tensor:
    """Multiply scores by a positive number. Forbidden ones become `FORBIDDEN`, with no derivative."""
    xp = namespace(scores, factor)
    allowed = scores > FORBIDDEN
    return xp.where(allowed, xp.maximum(xp.where(allowed, scores, 0) * factor, FORBIDDEN), FORBIDDEN)
