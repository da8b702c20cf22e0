"""From a point of the relaxation to a good labelling: round it, then search nearby.

Every round changes a set of nodes of which no two are neighbours, so they can all move at once.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from dalcrf._data.arrays import namespace, pad_rows
from dalcrf._data.pytree import Pytree
from dalcrf._kernels.blocks import scramble
from dalcrf._method.task import Task

_MAX_POLISH = 200


class Scores(Pytree):
    """The scores of labellings, with the clique axis first.

    Attributes:
        nodes: [nodes, K].
        edges: [edges, K, K], or [1, K, K] for all edges.
        ends: [edges, 2], with a valid index in padding too.
        live: Which edges count.
    """

    nodes: Array
    edges: Array
    ends: Array
    live: Array

    @classmethod
    def of(cls, task: Task) -> "Scores":
        """Take the scores of an inference task."""
        tables = task.edge_offsets.reshape(-1, task.num_labels, task.num_labels)
        nodes: Any = task.graph.node_offsets
        return cls(nodes, tables, task.graph.edges.clip(0), task.edge_weight() > 0)

    def padded(self, nodes: int, edges: int) -> "Scores":
        """Add nodes that score 0, and edges that do not count."""
        tables = self.edges if len(self.edges) == 1 else pad_rows(self.edges, edges)
        return Scores(
            pad_rows(self.nodes, nodes), tables, pad_rows(self.ends, edges), pad_rows(self.live, edges)
        )

    def terms(self, labels: Array) -> tuple[Array, Array]:
        """Return what each node and each edge scores under a labelling."""
        xp = namespace(self, labels)
        first, second = xp.asarray(labels)[self.ends].T
        on_edges = xp.where(self.live, xp.asarray(self.edges)[self._tables(), first, second], 0)
        return xp.take_along_axis(self.nodes, labels[:, None], 1)[:, 0], on_edges

    def total(self, labels: Array) -> Array:
        """Return a labelling's score."""
        on_nodes, on_edges = self.terms(labels)
        return on_nodes.sum() + on_edges.sum()

    def bound(self, multipliers: Array) -> Array:
        """Return Σ max(θ - Aᵀξ), which no labelling exceeds, whatever the multipliers are."""
        prices = jnp.where(self.live[:, None, None], multipliers, 0)
        on_edges = (self.edges - prices[:, 0, :, None] - prices[:, 1, None]).max((1, 2))
        return self.nodes.at[self.ends].add(prices).max(1).sum() + jnp.where(self.live, on_edges, 0).sum()

    def given(self, labels: Array, settled: Array, prices: Any = 0.0) -> Array:
        """Score each node's labels against its settled neighbours. Other edges add their `prices`."""
        first, second = labels[self.ends].T
        seen = jnp.stack([self.edges[self._tables(), :, second], self.edges[self._tables(), first]], 1)
        seen = jnp.where(settled[self.ends[:, ::-1], None], seen, prices)
        return self.nodes.at[self.ends].add(jnp.where(self.live[:, None, None], seen, 0))

    def leaders(self, wanting: Array, turn: Any) -> Array:
        """Choose at random among the nodes that are `wanting` a set with no two neighbours."""
        rank = scramble(jnp.arange(len(wanting), dtype=jnp.uint32) ^ scramble(turn))[self.ends]
        beaten = (self.live & wanting[self.ends].all(1))[:, None] & (rank < rank[:, ::-1])
        return wanting & (jnp.zeros(len(wanting), jnp.int32).at[self.ends].add(beaten) == 0)

    def _tables(self) -> Array:
        return namespace(self).arange(len(self.ends)) * (len(self.edges) > 1)


def round_labels(scores: Scores, multipliers: Array, preference: Array, seed: Array) -> Array:
    """Label node after node, given the neighbours already set. The multipliers speak for the others."""

    def settle(carry: Any) -> Any:
        labels, settled, turn = carry
        chosen = scores.leaders(~settled, turn)
        best = (scores.given(labels, settled, multipliers) + preference).argmax(1).astype(jnp.int32)
        return jnp.where(chosen, best, labels), settled | chosen, turn + 1

    start = jnp.zeros(len(scores.nodes), jnp.int32), jnp.zeros(len(scores.nodes), bool), seed
    return lax.while_loop(lambda carry: ~carry[1].all(), settle, start)[0]


def search(scores: Scores, labels: Array, temperature: Any, rounds: Any, seed: Array) -> Array:
    """Anneal for `rounds` rounds from `temperature` down to 0, then move nodes while any one gains."""
    everyone = jnp.ones(len(labels), bool)
    entries = jnp.arange(scores.nodes.size, dtype=jnp.uint32).reshape(scores.nodes.shape)

    def move(carry: Any) -> Any:
        labels, turn, _ = carry
        heat = temperature * jnp.maximum(rounds - turn, 0) / jnp.maximum(rounds, 1)
        salt = seed + turn.astype(jnp.uint32)
        uniform = ((scramble(entries ^ scramble(~salt)) >> 9).astype(scores.nodes.dtype) + 0.5) / 2**23
        local = scores.given(labels, everyone) - heat * jnp.log(-jnp.log(uniform))
        wanting = local.max(1) > jnp.take_along_axis(local, labels[:, None], 1)[:, 0]
        moved = jnp.where(scores.leaders(wanting, salt), local.argmax(1).astype(jnp.int32), labels)
        return moved, turn + 1, (turn < rounds) | (wanting.any() & (turn < rounds + _MAX_POLISH))

    return lax.while_loop(lambda carry: carry[2], move, (labels, jnp.int32(0), True))[0]
