"""Products of vectors [K, edges] with tables [K, K, edges] of scores, on the host or under a trace."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.arrays import constant, namespace
from dalcrf._data.shapes import EdgeTables, PerClique, Tables, Tensor
from dalcrf._kernels.fusion import WORTH_A_FENCE, materialised, out_of_place, unfused
from dalcrf._kernels.platforms import by_platform
from dalcrf._kernels.tables import FORBIDDEN, largest_along, sums, two_largest

_NEGLIGIBLE = -800.0  # Its exponential is 0 in any precision.
_SAFE = 1e-25  # What underflows is lost in the rounding of a sum this large.


def top(scores: Tensor) -> Tensor:
    """Take the maximum along the first axis, no lower than `FORBIDDEN`, as a constant with no derivative."""
    xp = namespace(scores)
    return xp.maximum(scores.max(0) if xp is np else largest_along(scores, 0), FORBIDDEN)


def unless_forbidden(peaks: PerClique) -> PerClique:
    """Put 0 in the place of peaks that are forbidden, so that taking them away allows nothing new."""
    return _once(namespace(peaks).where(peaks > FORBIDDEN / 2, peaks, 0))


def log_sum_exp(scores: Tensor) -> Tensor:
    """Return log Σ exp along the first axis, no lower than `FORBIDDEN`."""
    xp = namespace(scores)
    best = top(scores)
    terms = _exp(scores - best)
    mass = terms.sum(0) if xp is np else sums((terms,), 0)[0]
    return best + xp.log(mass + _SAFE)


def max_product(vectors: Tables, tables: EdgeTables) -> Tables:
    """Return the maximum over k of vectors[k] + tables[k, l]."""
    vectors, xp = _once(vectors), namespace(vectors, tables)
    # On CPU, XLA does not vectorise one maximum over 22 to 32 rows.
    halves = (slice(16), slice(16, None)) if xp is not np and 21 < len(vectors) <= 32 else (slice(None),)
    return functools.reduce(xp.maximum, (top(vectors[rows, None] + tables[rows]) for rows in halves))


def log_sum_product(vectors: Tables, tables: EdgeTables) -> Tables:
    """Return log Σ_k exp(vectors[k] + tables[k, l]).

    With one table for all edges a CPU takes a matrix product, unless a sum comes near underflow.
    """

    def in_logarithms(vectors: Tables, tables: EdgeTables) -> Tables:
        return log_sum_exp(_once(vectors)[:, None] + tables)

    if tables.shape[-1] > 1:
        return in_logarithms(vectors, tables)
    xp = namespace(vectors, tables)
    table = tables[..., 0]
    peak = top(vectors)
    peaks = top(table)
    factors = xp.exp(table - peaks).T, xp.exp(vectors - peak)
    mass = np.matmul(*factors) if xp is np else jnp.matmul(*factors, precision="highest")
    # Labels that the table forbids outright, and edges whose sender has no label left, lose nothing.
    floor = peaks[:, None] + peak
    safe = ((mass > _SAFE) | (floor <= FORBIDDEN)).all()

    def quick() -> Tables:
        return xp.maximum(floor + xp.log(xp.maximum(mass, _SAFE)), FORBIDDEN)

    if xp is np:
        return quick() if safe else in_logarithms(vectors, tables)
    careful = functools.partial(jax.checkpoint(in_logarithms), vectors, tables)
    return by_platform(lambda: lax.cond(safe, quick, careful), careful)


def potts_product(vectors: Tables, equal: PerClique, unequal: PerClique, *, soft: bool) -> Tables:
    """Return `max_product` or `log_sum_product` for tables with one score on the diagonal and one off it."""
    xp = namespace(vectors, equal, unequal)
    vectors = _once(vectors)
    first, second = _top_two(vectors)
    alone = vectors > second  # The one label, if any, that is higher than all others.
    stay = vectors + equal
    move = xp.where(alone, second, first) + unequal
    best = xp.maximum(xp.maximum(stay, move), FORBIDDEN)
    if not soft:
        return best

    # The highest term is kept out of the sum, since taking it out again would cancel all the others.
    terms = _once(_exp(vectors - xp.where(alone, first, second)))
    parts = xp.where(alone, terms, 0), xp.where(alone, 0, terms)
    highest, rest = (part.sum(0) for part in parts) if xp is np else sums(parts, 0)
    others = xp.where(alone, rest, highest + (rest - terms) * _once(_exp(second - first)))
    best = constant(best)
    return best + xp.log(_exp(stay - best) + others * _exp(move - best) + _SAFE)


def potts_max_message(vectors: Tables, equal: PerClique, unequal: PerClique) -> tuple[Tables, PerClique]:
    """Return the best `potts_product` of the vectors less their peaks, and the peaks, from one search."""
    xp = namespace(vectors, equal, unequal)
    first, second = _top_two(vectors)
    vectors = vectors if xp is np else out_of_place(vectors)
    # XLA may form the vectors twice, and round them differently, so no entry is compared with itself.
    moves = xp.where(vectors > (first + second) / 2, second, first) + unequal
    return xp.maximum(xp.maximum(vectors + equal, moves) - unless_forbidden(first), FORBIDDEN), first


def best_nearby(vectors: Tables, weight: PerClique, limit: PerClique, reach: int) -> tuple[Tables, PerClique]:
    """Return the maximum over k of vectors[k] - weight · min(|k - l|, limit), and the vectors' peaks.

    No weight may be negative. Each round looks four times as far as the last, up to `reach`.
    """
    xp = namespace(vectors, weight, limit)
    best = vectors
    stride = 1
    while stride < reach:
        steps = range(stride, min(4 * stride, reach), stride)
        shifted = _shifts(best, steps[-1])
        best = shifted(0)
        for step in steps:
            best = xp.maximum(best, xp.maximum(shifted(step), shifted(-step)) - weight * step)
        stride *= 4
    peaks = top(vectors)
    return xp.maximum(best, peaks - weight * limit), peaks


def best_at_a_distance(vectors: Tables, weight: PerClique, limit: PerClique) -> Tables:
    """Do the same for weights of either sign, in windows whose lengths are the bits of the limit."""
    xp = namespace(vectors, weight, limit)
    length = xp.ceil(limit).astype(np.int32)
    window = xp.stack([vectors, vectors[::-1]], 1)
    near = xp.full_like(window, FORBIDDEN)
    far = window
    for bit in range(len(vectors).bit_length()):
        step = 1 << bit
        used = (length >> bit) % 2 == 1
        near = xp.where(used, xp.maximum(window, _shifts(near, step)(step) - weight * step), near)
        window = xp.maximum(window, _shifts(window, step)(step) - weight * step)
        further = _shifts(far, 2 * step)
        far = xp.maximum(further(step), xp.where(used, further(2 * step), far))
    best = xp.maximum(near, far - weight * limit)
    return xp.maximum(best[:, 0], best[::-1, 1])


def _shifts(vectors: Tensor, most: int) -> Callable[[int], Tensor]:
    """Give a function that moves each entry up by so many labels, and forbids those left empty."""
    widths = [(most, most)] + [(0, 0)] * (vectors.ndim - 1)
    xp = namespace(vectors)
    wider = xp.pad(vectors, widths, constant_values=FORBIDDEN)
    wider = wider if xp is np else unfused(wider) if wider.size >= WORTH_A_FENCE else materialised(wider)
    return lambda step: wider[most - step : most - step + len(vectors)]


def _top_two(vectors: Tables) -> tuple[PerClique, PerClique]:
    """Return the two highest entries, which may be equal, as `top` would."""
    xp = namespace(vectors)
    if xp is np:
        second, first = np.sort(np.pad(vectors, [(1, 0), (0, 0)], constant_values=-np.inf), 0)[-2:]
    else:
        first, second = two_largest(vectors)
    return xp.maximum(first, FORBIDDEN), xp.maximum(second, FORBIDDEN)


def _exp(scores: Tensor) -> Tensor:
    xp = namespace(scores)
    return xp.exp(xp.maximum(scores, _NEGLIGIBLE))


def _once(vectors: Tables) -> Tables:
    return vectors if namespace(vectors) is np else materialised(vectors)
