"""What a solve needs inside its caller's program: loops under `vmap`, calls to NumPy, and `shard_map`."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_batching import custom_vmap
from jax.interpreters import ad, batching, mlir

from dalcrf._data.arrays import Flag, Tree, is_traced
from dalcrf._kernels.platforms import any_member, by_platform


def repeat(going: Callable[[Tree], Flag], body: Callable[[Tree], Tree], carry: Tree) -> Tree:
    """Apply `body` while `going`.

    Under `vmap`, `lax.while_loop` would batch every counter, and so turn each block lookup into a gather.
    Here the loop runs until all members of the batch are done, and counters stay shared. The body must use
    `freeze` on whatever a finished member should keep.
    """
    return lax.while_loop(lambda carry: any_member(going(carry)), body, carry)


@custom_vmap
def unless_batched(single: Tree, batched: Tree) -> Tree:
    """Return `single`, or under `vmap` the other."""
    return single


@unless_batched.def_vmap
def _under_vmap(size: int, has_axis: Sequence[Any], single: Tree, batched: Tree) -> tuple[Tree, Any]:
    return batched, has_axis[1]


def freeze(done: Flag, old: Tree, new: Tree) -> Tree:
    """Inside `repeat`, keep `old` for the members of a batch that are done. Unbatched, this is `new`."""
    return unless_batched(new, jax.tree.map(partial(jnp.where, done), old, new))


def call_back(function: Callable[..., Tree], state: Tree, *arguments: object) -> Tree:
    """Return `function(state, *arguments)`, which takes NumPy arrays and gives a tree like `state`.

    `jax.pure_callback` copies its arguments on the CPU's own threads, and waits for ever if the program holds
    them all. So on a CPU the function reads the program's buffers. Either callback runs on a thread that
    knows nothing of `jax.enable_x64`, so numbers travel as 32-bit words.
    """
    from jax.experimental.buffer_callback import buffer_callback

    inputs, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, (state, *arguments)))
    types = [*map(jax.typeof, inputs)]  # The results have the types of the first few, which are the state's.
    x64 = jax.config.read("jax_enable_x64")

    def on_words(*words: Any) -> list[np.ndarray]:
        arrays = [
            np.asarray(given).copy().view(like.dtype).reshape(like.shape)
            for given, like in zip(words, types, strict=True)
        ]
        with jax.enable_x64(x64):
            results = jax.tree.leaves(function(*jax.tree.unflatten(structure, arrays)))
        return [_words(np.asarray(new, like.dtype)) for new, like in zip(results, types, strict=False)]

    def on_buffers(_: object, buffers: list[Any], *words: Any) -> None:
        for buffer, result in zip(buffers, on_words(*words), strict=True):
            np.asarray(buffer)[...] = result

    words = [lax.bitcast_convert_type(x, np.uint32) if x.dtype.itemsize == 8 else x for x in inputs]
    shapes = words[: len(jax.tree.leaves(state))]
    results = by_platform(
        lambda: buffer_callback(on_buffers, shapes, vmap_method="sequential")(*words),
        lambda: jax.pure_callback(on_words, shapes, *words, vmap_method="sequential"),
    )
    results = [lax.bitcast_convert_type(new, like.dtype) for new, like in zip(results, types, strict=False)]
    return jax.tree.unflatten(jax.tree.structure(state), results)


def _words(array: np.ndarray) -> np.ndarray:
    return array[..., None].copy().view(np.uint32) if array.dtype.itemsize == 8 else array


def as_on_one_device(function: Callable[..., Tree], *arguments: object) -> Tree:
    """Call a function whose results vary along every axis that any argument varies along.

    Inside `jax.shard_map`, a value's type says along which axes it varies, and a loop must keep the types of
    its carry. A solve uses no collective, so it is traced as if nothing varied, and its results get their
    types back.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return function(*arguments)
    fixed = jnp.zeros((), bool)
    varying = sum(
        (jnp.zeros_like(leaf, bool, ()) for leaf in jax.tree.leaves(arguments) if is_traced(leaf)), fixed
    )

    def forget(array: Array) -> Array:
        # This makes a shared argument vary first, so that its derivative is summed over the devices.
        return _retype()(jnp.where(varying, array, array), varying, fixed) if is_traced(array) else array

    def recall(array: Array) -> Array:
        return _retype()(array, fixed, varying) if is_traced(array) else array

    return jax.tree.map(recall, function(*jax.tree.map(forget, arguments)))


def _retyped_type(array: ShapedArray, _: ShapedArray, new: ShapedArray) -> ShapedArray:
    return new.update(shape=array.shape, dtype=array.dtype, weak_type=array.weak_type)


def _retype_transposed(cotangent: Array, _: object, old: Array, new: Array) -> list[Array | None]:
    return [None if isinstance(cotangent, ad.Zero) else _retype()(cotangent, new, old), None, None]


def _retype_batched(operands: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int | None]:
    return _retype()(*operands), axes[0]


@functools.cache
def _retype() -> Callable[..., Array]:
    """Return the identity on a first operand. Two more are scalars that have its old type and its new one."""
    from jax.extend.core import Primitive  # It loads Pallas, which most programs need not wait for.

    primitive = Primitive("dalcrf_retype")
    primitive.def_impl(lambda array, old, new: array)
    primitive.def_abstract_eval(_retyped_type)
    mlir.register_lowering(primitive, lambda _, array, old, new: [array])
    ad.defjvp(primitive, lambda tangent, _, old, new: primitive.bind(tangent, old, new), None, None)
    ad.primitive_transposes[primitive] = _retype_transposed
    batching.primitive_batchers[primitive] = _retype_batched
    return primitive.bind
