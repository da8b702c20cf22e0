"""Maximum likelihood on chains, beside CRFsuite. Both minimise one objective, on the same features."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from sklearn.feature_extraction import DictVectorizer

import dalcrf
from experiments.benchmark.clock import Job, Row, Time, Timing, figure, measure, row
from experiments.common import data, features
from experiments.exactness.relaxation import Predictions

if TYPE_CHECKING:
    from experiments.peers.crfsuite import Iteration

_NEAR = 1e-3


class Split(NamedTuple):
    """Some chains: a graph for dalcrf, feature dicts for CRFsuite, and their tags."""

    graph: dalcrf.Graph
    dicts: Callable[[], list[list[dict[str, Any]]]]
    tags: list[list[str]]


Load = Callable[[], Iterator[Split]]
"""Yields the training chains, and then the test chains."""


def ocr(options: argparse.Namespace) -> Iterator[Row]:
    """Train on nine folds of OCR, from pixels and a bias."""
    return _race("OCR", functools.partial(_ocr, options), 0.5, options.runs, repeat_to_its_stop=True)


def conll2000(options: argparse.Namespace) -> Iterator[Row]:
    """Train a chunker. Only CRFsuite's first run goes on to its own stop."""
    return _race(
        "CoNLL-2000", functools.partial(_conll, options), 1.0, options.runs, repeat_to_its_stop=False
    )


def _race(name: str, load: Load, c2: float, runs: int, *, repeat_to_its_stop: bool) -> Iterator[Row]:
    from experiments.peers import crfsuite

    ours = measure(functools.partial(_fit, load, c2), runs)
    (model, dual, primal, epochs), (train, test) = ours.result, load()
    sentences = train.dicts()
    first = crfsuite.train(sentences, train.tags, c2=c2)
    # This is above the optimum, which favours CRFsuite.
    best = min(primal, first.iterations[-1].objective)
    near = next(i for i, own in enumerate(first.iterations, 1) if own.objective <= best * (1 + _NEAR))
    limit = {} if repeat_to_its_stop else {"max_iterations": near}
    later = (crfsuite.train(sentences, train.tags, c2=c2, **limit).iterations for _ in range(runs - 1))
    courses = [first.iterations, *later]

    own = f"dalcrf: {epochs} epochs, {ours.first.cpu:.3g} CPU s, optimum in [{dual:.1f}, {primal:.1f}]"
    for work, count in (("to within 1e-3 of the optimum", near), ("to its own stop", len(first.iterations))):
        note = f"{own}. CRFsuite: {count} iterations, to {first.iterations[count - 1].objective:.1f}"
        yield row("CRFsuite", f"{name}, {work}", ours, _after(count, courses), note)
    if len(first.iterations) >= 100:
        yield figure("CRFsuite", f"{name}, its first 100 iterations", f"{_after(100, courses)} s")

    classes, truth = np.unique(np.concatenate(train.tags)), np.concatenate(test.tags)
    tags, marginals = first.answers(test.dicts(), classes.tolist())
    answers = {
        "dalcrf": (dalcrf.marginals(model, test.graph), dalcrf.predict(model, test.graph)),
        "CRFsuite": (marginals, classes.searchsorted(tags)),
    }
    seen = np.isin(truth, classes)
    for who, parts in answers.items():
        found = Predictions(*(np.asarray(part)[seen] for part in parts), classes.searchsorted(truth[seen]))
        note = ", ".join(f"{key} {value:.4f}" for key, value in found.row().items())
        yield figure("CRFsuite", f"{name}, {who} on {seen.sum():,} of {len(seen):,} test nodes", note)


def _after(count: int, courses: list[list["Iteration"]]) -> Timing:
    return Timing([Time(*course[count - 1][1:]) for course in courses if len(course) >= count])


def _fit(load: Load, c2: float) -> Job:
    train = next(load())
    labels = np.unique(np.concatenate(train.tags), return_inverse=True)[1]
    options = {"entropy": dalcrf.TreeReweighted(), "regularization": 2 * c2, "tolerance": _NEAR}

    def job() -> tuple[dalcrf.Model, float, float, int]:
        result = dalcrf.fit(train.graph, labels, progress=False, **options)
        assert result.converged
        return result.model, float(result.dual), float(result.primal), int(result.epochs)

    return job


def _ocr(options: argparse.Namespace) -> Iterator[Split]:
    from experiments.peers.crfsuite import as_dicts

    for words, labels in data.ocr_split(options.data, "large"):
        step = 50 if options.quick else 1
        rows = [features.with_bias(word) for word in words[::step]]
        tags = [own.astype(str).tolist() for own in labels[::step]]
        yield Split(dalcrf.batch(map(dalcrf.chain, rows)), lambda rows=rows: [*map(as_dicts, rows)], tags)


def _conll(options: argparse.Namespace) -> Iterator[Split]:
    vectorizer = DictVectorizer(dtype=np.float32)
    for split, transform in (("train", vectorizer.fit_transform), ("test", vectorizer.transform)):
        sentences, tags = (
            part[:: 50 if options.quick else 1] for part in data.conll2000(options.data, split)
        )
        dicts = [features.chunking(sentence) for sentence in sentences]
        edges = dalcrf.batch(dalcrf.chain(np.zeros((len(own), 0))) for own in tags).edges
        graph = dalcrf.Graph(transform([token for sentence in dicts for token in sentence]), edges)
        yield Split(graph, lambda dicts=dicts: dicts, tags)


PARTS = {"crfsuite-ocr": ocr, "crfsuite-conll": conll2000}
