"""Loops inside a compiled program that stay cheap under `vmap`."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from dalcrf._data.shapes import Flag

Carry = TypeVar("Carry")


def repeat(going: Callable[[Carry], Flag], body: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Apply `body` while `going`.

    Under `vmap`, `lax.while_loop` would batch every counter, and so turn each block lookup into a gather.
    Here the loop runs until all members of the batch are done, and counters stay shared. The body must use
    `freeze` on whatever a finished member should keep.
    """
    return lax.while_loop(lambda carry: _any_member(going(carry)), body, carry)


@jax.custom_batching.custom_vmap
def _any_member(flag: Array) -> Array:
    return flag


@_any_member.def_vmap
def _any_member_batched(size: int, batched: Sequence[bool], flags: Array) -> tuple[Array, bool]:
    return _any_member(flags.any()), False


@jax.custom_batching.custom_vmap
def unless_batched(own: Array, shared: Array) -> Array:
    """Return `own`, or under `vmap` the value that all members of the batch share."""
    return own


@unless_batched.def_vmap
def _unless_batched_batched(
    size: int, batched: Sequence[bool], own: Array, shared: Array
) -> tuple[Array, bool]:
    return shared, batched[1]


def freeze(done: Flag, old: Carry, new: Carry) -> Carry:
    """Inside `repeat`, keep `old` for the members of a batch that are done. Unbatched, this is `new`."""
    return jax.tree.map(lambda old, new: _freeze(done, old, new), old, new)


@jax.custom_batching.custom_vmap
def _freeze(done: Array, old: Array, new: Array) -> Array:
    return new


@_freeze.def_vmap
def _freeze_batched(
    size: int, batched: Sequence[bool], done: Array, old: Array, new: Array
) -> tuple[Array, bool]:
    axes = [0 if flag else None for flag in batched]
    return jax.vmap(jnp.where, axes)(done, old, new), True
