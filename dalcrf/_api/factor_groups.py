"""Checked factors as the parts of a task, and their marginals from its solution.

A table over one node adds to its scores, and one over two is an edge. Each other `Table` is a group. All
constraints together are one `Counts`, or for `Exact` they become tables.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from dalcrf._data.arrays import as_concrete, namespace
from dalcrf._data.factors import AllDifferent, Count, Fixed, Table
from dalcrf._data.graph import at_nodes, edge_weight
from dalcrf._data.memory import require_memory
from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import EdgeList, Mask, NodeRows, PerClique, Tensor
from dalcrf._kernels.pair_scores import PairScores, Tabled
from dalcrf._kernels.tables import cliques_first, cliques_last
from dalcrf._method.counts import Counts, misses
from dalcrf._method.layout import TABLE_COPIES, require_room
from dalcrf._runtime.derivatives import refused

_FEW_ENTRIES = 1 << 20
_PER_ENTRY = 160  # The bytes that a solve takes for each label of a node that a constraint counts.


def is_edges(table: Table, labels: int) -> bool:
    """Say whether these are pairs, which cost little more with K labels at both ends."""
    count, shape = len(table.nodes), table.shape
    return len(shape) == 2 and count * labels**2 <= max(2 * count * math.prod(shape), _FEW_ENTRIES)


def onto_nodes(nodes: NodeRows, table: Table, weight: PerClique) -> NodeRows:
    """Forbid the labels past a table's end, and add it to the nodes' scores if it is over one node."""
    xp, (count, labels) = namespace(nodes, table, weight), nodes.shape
    live = edge_weight(table.nodes, weight) > 0
    if len(table.shape) == 1:
        entries = table.nodes.clip(0) * labels + np.arange(table.shape[0])
        added = sum_by(entries, xp.where(live[:, None], table.scores, 0), nodes.size)
        nodes = nodes + added.reshape(nodes.shape)
    for column, length in zip(table.nodes.T, table.shape, strict=True):
        if length < labels:
            inside = sum_by(column.clip(0), live.astype(np.int32), count) > 0
            nodes = xp.where(inside[:, None] & (np.arange(labels) >= length), -np.inf, nodes)
    return nodes


def onto_edges(
    edges: EdgeList, pairs: PairScores, tables: Sequence[Table], labels: int
) -> tuple[EdgeList, PairScores]:
    """Append tables over two nodes to the edges."""
    if not tables:
        return edges, pairs
    xp, dtype = namespace(pairs, [own.scores for own in tables]), tables[0].scores.dtype
    parts = [Table._assemble(nodes=edges, scores=cliques_first(pairs.tables()))] if len(edges) else []
    parts += tables
    edges = namespace(scopes := [own.nodes for own in parts]).concatenate(scopes)
    counts = [len(own.nodes if len(parts) > 1 else own.scores) for own in parts]
    require_room(sum(counts), labels, dtype)
    scores = [
        xp.pad(
            xp.broadcast_to(own.scores, (count, *own.shape)),
            [(0, 0), *((0, labels - length) for length in own.shape)],
            constant_values=-np.inf,
        )
        for own, count in zip(parts, counts, strict=True)
    ]
    return edges, Tabled(cliques_last(xp.concatenate(scores)))


def as_tables(group: Count | AllDifferent, name: str, labels: int, dtype: np.dtype) -> Iterator[Table]:
    """Write constraints as tables of 0 and -inf."""
    traced = TypeError(f"Exact plans from the nodes of {name} and their mask, so they cannot be traced.")
    nodes = as_concrete(group.nodes, traced)
    if isinstance(group, AllDifferent):
        pairs = nodes[:, np.transpose(np.triu_indices(nodes.shape[1], 1))].reshape(-1, 2)
        scores = np.where(np.eye(labels, dtype=bool), -np.inf, 0).astype(dtype)
        yield Table._assemble(nodes=pairs[pairs.min(1) >= 0], scores=scores[None])
        return
    lengths, order = (nodes >= 0).sum(1), np.argsort(nodes < 0, axis=1, kind="stable")
    for length in np.unique(lengths[lengths > 0]).tolist():
        rows = np.flatnonzero(lengths == length)
        require_memory(
            8 * TABLE_COPIES * len(rows) * float(labels) ** min(length, 64),
            f"Writing row {rows[0]} of {name} as a table over {length} nodes, which Exact needs,",
            "Use dalcrf.Shannon() or dalcrf.Gini() for approximate marginals, or decode for a labelling.",
        )
        at, sums, sizes = (rows[:, None], order[rows, :length]), 0, 0
        terms = group.weights[at][..., None] * (group.label[at][..., None] == np.arange(labels))
        for axis in range(length):
            term = terms[:, axis].reshape(-1, *[1] * axis, labels, *[1] * (length - axis - 1))
            sums, sizes = sums + term, sizes + abs(term)
        lower, upper = (bound[rows].reshape(-1, *[1] * length) for bound in (group.lower, group.upper))
        scores = namespace(group).where(misses(sums, sizes, lower, upper), -np.inf, 0).astype(dtype)
        yield Table._assemble(nodes=nodes[at], scores=scores)


def as_counts(groups: Sequence[Count | AllDifferent], labels: int, dtype: np.dtype) -> tuple[Counts, Mask]:
    """Join constraints. Also mark the rows that no labelling can meet. A row with no live node is padding."""
    entries = sum(own.nodes.size * (1 if isinstance(own, Count) else labels) for own in groups)
    require_memory(
        _PER_ENTRY * entries, f"Counting {entries:,} labels of nodes", "Pass fewer examples at a time."
    )
    parts, first, xp = [], 0, namespace(groups)
    for group in groups:
        own = _as_count(group, labels, dtype)
        reason = "A Count has no derivative in its bounds and weights. Use jax.lax.stop_gradient on them."
        own = own if xp is np else refused(own, None, reason)
        scale = 2 ** -xp.floor(xp.log2(xp.where((most := abs(own.weights).max(1)) > 0, most, 1)))
        weights, lower, upper = own.weights * scale[:, None], own.lower * scale, own.upper * scale
        least, most, owners = weights.clip(max=0).sum(1), weights.clip(min=0).sum(1), own.nodes.max(1)
        dead = (owners >= 0) & misses(xp.clip(lower, least, most), most - least, lower, upper)
        rows = np.arange(first, first := first + len(own.nodes), dtype=np.int32).repeat(own.nodes.shape[1])
        entries = rows, own.nodes.clip(0).ravel(), own.label.ravel(), weights.ravel()
        parts.append((*entries, owners.clip(0), *(xp.clip(x, least, most) for x in (lower, upper)), dead))
    *fields, dead = map(xp.concatenate, zip(*parts, strict=True))
    return Counts(*fields), dead


def _as_count(group: Count | AllDifferent, labels: int, dtype: np.dtype) -> Count:
    """`AllDifferent` is "at most one" for each label. With K nodes it is "exactly one", which is quicker."""
    if isinstance(group, Count):
        return group
    nodes = group.nodes.repeat(labels, 0)
    label = np.broadcast_to(np.arange(len(nodes), dtype=np.int32)[:, None] % labels, nodes.shape)
    lower, upper = ((nodes >= 0).sum(1) >= labels).astype(dtype), np.ones(len(nodes), dtype)
    return Count._assemble(
        nodes=nodes, label=label, lower=lower, upper=upper, weights=(nodes >= 0).astype(dtype)
    )


def factor_marginals(
    groups: Sequence[Fixed], weight: PerClique, nodes: NodeRows, pairs: Tensor, tables: Sequence[Tensor]
) -> Iterator[Tensor]:
    """Yield each group's marginals or expected sums, given those of the appended edges and of the tables."""
    labels, others, first = nodes.shape[1], iter(tables), 0
    for group in groups:
        xp, ends = namespace(group, weight, nodes), group.nodes.clip(0)
        if not isinstance(group, Table):
            own = _as_count(group, labels, nodes.dtype)
            terms = own.weights * at_nodes(nodes.ravel(), own.nodes.clip(0) * labels + own.label)
            sums = xp.where(own.nodes >= 0, terms, 0).sum(1)
            yield sums if isinstance(group, Count) else sums.reshape(-1, labels)
        elif len(group.shape) == 1:
            live = edge_weight(group.nodes, weight)[:, None] > 0
            yield xp.where(live, at_nodes(nodes, ends[:, 0])[:, : group.shape[0]], 0)
        elif is_edges(group, labels):
            yield pairs[first : (first := first + len(ends)), : group.shape[0], : group.shape[1]]
        else:
            yield next(others)
