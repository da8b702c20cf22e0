"""The scores of labellings."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import (
    FORBIDDEN,
    EdgeList,
    Labels,
    Mask,
    NodeRows,
    PerClique,
    Pytree,
    Tensor,
    cliques_first,
    finite,
    namespace,
    pad_lanes,
    pad_rows,
)
from dalcrf._kernels.platforms import scramble
from dalcrf._method.pair_scores import PairScores
from dalcrf._planning.task import Task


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
        return cls(task.node_scores, task.groups[0].scores, task.edges.clip(0), task.groups[0].weight > 0)

    def padded(self, nodes: int, edges: int) -> "Scores":
        """Add nodes that score 0, and edges that do not count."""
        pairs = self.pairs.map_edges(lambda array: pad_lanes(array, edges))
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

    def by_node(self, labels: Labels) -> PerClique:
        """Return a labelling's score, with each edge's term on its first node, and none of them -inf."""
        on_nodes, on_edges = map(finite, self.terms(labels))
        return on_nodes + sum_by(self.ends[:, 0], on_edges, len(on_nodes))

    def given(self, labels: Labels, penalty: PerClique) -> NodeRows:
        """Score each node's labels against its neighbours'. A forbidden pair costs the node's `penalty`."""
        seen = cliques_first(self.pairs.given(labels[self.ends].T))
        seen = jnp.where(seen > FORBIDDEN / 2, seen, -penalty[self.ends][..., None])
        return self.nodes.at[self.ends].add(jnp.where(self.live[:, None, None], seen, 0))

    def leaders(self, wanting: Array, turn: Array) -> Array:
        """Choose at random among the nodes that are `wanting` a set with no two neighbours."""
        rank = scramble(jnp.arange(len(wanting), dtype=jnp.uint32) ^ scramble(turn))[self.ends]
        beaten = (self.live & wanting[self.ends].all(1))[:, None] & (rank < rank[:, ::-1])
        return wanting & (jnp.zeros(len(wanting), jnp.int32).at[self.ends].add(beaten) == 0)
