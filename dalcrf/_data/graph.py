"""The graph: features, edges and types, for one example or many."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from itertools import repeat, zip_longest
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Array, Bool, Float, Int

from dalcrf._data.arrays import (
    Flag,
    Mask,
    Scopes,
    Tensor,
    as_array,
    as_concrete,
    as_floats,
    as_integers,
    as_signed,
    namespace,
    pad_rows,
    refuse,
    surely,
)
from dalcrf._data.columns import Names, column_names, reordered
from dalcrf._data.edges import as_edges, bad_scopes, chain_edges
from dalcrf._data.environment import usual_settings
from dalcrf._data.factors import Learned, as_groups
from dalcrf._data.pytree import Pytree, public, static
from dalcrf._data.sparse import Rows, SparseRows, from_scipy, stack_rows

_PER_NODE = "node_features", "node_types", "node_mask"
_PER_EDGE = "edge_features", "edge_types"


@public()
class Graph(Pytree):
    """Nodes and directed edges with features: an immutable pytree.

    Args:
        node_features: [nodes, d], dense or `scipy.sparse`.
        edges: [edges, 2] node indices. It may be empty. A row of -1 is padding, and a repeated edge
            counts twice. In an edge's table, rows are the labels of its first node.
        edge_features: [edges, f], dense or `scipy.sparse`. The default is one constant 1.
        node_types: [nodes]. Nodes of one type share weights. The default is all 0.
        edge_types: [edges], likewise.
        num_node_types: The default is the largest type + 1. Required when the types are traced.
        num_edge_types: Likewise.
        node_offsets: [nodes, labels], fixed scores that are added to the learned ones.
        node_mask: [nodes]. False is padding, and takes the node's edges and factors with it.
        factors: Groups of `dalcrf.factors.Learned`, over any number of nodes. Each has weights of its own.

    Features may be data frames. `columns` then keeps their names, for the nodes, the edges and each group of
    factors, and `batch` and a fitted model match them by name.

    Example:
        >>> Graph([[0.5], [1.0], [2.0]], [[0, 1], [1, 2]])
        Graph(3 nodes × 1 features, 2 edges × 1 features)
    """

    node_features: Float[Array, "nodes features"] | SparseRows
    edges: Int[Array, "edges 2"]
    edge_features: Float[Array, "edges edge_features"] | SparseRows
    node_types: Int[Array, " nodes"]
    edge_types: Int[Array, " edges"]
    node_offsets: Float[Array, "nodes labels"] | None
    node_mask: Bool[Array, " nodes"]
    graph_ids: Int[Array, " nodes"]
    num_node_types: int = static()
    num_edge_types: int = static()
    factors: tuple[Learned, ...] = dataclasses.field(default=(), kw_only=True)
    columns: tuple[Names, ...] = static(default=(), kw_only=True)
    """The names of the features, if they came from data frames."""

    @usual_settings()
    def __init__(
        self,
        node_features: Any,
        edges: Any,
        edge_features: Any = None,
        *,
        node_types: Any = None,
        edge_types: Any = None,
        num_node_types: int | None = None,
        num_edge_types: int | None = None,
        node_offsets: Any = None,
        node_mask: Any = None,
        factors: Any = None,
    ) -> None:
        columns = [column_names(node_features), column_names(edge_features)]
        node_features = _as_features(node_features, "node_features")
        nodes = len(node_features)
        edges = as_edges(edges, nodes)
        if edge_features is None:
            edge_features = np.ones((len(edges), 1), np.float32)
        edge_features = _as_features(edge_features, "edge_features")
        check_rows(edge_features, len(edges), "edge_features", "edges", ndim=2)
        if node_offsets is not None:
            node_offsets = as_signed(node_offsets, "node_offsets")
            check_rows(node_offsets, nodes, "node_offsets", "nodes", ndim=2)
        node_types, num_node_types = _as_types(node_types, num_node_types, nodes, "node")
        edge_types, num_edge_types = _as_types(edge_types, num_edge_types, len(edges), "edge")
        node_mask, valid = checked_mask(node_mask, nodes)
        if not surely(valid):  # Every call refuses a type of -1.
            node_types = namespace(valid).where(valid, node_types, -1)
        factors = as_groups(factors)
        for place, group in enumerate(factors):
            if not isinstance(group, Learned):
                raise TypeError(
                    f"A Graph's factors are dalcrf.factors.Learned, but factors[{place}] is a "
                    f"{type(group).__name__}. Pass fixed tables and constraints to predict or marginals."
                )
            bad_scopes(group.nodes, nodes, f"factors[{place}]")
            columns.append(group.columns)
        vars(self).update(
            node_features=node_features,
            edges=edges,
            edge_features=edge_features,
            node_types=node_types,
            edge_types=edge_types,
            node_offsets=node_offsets,
            node_mask=node_mask,
            graph_ids=np.zeros(nodes, np.int32),
            num_node_types=num_node_types,
            num_edge_types=num_edge_types,
            factors=factors,
            columns=tuple(columns) if any(columns) else (),
        )

    @property
    def num_nodes(self) -> int:
        """The number of nodes, padding included."""
        return self.node_mask.shape[-1]

    @property
    def num_edges(self) -> int:
        """The number of edges, padding included."""
        return self.edges.shape[-2]

    @property
    def scopes(self) -> list[Scopes]:
        """The edges, and then the nodes of each group of factors."""
        return [self.edges, *(group.nodes for group in self.factors)]

    def __repr__(self) -> str:
        if not hasattr(self.edges, "shape"):  # JAX also builds graphs of placeholders.
            return "Graph(...)"
        factors = "".join(
            ", {} factors of {} nodes".format(*group.nodes.shape[-2:]) for group in self.factors
        )
        return (
            f"Graph({self.num_nodes} nodes × {self.node_features.shape[-1]} features, "
            f"{self.num_edges} edges × {self.edge_features.shape[-1]} features{factors})"
        )


@public()
@usual_settings()
def batch(graphs: Iterable[Graph]) -> Graph:
    """Join graphs into their disjoint union, with the nodes in order.

    The union's `graph_ids` gives each node's position in `graphs`.

    Example:
        >>> pair = Graph([[0.0], [1.0]], [[0, 1]])
        >>> union = batch([pair, pair])
        >>> union.edges.tolist(), union.graph_ids.tolist()
        ([[0, 1], [2, 3]], [0, 0, 1, 1])
    """
    graphs = list(graphs)
    if not graphs:
        raise ValueError("batch needs at least one graph.")
    for position, graph in enumerate(graphs):
        if not isinstance(graph, Graph):
            raise TypeError(f"batch takes Graphs, but item {position} is a {type(graph).__name__}.")
    columns = _common_columns(graphs)
    graphs = [in_column_order(graph, columns, "an earlier graph") for graph in graphs]
    sizes = [graph.num_nodes for graph in graphs]
    starts = np.cumsum([0, *sizes[:-1]], dtype=np.int32)
    offsets = None
    widths = [graph.node_offsets.shape[1] for graph in graphs if graph.node_offsets is not None]
    if widths:
        zeros = np.zeros((max(sizes), widths[0]), np.float32)
        given = [
            zeros[: graph.num_nodes] if graph.node_offsets is None else graph.node_offsets for graph in graphs
        ]
        offsets = _stack(given, "node_offsets")

    return Graph._assemble(
        **{name: _stack([getattr(graph, name) for graph in graphs], name) for name in _PER_NODE + _PER_EDGE},
        edges=_joined([graph.edges for graph in graphs], starts),
        node_offsets=offsets,
        graph_ids=np.repeat(np.arange(len(graphs), dtype=np.int32), sizes),
        num_node_types=max(graph.num_node_types for graph in graphs),
        num_edge_types=max(graph.num_edge_types for graph in graphs),
        factors=_joined_factors(graphs, starts),
        columns=columns,
    )


def in_column_order(graph: Graph, wanted: tuple[Names, ...], source: str) -> Graph:
    """Put features that came from data frames in the order of the `wanted` columns, which are `source`'s."""
    if not graph.columns:
        return graph
    subjects = "node_features", "edge_features", *(f"factors[{place}]" for place in range(len(graph.factors)))
    targets = itertools.chain(wanted, repeat(None))
    nodes, edges, *groups = map(reordered, _tables(graph), graph.columns, targets, subjects, repeat(source))
    factors = tuple(map(Learned, graph.scopes[1:], groups))
    return graph.replace(node_features=nodes, edge_features=edges, factors=factors, columns=())


def _tables(graph: Graph) -> list[Rows]:
    return [graph.node_features, graph.edge_features, *(group.features for group in graph.factors)]


def _common_columns(graphs: list[Graph]) -> tuple[Names, ...]:
    """Return the first names of each kind of features. A graph that has such features must name them too."""
    common = tuple(next(filter(None, names), None) for names in zip_longest(*(g.columns for g in graphs)))
    for position, graph in enumerate(graphs if common else ()):
        for table, names, wanted in zip(_tables(graph), graph.columns or repeat(None), common, strict=False):
            if wanted and len(wanted) > 1 and len(table) and not names:
                raise ValueError(
                    f"Graph {position} has an array of features, where others have a data frame with the "
                    f"columns {list(wanted)}. Give them all data frames, or all arrays."
                )
    return common


def _joined(scopes: list[Scopes], starts: np.ndarray) -> Scopes:
    """Stack the edges or factors of several graphs, whose nodes are numbered from `starts`."""
    nodes = namespace(scopes).concatenate(scopes)
    return nodes + (nodes >= 0) * np.repeat(starts, [*map(len, scopes)])[:, None]


def _joined_factors(graphs: list[Graph], starts: np.ndarray) -> tuple[Learned, ...]:
    """Join the groups that have the same place. A graph may also have none at all."""
    factors = {position: graph.factors for position, graph in enumerate(graphs) if graph.factors}
    _require_alike(
        {
            position: [(g.nodes.shape[1], g.features.shape[1]) for g in groups]
            for position, groups in factors.items()
        },
        "The groups of factors have (nodes, features) {} in graph {}, but {} in graph {}.",
    )
    return tuple(
        Learned(
            _joined([group.nodes for group in groups], starts[[*factors]]),
            stack_rows([group.features for group in groups], "factors"),
        )
        for groups in zip(*factors.values(), strict=True)
    )


@public()
@usual_settings()
def pad(
    graph: Graph, *, nodes: int | None = None, edges: int | None = None, factors: Sequence[int] | None = None
) -> Graph:
    """Add masked nodes, edges and factors until the graph has the given sizes. Padding changes no result.

    Args:
        factors: The size of each group.

    Example:
        >>> pad(Graph([[0.0], [1.0]], [[0, 1]]), nodes=3, edges=2).edges.tolist()
        [[0, 1], [-1, -1]]
    """
    nodes = graph.num_nodes if nodes is None else nodes
    edges = graph.num_edges if edges is None else edges
    if nodes < graph.num_nodes or edges < graph.num_edges:
        raise ValueError(f"Cannot pad {graph} down to {nodes} nodes and {edges} edges.")
    present = [len(group.nodes) for group in graph.factors]
    factors = present if factors is None else factors
    if np.shape(factors) != np.shape(present) or np.less(factors, present).any():
        raise ValueError(f"factors must hold a size for each group, at least {present}, but is {factors}.")

    def padded(rows: Rows, count: int) -> Rows:
        if isinstance(rows, SparseRows):
            return rows.replace(columns=pad_rows(rows.columns, count), values=pad_rows(rows.values, count))
        return None if rows is None else pad_rows(rows, count)

    return graph.replace(
        **{name: padded(getattr(graph, name), nodes) for name in (*_PER_NODE, "node_offsets")},
        **{name: padded(getattr(graph, name), edges) for name in _PER_EDGE},
        edges=pad_rows(graph.edges, edges, -1),
        graph_ids=pad_rows(graph.graph_ids, nodes, -1),
        factors=tuple(
            Learned(pad_rows(group.nodes, size, -1), pad_rows(group.features, size))
            for group, size in zip(graph.factors, factors, strict=True)
        ),
    )


def checked_mask(mask: Any, nodes: int) -> tuple[Mask, Flag]:
    """Convert a node mask to booleans, and say whether it held only 0 and 1. None keeps every node.

    A concrete mask that did not raises. A traced one keeps every node, so that their checks can fail.
    """
    mask = np.ones(nodes, bool) if mask is None else as_array(mask)
    check_rows(mask, nodes, "node_mask", "nodes")
    if mask.dtype == bool:
        return mask, np.True_
    bad = ((mask != 0) & (mask != 1)).any()
    refuse(bad, lambda _: "node_mask must hold True or False for each node, not indices, weights or scores.")
    return mask.astype(bool) | bad, ~bad


def check_rows(array: Rows, rows: int, name: str, unit: str, ndim: int = 1) -> None:
    """Raise unless `array` has `ndim` axes and one row for each of `rows` nodes or edges."""
    if len(array.shape) != ndim or array.shape[0] != rows:
        wanted = f"[{rows}{', ...' * (ndim - 1)}]"
        raise ValueError(
            f"{name} has shape {list(array.shape)}, but there are {rows} {unit}: expected {wanted}."
        )


def _as_features(features: Any, name: str) -> Rows:
    if isinstance(features, SparseRows):
        return features
    sparse = scipy.sparse.issparse(features)
    if not sparse:
        features = as_floats(features, name)
        if features.shape == (0,):
            return features[:, None]
    if features.ndim != 2:
        raise ValueError(f"{name} must have shape [rows, features], but has shape {list(features.shape)}.")
    return from_scipy(features, name) if sparse else features


def _as_types(types: Any, count: int | None, rows: int, kind: str) -> tuple[Tensor, int]:
    if count is not None and count < 1:
        raise ValueError(f"num_{kind}_types must be at least 1, not {count}.")
    if types is None:
        return np.zeros(rows, np.int32), int(count or 1)
    types = as_integers(types, f"{kind}_types")
    check_rows(types, rows, f"{kind}_types", f"{kind}s")
    if count is None:
        needed = ValueError(f"num_{kind}_types is required when {kind}_types is traced.")
        count = as_concrete(types, needed).max(initial=0) + 1
    refuse(
        (types < 0) | (types >= count),
        lambda row: (
            f"{kind.capitalize()} {row} has type {types[row]}, but num_{kind}_types is {count}: "
            f"types run from 0 to {count - 1}."
        ),
    )
    return types, int(count)


def _stack(arrays: list[Rows], name: str) -> Rows:
    """Stack rows of one width. An empty array has no say in the width."""
    widths = {
        position: rows.shape[-1] for position, rows in enumerate(arrays) if len(rows) and rows.shape[1:]
    }
    _require_alike(widths, name + " has {} columns in graph {}, but {} in graph {}.")
    return stack_rows([*filter(len, arrays)] or arrays[:1], name)


def _require_alike(forms: dict[int, object], message: str) -> None:
    """Raise unless the graphs at these positions have one form. `message` takes two forms and positions."""
    first = min(forms, default=0)
    for position, form in forms.items():
        if form != forms[first]:
            raise ValueError(message.format(forms[first], first, form, position))


@public()
def chain(features: Any, **options: Any) -> Graph:
    """Build the graph of a sequence.

    Args:
        features: [length, d], dense or `scipy.sparse`.
        **options: Those of `Graph`, such as `edge_features`, `node_offsets` and `node_mask`.

    Example:
        >>> chain([[0.5], [1.0], [2.0]])
        Graph(3 nodes × 1 features, 2 edges × 1 features)
    """
    features = features if hasattr(features, "shape") else as_array(features)
    return Graph(features, chain_edges(features.shape[0] if features.shape else 0), **options)
