"""CRFsuite's exact chain likelihood, by L-BFGS. It minimises the summed log loss + c2 ‖w‖²."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pycrfsuite

Sentences = Sequence[list[dict[str, Any]]]


class Iteration(NamedTuple):
    """The objective after an iteration, and the seconds since training began."""

    objective: float
    seconds: float
    cpu_seconds: float


class Trained(NamedTuple):
    """The course of a training run, and its model's file."""

    iterations: list[Iteration]
    model: bytes

    def tags(self, sentences: Sentences) -> list[list[str]]:
        """Return each sentence's best tagging."""
        with (tagger := pycrfsuite.Tagger()).open_inmemory(self.model):
            return [tagger.tag(sentence) for sentence in sentences]

    def weights(self) -> int:
        """Count the weights that are not 0."""
        with (tagger := pycrfsuite.Tagger()).open_inmemory(self.model):
            return len((info := tagger.info()).state_features) + len(info.transitions)

    def answers(self, sentences: Sentences, classes: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return all tokens' tags in the best labellings, and their marginals [tokens, classes]."""
        tagger, tags, marginals = pycrfsuite.Tagger(), [], []
        with tagger.open_inmemory(self.model):
            for sentence in sentences:
                tags += tagger.tag(sentence)
                marginals += [[tagger.marginal(tag, at) for tag in classes] for at in range(len(sentence))]
        return np.array(tags), np.array(marginals)


class _Trainer(pycrfsuite.Trainer):
    def message(self, message: str) -> None:
        if self.logparser.feed(message) == "iteration":
            now = time.perf_counter() - self.began[0], time.process_time() - self.began[1]
            self.iterations.append(Iteration(self.logparser.last_iteration["loss"], *now))


def train(sentences: Sentences, tags: Sequence[Sequence[str]], **settings: Any) -> Trained:
    """Train with a weight for every feature and tag, as dalcrf has. Reading the sentences is not timed."""
    every = {"c1": 0, "feature.possible_transitions": True, "feature.possible_states": True}
    # Even so, CRFsuite drops a weight whose feature sums to less than this over the tag's tokens.
    every["feature.minfreq"] = -1e30
    trainer = _Trainer("lbfgs", every | settings)
    for sentence, own in zip(sentences, tags, strict=True):
        trainer.append(sentence, own)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model")
        trainer.iterations, trainer.began = [], (time.perf_counter(), time.process_time())
        trainer.train(str(path))
        return Trained(trainer.iterations, path.read_bytes())


def as_dicts(rows: np.ndarray) -> list[dict[str, float]]:
    """Name each row's features that are not 0 by their columns."""
    return [{str(column): float(row[column]) for column in np.flatnonzero(row)} for row in rows]
