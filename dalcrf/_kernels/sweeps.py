"""Loops over blocks, written so that XLA neither copies all blocks nor runs a block's kernels slowly."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import namespace
from dalcrf._data.shapes import Count, Tensor
from dalcrf._kernels.blocks import scramble
from dalcrf._kernels.fusion import in_big_loop

Block = TypeVar("Block")
Carry = TypeVar("Carry")
Output = TypeVar("Output")

_PIECE = 1 << 16  # So many entries stay in the cache.


def take(blocks: Block, index: Count) -> Block:
    """Take one block of each array, or its only one."""

    def one(array: Tensor) -> Tensor:
        if len(array) == 1:
            return array[0]
        return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)

    return jax.tree.map(one, blocks)


def put(blocks: Block, index: Count, block: Block) -> Block:
    """Replace one block of each array."""

    def one(array: Tensor, new: Tensor) -> Tensor:
        return lax.dynamic_update_index_in_dim(array, new, index, 0, allow_negative_indices=False)

    return jax.tree.map(one, blocks, block)


def scan_blocks(
    visit: Callable[[Carry, Block], tuple[Carry, Output]], carry: Carry, blocks: Block
) -> tuple[Carry, Output]:
    """Like `lax.scan`, but an array with one block serves every turn."""
    indices = jnp.arange(max(map(len, jax.tree.leaves(blocks))))
    return lax.scan(lambda carry, index: visit(carry, take(blocks, in_big_loop(index))), carry, indices)


def map_blocks(function: Callable[..., Output], *blocks: object) -> Output:
    """Apply a function to one block of each argument at a time, and stack the results."""
    return scan_blocks(lambda _, block: (None, function(*block)), None, blocks)[1]


def in_pieces(function: Callable[[Block], Output], cliques: Block, entries: int) -> Output:
    """Apply a function that forms so many `entries` for each clique to a few cliques at a time.

    Its arguments and results have the clique axis last. An argument that all share has length 1 there.
    Derivatives form the entries again, and do not keep them.
    """
    count, size = max(array.shape[-1] for array in jax.tree.leaves(cliques)), max(_PIECE // entries, 16)
    if count <= size:
        return function(cliques)
    xp = namespace(cliques)

    def piece(first: Count) -> Output:
        def cut(array: Tensor) -> Tensor:
            if array.shape[-1] == 1:
                return array
            if xp is np:
                return array[..., first : first + size]
            return lax.dynamic_slice_in_dim(array, first, size, -1, allow_negative_indices=False)

        return function(jax.tree.map(cut, cliques))

    def join(pieces: Tensor) -> Tensor:
        flat = xp.moveaxis(pieces, 0, -2).reshape(*pieces.shape[1:-1], -1)
        return xp.concatenate([flat[..., :-size], flat[..., -(count % size or size) :]], -1)

    # The last piece overlaps the one before it.
    firsts = np.minimum(np.arange(0, count, size, dtype=np.int32), count - size)
    if xp is np:
        return jax.tree.map(lambda *pieces: join(np.stack(pieces)), *map(piece, firsts))
    return jax.tree.map(join, lax.map(jax.checkpoint(piece), firsts))


def sweep(
    update: Callable[[Count, Block, Carry], tuple[Block, Carry]], blocks: Block, carry: Carry, seed: Array
) -> tuple[Block, Carry]:
    """Replace each block once, in random order, by `update(index, block, carry)`."""
    count = len(jax.tree.leaves(blocks)[0])
    # A random first block, and a random stride that is prime to the count, compile faster than a shuffle.
    strides = np.array([stride for stride in range(1, count + 1) if math.gcd(stride, count) == 1], np.uint32)
    seed = scramble(seed)
    stride = jnp.asarray(strides)[(seed >> 16) % len(strides)]

    def visit(_: Count, state: tuple[Block, Carry, Count, Block]) -> tuple[Block, Carry, Count, Block]:
        # Each turn reads the next block after its own write. The other order makes XLA copy all blocks.
        blocks, carry, index, block = state
        block, carry = update(index, block, carry)
        blocks = put(blocks, index, block)
        index = in_big_loop((index + stride) % count)
        return blocks, carry, index, take(blocks, index)

    return lax.fori_loop(0, count, visit, (blocks, carry, seed % count, take(blocks, seed % count)))[:2]
