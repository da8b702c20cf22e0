"""The kinds of fixed pair scores. Each answers the same questions, so nothing else asks which kind it has.

Every array of a kind has the edge axis last. That axis has length 1 in an array that all edges share.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._data.arrays import (
    AtEnds,
    EdgeTables,
    Ends,
    Mask,
    PerClique,
    Scalar,
    Tables,
    Tensor,
    finite,
    max_normalise,
    namespace,
    scale,
    surely,
    top_two_margins,
    worst,
)
from dalcrf._data.pytree import Pytree
from dalcrf._kernels.maxima import log_sum_product, log_sum_rows, max_product, top, unless_forbidden
from dalcrf._kernels.platforms import any_member
from dalcrf._kernels.tables import scaled


class PairScores(Pytree):
    """The scores of the pairs of labels on some edges. A kind must define `tables`.

    The other methods are defined from it, at a cost of K² an edge. A kind with structure overrides them.
    """

    def tables(self) -> EdgeTables:
        """Return every score. Rows are the labels of an edge's first node."""
        raise NotImplementedError

    @property
    def table(self) -> tuple[int, ...]:
        """The shape of one table. A kind with structure has the number of its `labels`."""
        return self.labels, self.labels  # type: ignore[attr-defined]

    def map_edges(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply a function to each array that differs between edges, such as to pick some of them."""
        return jax.tree.map(lambda array: array if array.shape[-1] == 1 else function(array), self)

    def at(self, labels: Ends) -> PerClique:
        """Return each edge's score for the labels of its two ends."""
        tables = self.tables()
        return namespace(tables, labels).asarray(tables)[*labels, _positions(tables, labels)]

    def given(self, labels: Ends) -> AtEnds:
        """Score the labels of each end against the label that the other end has."""
        tables = self.tables()
        xp = namespace(tables, labels)
        edge = _positions(tables, labels)
        tables = xp.asarray(tables)
        return xp.stack([tables[:, labels[1], edge], tables[labels[0], :, edge].T])

    def message(self, sent: Tables, backward: bool | Mask, *, soft: bool = False) -> Tables:
        """Give each of the receiver's labels its best total of `sent` and pair score, over the sender's.

        Args:
            sent: [K, edges], the scores of the sender's labels. The highest is near 0.
            backward: Whether the sender is the edge's second node, for all edges or for each.
            soft: Whether to take log Σ exp in place of the best.

        Returns:
            [K, edges], no lower than `FORBIDDEN`.
        """
        tables = self.tables()
        if isinstance(backward, bool):
            tables = tables.swapaxes(0, 1) if backward else tables
            return (log_sum_product if soft else max_product)(sent, tables)
        if tables.shape[-1] == 1:
            return jnp.where(backward, *(self.message(sent, way, soft=soft) for way in (True, False)))
        return Tabled(jnp.where(backward, tables.swapaxes(0, 1), tables)).message(sent, False, soft=soft)

    def cooled(self, temperature: PerClique | float) -> EdgeTables:
        """Return every score over its edge's temperature, in a trace."""
        return scaled(self.tables(), 1 / temperature)

    def cooled_message(self, sent: Tables, temperature: PerClique | float) -> Tables:
        """Return log Σ exp(`sent` + pair score / T) over the first node's labels, for many edges at once."""
        return log_sum_rows(sent[:, None] + self.cooled(temperature))

    def with_axis_last(self, axis: int) -> "PairScores":
        """Move one axis of the tables behind their others."""
        return Tabled(jnp.moveaxis(self.tables(), axis, -2))

    def max_message(self, sent: Tables, backward: bool | Mask) -> tuple[Tables, PerClique]:
        """Return the best `message` of `sent` less its peak, unless that is forbidden, and the peak."""
        peak = top(sent)
        return self.message(sent - unless_forbidden(peak), backward), peak

    def scaled(self, factor: Scalar) -> "PairScores":
        """Multiply every score by one positive number."""
        return Tabled(scale(self.tables(), factor))

    def max_normalised(self) -> tuple["PairScores", PerClique]:
        """Subtract each table's best score, and return that too, as `scores.max_normalise` does."""
        tables, best = max_normalise(self.tables())
        return Tabled(tables), best

    def worst(self) -> PerClique:
        """Return each max-normalised table's lowest score that is not forbidden."""
        return self._of_tables(worst)

    def top_two_margins(self) -> PerClique:
        """Return how far each table's best score, which is 0, lies above its next, or inf if none does."""
        return self._of_tables(top_two_margins)

    def invalid(self) -> Mask:
        """Mark the edges whose scores hold NaN or +inf."""
        return ~(self.tables() < np.inf).all((0, 1))

    def only(self, live: Mask) -> Self:
        """Put zeros in the place of all that no live edge uses."""
        if surely(live.all() & (live.size > 0)):
            return self
        xp = namespace(self, live)
        used = live.any() if xp is np else any_member(live.any())  # Under `vmap`, a shared table stays one.
        return jax.tree.map(lambda x: xp.where(used if x.shape[-1] == 1 else live, x, 0), self)

    def finite(self) -> Self:
        """Put `FORBIDDEN` in the place of -inf."""
        return jax.tree.map(finite, self)

    def _of_tables(self, function: Callable[[EdgeTables], PerClique]) -> PerClique:
        """Reduce each table to a number, which depends only on which scores occur in it."""
        return function(self.tables())


class Tabled(PairScores):
    """A table for each edge, or one for all. Nodes and factors keep their scores in one too."""

    values: EdgeTables

    def tables(self) -> EdgeTables:
        return self.values

    @property
    def table(self) -> tuple[int, ...]:
        return self.values.shape[:-1]


def _positions(tables: EdgeTables, labels: Ends) -> Tensor:
    """Give each edge the position of its table."""
    return namespace(tables, labels).arange(labels.shape[-1], dtype=np.int32) * (tables.shape[-1] > 1)
