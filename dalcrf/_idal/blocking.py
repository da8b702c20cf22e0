"""How many blocks `IDAL` cuts a problem into."""

import math
from collections.abc import Callable
from functools import partial

from dalcrf._kernels.blocks import Blocks, bucket, buckets, close_bucket
from dalcrf._method.layout import Layout, Sizes

# The numbers in one block. On CPU a block's temporaries should stay in the cache; an accelerator wants the
# largest blocks whose temporaries are still small beside its memory.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 100_000, 30_000_000
_SMALL = 1024  # So few cliques take longer to compile than to solve, and are always padded.
_FEW_NUMBERS = 1 << 21  # Up to so many, spare blocks cost little memory, and so may be many.
_LARGE_TABLE = 2_000  # A few tables with more entries are not padded.


def choose_layout(sizes: Sizes, blocks: int | None, kept: int | None = None) -> Layout:
    """Cut the nodes and each group into `blocks` blocks each, or choose how many. `kept` is R, with slots."""
    labels = kept or sizes.labels
    counts = sizes.nodes, sizes.edges, *(count for count, _ in sizes.factors)
    tables = labels, labels**2, *(math.prod(table) for _, table in sizes.factors)
    few = sum(n * (t + f) for n, t, f in zip(counts, tables, sizes.features, strict=True)) <= _FEW_NUMBERS
    rooms = buckets(*counts) if few else map(close_bucket, counts)
    sides = zip(counts, rooms, tables, sizes.features, sizes.weights, strict=True)
    layout = []
    for count, room, table, width, weights in sides:
        cut = partial(_cut, table, width, weights, blocks, sizes.accelerator)
        if count == 0 or (table > _LARGE_TABLE and count < bucket(1)):
            room = max(count, 1)
        elif not sizes.bucketed or blocks:
            room = bucket(count) if count <= _SMALL else count
        elif cut(room).number > 1 and not sizes.accelerator:
            layout.append(_with_spares(cut, count, room, 0.7 if few else 0.96))
            continue
        layout.append(cut(room)._replace(cliques=count))
    return Layout(layout[0], layout[1], tuple(layout[2:]))


def _with_spares(cut: Callable[[int], Blocks], cliques: int, room: int, usual: float) -> Blocks:
    """Give all problems with this `room` one shape, whose blocks suit those that fill the `usual` share."""
    _, _, size, run, _ = cut(int(usual * room))
    return Blocks(cliques, number := -(-cliques // size), size, run, -(-room // size) - number)


def _cut(
    table: int, features: int, weights: int, number: int | None, accelerator: bool, slots: int
) -> Blocks:
    if number is None:
        number = min(
            -(-slots * table // (_ACCELERATOR_BLOCK if accelerator else _CPU_BLOCK)), max(slots // 64, 1)
        )
        if weights:
            # Blocks that share weights take longer steps the more of them there are, but each step also
            # touches every weight, and on an accelerator it waits for the launch of some dozens of kernels.
            wanted = max(number, min(slots // 32, 2 if accelerator else 16))
            number = min(wanted, max(slots * table * max(features, 1) // (4 * weights), 4))
    return Blocks.of(slots, number)
