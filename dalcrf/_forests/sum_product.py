"""log Z and the marginals of a forest, from one pass of messages each way, and their derivatives.

The marginals are the gradient of log Z. So their own derivative is a symmetric map, and one pass of forward
differentiation through the messages serves reverse mode as well. The `Beliefs` themselves have no derivative.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._data.arrays import FORBIDDEN, NodeRows, PerClique, Scalar, Tables, constant
from dalcrf._data.pytree import Pytree
from dalcrf._forests.passes import Pass, sweep
from dalcrf._forests.schedule import HUB_WIDTH, Schedule
from dalcrf._kernels.maxima import log_sum_exp, top
from dalcrf._method.pair_scores import PairScores
from dalcrf._method.roundoff import accurate_sum, epsilon
from dalcrf._runtime.derivatives import first_order_only, self_adjoint, with_derivative

Slopes = tuple[NodeRows, PairScores]


class Forest(Pytree):
    """Scores in units of γ, on a schedule.

    Attributes:
        schedule: The edges, which form no loop.
        nodes: [nodes, K], no lower than `FORBIDDEN`.
        pairs: The edges' scores, in the schedule's slots.
    """

    schedule: Schedule
    nodes: NodeRows
    pairs: PairScores


Weighted = tuple[Forest, PerClique]


class Beliefs(NamedTuple):
    """What a pass each way finds.

    Attributes:
        nodes: [K, nodes], the marginals.
        at_earlier: [K, slots]. An edge's table is proportional to exp(θ_e + at_earlier ⊕ at_later).
        at_later: [K, slots]. These two are the cavities at the edge's earlier and later nodes.
        values: [nodes]. Their sum over a tree is its log Z.
    """

    nodes: Tables
    at_earlier: Tables
    at_later: Tables
    values: PerClique


def _both_ways(forest: Forest) -> tuple[Pass, Pass, Tables]:
    """Pass messages up and then down. Also return [K, nodes], each node's scores with all its messages."""
    plan = forest.schedule
    up = sweep(plan, forest.nodes, forest.pairs, upward=True, soft=True)
    below = forest.nodes + up.received
    down = sweep(plan, below, forest.pairs, upward=False, opposite=up.messages, soft=True)
    return up, down, (below + down.received).T


def log_marginals(forest: Forest) -> NodeRows:
    """Return the logarithms of the marginals. Their derivative is that of the passes themselves.

    Reverse mode needs a schedule in lanes, or one with a `FixedCount` of chunks.
    """
    totals = _both_ways(forest)[2]
    return jnp.where(totals > FORBIDDEN / 2, totals - log_sum_exp(totals), -np.inf).T


def sum_product(forest: Forest) -> Beliefs:
    """Find the marginals, and each node's share of log Z."""
    plan = forest.schedule
    up, down, totals = _both_ways(forest)
    peaks = top(totals)
    factors = jnp.exp(totals - peaks)
    mass = factors.sum(0) + 1e-30
    return Beliefs(
        nodes=factors / mass,
        at_earlier=down.sent,
        at_later=up.sent,
        values=jnp.where(plan.parents() == 0, peaks + jnp.log(mass), plan.onto_later(up.offsets)),
    )


def value_rounding(forest: Forest, beliefs: Beliefs) -> PerClique:
    """Estimate each node's share of the error in log Z, from the size of the numbers that carry weight."""
    scores = (beliefs.nodes.T * abs(forest.nodes)).sum(1)
    # Equal messages are all rounded the same way. Those of a hub are summed a chunk at a time.
    plan = forest.schedule
    terms = plan.children().astype(np.float32).clip(max=HUB_WIDTH if plan.hubs else np.inf)
    roundings = 2 + terms**0.5 + terms / 8
    return epsilon(scores) * (1 + roundings * abs(beliefs.values) + scores)


def disagreement_cost(forest: Forest, beliefs: Beliefs, lost: PerClique) -> PerClique:
    """Estimate each slot's ⟨ξ, Aμ⟩, given what rounding may have `lost` at each node.

    Rounding leaves a table and its nodes that far apart. So where large scores cancel, the value of the
    marginals errs by ε times their square.
    """
    plan = forest.schedule
    earlier = beliefs.nodes[:, plan.earlier] * abs(beliefs.at_earlier)
    later = beliefs.nodes[:, plan.later] * abs(beliefs.at_later)
    size = (earlier.sum(0) + later.sum(0)) * plan.live
    return size * (lost[plan.earlier] + lost[plan.later] + epsilon(lost) * size)


def _edge_terms(plan: Schedule, beliefs: Beliefs, pairs: PairScores) -> PerClique:
    """Return for each slot a function of its scores whose derivative is its table."""
    backward = False if plan.flipped is None else plan.flipped
    totals = beliefs.at_later + pairs.message(beliefs.at_earlier, backward, soft=True)
    return jnp.where(plan.live, log_sum_exp(totals), 0)


def forest_value(forest: Forest, weight: PerClique, beliefs: Beliefs) -> Scalar:
    """Return log Z, with a weight for each node that is constant within a tree."""
    value = accurate_sum(constant(weight) * beliefs.values)[0]
    return with_derivative(value, _value_tangent, (forest, weight), beliefs)


def forest_gradient(forest: Forest, weight: PerClique, beliefs: Beliefs) -> Slopes:
    """Return the gradient of `forest_value` in the scores. No table is formed that they do not have.

    With weights of 1 and a table for each slot, these are the marginals.
    """
    slopes = _slopes(constant(forest), beliefs, constant(weight))
    return with_derivative(slopes, _gradient_tangent, (forest, weight), beliefs)


def _value_tangent(inputs: Weighted, tangents: Weighted, beliefs: Beliefs) -> Scalar:
    change, weight_change = tangents
    products = jax.tree.map(jnp.multiply, forest_gradient(*inputs, beliefs), (change.nodes, change.pairs))
    values = with_derivative(beliefs.values, _values_tangent, inputs[0], beliefs)
    return sum(product.sum() for product in jax.tree.leaves(products)) + (values * weight_change).sum()


def _values_tangent(forest: Forest, change: Forest, beliefs: Beliefs) -> PerClique:
    """Return a change of the `values` that adds up to that of each tree's log Z."""
    forest, beliefs = first_order_only((forest, beliefs))
    on_edges = jax.jvp(partial(_edge_terms, forest.schedule, beliefs), (forest.pairs,), (change.pairs,))[1]
    return (beliefs.nodes.T * change.nodes).sum(1) + forest.schedule.onto_later(on_edges)


def _gradient_tangent(inputs: Weighted, tangents: Weighted, beliefs: Beliefs) -> Slopes:
    forest, weight = inputs
    change, weight_change = tangents
    fixed = constant(forest)

    def slopes(nodes: NodeRows, pairs: PairScores) -> Slopes:
        moved = Forest(fixed.schedule, nodes, pairs)
        return _slopes(moved, sum_product(moved), weight)

    def curvature(direction: Slopes) -> Slopes:
        return jax.jvp(slopes, (fixed.nodes, fixed.pairs), direction)[1]

    by_scores = self_adjoint(curvature, (change.nodes, change.pairs), forest)
    _, by_weight = jax.jvp(partial(_slopes, forest, beliefs), (weight,), (weight_change,))
    return jax.tree.map(jnp.add, by_scores, by_weight)


def _slopes(forest: Forest, beliefs: Beliefs, weight: PerClique) -> Slopes:
    plan = forest.schedule
    on_pairs = jax.grad(lambda pairs: (weight[plan.later] * _edge_terms(plan, beliefs, pairs)).sum())
    return (beliefs.nodes * weight).T, on_pairs(forest.pairs)
