"""Calling NumPy from inside a compiled program."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._kernels.platforms import by_platform

Tree = TypeVar("Tree")


def call_back(function: Callable[..., Tree], state: Tree, *arguments: object) -> Tree:
    """Return `function(state, *arguments)`, which takes NumPy arrays and gives a tree like `state`.

    `jax.pure_callback` copies its arguments on the CPU's own threads, and waits for ever if the program holds
    them all. So on a CPU the function reads the program's buffers. Either callback runs on a thread that
    knows nothing of `jax.enable_x64`, so numbers travel as 32-bit words.
    """
    from jax.experimental.buffer_callback import buffer_callback

    inputs, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, (state, *arguments)))
    outputs = inputs[: len(jax.tree.leaves(state))]
    x64 = jax.config.read("jax_enable_x64")
    input_types, output_types = ([jax.typeof(array) for array in side] for side in (inputs, outputs))

    def on_words(*words: Any) -> list[np.ndarray]:
        arrays = [
            np.asarray(given).copy().view(like.dtype).reshape(like.shape)
            for given, like in zip(words, input_types, strict=True)
        ]
        with jax.enable_x64(x64):
            results = jax.tree.leaves(function(*jax.tree.unflatten(structure, arrays)))
        return [_words(np.asarray(new, like.dtype)) for new, like in zip(results, output_types, strict=True)]

    def on_buffers(_: object, results: list[Any], *words: Any) -> None:
        for buffer, result in zip(results, on_words(*words), strict=True):
            np.asarray(buffer)[...] = result

    words = [lax.bitcast_convert_type(x, np.uint32) if x.dtype.itemsize == 8 else x for x in inputs]
    shapes = words[: len(outputs)]
    results = by_platform(
        lambda: buffer_callback(on_buffers, shapes, vmap_method="sequential")(*words),
        lambda: jax.pure_callback(on_words, shapes, *words, vmap_method="sequential"),
    )
    results = [
        lax.bitcast_convert_type(result, like.dtype) if like.dtype.itemsize == 8 else result
        for result, like in zip(results, output_types, strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(state), results)


def _words(array: np.ndarray) -> np.ndarray:
    return array[..., None].copy().view(np.uint32) if array.dtype.itemsize == 8 else array
