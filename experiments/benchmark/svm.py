"""dalcrf against pystruct's structured SVM. The objectives differ, so held-out data stops and tunes both."""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import train_test_split

import dalcrf
from experiments.benchmark.clock import Job, Row, Time, Timing, measure, row, timed
from experiments.common import data, features, records, tuning
from experiments.peers import pystruct


class Split(NamedTuple):
    """Examples in the form that `pystruct.passes` takes, to learn from and to score."""

    train: Sequence[Any]
    labels: Sequence[np.ndarray]
    test: Sequence[Any]
    truth: Sequence[np.ndarray]

    def held_out(self) -> "Split":
        """Score a quarter of the training examples in place of the test set."""
        train, test, labels, truth = train_test_split(self.train, self.labels, random_state=0)
        return Split(train, labels, test, truth)

    def hits(self, predicted: Sequence[Any]) -> np.ndarray:
        """Count each example's right labels."""
        return np.array([np.equal(*pair).sum() for pair in zip(predicted, self.truth, strict=True)])

    def accuracy(self, predicted: Sequence[Any]) -> float:
        return float(self.hits(predicted).sum() / sum(map(len, self.truth)))


def yeast(folder: Path, limit: int | None) -> Split:
    """Yeast's features as given, and a bias."""
    splits = (data.yeast(folder, split) for split in ("train", "test"))
    return Split(*(part[:limit] for x, y in splits for part in (features.with_bias(x), y)))


def snakes(folder: Path, limit: int | None) -> Split:
    """Snakes, with features on the edges."""
    parts = []
    for images, masks in (data.snakes(folder, split) for split in ("train", "test")):
        parts += [tuple(features.snake_graph(own)) for own in images[:limit]], [*map(np.ravel, masks[:limit])]
    return Split(*parts)


def against_pystruct(name: str, load: Callable[..., Split], options: argparse.Namespace) -> Iterator[Row]:
    """Choose each library's strength and passes, then time its fit to all the training data."""
    if options.pystruct is None:
        return
    build = partial(load, options.data, 20 if options.quick else None)
    split, peer = build(), partial(_pystruct, options.pystruct)
    own, other = (
        records.measured(options, f"{name}-{library}", partial(_search, passes, split.held_out()))
        for library, passes in (("dalcrf", _dalcrf), ("pystruct", peer))
    )
    ours = measure(partial(_fit, build, own), options.runs)
    runs = [
        next(pystruct.passes(options.pystruct, *split[:3], 1 / other.strength, other.passes))
        for _ in range(options.runs)
    ]
    predicted = ours.result.predict(_examples(split.test)), runs[-1].predicted
    low, high = tuning.lead(*map(split.hits, predicted), [*map(len, split.truth)])
    note = (
        f"λ = {own.strength:g} and {own.passes} epochs against C = {1 / other.strength:g} and {other.passes} "
        f"passes; accuracy {' against '.join(f'{split.accuracy(labels):.4f}' for labels in predicted)}, "
        f"a lead of {low:+.4f} to {high:+.4f}"
    )
    yield row("pystruct", name, ours, Timing([Time(*run[:2]) for run in runs]), note)


def _search(passes: Callable[[Split, float], Iterator[Any]], split: Split) -> tuning.Choice:
    def scores(strength: float) -> Iterator[float]:
        for score in map(split.accuracy, passes(split, strength)):
            print(f"strength {strength:g}: {score:.4f} held out", file=sys.stderr, flush=True)
            yield score

    return tuning.search(scores)


def _pystruct(python: str, split: Split, strength: float) -> Iterator[Any]:
    return (own.predicted for own in pystruct.passes(python, *split[:3], 1 / strength, 1))


def _dalcrf(split: Split, strength: float) -> Iterator[Any]:
    for epochs in itertools.count(1):
        fit = _fit(lambda: split, tuning.Choice(strength, epochs, np.nan))
        yield timed(fit)[0].predict(_examples(split.test))


def _fit(build: Callable[[], Split], choice: tuning.Choice) -> Job:
    split = build()
    estimator = dalcrf.CRFClassifier if isinstance(split.train[0], tuple) else dalcrf.MultiLabelCRF
    settings = {"regularization": choice.strength, "max_epochs": choice.passes}
    crf = estimator(entropy=dalcrf.Gini(), fit_intercept=False, **settings)
    return lambda: crf.fit(_examples(split.train), split.labels)


def _examples(examples: Sequence[Any]) -> Any:
    return [dalcrf.Graph(*own) for own in examples] if isinstance(examples[0], tuple) else examples


PARTS = {
    "yeast": partial(against_pystruct, "Yeast", yeast),
    "snakes": partial(against_pystruct, "Snakes", snakes),
}
