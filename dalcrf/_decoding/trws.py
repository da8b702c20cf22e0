"""Kolmogorov's sequential tree-reweighted messages (TRW-S), which bound the best labelling's score.

A round passes best messages along an order of the nodes and back. A node sends along each edge a share of its
belief, less what that edge told it. Whatever the messages were before, the peaks of what the backward pass
sends, with the share of each belief that was not sent, add up to a bound.

Between rounds the messages move on by Nesterov's momentum. Plain rounds take three to five times as many to
carry evidence across a large region.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import (
    FORBIDDEN,
    Count,
    Labels,
    Mask,
    NodeRows,
    PerClique,
    Pytree,
    Tables,
    Tensor,
    finite,
)
from dalcrf._forests.passes import Records, Sent, backtrack, labels_of, propagate
from dalcrf._forests.schedule import Schedule
from dalcrf._kernels.maxima import top
from dalcrf._method.pair_scores import PairScores
from dalcrf._method.roundoff import epsilon
from dalcrf._planning.scores import Scores

_MOST_MOMENTUM = 0.9

MessageHistory = tuple[Tensor, ...]
"""The messages of the last backward pass and of the one before, as one kind of `Passes` stores them."""


class BeliefWeights(NamedTuple):
    """How each node divides its belief in the backward pass.

    Attributes:
        sent: The share for each edge, which the forward pass uses too.
        kept: What is left over.
    """

    sent: PerClique
    kept: PerClique

    @classmethod
    def of(cls, parents: PerClique, children: PerClique) -> "BeliefWeights":
        """Take the number of each node's edges to earlier and to later nodes, as floats.

        Nothing in a belief is positive, so rounding changes it by a few ε of its size. Each share is lowered
        by as much. Every message then errs upwards, and the bound holds beside penalties of any size.
        """
        ways = jnp.maximum(jnp.maximum(parents, children), 1)
        eps = epsilon(parents)
        whole = 1 - (parents + children) * eps / 2
        return cls(jnp.maximum(whole / ways - 3 * eps, 0), (ways - parents) / ways * (whole - 3 * eps))


class Passes(Pytree):
    """Lowered scores, laid out for passes along an order."""

    def start(self) -> MessageHistory:
        """Return messages of 0."""
        raise NotImplementedError

    def spread(self, values: PerClique) -> Tensor:
        """Lay out a value for each node."""
        raise NotImplementedError

    def collect(self, values: Tensor) -> PerClique:
        """Undo `spread`."""
        raise NotImplementedError

    def round(self, history: MessageHistory, momentum: Tensor) -> tuple[MessageHistory, Tensor]:
        """Pass messages forward and back. Also return each node's share of the bound, laid out."""
        raise NotImplementedError

    def labels(self, history: MessageHistory) -> Labels:
        """Give each node in turn its best label, given the labels before it and the messages from after."""
        raise NotImplementedError


def advance(
    history: MessageHistory, passes: Passes, since_restart: PerClique, rounds: Count
) -> tuple[MessageHistory, PerClique, Labels]:
    """Take some rounds, `since_restart` into a run of momentum. Return the bound's terms and labels too."""
    restarted = passes.spread(since_restart)

    def turn(index: Count, carry: tuple[MessageHistory, PerClique]) -> tuple[MessageHistory, PerClique]:
        taken = restarted + index.astype(since_restart.dtype)
        return passes.round(carry[0], jnp.minimum(taken / (taken + 3), _MOST_MOMENTUM))

    history, bounds = lax.fori_loop(np.int32(0), rounds, turn, (history, jnp.zeros_like(restarted)))
    return history, finite(passes.collect(bounds)) * (1 - 4 * epsilon(bounds)), passes.labels(history)


def moved_on(last: Tables, before: Tables, momentum: Tensor) -> Tables:
    """Extrapolate messages. What they forbid stays forbidden."""
    return last + momentum * jnp.where(last > FORBIDDEN / 2, last - before, 0)


def outgoing(beliefs: Tables, share: PerClique, opposite: Tables) -> Tables:
    """Return what nodes send along an edge each. Labels that a belief forbids stay forbidden."""
    return jnp.where(beliefs > FORBIDDEN / 2, share * beliefs - opposite, FORBIDDEN)


class Chunked(Passes):
    """The passes of any graph. Messages are [K, slots], with their sum at each node, [nodes, K]."""

    schedule: Schedule
    nodes: NodeRows
    pairs: PairScores
    shares: BeliefWeights

    @classmethod
    def of(cls, plan: Schedule, scores: Scores) -> "Chunked":
        """Lay out the scores on a schedule of their live edges."""
        counts = (count.astype(scores.nodes.dtype) for count in (plan.parents(), plan.children()))
        return cls(plan, finite(scores.nodes), plan.arrange(scores.pairs.finite()), BeliefWeights.of(*counts))

    def start(self) -> MessageHistory:
        slots = self.nodes.shape[1], len(self.schedule.edge)
        return tuple(jnp.zeros_like(self.nodes, shape=shape) for shape in 2 * (slots, self.nodes.shape))

    def spread(self, values: PerClique) -> Tensor:
        return values

    def collect(self, values: Tensor) -> PerClique:
        return values

    def round(self, history: MessageHistory, momentum: Tensor) -> tuple[MessageHistory, PerClique]:
        plan = self.schedule
        factors = (momentum[self.schedule.earlier], momentum[:, None])
        messages, received = map(moved_on, history[:2], history[2:], factors)
        received, (messages, _) = self._sweep(self.nodes + received, messages, upward=False)
        below = self.nodes + received
        received, (messages, peaks) = self._sweep(below, messages, upward=True)
        bounds = self.shares.kept * top((below + received).T) + sum_by(plan.later, peaks, len(below))
        return (messages, received, *history[:2]), bounds

    def labels(self, history: MessageHistory) -> Labels:
        return labels_of(backtrack(self.schedule, self.nodes + history[1], self.pairs))

    def _sweep(self, scores: NodeRows, opposite: Tables, *, upward: bool) -> tuple[NodeRows, Records]:
        plan = self.schedule

        def send(
            beliefs: Tables, backward: bool | Mask, pairs: PairScores, opposite: Tables, share: PerClique
        ) -> Sent:
            message, peak = pairs.max_message(outgoing(beliefs, share, opposite), backward)
            return message, (message, peak)

        shares = self.shares.sent[plan.later if upward else plan.earlier]
        return propagate(plan, scores, send, self.pairs, opposite, shares, upward=upward)
