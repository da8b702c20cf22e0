"""The linear solves behind implicit derivatives."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from dalcrf._runtime.derivatives import first_order_only

Tree = TypeVar("Tree")


def self_adjoint(apply: Callable[[Tree], Tree], tangent: Tree, inputs: object = None) -> Tree:
    """Return `apply(tangent)` for a symmetric linear map, which reverse mode then applies as it is.

    The map depends on the `inputs`, and has no derivative in them. Asking for one raises, unless reverse mode
    has found that nothing uses the result. So a value keeps its Hessian when tables are returned beside it.
    """
    # JAX cannot transpose a solve in which one array of several is a known zero, so they are joined.
    vector, unravel = ravel_pytree(tangent)

    def on_vector(_: object, vector: Array) -> Array:
        return ravel_pytree(apply(unravel(vector)))[0]

    def identity(vector: Array) -> Array:
        return first_order_only(vector, inputs)

    return unravel(lax.custom_linear_solve(identity, vector, on_vector, symmetric=True))


def solve(
    apply: Callable[[Array], Array], target: Array, *, memory: int, steps: int, aim: float, limit: float
) -> Array:
    """Solve apply(x) = target by conjugate residuals. Unlike JAX's solvers, it never transposes `apply`.

    Args:
        memory: How many earlier directions each new one is made conjugate to. A symmetric map needs 1.
        steps: The most to take.
        aim: The relative residual at which to stop.
        limit: Above this relative residual, the result is NaN.
    """

    def extend(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, directions, images, count = carry
        direction = residual
        image = apply(residual)
        for _ in range(min(memory, 2)):
            overlaps = jnp.tensordot(images, image, image.ndim, precision="highest")
            direction -= jnp.tensordot(overlaps, directions, 1, precision="highest")
            image -= jnp.tensordot(overlaps, images, 1, precision="highest")
        scale = lax.rsqrt((image * image).sum() + 1e-36)
        direction = scale * direction
        image = scale * image
        length = (image * residual).sum()
        history = directions.at[count % memory].set(direction), images.at[count % memory].set(image)
        return solution + length * direction, residual - length * image, *history, count + 1

    def going(carry: tuple[Array, ...]) -> Array:
        return (jnp.linalg.norm(carry[1]) > aim * norm) & (carry[-1] < steps)

    # At unit size, squares neither underflow nor overflow.
    size = jnp.abs(target).max(initial=jnp.finfo(target.dtype).tiny)
    target, empty = target / size, jnp.zeros((memory, *target.shape), target.dtype)
    norm = jnp.linalg.norm(target)
    start: tuple[Array, ...] = jnp.zeros_like(target), target, empty, empty, jnp.int32(0)
    found = lax.while_loop(going, extend, start)[0]
    return jnp.where(jnp.linalg.norm(apply(found) - target) <= limit * norm, size * found, jnp.nan)
