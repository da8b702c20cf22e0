"""A problem as users pose it, and the way from there to blocks."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dalcrf._data.arrays import namespace, surely
from dalcrf._data.factors import Learned
from dalcrf._data.graph import Graph, at_nodes, edge_weight, links
from dalcrf._data.pytree import Pytree, static
from dalcrf._data.segments import components, multiply_stacks, sum_by, sum_rows_by
from dalcrf._data.shapes import Labels, NodeRows, PerClique, Scalar, Scopes, Tensor
from dalcrf._data.sparse import Overflow, Rows, SparseRows, stored_values
from dalcrf._kernels.blocks import Blocks
from dalcrf._kernels.features import Features
from dalcrf._kernels.pair_scores import PairScores
from dalcrf._kernels.scores import finite, worst
from dalcrf._method.counts import Counts
from dalcrf._method.entropy import Entropy
from dalcrf._method.layout import Layout, Sizes
from dalcrf._method.problem import Edges, Nodes, Problem
from dalcrf._method.regulariser import Regulariser
from dalcrf._method.roundoff import forbidden_below


class Group(NamedTuple):
    """The edges of a task, or one of its groups of factors.

    Attributes:
        shape: That of its weights.
    """

    nodes: Scopes
    weight: PerClique
    features: Rows
    types: Tensor
    shape: tuple[int, ...]
    ties: tuple[str, ...]


class Task(Pytree):
    """A problem as users see it, with the clique axis first.

    Attributes:
        graph: Features, edges, factors and node offsets. Masked cliques hold finite values.
        labels: Each node's label, or -1.
        weight: Each node's weight, 0 if it is masked.
        entropy: h.
        regulariser: r.
        num_labels: K.
        ties: Those of the edge weights.
        offsets: In inference, the scores of the edges and of each group of factors.
        counts: In inference, any hard constraints.
        forbids: Whether a group's offsets may forbid an entry. If not, no program provides for that.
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
    offsets: tuple[PairScores, ...] = ()
    counts: Counts | None = None
    forbids: bool = static(default=False)
    components: Labels | None = None
    bases: tuple[Tensor | None, Tensor | None] = (None, None)

    @property
    def is_pairwise(self) -> bool:
        """Whether it has only nodes and edges."""
        return not self.graph.factors and self.counts is None

    def edge_weight(self) -> PerClique:
        """Give each edge the mean weight of its ends, or 0 if either is masked."""
        return edge_weight(self.graph.edges, self.weight)

    def groups(self) -> list[Group]:
        """Return the edges, and then each group of factors."""
        graph = self.graph
        shapes = self.weight_shapes()[1:]
        parts = [(graph.edges, graph.edge_features, graph.edge_types, self.ties)] + [
            (own.nodes, own.features, np.zeros(len(own.nodes), np.int32), ("full",)) for own in graph.factors
        ]
        return [
            Group(nodes, edge_weight(nodes, self.weight), features, types, shape, ties)
            for (nodes, features, types, ties), shape in zip(parts, shapes, strict=True)
        ]

    def degrees(self) -> list[Tensor]:
        """Return the degrees that the entropy takes: those of the nodes, and at the ends of each group."""
        groups = self.groups()
        count = self.graph.num_nodes

        def sum_at_nodes(values: Iterable[PerClique]) -> PerClique:
            return sum(
                sum_by(group.nodes.clip(0), (value * (group.weight > 0)).repeat(group.nodes.shape[1]), count)
                for group, value in zip(groups, values, strict=True)
            )

        degrees = sum_at_nodes([np.ones((), self.weight.dtype)] * len(groups))
        at_ends = [at_nodes(degrees, group.nodes.clip(0)) for group in groups]
        shares = (self.entropy._share(own.T) for own in at_ends)
        return [self.entropy._node_degrees(degrees, lambda: sum_at_nodes(shares)), *at_ends]

    def by_component(self) -> "Task":
        """Find the connected components, so that each is judged alone. Only a task with no weights may."""
        groups = self.groups()
        pairs = links(*(own.nodes for own in groups))
        live = [own.weight > 0 for own in groups for _ in own.shape[3:]]
        if (counts := self.counts) is not None:
            xp = namespace(pairs, counts)
            pairs = xp.concatenate([pairs, xp.stack([counts.nodes, at_nodes(counts.owners, counts.rows)], 1)])
            live.append(counts.weights != 0)
        return self.replace(components=components(pairs, namespace(live).concatenate(live), len(self.weight)))

    def floors(self, count: int) -> Tensor:
        """Return for each component of a max-normalised task a value below that of any feasible point."""
        assert self.graph.node_offsets is not None
        if not self.forbids and self.counts is None:
            return np.array(-np.inf, self.weight.dtype)
        worsts = worst(self.graph.node_offsets.T), *(scores.worst() for scores in self.offsets)
        return 1.01 * self.per_component(worsts, count) - 1

    def per_component(self, values: Iterable[PerClique | int], count: int) -> Tensor:
        """Sum a value per node, and per clique of each group, over each of `count` components, weighted."""
        owners = [(self.components, self.weight)]
        owners += [(at_nodes(self.components, own.nodes[:, 0].clip(0)), own.weight) for own in self.groups()]
        return sum(sum_by(at, weight * own, count) for (at, weight), own in zip(owners, values, strict=False))

    def terms(self, labels: Labels) -> list[tuple[PerClique, PerClique]]:
        """Return the weights of an inference task's nodes and groups, each with its score for a labelling."""
        xp = namespace(self, labels)
        terms = [(self.weight, xp.take_along_axis(self.graph.node_offsets, labels[:, None], 1)[:, 0])]
        for own, scores in zip(self.groups(), self.offsets, strict=True):
            at = xp.minimum(at_nodes(labels, own.nodes.clip(0)), np.array(own.shape[2:], np.int32) - 1)
            terms.append((own.weight, xp.where(own.weight > 0, scores.at(at.T), 0)))
        return terms

    def score(self, labels: Labels) -> Scalar:
        """Add up the `terms`. A labelling that is forbidden, or breaks a count, scores -inf."""
        xp = namespace(self, labels)
        terms = self.terms(labels)
        # A score of -inf must not meet a weight's derivative.
        total = sum((weight * xp.where(own > -np.inf, own, 0)).sum() for weight, own in terms)
        forbidden = [(own == -np.inf).any() for _, own in terms]
        forbidden += [] if self.counts is None else [self.counts.broken(labels).any()]
        return total + xp.where(xp.stack(forbidden).any(), -np.inf, 0).astype(self.weight.dtype)

    def part(self, kept: np.ndarray) -> "Task":
        """Cut whole components out of a concrete inference task, given a mask of their live nodes."""
        place = np.cumsum(kept, dtype=np.int32) - 1
        groups = []
        counts = self.counts
        for nodes, scores in zip(self.graph.scopes, self.offsets, strict=True):
            rows = np.flatnonzero(np.append(kept, False)[nodes].all(1))
            groups.append(
                (place[nodes[rows]], scores.map_edges(functools.partial(np.take, indices=rows, axis=-1)))
            )
        assert self.graph.node_offsets is not None
        counts = counts and counts.part(kept, place)
        return inference_task(self.graph.node_offsets[kept], groups, self.weight[kept], self.entropy, counts)

    def weight_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Return the shapes of W, of V, and of each group of factors' weights."""
        graph = self.graph
        labels = self.num_labels
        tables = [scores.tables().shape[:-1] for scores in self.offsets[1:]]
        tables = tables or [(labels,) * own.nodes.shape[1] for own in graph.factors]
        return (
            (graph.num_node_types, graph.node_features.shape[1], labels),
            (graph.num_edge_types, graph.edge_features.shape[1], labels, labels),
            *((1, own.features.shape[1], *table) for own, table in zip(graph.factors, tables, strict=True)),
        )

    def sizes(self) -> Sizes:
        """Measure the task."""
        graph = self.graph
        shapes = self.weight_shapes()
        rows = graph.node_features, graph.edge_features, *(own.features for own in graph.factors)
        return Sizes(
            graph.num_nodes,
            graph.num_edges,
            self.num_labels,
            tuple(map(math.prod, shapes)),
            tuple(stored_values(own).shape[1] for own in rows),
            self.weight.dtype.itemsize,
            factors=tuple((len(own), shape[2:]) for own, shape in zip(rows[2:], shapes[2:], strict=True)),
        )

    def problem(self, layout: Layout | None = None) -> Problem:
        """Cut the task into blocks. The default is one block, in the graph's own order."""
        layout = layout or self.sizes().whole()
        return self.with_offsets(self.skeleton(layout), layout)

    def with_offsets(self, skeleton: Problem, layout: Layout) -> Problem:
        """Add the fixed scores to a `skeleton`."""
        nodes = jax.tree.map(lambda own: layout.nodes.partition(finite(own)), self.graph.node_offsets)
        groups = list(skeleton.groups)
        blocks = (layout.edges, *layout.factors)
        for place, scores in enumerate(self.offsets):
            groups[place] = groups[place].replace(offsets=scores.finite().in_blocks(blocks[place]))
        return skeleton.replace(
            nodes=skeleton.nodes.replace(offsets=nodes), edges=groups[0], factors=tuple(groups[1:])
        )

    def skeleton(self, layout: Layout) -> Problem:
        """Return the `problem` without its fixed scores, which may be traced where the rest is not."""
        graph = self.graph
        groups = self.groups()
        on_nodes = layout.nodes
        shape = self.weight_shapes()[0]
        node_degrees, *group_degrees = self.degrees()

        places = on_nodes.position(namespace(graph.edges).arange(graph.num_nodes, dtype=np.int32))

        def in_blocks(group: Group, degrees: Tensor, blocks: Blocks) -> Edges:
            ends = group.nodes.clip(0)
            labels = list(at_nodes(self.labels, ends).T)
            entry = functools.reduce(lambda high, low: high * self.num_labels + low, labels)
            xp = namespace(entry)
            return Edges(
                weight=blocks.partition(group.weight),
                degrees=blocks.partition(degrees),
                features=Features.partitioned(group.features, group.types, group.shape, blocks.partition),
                labels=blocks.partition(xp.where(functools.reduce(xp.minimum, labels) < 0, -1, entry), -1),
                component=jax.tree.map(lambda c: blocks.partition(at_nodes(c, ends[:, 0])), self.components),
                ties=group.ties,
                used=blocks.used(),
                offsets=None,
                forbids=self.forbids,
                ends=blocks.partition(at_nodes(places, ends)),
            )

        nodes = Nodes(
            weight=on_nodes.partition(self.weight),
            degrees=on_nodes.partition(node_degrees),
            features=Features.partitioned(graph.node_features, graph.node_types, shape, on_nodes.partition),
            labels=on_nodes.partition(self.labels, -1),
            component=jax.tree.map(on_nodes.partition, self.components),
            ties=("full",),
            used=on_nodes.used(),
            offsets=None,
        )
        edges, *factors = map(in_blocks, groups, group_degrees, (layout.edges, *layout.factors))
        gram = (
            gram_diagonal(graph.node_features, graph.node_types, self.weight, shape),
            *(gram_diagonal(own.features, own.types, own.weight, own.shape) for own in groups),
        )
        counts = self.counts and self.counts.replace(
            nodes=on_nodes.position(self.counts.nodes),
            owners=on_nodes.position(self.counts.owners),
            given=None,
        )
        raw = (*map(raw_gram, gram, self.bases), *gram[2:])
        lowest = forbidden_below(self.entropy.strength)
        settings = self.entropy, self.regulariser
        return Problem(nodes, edges, *settings, gram, raw, lowest, factors=tuple(factors), counts=counts)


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
    nodes: NodeRows,
    groups: Sequence[tuple[Scopes, PairScores]],
    weight: PerClique,
    entropy: Entropy,
    counts: Counts | None = None,
) -> Task:
    """Pose inference as learning with no features and no labels. The edges are the first of the `groups`."""
    (edges, *factors), offsets = zip(*groups, strict=True)
    graph = Graph(np.zeros((len(nodes), 0), nodes.dtype), []).replace(
        edges=edges,
        edge_features=np.zeros((len(edges), 0), nodes.dtype),
        edge_types=np.zeros(len(edges), np.int32),
        node_offsets=nodes,
        factors=tuple(
            Learned._assemble(nodes=f, features=np.zeros((len(f), 0), nodes.dtype)) for f in factors
        ),
    )
    labels = np.full(len(nodes), -1, np.int32)
    one = np.ones((), nodes.dtype)
    lowest = [own.worst() for own in offsets] + jax.tree.leaves(offsets)
    forbids = not all(surely(own.min(initial=0) > forbidden_below(1.0)) for own in lowest)
    fixed: dict[str, Any] = {"offsets": offsets, "counts": counts, "forbids": forbids}
    return Task(graph, labels, weight, entropy, Regulariser(one), nodes.shape[1], **fixed)
