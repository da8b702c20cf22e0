"""Decoding with loops by ordered messages, until each component's bound meets its labelling or stalls."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dalcrf._data.shapes import Count, Mask, Tensor, as_array
from dalcrf._decoding.incumbent import SMALL, Incumbents, StoppingRule
from dalcrf._decoding.trws import Chunked, MessageHistory, Passes, advance
from dalcrf._decoding.wavefront import Diagonals, Wavefront
from dalcrf._forests.schedule import Schedule
from dalcrf._planning.scores import Scores

Watch = Callable[[Incumbents], None]

# While the gap keeps falling, rounds go on beyond the tolerance: in a small component until its labelling is
# proved best, and in a large one until the gap over the labelling's loss is this share of it.
_RELATIVE_AIM = 0.5
_FALL = 0.9  # The gap has fallen when it is this share of what it was.
_PATIENCE = 40  # Above the tolerance it has this many rounds to do so, or as many as were taken before.
_SCORES_PER_LOOK = 2e7  # The rounds between two labellings send about this many scores.
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 20
_FAR = 6  # With a gap of this many times its aim, a component takes twice as many,
_FEW_LABELS = 32  # unless it has more labels than these, beside which a labelling costs little.


class _Progress(NamedTuple):
    """For each component.

    Attributes:
        pending: Whether it needs more rounds.
        since_restart: The rounds since its bound last rose, which ends the momentum.
        mark: Its gap when that last fell.
        marked: The rounds that had been taken by then.
        far: Whether the end is far off.
    """

    pending: Mask
    since_restart: Tensor
    mark: Tensor
    marked: Tensor
    far: Mask


def pass_in_order(
    rule: StoppingRule,
    scores: Scores,
    order: Schedule | Diagonals,
    found: Incumbents,
    max_rounds: Count,
    watch: Watch,
) -> Incumbents:
    """Improve the labellings and the bounds of the components with loops. A round counts as an epoch."""
    backend = rule.backend
    xp = rule.backend.xp
    sizes = rule.sizes
    passes, history = backend.call(_lay_out, order, scores)
    size = len(scores.ends) * scores.nodes.shape[1]
    between = np.int32(np.clip(_SCORES_PER_LOOK // size, _FEWEST_ROUNDS, _MOST_ROUNDS))
    longer = min(2 * between, _MOST_ROUNDS) if scores.nodes.shape[1] <= _FEW_LABELS else between

    def look(
        carry: tuple[_Progress, Incumbents, MessageHistory, Count],
    ) -> tuple[_Progress, Incumbents, MessageHistory, Count]:
        (pending, since_restart, mark, marked, far), found, history, taken = carry
        rounds = xp.minimum(xp.where(far.any(), longer, between), max_rounds - taken).astype(np.int32)
        history, bounds, labels = backend.update(
            advance, history, passes, since_restart[rule.components], rounds
        )
        bounds = as_array(bounds)
        labels = as_array(labels)
        taken = taken + rounds
        since_restart = xp.where(
            rule.total(bounds - found.bounds) > 0, 0, since_restart + rounds.astype(sizes.dtype)
        )

        found = rule.better(pending, found, labels, bounds)
        found = rule.refined(found._replace(epochs=taken), pending, found.scores)
        watch(found)
        gap = rule.total(found.bounds - found.scores)
        gaps = rule.in_tolerances(gap, found)
        fell = gap < _FALL * mark
        mark = xp.where(fell, gap, mark)
        marked = xp.where(fell, taken, marked)
        patience = xp.where(gaps > sizes, xp.maximum(marked, _PATIENCE), 3 * between)
        loss = -rule.total(found.bounds) / found.unit
        aim = xp.where(sizes > SMALL, xp.clip(_RELATIVE_AIM * loss, sizes**0.5, sizes), 0)
        pending = pending & (gaps > aim) & ~rule.proved(found)
        pending = pending & (taken - marked < patience) & (taken < max_rounds)
        new = _Progress(pending, since_restart, mark, marked, pending & (gaps > _FAR * aim)), found
        return *backend.freeze(~carry[0].pending.any(), carry[:2], new), history, taken

    zeros = xp.zeros_like(sizes)
    progress = _Progress(
        (sizes > 0) & (max_rounds > 0), zeros, zeros + np.inf, zeros.astype(np.int32), zeros > 0
    )
    start = progress, found, history, np.int32(0)
    return backend.repeat(lambda carry: carry[0].pending.any(), look, start)[1]


def _lay_out(order: Schedule | Diagonals, scores: Scores) -> tuple[Passes, MessageHistory]:
    passes = Wavefront.of(order, scores) if isinstance(order, Diagonals) else Chunked.of(order, scores)
    return passes, passes.start()
