"""Exact samples and the k best labellings of a forest. Pair scores are in the edges' order."""

from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from dalcrf._data.arrays import namespace
from dalcrf._data.shapes import Count, Labels, NodeRows, Tensor
from dalcrf._kernels.pair_scores import PairScores
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._trees.passes import assign, labels_of, sweep
from dalcrf._trees.schedule import Schedule


def draw(plan: Schedule, scores: NodeRows, pairs: PairScores, noise: Tensor) -> Tensor:
    """Return a labelling for each [nodes, K] of Gumbel noise, under which the best label is a draw."""
    pairs = plan.arrange(pairs)
    beliefs = scores + sweep(plan, scores, pairs, upward=True, soft=True).received
    beliefs -= beliefs.max(1, keepdims=True)

    def one(noise: NodeRows) -> Labels:
        return labels_of(assign(plan, beliefs + noise, pairs))

    if namespace(plan, beliefs, noise) is np:
        return np.array([*map(one, noise)], np.int32).reshape(noise.shape[:2])
    return jax.vmap(one)(noise)


class _Candidates(NamedTuple):
    """Labellings that wait their turn. Each copies the `source` up to a node, and is the best after it.

    Attributes:
        cost: How far below the best it scores.
        source: The labelling that it copies.
        rank: The place in the order of the node at which it departs.
        label: That node's label.
    """

    cost: Tensor
    source: Tensor
    rank: Tensor
    label: Tensor


def k_best(plan: Schedule, scores: NodeRows, pairs: PairScores, turns: Tensor) -> Tensor:
    """Return a labelling for each of `turns`, which counts from 0, best first. Past the last they are -1.

    After an upward pass, a labelling costs the sum over its nodes of what each label loses against the best
    one, given the parent's. So each is one departure from a better one, at a node after all of its own.
    """
    xp = namespace(plan, scores, pairs, turns)
    count = len(turns)
    nodes, labels = scores.shape
    pairs = plan.arrange(pairs)
    choices = np.arange(labels, dtype=np.int32)
    beliefs = scores + sweep(plan, scores, pairs, upward=True).received
    beliefs = beliefs - beliefs.max(1, keepdims=True)
    rank = xp.argsort(xp.argsort(plan.level)).astype(np.int32)

    def take(turn: Count, carry: tuple[Tensor, _Candidates]) -> tuple[Tensor, _Candidates]:
        found, waiting = carry
        own = _Candidates(*(array[0] for array in waiting))
        held = (rank <= own.rank)[:, None]
        copied = xp.where(rank == own.rank, own.label, found[own.source])[:, None] == choices
        totals = assign(
            plan, xp.where(held, xp.where(copied, 0, FORBIDDEN), beliefs).astype(scores.dtype), pairs
        )
        best = labels_of(totals)
        losses = totals.max(1, keepdims=True) - totals
        losses = xp.where(
            held | (best[:, None] == choices) | (totals < FORBIDDEN / 2), np.inf, losses
        ).ravel()
        entries = _lowest(losses, count)
        new = (
            own.cost + losses[entries],
            xp.full_like(entries, turn),
            rank[entries // labels],
            entries % labels,
        )
        merged = [xp.concatenate([old[1:], fresh]) for old, fresh in zip(waiting, new, strict=True)]
        kept = xp.argsort(merged[0], stable=True)[:count]
        found = _with_row(found, turn, xp.where(own.cost < np.inf, best, -1))
        return found, _Candidates(*(array[kept] for array in merged))

    start = xp.where(turns == 0, 0, np.inf).astype(scores.dtype)
    carry = xp.zeros((count, nodes), np.int32), _Candidates(start, 0 * turns, 0 * turns - 1, 0 * turns)
    if xp is not np:
        return lax.fori_loop(0, count, take, carry)[0]
    for turn in turns:
        carry = take(turn, carry)
    return carry[0]


def _lowest(values: Tensor, count: int) -> Tensor:
    count = min(count, len(values))
    if namespace(values) is np:
        return np.argpartition(values, count - 1)[:count].astype(np.int32)
    return lax.top_k(-values, count)[1]


def _with_row(array: Tensor, index: Count, row: Tensor) -> Tensor:
    if namespace(array, row) is not np:
        return array.at[index].set(row)
    array[index] = row
    return array
