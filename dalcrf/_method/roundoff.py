"""What floating point may have cost the certificate.

Each quantity is taken to be off by about ε times the size of what went into it. The two bounds feel that
to first order. The gap is a sum of squares that vanish at the optimum, so it feels it to second order.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from dalcrf._data.arrays import PerClique, Scalar, Tensor, Weights, constant, is_traced, namespace

HUB_DEGREE = 256
"""A plain sum of more terms than this may be off by a hundred times its spacing."""

_LEAST_TOTAL = 1e-25  # Its spacing is still a normal float32.
_EXACT_PARTS = 3  # Each holds about 23 bits of a row's numbers, less the bits of their count.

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
    """Add up the last axis with one rounding error in all, in any order of adding, and bound that error."""
    size = 2 * abs(constant(values)).sum(-1)
    coarse = _coarse(values, size[..., None])
    return coarse.sum(-1) + (values - coarse).sum(-1), epsilon(values) * size


def accurate_sums_by(add_up: Callable[[Tensor], Tensor], owners: Tensor, terms: Tensor) -> Tensor:
    """Return `add_up(terms)` as accurately as `accurate_sum`. It sums the last axis for each of `owners`."""
    coarse = _coarse(terms, 2 * add_up(abs(constant(terms)))[..., owners])
    return add_up(coarse) + add_up(terms - coarse)


def exact_parts(terms: Tensor) -> list[Tensor]:
    """Split numbers, each the sum of its terms [rows, numbers, terms], into parts from coarse to fine.

    Any sum over a row of one part is exact, except for the last part, which takes what is left.
    """
    parts = []
    for _ in range(_EXACT_PARTS):
        coarse = _coarse(terms, 2 * abs(terms).sum((1, 2), keepdims=True))
        parts.append(coarse.sum(2))
        terms = terms - coarse
    return [*parts, terms.sum(2)]


def _coarse(terms: Tensor, size: Tensor) -> Tensor:
    """Round to whole multiples of the spacing at `size`. Those add up exactly, and what is left is tiny."""
    xp = namespace(terms, size)
    unit = xp.spacing(xp.maximum(size, _LEAST_TOTAL))
    return xp.round(constant(terms) / unit) * unit


def weight_noise(raw_gram: Weights, weights: Weights, heaviest: Scalar) -> WeightNoise:
    """Estimate the errors, given the largest weight of a clique that is not exactly at its true label."""
    worst_scores = all_scores = 0
    moments = []
    for gram, w in zip(raw_gram, weights, strict=True):
        variance = (2 * epsilon(gram)) ** 2 * per_feature(gram)
        worst_scores += (variance * (w * w).max(table_axes(w), initial=0)).sum()
        all_scores += (variance * per_feature(w * w)).sum()
        moments.append((heaviest * variance) ** 0.5)
    return WeightNoise(worst_scores, all_scores, tuple(moments))


def widened(square: PerClique, error: PerClique) -> PerClique:
    """Return the most that ‖u + v‖² can be, given ‖u‖² and ‖v‖²."""
    return square + error + 2 * square**0.5 * error**0.5


def per_feature(array: Tensor) -> Tensor:
    """Sum an array in the shape of the weights over each feature's table."""
    return array.sum(table_axes(array))


def table_axes(weights: Tensor) -> tuple[int, ...]:
    """Return the axes of an array in the shape of the weights that run over labels."""
    return tuple(range(2, weights.ndim))
