"""pystruct's structured SVM with AD3, run by its own Python 3.6. See experiments/README.md."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_WORKER = Path(__file__).with_name("pystruct_worker.py")


class Pass(NamedTuple):
    """The time that training has taken so far, and the labels that the model then predicts."""

    seconds: float
    cpu_seconds: float
    predicted: list[list[int]]


def passes(
    python: Path | str, train: Sequence[Any], labels: Sequence[Any], test: Sequence[Any], C: float, first: int
) -> Iterator[Pass]:
    """Train on one thread for as long as the caller asks, and report each pass from the `first` on.

    An example is a row of features, whose binary labels form a complete graph, or a tuple of node features,
    edges and edge features.
    """
    arrays = {
        f"{name} {number} {place}": part
        for name, examples in {"train": train, "labels": labels, "test": test}.items()
        for number, example in enumerate(examples)
        for place, part in enumerate(example if isinstance(example, tuple) else (example,))
    }
    settings = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(inputs := Path(scratch) / "inputs.npz", **arrays)
        # -I keeps the worker's folder off its path, where this file would hide the real pystruct.
        command = [python, "-I", _WORKER, inputs, str(C), str(first)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=settings, text=True, **pipes) as worker:
            for line in worker.stdout:
                yield Pass(*json.loads(line))
                print(file=worker.stdin, flush=True)
    raise subprocess.CalledProcessError(worker.returncode, command)
