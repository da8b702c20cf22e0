"""Checked factors as the parts of a task, and their marginals from its solution.

A table over one node adds to its scores, and one over two is an edge. Each other `Table` is a group. All
constraints together are one `Counts`, or for `Exact` and `Bethe` they become tables.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import jax
import numpy as np

from dalcrf._data.environment import require_memory
from dalcrf._data.factors import AllDifferent, Count, Fixed, Table, require_table_size
from dalcrf._data.segments import at_nodes, edge_weight, sum_by
from dalcrf._data.shapes import (
    EdgeList,
    Mask,
    NodeRows,
    PerClique,
    Tensor,
    as_concrete,
    cliques_first,
    cliques_last,
    is_traced,
    namespace,
)
from dalcrf._method.counts import Counts, GivenNumbers
from dalcrf._method.pair_scores import PairScores, Tabled
from dalcrf._planning.task import TABLE_COPIES, require_tables
from dalcrf._runtime.derivatives import refused

_FEW_ENTRIES = 1 << 20
_ADVICE = "Use dalcrf.Shearer() or dalcrf.Gini() for approximate marginals, or decode for a labelling."
_PER_PAIR = 400  # The bytes that planning takes for each pair of nodes that must differ.
_PER_ENTRY = 240  # The bytes that a solve takes for each label of a node that a constraint counts.


def is_edges(table: Table, labels: int) -> bool:
    """Say whether these are pairs, which cost little more with K labels at both ends."""
    count = len(table.nodes)
    shape = table.shape
    return len(shape) == 2 and count * labels**2 <= max(2 * count * math.prod(shape), _FEW_ENTRIES)


def onto_nodes(nodes: NodeRows, table: Table, weight: PerClique) -> NodeRows:
    """Forbid the labels past a table's end, and add it to the nodes' scores if it is over one node."""
    xp = namespace(nodes, table, weight)
    count, labels = nodes.shape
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
    xp = namespace(pairs, [own.scores for own in tables])
    dtype = tables[0].scores.dtype
    parts = [Table._assemble(nodes=edges, scores=cliques_first(pairs.tables()))] if len(edges) else []
    parts += tables
    edges = namespace(scopes := [own.nodes for own in parts]).concatenate(scopes)
    counts = [len(own.nodes if len(parts) > 1 else own.scores) for own in parts]
    require_tables(sum(counts), labels, dtype)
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
    traced = TypeError(f"The tables of {name} follow from its nodes and their mask, which cannot be traced.")
    nodes = as_concrete(group.nodes, traced)
    if isinstance(group, AllDifferent):
        count = len(nodes) * math.comb(nodes.shape[1], 2)
        require_memory(
            _PER_PAIR * count,
            f"Writing {name} as {count:,} edges, which Exact, Bethe and sample need,",
            _ADVICE,
            on_host=True,
        )
        pairs = nodes[:, np.transpose(np.triu_indices(nodes.shape[1], 1))].reshape(-1, 2)
        scores = np.where(np.eye(labels, dtype=bool), -np.inf, 0).astype(dtype)
        yield Table._assemble(nodes=pairs[pairs.min(1) >= 0], scores=scores[None])
        return
    lengths = (nodes >= 0).sum(1)
    order = np.argsort(nodes < 0, axis=1, kind="stable")
    given = GivenNumbers.of(group)
    for length in np.unique(lengths[lengths > 0]).tolist():
        rows = np.flatnonzero(lengths == length)
        require_memory(
            8 * TABLE_COPIES * len(rows) * float(labels) ** min(length, 64),
            f"Writing row {rows[0]} of {name} as a table over {length} nodes, for Exact, Bethe or sample,",
            _ADVICE,
            on_host=not is_traced(group),
        )
        require_table_size(
            length, f"Row {rows[0]} of {name}, as the table that Exact, Bethe and sample need,"
        )
        at = (rows[:, None], order[rows, :length])
        per_table = (len(given.lower), -1, *[1] * length)
        numbers = GivenNumbers(
            weights=given.weights[:, *at],
            lower=given.lower[:, rows].reshape(per_table),
            upper=given.upper[:, rows].reshape(per_table),
        )
        counted = group.label[at][..., None] == np.arange(labels)
        below, above = numbers.breaches(partial(_sums_of_all_labellings, counted))
        scores = namespace(group).where(below | above, -np.inf, 0).astype(dtype)
        yield Table._assemble(nodes=nodes[at], scores=scores)


def _sums_of_all_labellings(counted: Mask, weights: Tensor) -> Tensor:
    """Return [rows, K, …, K], given weights [rows, n] and the labels [rows, n, K] that they count."""
    rows, length, labels = counted.shape
    terms = weights[..., None] * counted
    return sum(
        terms[:, axis].reshape(rows, *[1] * axis, labels, *[1] * (length - axis - 1))
        for axis in range(length)
    )


def as_counts(groups: Sequence[Count | AllDifferent], labels: int, dtype: np.dtype) -> tuple[Counts, Mask]:
    """Join constraints. Also mark the rows that no labelling can meet. A row with no live node is padding."""
    entries = sum(own.nodes.size * (1 if isinstance(own, Count) else labels) for own in groups)
    require_memory(
        _PER_ENTRY * entries, f"Counting {entries:,} labels of nodes", "Pass fewer examples at a time."
    )
    parts = []
    first_row = 0
    xp = namespace(groups)
    for group in groups:
        count = _as_count(group, labels, dtype)
        reason = "A Count has no derivative in its bounds and weights. Use jax.lax.stop_gradient on them."
        parts.append(_as_rows(count if xp is np else refused(count, None, reason), first_row, dtype))
        first_row += len(count.nodes)
    return jax.tree.map(lambda *arrays: xp.concatenate(arrays, -1), *parts)


def _as_rows(count: Count, first_row: int, dtype: np.dtype) -> tuple[Counts, Mask]:
    """Do what `as_counts` does for one group."""
    xp = namespace(count)
    given = GivenNumbers.of(count)
    rows, length = count.nodes.shape
    owners = count.nodes.max(1)
    heaviest = abs(count.weights).max(1)
    never_enough = given.breaches(lambda part: (part * (count.weights > 0)).sum(1))[0]
    always_too_much = given.breaches(lambda part: (part * (count.weights < 0)).sum(1))[1]

    scale = 2.0 ** -xp.floor(xp.log2(xp.where(heaviest > 0, heaviest, 1)))
    weights = (count.weights * scale[:, None]).astype(dtype)
    least = weights.clip(max=0).sum(1)
    most = weights.clip(min=0).sum(1)
    counts = Counts(
        rows=np.arange(first_row, first_row + rows, dtype=np.int32).repeat(length),
        nodes=count.nodes.clip(0).ravel(),
        labels=count.label.ravel(),
        weights=weights.ravel(),
        owners=owners.clip(0),
        lower=xp.clip(count.lower * scale, least, most).astype(dtype),
        upper=xp.clip(count.upper * scale, least, most).astype(dtype),
        lightest=abs(weights).min(1, where=weights != 0, initial=2),
        given=given._replace(weights=given.weights.reshape(-1, rows * length)),
    )
    return counts, never_enough | always_too_much


def _as_count(group: Count | AllDifferent, labels: int, dtype: np.dtype) -> Count:
    """`AllDifferent` is "at most one" for each label. With K nodes it is "exactly one", which is quicker."""
    if isinstance(group, Count):
        return group
    nodes = group.nodes.repeat(labels, 0)
    label = np.broadcast_to(np.arange(len(nodes), dtype=np.int32)[:, None] % labels, nodes.shape)
    lower = ((nodes >= 0).sum(1) >= labels).astype(dtype)
    upper = np.ones(len(nodes), dtype)
    return Count(nodes, label, lower=lower, upper=upper, weights=(nodes >= 0).astype(dtype))


def factor_marginals(
    groups: Sequence[Fixed], weight: PerClique, nodes: NodeRows, pairs: Tensor, tables: Sequence[Tensor]
) -> Iterator[Tensor]:
    """Yield each group's marginals or expected sums, given those of the appended edges and of the tables."""
    labels = nodes.shape[1]
    others = iter(tables)
    first = 0
    for group in groups:
        xp = namespace(group, weight, nodes)
        ends = group.nodes.clip(0)
        if not isinstance(group, Table):
            own = _as_count(group, labels, nodes.dtype)
            terms = own.weights * at_nodes(nodes.ravel(), own.nodes.clip(0) * labels + own.label)
            sums = xp.where(own.nodes >= 0, terms, 0).sum(1).astype(nodes.dtype)
            yield sums if isinstance(group, Count) else sums.reshape(-1, labels)
        elif len(group.shape) == 1:
            live = edge_weight(group.nodes, weight)[:, None] > 0
            yield xp.where(live, at_nodes(nodes, ends[:, 0])[:, : group.shape[0]], 0)
        elif is_edges(group, labels):
            yield pairs[first : (first := first + len(ends)), : group.shape[0], : group.shape[1]]
        else:
            yield next(others)
