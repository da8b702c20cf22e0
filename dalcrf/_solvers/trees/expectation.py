"""The μ* that a block's scores ask for: its exact marginals, or with loops a feasible point near them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.arrays import namespace
from dalcrf._data.shapes import NodeRows, PerClique, Scalar, Tables, Tensor, Weights
from dalcrf._kernels.pair_scores import Tabled
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._messages.descent import Descent, descend
from dalcrf._messages.forward_backward import forward_backward
from dalcrf._messages.reweighted import Beliefs, Field, believe, edge_tables, feasible_point, pair_slopes
from dalcrf._method.rounding import epsilon
from dalcrf._method.ties import tie
from dalcrf._solvers.trees.problem import Examples, TreeProblem, pair_counts

_PASSES = 3  # With loops, each visit to a block takes this many passes each way.


class Share(NamedTuple):
    """All that learning keeps of a block's μ. Each field is linear or concave in μ, so shares can be mixed.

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
        share: That of μ*.
        slopes: The derivatives of ⟨w, Ψ(μ - y)⟩ in a share's `nodes` and `edges`.
        loss: An upper bound on the block's loss, but for `rounding`.
        gap: How far μ* falls short of that. It is 0 on a forest.
        residual: max |Aμ*| before its repair.
        search: Where to go on from.
    """

    share: Share
    slopes: tuple[NodeRows, Tensor]
    loss: Scalar
    rounding: Scalar
    gap: Scalar
    residual: Scalar
    search: Search

    def worth(self, share: Share) -> Scalar:
        """Return ⟨θ, μ - y⟩ + h(μ) at a share's μ, from below."""
        return share.value + _learned(self.slopes, share.nodes, share.edges)


class _Marginals(NamedTuple):
    """In units of γ. `edges` are the slots' tables, or their weighted sum if they share their features."""

    bounds: PerClique
    nodes: NodeRows
    edges: Tensor
    gaps: PerClique | float = 0.0
    residual: Scalar | float = 0.0
    search: Search = None


def expect(problem: TreeProblem, examples: Examples, weights: Weights, search: Search) -> Expectation:
    """Look at a block, given its `own` weights."""
    plan, weight, xp = examples.schedule, examples.weight, namespace(weights, examples)
    learned, tables = examples.nodes.times(weights[0]).T, examples.edges.times(weights[1])
    labels, strength = learned.shape[1], problem.strength
    truth = examples.labels[:, None] == np.arange(labels)

    # Each node's true label is made to score 0, and each table's best pair, so that little cancels.
    learned = learned - xp.take_along_axis(learned, examples.labels[:, None], 1)
    scores = learned
    if examples.offsets is not None:
        scores = scores + (
            examples.offsets - xp.take_along_axis(examples.offsets, examples.labels[:, None], 1)
        )
    if xp is np:
        tables, strength = tables.astype(np.float64), np.float64(strength)
    pairs = Tabled((tables - tables.max((0, 1))) / strength)
    edge_weight = weight[plan.later] * plan.live
    found = _marginals(Field(plan, scores / strength, pairs), edge_weight, search)

    true_pairs = plan.onto_later(pairs.at(examples.pairs))
    loss, gap = (strength * (weight * part).sum() for part in (found.bounds - true_pairs, found.gaps))
    size = 1 + (2 + plan.children() ** 0.5) * xp.abs(found.bounds) - 2 * true_pairs
    rounding = epsilon(found.bounds) * strength * (weight * size).sum()

    nodes = (found.nodes - truth).astype(weight.dtype)
    if tables.shape[-1] == 1:
        errors = found.edges - pair_counts(examples, edge_weight.astype(tables.dtype), labels)[..., None]
        edges = examples.edges.outer_sum(errors, xp.ones(1, weight.dtype))
    else:
        hot = examples.pairs[:, None] == np.arange(labels)[:, None]
        edges = examples.edges.outer_sum(found.edges - (hot[0, :, None] & hot[1]), edge_weight)
    edges, slopes = tie(edges, problem.ties), (learned * weight[:, None], weights[1])
    rounding += (
        2 * epsilon(weight) * (xp.vdot(xp.abs(slopes[0]), xp.abs(nodes)) + xp.abs(weights[1] * edges).sum())
    )
    share = Share(nodes, edges, loss - gap - _learned(slopes, nodes, edges) - rounding)
    return Expectation(share, slopes, loss, rounding, gap, found.residual, found.search)


def first_search(examples: Examples, labels: int) -> Search:
    """Return the search with which a block starts."""
    plan, weight = examples.schedule, examples.weight
    return None if plan.forest else (jnp.zeros((labels, len(plan.edge)), weight.dtype), jnp.ones_like(weight))


def _learned(slopes: tuple[NodeRows, Tensor], nodes: NodeRows, edges: Tensor) -> Scalar:
    if namespace(slopes, nodes) is np:
        return np.einsum("nk,nk->n", slopes[0], nodes).sum(dtype=np.float64) + (slopes[1] * edges).sum(
            dtype=np.float64
        )
    return (slopes[0] * nodes).sum() + (slopes[1] * edges).sum()


def _marginals(field: Field, weight: PerClique, search: Search) -> _Marginals:
    plan, xp, tables = field.schedule, namespace(field), field.pairs.tables()
    alike = tables.shape[-1] == 1
    if (
        xp is np
        and alike
        and plan.lanes
        and (quick := forward_backward(plan, field.nodes, tables[..., 0], weight))
    ):
        return _Marginals(quick.bounds, quick.nodes, quick.pairs[..., None])

    def summed(tables: Tensor) -> Tensor:
        return (tables * weight).sum(-1, keepdims=True) if alike else tables

    field = field.replace(nodes=xp.maximum(field.nodes, FORBIDDEN))
    if search is None:
        beliefs = believe(field, None)
        quickly = alike and xp is not np
        edges = (
            pair_slopes(field, beliefs, weight).tables() if quickly else summed(edge_tables(field, beliefs))
        )
        return _Marginals(beliefs.bounds, beliefs.nodes.T, edges)

    def improve(_: Tensor, carry: tuple[Descent, Beliefs]) -> tuple[Descent, Beliefs]:
        return descend(field, carry[0])

    start = Descent.at(*search)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(believe, field, start.messages))
    state, beliefs = lax.fori_loop(0, _PASSES, improve, (start, nothing))
    # A gap that counts every repair is true, and learning forbids no pair.
    point = feasible_point(field, beliefs, remote=np.inf)
    search = state.messages, state.step
    return _Marginals(
        beliefs.bounds, beliefs.nodes.T, summed(point.tables), point.gaps, point.residual.max(), search
    )
