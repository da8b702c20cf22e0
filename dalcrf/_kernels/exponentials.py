"""Exponentials and logarithms of tables, each in a kernel of its own.

On CPU, XLA does not vectorise a loop in which they are fused with a sum or a broadcast. It then runs up to
ten times slower.
"""

import jax.numpy as jnp
from jax import Array

from dalcrf._kernels.fusion import materialised, unfused
from dalcrf._kernels.tables import largest, positive, scaled, total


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


def exp_less_tangent(array: Array) -> Array:
    """Return exp(x) - 1 - x, which is not negative and does not cancel near 0."""
    return unfused(positive(jnp.expm1(array) - array))
