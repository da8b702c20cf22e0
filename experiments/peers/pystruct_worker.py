"""Train pystruct on arrays from an npz file, and write the outcome as JSON. This file runs on Python 3.6."""

import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np
from pystruct.learners import FrankWolfeSSVM
from pystruct.models import EdgeFeatureGraphCRF, MultiLabelClf


def multilabel(arrays: dict) -> tuple:
    """Return a model with an edge per pair of labels, and (examples, labels) to train on and to test on."""
    edges = np.array(list(itertools.combinations(range(arrays["train_y"].shape[1]), 2)))
    train, test = ((arrays[f"{split}_x"], arrays[f"{split}_y"]) for split in ("train", "test"))
    return MultiLabelClf(edges=edges, inference_method="ad3"), train, test


def graphs(arrays: dict) -> tuple:
    """Return a model with edge features, and (examples, labels) to train on and to test on."""

    def examples(split: str) -> tuple:
        indices = range(arrays[f"{split}_count"])
        inputs = [tuple(arrays[f"{split}_{name}_{i}"] for name in ("x", "edges", "edge_x")) for i in indices]
        return inputs, [arrays[f"{split}_y_{i}"] for i in indices]

    return EdgeFeatureGraphCRF(inference_method="ad3"), examples("train"), examples("test")


def main(task: str, passes: str, inputs: str, result: str) -> None:
    # pystruct's compiled parts take only float64 and int64.
    arrays = {name: a.astype(float if a.dtype.kind == "f" else int) for name, a in np.load(inputs).items()}
    model, train, test = {"multilabel": multilabel, "graphs": graphs}[task](arrays)
    learner = FrankWolfeSSVM(model, C=0.1, max_iter=int(passes), random_state=0)
    wall, cpu = time.perf_counter(), time.process_time()
    learner.fit(*train)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    right = list(map(np.equal, learner.predict(test[0]), test[1]))
    metrics = {"accuracy": np.concatenate(right).mean(), "exact_match": np.mean([r.all() for r in right])}
    Path(result).write_text(json.dumps({"seconds": wall, "cpu_seconds": cpu, "metrics": metrics}))


if __name__ == "__main__":
    main(*sys.argv[1:])
