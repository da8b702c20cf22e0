"""Kolmogorov's sequential tree-reweighted messages (TRW-S), which bound the best labelling's score.

A round passes best messages along an order of the nodes and back. A node sends along each edge a share of its
belief, less what that edge told it. Whatever the messages were before, the peaks of what the backward pass
sends, with the share of each belief that was not sent, add up to a bound.

Between rounds the messages move on by Nesterov's momentum. Plain rounds take three to five times as many to
carry evidence across a large region.
"""

from typing import NamedTuple

import jax.numpy as jnp

from dalcrf._data.arrays import FORBIDDEN, Labels, Mask, NodeRows, PerClique, Tables, Tensor, finite
from dalcrf._data.pytree import Pytree
from dalcrf._data.segments import sum_by
from dalcrf._forests.passes import Records, Sent, backtrack, labels_of, propagate
from dalcrf._forests.schedule import Schedule
from dalcrf._kernels.maxima import top
from dalcrf._method.pair_scores import PairScores
from dalcrf._method.roundoff import epsilon
from dalcrf._planning.scores import Scores

MessageHistory = tuple[Tensor, ...]
"""The messages of the last backward pass and of the one before, as `Chunked` or `Wavefront` stores them."""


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


def moved_on(last: Tables, before: Tables, momentum: Tensor) -> Tables:
    """Extrapolate messages. What they forbid stays forbidden."""
    return last + momentum * jnp.where(last > FORBIDDEN / 2, last - before, 0)


def outgoing(beliefs: Tables, share: PerClique, opposite: Tables) -> Tables:
    """Return what nodes send along an edge each. Labels that a belief forbids stay forbidden."""
    return jnp.where(beliefs > FORBIDDEN / 2, share * beliefs - opposite, FORBIDDEN)


class Chunked(Pytree):
    """The passes of any graph, over max-normalised scores.

    A history holds the messages, [K, slots], and their sum at each node, [nodes, K], and then both again for
    the round before.
    """

    schedule: Schedule
    nodes: NodeRows
    pairs: PairScores
    shares: BeliefWeights

    def spread(self, values: PerClique) -> Tensor:
        """Lay out a value for each node, which here is the nodes' own order."""
        return values

    collect = spread

    def round(self, history: MessageHistory, momentum: Tensor) -> tuple[MessageHistory, PerClique]:
        """Pass messages forward and back. Also return each node's share of the bound, laid out."""
        factors = momentum[self.schedule.earlier], momentum[:, None]
        messages, received = map(moved_on, history[:2], history[2:], factors)
        received, (messages, _) = self._sweep(self.nodes + received, messages, upward=False)
        below = self.nodes + received
        received, (messages, peaks) = self._sweep(below, messages, upward=True)
        bounds = self.shares.kept * top((below + received).T) + sum_by(self.schedule.later, peaks, len(below))
        return (messages, received, *history[:2]), bounds

    def labels(self, history: MessageHistory) -> Labels:
        """Give each node in turn its best label, given the labels before it and the messages from after."""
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


def lay_out_chunks(plan: Schedule, scores: Scores) -> tuple[Chunked, MessageHistory]:
    """Lay out the scores on a schedule of their live edges, with messages of 0."""
    nodes = finite(scores.nodes)
    shares = BeliefWeights.of(plan.parents().astype(nodes.dtype), plan.children().astype(nodes.dtype))
    shapes = (nodes.shape[1], len(plan.edge)), nodes.shape
    history = tuple(jnp.zeros_like(nodes, shape=shape) for shape in 2 * shapes)
    return Chunked(plan, nodes, plan.arrange(scores.pairs.finite()), shares), history
