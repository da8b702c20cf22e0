"""Hard, soft and sparse maxima over tables: max, log-sum-exp, and the projection onto the simplex.

Products take vectors [K, edges] and tables [K, K, edges] of scores. Exponentials and logarithms get kernels
of their own: on CPU, XLA does not vectorise a loop in which they are fused with a sum or a broadcast, and
the loop then runs up to ten times slower.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import FORBIDDEN, EdgeTables, PerClique, Tables, constant
from dalcrf._kernels.fusion import WORTH_A_FENCE, apart, materialised, out_of_place, unfused
from dalcrf._kernels.platforms import by_platform, if_any
from dalcrf._kernels.tables import largest, largest_along, positive, scaled, sums, total, totals

_UNROLLED = 32  # A sum of at most so many rows is written out, which XLA vectorises best.

_NEGLIGIBLE = -800.0  # Its exponential is 0 in any precision.
_SAFE = 1e-25  # What underflows is lost in the rounding of a sum this large.


def log_alone(array: Array) -> Array:
    """Return the logarithm."""
    return unfused(jnp.log(array))


def _exp_alone(array: Array) -> Array:
    """Return the exponential."""
    return unfused(jnp.exp(array))


def softmax_and_logs(scores: Array) -> tuple[Array, Array]:
    """Return each table's softmax, and its logarithm."""
    scores = unfused(scores)
    shifted = scores - materialised(largest(scores))
    powers = _exp_alone(shifted)
    mass = total(powers)
    return scaled(powers, 1 / mass), shifted - materialised(jnp.log(mass))


def log_sum_rows(scores: Array) -> Array:
    """Return log Σ exp along the first axis.

    XLA may form the scores twice, and round them differently. At the size of `FORBIDDEN` a score could then
    lie far above its own peak, so each difference is held to 0, and the sum kept from 0.
    """
    scores = unfused(scores)
    if len(scores) > _UNROLLED:
        peaks = apart(largest_along(scores, 0))
        exponentials = _exp_alone(_at_most_zero(out_of_place(scores) - peaks))
        return peaks + jnp.log(apart(sums((exponentials,), 0)[0]) + _SAFE)
    peaks = apart(constant(functools.reduce(lambda a, b: jnp.where(a > b, a, b), list(scores))))
    powers = (jnp.exp(_at_most_zero(row - peaks)) for row in scores)
    return peaks + jnp.log(apart(functools.reduce(jnp.add, powers)) + _SAFE)


@jax.custom_jvp
def _at_most_zero(array: Array) -> Array:
    """Take away what only rounding can have made positive. The correction has no derivative."""
    return jnp.where(array > 0, 0, array)


_at_most_zero.defjvps(lambda tangent, *_: tangent)


def exp_less_tangent(array: Array) -> Array:
    """Return exp(x) - 1 - x, which is not negative and does not cancel near 0."""
    return unfused(positive(jnp.expm1(array) - array))


def top(scores: Array) -> Array:
    """Take the maximum along the first axis, no lower than `FORBIDDEN`, as a constant with no derivative."""
    return jnp.maximum(largest_along(scores, 0), FORBIDDEN)


def unless_forbidden(peaks: PerClique) -> PerClique:
    """Put 0 in the place of peaks that are forbidden, so that taking them away allows nothing new."""
    return materialised(jnp.where(peaks > FORBIDDEN / 2, peaks, 0))


def log_sum_exp(scores: Array) -> Array:
    """Return log Σ exp along the first axis, no lower than `FORBIDDEN`."""
    best = top(scores)
    return best + _log(sums((_exp(scores - best),), 0)[0] + _SAFE)


def max_product(vectors: Tables, tables: EdgeTables) -> Tables:
    """Return the maximum over k of vectors[k] + tables[k, l]."""
    vectors = materialised(vectors)[:, None]
    if 16 < len(vectors) <= 32:  # On CPU, XLA does not vectorise one maximum over so many rows.
        return jnp.maximum(top(vectors[:16] + tables[:16]), top(vectors[16:] + tables[16:]))
    return top(vectors + tables)


def max_product_apart(vectors: Tables, tables: EdgeTables) -> Tables:
    """Return `max_product` for tables that are still to be formed, which gets a kernel of its own."""
    totals = constant(unfused(materialised(vectors)[:, None] + tables))
    best = functools.reduce(lambda a, b: jnp.where(a > b, a, b), list(totals))
    return materialised(jnp.maximum(best, FORBIDDEN))


def log_sum_product(vectors: Tables, tables: EdgeTables) -> Tables:
    """Return log Σ_k exp(vectors[k] + tables[k, l]).

    With one table for all edges a CPU takes a matrix product, unless a sum comes near underflow.
    """

    def in_logarithms(vectors: Tables, tables: EdgeTables) -> Tables:
        return log_sum_exp(materialised(vectors)[:, None] + tables)

    if tables.shape[-1] > 1:
        return in_logarithms(vectors, tables)
    table = tables[..., 0]
    vector_peaks = top(vectors)
    column_peaks = top(table)
    mass = jnp.matmul(jnp.exp(table - column_peaks).T, jnp.exp(vectors - vector_peaks), precision="highest")
    peaks = column_peaks[:, None] + vector_peaks
    # Labels that the table forbids outright, and edges whose sender has no label left, lose nothing.
    safe = ((mass > _SAFE) | (peaks <= FORBIDDEN)).all()

    def quick() -> Tables:
        return jnp.maximum(peaks + _log(jnp.maximum(mass, _SAFE)), FORBIDDEN)

    careful = functools.partial(jax.checkpoint(in_logarithms), vectors, tables)
    return by_platform(lambda: if_any(~safe, careful, quick), careful)


def potts_product(vectors: Tables, equal: PerClique, unequal: PerClique, *, soft: bool) -> Tables:
    """Return `max_product` or `log_sum_product` for tables with one score on the diagonal and one off it."""
    vectors = materialised(vectors)
    first, second = _top_two(vectors)
    alone = vectors > second  # The one label, if any, that is higher than all others.
    stay = vectors + equal
    move = jnp.where(alone, second, first) + unequal
    best = jnp.maximum(jnp.maximum(stay, move), FORBIDDEN)
    if not soft:
        return best

    # The highest term is kept out of the sum, since taking it out again would cancel all the others.
    terms = materialised(_exp(vectors - jnp.where(alone, first, second)))
    highest, rest = sums((jnp.where(alone, terms, 0), jnp.where(alone, 0, terms)), 0)
    others = jnp.where(alone, rest, highest + (rest - terms) * materialised(_exp(second - first)))
    best = constant(best)
    staying, moving = (unfused(_exp(out_of_place(unfused(score - best)))) for score in (stay, move))
    return best + unfused(_log(out_of_place(unfused(staying + others * moving + _SAFE))))


def potts_max_message(vectors: Tables, equal: PerClique, unequal: PerClique) -> tuple[Tables, PerClique]:
    """Return the best `potts_product` of the vectors less their peaks, and the peaks, from one search."""
    first, second = _top_two(vectors)
    vectors = out_of_place(vectors)
    # XLA may form the vectors twice, and round them differently, so no entry is compared with itself.
    moves = jnp.where(vectors > (first + second) / 2, second, first) + unequal
    return jnp.maximum(jnp.maximum(vectors + equal, moves) - unless_forbidden(first), FORBIDDEN), first


def best_nearby(vectors: Tables, weight: PerClique, limit: PerClique, reach: int) -> Tables:
    """Return the maximum over k of vectors[k] - weight · min(|k - l|, limit).

    No weight may be negative. Each round looks four times as far as the last, up to `reach`.
    """
    best = vectors
    stride = 1
    while stride < reach:
        steps = range(stride, min(4 * stride, reach), stride)
        shifted = _shifts(best, steps[-1])
        best = shifted(0)
        for step in steps:
            best = jnp.maximum(best, jnp.maximum(shifted(step), shifted(-step)) - weight * step)
        stride *= 4
    return jnp.maximum(best, top(vectors) - weight * limit)


def best_at_a_distance(vectors: Tables, weight: PerClique, limit: PerClique) -> Tables:
    """Do the same for weights of either sign, in windows whose lengths are the bits of the limit."""
    length = jnp.ceil(limit).astype(np.int32)
    window = jnp.stack([vectors, vectors[::-1]], 1)
    near = jnp.full_like(window, FORBIDDEN)
    far = window
    for bit in range(len(vectors).bit_length()):
        step = 1 << bit
        used = (length >> bit) % 2 == 1
        near = jnp.where(used, jnp.maximum(window, _shifts(near, step)(step) - weight * step), near)
        window = jnp.maximum(window, _shifts(window, step)(step) - weight * step)
        further = _shifts(far, 2 * step)
        far = jnp.maximum(further(step), jnp.where(used, further(2 * step), far))
    best = jnp.maximum(near, far - weight * limit)
    return jnp.maximum(best[:, 0], best[::-1, 1])


def _shifts(vectors: Array, most: int) -> Callable[[int], Array]:
    """Give a function that moves each entry up by so many labels, and forbids those left empty."""
    widths = [(most, most)] + [(0, 0)] * (vectors.ndim - 1)
    wider = jnp.pad(vectors, widths, constant_values=FORBIDDEN)
    wider = unfused(wider) if wider.size >= WORTH_A_FENCE else materialised(wider)
    return lambda step: wider[most - step : most - step + len(vectors)]


def _exp(scores: Array) -> Array:
    return jnp.exp(jnp.maximum(scores, _NEGLIGIBLE))


@jax.custom_jvp
def _log(mass: Array) -> Array:
    """Return the logarithm. JAX's second derivative of it forms 1 / mass², which a tiny mass overflows."""
    return jnp.log(mass)


@jax.custom_jvp
def reciprocal(mass: Array) -> Array:
    """Return 1 / mass, with a derivative that does not form 1 / mass²."""
    return 1 / mass


_log.defjvps(lambda tangent, _, mass: tangent * reciprocal(mass))
reciprocal.defjvps(lambda tangent, inverse, _: -(tangent * inverse) * inverse)


def _top_two(vectors: Tables) -> tuple[PerClique, PerClique]:
    """Return the `top` entry and the next, which may be equal, from one pass."""

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.max(a[0], b[0]), lax.max(lax.min(a[0], b[0]), lax.max(a[1], b[1]))

    lowest = jnp.full((), FORBIDDEN, vectors.dtype)
    return lax.reduce(
        (lax.stop_gradient(vectors), jnp.full_like(vectors, lowest)), (lowest, lowest), merge, (0,)
    )


@jax.jit
def _threshold(points: Array, guess: Array) -> Array:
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
    """Subtract each table's `_threshold`. The positive part of the result is the projection."""
    return out_of_place(points) - _threshold(points, guess)


def project(points: Array) -> Array:
    """Project each table onto the simplex. This is differentiable, and entries may be -inf."""
    points = points - largest(points)
    frozen = lax.stop_gradient(points)
    support = frozen > _threshold(frozen, frozen > -1)
    return jnp.where(support, points - _level(points, support), 0).clip(0)


def _level(points: Array, support: Array) -> Array:
    mass, count = totals(jnp.where(support, points, 0), support.astype(points.dtype))
    return (mass - 1) / count
