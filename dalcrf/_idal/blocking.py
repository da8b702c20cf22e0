"""How many blocks `IDAL` cuts a problem into."""

import math
from collections.abc import Callable
from functools import partial

import jax

from dalcrf._kernels.blocks import Blocks, bucket, close_bucket
from dalcrf._method.layout import Layout, Sizes

# The numbers in one block. On CPU a block's temporaries should stay in the cache; an accelerator wants the
# largest blocks whose temporaries are still small beside its memory.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 100_000, 30_000_000
_SMALL, _MOST_PADDED = 1024, 1.15
_LARGE_TABLE = 2_000  # A few tables with more entries are not padded.


def choose_layout(sizes: Sizes, blocks: int | None, kept: int | None = None) -> Layout:
    """Cut the nodes and each group into `blocks` blocks each, or choose how many. `kept` is R, with slots."""
    labels = kept or sizes.labels
    tables = [(sizes.nodes, (labels,)), (sizes.edges, (labels, labels)), *sizes.factors]
    nodes, edges, *factors = (
        _padded(count, partial(_cut, math.prod(table), width, weights, blocks), sizes, math.prod(table))
        for (count, table), width, weights in zip(tables, sizes.features, sizes.weights, strict=True)
    )
    return Layout(nodes, edges, tuple(factors))


def _padded(cliques: int, cut: Callable[[int], Blocks], sizes: Sizes, table: int) -> Blocks:
    if cliques == 0 or (table > _LARGE_TABLE and cliques < bucket(1)):
        return cut(max(cliques, 1))._replace(cliques=cliques)
    # Small problems take longer to compile than to solve, so they are always padded to share programs.
    if sizes.bucketed or cliques <= _SMALL:
        return cut(bucket(cliques))._replace(cliques=cliques)
    blocks = cut(close_bucket(cliques))._replace(cliques=cliques)
    return blocks if sizes.shared and blocks.number * blocks.size <= _MOST_PADDED * cliques else cut(cliques)


def _cut(table: int, features: int, weights: int, number: int | None, slots: int) -> Blocks:
    if number is None:
        limit = _CPU_BLOCK if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK
        number = min(-(-slots * table // limit), max(slots // 64, 1))
        if weights:
            # Blocks that share weights take longer steps the more of them there are, but each step also
            # touches every weight.
            number = min(
                max(number, min(slots // 32, 16)), max(slots * table * max(features, 1) // (4 * weights), 4)
            )
    return Blocks.of(slots, number)
