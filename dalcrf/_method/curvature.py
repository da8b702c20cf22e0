"""A check of the curvature that a user's entropy declares, on which its certificate rests.

For any two tables, low/2 ‖b - a‖² ≤ h(a) + ⟨∇h(a), b - a⟩ - h(b) ≤ high/2 ‖b - a‖².
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from dalcrf._data.shapes import Degrees, Mask, Tables, Tensor, as_array, constant
from dalcrf._kernels.tables import total
from dalcrf._method.roundoff import epsilon, exp_log_error

if TYPE_CHECKING:
    from dalcrf._method.entropy import Entropy

Fault = tuple[Mask, Callable[[int], str]]
"""Which trials fail, and the message for one of them."""

_TRIALS, _ENTRIES = 48, 2**22  # So many pairs of tables are tried, or fewer if they hold more entries.
_SLACK = 1e-3  # The share by which a bound may be passed, beyond rounding.


def curvature_faults(
    entropy: "Entropy", labels: int, dtype: DTypeLike, orders: tuple[int, ...] = (1, 2)
) -> Iterator[Fault]:
    """Try a user's entropy on seeded random tables over so many nodes each. Ours are not tried."""
    if type(entropy).__module__ == "dalcrf" or not entropy._by_clique:
        return
    for order in orders:
        with jax.ensure_compile_time_eval():
            found = as_array(_measure(constant(entropy), *_trials((labels,) * order, dtype)))
        low, high, least, most = found
        message = partial(_message, type(entropy).__name__, found)
        unusable = ~((low > 0) & (low <= high) & (high < np.inf))
        yield unusable, partial(message, "but they must be finite, with 0 < lower ≤ upper")
        false = ~((most >= low * (1 - _SLACK)) & ((least <= high * (1 + _SLACK)) | entropy._entropic))
        yield false, partial(message, "but between two tables its height and gradient show one of {:.4g}")


def _message(name: str, found: Tensor, complaint: str, trial: int) -> str:
    low, high, least, most = found[:, trial]
    complaint = complaint.format((float(least) + float(most)) / 2)
    return f"{name}.curvature gives the bounds {low:.4g} and {high:.4g}, {complaint}."


def _trials(table: tuple[int, ...], dtype: DTypeLike) -> tuple[Tables, Tables, Degrees]:
    """Draw pairs of tables, from nearly uniform to nearly one-hot, both near each other and far apart."""
    rng = np.random.default_rng(0)
    entries = math.prod(table)
    count = min(max(_ENTRIES // entries, 4), _TRIALS)
    scores = rng.normal(size=(2, entries, count)) * np.geomspace(0.3, 30, count)
    masses = np.exp(scores - scores.max(1, keepdims=True))
    first, other = (masses / masses.sum(1, keepdims=True)).reshape(2, *table, count)
    second = first + np.resize([1, 0.1], count) * (other - first)
    degrees = rng.integers(1, 3, (count,) if len(table) == 1 else (len(table), count))
    return first.astype(dtype), second.astype(dtype), degrees.astype(dtype)


@jax.jit
def _measure(entropy: "Entropy", first: Tables, second: Tables, degrees: Degrees) -> Tensor:
    """Stack the declared bounds, and the ends of the range in which rounding leaves the curvature met."""
    low, high = entropy.curvature(first, degrees)
    before = entropy.height(first, degrees)
    after = entropy.height(second, degrees)
    slopes = entropy.gradient(first, degrees)
    move = second - first
    drop = before + total(slopes * move) - after
    half_square = total(move * move) / 2 + 1e-30
    size = jnp.abs(before) + jnp.abs(after) + total(jnp.abs(slopes) * (first + second)) + low
    noise = 8 * epsilon(drop) * (exp_log_error(drop) + first[..., 0].size ** 0.5) * size
    ends = (drop - noise) / half_square, (drop + noise) / half_square
    return jnp.stack(jnp.broadcast_arrays(low, high, *ends))
