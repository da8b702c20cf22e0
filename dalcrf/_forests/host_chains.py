"""Sums and best labels for chains with one table, in as few NumPy calls as it takes.

A tagger answers one sentence in tens of microseconds, which is less than scheduling it would cost.

For sums, the chains lie end to end, and are cut into pieces of one length that step side by side. Each piece
first guesses the message that enters it, and is walked again from the true one until it has forgotten the
guess. So a few long chains cost what many short ones do. A short sentence is summed in logarithms instead. So
are chains that would gain from a pair of labels that the table forbids, or scores too low for products.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dalcrf._data.arrays import FORBIDDEN

_WIDEST_TABLE = 150.0  # Within this no product leaves float64's range.
_DRIFT = 200.0  # Beliefs are scaled back before their logarithms can move so far,
_PERIOD = 6  # and at least once in so many steps.
_SHORTEST_PIECE = 30
_TINY = 1e-300
_NEGLIGIBLE = 1e-40  # A probability that a result may be off by, and so may show as 0.
FORGOTTEN = 1e-9
"""The relative change of a belief that ends the second walk. It bounds the error that each piece adds."""


class ChainSums(NamedTuple):
    """What some chains add up to.

    Attributes:
        bounds: [nodes]. Their sum over a chain is its log Z.
        nodes: [nodes, K], the marginals.
        pairs: [K, K], the weighted sum of the edges' marginals. `sum_over_chains` may leave it out.
        forward: Returns [nodes, K], each label's log probability given the scores of its node and of those
            before it. Each row has a constant of its own, and that of a chain's last node means nothing.
    """

    bounds: np.ndarray
    nodes: np.ndarray
    forward: Callable[[], np.ndarray]
    pairs: Any = None


def forward_backward(scores: np.ndarray, table: np.ndarray, incoming: np.ndarray) -> ChainSums | None:
    """Sum over the labellings of each chain, or return None if the table's scores are too far apart for that.

    Args:
        scores: [nodes, K]. Each node allows some label.
        table: [K, K]. Rows are the earlier label.
        incoming: The weight of each node's edge from the node before it, which is 0 where a chain starts.
    """
    count, labels = scores.shape
    top = float(table.max())
    spread = top - float(table.min())
    if not spread <= _WIDEST_TABLE:
        return None
    period = min(int(_DRIFT / max(spread, math.log(labels), 1)), _PERIOD)
    length = period * math.ceil(min(max(math.sqrt(count), _SHORTEST_PIECE), count) / period)
    pieces = math.ceil(count / length)
    factors = np.exp(table.astype(np.float64) - top)

    def laid_out(rows: np.ndarray) -> np.ndarray:
        """Turn [nodes, n] into [steps, n, pieces]."""
        padded = np.zeros((pieces * length, rows.shape[1]))
        padded[: len(rows)] = rows
        return padded.reshape(pieces, length, -1).transpose(1, 2, 0).copy()

    def collected(array: np.ndarray) -> np.ndarray:
        return array.transpose(2, 0, 1).reshape(pieces * length, -1)[:count]

    terms = laid_out(scores)
    before = laid_out(incoming[:, None])
    after = laid_out(incoming[1:, None])
    peaks = terms.max(1, keepdims=True)
    terms -= peaks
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
    inverses = 1 / marginals.sum(1, keepdims=True)
    marginals *= inverses
    forward *= after * inverses  # An edge's table has the same total as its earlier node's.
    pairs = factors * (forward @ following.mT).sum(0)
    bounds = bounds + peaks + top * (before != 0)
    return ChainSums(
        bounds=collected(bounds)[:, 0],
        nodes=collected(marginals),
        forward=lambda: np.log(collected(forward).clip(_TINY)),
        pairs=pairs,
    )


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
    # By this step a new chain has started in every piece, which owes nothing to the guess.
    all_cut = (~np.logical_or.accumulate(cuts)).sum(0).max()
    for walk in range(terms.shape[-1]):
        before = entering
        for step, belief in enumerate(beliefs):
            if walk and step == all_cut:
                return beliefs, masses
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


def sum_over_chains(scores: np.ndarray, table: np.ndarray, lengths: np.ndarray, strength: float) -> ChainSums:
    """Sum over chains of these lengths, with the scores divided by γ. With no labelling, log Z is -inf.

    Scores of -inf forbid. There must be a node, and nothing is checked.
    """
    scores = scores.astype(np.float64) / strength
    table = table.astype(np.float64) / strength
    ends = np.cumsum(lengths[lengths > 0])
    if len(scores) > 4 * _SHORTEST_PIECE and (scores > -np.inf).any(1).all():
        sums = _by_products(scores, table, ~np.isin(np.arange(len(scores)), [0, *ends]))
        if sums is not None:
            return sums
    bounds, marginals, forward = zip(
        *(_in_logarithms(chain, table) for chain in np.split(scores, ends[:-1])), strict=True
    )
    return ChainSums(
        bounds=np.concatenate(bounds),
        nodes=np.concatenate(marginals),
        forward=lambda: np.concatenate(forward),
    )


def _by_products(scores: np.ndarray, table: np.ndarray, incoming: np.ndarray) -> ChainSums | None:
    """Raise the pairs that are too low for `forward_backward`, and return None if that changes its sums.

    Only labellings with such a pair gain. Their probability is at most the expected number of those pairs.
    """
    floor = table.max() - (_WIDEST_TABLE - 1)
    sums = forward_backward(scores, table.clip(floor), incoming)
    if sums is None:
        return None
    leaked = sums.pairs[table < floor].sum()
    sums.nodes[(sums.nodes <= 2 * leaked) | (scores == -np.inf)] = 0  # What is ruled out gets exactly 0.
    return sums if leaked < _NEGLIGIBLE else None


def _in_logarithms(scores: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return one chain's `bounds`, `nodes` and `forward`."""
    tables = np.stack([table, table.T], 1)
    terms = np.stack([scores, scores[::-1]], 1)
    messages = np.zeros_like(terms)  # Forward and backward, side by side.
    for sent, term, received in zip(messages, terms, messages[1:], strict=False):
        np.logaddexp.reduce(tables + (sent + term).T[..., None], out=received)
    forward = scores + messages[:, 0]
    logs = forward + messages[::-1, 1]
    totals = np.logaddexp.reduce(logs, 1)  # Each is log Z.
    return totals / len(totals), np.exp(logs - np.nan_to_num(totals)[:, None]), forward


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
    if len(lengths) == 1:
        return _viterbi(scores, table)
    return _viterbi_side_by_side(scores, table, np.asarray(lengths))


def _viterbi(totals: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Decode one chain, adding to its scores in place. It spares the look-ups that many chains need."""
    row_starts = np.arange(0, table.size, len(table))
    choices = []  # For each label of a node, the best one of the next. `argmax` is far quicker than `max`.
    for later, earlier in itertools.pairwise(totals[::-1]):
        candidates = table + later
        choice = candidates.argmax(1)
        earlier += candidates.take(row_starts + choice)
        choices.append(choice)
    labels = [totals[0].argmax()]
    for choice in reversed(choices):
        labels.append(choice[labels[-1]])
    return np.array(labels, np.int32)


def _viterbi_side_by_side(totals: np.ndarray, table: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Take one position of all chains at a time."""
    ends = np.cumsum(lengths)
    nodes = firsts = (ends - lengths)[lengths > 0]
    has_next = np.ones(len(totals), bool)
    has_next[ends - 1] = False
    steps = []
    for _ in range(1, lengths.max()):
        nodes = nodes[has_next[nodes]] + 1
        steps.append(nodes)
    for nodes in reversed(steps):
        later = totals.take(nodes, 0).T.copy()
        candidates = map(np.add, table.T[..., None], later)
        best = next(candidates)
        for candidate in candidates:
            np.maximum(best, candidate, out=best)
        totals[nodes - 1] = totals.take(nodes - 1, 0) + best.T
    labels = np.zeros(len(totals), np.int32)
    labels[firsts] = totals[firsts].argmax(1)
    for nodes in steps:
        labels[nodes] = (totals.take(nodes, 0) + table.take(labels[nodes - 1], 0)).argmax(1)
    return labels


def k_best_on_chains(
    scores: np.ndarray, tables: np.ndarray, lengths: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` best labellings of chains that lie end to end, best first.

    Args:
        scores: [nodes, K]. Here and in the tables, -inf forbids.
        tables: [nodes, K, K], of the edge that ends at each node. Rows are the earlier label.
        lengths: The number of nodes in each chain, which is at least 1.

    Returns:
        The labels [count, nodes], and their scores [count, chains]. Past the last those are -1 and -inf.
    """
    labels = scores.shape[1]
    width = labels * count  # A path is named by its last label · count + its place among those that end so.
    longest_first = np.argsort(-lengths, stable=True)
    firsts = (np.cumsum(lengths) - lengths)[longest_first]
    going_on = len(lengths) - np.bincount(lengths).cumsum()[1:-1]
    steps = [firsts[:chains] + position for position, chains in enumerate(going_on, 1)]
    row_starts = width * np.arange(len(lengths) * labels).reshape(-1, labels, 1)

    # For each chain and each label of its latest node, the costs of the best paths that end there.
    costs = np.full((len(lengths), labels, count), np.inf)
    costs[..., 0] = -scores[firsts]
    sources = []
    for nodes in steps:
        chains = len(nodes)
        extended = np.subtract(costs[:chains, None], tables[nodes].mT[..., None], order="C")
        source = extended.reshape(chains, labels, width).argpartition(count - 1)[..., :count].copy()
        costs[:chains] = extended.take(row_starts[:chains] + source) - scores.take(nodes, 0)[..., None]
        sources.append(source)

    chain_starts = width * np.arange(len(lengths))
    paths = costs.reshape(-1, width).argsort(stable=True)[:, :count].T
    totals = -costs.take(chain_starts + paths)[:, longest_first.argsort()]
    named = np.zeros((count, len(scores)), np.int32)
    for nodes, source in zip(reversed(steps), reversed(sources), strict=True):
        named[:, nodes] = later = paths[:, : len(nodes)]
        later[:] = source.take(chain_starts[: len(nodes)] + later)
    named[:, firsts] = paths
    exists = totals > FORBIDDEN / 2
    return np.where(exists.repeat(lengths, 1), named // count, -1), np.where(exists, totals, -np.inf)
