"""`believe` for lanes of chains with one table, in as few NumPy calls as it takes.

Messages are probabilities, so a step along all lanes, in both directions at once, is one matrix product.
"""

from typing import NamedTuple

import numpy as np

from dalcrf._data.shapes import Scalar
from dalcrf._messages.schedule import Schedule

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
    length, ones = len(scores) // lanes, np.ones((labels, 1))
    terms = np.multiply(scores, 1 / float(strength), dtype=np.float64)
    terms = np.exp(np.maximum(terms, -2 * spread - 50, out=terms), out=terms).reshape(lanes, length, labels)

    # The second half of each array runs through the positions backwards.
    beliefs = np.empty((length, 2, lanes, labels))
    beliefs[:, 0], beliefs[::-1, 1] = (terms.swapaxes(0, 1),) * 2
    factors, message = np.exp(np.stack([table, table.T])), np.empty_like(beliefs[0])
    joined = plan.live.reshape(-1, lanes)
    cut, masses = ~np.stack([joined, joined[::-1]], 1), np.ones((length, 2, lanes, 1))
    rows, cuts = message.reshape(-1, labels), np.flatnonzero(cut) % (2 * lanes)
    ends, before = [0, *np.cumsum(cut.sum((1, 2))).tolist()], beliefs[0]
    for step, belief in enumerate(beliefs[1:]):
        if step % period == 0:
            before /= np.matmul(before, ones, out=masses[step])
        np.matmul(before, factors, out=message)
        rows[cuts[ends[step] : ends[step + 1]]] = 1
        before = np.multiply(belief, message, out=belief)

    forward, backward = beliefs[:, 0], beliefs[::-1, 1]
    lasts = np.nonzero(np.concatenate([cut[:, 0], np.ones((1, lanes), bool)]))
    bounds = np.log(masses[:, 0, :, 0])
    bounds[lasts] += np.log(forward[lasts] @ ones)[:, 0]
    # Both beliefs hold the node's own term.
    products = np.divide(backward, terms.swapaxes(0, 1), out=terms.swapaxes(0, 1))
    products *= forward
    inverses = 1 / (products @ ones)
    products *= inverses
    # An edge's table and its earlier node's have the same total, but for the scaling of the node's belief.
    forward[:-1] *= weight.reshape(-1, lanes, 1) * inverses[:-1] / masses[:0:-1, 1]
    pairs = factors[0] * np.matmul(forward[:-1].swapaxes(1, 2), backward[1:]).sum(0)
    return Totals(bounds.T.ravel(), terms.reshape(-1, labels), pairs)
