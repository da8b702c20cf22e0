"""CRFsuite's exact chain likelihood, by L-BFGS. It minimises the summed log loss + c2 ‖w‖²."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pycrfsuite

from dalcrf.metrics import span_f1, token_accuracy
from experiments.common import data, features
from experiments.peers import Outcome

Tagged = tuple[Sequence[list[dict[str, Any]]], Sequence[list[str]]]


def ocr(
    folder: Path, size: Literal["small", "large"] = "large", *, c2: float = 0.5, limit: int | None = None
) -> Outcome:
    """Learn the OCR letters from pixels and a bias. `limit` keeps that many words of each split."""
    train, test = (
        (
            [_lit_pixels(word) for word in words[:limit]],
            [word.astype(str).tolist() for word in labels[:limit]],
        )
        for words, labels in data.ocr_split(folder, size)
    )
    return run(train, test, {"c2": c2, "feature.possible_states": True})[0]


def conll2000(
    folder: Path, *, c2: float = 1.0, max_iterations: int = 100, limit: int | None = None
) -> Outcome:
    """Learn chunks, and add "f1" to the metrics. `limit` keeps that many sentences of each split."""
    train, test = (
        ([features.chunking(sentence) for sentence in sentences[:limit]], tags[:limit])
        for sentences, tags in (data.conll2000(folder, "train"), data.conll2000(folder, "test"))
    )
    outcome, predicted = run(train, test, {"c2": c2, "max_iterations": max_iterations})
    return outcome._replace(metrics=outcome.metrics | {"f1": span_f1(test[1], predicted)})


def run(train: Tagged, test: Tagged, settings: dict[str, Any]) -> tuple[Outcome, list[list[str]]]:
    """Train on sequences of feature dicts. Return "accuracy", "loss" and "iterations", and the test tags."""
    trainer = pycrfsuite.Trainer("lbfgs", {"c1": 0, "feature.possible_transitions": True} | settings, False)
    for sequence, tags in zip(*train, strict=True):
        trainer.append(sequence, tags)
    with tempfile.TemporaryDirectory() as scratch:
        path, tagger = str(Path(scratch) / "model"), pycrfsuite.Tagger()
        wall, cpu = time.perf_counter(), time.process_time()
        trainer.train(path)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        with tagger.open(path):
            predicted = [tagger.tag(sequence) for sequence in test[0]]
    last = trainer.logparser.last_iteration
    metrics = {
        "accuracy": token_accuracy(test[1], predicted),
        "loss": last["loss"],
        "iterations": last["num"],
    }
    return Outcome(wall, cpu, metrics), predicted


def _lit_pixels(word: np.ndarray) -> list[dict[str, float]]:
    return [{str(pixel): 1.0 for pixel in np.flatnonzero(letter)} for letter in features.with_bias(word)]
