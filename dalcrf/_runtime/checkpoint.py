"""The checkpoints of a fit: its tables, multipliers and weights, from which a later fit can start.

Checkpoints and pickled results are written as one block, in the graph's own order. Those of formats 1 and 2
hold shuffled blocks.
"""

import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from dalcrf._data.arrays import Tensor
from dalcrf._data.environment import warn
from dalcrf._kernels.sweeps import scramble
from dalcrf._method.problem import State
from dalcrf._planning.blocks import Blocks, Layout, Snapshot
from dalcrf._planning.task import Task
from dalcrf._runtime.archive import (
    FilePath,
    damage_reported,
    read_archive,
    remove_partial_writes,
    write_archive,
)


class Checkpoint:
    """One checkpoint file. With several processes, each has its own, ending in its index."""

    def __init__(self, path: FilePath, task: Task, seconds: float) -> None:
        self.path = Path(f"{os.fspath(path)}.{jax.process_index()}" if jax.process_count() > 1 else path)
        remove_partial_writes(self.path)
        # Any state of the right shape is a valid start. The digest only protects another fit's file.
        digest = hashlib.sha256(repr((task.num_labels, task.weight_shapes)).encode())
        for array in (task.edges, task.labels, *task.scopes[1:]):
            digest.update(np.ascontiguousarray(array, "<i4").data)
        self.header = {"kind": "checkpoint", "data": digest.hexdigest()}
        self.factors = Layout.whole(task).factors
        self.seconds = seconds
        self.written = time.monotonic()

    def due(self) -> bool:
        """Say whether it is time to write."""
        return time.monotonic() - self.written >= self.seconds

    def read(self) -> Snapshot | None:
        """Return what was written, if anything."""
        if not self.path.exists():
            return None
        header, arrays = read_archive(self.path)
        if any(header.get(name) != value for name, value in self.header.items()):
            raise ValueError(
                f"{self.path} is not a checkpoint of this graph and these labels. "
                "Delete it, or choose another path."
            )
        with damage_reported(f"{self.path} is damaged"):
            weights, tables, multipliers = ([*map(arrays.get, names)] for names in self._names())
            state = State(
                nodes=arrays.get("nodes"),
                edges=None,
                multipliers=None,
                weights=(arrays["node_weights"], *weights),
                kept=arrays.get("kept"),
            )
            state = state.with_groups(zip(tables, multipliers, strict=True))
            layout = Layout.of([*(Blocks(*blocks) for blocks in header["layout"]), *self.factors])
            return in_graph_order(Snapshot(state, layout), stored_position)

    def write(self, snapshot: Callable[[], Snapshot]) -> None:
        """Replace the file, atomically. A failure warns, and leaves the fit to go on."""
        try:
            state, layout = in_graph_order(snapshot())
            arrays = {"nodes": state.nodes, "kept": state.kept, "node_weights": state.weights[0]}
            values = state.weights[1:], *zip(*state.groups, strict=True)
            for names, by_group in zip(self._names(), values, strict=True):
                arrays.update(zip(names, by_group, strict=False))
            arrays = {name: array for name, array in arrays.items() if array is not None}
            write_archive(self.path, self.header | {"layout": layout[:2]}, arrays)
        except (OSError, MemoryError) as error:
            warn(f"The checkpoint {self.path} could not be written ({error}). The fit goes on without it.")
        self.written = time.monotonic()

    def _names(self) -> list[list[str]]:
        """Return the file's names for each group's weights, for their tables, and for their multipliers."""
        kinds = {"edge_weights": "weights", "edges": "tables", "multipliers": "multipliers"}
        places = range(len(self.factors))
        return [[edges, *(f"factor_{kind}_{place}" for place in places)] for edges, kind in kinds.items()]


def in_graph_order(
    snapshot: Snapshot, position: Callable[[Blocks, Tensor], Tensor] = Blocks.position
) -> Snapshot:
    """Undo the partition into blocks. The state of a batch has its axes in front."""
    state, layout = snapshot
    batch_axes = state.weights[0].ndim - 3
    whole = Layout.of(Blocks.of(blocks.cliques) for blocks in layout.cliques)

    def ordered(array: Tensor, blocks: Blocks) -> Tensor:
        block, slot = np.divmod(position(blocks, np.arange(max(blocks.cliques, 1))), blocks.size)
        return np.expand_dims(np.moveaxis(np.asarray(array), batch_axes, -2)[..., block, slot], batch_axes)

    return snapshot if layout == whole else Snapshot(state.map_cliques(ordered, layout.cliques), whole)


def stored_position(blocks: Blocks, clique: np.ndarray) -> np.ndarray:
    """Give `Blocks.position` as files of formats 1 and 2 have it. This must never change."""
    run, within = np.divmod(clique, blocks.run)
    rounds = run // blocks.number
    first = (scramble(rounds) >> 8).astype(np.int64)
    return (run + first) % blocks.number * blocks.size + rounds * blocks.run + within
