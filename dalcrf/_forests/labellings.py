"""Exact samples and the k best labellings of a forest. Pair scores are in the edges' order."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.arrays import FORBIDDEN, Count, NodeRows, Tensor
from dalcrf._forests.passes import backtrack, labels_of, sweep
from dalcrf._forests.schedule import Schedule
from dalcrf._method.pair_scores import PairScores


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
    """Return a labelling for each of `turns`, which counts from 0, best first. Past the last they are -1.

    After an upward pass, a labelling costs the sum over its nodes of what each label loses against the best
    one, given the parent's. So each is one departure from a better one, at a node after all of its own.
    """
    count = len(turns)
    nodes, labels = scores.shape
    pairs = plan.arrange(pairs)
    choices = np.arange(labels, dtype=np.int32)
    beliefs = scores + sweep(plan, scores, pairs, upward=True).received
    beliefs -= beliefs.max(1, keepdims=True)
    rank = jnp.argsort(jnp.argsort(plan.level)).astype(np.int32)

    def take_cheapest(turn: Count, carry: tuple[Tensor, _Candidates]) -> tuple[Tensor, _Candidates]:
        labellings, waiting = carry
        cheapest = _Candidates(*(array[0] for array in waiting))
        fixed = (rank <= cheapest.rank)[:, None]
        copied = jnp.where(rank == cheapest.rank, cheapest.label, labellings[cheapest.source])
        clamped = jnp.where(fixed, jnp.where(copied[:, None] == choices, 0, FORBIDDEN), beliefs)
        totals = backtrack(plan, clamped.astype(scores.dtype), pairs)
        best = labels_of(totals)

        barred = fixed | (best[:, None] == choices) | (totals < FORBIDDEN / 2)
        losses = jnp.where(barred, np.inf, totals.max(1, keepdims=True) - totals).ravel()
        _, entries = lax.top_k(-losses, min(count, len(losses)))
        departures = _Candidates(
            cost=cheapest.cost + losses[entries],
            source=jnp.full_like(entries, turn),
            rank=rank[entries // labels],
            label=entries % labels,
        )
        merged = jax.tree.map(lambda old, new: jnp.append(old[1:], new), waiting, departures)
        kept = jnp.argsort(merged.cost, stable=True)[:count]
        labellings = labellings.at[turn].set(jnp.where(cheapest.cost < np.inf, best, -1))
        return labellings, _Candidates(*(array[kept] for array in merged))

    zeros = 0 * turns
    start = _Candidates(
        jnp.where(turns == 0, 0, np.inf).astype(scores.dtype), zeros, rank=zeros - 1, label=zeros
    )
    return lax.fori_loop(0, count, take_cheapest, (jnp.zeros((count, nodes), np.int32), start))[0]
