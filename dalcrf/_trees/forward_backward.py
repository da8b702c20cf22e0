"""`sum_product` for lanes of chains with one table, in as few NumPy calls as it takes.

Messages are probabilities, so a step along all lanes is one matrix product.
"""

import itertools
from typing import NamedTuple

import numpy as np

from dalcrf._data.shapes import Scalar
from dalcrf._trees.schedule import Schedule

# Within these no product leaves float64's range, and a label that is clipped could not have mattered.
_WIDEST_TABLE, _HIGHEST_SCORE = 150.0, 200.0
_DRIFT = 200.0  # Messages are scaled back before their logarithms can have moved this far.


class Totals(NamedTuple):
    """What learning needs of some chains.

    Attributes:
        bounds: [nodes]. Their sum over a chain is its log Z.
        nodes: [nodes, K], the marginals.
        pairs: [K, K], the weighted sum of the edges' marginals.
    """

    bounds: np.ndarray
    nodes: np.ndarray
    pairs: np.ndarray


def forward_backward(
    plan: Schedule, scores: np.ndarray, strength: Scalar, table: np.ndarray, weight: np.ndarray
) -> Totals | None:
    """Sum over the labellings of each chain, or return None if the scores are too far apart for that.

    Args:
        plan: One `in_lanes`.
        scores: [nodes, K]. Each node has a label that scores 0.
        strength: What to divide those by.
        table: [K, K], whose highest entry is 0.
        weight: One for each slot.
    """
    lanes, labels, spread, peak = plan.width, len(table), -table.min(), scores.max() / strength
    if not (spread <= _WIDEST_TABLE and peak <= _HIGHEST_SCORE):
        return None
    period = max(int(_DRIFT / max(spread, peak + np.log(labels), 1)), 1)
    # From here on nodes are in the order of their positions, as slots are.
    terms = _transposed(scores, lanes)
    np.maximum(terms, -strength * (2 * spread + 50), out=terms)
    terms = np.multiply(terms, 1 / float(strength), dtype=np.float64)
    terms = np.exp(terms, out=terms).reshape(-1, lanes, labels)
    factors, ones, length = np.exp(table), np.ones(labels), len(terms)
    ends = np.flatnonzero(~plan.live)
    lane, firsts = ends % lanes, np.searchsorted(ends, np.asarray(plan.starts)).tolist()
    cuts = [lane[first:last] for first, last in itertools.pairwise(firsts)]

    forward, backward, masses = np.empty_like(terms), np.empty_like(terms), np.ones((2, length, lanes))
    forward[0], backward[-1] = terms[0], 1
    _walk(forward, forward[1:], terms[1:], factors, cuts, masses[0], period)
    _walk(terms[::-1], backward[-2::-1], terms[-2::-1], factors.T.copy(), cuts[::-1], masses[1, ::-1], period)

    forward, backward, terms = (array.reshape(-1, labels) for array in (forward, backward, terms))
    ends = np.concatenate([ends, np.arange(len(terms) - lanes, len(terms))])
    bounds = np.log(masses[0].ravel())
    bounds[ends] += np.log(forward[ends] @ ones)
    marginals = np.multiply(backward, forward, out=backward)
    inverses = 1 / (marginals @ ones)
    marginals *= inverses[:, None]
    # An edge's table has the same total as its earlier node's.
    forward[:-lanes] *= (weight * inverses[:-lanes])[:, None]
    pairs = factors * (forward[:-lanes].T @ terms[lanes:])
    return Totals(_transposed(bounds, length), _transposed(marginals, length), pairs)


def _walk(
    beliefs: np.ndarray,
    messages: np.ndarray,
    terms: np.ndarray,
    factors: np.ndarray,
    cuts: list[np.ndarray],
    masses: np.ndarray,
    period: int,
) -> None:
    """Fill in the messages, and the beliefs after the first: each is a message times its node's term.

    The `cuts` of a step are the lanes in which a new chain starts. Every `period` steps the beliefs are
    divided by their sums, which go in `masses`. The beliefs may share their memory with either other array.
    """
    ones, before = np.ones(len(factors)), beliefs[0]
    for step, (belief, message, term, cut) in enumerate(zip(beliefs[1:], messages, terms, cuts, strict=True)):
        if step % period == 0:
            before /= before.dot(ones, masses[step])[:, None]
        before.dot(factors, message)
        if len(cut):
            message[cut] = 1
        before = np.multiply(message, term, belief)


def _transposed(rows: np.ndarray, runs: int) -> np.ndarray:
    """Deal some runs of rows out: the first row of each, then the second, and so on."""
    return rows.take(np.arange(len(rows)).reshape(runs, -1).T.ravel(), 0)
