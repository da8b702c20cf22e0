"""The container of saved models and checkpoints, and the checkpoints of a fit.

A file is one npz with a versioned JSON header, and no pickle. A checkpoint holds a fit's tables, multipliers
and weights, from which a later fit can start. Checkpoints and pickled results are written as one block, in
the graph's own order. Those of formats 1 and 2 hold shuffled blocks.
"""

import contextlib
import glob
import hashlib
import json
import os
import shutil
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dalcrf._data.arrays import Tensor
from dalcrf._data.environment import require_memory, warn
from dalcrf._kernels.sweeps import scramble
from dalcrf._method.problem import State
from dalcrf._planning.blocks import Blocks, Layout, Snapshot
from dalcrf._planning.task import Task

FilePath = str | os.PathLike[str]

FORMAT = 4
_MOST_DEFLATED = 1032  # The format of zip files can shrink data by no larger factor.


def write_archive(
    path: FilePath,
    header: dict[str, Any],
    arrays: dict[str, Any],
    *,
    compress: bool = False,
) -> None:
    """Write to exactly `path`, which at every moment holds the earlier file or the whole new one."""
    target = _writable(path)
    text = json.dumps({"library": "dalcrf", "format": FORMAT, **header})
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            write = np.savez_compressed if compress else np.savez
            write(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _remove_partial_writes(path: FilePath) -> None:
    """Delete what killed processes left while writing to `path`."""
    target = _writable(path)
    for partial in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        with contextlib.suppress(OSError):
            partial.unlink()


def read_archive(path: FilePath) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the arrays, or raise an error that says what is wrong with the file."""
    with (
        open(path, "rb") as file,
        damage_reported(f"{path} is not a dalcrf file, or it is cut off or damaged"),
    ):
        with zipfile.ZipFile(file) as archive:
            length = os.path.getsize(path)
            for member in archive.infolist():  # No checksum covers the sizes in the directory.
                growth = 1 if member.compress_type == zipfile.ZIP_STORED else _MOST_DEFLATED
                if member.comment or not member.file_size <= growth * member.compress_size <= growth * length:
                    raise ValueError(f"the entry of {member.filename} in its directory is wrong")
            size = sum(member.file_size for member in archive.infolist())
            require_memory(size, f"Loading {path}", "Load it on a larger machine.", on_host=True)
            # NumPy stops where a member's own header says, so it may never reach the check at the end.
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} fails its checksum")
        file.seek(0)
        with np.load(file, allow_pickle=False) as members:
            arrays = dict(members)
        header = json.loads(arrays.pop("header").tobytes())
        version = header["format"]
        if header["library"] != "dalcrf" or not isinstance(version, int):
            raise ValueError("another program wrote it")
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this dalcrf reads up to format {FORMAT}. Upgrade dalcrf."
        )
    return header, arrays


@contextlib.contextmanager
def damage_reported(message: str) -> Iterator[None]:
    """Turn the many errors that decoders raise on a bad file into a `ValueError` with the cause."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{message} ({type(error).__name__}: {error}).") from error


def _writable(path: FilePath) -> Path:
    """Resolve a path, or raise if its folder is missing."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    return target


class Checkpoint:
    """One checkpoint file. With several processes, each has its own, ending in its index."""

    def __init__(self, path: FilePath, task: Task, seconds: float) -> None:
        self.path = Path(f"{os.fspath(path)}.{jax.process_index()}" if jax.process_count() > 1 else path)
        _remove_partial_writes(self.path)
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
