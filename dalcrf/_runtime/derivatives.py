"""Derivatives that do not exist, or are not implemented, must never pass for zero."""

import functools
from collections.abc import Callable
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching, mlir

Tree = TypeVar("Tree")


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
