"""Hard constraints lower ≤ Bμ ≤ upper on the nodes' tables: more rows of A, with one multiplier each."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from dalcrf._data.arrays import Labels, Mask, NodeRows, Tensor, namespace
from dalcrf._data.factors import Count
from dalcrf._data.pytree import Pytree
from dalcrf._data.segments import at_nodes, sum_by
from dalcrf._method.roundoff import accurate_sums_by, epsilon, exact_parts

PerRow = Float[Tensor, " rows"]


_VAST = 1e15  # A violation whose square is still finite.


class GivenNumbers(NamedTuple):
    """The user's own weights and bounds, by which a labelling is judged.

    Along its first axis, each array has the `exact_parts` of its numbers, and last the doubt about them.
    """

    weights: Tensor
    lower: Tensor
    upper: Tensor

    @classmethod
    def of(cls, group: Count) -> "GivenNumbers":
        """Split the numbers of a checked group. The arrays keep the shapes of its own."""
        xp = namespace(group)
        live = group.nodes[..., None] >= 0
        weights = xp.where(live, group._given("weights"), 0)
        bounds = xp.stack([group._given("lower"), group._given("upper")], 1)
        bounds = xp.where(live.any(1, keepdims=True), bounds, 0)  # Other rows are padding.
        # A bound that is out of reach says the same when it is nearer, and then it leaves the parts fine.
        reach = 2 * abs(weights[..., :1]).sum(1, keepdims=True)
        reach = xp.where(reach > 0, reach, 1)
        nearer = xp.sign(bounds[..., :1]) * reach * (np.arange(4) == 0)
        numbers = xp.concatenate([weights, xp.where(abs(bounds[..., :1]) > reach, nearer, bounds)], 1)
        parts = xp.stack([*exact_parts(numbers[..., :-1]), numbers[..., -1]])
        return cls(weights=parts[..., :-2], lower=parts[..., -2], upper=parts[..., -1])

    def breaches(self, add_up: Callable[[Tensor], Tensor]) -> tuple[Mask, Mask]:
        """Mark the sums that lie below their bounds, and those above. `add_up` makes them from weights."""
        shortfall = excess = 0
        for weights, lower, upper in zip(self.weights[:-1], self.lower[:-1], self.upper[:-1], strict=True):
            sums = add_up(weights)
            shortfall = shortfall + (lower - sums)
            excess = excess + (sums - upper)
        doubt = add_up(self.weights[-1])
        return shortfall > doubt + self.lower[-1], excess > doubt + self.upper[-1]


class Counts(Pytree):
    """B, as a list of its entries. Each row is scaled so that its largest lies between 1 and 2.

    Attributes:
        rows: The row of each entry.
        nodes: The node whose table each entry reads.
        labels: The label that each entry reads.
        weights: The value of each entry.
        owners: One node of each row. The row belongs to that node's component.
        lower: Each row's lower bound, raised to the least that the row can add up to, so that it is finite.
        upper: Each row's upper bound, lowered in the same way.
        lightest: The size of each row's least weight that is not 0.
        given: The numbers before they were scaled and rounded. A relaxation does without them.
    """

    rows: Int[Tensor, " entries"]
    nodes: Int[Tensor, " entries"]
    labels: Int[Tensor, " entries"]
    weights: Float[Tensor, " entries"]
    owners: Int[Tensor, " rows"]
    lower: PerRow
    upper: PerRow
    lightest: PerRow
    given: GivenNumbers | None

    def sums(self, tables: NodeRows) -> PerRow:
        """Apply B."""
        return self._add_up(self._terms(tables))

    def accurate_sums(self, tables: NodeRows) -> PerRow:
        """Apply B with one rounding error a row. In `sums`, a long row loses its small terms."""
        return accurate_sums_by(self._add_up, self.rows, self._terms(tables))

    def sizes(self, tables: NodeRows) -> PerRow:
        """Apply |B|."""
        return self._add_up(abs(self._terms(tables)))

    def _terms(self, tables: NodeRows) -> Tensor:
        return self.weights * namespace(self, tables).asarray(tables)[self.nodes, self.labels]

    def _add_up(self, terms: Tensor) -> PerRow:
        return sum_by(self.rows, terms, len(self.lower))

    def adjoint(self, multipliers: PerRow, shape: tuple[int, ...]) -> NodeRows:
        """Apply Bᵀ, giving node rows of this shape."""
        entries = self.weights * at_nodes(multipliers, self.rows)
        return sum_by(self.nodes * shape[1] + self.labels, entries, shape[0] * shape[1]).reshape(shape)

    def support(self, multipliers: PerRow) -> PerRow:
        """Return max(ξ · lower, ξ · upper), which the upper bound gains."""
        return multipliers * jnp.where(multipliers > 0, self.upper, self.lower)

    def violation(self, tables: NodeRows) -> PerRow:
        """Return how far each sum may lie outside its bounds, as a share of the bound that it passes.

        Where that bound is 0, the row's lightest weight takes its place.
        """
        sums = self.accurate_sums(tables)
        cancelled = self.sizes(tables) - abs(sums)
        rounding = epsilon(sums) * cancelled.clip(max=1)  # Heavy terms that cancel can hide light ones.

        def share(excess: PerRow, bound: PerRow) -> PerRow:
            return (excess + rounding) / jnp.where(bound == 0, self.lightest, abs(bound))

        return jnp.maximum(share(self.lower - sums, self.lower), share(sums - self.upper, self.upper)).clip(
            0, _VAST
        )

    def part(self, kept: np.ndarray, place: np.ndarray) -> "Counts | None":
        """Keep the rows of some components, whose nodes get a new `place`. None if there are no such rows."""
        rows = kept[self.owners]
        entries = rows[self.rows] & (self.weights != 0)
        if not entries.any():
            return None
        assert self.given is not None
        return Counts(
            rows=(np.cumsum(rows, dtype=np.int32) - 1)[self.rows[entries]],
            nodes=place[self.nodes[entries]],
            labels=self.labels[entries],
            weights=self.weights[entries],
            owners=place[self.owners[rows]],
            lower=self.lower[rows],
            upper=self.upper[rows],
            lightest=self.lightest[rows],
            given=GivenNumbers(
                weights=self.given.weights[:, entries],
                lower=self.given.lower[:, rows],
                upper=self.given.upper[:, rows],
            ),
        )

    def broken(self, labels: Labels) -> Mask:
        """Mark the rows that a labelling breaks, or that each of several does."""
        assert self.given is not None
        counted = self.labels == at_nodes(labels.T, self.nodes).T
        shape = *labels.shape[:-1], len(self.lower)
        size = math.prod(shape)
        places = at_nodes(np.arange(size).reshape(shape).T, self.rows).T
        below, above = self.given.breaches(
            lambda weights: sum_by(places, weights * counted, size).reshape(shape)
        )
        return below | above
