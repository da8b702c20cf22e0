"""Arrays that stay on the host until they are traced.

Preparing data with NumPy compiles nothing, which keeps a first call quick. The same code runs on
`jax.numpy` under `jit`, `vmap` and `grad`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_traced(*trees: Any) -> bool:
    """Say whether any leaf is a JAX tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: Any) -> Any:
    """Return `jax.numpy` if any leaf is traced, and NumPy otherwise."""
    return jnp if is_traced(*trees) else np


def as_array(values: Any) -> Any:
    """Return a tracer or a NumPy array."""
    try:
        return values if isinstance(values, jax.core.Tracer) else np.asarray(values)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)


def float_type(*arrays: Any) -> np.dtype:
    """Return JAX's canonical float type for these arrays, at least float32."""
    return jnp.result_type(np.float32, *(jax.dtypes.canonicalize_dtype(array.dtype) for array in arrays))


def as_floats(values: Any, name: str) -> Any:
    """Convert to the canonical float type, or raise if the values are not real numbers."""
    array = as_array(values)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"{name} must hold real numbers, but has dtype {array.dtype}.")
    return array.astype(float_type(array), copy=False)


def as_integers(values: Any, name: str) -> Any:
    """Convert to int32, or raise if that would change a value."""
    array = as_array(values)
    if is_traced(array):
        if jnp.issubdtype(array.dtype, jnp.inexact):
            raise TypeError(f"{name} must hold integers, but has dtype {array.dtype}.")
        return array.astype(np.int32)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold integers, but has dtype {array.dtype}.")
    with np.errstate(invalid="ignore"):
        integers = array.astype(np.int32, copy=False)
    if (integers != array).any():
        raise ValueError(f"{name} must hold 32-bit integers, but holds {array[integers != array][0]}.")
    return integers


def pad_rows(array: Any, rows: int, fill: float = 0) -> Any:
    """Lengthen the first axis to `rows`."""
    if rows == len(array):
        return array
    widths = [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1)
    return namespace(array).pad(array, widths, constant_values=fill)


def sum_by(index: Any, values: Any, length: int) -> Any:
    """Add up the scalars in `values` that share an index."""
    if is_traced(index, values):
        return jax.ops.segment_sum(values.ravel(), index.ravel(), length)
    return np.bincount(np.ravel(index), np.ravel(values), length)[:length].astype(values.dtype)
