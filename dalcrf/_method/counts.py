"""Hard constraints lower ≤ Bμ ≤ upper on the nodes' tables: more rows of A, with one multiplier each."""

import numpy as np
from jaxtyping import Float, Int

from dalcrf._data.arrays import namespace
from dalcrf._data.graph import at_nodes
from dalcrf._data.pytree import Pytree
from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import Labels, Mask, NodeRows, Tensor
from dalcrf._method.roundoff import epsilon

PerRow = Float[Tensor, " rows"]


class Counts(Pytree):
    """B, as a list of its entries. Each row is scaled so that its largest lies between 1 and 2.

    Attributes:
        owners: A node of each row, whose component it belongs to.
        lower: No lower than the least that the row can add up to, so that it is finite.
        upper: Likewise.
    """

    rows: Int[Tensor, " entries"]
    nodes: Int[Tensor, " entries"]
    labels: Int[Tensor, " entries"]
    weights: Float[Tensor, " entries"]
    owners: Int[Tensor, " rows"]
    lower: PerRow
    upper: PerRow

    def sums(self, tables: NodeRows) -> PerRow:
        """Apply B."""
        own = namespace(self, tables).asarray(tables)[self.nodes, self.labels]
        return sum_by(self.rows, self.weights * own, len(self.lower))

    def adjoint(self, multipliers: PerRow, shape: tuple[int, ...]) -> NodeRows:
        """Apply Bᵀ, giving node rows of this shape."""
        own = self.weights * at_nodes(multipliers, self.rows)
        return sum_by(self.nodes * shape[1] + self.labels, own, shape[0] * shape[1]).reshape(shape)

    def multiplier_step(self, multipliers: PerRow, sums: PerRow, penalty_weight: PerRow) -> PerRow:
        """Return (r - clip(r, lower, upper)) / ρ, with r = Bμ + ρξ."""
        above, below = (multipliers + penalty_weight * (sums - bound) for bound in (self.upper, self.lower))
        return above.clip(min=0) + below.clip(max=0)

    def support(self, multipliers: PerRow) -> PerRow:
        """Return max(ξ · lower, ξ · upper), which the upper bound gains."""
        return multipliers * namespace(self, multipliers).where(multipliers > 0, self.upper, self.lower)

    def violation(self, sums: PerRow) -> PerRow:
        """Return how far each sum lies outside its bounds."""
        return sums - namespace(self, sums).clip(sums, self.lower, self.upper)

    def part(self, kept: np.ndarray, place: np.ndarray) -> "Counts | None":
        """Keep the rows of some components, whose nodes get a new `place`. None if there are no such rows."""
        rows, entries = kept[self.owners], kept[self.owners][self.rows] & (self.weights != 0)
        if not entries.any():
            return None
        number = np.cumsum(rows, dtype=np.int32) - 1
        own = (
            number[self.rows[entries]],
            place[self.nodes[entries]],
            self.labels[entries],
            self.weights[entries],
        )
        return Counts(*own, place[self.owners[rows]], self.lower[rows], self.upper[rows])

    def broken(self, labels: Labels) -> Mask:
        """Mark the rows that a labelling breaks."""
        terms = self.weights * (at_nodes(labels, self.nodes) == self.labels)
        sums, sizes = (sum_by(self.rows, own, len(self.lower)) for own in (terms, abs(terms)))
        return misses(sums, sizes, self.lower, self.upper)


def misses(sums: Tensor, sizes: Tensor, lower: Tensor, upper: Tensor) -> Mask:
    """Mark the sums that lie outside their bounds by more than the rounding of terms of these total sizes."""
    rounding = 2 * epsilon(sizes) * sizes
    return (sums + rounding < lower) | (sums - rounding > upper)
