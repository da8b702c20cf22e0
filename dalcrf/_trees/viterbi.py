"""`best_labels` for chains with one table, in as few NumPy calls as it takes.

A tagger answers one sentence in tens of microseconds, which is less than scheduling it would cost.
"""

import itertools

import numpy as np


def best_on_chains(scores: np.ndarray, table: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the best labels of chains that lie end to end. Nothing is checked.

    Args:
        scores: [nodes, K]. Here and in the table, -inf forbids.
        table: [K, K]. Rows are the earlier label.
        lengths: The number of nodes in each chain.
    """
    if len(scores) == 0:
        return np.zeros(0, np.int32)
    # Sums along a chain are not shifted, so they need double precision.
    scores = scores.astype(np.float64)
    table = table.astype(np.float64)
    return _one(scores, table) if len(lengths) == 1 else _many(scores, table, np.asarray(lengths))


def _one(totals: np.ndarray, table: np.ndarray) -> np.ndarray:
    columns = table.T.copy()
    highest = np.maximum.reduce
    rows = list(totals)
    for later, earlier in itertools.pairwise(rows[::-1]):
        earlier += highest(columns + later[:, None])
    labels = [rows[0].argmax()]
    for row in rows[1:]:
        labels.append((row + table[labels[-1]]).argmax())
    return np.array(labels, np.int32)


def _many(scores: np.ndarray, table: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Take one position of all chains at a time. With the longest first, those that reach it come first."""
    order = np.argsort(-lengths, kind="stable")
    firsts = (np.cumsum(lengths) - lengths)[order]
    reaching = np.searchsorted(-lengths[order], -np.arange(lengths.max()))
    nodes = [firsts[:count] + position for position, count in enumerate(reaching)]
    totals = [scores[own].T.copy() for own in nodes]
    for later, earlier in itertools.pairwise(totals[::-1]):
        best = table[:, :1] + later[0]
        for column, row in zip(table.T[1:, :, None], later[1:], strict=True):
            np.maximum(best, column + row, out=best)
        earlier[:, : later.shape[1]] += best
    labels = np.zeros(len(scores), np.int32)
    chosen = totals[0].argmax(0)
    labels[nodes[0]] = chosen
    for own, total in zip(nodes[1:], totals[1:], strict=True):
        labels[own] = chosen = (total.T + table[chosen[: len(own)]]).argmax(1)
    return labels
