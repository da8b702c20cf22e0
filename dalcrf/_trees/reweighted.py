"""The maximum of ⟨θ, μ⟩ + Σ H(μ_s) - Σ ρ_e I(μ_e) over the local polytope, which on a forest is log Z.

The edges from a node to earlier ones share a ρ of 1 equally. So the entropy is that of the roots, plus
ρ_e H(later | earlier) for each edge, and every term is concave. However a node's scores are split among
those edges, an upward pass at temperature ρ_e then bounds the maximum from above. The messages of the last
downward pass choose the split.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dalcrf._data.arrays import namespace
from dalcrf._data.pytree import Pytree
from dalcrf._data.shapes import EdgeTables, Mask, NodeRows, PerClique, Scalar, Tables
from dalcrf._kernels.pair_scores import PairScores, scale
from dalcrf._kernels.products import log_sum_exp, top
from dalcrf._kernels.tables import largest, total
from dalcrf._method.consistency import edge_marginals
from dalcrf._method.repair import repair
from dalcrf._method.roundoff import epsilon, forbidden_below
from dalcrf._trees.passes import sweep
from dalcrf._trees.schedule import Schedule

_LOWEST = -1e20  # No logarithm is lower, so that dividing it by ρ cannot overflow.


class Field(Pytree):
    """Scores in units of γ, on a schedule.

    Attributes:
        schedule: The edges.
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

    def appearances(self) -> PerClique | None:
        """Return each slot's edge appearance probability ρ_e, or None if all are known to be 1."""
        plan = self.schedule
        return None if plan.forest else 1 / plan.parents().clip(1)[plan.later].astype(self.nodes.dtype)

    def temperature(self) -> PerClique | float:
        """Return ρ, for all slots or for each."""
        return 1.0 if self.schedule.forest else self.appearances()


class Beliefs(NamedTuple):
    """What a pass each way finds.

    Attributes:
        nodes: [K, nodes], the marginals.
        at_earlier: [K, slots]. An edge's table is proportional to exp((θ_e + at_earlier ⊕ at_later) / ρ).
        at_later: Likewise.
        messages: [K, slots], those of the downward pass.
        bounds: [nodes]. Their sum over a component bounds its maximum.
    """

    nodes: Tables
    at_earlier: Tables
    at_later: Tables
    messages: Tables
    bounds: PerClique


class Point(NamedTuple):
    """A point of the local polytope, near the beliefs.

    Attributes:
        tables: [K, K, slots], which agree with the beliefs' marginals.
        gaps: [nodes]. Their sum over a component is how far the point's value lies below the bound.
        residual: Each slot's max |Aμ| before the repair.
        unrepaired: The slots whose repair would use a forbidden pair. They leave the gap an estimate.
    """

    tables: EdgeTables
    gaps: PerClique
    residual: PerClique
    unrepaired: Mask


def sum_product(field: Field, messages: Tables | None) -> Beliefs:
    """Pass messages up and then down, given those of an earlier downward pass, or None on a forest."""
    plan, xp = field.schedule, namespace(field, messages)
    settings = {"share": field.appearances(), "temperature": field.temperature()}
    above = field.nodes if messages is None else field.nodes + plan.onto_later(messages)
    up = sweep(plan, above, field.pairs, upward=True, opposite=messages, **settings)
    below = field.nodes + up.received
    down = sweep(plan, below, field.pairs, upward=False, opposite=up.messages, **settings)

    totals = (below + down.received).T
    peaks = top(totals)
    factors = xp.exp(totals - peaks)
    mass = factors.sum(0) + 1e-30
    bounds = xp.where(plan.parents() == 0, peaks + xp.log(mass), plan.onto_later(up.offsets))
    return Beliefs(factors / mass, down.sent, up.sent, down.messages, bounds)


def bound_rounding(field: Field, beliefs: Beliefs, messages: Tables | None) -> PerClique:
    """Estimate each node's share of the bound's error, from the size of the numbers that carry weight."""
    xp, plan = namespace(field, beliefs), field.schedule
    sizes = xp.abs(field.nodes) + (0 if messages is None else 2 * plan.onto_later(xp.abs(messages)))
    return epsilon(sizes) * (1 + plan.roundings() * xp.abs(beliefs.bounds) + (beliefs.nodes.T * sizes).sum(1))


def disagreement_cost(field: Field, beliefs: Beliefs, lost: PerClique) -> PerClique:
    """Estimate each slot's ⟨ξ, Aμ⟩, given what rounding may have `lost` at each node.

    Rounding leaves a table and its nodes that far apart. So where large scores cancel, the value of the
    marginals errs by ε times their square.
    """
    plan, ends = field.schedule, (beliefs.at_earlier, beliefs.at_later)
    sides = zip((plan.earlier, plan.later), ends, strict=True)
    size = sum((beliefs.nodes[:, nodes] * abs(own)).sum(0) for nodes, own in sides) * plan.live
    return size * (lost[plan.earlier] + lost[plan.later] + epsilon(lost) * size)


def edge_logarithms(field: Field, beliefs: Beliefs) -> EdgeTables:
    """Return the logarithm of each slot's table. Rows are the labels of its edge's first node."""
    xp, flipped = namespace(field, beliefs), field.schedule.flipped
    ends = xp.stack([beliefs.at_earlier, beliefs.at_later])
    first, second = ends if flipped is None else xp.where(flipped, ends[::-1], ends)
    scores = field.pairs.tables() + first[:, None] + second
    flat = scores.reshape(-1, scores.shape[-1])
    flat = xp.maximum(flat - top(flat), _LOWEST) / field.temperature()
    return (flat - log_sum_exp(flat)).reshape(scores.shape)


def edge_tables(field: Field, beliefs: Beliefs) -> EdgeTables:
    """Return each slot's table, or zeros if it is not live."""
    return namespace(field, beliefs).exp(edge_logarithms(field, beliefs)) * field.schedule.live


def pair_slopes(field: Field, beliefs: Beliefs, weight: PerClique) -> PairScores:
    """Sum each slot's table times its `weight`, as a derivative in the pair scores. No table is formed."""
    return jax.grad(lambda pairs: (weight * edge_terms(field.replace(pairs=pairs), beliefs)).sum())(
        field.pairs
    )


def edge_terms(field: Field, beliefs: Beliefs) -> PerClique:
    """Return for each slot a function of its scores whose derivative is its table."""
    plan, temperature = field.schedule, field.temperature()
    totals = beliefs.at_earlier + field.pairs.message(beliefs.at_later, plan.backward(True), temperature)
    return jnp.where(plan.live, log_sum_exp(totals, temperature), 0)


def feasible_point(field: Field, beliefs: Beliefs, forbids: bool = True) -> Point:
    """Repair the edges' tables. Each then falls short of the bound by ρ times its divergence from its own."""
    plan, logarithms = field.schedule, edge_logarithms(field, beliefs)
    ends = jnp.stack([plan.earlier, plan.later])
    ends = ends if plan.flipped is None else jnp.where(plan.flipped, ends[::-1], ends)
    tables, wanted = jnp.exp(logarithms), beliefs.nodes.T[ends].swapaxes(1, 2)
    marginals = edge_marginals(tables)
    repaired = repair(tables, marginals, wanted)

    # On a tree, what a repair would move is rounding.
    looped = plan.live & ~plan.in_trees()[plan.later]
    forbidden = logarithms * field.temperature() < forbidden_below(1.0)
    unrepaired = looped & (forbids and total(jnp.where(forbidden, repaired, 0)) > 0)
    repaired = jnp.where(looped & ~unrepaired, repaired, tables)
    mismatch = jnp.abs(marginals - wanted) * looped
    divergence = total(jnp.abs(repaired * (jnp.log(repaired + 1e-37) - logarithms) + (tables - repaired)))
    gaps = jnp.where(unrepaired, total(mismatch), jnp.where(looped, divergence, 0)) * field.temperature()
    return Point(repaired * plan.live, plan.onto_later(gaps), largest(mismatch), unrepaired)
