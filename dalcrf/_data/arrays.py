"""Arrays that stay on the host until they are traced.

Preparing data with NumPy compiles nothing, which keeps a first call quick. The same code runs on
`jax.numpy` under `jit`, `vmap` and `grad`. These functions work on both, so their callers need not ask.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._data.shapes import Flag, Namespace, Tensor

Tree = TypeVar("Tree")


def is_traced(*trees: object) -> bool:
    """Say whether any leaf is a JAX tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: object) -> Namespace:
    """Return `jax.numpy` if any leaf is traced, and NumPy otherwise."""
    return jnp if is_traced(*trees) else np


def as_array(values: Any) -> Tensor:
    """Return a NumPy array or a tracer. One that is sharded along explicit mesh axes is gathered."""
    if not isinstance(values, jax.core.Tracer):
        try:
            array = np.asarray(values)
        except jax.errors.TracerArrayConversionError:
            values = jnp.asarray(values)
        else:  # TIFF, FITS and NIfTI files may be big-endian, which JAX does not take.
            return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    sharding = jax.typeof(values).sharding
    if any(sharding.spec):  # Edges may join any two rows, so no device can do with a part of them.
        return jax.sharding.reshard(values, sharding.update(spec=jax.sharding.PartitionSpec()))
    return values


def as_concrete(values: Any, error: Exception) -> np.ndarray:
    """Return a NumPy array, or raise `error` if the values are traced."""
    if is_traced(values):
        raise error
    return np.asarray(values)


def as_reals(values: Any, name: str) -> Tensor:
    """Return an array of the values' own type, or raise if they are not real numbers."""
    array = _retyped(values, name)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"{name} must hold real numbers, but has dtype {array.dtype}.")
    return array


def as_floats(values: Any, name: str) -> Tensor:
    """Convert real numbers to the canonical float type."""
    array = as_reals(values, name)
    return array.astype(float_type(array), copy=False)


@np.errstate(invalid="ignore", over="ignore")
def rounding_of(numbers: Tensor) -> Tensor:
    """Describe along a new last axis how floats fall short of some numbers.

    The first two entries add up to what `as_floats` takes from a number. The third is the doubt about the
    number itself: none if it is whole, and otherwise half of its last bit.
    """
    xp = namespace(numbers)
    dtype = float_type(numbers)
    rounded = numbers.astype(dtype)
    doubt = xp.zeros(numbers.shape, dtype)
    if jnp.issubdtype(numbers.dtype, jnp.floating):
        doubt = xp.where(numbers == xp.round(numbers), 0, abs(xp.spacing(numbers)) / 2)
    if xp is np:
        remainder = numbers.astype(np.float64) - rounded
    elif jnp.issubdtype(numbers.dtype, jnp.integer) and numbers.dtype.itemsize >= dtype.itemsize:
        last_bits = numbers % 2048  # Without them, the integer is a float.
        remainder = ((numbers - last_bits).astype(dtype) - rounded) + last_bits.astype(dtype)
    else:
        remainder = xp.zeros(numbers.shape, dtype)
    leading = remainder.astype(dtype)
    return xp.stack([leading, (remainder - leading).astype(dtype), doubt.astype(dtype)], -1)


def as_signed(values: Any, name: str) -> Tensor:
    """Convert scores to floats. They are often negated costs, which unsigned integers cannot hold."""
    array = _retyped(values, name)
    if jnp.issubdtype(array.dtype, jnp.unsignedinteger):
        raise TypeError(
            f"{name} has dtype {array.dtype}, and unsigned numbers wrap around when they are negated or "
            "subtracted. Convert to floats first, as in -costs.astype(float)."
        )
    return as_floats(array, name)


def as_integers(values: Any, name: str) -> Tensor:
    """Convert to int32, or raise if that would change a value."""
    array = _retyped(values, name)
    if is_traced(array):
        if jnp.issubdtype(array.dtype, jnp.inexact):
            raise TypeError(f"{name} must hold integers, but has dtype {array.dtype}.")
        if not np.can_cast(array.dtype, np.int32):  # What is out of range must not wrap into it.
            array = array.clip(max(jnp.iinfo(array.dtype).min, -2), 2**31 - 1)
        return array.astype(np.int32)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold integers, but has dtype {array.dtype}.")
    with np.errstate(invalid="ignore"):
        integers = array.astype(np.int32, copy=False)
    if (integers != array).any():
        raise ValueError(f"{name} must hold 32-bit integers, but holds {array[integers != array][0]}.")
    return integers


def _retyped(values: Any, name: str) -> Tensor:
    """Give objects the type of what they hold, as in a data frame of mixed columns. Masked ones are NaN."""
    try:
        array = as_array(values)
        array = np.array(array.tolist()) if array.dtype == object and array.size else array
    except ValueError as error:
        raise ValueError(
            f"The rows of {name} differ in length. Pad them to one: features with 0, labels with -1, and "
            "scores with -inf, which forbids the labels that a node does not have."
        ) from error
    if np.ma.is_masked(values):
        return np.where(values.mask, np.nan, array)
    return array


def float_type(*arrays: Tensor) -> np.dtype:
    """Return JAX's canonical float type for these arrays, at least float32."""
    return jnp.result_type(np.float32, *(jax.dtypes.canonicalize_dtype(array.dtype) for array in arrays))


def surely(flag: Flag) -> bool:
    """Say whether a flag is known to be true, which a traced one is not. It guards shortcuts and errors."""
    return not is_traced(flag) and bool(flag)


def possibly(mask: Tensor) -> np.ndarray:
    """Mark the entries that may be true, which all traced ones may."""
    return np.ones(mask.shape, bool) if is_traced(mask) else mask


def refuse(bad: Tensor, message: Callable[[int], str]) -> None:
    """Raise if an entry of `bad` is known to be true. `message` gets the first one's row."""
    if surely(namespace(bad).any(bad)):
        raise ValueError(message(int(np.argwhere(np.atleast_1d(bad))[0, 0])))


def nan_unless(valid: Flag, values: Tensor) -> Tensor:
    """Return the values, or NaN for invalid input. Derivatives are NaN too, where a `where` would give 0."""
    return values if surely(valid) else values * namespace(valid).where(valid, 1, np.nan).astype(values.dtype)


def constant(tree: Tree) -> Tree:
    """Return the same values with no derivative."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def pad_rows(array: Tensor, rows: int, fill: float = 0) -> Tensor:
    """Lengthen the first axis to `rows`."""
    if rows == len(array):
        return array
    widths = [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1)
    return namespace(array).pad(array, widths, constant_values=fill)


def pad_lanes(array: Tensor, count: int) -> Tensor:
    """Lengthen the last axis to `count`, with zeros."""
    widths = [(0, 0)] * (array.ndim - 1) + [(0, count - array.shape[-1])]
    return namespace(array).pad(array, widths) if widths[-1][1] else array


def take_rows(array: Tensor, rows: Tensor, fill: float) -> Tensor:
    """Look up rows, with `fill` for those past the end."""
    array = pad_rows(array, max(len(array), 1), fill)
    if is_traced(array, rows):
        return jnp.take(array, rows, axis=0, fill_value=fill)
    taken = np.take(np.asarray(array), rows, axis=0, mode="clip")
    taken[rows >= len(array)] = fill
    return taken


def divide(numerator: Tensor, denominator: Tensor, otherwise: Tensor = 0.0) -> Tensor:
    """Divide where the denominator is positive, with no NaN elsewhere, in derivatives either."""
    xp = namespace(numerator, denominator, otherwise)
    positive = denominator > 0
    return xp.where(positive, numerator / xp.where(positive, denominator, 1), otherwise)
