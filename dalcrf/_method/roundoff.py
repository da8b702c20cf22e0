"""What floating point may have cost the certificate.

Each quantity is taken to be off by about ε times the size of what went into it. The two bounds feel that
to first order. The gap is a sum of squares that vanish at the optimum, so it feels it to second order.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from dalcrf._data.shapes import PerClique, Scalar, Tensor, Weights, constant, is_traced, namespace

HUB_DEGREE = 256
"""A plain sum of more terms than this may be off by a hundred times its spacing."""

_LEAST_TOTAL = 1e-25  # Its spacing is still a normal float32.

# The worst errors of exp and log, in units of ε. That of TPUs is what JAX documents for log, up to v5e.
_EXP_LOG_ERRORS = {"cpu": 1, "tpu": 4030, "default": 2}


class WeightNoise(NamedTuple):
    """The errors that come in through the features and the weights, those of rotating them included.

    Attributes:
        worst_scores: Σ a · (the largest error in a table of θ)².
        all_scores: Σ a · ‖the error in a table of θ‖².
        moments: For each feature, the size of the error in its table of Ψ(μ - y).
    """

    worst_scores: Scalar
    all_scores: Scalar
    moments: Weights


def epsilon(like: Tensor) -> float:
    """Return the spacing of this array's floats at 1, which is twice the error of one operation."""
    return float(jnp.finfo(like.dtype).eps)


def exp_log_error(like: Tensor) -> Scalar | float:
    """Return the relative error of exp and log on this array, in units of ε, on the device compiled for."""
    if not is_traced(like):
        return 1.0
    return lax.platform_dependent(
        **{name: lambda n=n: jnp.asarray(n, like.dtype) for name, n in _EXP_LOG_ERRORS.items()}
    )


def forbidden_below(strength: Scalar | float) -> Scalar:
    """Return the score, in a table whose best is 0, under which a pair is treated as -inf.

    A repair must leave it no mass, since a rounding error of mass there costs more than any tolerance.
    """
    return -5e3 * namespace(strength).maximum(strength, 1)


def accurate_sum(values: Tensor) -> tuple[Scalar, Scalar]:
    """Add up the last axis with one rounding error in all, in whatever order the device adds. Bound it too.

    The parts that are whole multiples of the total's spacing add up exactly, and the rest is tiny.
    """
    xp = namespace(values)
    fixed = constant(values)
    size = 2 * abs(fixed).sum(-1)
    unit = xp.spacing(xp.maximum(size, _LEAST_TOTAL))[..., None]
    whole = xp.round(fixed / unit) * unit
    return whole.sum(-1) + (values - whole).sum(-1), epsilon(values) * size


def accurate_sums_by(add_up: Callable[[Tensor], Tensor], owners: Tensor, terms: Tensor) -> Tensor:
    """Return `add_up(terms)` as accurately as `accurate_sum`. It sums the last axis for each of `owners`."""
    fixed = constant(terms)
    unit = jnp.spacing(jnp.maximum(2 * add_up(abs(fixed)), _LEAST_TOTAL))[..., owners]
    whole = jnp.round(fixed / unit) * unit
    return add_up(whole) + add_up(terms - whole)


def exact_parts(terms: Tensor, count: int) -> list[Tensor]:
    """Split numbers, each the sum of its terms [rows, numbers, terms], into parts from coarse to fine.

    A part holds whole multiples of the spacing at its row's total, so any sum over a row of it is exact.
    The last part takes what is left.
    """
    xp = namespace(terms)
    parts = []
    for _ in range(count - 1):
        unit = xp.spacing(xp.maximum(2 * abs(terms).sum((1, 2), keepdims=True), _LEAST_TOTAL))
        whole = xp.round(terms / unit) * unit
        parts.append(whole.sum(2))
        terms = terms - whole
    return [*parts, terms.sum(2)]


def weight_noise(raw_gram: Weights, weights: Weights, heaviest: Scalar) -> WeightNoise:
    """Estimate the errors, given the largest weight of a clique that is not exactly at its true label."""
    variances = [(2 * epsilon(gram)) ** 2 * per_feature(gram) for gram in raw_gram]
    worst = sum(
        (v * (w * w).max(_table(w), initial=0)).sum() for v, w in zip(variances, weights, strict=True)
    )
    every = sum((v * per_feature(w * w)).sum() for v, w in zip(variances, weights, strict=True))
    return WeightNoise(worst, every, tuple((heaviest * own) ** 0.5 for own in variances))


def widened(square: PerClique, error: PerClique) -> PerClique:
    """Return the most that ‖u + v‖² can be, given ‖u‖² and ‖v‖²."""
    return square + error + 2 * square**0.5 * error**0.5


def per_feature(array: Tensor) -> Tensor:
    """Sum an array in the shape of the weights over each feature's table."""
    return array.sum(_table(array))


def _table(array: Tensor) -> tuple[int, ...]:
    return tuple(range(2, array.ndim))
