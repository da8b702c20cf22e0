"""Projection onto the probability simplex."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from dalcrf._kernels.fusion import out_of_place
from dalcrf._kernels.platforms import by_platform
from dalcrf._kernels.tables import largest, sums, totals


@jax.jit
def threshold(points: Array, guess: Array) -> Array:
    """Find for each table the τ at which max(points - τ, 0) sums to 1.

    Args:
        points: Tables with the clique axis last.
        guess: The entries expected to stay positive, at least one per table. A right guess takes two passes.
    """
    return by_platform(lambda: _michelot(points, guess), lambda: _by_sorting(points))


def _by_sorting(points: Array) -> Array:
    """The k highest entries give a τ that is too low or exact, for each k."""
    highest = -jnp.sort(-points.reshape(-1, points.shape[-1]).T, stable=False)
    return ((highest.cumsum(1) - 1) / jnp.arange(1, highest.shape[1] + 1, dtype=points.dtype)).max(1)


def _michelot(points: Array, guess: Array) -> Array:
    """Any non-empty set of entries gives a τ that is too low or exact, and those above it a better one."""

    def improve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        level, _ = state
        # τ never falls, so rounding cannot make the support cycle. A settled support gives the same τ again.
        better = jnp.fmax(level, _level(points, points > level))
        return better, sums(((better > level).astype(points.dtype),), 0)[0]

    return lax.while_loop(
        lambda state: state[1] > 0, improve, (_level(points, guess), jnp.ones((), points.dtype))
    )[0]


def above_threshold(points: Array, guess: Array) -> Array:
    """Subtract each table's `threshold`. The positive part of the result is the projection."""
    return out_of_place(points) - threshold(points, guess)


def project(points: Array) -> Array:
    """Project each table onto the simplex. This is differentiable, and entries may be -inf."""
    points = points - largest(points)
    frozen = lax.stop_gradient(points)
    support = frozen > threshold(frozen, frozen > -1)
    return jnp.where(support, points - _level(points, support), 0).clip(0)


def _level(points: Array, support: Array) -> Array:
    mass, count = totals(jnp.where(support, points, 0), support.astype(points.dtype))
    return (mass - 1) / count
