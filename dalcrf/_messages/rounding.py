"""From a point of the relaxation to a good labelling: round it, then search nearby.

Every round changes a set of nodes of which no two are neighbours, so they can all move at once.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import namespace, pad_rows
from dalcrf._data.groups import components, sum_by
from dalcrf._data.pytree import Pytree
from dalcrf._data.shapes import (
    Count,
    EdgeList,
    EndRows,
    Flag,
    Labels,
    Mask,
    NodeRows,
    PerClique,
    Scalar,
    Tensor,
)
from dalcrf._kernels.blocks import scramble
from dalcrf._kernels.pair_scores import PairScores
from dalcrf._kernels.scores import finite
from dalcrf._kernels.tables import cliques_first, cliques_last
from dalcrf._method.rounding import epsilon
from dalcrf._method.task import Task

_MAX_POLISH = 200


class Scores(Pytree):
    """The scores of labellings.

    Attributes:
        nodes: [nodes, K].
        pairs: Those of the edges.
        ends: [edges, 2], with a valid index in padding too.
        live: Which edges count.
    """

    nodes: NodeRows
    pairs: PairScores
    ends: EdgeList
    live: Mask

    @classmethod
    def of(cls, task: Task) -> "Scores":
        """Take the scores of an inference task."""
        assert task.edge_offsets is not None
        return cls(
            task.graph.node_offsets, task.edge_offsets, task.graph.edges.clip(0), task.edge_weight() > 0
        )

    def padded(self, nodes: int, edges: int) -> "Scores":
        """Add nodes that score 0, and edges that do not count."""
        pairs = self.pairs.map_edges(lambda array: cliques_last(pad_rows(cliques_first(array), edges)))
        return Scores(
            pad_rows(self.nodes, nodes), pairs, pad_rows(self.ends, edges), pad_rows(self.live, edges)
        )

    def part(self, nodes: Tensor, edges: Tensor) -> "Scores":
        """Keep the nodes at these increasing positions, and these edges between them."""
        ends = namespace(self.ends).searchsorted(nodes, self.ends[edges]).astype(np.int32)
        return Scores(
            self.nodes[nodes], self.pairs.map_edges(lambda a: a[..., edges]), ends, self.live[edges]
        )

    def terms(self, labels: Labels) -> tuple[PerClique, PerClique]:
        """Return what each node and each edge scores under a labelling."""
        xp = namespace(self, labels)
        on_edges = xp.where(self.live, self.pairs.at(xp.asarray(labels).take(self.ends).T), 0)
        return xp.take_along_axis(self.nodes, labels[:, None], 1)[:, 0], on_edges

    def total(self, labels: Labels) -> Scalar:
        """Return a labelling's score."""
        on_nodes, on_edges = self.terms(labels)
        return on_nodes.sum() + on_edges.sum()

    def shares(self, labels: Labels) -> PerClique:
        """Return a labelling's score, with each edge's term on its first node, and none of them -inf."""
        return self._on_nodes(*map(finite, self.terms(labels)))

    def bound(self, multipliers: EndRows) -> tuple[PerClique, PerClique]:
        """Return Σ max(θ - Aᵀξ), which no labelling exceeds, and its rounding, shared out as in `shares`."""
        prices = jnp.where(self.live[:, None, None], multipliers, 0)
        on_nodes = finite(self.nodes.at[self.ends].add(prices).max(1))
        on_edges = finite(jnp.where(self.live, self.pairs.best(cliques_last(prices)), 0))
        size = self._on_nodes(jnp.abs(on_nodes), jnp.abs(on_edges) + jnp.abs(prices).max(2).sum(1))
        return self._on_nodes(on_nodes, on_edges), 2 * epsilon(size) * size

    def given(self, labels: Labels, settled: Mask, prices: EndRows | float = 0.0) -> NodeRows:
        """Score each node's labels against its settled neighbours. Other edges add their `prices`."""
        seen = cliques_first(self.pairs.given(labels[self.ends].T))
        seen = jnp.where(settled[self.ends[:, ::-1], None], seen, prices)
        return self.nodes.at[self.ends].add(jnp.where(self.live[:, None, None], seen, 0))

    def leaders(self, wanting: Array, turn: Array) -> Array:
        """Choose at random among the nodes that are `wanting` a set with no two neighbours."""
        rank = scramble(jnp.arange(len(wanting), dtype=jnp.uint32) ^ scramble(turn))[self.ends]
        beaten = (self.live & wanting[self.ends].all(1))[:, None] & (rank < rank[:, ::-1])
        return wanting & (jnp.zeros(len(wanting), jnp.int32).at[self.ends].add(beaten) == 0)

    def _on_nodes(self, on_nodes: PerClique, on_edges: PerClique) -> PerClique:
        return on_nodes + sum_by(self.ends[:, 0], on_edges, len(on_nodes))


def spliced(scores: Scores, old: Labels, new: Labels) -> Labels:
    """Take the new labels in each connected region where they differ from the old and score more."""
    if namespace(scores, old, new) is not np:
        return _spliced(scores, old, new)
    # Late in a search few labels differ, and the rest of the graph need not be read.
    involved, labels = old != new, old.copy()
    edges = np.flatnonzero(
        (involved.take(scores.ends[:, 0]) | involved.take(scores.ends[:, 1])) & scores.live
    )
    involved[scores.ends[edges]] = True
    nodes = np.flatnonzero(involved)
    labels[nodes] = _spliced(scores.part(nodes, edges), old[nodes], new[nodes])
    return labels


def _spliced(scores: Scores, old: Labels, new: Labels) -> Labels:
    xp, inside = namespace(scores, old, new), (old != new)[scores.ends]
    region = components(scores.ends, scores.live & inside.all(1), len(old))
    on_nodes, on_edges = (
        finite(a) - finite(b) for a, b in zip(scores.terms(new), scores.terms(old), strict=True)
    )
    owners = region[xp.where(inside[:, 0], *scores.ends.T)]
    gains = sum_by(region, on_nodes, len(old)) + sum_by(owners, on_edges, len(old))
    return xp.where(gains[region] > 0, new, old)


def round_labels(scores: Scores, multipliers: Array, preference: Array, seed: Array) -> Array:
    """Label node after node, given the neighbours already set. The multipliers speak for the others."""

    def settle(carry: tuple[Labels, Mask, Array]) -> tuple[Labels, Mask, Array]:
        labels, settled, turn = carry
        chosen = scores.leaders(~settled, turn)
        best = (scores.given(labels, settled, multipliers) + preference).argmax(1).astype(jnp.int32)
        return jnp.where(chosen, best, labels), settled | chosen, turn + 1

    start = jnp.zeros(len(scores.nodes), jnp.int32), jnp.zeros(len(scores.nodes), bool), seed
    return lax.while_loop(lambda carry: ~carry[1].all(), settle, start)[0]


def search(scores: Scores, labels: Array, temperature: Tensor, rounds: Count, seed: Array) -> Array:
    """Anneal for `rounds` rounds from `temperature` down to 0, then move nodes while any one gains."""
    everyone = jnp.ones(len(labels), bool)
    entries = jnp.arange(scores.nodes.size, dtype=jnp.uint32).reshape(scores.nodes.shape)

    def move(carry: tuple[Labels, Count, Flag]) -> tuple[Labels, Count, Flag]:
        labels, turn, _ = carry
        heat = temperature * jnp.maximum(rounds - turn, 0) / jnp.maximum(rounds, 1)
        salt = seed + turn.astype(jnp.uint32)
        uniform = ((scramble(entries ^ scramble(~salt)) >> 9).astype(scores.nodes.dtype) + 0.5) / 2**23
        local = scores.given(labels, everyone) - heat * jnp.log(-jnp.log(uniform))
        wanting = local.max(1) > jnp.take_along_axis(local, labels[:, None], 1)[:, 0]
        moved = jnp.where(scores.leaders(wanting, salt), local.argmax(1).astype(jnp.int32), labels)
        return moved, turn + 1, (turn < rounds) | (wanting.any() & (turn < rounds + _MAX_POLISH))

    return lax.while_loop(lambda carry: carry[2], move, (labels, jnp.int32(0), True))[0]
