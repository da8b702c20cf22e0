"""The scores of nodes and edges, in the form that compiled passes read."""

import operator

import numpy as np

from dalcrf._data.arrays import (
    EdgeList,
    Labels,
    Mask,
    NodeRows,
    PerClique,
    Tensor,
    finite,
    namespace,
    pad_lanes,
    pad_rows,
)
from dalcrf._data.pytree import Pytree
from dalcrf._data.segments import components, sum_by
from dalcrf._method.pair_scores import PairScores
from dalcrf._planning.task import Task


class Scores(Pytree):
    """A task's nodes and edges without its weights, entropy or factors, so that more tasks share a program.

    Attributes:
        nodes: [nodes, K].
        pairs: The scores of the edges.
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
            self.nodes[nodes], self.pairs.map_edges(lambda array: array[..., edges]), ends, self.live[edges]
        )

    def by_node(self, labels: Labels) -> PerClique:
        """Return a labelling's score, with each edge's term on its first node, and none of them -inf."""
        on_nodes, on_edges = self._terms(labels)
        return on_nodes + sum_by(self.ends[:, 0], on_edges, len(on_nodes))

    def spliced(self, old: Labels, new: Labels) -> Labels:
        """Take the new labels in each connected region where they differ from the old and score more."""
        xp = namespace(self, old, new)
        changed = (old != new)[self.ends]
        region = components(self.ends, self.live & changed.all(1), len(old))
        on_nodes, on_edges = map(operator.sub, self._terms(new), self._terms(old))
        owners = region[xp.where(changed[:, 0], *self.ends.T)]
        gains = sum_by(region, on_nodes, len(old)) + sum_by(owners, on_edges, len(old))
        return xp.where(gains[region] > 0, new, old)

    def _terms(self, labels: Labels) -> tuple[PerClique, PerClique]:
        """Return what each node and each edge scores under a labelling, with `FORBIDDEN` for -inf."""
        xp = namespace(self, labels)
        on_nodes = xp.take_along_axis(self.nodes, labels[:, None], 1)[:, 0]
        on_edges = xp.where(self.live, self.pairs.at(xp.asarray(labels).take(self.ends).T), 0)
        return finite(on_nodes), finite(on_edges)
