"""The μ* that a block's scores ask for: its exact marginals, or with loops a feasible point near them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._data.arrays import constant, namespace
from dalcrf._data.shapes import EdgeTables, NodeRows, Scalar, Tables, Tensor, Weights
from dalcrf._kernels.pair_scores import Tabled, scale
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._messages.certificate import examine
from dalcrf._messages.derivative import clique_tables, solution
from dalcrf._messages.potentials import Network
from dalcrf._method.roundoff import accurate_sum, epsilon
from dalcrf._method.ties import tie
from dalcrf._trees.forward_backward import FORGOTTEN, forward_backward
from dalcrf._trees.loops import Loops, Messages, improved
from dalcrf._trees.problem import Examples, TreeProblem, pair_counts
from dalcrf._trees.schedule import Schedule
from dalcrf._trees.sum_product import (
    Field,
    disagreement_cost,
    edge_tables,
    pair_slopes,
    sum_product,
    value_rounding,
)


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


Search = Messages | None
"""Only a block with loops keeps its messages."""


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

    learned = above_truth(examples.nodes.times(weights[0]).T)
    tables = examples.edges.times(weights[1])
    scores = learned if examples.offsets is None else learned + above_truth(examples.offsets)
    return learned, scores, tables - constant(tables).max((0, 1))


def expect(problem: TreeProblem, examples: Examples, weights: Weights, search: Search) -> Expectation:
    """Look at a block, given its `own` weights."""
    learned, scores, tables = block_scores(examples, weights)
    strength = problem.strength
    xp = namespace(scores)
    weight = examples.weight
    shared = tables.shape[-1] == 1
    graph = examples.graph
    found = None
    if isinstance(graph, Loops):
        assert search is not None
        found = _on_loops(examples, graph, scale(scores, 1 / strength), tables / strength, search)
    elif xp is np:
        tables = tables.astype(np.float64)
        if shared and graph.lanes:
            found = _along_lanes(examples, graph, scores, tables[..., 0], strength)
        if found is None:
            scores = scores.astype(np.float64)
    if found is None:
        assert isinstance(graph, Schedule)
        field = Field(graph, xp.maximum(scores / strength, FORBIDDEN), Tabled(tables / strength))
        found = _on_forest(examples, field)

    nodes = found.nodes.astype(weight.dtype)
    factors = xp.ones(1, weight.dtype) if shared else examples.edge_weight
    edges = tie(examples.edges.outer_sum(found.edges, factors), problem.ties)
    slopes = (learned * weight[:, None], weights[1])
    loss = strength * found.loss
    gap = strength * found.gap
    size = xp.vdot(xp.abs(slopes[0]), xp.abs(nodes)) + xp.abs(weights[1] * edges).sum()
    rounding = strength * found.rounding + 2 * epsilon(weight) * size
    dual = DualBlock(nodes, edges, loss - gap - _learned(slopes, nodes, edges) - rounding)
    return Expectation(dual, slopes, loss, rounding, gap, found.residual, found.search)


def first_search(examples: Examples, labels: int) -> Search:
    """Return the search with which a block starts."""
    return examples.graph.first_messages(labels) if isinstance(examples.graph, Loops) else None


def _learned(slopes: tuple[NodeRows, Tensor], nodes: NodeRows, edges: Tensor) -> Scalar:
    if namespace(nodes) is np:
        on_nodes = np.einsum("nk,nk->n", slopes[0], nodes)
        return on_nodes.sum(dtype=np.float64) + (slopes[1] * edges).sum(dtype=np.float64)
    return (slopes[0] * nodes).sum() + (slopes[1] * edges).sum()


def _along_lanes(
    examples: Examples, plan: Schedule, scores: NodeRows, table: Tensor, strength: Scalar
) -> _Marginals | None:
    table = table / strength
    weight = examples.weight
    scores = scores if strength == 1 else scores / np.float64(strength)
    found = forward_backward(scores, table, plan.onto_later(examples.edge_weight))
    if found is None:
        return None
    found.nodes[np.arange(len(weight)), examples.labels] -= 1
    counts = pair_counts(examples, table)
    true_pairs = np.vdot(counts, table)
    rounding = FORGOTTEN * ((weight * (1 + np.abs(found.bounds))).sum() - true_pairs)
    return _Marginals(
        found.nodes, (found.pairs - counts)[..., None], (weight * found.bounds).sum() - true_pairs, rounding
    )


def _on_forest(examples: Examples, field: Field) -> _Marginals:
    plan = field.schedule
    weight = examples.weight
    beliefs = sum_product(field)
    shared = field.pairs.tables().shape[-1] == 1
    if shared and namespace(field.nodes) is not np:
        summed = pair_slopes(field, beliefs, examples.edge_weight).tables()
        edges = summed - pair_counts(examples, summed)[..., None]
    else:
        edges = _edge_errors(examples, edge_tables(field, beliefs), shared)
    true_pairs = plan.onto_later(field.pairs.at(examples.pairs))
    lost = value_rounding(field, beliefs)
    return _Marginals(
        nodes=_node_errors(examples, beliefs.nodes),
        edges=edges,
        loss=accurate_sum(weight * (beliefs.values - true_pairs))[0],
        rounding=(weight * (lost - 2 * epsilon(lost) * true_pairs)).sum(),
        gap=(weight * plan.onto_later(disagreement_cost(field, beliefs, lost))).sum(),
    )


@jax.jit  # So that it is traced once.
def _on_loops(
    examples: Examples, loops: Loops, scores: NodeRows, tables: EdgeTables, messages: Messages
) -> _Marginals:
    potentials = loops.potentials(scores, tables, examples.weight, examples.edge_weight)
    network = Network.of(potentials, loops.timetable)
    messages = improved(network, messages)
    findings = examine(network, messages.values)
    found = solution(potentials, loops.timetable, messages.values)
    (edges,) = clique_tables(potentials, loops.timetable, found)
    true_pairs = examples.edge_weight * Tabled(tables).at(examples.pairs)
    loss, rounding = accurate_sum(jnp.concatenate([findings.values, -true_pairs]))
    return _Marginals(
        nodes=_node_errors(examples, found.nodes),
        edges=_edge_errors(examples, edges, tables.shape[-1] == 1),
        loss=loss,
        rounding=rounding + findings.rounding.sum(),
        gap=findings.gaps.sum(),
        residual=findings.residuals.max(),
        search=messages,
    )


def _node_errors(examples: Examples, marginals: Tables) -> NodeRows:
    return marginals.T - (examples.labels[:, None] == np.arange(len(marginals)))


def _edge_errors(examples: Examples, tables: EdgeTables, shared: bool) -> Tensor:
    if shared:
        summed = (tables * examples.edge_weight).sum(-1)
        return (summed - pair_counts(examples, summed))[..., None]
    first, second = examples.pairs[:, None] == np.arange(len(tables))[:, None]
    return tables - (first[:, None] & second)
