"""Projection onto the probability simplex, without sorting."""

import jax.numpy as jnp
from jax import Array, lax

from dalcrf._maths.tables import largest, totals


def threshold(points: Array, guess: Array) -> Array:
    """Find for each table the τ at which max(points - τ, 0) sums to 1.

    This is Michelot's iteration. Any non-empty set of entries gives a τ that is too low or exact, and the
    entries above that τ give a better one.

    Args:
        points: Tables with the clique axis last.
        guess: The entries expected to stay positive, at least one per table. A right guess takes two passes.
    """

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        level, count, _ = state
        better, remaining = _level(points, points > level)
        # τ never falls, so rounding cannot make the support cycle.
        return jnp.fmax(level, better), remaining, (remaining != count) & (better > level)

    level, _ = _level(points, guess)
    start = level, jnp.zeros_like(level), level == level
    return lax.while_loop(lambda state: state[2].any(), improve, start)[0]


def project(points: Array) -> Array:
    """Project each table onto the simplex. This is differentiable, and entries may be -inf."""
    points = points - lax.stop_gradient(largest(points))
    frozen = lax.stop_gradient(points)
    support = frozen > threshold(frozen, frozen > -1)
    return jnp.where(support, points - _level(points, support)[0], 0).clip(0)


def _level(points: Array, support: Array) -> tuple[Array, Array]:
    mass, count = totals(jnp.where(support, points, 0), support.astype(points.dtype))
    return (mass - 1) / count, count
