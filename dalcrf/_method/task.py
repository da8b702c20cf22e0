"""From a graph and its labels, or from raw scores, to a `Problem`."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from dalcrf._data.arrays import namespace, pad_rows, sum_by
from dalcrf._data.graph import Graph
from dalcrf._data.public import public
from dalcrf._data.pytree import Pytree, static
from dalcrf._data.sparse import SparseRows, stored_values
from dalcrf._kernels.blocks import Blocks
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._method.entropy import Entropy
from dalcrf._method.moments import Features
from dalcrf._method.problem import Cliques, Problem, State
from dalcrf._method.whitening import gram_diagonal


class Sizes(NamedTuple):
    """What a solver needs to know to choose its blocks, and what decides the memory that a fit takes.

    Attributes:
        weights: The number of node weights and of edge weights.
        features: The number of values stored per node and per edge.
        itemsize: The bytes in a number.
        bucketed: Whether to pad up to one of a few sizes, so that graphs share compiled programs.
    """

    nodes: int
    edges: int
    labels: int
    weights: tuple[int, int]
    features: tuple[int, int]
    itemsize: int
    bucketed: bool = False

    def memory(self, copies: int) -> int:
        """Estimate the peak bytes of a fit that holds this many copies of the solver's state."""
        state = self.edges * (self.labels**2 + 4 * self.labels + 2) + 5 * self.nodes * self.labels
        data = 3 * (self.nodes * (self.features[0] + 4) + self.edges * (self.features[1] + 8))
        return self.itemsize * (copies * state + data + 12 * sum(self.weights))


@public()
class Layout(NamedTuple):
    """How the nodes and the edges are cut into blocks."""

    nodes: Blocks
    edges: Blocks

    @classmethod
    def whole(cls, nodes: int, edges: int) -> "Layout":
        """One block of each, in the graph's own order."""
        return cls(Blocks.of(nodes), Blocks.of(edges))

    def deal(self, state: State) -> State:
        """Cut a state with the clique axis first into blocks."""
        labels = state.nodes.shape[1]
        return state.replace(
            nodes=self.nodes.deal(state.nodes, 1 / labels),
            edges=self.edges.deal(state.edges, 1 / labels**2),
            multipliers=jax.tree.map(self.edges.deal, state.multipliers),
        )

    def collect(self, state: State) -> State:
        """Undo `deal`."""
        edges, multipliers = jax.tree.map(self.edges.collect, (state.edges, state.multipliers))
        return state.replace(nodes=self.nodes.collect(state.nodes), edges=edges, multipliers=multipliers)


class Task(Pytree):
    """A problem as users see it, with the clique axis first.

    Attributes:
        graph: Features, edges and node offsets. Masked cliques hold finite values.
        labels: Each node's label, or -1.
        weight: Each node's weight, 0 if it is masked.
        entropy: h.
        regularization: λ.
        edge_offsets: Fixed scores, [edges, K, K] or one [K, K] for all, if any.
        num_labels: K.
        ties: Those of the edge weights.
    """

    graph: Graph
    labels: Any
    weight: Any
    entropy: Entropy
    regularization: Any
    edge_offsets: Any
    num_labels: int = static()
    ties: tuple[str, ...] = static(default=("full",))

    def edge_weight(self) -> Any:
        """Give each edge the mean weight of its ends, or 0 if either is masked."""
        return edge_weight(self.graph.edges, self.weight)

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

    def problem(self, layout: Layout) -> Problem:
        """Cut the task into blocks."""
        graph, labels, xp = self.graph, self.num_labels, namespace(self.graph, self.labels, self.weight)
        ends, weight = xp.maximum(graph.edges, 0), self.edge_weight()
        both = xp.broadcast_to(weight[:, None], ends.shape)
        degrees = sum_by(ends, (both > 0).astype(weight.dtype), graph.num_nodes)
        first, second = at_nodes(self.labels, ends).T
        pairs = xp.where((first < 0) | (second < 0), -1, first * labels + second)

        node_side = graph.node_features, graph.node_types, self.weight, graph.num_node_types
        edge_side = graph.edge_features, graph.edge_types, weight, graph.num_edge_types
        return Problem(
            nodes=_cliques(layout.nodes, node_side, degrees, self.labels, graph.node_offsets, (labels,)),
            edges=_cliques(
                layout.edges,
                edge_side,
                at_nodes(degrees, ends),
                pairs,
                self.edge_offsets,
                (labels,) * 2,
                self.ties,
            ),
            ends=layout.edges.deal(layout.nodes.position(ends)),
            entropy=self.entropy,
            regularization=self.regularization,
            gram=(gram_diagonal(*node_side)[..., None], gram_diagonal(*edge_side)[..., None, None]),
        )


def edge_weight(edges: Any, node_weight: Any) -> Any:
    """Give each edge the mean weight of its ends, or 0 if it is padding or either end is masked."""
    xp = namespace(edges, node_weight)
    first, second = at_nodes(node_weight, xp.maximum(edges, 0)).T
    return xp.where((edges[:, 0] >= 0) & (first > 0) & (second > 0), (first + second) / 2, 0)


def at_nodes(values: Any, ends: Any) -> Any:
    """Look up a value per node at both ends of each edge. A graph with no nodes may still have padding."""
    return namespace(values, ends).asarray(pad_rows(values, max(len(values), 1)))[ends]


def as_features(
    rows: Any, types: Any, shape: tuple[int, ...], ties: tuple[str, ...] = ("full",), *, move: Any
) -> Features:
    """Wrap a graph's dense or sparse rows for Ψ. `move` puts the clique axis last."""
    if isinstance(rows, SparseRows):
        return Features(move(rows.values), move(rows.columns), move(types), shape, ties)
    return Features(move(rows), None, move(types), shape, ties)


def _cliques(
    blocks: Blocks,
    side: tuple[Any, Any, Any, int],
    degrees: Any,
    labels: Any,
    offsets: Any,
    table: tuple[int, ...],
    ties: tuple[str, ...] = ("full",),
) -> Cliques:
    rows, types, weight, num_types = side
    if offsets is not None:
        offsets = namespace(offsets).maximum(offsets, np.array(FORBIDDEN, offsets.dtype))
        offsets = offsets[None, ..., None] if offsets.ndim == len(table) else blocks.deal(offsets)
    return Cliques(
        weight=blocks.deal(weight),
        degrees=blocks.deal(degrees),
        features=as_features(rows, types, (num_types, rows.shape[1], *table), ties, move=blocks.deal),
        labels=blocks.deal(labels, -1),
        offsets=offsets,
    )
