"""A problem as users pose it, with the clique axis first: what every engine starts from."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from dalcrf._data.arrays import (
    EdgeList,
    Labels,
    NodeRows,
    PerClique,
    Scalar,
    Scopes,
    Tensor,
    namespace,
    pad_rows,
    possibly,
    surely,
)
from dalcrf._data.columns import Names
from dalcrf._data.graph import Graph
from dalcrf._data.memory import require_memory
from dalcrf._data.pytree import Pytree, static
from dalcrf._data.segments import (
    at_nodes,
    components,
    edge_weight,
    links,
    multiply_stacks,
    sum_by,
    sum_rows_by,
)
from dalcrf._data.sparse import Overflow, Rows, SparseRows, overflow_of, stored_values
from dalcrf._method.counts import Counts
from dalcrf._method.entropy import Entropy
from dalcrf._method.pair_scores import PairScores, Tabled
from dalcrf._method.partial_sums import PartialSums
from dalcrf._method.regulariser import Regulariser
from dalcrf._method.roundoff import forbidden_below

TABLE_COPIES = 6
"""How many arrays of the tables' size an inference holds, with their scores and working copies."""

_FEW_ENTRIES = 1 << 19  # Tables this small in all are padded coarsely, so that more of them share a program.


class Group(Pytree):
    """Cliques whose tables have one shape: the nodes, the edges, or a group of factors.

    Attributes:
        nodes: The nodes of each clique, as [cliques, ends]. A row of -1 is padding.
        weight: The factor by which each clique's terms enter the objective. A weight of 0 masks the clique,
            whose features and scores must still be finite.
        features: The features x of each clique. In inference they have no columns.
        types: The type of each clique. Cliques of one type share their weights.
        shape: The shape of the weights, [types, features, *table].
        ties: How the weights are tied: one of `TIES` for all features, or one for each.
        scores: The fixed scores, if there are any.
        basis: The rotation that `whiten` has applied to the features, if any.
    """

    nodes: Scopes
    weight: PerClique
    features: Rows
    types: Tensor
    shape: tuple[int, ...] = static()
    ties: tuple[str, ...] = static(default=("full",))
    scores: PairScores = None  # type: ignore[assignment]
    basis: Tensor | None = None

    @classmethod
    def of_scores(cls, nodes: Scopes, scores: PairScores, node_weight: PerClique) -> "Group":
        """Return cliques that have fixed scores, and nothing to learn."""
        return cls(
            nodes=nodes,
            weight=edge_weight(nodes, node_weight),
            features=np.zeros((len(nodes), 0), node_weight.dtype),
            types=np.zeros(len(nodes), np.int32),
            shape=(1, 0, *scores.table),
            scores=scores,
        )

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def table(self) -> tuple[int, ...]:
        """The shape of one clique's table."""
        return self.shape[2:]

    @property
    def entries(self) -> int:
        """The number of entries in one clique's table."""
        return math.prod(self.table)

    @property
    def width(self) -> int:
        """The number of feature values that are stored for each clique."""
        return stored_values(self.features).shape[1]

    def at_ends(self, values: Tensor) -> Tensor:
        """Look up a value for each node at the ends of each clique, [cliques, ends]."""
        return at_nodes(values, self.nodes.clip(0))

    def at_first(self, values: Tensor) -> Tensor:
        """Look up a value for each node at the first end of each clique."""
        return at_nodes(values, self.nodes[:, 0].clip(0))

    def true_entries(self, labels: Labels) -> Tensor:
        """Return the place of each clique's labels in its flattened table, or -1 if one of them is."""
        ends = list(self.at_ends(labels).T)
        entries = functools.reduce(lambda high, low: high * self.table[0] + low, ends)
        xp = namespace(entries)
        return xp.where(functools.reduce(xp.minimum, ends) < 0, -1, entries)

    def gram(self) -> Tensor:
        """Return the diagonal of M = Σ a x xᵀ for each type, shaped to broadcast against the weights."""
        types, width = self.shape[:2]

        def squares(stored: SparseRows | Overflow, rows: Tensor) -> Tensor:
            places = at_nodes(self.types, rows)[:, None] * width + stored.columns
            return sum_by(places, at_nodes(self.weight, rows)[:, None] * stored.values**2, types * width)

        if isinstance(self.features, SparseRows):
            diagonal = squares(self.features, np.arange(len(self)))
            if (overflow := self.features.overflow) is not None:
                diagonal += squares(overflow, overflow.owners)
        else:
            diagonal = sum_rows_by(self.types, self.features**2, self.weight, types)
        return diagonal.reshape(types, width, *[1] * len(self.table))

    def raw_gram(self, gram: Tensor) -> Tensor:
        """Add to each rotated feature's `gram` its share of the features' `gram` before the rotation."""
        if self.basis is None:
            return gram
        return gram + multiply_stacks(self.basis.mT**2, multiply_stacks(self.basis**2, gram))


class Task(Pytree):
    """A learning problem. Inference is one with fixed scores, no features and no labels.

    Attributes:
        cliques: The nodes, then the edges, and then each group of factors.
        labels: Each node's label, or -1.
        entropy: The entropy h of each clique's table.
        regulariser: The regulariser r of the weights.
        counts: In inference, any hard constraints.
        partial_sums: Under `Exact`, the chains by which elimination meets the `counts`.
        forbids: Whether the scores of an edge or factor may forbid an entry. If not, no program checks that.
        components: Each node's connected component, where no weights join them. Each is then judged alone.
        columns: The names of the features, as in `Graph`.
    """

    cliques: tuple[Group, ...]
    labels: Labels
    entropy: Entropy
    regulariser: Regulariser
    counts: Counts | None = None
    partial_sums: tuple[PartialSums, ...] = ()
    forbids: bool = static(default=False)
    components: Labels = None
    columns: tuple[Names, ...] = static(default=())

    @property
    def groups(self) -> tuple[Group, ...]:
        """The edges, and then each group of factors."""
        return self.cliques[1:]

    @property
    def scopes(self) -> list[Scopes]:
        """The nodes of each of the `groups`."""
        return [group.nodes for group in self.groups]

    @property
    def edges(self) -> EdgeList:
        """The nodes of the edges."""
        return self.cliques[1].nodes

    @property
    def weight(self) -> PerClique:
        """Each node's weight, which is 0 if it is masked."""
        return self.cliques[0].weight

    @property
    def node_scores(self) -> NodeRows:
        """The nodes' fixed scores, or None."""
        scores = self.cliques[0].scores
        return None if scores is None else scores.tables().T

    @property
    def num_nodes(self) -> int:
        """The number of nodes, masked ones included."""
        return len(self.labels)

    @property
    def num_labels(self) -> int:
        """The number of labels, K."""
        return self.cliques[0].table[0]

    @property
    def dtype(self) -> np.dtype:
        """The type of its floats."""
        return self.weight.dtype

    @property
    def weight_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of W, of V, and of the weights of each group of factors."""
        return tuple(group.shape for group in self.cliques)

    @property
    def num_weights(self) -> int:
        """The number of weights, which in inference is 0."""
        return sum(map(math.prod, self.weight_shapes))

    @property
    def num_entries(self) -> int:
        """The number of entries in all tables."""
        return sum(len(group) * group.entries for group in self.cliques)

    @property
    def is_pairwise(self) -> bool:
        """Whether it has only nodes and edges."""
        return len(self.groups) == 1 and self.counts is None

    def with_cliques(self, **fields: Iterable[Any]) -> "Task":
        """Replace a field of each of the `cliques`."""
        ((name, values),) = fields.items()
        pairs = zip(self.cliques, values, strict=True)
        return self.replace(cliques=tuple(group.replace(**{name: value}) for group, value in pairs))

    def with_weight(self, weight: PerClique) -> "Task":
        """Give the nodes new weights, and each other clique the mean of its nodes', or 0 if one is masked."""
        return self.with_cliques(weight=[weight, *(edge_weight(nodes, weight) for nodes in self.scopes)])

    def with_node_scores(self, scores: NodeRows) -> "Task":
        """Replace the nodes' fixed scores."""
        return self.replace(cliques=(self.cliques[0].replace(scores=Tabled(scores.T)), *self.groups))

    def degrees(self) -> list[Tensor]:
        """Return the degrees that the entropy takes: those of the nodes, and at the ends of each group."""

        def sum_at_nodes(values: Iterable[PerClique]) -> PerClique:
            return sum(
                sum_by(
                    group.nodes.clip(0), (value * (group.weight > 0)).repeat(len(group.table)), self.num_nodes
                )
                for group, value in zip(self.groups, values, strict=False)
            )

        degrees = sum_at_nodes(itertools.repeat(np.ones((), self.dtype)))
        at_ends = [group.at_ends(degrees) for group in self.groups]
        shares = (self.entropy._share(ends.T) for ends in at_ends)
        return [self.entropy._node_degrees(degrees, lambda: sum_at_nodes(shares)), *at_ends]

    def shares(self) -> list[PerClique]:
        """Return the share of γ that the entropy gives each of the `cliques`."""
        return [self.entropy._share(degrees.T) for degrees in self.degrees()]

    def by_component(self) -> "Task":
        """Find the connected components, so that each is judged alone."""
        pairs = [links(*self.scopes)]
        live = [group.weight > 0 for group in self.groups for _ in group.table[1:]]
        xp = namespace(pairs, live, self.counts)
        if (counts := self.counts) is not None:
            pairs.append(xp.stack([counts.nodes, at_nodes(counts.owners, counts.rows)], 1))
            live.append(counts.weights != 0)
        return self.replace(
            components=components(xp.concatenate(pairs), xp.concatenate(live), self.num_nodes)
        )

    def per_component(self, values: Iterable[PerClique | int], count: int) -> Tensor:
        """Sum a value for each of the `cliques`, times its weight, over each of `count` components."""
        return sum(
            sum_by(group.at_first(self.components), group.weight * value, count)
            for group, value in zip(self.cliques, values, strict=False)
        )

    def floors(self, count: int) -> Tensor:
        """Return for each component of a max-normalised task a value below that of any feasible point."""
        if not self.forbids and self.counts is None:
            return np.array(-np.inf, self.dtype)
        return 1.01 * self.per_component((group.scores.worst() for group in self.cliques), count) - 1

    def terms(self, labels: Labels) -> list[PerClique]:
        """Return what each of the `cliques` scores under a labelling, or rows of them. A mask gives 0."""
        xp = namespace(self, labels)
        terms = []
        for group in self.cliques:
            ends = xp.minimum(group.at_ends(labels.T).T.swapaxes(-1, -2), np.array(group.table, np.int32) - 1)
            terms.append(xp.where(group.weight > 0, group.scores.at(xp.moveaxis(ends, -1, 0)), 0))
        return terms

    def score(self, labels: Labels) -> Scalar:
        """Add up the weighted `terms`. A labelling that is forbidden, or breaks a count, scores -inf."""
        xp = namespace(self, labels)
        terms = xp.concatenate(self.terms(labels), -1)
        weight = xp.concatenate([group.weight for group in self.cliques])
        forbidden = (terms == -np.inf).any(-1)
        if self.counts is not None:
            forbidden |= self.counts.broken(labels).any(-1)
        # A score of -inf must not meet a weight's derivative.
        total = (weight * xp.where(terms > -np.inf, terms, 0)).sum(-1)
        return total + xp.where(forbidden, -np.inf, 0).astype(self.dtype)

    def rows_within(self, kept: np.ndarray) -> list[np.ndarray]:
        """List the rows of each of the `cliques` whose nodes a concrete mask all keeps."""
        return [np.flatnonzero(np.append(kept, False)[group.nodes].all(1)) for group in self.cliques]

    def part(self, kept: np.ndarray, sizes: Sequence[int] | None = None) -> "Task":
        """Cut whole components out of a concrete task, given a mask of their nodes.

        Args:
            sizes: The number of rows to pad each of the `cliques` to. The default is no padding.
        """
        place = np.cumsum(kept, dtype=np.int32) - 1

        def cut(group: Group, rows: np.ndarray, size: int) -> Group:
            def padded(array: Tensor) -> Tensor:
                return pad_rows(array[rows], size)

            return group.replace(
                nodes=pad_rows(place[group.nodes[rows]], size, -1),
                weight=padded(group.weight),
                features=jax.tree.map(padded, group.features),
                types=padded(group.types),
                scores=None
                if group.scores is None
                else group.scores.map_edges(lambda array: padded(array.T).T),
            )

        rows = self.rows_within(kept)
        sizes = sizes or [*map(len, rows)]
        return self.replace(
            cliques=tuple(map(cut, self.cliques, rows, sizes)),
            labels=pad_rows(self.labels[kept], sizes[0], -1),
            counts=None if self.counts is None else self.counts.part(kept, place),
            components=None,
        )

    def padded_sizes(self, bucketed: bool) -> list[int]:
        """Count each of the `cliques` as at least 1, and if `bucketed` round up so as to share programs."""
        sizes = [max(len(group), 1) for group in self.cliques]
        if not bucketed:
            return sizes
        if self.is_pairwise and self.num_entries + bucket(1) * self.num_labels**2 <= _FEW_ENTRIES:
            return buckets(*sizes)
        # A few huge tables would take many times their own memory.
        return [
            size if size < 16 and bucket(1) * group.entries > _FEW_ENTRIES else bucket(size)
            for size, group in zip(sizes, self.cliques, strict=True)
        ]

    def require_memory(self, numbers: float, advice: str, *, on_host: bool = False) -> None:
        """Refuse a solve that holds more `numbers`, of the task's type, than there is room for."""
        purpose = (
            f"{'Learning' if self.num_weights else 'Inference with'} {self.num_labels:,} labels on "
            f"{self.num_nodes:,} nodes and {sum(map(len, self.groups)):,} edges or factors"
        )
        require_memory(numbers * self.dtype.itemsize, purpose, advice, on_host=on_host)


def cliques_of(
    graph: Graph, weight: PerClique, labels: int, ties: tuple[str, ...] = ("full",)
) -> tuple[Group, ...]:
    """Return a graph's nodes, its edges and each group of its factors, given each node's weight."""
    offsets = graph.node_offsets
    nodes = Group(
        nodes=np.arange(graph.num_nodes, dtype=np.int32)[:, None],
        weight=weight,
        features=graph.node_features,
        types=graph.node_types,
        shape=(graph.num_node_types, graph.node_features.shape[1], labels),
        scores=None if offsets is None else Tabled(offsets.T),  # type: ignore[arg-type]
    )
    edges = Group(
        nodes=graph.edges,
        weight=edge_weight(graph.edges, weight),
        features=graph.edge_features,
        types=graph.edge_types,
        shape=(graph.num_edge_types, graph.edge_features.shape[1], labels, labels),
        ties=ties,
    )
    factors = (
        Group(
            nodes=group.nodes,
            weight=edge_weight(group.nodes, weight),
            features=group.features,
            types=np.zeros(len(group.nodes), np.int32),
            shape=(1, group.features.shape[1], *[labels] * group.nodes.shape[1]),
        )
        for group in graph.factors
    )
    return nodes, edges, *factors


def require_tables(edges: int, labels: int, dtype: DTypeLike) -> None:
    """Refuse to form a table on each of so many edges, if those and their working copies do not fit."""
    require_memory(
        TABLE_COPIES * edges * (labels + 2) ** 2 * np.dtype(dtype).itemsize,
        f"Inference on {edges:,} edges with {labels:,} labels",
        "Pass fewer examples at a time, or use fewer labels.",
    )


def inference_task(
    node_scores: NodeRows,
    groups: Iterable[tuple[Scopes, PairScores]],
    weight: PerClique,
    entropy: Entropy,
    counts: Counts | None = None,
) -> Task:
    """Pose inference on max-normalised scores. The edges are the first of the `groups`."""
    nodes = Group.of_scores(np.arange(len(weight), dtype=np.int32)[:, None], Tabled(node_scores.T), weight)
    others = [Group.of_scores(*group, weight) for group in groups]
    lowest = jax.tree.leaves([(group.scores.worst(), group.scores) for group in others])
    return Task(
        cliques=(nodes.replace(weight=weight), *others),
        labels=np.full(len(weight), -1, np.int32),
        entropy=entropy,
        regulariser=Regulariser(np.ones((), weight.dtype)),
        counts=counts,
        forbids=not all(surely(scores.min(initial=0) > forbidden_below(1.0)) for scores in lowest),
    )


def bucket(size: int, bits: int = 3) -> int:
    """Round a size up to a power of 2 from 32, or above 4096 to so many significant bits."""
    return _rounded_up(size, bits if size > 4096 else 0)


def buckets(*sizes: int) -> list[int]:
    """Round sizes up, by less than 2.5 times, so that as they grow they all double at the same moment."""
    total = max(sum(sizes), 1)
    doubled = 1 << (total - 1).bit_length()
    return [_rounded_up(math.ceil(size * doubled / total), 3) for size in sizes]


def _rounded_up(size: int, bits: int) -> int:
    """Round up to a positive multiple of 32 that has at most so many significant bits, or is a power of 2."""
    step = 1 << max((size - 1).bit_length() - bits, 5)
    return max(math.ceil(size / step), 1) * step


def are_alike(group: Group) -> bool:
    """Say whether the cliques that may be live are known to have the same features and type."""
    rows = np.flatnonzero(possibly(group.weight > 0))
    arrays = jax.tree.leaves((group.features, group.types))
    return overflow_of(group.features) is None and all(
        surely((array[rows] == array[rows[:1]]).all()) for array in arrays
    )
