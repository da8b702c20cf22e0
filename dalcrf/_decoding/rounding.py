"""From a point of the relaxation to a good labelling: round it, then search nearby.

Every round changes a set of nodes of which no two are neighbours, so they can all move at once.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import namespace
from dalcrf._data.segments import components, sum_by
from dalcrf._data.shapes import (
    Count,
    Flag,
    Labels,
    Mask,
    Tensor,
)
from dalcrf._kernels.blocks import scramble
from dalcrf._kernels.scores import finite
from dalcrf._method.scores import Scores

_MAX_POLISH = 200


def spliced(scores: Scores, old: Labels, new: Labels) -> Labels:
    """Take the new labels in each connected region where they differ from the old and score more."""
    if namespace(scores, old, new) is not np:
        return _spliced(scores, old, new)
    # Late in a search few labels differ, and the rest of the graph need not be read.
    involved, labels = old != new, old.copy()
    edges = np.flatnonzero(
        (involved.take(scores.ends[:, 0]) | involved.take(scores.ends[:, 1])) & scores.live
    )
    involved[scores.ends[edges]] = True
    nodes = np.flatnonzero(involved)
    labels[nodes] = _spliced(scores.part(nodes, edges), old[nodes], new[nodes])
    return labels


def _spliced(scores: Scores, old: Labels, new: Labels) -> Labels:
    xp, inside = namespace(scores, old, new), (old != new)[scores.ends]
    region = components(scores.ends, scores.live & inside.all(1), len(old))
    on_nodes, on_edges = (
        finite(a) - finite(b) for a, b in zip(scores.terms(new), scores.terms(old), strict=True)
    )
    owners = region[xp.where(inside[:, 0], *scores.ends.T)]
    gains = sum_by(region, on_nodes, len(old)) + sum_by(owners, on_edges, len(old))
    return xp.where(gains[region] > 0, new, old)


def round_labels(scores: Scores, multipliers: Array, preference: Array, seed: Array) -> Array:
    """Label node after node, given the neighbours already set. The multipliers speak for the others."""

    def settle(carry: tuple[Labels, Mask, Array]) -> tuple[Labels, Mask, Array]:
        labels, settled, turn = carry
        chosen = scores.leaders(~settled, turn)
        best = (scores.given(labels, settled, multipliers) + preference).argmax(1).astype(jnp.int32)
        return jnp.where(chosen, best, labels), settled | chosen, turn + 1

    start = jnp.zeros(len(scores.nodes), jnp.int32), jnp.zeros(len(scores.nodes), bool), seed
    return lax.while_loop(lambda carry: ~carry[1].all(), settle, start)[0]


def search(scores: Scores, labels: Array, temperature: Tensor, rounds: Count, seed: Array) -> Array:
    """Anneal for `rounds` rounds from `temperature` down to 0, then move nodes while any one gains."""
    everyone = jnp.ones(len(labels), bool)
    entries = jnp.arange(scores.nodes.size, dtype=jnp.uint32).reshape(scores.nodes.shape)

    def move(carry: tuple[Labels, Count, Flag]) -> tuple[Labels, Count, Flag]:
        labels, turn, _ = carry
        heat = temperature * jnp.maximum(rounds - turn, 0) / jnp.maximum(rounds, 1)
        salt = seed + turn.astype(jnp.uint32)
        uniform = ((scramble(entries ^ scramble(~salt)) >> 9).astype(scores.nodes.dtype) + 0.5) / 2**23
        local = scores.given(labels, everyone) - heat * jnp.log(-jnp.log(uniform))
        wanting = local.max(1) > jnp.take_along_axis(local, labels[:, None], 1)[:, 0]
        moved = jnp.where(scores.leaders(wanting, salt), local.argmax(1).astype(jnp.int32), labels)
        return moved, turn + 1, (turn < rounds) | (wanting.any() & (turn < rounds + _MAX_POLISH))

    return lax.while_loop(lambda carry: carry[2], move, (labels, jnp.int32(0), True))[0]
