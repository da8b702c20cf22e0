"""Implicit derivatives: the one rule that attaches them to a solution, and the linear solve behind them.

Derivatives that do not exist, or are not implemented, must never pass for zero.
"""

import functools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad, batching, mlir

from dalcrf._data.arrays import Tree, is_traced
from dalcrf._data.environment import usual_settings
from dalcrf._kernels.tables import contract


def with_derivative(value: Tree, rule: Callable[..., Tree], inputs: object, *constants: object) -> Tree:
    """Return a `value` that was found with no derivative, as a function of the `inputs`.

    Its tangent is `rule(inputs, tangent of the inputs, *constants)`. A second derivative is that of the rule.
    """
    return _with_derivative(rule, value, inputs, constants) if is_traced(inputs) else value


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative(rule: Callable[..., Tree], value: Tree, inputs: object, constants: tuple) -> Tree:
    return value


@_with_derivative.defjvp
@usual_settings()
def _apply_rule(rule: Callable[..., Tree], primals: tuple, tangents: tuple) -> tuple[Tree, Tree]:
    _, inputs, constants = primals
    return _with_derivative(rule, *primals), rule(inputs, tangents[1], *constants)


def self_adjoint(apply: Callable[[Tree], Tree], tangent: Tree, inputs: object = None) -> Tree:
    """Return `apply(tangent)` for a symmetric linear map, which reverse mode then applies as it is.

    The map depends on the `inputs`, and has no derivative in them. Asking for one raises, unless reverse mode
    has found that nothing uses the result. So a value keeps its Hessian when tables are returned beside it.
    """
    # JAX cannot transpose a solve in which one array of several is a known zero, so they are joined.
    vector, unravel = ravel_pytree(tangent)

    def on_vector(_: object, vector: Array) -> Array:
        return ravel_pytree(apply(unravel(vector)))[0]

    identity = partial(first_order_only, inputs=inputs)
    return unravel(lax.custom_linear_solve(identity, vector, on_vector, symmetric=True))


class _Residuals(NamedTuple):
    """The state of `conjugate_residuals`. `images` are those of the latest `directions`, and orthonormal.

    Attributes:
        error: The norm of the true residual, which the last turn measures. It is -1 before that.
    """

    solution: Array
    residual: Array
    directions: Array
    images: Array
    steps: Array
    error: Array


def conjugate_residuals(
    apply: Callable[[Array], Array], target: Array, *, memory: int, steps: int, aim: float, limit: float
) -> Array:
    """Solve apply(x) = target by conjugate residuals. Unlike JAX's solvers, it never transposes `apply`.

    Args:
        memory: How many earlier directions each new one is made conjugate to. A symmetric map needs 1.
        steps: The most to take.
        aim: The relative residual at which to stop.
        limit: Above this relative residual, the result is NaN.
    """

    def extend(search: _Residuals) -> _Residuals:
        # The last turn checks the solution, so that the program holds only one copy of `apply`.
        going = (jnp.linalg.norm(search.residual) > aim * norm) & (search.steps < steps)
        direction = jnp.where(going, search.residual, search.solution)
        image = apply(direction)
        error = jnp.where(going, -1, jnp.linalg.norm(image - target))
        for _ in range(min(memory, 2)):
            overlaps = jnp.tensordot(search.images, image, image.ndim, precision="highest")
            direction -= contract("m,m...->...", overlaps, search.directions)
            image -= contract("m,m...->...", overlaps, search.images)
        scale = lax.rsqrt((image * image).sum() + 1e-36)
        direction *= scale
        image *= scale
        length = (image * search.residual).sum()
        oldest = search.steps % memory
        return _Residuals(
            solution=jnp.where(going, search.solution + length * direction, search.solution),
            residual=search.residual - length * image,
            directions=search.directions.at[oldest].set(direction),
            images=search.images.at[oldest].set(image),
            steps=search.steps + 1,
            error=error,
        )

    # At unit size, squares neither underflow nor overflow.
    size = abs(target).max(initial=jnp.finfo(target.dtype).tiny)
    target = target / size
    norm = jnp.linalg.norm(target)
    empty = jnp.zeros((memory, *target.shape), target.dtype)
    start = _Residuals(
        solution=empty[0],
        residual=target,
        directions=empty,
        images=empty,
        steps=jnp.int32(0),
        error=jnp.full_like(norm, -1),
    )
    end = lax.while_loop(lambda search: search.error < 0, extend, start)
    return jnp.where(end.error <= limit * norm, size * end.solution, jnp.nan)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def refused(outputs: Tree, inputs: object, reason: str) -> Tree:
    """Return `outputs`, and raise if they or the `inputs` are differentiated."""
    return outputs


@refused.defjvp
def _refuse(reason: str, primals: object, tangents: object) -> NoReturn:
    raise NotImplementedError(reason)


def first_order_only(tree: Tree, inputs: object = None) -> Tree:
    """Return `tree`, and raise if it or the `inputs` are differentiated. For use inside a derivative rule."""
    reason = "dalcrf has first derivatives of its results, and second derivatives of values and losses alone."
    return refused(tree, inputs, reason)


@jax.custom_jvp
def diagnostic(outputs: Tree, inputs: object) -> Tree:
    """Return `outputs`, which depend on `inputs` through the solver's path, and so have no derivative.

    They may travel through a differentiated function, as auxiliary output. Reverse mode raises if the
    result depends on them. Forward mode cannot know that, so their tangents are NaN.
    """
    return outputs


@diagnostic.defjvp
def _diagnostic_jvp(primals: tuple[Tree, object], tangents: tuple[Tree, object]) -> tuple[Tree, Tree]:
    link = sum(leaf.sum() for leaf in jax.tree.leaves(tangents[1]) if leaf.dtype != jax.dtypes.float0)

    def poison(zero: Array) -> Array:
        if zero.dtype == jax.dtypes.float0:
            return zero
        return jnp.broadcast_to(_no_derivative()(jnp.asarray(link)).astype(zero.dtype), zero.shape)

    return diagnostic(*primals), jax.tree.map(poison, tangents[0])


def _transpose(cotangent: Array, _: object) -> list[None]:
    if isinstance(cotangent, ad.Zero):
        return [None]
    raise NotImplementedError(
        "The gap, residual, history, bound and multipliers of a dalcrf result have no derivative. "
        "Use jax.lax.stop_gradient on them, or return them with has_aux."
    )


def _not_a_number(link: Array) -> Array:
    return jnp.full_like(link, jnp.nan)


@functools.cache
def _no_derivative() -> Callable[[Array], Array]:
    from jax.extend.core import Primitive  # It loads Pallas, which most programs need not wait for.

    primitive = Primitive("dalcrf_no_derivative")
    primitive.def_impl(_not_a_number)
    primitive.def_abstract_eval(lambda link: link)
    mlir.register_lowering(primitive, mlir.lower_fun(_not_a_number, multiple_results=False))
    batching.defvectorized(primitive)
    ad.deflinear2(primitive, _transpose)
    return primitive.bind
