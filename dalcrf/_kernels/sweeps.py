"""Loops over blocks, written so that XLA neither copies all blocks nor runs a block's kernels slowly."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from dalcrf._data.arrays import Count, Tensor
from dalcrf._kernels.fusion import in_big_loop
from dalcrf._kernels.platforms import ACCELERATED_ENTRIES, runs_on_accelerator

Block = TypeVar("Block")
Carry = TypeVar("Carry")
Output = TypeVar("Output")

Used: TypeAlias = Int[Tensor, "1"] | None  # How many blocks come before the spare ones, if there may be any.

_PRIMES = np.array([1000003, 1299709, 2750159, 4256233, 5800079, 7368787, 8960453, 15485863], np.uint32)

CACHED_ENTRIES = 1 << 16
"""So many entries stay in a CPU's cache."""


def take(blocks: Block, index: Count) -> Block:
    """Take one block of each array, or its only one."""

    def one(array: Array) -> Array:
        if len(array) == 1:
            return array[0]
        return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)

    return jax.tree.map(one, blocks)


def put(blocks: Block, index: Count, block: Block) -> Block:
    """Replace one block of each array."""

    write = partial(lax.dynamic_update_index_in_dim, index=index, axis=0, allow_negative_indices=False)
    return jax.tree.map(write, blocks, block)


def window(cliques: Block, first: Count, width: int) -> Block:
    """Cut some cliques out of each array with the clique axis last. One that all share stays as it is."""

    def cut(array: Array) -> Array:
        if array.shape[-1] == 1:
            return array
        return lax.dynamic_slice_in_dim(array, first, width, -1, allow_negative_indices=False)

    return jax.tree.map(cut, cliques)


def scan_blocks(
    visit: Callable[[Carry, Block], tuple[Carry, Output]], carry: Carry, blocks: Block, used: Used = None
) -> tuple[Carry, Output]:
    """Like `lax.scan`, but an array with one block serves every turn. Spare blocks give zeros."""
    count = max(map(len, jax.tree.leaves(blocks)))

    def turn(index: Count, state: tuple[Carry, Output]) -> tuple[Carry, Output]:
        carry, output = once(state[0], take(blocks, in_big_loop(index)))
        return carry, put(state[1], index, output)

    once = jax.jit(visit)  # So that its shapes cost no second trace.
    shapes = once.eval_shape(carry, take(blocks, np.int32(0)))[1]
    outputs = jax.tree.map(lambda like: jnp.zeros((count, *like.shape), like.dtype), shapes)
    return lax.fori_loop(np.int32(0), np.int32(count) if used is None else used[0], turn, (carry, outputs))


def map_blocks(function: Callable[..., Output], *blocks: object) -> Output:
    """Apply a function to one block of each argument at a time, and stack the results."""
    return scan_blocks(lambda _, block: (None, function(*block)), None, blocks)[1]


def in_pieces(function: Callable[..., Output], entries: int, *cliques: object) -> Output:
    """Apply a function that forms so many `entries` for each clique to a few cliques at a time.

    Its arguments and results have the clique axis last. An argument that all share has length 1 there.
    Derivatives form the entries again, and do not keep them.
    """
    count = max(array.shape[-1] for array in jax.tree.leaves(cliques))
    size = max((ACCELERATED_ENTRIES if runs_on_accelerator() else CACHED_ENTRIES) // entries, 16)
    if count <= size:
        return function(*cliques)

    @jax.checkpoint
    def piece(first: Count) -> Output:
        return function(*window(cliques, first, size))

    def join(pieces: Array) -> Array:
        flat = jnp.moveaxis(pieces, 0, -2).reshape(*pieces.shape[1:-1], -1)
        return jnp.concatenate([flat[..., :-size], flat[..., -(count % size or size) :]], -1)

    # The last piece overlaps the one before it.
    firsts = np.minimum(np.arange(0, count, size, dtype=np.int32), count - size)
    return jax.tree.map(join, lax.map(piece, firsts))


def sweep(
    update: Callable[[Count, Block, Carry], tuple[Block, Carry]],
    blocks: Block,
    carry: Carry,
    seed: Array,
    used: Used = None,
) -> tuple[Block, Carry]:
    """Replace each block once, in random order, by `update(index, block, carry)`."""
    count = len(jax.tree.leaves(blocks)[0]) if used is None else used[0].astype(np.uint32)
    # A random first block, and a random stride that is prime to the count, compile faster than a shuffle.
    seed = scramble(seed)
    stride = jnp.asarray(_PRIMES)[(seed >> 16) % len(_PRIMES)]

    def visit(_: Count, state: tuple[Block, Carry, Count, Block]) -> tuple[Block, Carry, Count, Block]:
        # Each turn reads the next block after its own write. The other order makes XLA copy all blocks.
        blocks, carry, index, block = state
        block, carry = update(index, block, carry)
        blocks = put(blocks, index, block)
        index = in_big_loop((index + stride) % count)
        return blocks, carry, index, take(blocks, index)

    first = seed % count
    return lax.fori_loop(0 * count, count, visit, (blocks, carry, first, take(blocks, first)))[:2]


def scramble(integers: Tensor) -> Tensor:
    """Map integers to pseudo-random uint32 values, one to one. Files of formats 1 and 2 depend on which."""
    hashed = integers.astype(np.uint32) * np.uint32(2654435769)
    hashed = (hashed ^ (hashed >> 15)) * np.uint32(2246822519)
    return hashed ^ (hashed >> 13)
