"""Sums and best labels for chains with one table, in as few NumPy calls as it takes.

A tagger answers one sentence in tens of microseconds, which is less than scheduling it would cost.

For sums, the chains lie end to end, and are cut into pieces of one length that step side by side. Each piece
first guesses the message that enters it, and is walked again from the true one until it has forgotten the
guess. So a few long chains cost what many short ones do.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

_WIDEST_TABLE = 150.0  # Within this no product leaves float64's range.
_DRIFT, _PERIOD = 200.0, 6  # Beliefs are scaled back before their logarithms move so far, or after so many.
_SHORTEST_PIECE = 30
FORGOTTEN = 1e-9
"""The relative change of a belief that ends the second walk. It bounds the error that each piece adds."""


class Totals(NamedTuple):
    """What some chains add up to.

    Attributes:
        bounds: [nodes]. Their sum over a chain is its log Z.
        nodes: [nodes, K], the marginals.
        pairs: [K, K], the weighted sum of the edges' marginals.
    """

    bounds: np.ndarray
    nodes: np.ndarray
    pairs: np.ndarray


def forward_backward(scores: np.ndarray, table: np.ndarray, incoming: np.ndarray) -> Totals | None:
    """Sum over the labellings of each chain, or return None if the table's scores are too far apart for that.

    Args:
        scores: [nodes, K]. Each node allows some label.
        table: [K, K]. Rows are the earlier label.
        incoming: The weight of each node's edge from the node before it, which is 0 where a chain starts.
    """
    count, labels = scores.shape
    top = float(table.max())
    if not (spread := top - float(table.min())) <= _WIDEST_TABLE:
        return None
    period = min(int(_DRIFT / max(spread, math.log(labels), 1)), _PERIOD)
    length = period * math.ceil(min(max(math.sqrt(count), _SHORTEST_PIECE), count) / period)
    pieces = math.ceil(count / length)
    factors = np.exp(table.astype(np.float64) - top)

    def laid_out(rows: np.ndarray) -> np.ndarray:
        """Turn [nodes, n] into [steps, n, pieces]."""
        array = np.zeros((length, rows.shape[1], pieces))
        whole = (pieces - 1) * length
        array[..., :-1] = rows[:whole].reshape(-1, length, rows.shape[1]).transpose(1, 2, 0)
        array[: len(rows) - whole, :, -1] = rows[whole:]
        return array

    def collected(array: np.ndarray) -> np.ndarray:
        return array.transpose(2, 0, 1).reshape(pieces * length, -1)[:count]

    terms = laid_out(scores)
    before = laid_out(incoming[:, None])
    after = laid_out(incoming[1:, None])
    terms -= (peaks := terms.max(1, keepdims=True))
    np.exp(np.maximum(terms, -(2 * spread + 50), out=terms), out=terms)  # What is clipped could not matter.
    beliefs, masses = _walk(terms, np.stack([before, after[::-1]], 1) == 0, factors, period)
    forward = beliefs[:, 0]
    following = terms
    following[:-1] = beliefs[-2::-1, 1]
    following[-1] = np.roll(beliefs[-1, 1], -1, 1)
    bounds = np.log(masses[:, 0] * np.where(after == 0, forward.sum(1, keepdims=True), 1))
    marginals = factors @ following
    np.copyto(marginals, 1, where=after == 0)
    marginals *= forward
    marginals *= (inverses := 1 / marginals.sum(1, keepdims=True))
    forward *= after * inverses  # An edge's table has the same total as its earlier node's.
    pairs = factors * (forward @ following.mT).sum(0)
    return Totals(collected(bounds + peaks + top * (before != 0))[:, 0], collected(marginals), pairs)


def _walk(
    terms: np.ndarray, cuts: np.ndarray, factors: np.ndarray, period: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's term times the message to it, and the sums that some of those were divided by.

    The results and the cuts, which start chains, have a second axis: forward, and backward in reversed steps.
    """
    beliefs = np.empty((len(terms), 2, *terms.shape[1:]))
    masses = np.ones(cuts.shape)
    entering = np.ones_like(beliefs[0])
    factors = np.stack([factors.T, factors])
    any_cut = np.any(cuts, (1, 2, 3))
    for walk in range(terms.shape[-1]):
        before = entering
        for step, belief in enumerate(beliefs):
            due = (step + 1) % period == 0
            old = belief.copy() if walk and due else None
            np.matmul(factors, before, out=belief)
            if any_cut[step]:
                np.copyto(belief, 1, where=cuts[step])
            belief[0] *= terms[step]
            belief[1] *= terms[~step]
            before = belief
            if due:
                belief /= belief.sum(1, out=masses[step], keepdims=True)
                if old is not None and (np.abs(belief - old) <= FORGOTTEN * old).all():
                    return beliefs, masses
        entering[0, :, 1:] = before[0, :, :-1]
        entering[1, :, :-1] = before[1, :, 1:]
    return beliefs, masses


def sum_over_chains(
    scores: np.ndarray, table: np.ndarray, lengths: np.ndarray, strength: float
) -> tuple[np.ndarray, float]:
    """Return the marginals of chains of these lengths, and γ log Z. With no labelling, that is -inf.

    Scores of -inf forbid. There must be a node, and nothing is checked.
    """
    scores = scores.astype(np.float64) / strength
    table = table.astype(np.float64) / strength
    ends = np.cumsum(lengths[lengths > 0])
    many = len(scores) > 4 * _SHORTEST_PIECE and (scores > -np.inf).any(1).all()
    if many and (found := forward_backward(scores, table, ~np.isin(np.arange(len(scores)), [0, *ends]))):
        return found.nodes, strength * found.bounds.sum()
    marginals, values = zip(*(_in_logarithms(own, table) for own in np.split(scores, ends[:-1])), strict=True)
    return np.concatenate(marginals), strength * sum(values)


def _in_logarithms(scores: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, float]:
    tables = np.stack([table, table.T], 1)
    terms = np.stack([scores, scores[::-1]], 1)
    messages = np.zeros_like(terms)  # Forward and backward, side by side.
    for sent, term, received in zip(messages, terms, messages[1:], strict=False):
        np.logaddexp.reduce(tables + (sent + term).T[..., None], out=received)
    logs = scores + messages[:, 0] + messages[::-1, 1]
    totals = np.logaddexp.reduce(logs, 1, keepdims=True)
    return np.exp(logs - np.nan_to_num(totals)), totals.item(0)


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
