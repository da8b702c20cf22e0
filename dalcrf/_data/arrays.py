"""The arrays that pass through the package: their named shapes, and what works on any.

A value is a NumPy array while it is prepared on the host, which compiles nothing and keeps a first call
quick. Under `jit`, `vmap` and `grad` the same code runs on `jax.numpy`. The functions here take both, so
their callers need not ask. Type checkers cannot follow that choice, so for them `Tensor` allows anything.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

if TYPE_CHECKING:
    Tensor: TypeAlias = Any
else:
    Tensor = jax.Array | np.ndarray

Namespace: TypeAlias = Any
"""The module `numpy` or `jax.numpy`."""

Scalar: TypeAlias = Float[Tensor, ""]
Count: TypeAlias = Int[Tensor, ""]
Flag: TypeAlias = Bool[Tensor, ""]
Seed: TypeAlias = UInt32[Tensor, "2"]

# As users hold them: a row per clique.
EdgeList: TypeAlias = Int[Tensor, "edges 2"]
Scopes: TypeAlias = Int[Tensor, "factors ends"]
Labels: TypeAlias = Int[Tensor, " nodes"]
Mask: TypeAlias = Bool[Tensor, " cliques"]
NodeRows: TypeAlias = Float[Tensor, "nodes labels"]
EdgeRows: TypeAlias = Float[Tensor, "edges labels labels"]

# As the kernels hold them: the clique axis last, so that vector lanes run across cliques.
PerClique: TypeAlias = Float[Tensor, " cliques"]
Tables: TypeAlias = Float[Tensor, "*table cliques"]
EdgeTables: TypeAlias = Float[Tensor, "labels labels edges"]
AtEnds: TypeAlias = Float[Tensor, "ends labels cliques"]
Ends: TypeAlias = Int[Tensor, "ends cliques"]
Kept: TypeAlias = Int[Tensor, "*ends kept cliques"]
Degrees: TypeAlias = Float[Tensor, "*ends cliques"]

Weights: TypeAlias = tuple[Tensor, ...]
"""The node weights W, the edge weights V and those of each group of factors, or anything of their shapes."""


Tree = TypeVar("Tree")

FORBIDDEN = -1e30
"""Stands for a score of -inf. Its entry holds exactly 0, which times -inf would be NaN."""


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
    if array.dtype.kind not in ("biu" if is_traced(array) else "biuf"):
        raise TypeError(f"{name} must hold integers, but has dtype {array.dtype}.")
    if is_traced(array):
        if not np.can_cast(array.dtype, np.int32):  # What is out of range must not wrap into it.
            array = array.clip(max(jnp.iinfo(array.dtype).min, -2), 2**31 - 1)
        return array.astype(np.int32)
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
    return pad_axis(array, 0, rows, fill)


def pad_lanes(array: Tensor, count: int) -> Tensor:
    """Lengthen the last axis to `count`, with zeros."""
    return pad_axis(array, -1, count)


def pad_axis(array: Tensor, axis: int, length: int, fill: float = 0) -> Tensor:
    """Lengthen one axis."""
    if length == array.shape[axis]:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, length - array.shape[axis]
    return namespace(array).pad(array, widths, constant_values=fill)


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


def cliques_last(array: Tensor) -> Tensor:
    """Move the clique axis from where users have it to where the maths has it."""
    return array.transpose(*range(1, array.ndim), 0)


def cliques_first(array: Tensor) -> Tensor:
    """Undo `cliques_last`."""
    return array.transpose(-1, *range(array.ndim - 1))


def max_normalise(tables: Tables) -> tuple[Tables, PerClique]:
    """Subtract each table's best score, since float32 could not hold the differences beside a large one.

    Also return those best scores, with no derivative. A table that allows nothing becomes all 0.
    """
    xp = namespace(tables)
    best = constant(tables).max(_axes(tables))
    dead = best <= FORBIDDEN
    tables = tables - xp.where(dead, 0, best)
    return tables if surely(~dead.any()) else xp.where(dead, 0, tables), best


def max_normalised_rows(rows: NodeRows) -> NodeRows:
    """Subtract the best score from each row that allows some label."""
    best = constant(rows).max(1, keepdims=True)
    return rows - namespace(rows).where(best > FORBIDDEN, best, 0)


def worst(tables: Tables) -> PerClique:
    """Return each max-normalised table's lowest score that is not forbidden."""
    return tables.min(_axes(tables), where=tables > FORBIDDEN, initial=0)


def top_two_margins(tables: Tables) -> PerClique:
    """Return how far each max-normalised table's best score lies above its next, or inf if all are equal."""
    return -tables.max(_axes(tables), where=tables < 0, initial=-np.inf)


def finite(scores: Tables) -> Tables:
    """Put `FORBIDDEN` in the place of -inf."""
    return namespace(scores).maximum(scores, np.array(FORBIDDEN, scores.dtype))


def _axes(tables: Tables) -> tuple[int, ...]:
    return tuple(range(tables.ndim - 1))


def scale(scores: Tensor, factor: Scalar) -> Tensor:
    """Multiply scores by a positive number. Forbidden ones become `FORBIDDEN`, with no derivative."""
    xp = namespace(scores, factor)
    allowed = scores > FORBIDDEN
    return xp.where(allowed, xp.maximum(xp.where(allowed, scores, 0) * factor, FORBIDDEN), FORBIDDEN)
