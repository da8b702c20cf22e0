"""The labels that no best labelling of a small graph has. Without them, most such graphs are narrow.

All edges send the messages of MPLP (Globerson and Jaakkola, 2007) at once, each from its share of the nodes'
beliefs. After any round, a labelling scores at most the sum of its labels' beliefs. So a label is ruled out
if, even with the best beliefs at all other nodes, it falls short of a labelling that is known.
"""

import numpy as np

from dalcrf._data.arrays import FORBIDDEN, EdgeList, Mask, cliques_last

_LOOKS = 10
_ROUNDS_PER_LOOK = 20
_MOMENTUM = 0.8
_FALL = 0.8  # The rounds go on while each look leaves at most this share of the gap.
_ROUNDING = 1e-10  # A sum of 100,000 terms in float64 is off by less than this share of their sizes.


def possible_labels(scores: list[np.ndarray], edges: EdgeList) -> Mask:
    """Mark [nodes, K] the labels that a best labelling may have, given the nodes' and the edges' scores."""
    floor = forbidden_score(scores)
    nodes, tables = (cliques_last(rows).clip(floor, order="C") for rows in scores)
    labels, count = nodes.shape
    places = count * np.arange(labels)[:, None] + edges.T[:, None]  # Those of the messages in the beliefs.
    degrees = np.bincount(edges.ravel())[edges.T[:, None]]

    def beliefs_of(messages: np.ndarray) -> np.ndarray:
        return nodes + np.bincount(places.ravel(), messages.ravel(), nodes.size).reshape(nodes.shape)

    messages = previous = np.zeros(places.shape)
    score = FORBIDDEN
    last_gap = np.inf
    for _ in range(_LOOKS):
        for _ in range(_ROUNDS_PER_LOOK):
            ahead = messages + _MOMENTUM * (messages - previous)
            previous = messages
            first, second = sent = beliefs_of(ahead).take(places) / degrees - ahead
            messages = (np.stack([(tables + second).max(1), (tables + first[:, None]).max(0)]) - sent) / 2
        beliefs = beliefs_of(messages)
        peaks = beliefs.max(0)
        score = max(score, _score(scores, edges, beliefs.argmax(0)))
        gap = peaks.sum() - score
        rounding = _ROUNDING * (abs(sent).sum() + abs(messages).sum() + abs(score))
        if not rounding < gap < _FALL * last_gap:
            break
        last_gap = gap
    return ~(peaks - beliefs > gap + rounding).T


def forbidden_score(scores: list[np.ndarray]) -> float:
    """Return a finite score for what is forbidden, which costs more than all other entries together."""
    return 2 * sum(len(tables) * tables.min(where=tables > FORBIDDEN / 2, initial=0) for tables in scores) - 1


def _score(scores: list[np.ndarray], edges: EdgeList, labels: np.ndarray) -> float:
    nodes, tables = scores
    return nodes[np.arange(len(nodes)), labels].sum() + tables[np.arange(len(edges)), *labels[edges.T]].sum()
