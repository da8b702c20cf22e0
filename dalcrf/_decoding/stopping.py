"""Measures the gap between the labelling and the bound of each component with loops.

Every component is measured in its own unit, the median margin between a table's top two scores. Where
most margins are penalties that the best labellings do not pay, that unit is far too coarse. A good labelling
shows it, and the component is then measured by its other margins. Where most margins are near ties, the unit
is raised until the scores' precision can show a thousandth of it.
"""

from typing import NamedTuple

import numpy as np

from dalcrf._data.scores import top_two_margins
from dalcrf._data.segments import median_by, sum_by
from dalcrf._data.shapes import Labels, Mask, PerClique, Scalar, Tensor
from dalcrf._method.roundoff import epsilon
from dalcrf._planning.scores import Scores
from dalcrf._runtime.backends import Backend

SMALL = 2500
"""Up to this many cliques, it costs little to go far beyond the tolerance."""

_ROUNDING = 256  # A bound's allowance for its own rounding stays below so many ε of its size.
_UNPAID = 0.01  # A unit is too coarse if the mean loss of a clique is less than this share of it.
_FINER = 0.1  # The next unit then comes from the margins below this share.
_FINEST = 3e4  # The least unit, in rounding errors of the mean loss that no labelling avoids.
_HUGE = 1e18  # A larger margin stands for -inf from the start.


class Gaps(NamedTuple):
    """How each component's labelling compares with its bound.

    Attributes:
        gap: The bound less the labelling's score. The relaxation's value lies between the two.
        tolerances: The gap over what the tolerance allows one clique.
        proved: Whether the gap is no more than the bound's rounding.
    """

    bound: Tensor
    gap: Tensor
    unit: Tensor
    tolerances: Tensor
    proved: Mask


class StoppingRule:
    """Sums shares over components, and measures their gaps. There is room for a component for each node.

    Attributes:
        components: The number of each node's component.
        sizes: The number of cliques in each component, or 0 unless it has a loop.
    """

    def __init__(
        self, backend: Backend, scores: Scores, components: Labels, looped: Mask, tolerance: Scalar
    ) -> None:
        self.backend = backend
        self.scores = scores
        self.components = components
        self._tolerance = tolerance
        xp = backend.xp
        firsts = scores.ends[:, 0]
        counted = xp.concatenate([looped, scores.live & looped[firsts]])
        on_edges = xp.broadcast_to(scores.pairs.top_two_margins(), firsts.shape)
        self._margins = xp.where(counted, xp.concatenate([top_two_margins(scores.nodes.T), on_edges]), np.inf)
        self._owners = xp.concatenate([components, components[firsts]])
        # The nodes of trees go to a bin past the end, which is dropped.
        self._bins = xp.where(looped, components, len(looped)).astype(int)
        self.sizes = sum_by(self._owners, counted.astype(np.int32), len(looped)).astype(scores.nodes.dtype)

    def total(self, shares: PerClique) -> Tensor:
        """Sum the nodes' shares over each component."""
        return sum_by(self._bins, shares, len(shares))

    def first_unit(self) -> Tensor:
        """Return the unit of each component before any labelling is known."""
        xp = self.backend.xp
        unit = self._median_margin(xp.full_like(self.sizes, _HUGE))
        return xp.where(unit < np.inf, unit, 1)

    @np.errstate(over="ignore")
    def measure(self, labels: Labels, bounds: PerClique, unit: Tensor, wanted: Mask) -> Gaps:
        """Measure the gaps. A wanted component's unit changes if it proves too coarse, or too fine."""
        xp = self.backend.xp
        scores = self.scores.by_node(labels)
        bound = self.total(bounds)
        gap = self.total(bounds - scores)
        cliques = xp.maximum(self.sizes, 1)
        loss = -self.total(scores) / cliques
        least_loss = -bound / cliques

        def refine(carry: tuple[Mask, Tensor]) -> tuple[Mask, Tensor]:
            too_coarse, old = carry
            finer = self._median_margin(_FINER * old)
            new = xp.where(too_coarse & (finer < np.inf), xp.maximum(finer, least_loss), old)
            return (new < old) & (loss < _UNPAID * new), new

        too_coarse = wanted & (loss < _UNPAID * unit)
        _, unit = self.backend.repeat(lambda carry: carry[0].any(), refine, (too_coarse, unit))
        unit = xp.maximum(unit, xp.where(wanted, _FINEST * epsilon(bounds) * least_loss, 0))
        rounding = xp.minimum(-_ROUNDING * epsilon(bounds) * bound, _UNPAID * unit)
        return Gaps(
            bound=bound, gap=gap, unit=unit, tolerances=gap / unit / self._tolerance, proved=gap <= rounding
        )

    def _median_margin(self, below: Tensor) -> Tensor:
        usable = self.backend.xp.where(self._margins < below[self._owners], self._margins, np.inf)
        return median_by(self._owners, usable, len(below))
