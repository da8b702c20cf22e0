"""Identity functions that steer how XLA cuts a program into kernels on CPU. They change no value.

The part `hints` of the benchmark shows whether each still pays.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from dalcrf._kernels.platforms import by_platform

WORTH_A_FENCE = 1000  # In `unfused`, smaller arrays would gain less than the fence costs.


@jax.custom_jvp
def materialised(array: Array) -> Array:
    """Make XLA compute a small array once, before it is broadcast over tables.

    Otherwise its whole recipe, lookups included, is fused into the loop over the tables, which then fails to
    vectorise and runs up to 10 times slower. JAX 0.10 drops barriers before it fuses, but never repeats a
    division, so this divides by a 1 that it cannot see through.
    """
    return lax.optimization_barrier(array / jnp.where(array == array, 1, array))


@jax.custom_jvp
def fenced(array: Array) -> Array:
    """Keep XLA from fusing what makes this array with what uses it, as even `materialised` may.

    On CPU nothing fuses across a `while_loop`, and this one never runs.
    """

    def fence() -> Array:
        return lax.while_loop(lambda array: array.ravel()[0].astype(float) > jnp.inf, jnp.negative, array)

    return by_platform(fence, lambda: array)


def unfused(array: Array) -> Array:
    """Fence an array unless it is small. Arithmetic in a loop with a transposition is not vectorised."""
    return array if array.size < WORTH_A_FENCE else fenced(array)


def out_of_place(array: Array) -> Array:
    """Keep XLA from writing a result over this array, since a loop that works in place is not vectorised."""
    return jnp.where(array[:1] == array[:1], array, jnp.nan)


def apart(array: Array) -> Array:
    """Give what makes this array a kernel of its own, and let the kernel that uses it be vectorised."""
    return out_of_place(fenced(array))


def in_big_loop(index: Array) -> Array:
    """Return a loop's block index, in a way that keeps XLA from taking the loop for a small one.

    On CPU, JAX 0.12 would compile the whole loop as one serial kernel, which runs 4 times slower. It never
    does that to a loop with a sort.
    """
    return by_platform(lambda: lax.sort(jnp.stack([index, index + 1]))[0], lambda: index)


materialised.defjvps(lambda tangent, *_: tangent)
fenced.defjvps(lambda tangent, *_: tangent)
