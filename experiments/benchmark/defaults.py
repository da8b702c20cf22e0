"""Training with `CRFClassifier`'s defaults, beside CRFsuite on the same objective. Nothing here compiles."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.signal

import dalcrf
from dalcrf.metrics import span_f1, token_accuracy
from experiments.benchmark.clock import Row, Time, Timing, repeated, row
from experiments.common import data, features
from experiments.peers import crfsuite

_SCALES, _MEANS = np.array([0.05, 2, 150, 0.5, 20, 300]), np.array([0, 60, 101325, 9.8, 230, 1500])


def sensors(count: int, steps: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Draw [count, steps, 6] readings in their own units, and five states that last about 200 steps each."""
    rng = np.random.default_rng(seed)
    means = rng.normal(0, 0.55, (5, 6))
    stays = (60 + rng.exponential(140, (count, steps // 60 + 1))).astype(int)
    visited = rng.integers(1, 5, stays.shape).cumsum(1) % 5
    states = np.stack([np.repeat(own, times)[:steps] for own, times in zip(visited, stays, strict=True)])
    noise = scipy.signal.lfilter([0.91**0.5], [1, -0.3], rng.normal(size=(count, steps, 6)), axis=1)
    return (means[states] + noise) * _SCALES + _MEANS, states


def chunked(options: argparse.Namespace, split: Any, limit: int | None) -> tuple[list, list]:
    """Return some of CoNLL-2000's sentences as feature dicts, and their tags."""
    sentences, tags = (side[: 30 if options.quick else limit] for side in data.conll2000(options.data, split))
    return [*map(features.chunking, sentences)], tags


def crfsuite_until(
    objective: float, sentences: Any, tags: Any, runs: int, **settings: Any
) -> tuple[Any, Timing]:
    """Train CRFsuite, and time it to its first iteration that is this good, or else to its end."""
    times = []
    for _ in range(runs):
        trained = crfsuite.train(sentences, tags, **settings)
        reached = next(
            (own for own in trained.iterations if own.objective <= objective), trained.iterations[-1]
        )
        times.append(Time(reached.seconds, reached.cpu_seconds))
    return trained, Timing(times)


def defaults(options: argparse.Namespace) -> Iterator[Row]:
    """Time a chunker, one with most tags missing, and a few long chains."""
    (train, tags), (test, truth) = chunked(options, "train", 2000), chunked(options, "test", None)
    crf, ours = repeated(partial(dalcrf.CRFClassifier().fit, train, tags), options.runs)
    # A second bias stands for the intercept.
    alike = [[token | {"intercept": 1.0} for token in sentence] for sentence in train]
    theirs = crfsuite_until(crf.certificate_.dual / (1 - 1e-3), alike, tags, options.runs, c2=0.5)[1]
    note = f"span F1 {span_f1(truth, crf.predict(test)):.3f}"
    yield row("CRFsuite", f"a chunker on {len(train):,} sentences", ours, theirs, note)

    rng, train, tags = np.random.default_rng(0), train[:300], tags[:300]
    holes = [[tag if rng.random() > 0.7 else None for tag in own] for own in tags]
    (crf, ours), (whole, theirs) = (
        repeated(partial(dalcrf.CRFClassifier().fit, train, own), options.runs) for own in (holes, tags)
    )
    note = "span F1 {:.3f} and {:.3f}".format(*(span_f1(truth, own.predict(test)) for own in (crf, whole)))
    yield row("all tags", f"{len(train)} sentences, 70% of the tags missing", ours, theirs, note)

    for seed in range(1 if options.quick else 3):
        yield from _sensor_rows(options, seed)


def _sensor_rows(options: argparse.Namespace, seed: int) -> Iterator[Row]:
    raw, states = sensors(10, 300 if options.quick else 10_000, seed)
    standard, theirs = (raw - raw[:5].mean((0, 1))) / raw[:5].std((0, 1)), None
    for name, readings in (("standardised", standard), ("in their own units", raw)):
        chains = [dalcrf.chain(own) for own in readings]
        crf, ours = repeated(partial(dalcrf.CRFClassifier().fit, chains[:5], states[:5]), options.runs)
        if theirs is None:
            dicts = [crfsuite.as_dicts(features.with_bias(own)) for own in readings[:5]]
            goal = crf.certificate_.dual / (1 - 1e-3)
            theirs = crfsuite_until(goal, dicts, states[:5].astype(str).tolist(), options.runs, c2=0.5)[1]
        note = (
            f"{crf.certificate_.status}, accuracy {token_accuracy(states[5:], crf.predict(chains[5:])):.3f}"
        )
        yield row("CRFsuite, standardised", f"sensors {seed + 1}, {name}", ours, theirs, note)


PARTS = {"defaults": defaults}
