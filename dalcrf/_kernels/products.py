"""Products of vectors [K, edges] with tables [K, K, edges] of scores, on the host or under a trace."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.arrays import namespace
from dalcrf._data.shapes import EdgeTables, PerClique, Tables, Tensor
from dalcrf._kernels.fusion import materialised
from dalcrf._kernels.tables import FORBIDDEN, largest_along, sums

_NEGLIGIBLE = -800.0  # Its exponential is 0 in any precision.
_SAFE = 1e-25  # What underflows is lost in the rounding of a sum this large.


def top(scores: Tensor) -> Tensor:
    """Take the maximum along the first axis, no lower than `FORBIDDEN`, as a constant with no derivative."""
    xp = namespace(scores)
    return xp.maximum(scores.max(0) if xp is np else largest_along(scores, 0), FORBIDDEN)


def log_sum_exp(scores: Tensor, temperature: PerClique | float = 1.0) -> Tensor:
    """Return T log Σ exp(scores / T) along the first axis, no lower than `FORBIDDEN`."""
    xp, best = namespace(scores, temperature), top(scores)
    terms = xp.exp(xp.maximum(scores - best, _NEGLIGIBLE * temperature) / temperature)
    mass = terms.sum(0) if xp is np else sums((terms,), 0)[0]
    return best + temperature * xp.log(mass + _SAFE)


def max_product(vectors: Tables, tables: EdgeTables) -> Tables:
    """Return the maximum over k of vectors[k] + tables[k, l]."""
    return top(_once(vectors)[:, None] + tables)


def sum_product(vectors: Tables, tables: EdgeTables, temperature: PerClique | float) -> Tables:
    """Return T log Σ_k exp((vectors[k] + tables[k, l]) / T).

    With one table and one T for all edges that is a matrix product, unless a sum comes near underflow.
    """

    def in_logarithms(vectors: Tables, tables: EdgeTables) -> Tables:
        return log_sum_exp(_once(vectors)[:, None] + tables, temperature)

    if tables.shape[-1] > 1 or np.ndim(temperature):
        return in_logarithms(vectors, tables)
    xp, table = namespace(vectors, tables, temperature), tables[..., 0]
    peak, peaks = top(vectors), top(table)
    factors = xp.exp((table - peaks) / temperature).T, xp.exp((vectors - peak) / temperature)
    mass = np.matmul(*factors) if xp is np else jnp.matmul(*factors, precision="highest")
    # Labels that the table forbids outright, and edges whose sender has no label left, lose nothing.
    floor = peaks[:, None] + peak
    safe = ((mass > _SAFE) | (floor <= FORBIDDEN)).all()

    def quick() -> Tables:
        return xp.maximum(floor + temperature * xp.log(xp.maximum(mass, _SAFE)), FORBIDDEN)

    if xp is np:
        return quick() if safe else in_logarithms(vectors, tables)
    return lax.cond(safe, quick, lambda: jax.checkpoint(in_logarithms)(vectors, tables))


def _once(vectors: Tables) -> Tables:
    return vectors if namespace(vectors) is np else materialised(vectors)
