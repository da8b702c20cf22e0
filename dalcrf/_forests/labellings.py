"""Exact samples and the k best labellings of a forest. Pair scores are in the edges' order."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.arrays import FORBIDDEN, Count, Flag, Labels, NodeRows, Tensor
from dalcrf._forests.passes import backtrack, labels_of, sweep
from dalcrf._forests.schedule import Schedule
from dalcrf._method.pair_scores import PairScores
from dalcrf._runtime.engine import HOST, TRACE, Backend


def draw_on_forest(plan: Schedule, scores: NodeRows, pairs: PairScores, noise: Tensor) -> Tensor:
    """Return a labelling for each [nodes, K] of Gumbel noise, under which the best label is a draw."""
    pairs = plan.arrange(pairs)
    beliefs = scores + sweep(plan, scores, pairs, upward=True, soft=True).received
    beliefs -= beliefs.max(1, keepdims=True)
    return jax.vmap(lambda noise: labels_of(backtrack(plan, beliefs + noise, pairs)))(noise)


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
    """Return a labelling for each of `turns`, best first. Past the last they are -1."""
    pairs = plan.arrange(pairs)
    beliefs = scores + sweep(plan, scores, pairs, upward=True).received
    beliefs -= beliefs.max(1, keepdims=True)

    def complete(clamps: NodeRows) -> tuple[Labels, NodeRows]:
        totals = backtrack(plan, jnp.where(clamps.any(1, keepdims=True), clamps, beliefs), pairs)
        return labels_of(totals), totals

    return list_best(TRACE, jnp.argsort(jnp.argsort(plan.level)), complete, scores, len(turns))


def list_best(
    backend: Backend,
    rank: Labels,
    complete: Callable[[NodeRows], tuple[Labels, NodeRows]],
    like: NodeRows,
    count: int,
) -> Tensor:
    """Return the `count` best labellings, best first, of a forest or of the tree of an elimination.

    After a pass up, a labelling costs the sum over its nodes of what each label loses against the best one,
    given the nodes before it. So each is one departure from a better one, at a node after all of its own.

    Args:
        rank: Each node's place in the order of the way down.
        complete: Takes [nodes, K] with `FORBIDDEN` for the other labels of each node that is held, and 0
            elsewhere. Returns the best labelling, and what each label scores given the nodes before it.
        like: An array with the shape and type of the nodes' scores.
    """
    xp = backend.xp
    nodes, labels = like.shape
    rank = rank.astype(np.int32)
    choices = np.arange(labels, dtype=np.int32)
    most = min(count, like.size)

    def take_cheapest(carry: tuple[Count, Tensor, _Candidates]) -> tuple[Count, Tensor, _Candidates]:
        turn, labellings, waiting = carry
        cheapest = _Candidates(*(array[0] for array in waiting))
        held = (rank <= cheapest.rank)[:, None]
        copied = xp.where(rank == cheapest.rank, cheapest.label, labellings[cheapest.source])
        best, totals = complete(
            xp.where(held & (copied[:, None] != choices), FORBIDDEN, 0).astype(like.dtype)
        )

        barred = held | (best[:, None] == choices) | (totals < FORBIDDEN / 2)
        losses = xp.where(barred, np.inf, totals.max(1, keepdims=True, initial=FORBIDDEN) - totals).ravel()
        if backend is HOST:
            entries = losses.argpartition(most - 1)[:most]
            labellings[turn] = best
        else:
            _, entries = lax.top_k(-losses, most)
            labellings = labellings.at[turn].set(jnp.where(cheapest.cost < np.inf, best, -1))
        departures = _Candidates(
            cost=cheapest.cost + losses[entries],
            source=xp.full_like(entries, turn),
            rank=rank[entries // labels],
            label=entries % labels,
        )
        merged = jax.tree.map(lambda old, new: xp.append(old[1:], new), waiting, departures)
        kept = xp.argsort(merged.cost, stable=True)[:count]
        return turn + 1, labellings, _Candidates(*(array[kept] for array in merged))

    def going(carry: tuple[Count, Tensor, _Candidates]) -> Flag:
        turn, _, waiting = carry
        return (turn < count) & (waiting.cost[0] < np.inf)

    zeros = xp.zeros(count, np.int32)
    costs = xp.where(np.arange(count) == 0, 0, np.inf).astype(like.dtype)
    first = _Candidates(cost=costs, source=zeros, rank=zeros - 1, label=zeros)
    no_labellings = xp.full((count, nodes), -1, np.int32)
    _, labellings, _ = backend.repeat(going, take_cheapest, (np.int32(0), no_labellings, first))
    return labellings
