"""A search near a labelling, in the components where it is not known to be the best."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.segments import median_by
from dalcrf._data.shapes import Count, Labels, Mask, Seed, as_array, pad_rows, surely
from dalcrf._decoding.moves import move_nodes, spliced
from dalcrf._kernels.platforms import scramble
from dalcrf._planning.scores import Scores
from dalcrf._planning.task import buckets
from dalcrf._runtime.engine import Backend

_WORK, _ROUNDS = 4e7, 20_000  # Annealing reads at most this many scores, in this many rounds.
_FEWEST, _MOST, _LENGTH = 8, 64, 250  # It spreads them over so many attempts, of this length if it can.
_HEAT = 0.5  # Its first temperature, in units of what a typical node would lose by changing.
_PENALTY = 100  # A loss of this many times the component's scale is a constraint, and sets no temperature.
_BARRIERS = 10, 1000  # What a forbidden pair costs in that scale, in one attempt and in the next.


def anneal(
    backend: Backend,
    scores: Scores,
    components: Labels,
    scale: Labels,
    wanted: Mask,
    labels: Labels,
    seed: Seed,
) -> Labels:
    """Improve the labels of the `wanted` nodes, which are whole components. `scale` is each node's."""
    xp = backend.xp
    scores = scores.replace(live=scores.live & wanted[scores.ends[:, 0]])
    nodes = backend.positions(wanted)
    edges = backend.positions(scores.live)
    rounds = int(min(_WORK / max((len(nodes) + len(edges)) * scores.nodes.shape[1], 1), _ROUNDS))
    if rounds < 10 * _FEWEST or surely(~wanted.any()):
        return labels
    sizes = buckets(len(nodes), len(edges)) if backend.bucketed else [len(nodes), len(edges)]
    # A component takes the number of one of its nodes.
    own = (
        pad_rows(x, sizes[0])
        for x in (xp.searchsorted(nodes, components[nodes]), scale[nodes], labels[nodes])
    )
    attempts = min(max(rounds // _LENGTH, _FEWEST), _MOST)
    counts = (attempts * wanted.any()).astype(np.int32), np.int32(rounds // attempts)
    found = as_array(backend.call(_attempts, scores.part(nodes, edges).padded(*sizes), *own, *counts, seed))
    return xp.where(
        wanted, found[xp.searchsorted(nodes, np.arange(len(labels))).clip(0, len(nodes) - 1)], labels
    )


def _attempts(
    scores: Scores,
    components: Labels,
    scale: Labels,
    labels: Labels,
    attempts: Count,
    rounds: Count,
    seed: Seed,
) -> Labels:
    """Heat the labels several times, enough to shake a typical node loose. Keep what gains."""
    local = scores.given(labels, _BARRIERS[0] * scale)
    count = len(labels)
    losses = local.max(1, keepdims=True) - local
    grip = losses.min(1, where=(losses > 0) & (losses < _PENALTY * scale[:, None]), initial=jnp.inf)
    heat = _HEAT * jnp.nan_to_num(median_by(components, grip, count), posinf=0)[components, None]

    def attempt(index: Count, best: Labels) -> Labels:
        penalty = jnp.where(index % 2, *_BARRIERS[::-1]) * scale
        found = move_nodes(scores, best, heat, penalty, rounds, scramble(seed[1] + index.astype(np.uint32)))
        return spliced(scores, best, found)

    return lax.fori_loop(np.int32(0), attempts, attempt, labels)
