"""The `factors` of a call: their checks, their place in a task, and their marginals in its solution.

A table over one node adds to that node's scores, and a table over two nodes is an edge. Each other `Table` is
a group of the task. All constraints together are one `Counts`, or for `Exact` and `Bethe` are tables. A
long `Count` that `Exact` takes as `PartialSums` is the exception.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from dalcrf._api.checks import Checks, marked
from dalcrf._data.arrays import (
    EdgeList,
    Mask,
    NodeRows,
    PerClique,
    Tensor,
    as_array,
    as_concrete,
    cliques_first,
    cliques_last,
    is_traced,
    namespace,
)
from dalcrf._data.edges import bad_scopes
from dalcrf._data.factors import AllDifferent, Count, Fixed, Learned, Table, as_groups, require_table_size
from dalcrf._data.memory import require_memory
from dalcrf._data.segments import at_nodes, edge_weight, sum_by
from dalcrf._method.counts import Counts, GivenNumbers
from dalcrf._method.pair_scores import PairScores, Tabled
from dalcrf._planning.task import TABLE_COPIES, require_tables
from dalcrf._runtime.derivatives import refused

_FEW_ENTRIES = 1 << 20
_ADVICE = "Use dalcrf.Shearer() or dalcrf.Gini() for approximate marginals, or decode for a labelling."
_PER_PAIR = 400  # The bytes that planning takes for each pair of nodes that must differ.
_PER_ENTRY = 240  # The bytes that a solve takes for each label of a node that a constraint counts.


def within(factors: Any, nodes: int) -> tuple[Fixed, ...]:
    """Convert the `factors` of a call, and refuse concrete ones that name more than so many nodes."""
    groups = as_groups(factors)
    for place, group in enumerate(groups):
        if not isinstance(group, Fixed):
            hint = " Learned factors belong to a Graph." if isinstance(group, Learned) else ""
            raise TypeError(
                f"factors[{place}] must be a Table, Count or AllDifferent of dalcrf.factors, not a "
                f"{type(group).__name__}.{hint}"
            )
        bad_scopes(as_array(group.nodes), nodes, f"factors[{place}]", ragged=not isinstance(group, Table))
    return jax.tree.map(as_array, groups)


def checked_group(checks: Checks, group: Fixed, name: str, weight: PerClique, labels: int) -> Fixed:
    """Check a group's values, and give its scores floats of the weights' type.

    A table with a masked node gets scores of 0, unless they are shared. In a constraint, a masked node
    becomes -1, and a `Count` gives -1 the label 0 and the weight 0.
    """
    nodes = group.nodes
    if is_traced(nodes):  # `within` has checked the others.
        nodes = checks.scopes(nodes, len(weight), name, ragged=not isinstance(group, Table))
    if isinstance(group, Table):
        if max(group.shape) > labels:
            raise ValueError(
                f"{name} has tables of shape {list(group.shape)}, but there are {labels} labels."
            )
        scores = group.scores.astype(weight.dtype, copy=False)
        live = edge_weight(nodes, weight) > 0
        if scores.ndim == len(group.shape):
            return group.replace(
                nodes=nodes, scores=checks.scores(scores[None], live.any()[None], name, "table")
            )
        return group.replace(nodes=nodes, scores=checks.scores(scores, live, name, "row"))
    nodes = namespace(nodes, weight).where(at_nodes(weight, nodes.clip(0)) > 0, nodes, -1)
    group = group.replace(nodes=nodes)
    return _checked_count(checks, group, name, labels) if isinstance(group, Count) else group


def _checked_count(checks: Checks, group: Count, name: str, num_labels: int) -> Count:
    live = group.nodes >= 0
    label, weights = (namespace(live, rows).where(live, rows, 0) for rows in (group.label, group.weights))
    lower = group.lower
    upper = group.upper
    checks.refuse(
        (label < 0) | (label >= num_labels),
        lambda row: (
            f"Row {row} of {name} counts {label[row].tolist()}, but labels run from 0 to {num_labels - 1}."
        ),
    )
    checks.refuse(
        ~((lower <= upper) & (lower < np.inf) & (upper > -np.inf)),
        lambda row: (
            f"No number lies between the bounds of row {row} of {name}: {lower[row]} and {upper[row]}."
        ),
    )
    checks.refuse(
        ~(abs(weights) < np.inf),
        lambda row: f"Row {row} of {name} has a weight that is not finite.",
    )
    return group.replace(label=label.clip(0, num_labels - 1), weights=weights, _rounding=group._rounding)


def is_edges(table: Table, labels: int) -> bool:
    """Say whether these are pairs, which cost little more with K labels at both ends."""
    is_small = len(table.nodes) * labels**2 <= _FEW_ENTRIES
    return len(table.shape) == 2 and (is_small or labels**2 <= 2 * math.prod(table.shape))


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
            inside = marked(column, live, count)
            nodes = xp.where(inside[:, None] & (np.arange(labels) >= length), -np.inf, nodes)
    return nodes


def onto_edges(
    edges: EdgeList, pairs: PairScores, tables: Sequence[Table], labels: int
) -> tuple[EdgeList, PairScores]:
    """Append tables over two nodes to the edges."""
    if not tables:
        return edges, pairs
    if len(edges):
        tables = [Table._assemble(nodes=edges, scores=cliques_first(pairs.tables())), *tables]
    scopes = [table.nodes for table in tables]
    scores = [table.scores for table in tables]
    # A table that all the edges share stays one table.
    counts = [*map(len, scopes if len(tables) > 1 else scores)]
    require_tables(sum(counts), labels, scores[0].dtype)
    xp = namespace(scores)
    padded = [
        xp.pad(
            xp.broadcast_to(table.scores, (count, *table.shape)),
            [(0, 0), *((0, labels - length) for length in table.shape)],
            constant_values=-np.inf,
        )
        for table, count in zip(tables, counts, strict=True)
    ]
    return namespace(scopes).concatenate(scopes), Tabled(cliques_last(xp.concatenate(padded)))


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
            f"Exact and sample need none if the weights are small whole numbers, and not traced. {_ADVICE}",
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
    entries = sum(group.nodes.size * (1 if isinstance(group, Count) else labels) for group in groups)
    require_memory(
        _PER_ENTRY * entries, f"Counting {entries:,} labels of nodes", "Pass fewer examples at a time."
    )
    converted = []
    first_row = 0
    xp = namespace(groups)
    for group in groups:
        count = _as_count(group, labels, dtype)
        reason = "A Count has no derivative in its bounds and weights. Use jax.lax.stop_gradient on them."
        converted.append(_as_rows(count if xp is np else refused(count, None, reason), first_row, dtype))
        first_row += len(count.nodes)
    return jax.tree.map(lambda *arrays: xp.concatenate(arrays, -1), *converted)


def _as_rows(count: Count, first_row: int, dtype: np.dtype) -> tuple[Counts, Mask]:
    """Do what `as_counts` does for one group. A power of 2 scales each row's heaviest weight to [1, 2)."""
    xp = namespace(count)
    given = GivenNumbers.of(count)
    rows, length = count.nodes.shape
    heaviest = abs(count.weights).max(1)
    never_enough = given.breaches(lambda weights: (weights * (count.weights > 0)).sum(1))[0]
    always_too_much = given.breaches(lambda weights: (weights * (count.weights < 0)).sum(1))[1]

    scale = 2.0 ** -xp.floor(xp.log2(xp.where(heaviest > 0, heaviest, 1)))
    weights = (count.weights * scale[:, None]).astype(dtype)
    least = weights.clip(max=0).sum(1)
    most = weights.clip(min=0).sum(1)
    counts = Counts(
        rows=np.arange(first_row, first_row + rows, dtype=np.int32).repeat(length),
        nodes=count.nodes.clip(0).ravel(),
        labels=count.label.ravel(),
        weights=weights.ravel(),
        owners=count.nodes.max(1).clip(0),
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
    weights = (nodes >= 0).astype(dtype)
    lower = (weights.sum(1) >= labels).astype(dtype)
    return Count(nodes, label, lower=lower, upper=np.ones(len(nodes), dtype), weights=weights)


def factor_marginals(
    groups: Sequence[Fixed], nodes: NodeRows, pairs: Tensor, tables: Sequence[Tensor]
) -> Iterator[Tensor]:
    """Yield each group's marginals or expected sums, given those of the appended edges and of the tables."""
    labels = nodes.shape[1]
    others = iter(tables)
    for group in groups:
        xp = namespace(group, nodes)
        if not isinstance(group, Table):
            count = _as_count(group, labels, nodes.dtype)
            terms = count.weights * at_nodes(nodes.ravel(), count.nodes.clip(0) * labels + count.label)
            sums = xp.where(count.nodes >= 0, terms, 0).sum(1).astype(nodes.dtype)
            yield sums if isinstance(group, Count) else sums.reshape(-1, labels)
        elif len(group.shape) == 1:  # The marginals of a masked node are 0 already.
            yield xp.where(
                group.nodes >= 0, at_nodes(nodes, group.nodes[:, 0].clip(0))[:, : group.shape[0]], 0
            )
        elif is_edges(group, labels):
            yield pairs[: len(group.nodes), : group.shape[0], : group.shape[1]]
            pairs = pairs[len(group.nodes) :]
        else:
            yield next(others)
