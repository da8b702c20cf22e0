"""Exponentials and logarithms of tables, each in a kernel of its own.

On CPU, XLA does not vectorise a loop in which they are fused with a sum or a broadcast. It then runs up to
ten times slower.
"""

import functools

import jax.numpy as jnp
from jax import Array

from dalcrf._data.arrays import constant
from dalcrf._kernels.fusion import apart, materialised, unfused
from dalcrf._kernels.tables import largest, positive, scaled, sums, total

_UNROLLED = 32  # A sum of at most so many rows is written out, which XLA vectorises best.


def log_alone(array: Array) -> Array:
    """Return the logarithm."""
    return unfused(jnp.log(array))


def exp_alone(array: Array) -> Array:
    """Return the exponential."""
    return unfused(jnp.exp(array))


def softmax_and_logs(scores: Array) -> tuple[Array, Array]:
    """Return each table's softmax, and its logarithm."""
    scores = unfused(scores)
    shifted = scores - materialised(largest(scores))
    powers = exp_alone(shifted)
    mass = total(powers)
    return scaled(powers, 1 / mass), shifted - materialised(jnp.log(mass))


def log_sum_rows(scores: Array) -> Array:
    """Return log Σ exp along the first axis."""
    if len(scores) > _UNROLLED:
        peaks = largest(scores.reshape(len(scores), -1)).reshape(scores.shape[1:])
        return peaks + jnp.log(sums((exp_alone(scores - peaks),), 0)[0])
    scores = unfused(scores)
    peaks = apart(constant(functools.reduce(lambda a, b: jnp.where(a > b, a, b), list(scores))))
    return peaks + jnp.log(apart(functools.reduce(jnp.add, (jnp.exp(row - peaks) for row in scores))))


def exp_less_tangent(array: Array) -> Array:
    """Return exp(x) - 1 - x, which is not negative and does not cancel near 0."""
    return unfused(positive(jnp.expm1(array) - array))
