"""log Z and the marginals of a forest, from one pass of messages each way."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dalcrf._data.arrays import namespace
from dalcrf._data.pytree import Pytree
from dalcrf._data.shapes import EdgeTables, NodeRows, PerClique, Scalar, Tables
from dalcrf._kernels.pair_scores import PairScores, scale
from dalcrf._kernels.products import log_sum_exp, top
from dalcrf._method.roundoff import epsilon
from dalcrf._trees.passes import sweep
from dalcrf._trees.schedule import Schedule


class Field(Pytree):
    """Scores in units of γ, on a schedule.

    Attributes:
        schedule: The edges, which form no loop.
        nodes: [nodes, K], no lower than `FORBIDDEN`.
        pairs: In the schedule's slots.
    """

    schedule: Schedule
    nodes: NodeRows
    pairs: PairScores

    @classmethod
    def of(cls, plan: Schedule, nodes: NodeRows, pairs: PairScores, strength: Scalar) -> "Field":
        """Take scores in the edges' order, and γ."""
        return cls(plan, scale(nodes, 1 / strength), plan.arrange(pairs.scaled(1 / strength)))


class Beliefs(NamedTuple):
    """What a pass each way finds.

    Attributes:
        nodes: [K, nodes], the marginals.
        at_earlier: [K, slots]. An edge's table is proportional to exp(θ_e + at_earlier ⊕ at_later).
        at_later: Likewise.
        values: [nodes]. Their sum over a tree is its log Z.
    """

    nodes: Tables
    at_earlier: Tables
    at_later: Tables
    values: PerClique


def sum_product(field: Field) -> Beliefs:
    """Pass messages up and then down."""
    plan = field.schedule
    xp = namespace(field)
    up = sweep(plan, field.nodes, field.pairs, upward=True, soft=True)
    below = field.nodes + up.received
    down = sweep(plan, below, field.pairs, upward=False, opposite=up.messages, soft=True)

    totals = (below + down.received).T
    peaks = top(totals)
    factors = xp.exp(totals - peaks)
    mass = factors.sum(0) + 1e-30
    return Beliefs(
        nodes=factors / mass,
        at_earlier=down.sent,
        at_later=up.sent,
        values=xp.where(plan.parents() == 0, peaks + xp.log(mass), plan.onto_later(up.offsets)),
    )


def value_rounding(field: Field, beliefs: Beliefs) -> PerClique:
    """Estimate each node's share of the error in log Z, from the size of the numbers that carry weight."""
    scores = (beliefs.nodes.T * abs(field.nodes)).sum(1)
    return epsilon(scores) * (1 + field.schedule.roundings() * abs(beliefs.values) + scores)


def disagreement_cost(field: Field, beliefs: Beliefs, lost: PerClique) -> PerClique:
    """Estimate each slot's ⟨ξ, Aμ⟩, given what rounding may have `lost` at each node.

    Rounding leaves a table and its nodes that far apart. So where large scores cancel, the value of the
    marginals errs by ε times their square.
    """
    plan = field.schedule
    ends = (beliefs.at_earlier, beliefs.at_later)
    sides = zip((plan.earlier, plan.later), ends, strict=True)
    size = sum((beliefs.nodes[:, nodes] * abs(own)).sum(0) for nodes, own in sides) * plan.live
    return size * (lost[plan.earlier] + lost[plan.later] + epsilon(lost) * size)


def edge_tables(field: Field, beliefs: Beliefs) -> EdgeTables:
    """Return each slot's table, or zeros if it is not live. Rows are the labels of its edge's first node."""
    xp = namespace(field, beliefs)
    flipped = field.schedule.flipped
    ends = xp.stack([beliefs.at_earlier, beliefs.at_later])
    first, second = ends if flipped is None else xp.where(flipped, ends[::-1], ends)
    scores = field.pairs.tables() + first[:, None] + second
    flat = scores.reshape(-1, scores.shape[-1])
    flat = flat - top(flat)
    return xp.exp(flat - log_sum_exp(flat)).reshape(scores.shape) * field.schedule.live


def pair_slopes(field: Field, beliefs: Beliefs, weight: PerClique) -> PairScores:
    """Sum each slot's table times its `weight`, as a derivative in the pair scores. No table is formed."""
    return jax.grad(lambda pairs: (weight * edge_terms(field.replace(pairs=pairs), beliefs)).sum())(
        field.pairs
    )


def edge_terms(field: Field, beliefs: Beliefs) -> PerClique:
    """Return for each slot a function of its scores whose derivative is its table."""
    plan = field.schedule
    totals = beliefs.at_earlier + field.pairs.message(beliefs.at_later, plan.backward(True), soft=True)
    return jnp.where(plan.live, log_sum_exp(totals), 0)
