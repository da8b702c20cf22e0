"""Products of vectors [K, edges] with tables [K, K, edges] of scores, with max or log-sum-exp."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import constant
from dalcrf._data.scores import FORBIDDEN
from dalcrf._data.shapes import EdgeTables, PerClique, Tables, Tensor
from dalcrf._kernels.fusion import WORTH_A_FENCE, materialised, out_of_place, unfused
from dalcrf._kernels.platforms import by_platform
from dalcrf._kernels.tables import largest_along, sums

_NEGLIGIBLE = -800.0  # Its exponential is 0 in any precision.
_SAFE = 1e-25  # What underflows is lost in the rounding of a sum this large.


def top(scores: Array) -> Array:
    """Take the maximum along the first axis, no lower than `FORBIDDEN`, as a constant with no derivative."""
    return jnp.maximum(largest_along(scores, 0), FORBIDDEN)


def unless_forbidden(peaks: PerClique) -> PerClique:
    """Put 0 in the place of peaks that are forbidden, so that taking them away allows nothing new."""
    return materialised(jnp.where(peaks > FORBIDDEN / 2, peaks, 0))


def log_sum_exp(scores: Array) -> Array:
    """Return log Σ exp along the first axis, no lower than `FORBIDDEN`."""
    best = top(scores)
    return best + jnp.log(sums((_exp(scores - best),), 0)[0] + _SAFE)


def max_product(vectors: Tables, tables: EdgeTables) -> Tables:
    """Return the maximum over k of vectors[k] + tables[k, l]."""
    vectors = materialised(vectors)[:, None]
    if 21 < len(vectors) <= 32:  # On CPU, XLA does not vectorise one maximum over so many rows.
        return jnp.maximum(top(vectors[:16] + tables[:16]), top(vectors[16:] + tables[16:]))
    return top(vectors + tables)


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
        return jnp.maximum(peaks + jnp.log(jnp.maximum(mass, _SAFE)), FORBIDDEN)

    careful = functools.partial(jax.checkpoint(in_logarithms), vectors, tables)
    return by_platform(lambda: lax.cond(safe, quick, careful), careful)


def potts_product(vectors: Tables, equal: PerClique, unequal: PerClique, *, soft: bool) -> Tables:
    """Return `max_product` or `log_sum_product` for tables with one score on the diagonal and one off it."""
    vectors = materialised(vectors)
    first, second = top_two(vectors)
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
    return best + jnp.log(_exp(stay - best) + others * _exp(move - best) + _SAFE)


def potts_max_message(vectors: Tables, equal: PerClique, unequal: PerClique) -> tuple[Tables, PerClique]:
    """Return the best `potts_product` of the vectors less their peaks, and the peaks, from one search."""
    first, second = top_two(vectors)
    vectors = out_of_place(vectors)
    # XLA may form the vectors twice, and round them differently, so no entry is compared with itself.
    moves = jnp.where(vectors > (first + second) / 2, second, first) + unequal
    return jnp.maximum(jnp.maximum(vectors + equal, moves) - unless_forbidden(first), FORBIDDEN), first


def best_nearby(vectors: Tables, weight: PerClique, limit: PerClique, reach: int) -> tuple[Tables, PerClique]:
    """Return the maximum over k of vectors[k] - weight · min(|k - l|, limit), and the vectors' peaks.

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
    peaks = top(vectors)
    return jnp.maximum(best, peaks - weight * limit), peaks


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


def _shifts(vectors: Tensor, most: int) -> Callable[[int], Tensor]:
    """Give a function that moves each entry up by so many labels, and forbids those left empty."""
    widths = [(most, most)] + [(0, 0)] * (vectors.ndim - 1)
    wider = jnp.pad(vectors, widths, constant_values=FORBIDDEN)
    wider = unfused(wider) if wider.size >= WORTH_A_FENCE else materialised(wider)
    return lambda step: wider[most - step : most - step + len(vectors)]


def _exp(scores: Tensor) -> Tensor:
    return jnp.exp(jnp.maximum(scores, _NEGLIGIBLE))


def top_two(vectors: Tables) -> tuple[PerClique, PerClique]:
    """Return the `top` entry and the next, which may be equal, from one pass."""

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.max(a[0], b[0]), lax.max(lax.min(a[0], b[0]), lax.max(a[1], b[1]))

    lowest = jnp.full((), FORBIDDEN, vectors.dtype)
    return lax.reduce(
        (lax.stop_gradient(vectors), jnp.full_like(vectors, lowest)), (lowest, lowest), merge, (0,)
    )
