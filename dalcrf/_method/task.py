"""A problem as users pose it, and the way from there to blocks."""

import math

import numpy as np

from dalcrf._data.arrays import namespace
from dalcrf._data.graph import Graph, at_nodes, edge_weight
from dalcrf._data.pytree import Pytree, static
from dalcrf._data.segments import components, multiply_stacks, sum_by, sum_rows_by
from dalcrf._data.shapes import EdgeList, Labels, NodeRows, PerClique, Tensor
from dalcrf._data.sparse import Overflow, Rows, SparseRows, stored_values
from dalcrf._kernels.features import Features
from dalcrf._kernels.pair_scores import PairScores
from dalcrf._kernels.scores import finite, worst
from dalcrf._method.entropy import Entropy
from dalcrf._method.layout import Layout, Sizes
from dalcrf._method.problem import Edges, Nodes, Problem
from dalcrf._method.regulariser import Regulariser
from dalcrf._method.roundoff import forbidden_below


class Task(Pytree):
    """A problem as users see it, with the clique axis first.

    Attributes:
        graph: Features, edges and node offsets. Masked cliques hold finite values.
        labels: Each node's label, or -1.
        weight: Each node's weight, 0 if it is masked.
        entropy: h.
        regulariser: r.
        num_labels: K.
        ties: Those of the edge weights.
        edge_offsets: Fixed pair scores, if any.
        components: Each node's connected component, where no weights join them: each is then judged alone.
        bases: For nodes and edges, the rotation that the features have been through, if any.
    """

    graph: Graph
    labels: Labels
    weight: PerClique
    entropy: Entropy
    regulariser: Regulariser
    num_labels: int = static()
    ties: tuple[str, ...] = static(default=("full",))
    edge_offsets: PairScores | None = None
    components: Labels | None = None
    bases: tuple[Tensor | None, Tensor | None] = (None, None)

    def edge_weight(self) -> PerClique:
        """Give each edge the mean weight of its ends, or 0 if either is masked."""
        return edge_weight(self.graph.edges, self.weight)

    def by_component(self) -> "Task":
        """Find the connected components, so that each is judged alone. Only a task with no weights may."""
        return self.replace(
            components=components(self.graph.edges, self.edge_weight() > 0, self.graph.num_nodes)
        )

    def floors(self, count: int) -> Tensor:
        """Return for each component of a max-normalised task a value below that of any feasible point."""
        assert self.edge_offsets is not None and self.graph.node_offsets is not None
        return (
            1.01 * self.per_component(worst(self.graph.node_offsets.T), self.edge_offsets.worst(), count) - 1
        )

    def edge_components(self) -> Labels | None:
        """Give each edge its first node's component."""
        return None if self.components is None else at_nodes(self.components, self.graph.edges[:, 0].clip(0))

    def per_component(self, on_nodes: PerClique, on_edges: PerClique, count: int) -> Tensor:
        """Sum a value per node and a value per edge over each of `count` components, weighted."""
        return sum_by(self.components, self.weight * on_nodes, count) + sum_by(
            self.edge_components(), self.edge_weight() * on_edges, count
        )

    def weight_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shapes of W and V."""
        graph, labels = self.graph, self.num_labels
        return (
            (graph.num_node_types, graph.node_features.shape[1], labels),
            (graph.num_edge_types, graph.edge_features.shape[1], labels, labels),
        )

    def sizes(self) -> Sizes:
        """Measure the task."""
        graph, (node_shape, edge_shape) = self.graph, self.weight_shapes()
        weights = math.prod(node_shape), math.prod(edge_shape)
        features = stored_values(graph.node_features).shape[1], stored_values(graph.edge_features).shape[1]
        return Sizes(
            graph.num_nodes, graph.num_edges, self.num_labels, weights, features, self.weight.dtype.itemsize
        )

    def problem(self, layout: Layout | None = None) -> Problem:
        """Cut the task into blocks. The default is one block, in the graph's own order."""
        graph, xp = self.graph, namespace(self.graph, self.labels, self.weight)
        on_nodes, on_edges = layout or Layout.whole(graph.num_nodes, graph.num_edges)
        ends, weight, shapes = xp.maximum(graph.edges, 0), self.edge_weight(), self.weight_shapes()
        degrees = sum_by(
            ends, xp.broadcast_to(weight[:, None] > 0, ends.shape).astype(weight.dtype), graph.num_nodes
        )
        first, second = at_nodes(self.labels, ends).T

        nodes = Nodes(
            weight=on_nodes.partition(self.weight),
            degrees=on_nodes.partition(degrees),
            features=Features.partitioned(
                graph.node_features, graph.node_types, shapes[0], on_nodes.partition
            ),
            labels=on_nodes.partition(self.labels, -1),
            component=None if self.components is None else on_nodes.partition(self.components),
            ties=("full",),
            offsets=None if graph.node_offsets is None else on_nodes.partition(finite(graph.node_offsets)),
        )
        edges = Edges(
            weight=on_edges.partition(weight),
            degrees=on_edges.partition(at_nodes(degrees, ends)),
            features=Features.partitioned(
                graph.edge_features, graph.edge_types, shapes[1], on_edges.partition
            ),
            labels=on_edges.partition(
                xp.where((first < 0) | (second < 0), -1, first * self.num_labels + second), -1
            ),
            component=None if self.components is None else on_edges.partition(self.edge_components()),
            ties=self.ties,
            offsets=self.edge_offsets and self.edge_offsets.finite().in_blocks(on_edges),
            ends=on_edges.partition(on_nodes.position(ends)),
        )
        gram = (
            gram_diagonal(graph.node_features, graph.node_types, self.weight, shapes[0]),
            gram_diagonal(graph.edge_features, graph.edge_types, weight, shapes[1]),
        )
        raw = raw_gram(gram[0], self.bases[0]), raw_gram(gram[1], self.bases[1])
        remote = -forbidden_below(self.entropy.strength)
        return Problem(nodes, edges, self.entropy, self.regulariser, gram, raw, remote)


def gram_diagonal(rows: Rows, types: Tensor, weight: PerClique, shape: tuple[int, ...]) -> Tensor:
    """Return Σ a x² for each type and feature, shaped to broadcast against weights of this shape."""
    count, width, *table = shape

    def squares(part: SparseRows | Overflow, types: Tensor, weight: PerClique) -> Tensor:
        return sum_by(types[:, None] * width + part.columns, weight[:, None] * part.values**2, count * width)

    if isinstance(rows, SparseRows):
        diagonal = squares(rows, types, weight)
        if (more := rows.overflow) is not None:
            diagonal += squares(more, at_nodes(types, more.owners), at_nodes(weight, more.owners))
    else:
        diagonal = sum_rows_by(types, rows**2, weight, count)
    return diagonal.reshape(count, width, *[1] * len(table))


def raw_gram(gram: Tensor, basis: Tensor | None) -> Tensor:
    """Find M's diagonal before the rotation, and give each rotated feature its share of that."""
    if basis is None:
        return gram
    return gram + multiply_stacks(basis.swapaxes(1, 2) ** 2, multiply_stacks(basis**2, gram))


def inference_task(
    nodes: NodeRows, pairs: PairScores, edges: EdgeList, weight: PerClique, entropy: Entropy
) -> Task:
    """Pose inference as learning with no features and no labels. The parts must have been checked."""
    graph = Graph(np.zeros((len(nodes), 0), nodes.dtype), []).replace(
        edges=edges,
        edge_features=np.zeros((len(edges), 0), nodes.dtype),
        edge_types=np.zeros(len(edges), np.int32),
        node_offsets=nodes,
    )
    labels, one = np.full(len(nodes), -1, np.int32), np.ones((), nodes.dtype)
    return Task(graph, labels, weight, entropy, Regulariser(one), nodes.shape[1], edge_offsets=pairs)
