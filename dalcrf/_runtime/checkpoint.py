"""Checkpoints of a fit: its tables, multipliers and weights, from which a later fit can start."""

import hashlib
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from dalcrf._data.notices import warn
from dalcrf._kernels.blocks import Blocks
from dalcrf._method.layout import Layout, Snapshot
from dalcrf._method.problem import State
from dalcrf._method.task import Task
from dalcrf._runtime.archive import damage_reported, read_archive, remove_partial_writes, write_archive
from dalcrf._runtime.stored_states import in_graph_order, stored_position

_TABLES = ("nodes", "edges", "multipliers")
_OF_FACTORS = ("factor_weights", "factor_tables", "factor_multipliers")


class Checkpoint:
    """One checkpoint file. With several processes, each has its own, ending in its index."""

    def __init__(self, path: str | os.PathLike[str], task: Task, seconds: float) -> None:
        self.path = Path(f"{os.fspath(path)}.{jax.process_index()}" if jax.process_count() > 1 else path)
        if not self.path.parent.is_dir():
            raise FileNotFoundError(
                f"Cannot write {self.path}: the folder {self.path.parent} does not exist."
            )
        remove_partial_writes(self.path)
        # Any state of the right shape is a valid start. The digest only protects another fit's file.
        digest = hashlib.sha256(repr((task.num_labels, task.weight_shapes())).encode())
        for array in (task.graph.edges, task.labels, *(group.nodes for group in task.graph.factors)):
            digest.update(np.ascontiguousarray(array, "<i4").data)
        self.header = {"kind": "checkpoint", "data": digest.hexdigest()}
        self.factors = task.sizes().whole().factors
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
            own = [[arrays.get(f"{name}_{at}") for name in _OF_FACTORS] for at in range(len(self.factors))]
            weights = arrays["node_weights"], arrays["edge_weights"], *(group[0] for group in own)
            tables = {name: arrays[name] if "nodes" in arrays else None for name in _TABLES}
            factors = tuple((group[1], group[2]) for group in own if "nodes" in arrays)
            state = State(**tables, weights=weights, kept=arrays.get("kept"), factors=factors)
            nodes, edges = (Blocks(*blocks) for blocks in header["layout"])
            return in_graph_order((state, Layout(nodes, edges, self.factors)), stored_position)

    def write(self, snapshot: Callable[[], Snapshot]) -> None:
        """Replace the file, atomically. A failure warns, and leaves the fit to go on."""
        try:
            state, layout = in_graph_order(snapshot())
            arrays = {name: getattr(state, name) for name in (*_TABLES, "kept")}
            arrays |= {"node_weights": state.weights[0], "edge_weights": state.weights[1]}
            for at, (weights, own) in enumerate(
                itertools.zip_longest(state.weights[2:], state.factors, fillvalue=())
            ):
                arrays |= {
                    f"{name}_{at}": array for name, array in zip(_OF_FACTORS, (weights, *own), strict=False)
                }
            arrays = {name: array for name, array in arrays.items() if array is not None}
            write_archive(self.path, self.header | {"layout": layout[:2]}, arrays)
        except (OSError, MemoryError) as error:
            warn(f"The checkpoint {self.path} could not be written ({error}). The fit goes on without it.")
        self.written = time.monotonic()
