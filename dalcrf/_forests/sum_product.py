"""log Z and the marginals of a forest, from one pass of messages each way, and their derivatives.

The marginals are the gradient of log Z. So their own derivative is a symmetric map, and one pass of forward
differentiation through the messages serves reverse mode as well. The `Beliefs` themselves have no derivative.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._data.arrays import FORBIDDEN, NodeRows, PerClique, Scalar, Tables, constant
from dalcrf._data.pytree import Pytree
from dalcrf._forests.lanes import sum_in_lanes
from dalcrf._forests.passes import Pass, sweep
from dalcrf._forests.schedule import HUB_WIDTH, Schedule
from dalcrf._kernels.maxima import log_sum_exp, top
from dalcrf._method.pair_scores import PairScores, Tabled
from dalcrf._method.roundoff import accurate_sum, epsilon
from dalcrf._runtime.derivatives import self_adjoint, with_derivative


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


class Gradient(NamedTuple):
    """The gradient of Σ weight · log Z.

    Attributes:
        nodes: [nodes, K], the marginals times the weights.
        pairs: Likewise, in the shape of the pair scores.
        values: [nodes], the gradient in the weights. Their sum over a tree is its log Z.
    """

    nodes: NodeRows
    pairs: PairScores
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


def forest_gradient(forest: Forest, weight: PerClique, beliefs: Beliefs | None = None) -> Gradient:
    """Return the gradient of Σ weight · log Z, where the weight is constant within a tree.

    No table is formed that the scores do not have. Any `beliefs` that are at hand save their passes.
    """
    fixed = constant((forest, weight))
    gradient = _gradient(*fixed) if beliefs is None else _from_beliefs(*fixed, beliefs)
    return with_derivative(gradient, _gradient_tangent, (forest, weight))


def forest_value(forest: Forest, weight: PerClique, gradient: Gradient) -> Scalar:
    """Return Σ weight · log Z."""
    value = accurate_sum(constant(weight * gradient.values))[0]
    return with_derivative(value, _value_tangent, (forest, weight), constant(gradient))


def _gradient(forest: Forest, weight: PerClique) -> Gradient:
    """Pass messages, unless these are chains in lanes with plain tables."""
    if not (forest.schedule.lanes and isinstance(forest.pairs, Tabled)):
        return _from_beliefs(forest, weight, sum_product(forest))
    nodes, pairs, values = sum_in_lanes(forest.schedule, forest.nodes, forest.pairs.values, weight)
    return Gradient(nodes=nodes, pairs=Tabled(pairs), values=values)


def _from_beliefs(forest: Forest, weight: PerClique, beliefs: Beliefs) -> Gradient:
    plan = forest.schedule
    on_pairs = jax.grad(lambda pairs: (weight[plan.later] * _edge_terms(plan, beliefs, pairs)).sum())
    return Gradient(nodes=(beliefs.nodes * weight).T, pairs=on_pairs(forest.pairs), values=beliefs.values)


def _direction(tangents: Weighted) -> Gradient:
    """Arrange a change of the scores and the weights as their gradient is."""
    change, weight_change = tangents
    return Gradient(nodes=change.nodes, pairs=change.pairs, values=weight_change)


def _value_tangent(inputs: Weighted, tangents: Weighted, gradient: Gradient) -> Scalar:
    gradient = with_derivative(gradient, _gradient_tangent, inputs)
    products = jax.tree.map(jnp.multiply, gradient, _direction(tangents))
    return sum(product.sum() for product in jax.tree.leaves(products))


def _gradient_tangent(inputs: Weighted, tangents: Weighted) -> Gradient:
    forest, weight = constant(inputs)

    def gradient(nodes: NodeRows, pairs: PairScores, weight: PerClique) -> Gradient:
        return _gradient(Forest(forest.schedule, nodes, pairs), weight)

    def curvature(direction: Gradient) -> Gradient:
        return jax.jvp(gradient, (forest.nodes, forest.pairs, weight), tuple(direction))[1]

    return self_adjoint(curvature, _direction(tangents), inputs[0])
