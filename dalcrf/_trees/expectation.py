"""The μ* that a block's scores ask for: its exact marginals, or with loops a feasible point near them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.arrays import constant, namespace
from dalcrf._data.shapes import EdgeTables, NodeRows, PerClique, Scalar, Tables, Tensor, Weights
from dalcrf._kernels.pair_scores import Tabled
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._method.roundoff import accurate_sum, epsilon
from dalcrf._method.ties import tie
from dalcrf._trees.descent import Descent, descend
from dalcrf._trees.forward_backward import FORGOTTEN, forward_backward
from dalcrf._trees.problem import Examples, TreeProblem, pair_counts
from dalcrf._trees.reweighted import (
    Beliefs,
    Field,
    bound_rounding,
    disagreement_cost,
    edge_tables,
    feasible_point,
    pair_slopes,
    sum_product,
)

_PASSES = 3  # With loops, each visit to a block takes this many passes each way.


class DualBlock(NamedTuple):
    """All that learning keeps of a block's μ. Each field is linear or concave in μ, so two can be mixed.

    Attributes:
        nodes: [nodes, K], μ - y.
        edges: Ψ(μ - y) of the edges.
        value: A lower bound on h(μ) + ⟨offsets, μ - y⟩, that allows for rounding.
    """

    nodes: NodeRows
    edges: Tensor
    value: Scalar


Search = tuple[Tables, PerClique] | None
"""With loops, a block's messages and the step sizes of their `Descent`."""


class Expectation(NamedTuple):
    """What one look at a block finds.

    Attributes:
        dual: That of μ*.
        slopes: The derivatives of ⟨w, Ψ(μ - y)⟩ in a block's `nodes` and `edges`.
        loss: An upper bound on the block's loss, but for `rounding`.
        gap: How far μ* falls short of that. On a forest that is only rounding.
        residual: max |Aμ*| before its repair.
        search: Where to go on from.
    """

    dual: DualBlock
    slopes: tuple[NodeRows, Tensor]
    loss: Scalar
    rounding: Scalar
    gap: Scalar
    residual: Scalar
    search: Search

    def dual_value(self, dual: DualBlock) -> Scalar:
        """Return ⟨θ, μ - y⟩ + h(μ) at a block's μ, from below."""
        return dual.value + _learned(self.slopes, dual.nodes, dual.edges)


class _Marginals(NamedTuple):
    """A block's μ*, with values in units of γ.

    Attributes:
        nodes: μ* - y.
        edges: Likewise for each slot, or their weighted sum if they share their features.
    """

    nodes: NodeRows
    edges: Tensor
    loss: Scalar
    rounding: Scalar
    gap: Scalar | float = 0.0
    residual: Scalar | float = 0.0
    search: Search = None


def block_scores(examples: Examples, weights: Weights) -> tuple[NodeRows, NodeRows, EdgeTables]:
    """Return the learned node scores, those with the offsets, and the pair scores.

    Each node's true label is made to score 0, and each table's best pair, so that little cancels.
    """

    def above_truth(scores: NodeRows) -> NodeRows:
        return scores - scores[np.arange(len(scores)), examples.labels][:, None]

    learned, tables = above_truth(examples.nodes.times(weights[0]).T), examples.edges.times(weights[1])
    scores = learned if examples.offsets is None else learned + above_truth(examples.offsets)
    return learned, scores, tables - constant(tables).max((0, 1))


def expect(problem: TreeProblem, examples: Examples, weights: Weights, search: Search) -> Expectation:
    """Look at a block, given its `own` weights."""
    (learned, scores, tables), strength = block_scores(examples, weights), problem.strength
    xp, weight, shared = namespace(scores), examples.weight, tables.shape[-1] == 1
    found = None
    if xp is np:
        tables = tables.astype(np.float64)
        if shared and examples.schedule.lanes:
            found = _along_lanes(examples, scores, tables[..., 0], strength)
        if found is None:
            scores = scores.astype(np.float64)
    if found is None:
        field = Field(examples.schedule, xp.maximum(scores / strength, FORBIDDEN), Tabled(tables / strength))
        found = _by_messages(examples, field, search)

    nodes = found.nodes.astype(weight.dtype)
    factors = xp.ones(1, weight.dtype) if shared else examples.edge_weight
    edges = tie(examples.edges.outer_sum(found.edges, factors), problem.ties)
    slopes, loss, gap = (learned * weight[:, None], weights[1]), strength * found.loss, strength * found.gap
    size = xp.vdot(xp.abs(slopes[0]), xp.abs(nodes)) + xp.abs(weights[1] * edges).sum()
    rounding = strength * found.rounding + 2 * epsilon(weight) * size
    dual = DualBlock(nodes, edges, loss - gap - _learned(slopes, nodes, edges) - rounding)
    return Expectation(dual, slopes, loss, rounding, gap, found.residual, found.search)


def first_search(examples: Examples, labels: int) -> Search:
    """Return the search with which a block starts."""
    plan, weight = examples.schedule, examples.weight
    return None if plan.forest else (jnp.zeros((labels, len(plan.edge)), weight.dtype), jnp.ones_like(weight))


def _learned(slopes: tuple[NodeRows, Tensor], nodes: NodeRows, edges: Tensor) -> Scalar:
    if namespace(nodes) is np:
        on_nodes = np.einsum("nk,nk->n", slopes[0], nodes)
        return on_nodes.sum(dtype=np.float64) + (slopes[1] * edges).sum(dtype=np.float64)
    return (slopes[0] * nodes).sum() + (slopes[1] * edges).sum()


def _along_lanes(examples: Examples, scores: NodeRows, table: Tensor, strength: Scalar) -> _Marginals | None:
    table, weight = table / strength, examples.weight
    scores = scores if strength == 1 else scores / np.float64(strength)
    found = forward_backward(scores, table, examples.schedule.onto_later(examples.edge_weight))
    if found is None:
        return None
    found.nodes[np.arange(len(weight)), examples.labels] -= 1
    counts = pair_counts(examples, table)
    true_pairs = np.vdot(counts, table)
    rounding = FORGOTTEN * ((weight * (1 + np.abs(found.bounds))).sum() - true_pairs)
    return _Marginals(
        found.nodes, (found.pairs - counts)[..., None], (weight * found.bounds).sum() - true_pairs, rounding
    )


def _by_messages(examples: Examples, field: Field, search: Search) -> _Marginals:
    plan, xp, weight = field.schedule, namespace(field.nodes), examples.weight
    labels, shared = np.arange(field.nodes.shape[1]), field.pairs.tables().shape[-1] == 1
    if search is None:
        beliefs, messages, gaps, residual = sum_product(field, None), None, 0.0, 0.0
        tables = None if shared and xp is not np else edge_tables(field, beliefs)
    else:
        search, beliefs, messages = _improved(field, search)
        # A gap that counts every repair is true, and learning forbids no pair.
        point = feasible_point(field, beliefs, forbids=False)
        tables, gaps, residual = point.tables, point.gaps, point.residual.max()

    if not shared:
        hot = examples.pairs[:, None] == labels[:, None]
        edges = tables - (hot[0, :, None] & hot[1])
    else:
        if tables is None:
            edges = pair_slopes(field, beliefs, examples.edge_weight).tables()
        else:
            edges = (tables * examples.edge_weight).sum(-1, keepdims=True)
        edges -= pair_counts(examples, edges)[..., None]

    true_pairs = plan.onto_later(field.pairs.at(examples.pairs))
    lost = bound_rounding(field, beliefs, messages)
    gaps += plan.onto_later(disagreement_cost(field, beliefs, lost))
    lost -= 2 * epsilon(lost) * true_pairs
    loss = accurate_sum(weight * (beliefs.bounds - true_pairs))[0]
    rounding, gap = ((weight * part).sum() for part in (lost, gaps))
    nodes = beliefs.nodes.T - (examples.labels[:, None] == labels)
    return _Marginals(nodes, edges, loss, rounding, gap, residual, search)


def _improved(field: Field, search: tuple[Tables, PerClique]) -> tuple[Search, Beliefs, Tables]:
    """Return where to go on from, the last beliefs, and the messages that gave them."""

    def improve(_: Tensor, carry: tuple[Descent, Beliefs, Tables]) -> tuple[Descent, Beliefs, Tables]:
        return *descend(field, carry[0]), carry[0].messages

    start = Descent.at(*search)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(sum_product, field, start.messages))
    state, beliefs, messages = lax.fori_loop(0, _PASSES, improve, (start, nothing, start.messages))
    return (state.messages, state.step), beliefs, messages
