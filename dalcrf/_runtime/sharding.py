"""Running inside `jax.shard_map`.

There a value's type says along which axes it varies, and a loop must keep the types of its carry. A solve
uses no collective, so it is traced as if nothing varied, and its results get their types back.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching, mlir

from dalcrf._data.arrays import is_traced

Tree = TypeVar("Tree")


def as_on_one_device(function: Callable[..., Tree], *arguments: object) -> Tree:
    """Call a function whose results vary along every axis that any argument varies along."""
    tracers = list(filter(is_traced, jax.tree.leaves(arguments)))
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        return function(*arguments)
    fixed = jnp.zeros((), bool)
    varying = sum((jnp.zeros_like(leaf, bool, ()) for leaf in tracers), fixed)

    def forget(array: Array) -> Array:
        # This makes a shared argument vary first, so that its derivative is summed over the devices.
        return _retype()(jnp.where(varying, array, array), varying, fixed) if is_traced(array) else array

    def recall(array: Array) -> Array:
        return _retype()(array, fixed, varying) if is_traced(array) else array

    return jax.tree.map(recall, function(*jax.tree.map(forget, arguments)))


def _type(
    array: jax.core.ShapedArray, _: jax.core.ShapedArray, new: jax.core.ShapedArray
) -> jax.core.ShapedArray:
    return new.update(shape=array.shape, dtype=array.dtype, weak_type=array.weak_type)


def _transpose(cotangent: Array, _: object, old: Array, new: Array) -> list[Array | None]:
    return [None if isinstance(cotangent, ad.Zero) else _retype()(cotangent, new, old), None, None]


def _batched(operands: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int | None]:
    return _retype()(*operands), axes[0]


@functools.cache
def _retype() -> Callable[..., Array]:
    """Return the identity on a first operand. Two more are scalars that have its old type and its new one."""
    from jax.extend.core import Primitive  # It loads Pallas, which most programs need not wait for.

    primitive = Primitive("dalcrf_retype")
    primitive.def_impl(lambda array, old, new: array)
    primitive.def_abstract_eval(_type)
    mlir.register_lowering(primitive, lambda _, array, old, new: [array])
    ad.defjvp(primitive, lambda tangent, _, old, new: primitive.bind(tangent, old, new), None, None)
    ad.primitive_transposes[primitive] = _transpose
    batching.primitive_batchers[primitive] = _batched
    return primitive.bind
