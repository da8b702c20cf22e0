"""pystruct's structured SVM with AD3, run by its own Python 3.6. See experiments/README.md."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from experiments.common import data, features
from experiments.peers import Outcome

_WORKER = Path(__file__).with_name("pystruct_worker.py")


def yeast(python: Path | str, folder: Path, *, passes: int = 10, limit: int | None = None) -> Outcome:
    """Learn Yeast on the complete graph. `limit` keeps that many genes of each split."""
    arrays = {}
    for split in ("train", "test"):
        x, y = data.yeast(folder, split)
        arrays |= {f"{split}_x": features.with_bias(x[:limit]), f"{split}_y": y[:limit]}
    return run(python, "multilabel", arrays, passes)


def snakes(python: Path | str, folder: Path, *, passes: int = 10, limit: int | None = None) -> Outcome:
    """Learn Snakes with features on the edges. `limit` keeps that many images of each split."""
    arrays = {}
    for split in ("train", "test"):
        images, labels = data.snakes(folder, split)
        arrays[f"{split}_count"] = np.array(len(images[:limit]))
        for i, (image, truth) in enumerate(zip(images[:limit], labels[:limit], strict=True)):
            parts = zip(
                ("x", "edges", "edge_x", "y"), (*features.snake_graph(image), truth.ravel()), strict=True
            )
            arrays |= {f"{split}_{name}_{i}": part for name, part in parts}
    return run(python, "graphs", arrays, passes)


def run(python: Path | str, task: str, arrays: dict[str, np.ndarray], passes: int) -> Outcome:
    """Run the worker on one thread. The metrics are "accuracy", per node, and "exact_match", per example."""
    with tempfile.TemporaryDirectory() as scratch:
        inputs, result = Path(scratch) / "inputs.npz", Path(scratch) / "result.json"
        np.savez(inputs, **arrays)
        # -I keeps the worker's folder off its path, where this file would hide the real pystruct.
        command = [python, "-I", _WORKER, task, str(passes), inputs, result]
        subprocess.run(
            command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        )
        return Outcome(**json.loads(result.read_text()))
