"""The best labelling and the lowest bound so far in each component with loops, and when they will do.

Every component is measured in its own unit, the median margin between a table's top two scores. Where
most margins are penalties that the best labellings do not pay, that unit is far too coarse. A good labelling
shows it, and the component is then measured by its other margins. Where most margins are near ties, the unit
is raised until the scores' precision can show a thousandth of it.
"""

from typing import NamedTuple

import numpy as np

from dalcrf._data.segments import median_by, sum_by
from dalcrf._data.shapes import FORBIDDEN, Count, Labels, Mask, PerClique, Scalar, Tensor, top_two_margins
from dalcrf._decoding.moves import spliced
from dalcrf._method.roundoff import epsilon
from dalcrf._planning.scores import Scores
from dalcrf._runtime.engine import Backend

SMALL = 2500
"""Up to this many cliques, it costs little to go far beyond the tolerance."""

_ROUNDING = 256  # A bound's allowance for its own rounding stays below so many ε of its size.
_UNPAID = 0.01  # A unit is too coarse if the mean loss of a clique is less than this share of it.
_FINER = 0.1  # The next one then comes from the margins below this share.
_FINEST = 3e4  # The least unit, in rounding errors of the mean loss that no labelling avoids.
_HUGE = 1e18  # A larger margin stands for -inf from the start.


class Incumbents(NamedTuple):
    """Each component's best labelling and lowest bound. `Scores.by_node` describes the two sums.

    Attributes:
        unit: For each component.
    """

    labels: Labels
    scores: PerClique
    bounds: PerClique
    unit: Tensor
    epochs: Count


class Verdict(NamedTuple):
    """What holds for each node's component.

    Attributes:
        close: Its gap meets the tolerance.
        proved: Its gap is only rounding.
        unsettled: It is worth an exact solve.
        open: It is worth a search.
    """

    close: Mask
    proved: Mask
    unsettled: Mask
    open: Mask


class StoppingRule:
    """Sums up and judges what was found. Arrays over components are as long as those over nodes.

    Attributes:
        sizes: The cliques of each component, or 0 unless it has a loop.
    """

    def __init__(
        self, backend: Backend, scores: Scores, components: Labels, looped: Mask, tolerance: Scalar
    ) -> None:
        self.backend = backend
        self.components = components
        self.looped = looped
        self.tolerance = tolerance
        xp = backend.xp
        firsts = scores.ends[:, 0]
        self.scores = scores
        counted = xp.concatenate([looped, scores.live & looped[firsts]])
        on_edges = xp.broadcast_to(scores.pairs.top_two_margins(), firsts.shape)
        self.margins = xp.where(counted, xp.concatenate([top_two_margins(scores.nodes.T), on_edges]), np.inf)
        # The nodes of trees go to a bin past the end, which is dropped.
        self._bins = xp.where(looped, components, len(looped)).astype(int)
        self.owners = xp.concatenate([components, components[firsts]])
        self.sizes = sum_by(self.owners, counted.astype(np.int32), len(looped)).astype(scores.nodes.dtype)

    def start(self, labels: Labels, scores: PerClique) -> Incumbents:
        """Begin with a labelling of lowered scores, whose bound is 0."""
        xp = self.backend.xp
        unit = self._typical_margin(self.backend.xp.full_like(self.sizes, _HUGE))
        unit = xp.where(unit < np.inf, unit, 1)
        zeros = xp.zeros_like(scores)
        return Incumbents(labels, scores, zeros, unit, np.int32(0))

    def total(self, shares: PerClique) -> Tensor:
        """Sum over each component."""
        return sum_by(self._bins, shares, len(self.looped))

    def better(self, wanted: Mask, found: Incumbents, labels: Labels, bounds: PerClique) -> Incumbents:
        """In the wanted components, take what gains of a new labelling, and a new bound if it is lower."""
        xp = self.backend.xp
        labels = xp.where(wanted[self.components], labels, found.labels)
        labels = spliced(self.scores, found.labels, labels)
        lower = (wanted & (self.total(bounds - found.bounds) < 0))[self.components]
        bounds = xp.where(lower, bounds, found.bounds)
        return found._replace(labels=labels, scores=self.scores.by_node(labels), bounds=bounds)

    def gaps(self, found: Incumbents) -> Tensor:
        """Return how far each bound lies above its labelling, in units of the tolerance for one clique.

        The relaxation's value lies between the two. So a gap of at most `sizes` meets the tolerance.
        """
        return self.in_tolerances(self.total(found.bounds - found.scores), found)

    @np.errstate(over="ignore")
    def in_tolerances(self, totals: Tensor, found: Incumbents) -> Tensor:
        """Measure a score of each component as `gaps` does."""
        return totals / found.unit / self.tolerance

    def proved(self, found: Incumbents) -> Mask:
        """Mark the components whose gap is no more than the bound's rounding."""
        rounding = -_ROUNDING * epsilon(found.bounds) * self.total(found.bounds)
        return self.total(found.bounds - found.scores) <= self.backend.xp.minimum(
            rounding, _UNPAID * found.unit
        )

    def judge(self, found: Incumbents, labels: Labels, bounds: PerClique) -> Verdict:
        """Judge other labels and bounds, in the units that messages found."""
        found = found._replace(labels=labels, scores=self.scores.by_node(labels), bounds=bounds)
        found = self.refined(found, self.sizes > 0, found.scores)
        gaps = self.gaps(found)
        proved = self.proved(found)
        small = self.sizes <= SMALL
        close = (gaps <= self.sizes) | proved
        left = ~proved & (self.total(bounds) > FORBIDDEN / 1e6)
        # A bound's own error grows with the size.
        marks = close, proved, left & (small | ~close), left & (~close | (small & (gaps > self.sizes**0.5)))
        return Verdict(*(own[self.components] for own in marks))

    def refined(self, found: Incumbents, wanted: Mask, shares: PerClique) -> Incumbents:
        """Change the units of the wanted components where these shares show them too coarse, or too fine."""
        xp = self.backend.xp
        cliques = self.backend.xp.maximum(self.sizes, 1)
        loss = -self.total(shares) / cliques
        least = -self.total(found.bounds) / cliques

        def refine(carry: tuple[Mask, Tensor]) -> tuple[Mask, Tensor]:
            finer = self._typical_margin(_FINER * carry[1])
            coarse = carry[0] & (finer < np.inf)
            unit = xp.where(coarse, xp.maximum(finer, least), carry[1])
            return coarse & (loss < _UNPAID * unit) & (unit < carry[1]), unit

        start = wanted & (loss < _UNPAID * found.unit), found.unit
        unit = self.backend.repeat(lambda carry: carry[0].any(), refine, start)[1]
        return found._replace(unit=xp.maximum(unit, xp.where(wanted, _FINEST * epsilon(least) * least, 0)))

    def _typical_margin(self, below: Tensor) -> Tensor:
        usable = self.backend.xp.where(self.margins < below[self.owners], self.margins, np.inf)
        return median_by(self.owners, usable, len(below))
