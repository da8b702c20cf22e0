"""`believe` for lanes of chains with one table, in as few NumPy calls as it takes.

Messages are probabilities, so a step along all lanes, in both directions at once, is one matrix product.
"""

from typing import NamedTuple

import numpy as np

from dalcrf._messages.schedule import Schedule

# Within these no product leaves float64's range, and a label that is clipped could not have mattered.
_WIDEST_TABLE, _HIGHEST_SCORE = 150.0, 200.0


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
    plan: Schedule, scores: np.ndarray, table: np.ndarray, weight: np.ndarray
) -> Totals | None:
    """Sum over the labellings of each chain, or return None if the scores are too far apart for that.

    Args:
        plan: One `in_lanes`.
        scores: [nodes, K]. Each node has a label that scores 0.
        table: [K, K], whose highest entry is 0.
        weight: One for each slot.
    """
    lanes, labels, spread = plan.width, len(table), -table.min()
    if not (spread <= _WIDEST_TABLE and scores.max() <= _HIGHEST_SCORE):
        return None
    # The second half of each array runs through the positions backwards.
    beliefs = np.empty((len(scores) // lanes, 2, lanes, labels))
    np.maximum(scores.reshape(lanes, -1, labels).swapaxes(0, 1), -2 * spread - 50, out=beliefs[:, 0])
    np.exp(beliefs[:, 0], out=beliefs[:, 0])
    beliefs[:, 1] = beliefs[::-1, 0]
    factors, ones = np.exp(np.stack([table, table.T]), dtype=np.float64), np.ones((labels, 1))
    cut = ~plan.live.reshape(-1, lanes)
    cut = np.stack([cut, cut[::-1]], 1)

    messages, masses = np.empty_like(beliefs), np.empty((*beliefs.shape[:-1], 1))
    messages[0] = 1
    for position, (belief, message, mass) in enumerate(zip(beliefs, messages, masses, strict=True)):
        if position:
            np.matmul(beliefs[position - 1], factors, out=message)
            message[cut[position - 1]] = 1
            belief *= message
        belief /= np.matmul(belief, ones, out=mass)

    forward, backward = beliefs[:, 0], beliefs[::-1, 1]
    nodes = np.empty((lanes, len(beliefs), labels))
    products = np.multiply(forward, messages[::-1, 1], out=nodes.swapaxes(0, 1))
    totals = products @ ones
    products /= totals
    # An edge's table and its earlier node's have the same total.
    earlier = forward[:-1] * (weight.reshape(-1, lanes, 1) / totals[:-1])
    pairs = factors[0] * np.matmul(earlier.swapaxes(1, 2), backward[1:]).sum(0)
    return Totals(np.log(masses[:, 0, :, 0]).T.ravel(), nodes.reshape(-1, labels), pairs)
