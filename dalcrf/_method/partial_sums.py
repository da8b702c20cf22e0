"""A `Count` with whole weights as a chain of partial sums, which elimination takes in place of one table.

A row has a sum before its first node, and one after each node. A link is a factor over a node and the sums
on both sides of it. A sum takes only the values that can be reached, and from which the bounds can still be
met. Its values are numbered from 0, as labels are.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from dalcrf._data.arrays import Mask, Scopes, Tables, Tensor, is_traced, possibly
from dalcrf._data.factors import Count, Fixed
from dalcrf._data.pytree import Pytree, static
from dalcrf._method.counts import GivenNumbers

PerLink = Int[Tensor, " links"]

LARGEST_ROW = 2**24
"""The most entries that one row should have unless it must, since each takes about 100 bytes."""

_SMALL_TABLE = 4096  # Rows whose tables have no more entries keep them, since that takes fewer steps.
_HEAVIEST = 1e8  # Steps between sums of such weights fit in int32, and the sums are exact in float64.


class PartialSums(Pytree):
    """The chains of the rows of one `Count`.

    Attributes:
        nodes: The nodes of each row. In the place of padding, one of them is repeated.
        sizes: [rows, n + 1], the number of values of each sum.
        links: [links, 3]: a sum, a node and the next sum. Sums are numbered by their place in `sizes`.
        labels: The label that each link counts.
        weights: What that label adds.
        shifts: How much higher a value's number is in the next sum.
        floor: The number to which lower results are raised. It is no value's if they break the lower bound.
        ceiling: The same for higher results and the upper bound.
        largest: The largest of the `sizes`.
    """

    nodes: Scopes
    sizes: Tensor
    links: Scopes
    labels: PerLink
    weights: PerLink
    shifts: PerLink
    floor: PerLink
    ceiling: PerLink
    largest: int = static()

    def scopes(self, first: int) -> Scopes:
        """Return the `links`, for sums that are nodes from `first` on."""
        return self.links + np.array([first, 0, first], np.int32)

    def allowed(self, live: Mask, labels: int) -> Tables:
        """Return [values, K, values, links]: which sum follows from which. Only `live` links count."""
        values = np.arange(self.largest)
        counted = live & (self.labels == np.arange(labels)[:, None])
        reached = values[:, None, None] + self.shifts + counted * self.weights
        return reached.clip(self.floor, self.ceiling)[:, :, None] == values[:, None]


@np.errstate(invalid="ignore", over="ignore")
def as_partial_sums(
    group: Fixed, factors: Sequence[Fixed], mask: Mask, labels: int, most_entries: int = 2**44
) -> PartialSums | None:
    """Chain a concrete `Count` whose weights are whole, unless tables are smaller. Otherwise return None.

    A table cannot take a traced mask, but the values of these sums suit any.

    Args:
        factors: All groups of the problem, this one included.
        most_entries: The most that the links of one row may have. No machine holds the default.
    """
    if not isinstance(group, Count) or is_traced(group) or not len(group.nodes):
        return None
    nodes = np.where(np.append(possibly(mask), False)[group.nodes], group.nodes, -1)
    given = GivenNumbers.of(group.replace(nodes=nodes))
    weights, lower, upper = (parts[:-1].sum(0, float) for parts in given)
    if (weights != weights.clip(-_HEAVIEST, _HEAVIEST).round()).any():
        return None

    # In the order of the nodes, a chain runs beside those of other rows, and mostly beside the edges.
    order = nodes.argsort(1)
    nodes, label, weights = (np.take_along_axis(rows, order, 1) for rows in (nodes, group.label, weights))
    terms = np.pad(weights, [(0, 0), (1, 0)]).T
    least = terms.clip(max=0).cumsum(0)
    most = terms.clip(min=0).cumsum(0)

    # Where only one bound binds, the sums that are sure to meet it merge into the one that just does.
    lower = np.ceil(lower).clip(least[-1])
    no_lower = lower == least[-1]
    no_upper = upper >= most[-1]
    upper = np.where(no_upper, lower, np.floor(upper))
    lower = np.where(no_lower, upper, lower)
    low = least.clip(lower - most[-1] + most)
    last = (most.clip(max=upper - least[-1] + least) - low).clip(-1)  # -1 says that nothing meets the row.
    sizes = last.clip(0).T + 1

    linked = nodes >= 0
    length = int(linked.sum(1).max())
    entries = length * labels * sizes.max() ** 2
    # The sums of rows that share a node multiply, whereas their tables only add up.
    counted = [other.nodes for other in factors if isinstance(other, Count) and not is_traced(other.nodes)]
    overlap = np.bincount(np.concatenate(counted, axis=None) + 1)[nodes[linked] + 1].max(initial=1)
    together = np.clip(entries * sizes.max() ** (overlap - 1), _SMALL_TABLE, LARGEST_ROW)
    has_small_tables = labels**length <= float(max(entries, together))
    if not entries <= most_entries or (has_small_tables and not is_traced(mask)):
        return None

    def per_link(numbers: np.ndarray) -> PerLink:
        return np.broadcast_to(numbers, nodes.T.shape).T[linked].astype(np.int32)

    before = np.flatnonzero(np.pad(linked, [(0, 0), (0, 1)]))
    return PartialSums(
        nodes=np.where(linked, nodes, nodes[:, -1:]),
        sizes=sizes.astype(np.int32),
        links=np.c_[before, nodes[linked], before + 1],
        labels=label[linked],
        weights=per_link(terms[1:]),
        shifts=per_link(low[:-1] - low[1:]),
        floor=per_link(no_lower - 1),
        ceiling=per_link(last[1:] + (~no_upper & (last[1:] >= 0))),
        largest=int(sizes.max()),
    )
