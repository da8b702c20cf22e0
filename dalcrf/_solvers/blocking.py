"""How many blocks `IDAL` cuts a problem into, and how it visits them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._kernels.blocks import Blocks, bucket, scramble
from dalcrf._kernels.fusion import in_big_loop
from dalcrf._method.problem import put, take
from dalcrf._method.task import Layout, Sizes

# The numbers in one block. On CPU a block's temporaries should stay in the cache; an accelerator wants the
# largest blocks whose temporaries are still small beside its memory.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 100_000, 30_000_000


def choose_layout(sizes: Sizes, blocks: int | None) -> Layout:
    """Cut the nodes and the edges into `blocks` blocks each, or choose how many."""
    tables = sizes.labels, sizes.labels**2
    return Layout(
        *(
            _cut(*side, blocks, sizes.bucketed)
            for side in zip(sizes[:2], tables, sizes.features, sizes.weights, strict=True)
        )
    )


def _cut(cliques: int, table: int, features: int, weights: int, number: int | None, bucketed: bool) -> Blocks:
    # Small problems take longer to compile than to solve, so they are always padded to share programs.
    slots = bucket(cliques) if bucketed or cliques <= 1024 else cliques
    if number is None:
        limit = _CPU_BLOCK if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK
        number = min(-(-slots * table // limit), max(slots // 64, 1))
        if weights:
            # Blocks that share weights take longer steps the more of them there are, but each step also
            # touches every weight.
            number = min(
                max(number, min(slots // 32, 16)), max(slots * table * max(features, 1) // (4 * weights), 4)
            )
    return Blocks.of(slots, number)._replace(cliques=cliques)


def sweep(update: Callable[[Array, Any, Any], Any], arrays: Any, carry: Any, seed: Array) -> Any:
    """Replace each block of the arrays once, in random order, by `update(index, block, carry)`."""
    count = len(jax.tree.leaves(arrays)[0])
    # A random first block, and a random stride that is prime to the count, compile faster than a shuffle.
    strides = np.array([stride for stride in range(1, count + 1) if math.gcd(stride, count) == 1], np.uint32)
    seed = scramble(seed)
    stride = jnp.asarray(strides)[(seed >> 16) % len(strides)]

    def fetch(arrays: Any, index: Array) -> Any:
        return jax.tree.map(lambda blocks: take(blocks, index), arrays)

    def visit(_: Array, state: Any) -> Any:
        # Each turn reads the next block after its own write. The other order makes XLA copy all blocks.
        arrays, carry, index, block = state
        block, carry = update(index, block, carry)
        arrays = jax.tree.map(lambda blocks, new: put(blocks, index, new), arrays, block)
        index = in_big_loop((index + stride) % count)
        return arrays, carry, index, fetch(arrays, index)

    return lax.fori_loop(0, count, visit, (arrays, carry, seed % count, fetch(arrays, seed % count)))[:2]
