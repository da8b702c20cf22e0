"""A start for `infer` on a grid with Potts scores and `Gini`: multipliers that are nearly the best.

The upper bound is smooth in the multipliers, so gradient steps with momentum lower it. One or two rounds
match an epoch of IDAL, but a round stores no edge table and looks nothing up. The multipliers absorb each
edge's threshold, so its table is just the positive part of its scores less the multipliers. Nothing rests on
the result: `infer` certifies it, and goes on from it where it falls short.

Scores are in units of 2γ. A pixel holds the multipliers at its ends of four edges: right, down, left, up.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from dalcrf._data.arrays import as_array, namespace
from dalcrf._data.shapes import Count, EndRows, Flag, PerClique, Scalar, Tensor
from dalcrf._kernels.blocks import bucket
from dalcrf._kernels.fusion import in_big_loop, materialised, unfused
from dalcrf._kernels.scores import finite
from dalcrf._kernels.simplex import above_threshold
from dalcrf._kernels.sweeps import put, take
from dalcrf._kernels.tables import largest, positive, sums
from dalcrf._runtime.backends import Backend

Row = Float[Tensor, "4 labels width"]

_MOMENTUM, _MOST_ROUNDS = 0.9, 400
_AHEAD = 0.15  # Gradients are taken this share of the last move ahead, which damps quick oscillations.
_STEP = 2.8  # Over the curvature. From 2.92 it would be unstable.
_REPAIR = 0.72  # About what the repair costs for each unit of a step, as a share of the pair's score.
_SQUARE = 10.0  # And what it costs in entropy, for the square of a step.
_RIGHT, _DOWN, _LEFT, _UP = range(4)


class _Descent(NamedTuple):
    """The multipliers, [height, 4, labels, width], and their last moves."""

    multipliers: Tensor
    moves: Tensor


_Carry = tuple[_Descent, Scalar, Count]


def grid_multipliers(
    backend: Backend,
    logs: Float[Tensor, "height width labels"],
    weight: PerClique,
    strength: Scalar,
    tolerance: Scalar,
    max_rounds: Count,
) -> EndRows:
    """Descend until the gap should meet the tolerance. Edges are in the order of `grid_edges`."""
    xp, (height, width, labels) = namespace(logs, weight, strength), logs.shape
    scores = finite((logs - logs.max(2, keepdims=True)) / (2 * strength)).swapaxes(1, 2)
    weights = _around_pixels(weight / (2 * strength), height, width)
    if backend.bucketed:  # Spare rows are never visited, but spare columns are, so those come in finer steps.
        widths = [(0, bucket(height) - height), (0, 0), (0, bucket(32 * width) // 32 - width)]
        scores, weights = xp.pad(scores, widths), xp.pad(weights, widths, constant_values=-1)
    allowed = 1.5 * tolerance * height * width  # In these units γ is ½, and a pixel has three cliques.
    found = as_array(backend.call(_descend, scores, weights, np.int32(height), allowed, max_rounds))
    right, down, left, up = 2 * strength * found[:height, ..., :width].transpose(1, 0, 3, 2)
    xp = namespace(right)
    ends = xp.stack([right[:, :-1], left[:, 1:]], 2), xp.stack([down[:-1], up[1:]], 2)
    return xp.concatenate([part.reshape(-1, 2, labels) for part in ends])


def _around_pixels(weight: PerClique, height: int, width: int) -> Float[Tensor, "height 4 width"]:
    """Give each pixel the weights of its edges, and -1 where it has none."""
    xp = namespace(weight)
    across, down = xp.split(weight, [height * (width - 1)])
    across = xp.pad(across.reshape(height, -1), [(0, 0), (1, 1)], constant_values=-1)
    down = xp.pad(down.reshape(-1, width), [(1, 1), (0, 0)], constant_values=-1)
    return xp.stack([across[:, 1:], down[1:], across[:, :-1], down[:-1]], 1)


def _descend(scores: Tensor, weights: Tensor, height: Count, allowed: Scalar, max_rounds: Count) -> Tensor:
    def descend(carry: _Carry) -> _Carry:
        state, _, rounds = carry
        momentum = jnp.minimum(rounds / (rounds + 3), _MOMENTUM).astype(scores.dtype)
        return *_round(state, scores, weights, height, momentum), rounds + 1

    def unmet(carry: _Carry) -> Flag:
        return (carry[1] > allowed) & (carry[2] < jnp.minimum(max_rounds, _MOST_ROUNDS))

    halves = positive(weights)[:, :, None].repeat(scores.shape[1], 2) / 2
    start = _Descent(halves, 0 * halves), jnp.full((), jnp.inf, scores.dtype), jnp.int32(0)
    return lax.while_loop(unmet, descend, start)[0].multipliers


def _round(
    state: _Descent, scores: Tensor, weights: Tensor, height: Count, momentum: Scalar
) -> tuple[_Descent, Scalar]:
    """Step on all multipliers at once, though a row at a time to stay in the cache. Also estimate the gap."""

    def read(state: _Descent, row: Count) -> tuple[_Descent, Tensor]:
        return take(state, row), take(state.multipliers, row + 1)[_UP]

    def turn(row: Count, carry: tuple) -> tuple:
        (state, ((own, moves), below), above, gaps), row = carry, in_big_loop(row)
        opposite = jnp.stack([jnp.roll(own[_LEFT], -1, 1), below, jnp.roll(own[_RIGHT], 1, 1), above])
        weight = take(weights, row)[:, None]
        steps = _steps(take(scores, row), weight, own, unfused(opposite))
        new = momentum * moves + steps
        # Reading the next row before this write would make XLA copy all multipliers every turn.
        state = put(state, row, _Descent(own + new + _AHEAD * (new - moves), new))
        (costs,) = sums((abs(steps) * (_REPAIR * weight + _SQUARE * abs(steps)),), 1)
        return state, read(state, row + 1), own[_DOWN], gaps + costs

    start = state, read(state, jnp.int32(0)), jnp.zeros_like(scores[0]), jnp.zeros_like(weights[0])
    state, _, _, gaps = lax.fori_loop(np.int32(0), height, turn, start)
    return state, gaps.sum()


def _steps(scores: Tensor, weights: Tensor, multipliers: Row, opposite: Row) -> Row:
    """Return the excess of each row of a table over its node's entry, divided by the curvature."""
    adjusted: Tensor = sum(multipliers, scores)
    adjusted = materialised(adjusted - largest(adjusted))
    nodes = positive(above_threshold(adjusted, adjusted > -0.5))

    # The loop takes the diagonal without its weight, and the first terms put that right.
    plain = -multipliers - opposite
    marginals, entries = positive(plain + weights) - positive(plain), (plain <= 0).astype(plain.dtype)
    for other in jnp.split(opposite, len(scores), 1):
        marginals, entries = marginals + positive(-multipliers - other), entries + (-multipliers > other)
    return materialised(jnp.where(weights < 0, 0, _STEP * (marginals - nodes) / (4 + 2 * entries)))
