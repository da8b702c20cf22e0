"""The order of the cliques in checkpoints and pickled results.

They are written as one block, in the graph's own order. Earlier files hold shuffled blocks.
"""

from collections.abc import Callable

import numpy as np

from dalcrf._data.shapes import Tensor
from dalcrf._kernels.blocks import Blocks
from dalcrf._method.layout import Layout, Snapshot

Position = Callable[[Blocks, np.ndarray], np.ndarray]


def in_graph_order(snapshot: Snapshot, position: Position = Blocks.position) -> Snapshot:
    """Undo the partition into blocks. The state of a batch has its axes in front."""
    state, layout = snapshot
    batch = snapshot[0].weights[0].ndim - 3
    whole = Layout.whole(*layout.cliques)
    if layout == whole or state.nodes is None:
        return state, whole

    def ordered(array: Tensor, blocks: Blocks) -> Tensor:
        if array is None:
            return None
        block, slot = np.divmod(position(blocks, np.arange(max(blocks.cliques, 1))), blocks.size)
        return np.expand_dims(np.moveaxis(np.asarray(array), batch, -2)[..., block, slot], batch)

    groups = zip((layout.edges, *layout.factors), state.groups, strict=True)
    state = state.replace(nodes=ordered(state.nodes, layout.nodes), kept=ordered(state.kept, layout.nodes))
    return state.with_groups(
        (ordered(own[0], blocks), ordered(own[1], blocks)) for blocks, own in groups
    ), whole


def stored_position(blocks: Blocks, clique: np.ndarray) -> np.ndarray:
    """Give `Blocks.position` as files of formats 1 and 2 have it. This must never change."""
    run, within = np.divmod(clique, blocks.run)
    rounds = run // blocks.number
    hashed = rounds.astype(np.uint32) * np.uint32(2654435769)
    hashed = (hashed ^ (hashed >> 15)) * np.uint32(2246822519)
    first = ((hashed ^ (hashed >> 13)) >> 8).astype(np.int64)
    return (run + first) % blocks.number * blocks.size + rounds * blocks.run + within
