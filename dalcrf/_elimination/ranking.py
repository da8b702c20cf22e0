"""The k best labellings by elimination, from max-marginals (Yanover and Weiss, 2003).

The labellings are divided into parts, and the best of each part is listed. The next best of all is the best
runner-up of any part. It differs from that part's best at some node, which splits the part in two.
"""

from typing import NamedTuple

import jax
import numpy as np

from dalcrf._data.arrays import FORBIDDEN, Count, Flag, Labels, Mask, Scalar, Tensor, namespace
from dalcrf._elimination.passes import draw, log_marginals
from dalcrf._elimination.plan import EliminationPlan
from dalcrf._runtime.engine import Backend


class _Part(NamedTuple):
    """Some labellings, or along a first axis several such parts.

    Attributes:
        allowed: [nodes, K], the labels that they may have.
        labels: The best of them.
        cost: How far that scores below the best of all.
        next_cost: Likewise for the runner-up. It is inf if there is none.
        departure: Where the runner-up departs from the best, as node · K + label.
    """

    allowed: Mask
    labels: Labels
    cost: Scalar
    next_cost: Scalar
    departure: Count


def k_best_by_elimination(
    backend: Backend, plan: EliminationPlan, scores: list[Tensor], count: int
) -> Tensor:
    """Return [count, nodes], best first, with -1 past the last labelling. Each takes about five passes."""
    if count == 1:
        return draw(plan, scores)[1]
    xp = backend.xp
    nodes, labels = scores[0].shape
    dtype = scores[0].dtype
    entries = np.arange(nodes * labels).reshape(nodes, labels)

    def within(allowed: Mask) -> list[Tensor]:
        return [xp.where(allowed, scores[0], FORBIDDEN), *scores[1:]]

    def examined(allowed: Mask, best: Labels, cost: Scalar) -> _Part:
        (margins,) = log_marginals(plan, within(allowed), maximum=True)[1]
        losses = xp.where(best[:, None] == np.arange(labels), np.inf, -margins)
        departure = losses.argmin().astype(np.int32)
        return _Part(
            allowed=allowed, labels=best, cost=cost, next_cost=cost + losses.min(), departure=departure
        )

    def split(carry: tuple[Count, _Part]) -> tuple[Count, _Part]:
        turn, parts = carry
        source = parts.next_cost.argmin()
        part = _Part(*(rows[source] for rows in parts))
        departs = entries == part.departure
        rest = examined(part.allowed & ~departs, part.labels, part.cost)
        allowed = part.allowed & (departs | ~departs.any(1, keepdims=True))
        new = examined(allowed, draw(plan, within(allowed))[1][0], part.next_cost)
        return turn + 1, _with_row(_with_row(parts, source, rest), turn, new)

    def going(carry: tuple[Count, _Part]) -> Flag:
        turn, parts = carry
        return (turn < count) & (parts.next_cost.min() < np.inf)

    # The first turn departs nowhere, so its new part is everything, and takes the place of the one it split.
    start = _Part(
        allowed=xp.ones((count, nodes, labels), bool),
        labels=xp.zeros((count, nodes), np.int32),
        cost=xp.full(count, np.inf, dtype),
        next_cost=xp.where(np.arange(count) == 0, 0, np.inf).astype(dtype),
        departure=xp.full(count, -1, np.int32),
    )
    parts = backend.repeat(going, split, (np.int32(0), start))[1]
    return xp.where(parts.cost[:, None] < np.inf, parts.labels, -1)


def _with_row(parts: _Part, row: Count, part: _Part) -> _Part:
    xp = namespace(parts, row, part)
    chosen = np.arange(len(parts.cost)) == row
    return jax.tree.map(lambda rows, new: xp.where(chosen, new[None].T, rows.T).T, parts, part)
