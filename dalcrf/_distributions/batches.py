"""Batches of distributions. Each array has all the batch's axes first, and one that is shared has length 1.

A method is written for one member, and `for_each` applies it to all.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from dalcrf._data.arrays import Tensor, Tree, as_array, is_traced, namespace
from dalcrf._data.pytree import Pytree, public, static
from dalcrf._runtime.engine import TRACE, Backend, backend_for

Shape = tuple[int, ...]


@public()
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class KnownArray:
    """An array that stays concrete when it passes through `jit`, as what an engine plans from must."""

    data: bytes = dataclasses.field(repr=False)
    dtype: np.dtype
    shape: Shape


def kept_concrete(tree: Any) -> Any:
    """Make each array that is not traced a `KnownArray`."""

    def keep(array: Tensor) -> Any:
        return array if is_traced(array) else KnownArray(array.tobytes(), array.dtype, array.shape)

    return jax.tree.map(keep, jax.tree.map(as_array, tree))


def as_arrays(tree: Any) -> Any:
    """Undo `kept_concrete`."""

    def restore(leaf: Any) -> Tensor:
        return np.frombuffer(leaf.data, leaf.dtype).reshape(leaf.shape) if is_known(leaf) else leaf

    def is_known(leaf: Any) -> bool:
        return isinstance(leaf, KnownArray)

    return jax.tree.map(restore, tree, is_leaf=is_known)


def lifted(tree: Tree, axes: int) -> Tree:
    """Put so many axes of length 1 before those of each array."""
    return jax.tree.map(lambda array: array[(None,) * axes], tree)


def in_batch(array: Tensor, batch: Shape, member_axes: int, name: str) -> Tensor:
    """Give an array all of the batch's axes, and refuse one that does not broadcast to them."""
    padded = lifted(array, max(len(batch) + member_axes - array.ndim, 0))
    leading = padded.shape[: padded.ndim - member_axes]
    if len(leading) > len(batch) or any(
        size not in (1, whole) for size, whole in zip(leading, batch, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {list(array.shape)}, but the axes before its last {member_axes} must "
            f"broadcast to the batch, {list(batch)}."
        )
    return padded


def reordered(array: Tensor, source: Tensor | None, trailing: int = 0) -> Tensor:
    """Permute the axis before the `trailing` ones. `source` is [*batch, rows], or None to change nothing."""
    if source is None:
        return array
    index = source.reshape(*source.shape, *[1] * trailing)
    index = lifted(index, array.ndim - index.ndim)
    return namespace(array, source).take_along_axis(array, index, axis=-1 - trailing)


def edge_places(source: Tensor) -> Tensor:
    """Say where each edge of a chain went, given the `source` of its nodes, which puts the live ones first.

    No edge leads into the first live position, so it takes the masked edge into the chain's start.
    """
    target = source.argsort(axis=-1)
    return (target + (target == 0) * target[..., :1])[..., 1:] - 1


class Query(Pytree):
    """A call of a function on each member of a batch: `function(*arguments, *settings)`."""

    function: Callable[..., Any] = static()
    arguments: tuple
    settings: tuple = static()
    batch: Shape = static()


def for_each(query: Query, *, compiled: bool) -> Any:
    """Stack the members' results. Unless it is `compiled`, a concrete batch is solved a member at a time."""
    backend = backend_for(query)
    if compiled:
        return backend.call(_mapped, query)
    return _mapped(query, backend)


def _mapped(query: Query, backend: Backend = TRACE) -> Any:
    if not query.batch:
        return query.function(*query.arguments, *query.settings)
    inner = query.replace(batch=query.batch[1:])
    return map_members(partial(_mapped, backend=backend), inner, query.batch[0], backend)


def map_members(
    function: Callable[[Tree], Any], tree: Tree, members: int, backend: Backend, *, in_turn: bool = False
) -> Any:
    """Map a function over the first axis of a tree's arrays. One of length 1 is shared, and stays concrete.

    The host solves a member at a time. So does a trace `in_turn`, and otherwise it solves all under `vmap`.
    """
    arrays, structure = jax.tree.flatten(tree)
    varying = [None if len(array) == 1 else array for array in arrays]

    def answer(rows: list[Tensor | None]) -> Any:
        member = [array[0] if row is None else row for array, row in zip(arrays, rows, strict=True)]
        return function(jax.tree.unflatten(structure, member))

    if backend is TRACE and in_turn:
        return jax.lax.scan(lambda _, rows: (None, answer(rows)), None, varying, members)[1]
    if backend is TRACE or not members:
        return jax.vmap(answer, axis_size=members)(varying)
    varying = jax.tree.map(as_array, varying)
    results = [answer(jax.tree.map(itemgetter(index), varying)) for index in range(members)]
    return jax.tree.map(lambda *rows: np.stack(rows), *results)
