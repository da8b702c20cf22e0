"""Local moves: of single nodes, and of the regions in which two labellings differ.

Every round changes a set of nodes of which no two are neighbours, so they can all move at once.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.segments import components, sum_by
from dalcrf._data.shapes import Count, Flag, Labels, Tensor, finite, namespace
from dalcrf._kernels.platforms import scramble
from dalcrf._planning.scores import Scores

_MAX_POLISH = 200


def spliced(scores: Scores, old: Labels, new: Labels) -> Labels:
    """Take the new labels in each connected region where they differ from the old and score more."""
    if namespace(scores, old, new) is not np:
        return _spliced(scores, old, new)
    # Late in a search few labels differ, and the rest of the graph need not be read.
    involved = old != new
    labels = old.copy()
    edges = np.flatnonzero(
        (involved.take(scores.ends[:, 0]) | involved.take(scores.ends[:, 1])) & scores.live
    )
    involved[scores.ends[edges]] = True
    nodes = np.flatnonzero(involved)
    labels[nodes] = _spliced(scores.part(nodes, edges), old[nodes], new[nodes])
    return labels


def _spliced(scores: Scores, old: Labels, new: Labels) -> Labels:
    xp = namespace(scores, old, new)
    inside = (old != new)[scores.ends]
    region = components(scores.ends, scores.live & inside.all(1), len(old))
    on_nodes, on_edges = (
        finite(a) - finite(b) for a, b in zip(scores.terms(new), scores.terms(old), strict=True)
    )
    owners = region[xp.where(inside[:, 0], *scores.ends.T)]
    gains = sum_by(region, on_nodes, len(old)) + sum_by(owners, on_edges, len(old))
    return xp.where(gains[region] > 0, new, old)


def move_nodes(
    scores: Scores, labels: Array, temperature: Tensor, penalty: Tensor, rounds: Count, seed: Array
) -> Array:
    """Anneal for `rounds` rounds from `temperature` down to 0, then move nodes while any one gains."""
    entries = jnp.arange(scores.nodes.size, dtype=jnp.uint32).reshape(scores.nodes.shape)

    def move(carry: tuple[Labels, Count, Flag]) -> tuple[Labels, Count, Flag]:
        labels, turn, _ = carry
        heat = temperature * jnp.maximum(rounds - turn, 0) / jnp.maximum(rounds, 1)
        salt = seed + turn.astype(jnp.uint32)
        uniform = ((scramble(entries ^ scramble(~salt)) >> 9).astype(scores.nodes.dtype) + 0.5) / 2**23
        local = scores.given(labels, penalty) - heat * jnp.log(-jnp.log(uniform))
        wanting = local.max(1) > jnp.take_along_axis(local, labels[:, None], 1)[:, 0]
        moved = jnp.where(scores.leaders(wanting, salt), local.argmax(1).astype(jnp.int32), labels)
        return moved, turn + 1, (turn < rounds) | (wanting.any() & (turn < rounds + _MAX_POLISH))

    return lax.while_loop(lambda carry: carry[2], move, (labels, jnp.int32(0), True))[0]
