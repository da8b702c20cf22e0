"""Rounds of ordered messages, until the bound of each component with loops meets its labelling or stalls.

Every component's gap is measured in its own unit, the median margin between a table's top two scores. Where
most margins are penalties that the best labellings do not pay, that unit is far too coarse. A good labelling
shows it, and the component is then measured by its other margins. Where most margins are near ties, the unit
is raised until the scores' precision can show a thousandth of it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.arrays import (
    Count,
    Flag,
    Labels,
    Mask,
    PerClique,
    Scalar,
    Tensor,
    as_array,
    finite,
    top_two_margins,
)
from dalcrf._data.segments import median_by, sum_by
from dalcrf._decoding.trws import Chunked, MessageHistory, lay_out_chunks
from dalcrf._decoding.wavefront import Diagonals, Wavefront, lay_out_wavefront
from dalcrf._forests.schedule import Schedule
from dalcrf._method.roundoff import epsilon
from dalcrf._planning.scores import Scores
from dalcrf._runtime.engine import Backend
from dalcrf._runtime.host import is_shown

SMALL = 2500
"""Up to this many cliques, it costs little to go far beyond the tolerance."""

ROUNDING = 256
"""A bound's allowance for its own rounding stays below so many ε of its size."""

_UNPAID = 0.01  # A unit is too coarse if the mean loss of a clique is less than this share of it.
_FINER = 0.1  # The next unit then comes from the margins below this share.
_FINEST = 3e4  # The least unit, in rounding errors of the mean loss that no labelling avoids.
_HUGE = 1e18  # A larger margin stands for -inf from the start.

Watch = Callable[[Count, Tensor], None]
"""Is shown the epochs so far, and the gap of each component."""

_MOST_MOMENTUM = 0.9
# While the gap keeps falling, rounds go on beyond the tolerance: in a small component until its labelling is
# proved best, and in a large one until the gap over the labelling's loss is this share of the tolerance.
_RELATIVE_AIM = 0.5
_FALL = 0.9  # The gap has fallen when it is this share of what it was.
_PATIENCE = 40  # Above the tolerance it has this many rounds to do so, or as many as were taken before.
_SCORES_PER_LOOK = 2e7  # The rounds between two labellings send about this many scores.
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 20
_FAR = 6  # With a gap of this many times its aim, a component takes twice as many,
_FEW_LABELS = 32  # unless it has more labels than these, beside which a labelling costs little.
_DELAY = 5  # The seconds after which a bar appears.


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
        rounding = xp.minimum(-ROUNDING * epsilon(bounds) * bound, _UNPAID * unit)
        return Gaps(
            bound=bound, gap=gap, unit=unit, tolerances=gap / unit / self._tolerance, proved=gap <= rounding
        )

    def _median_margin(self, below: Tensor) -> Tensor:
        usable = self.backend.xp.where(self._margins < below[self._owners], self._margins, np.inf)
        return median_by(self._owners, usable, len(below))


class Rounds(NamedTuple):
    """What the rounds of messages have found so far. From `unit` on, arrays have a row for each component.

    Attributes:
        labels: Each component's best labelling.
        bounds: Each node's share of its component's lowest bound.
        far: Whether some component is far from its aim.
        pending: Whether the component needs more rounds.
        since_restart: The rounds since its bound last rose, which ends the momentum.
        fell_to: Its gap when that last fell.
        fell_at: The rounds that had been taken by then.
    """

    labels: Labels
    bounds: PerClique
    epochs: Count
    far: Flag
    unit: Tensor
    pending: Mask
    since_restart: Tensor
    fell_to: Tensor
    fell_at: Tensor


def pass_in_order(
    rule: StoppingRule,
    order: Schedule | Diagonals | None,
    labels: Labels,
    bounds: PerClique,
    max_rounds: Count,
    watch: Watch,
) -> Rounds:
    """Improve the labellings and the bounds of the components with loops. A round counts as an epoch."""
    backend = rule.backend
    xp = backend.xp
    scores = rule.scores
    sizes = rule.sizes
    lay_out: Callable = lay_out_wavefront if isinstance(order, Diagonals) else lay_out_chunks
    passes, history = backend.call(lay_out, order, scores)
    num_labels = scores.nodes.shape[1]
    usual = np.int32(
        np.clip(_SCORES_PER_LOOK // (len(scores.ends) * num_labels), _FEWEST_ROUNDS, _MOST_ROUNDS)
    )
    longer = min(2 * usual, _MOST_ROUNDS) if num_labels <= _FEW_LABELS else usual

    def look(carry: tuple[Rounds, MessageHistory]) -> tuple[Rounds, MessageHistory]:
        old, history = carry
        rounds = xp.minimum(xp.where(old.far, longer, usual), max_rounds - old.epochs).astype(np.int32)
        epochs = old.epochs + rounds
        history, *proposal = backend.update(
            _advance, history, passes, old.since_restart[rule.components], rounds
        )
        bounds, labels = map(as_array, proposal)

        # The pending components keep a lower bound, and the regions of the labelling that gain.
        rise = rule.total(bounds - old.bounds)
        bounds = xp.where((old.pending & (rise < 0))[rule.components], bounds, old.bounds)
        labels = scores.spliced(old.labels, xp.where(old.pending[rule.components], labels, old.labels))
        gaps = rule.measure(labels, bounds, old.unit, old.pending)
        watch(epochs, gaps.gap)

        fell = gaps.gap < _FALL * old.fell_to
        fell_at = xp.where(fell, epochs, old.fell_at)
        patience = xp.where(gaps.tolerances > sizes, xp.maximum(fell_at, _PATIENCE), 3 * usual)
        aim = xp.where(sizes > SMALL, xp.clip(-_RELATIVE_AIM * gaps.bound / gaps.unit, sizes**0.5, sizes), 0)
        has_time = (epochs - fell_at < patience) & (epochs < max_rounds)
        pending = old.pending & (gaps.tolerances > aim) & ~gaps.proved & has_time
        new = Rounds(
            labels=labels,
            bounds=bounds,
            epochs=epochs,
            far=(pending & (gaps.tolerances > _FAR * aim)).any(),
            unit=gaps.unit,
            pending=pending,
            since_restart=xp.where(rise > 0, 0, old.since_restart + rounds.astype(sizes.dtype)),
            fell_to=xp.where(fell, gaps.gap, old.fell_to),
            fell_at=fell_at,
        )
        return backend.freeze(~old.pending.any(), old, new), history

    zeros = xp.zeros_like(sizes)
    start = Rounds(
        labels=labels,
        bounds=bounds,
        epochs=np.int32(0),
        far=np.False_,
        unit=rule.first_unit(),
        pending=(sizes > 0) & (max_rounds > 0),
        since_restart=zeros,
        fell_to=zeros + np.inf,
        fell_at=zeros.astype(np.int32),
    )
    return backend.repeat(lambda carry: carry[0].pending.any(), look, (start, history))[0]


def _advance(
    history: MessageHistory, passes: Chunked | Wavefront, since_restart: PerClique, rounds: Count
) -> tuple[MessageHistory, PerClique, Labels]:
    """Take some rounds, `since_restart` into a run of momentum. Return the bound's shares and labels too."""
    restarted = passes.spread(since_restart)

    def turn(index: Count, carry: tuple[MessageHistory, PerClique]) -> tuple[MessageHistory, PerClique]:
        taken = restarted + index.astype(restarted.dtype)
        return passes.round(carry[0], jnp.minimum(taken / (taken + 3), _MOST_MOMENTUM))

    history, bounds = lax.fori_loop(np.int32(0), rounds, turn, (history, jnp.zeros_like(restarted)))
    return history, finite(passes.collect(bounds)) * (1 - 4 * epsilon(bounds)), passes.labels(history)


@contextlib.contextmanager
def decoding_bar(wanted: bool | None) -> Iterator[Watch]:
    """Give a function that shows the rounds. By default a bar appears as that of a fit does, but late."""
    if not is_shown(wanted):
        yield _show_nothing
        return
    from tqdm import tqdm

    with tqdm(bar_format="decode: epoch {n} [{elapsed}{postfix}]", delay=0 if wanted else _DELAY) as bar:

        def show(epochs: Count, gaps: Tensor) -> None:
            bar.set_postfix_str(f"gap {gaps.sum(dtype=float):.4g}", refresh=False)
            bar.update(int(epochs) - bar.n)

        yield show


def _show_nothing(epochs: Count, gaps: Tensor) -> None:
    """Stand in for a bar. It is one object, so that traced calls share a program."""
