"""Maximum likelihood on chains, beside CRFsuite. Both minimise one objective, on the same features."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from sklearn.feature_extraction import DictVectorizer

import dalcrf
from experiments.benchmark.clock import Job, Row, Time, Timing, figure, in_new_process, measure, row, timed
from experiments.common import data, features, records, workloads
from experiments.exactness.relaxation import Predictions

if TYPE_CHECKING:
    from experiments.peers.crfsuite import Iteration

_NEAR = 1e-3
_MOST_EPOCHS = 160


class Split(NamedTuple):
    """Some chains: a graph for dalcrf, feature dicts for CRFsuite, and their tags."""

    graph: dalcrf.Graph
    dicts: Callable[[], list[list[dict[str, Any]]]]
    tags: list[list[str]]


Load = Callable[[argparse.Namespace], Iterator[Split]]
"""Yields the training chains, and then the test chains."""


def ocr(options: argparse.Namespace) -> Iterator[Row]:
    """Train on nine folds of OCR, from pixels and a bias. CRFsuite goes on to its own stop."""
    return _race("OCR", _ocr, options, c2=0.5)


def conll2000(options: argparse.Namespace) -> Iterator[Row]:
    """Train a chunker. CRFsuite takes minutes, so it runs only until it is near the optimum."""
    return _race("CoNLL-2000", _conll, options, c2=1.0, max_iterations=150)


def conll2000_by_gini(options: argparse.Namespace) -> Iterator[Row]:
    """Run the default `fit`, at the λ that validation picks, beside CRFsuite with its own defaults."""
    from experiments.peers import crfsuite

    train = next(_conll(options))
    settings = {"c2": 1.0, "max_iterations": 100, "feature.possible_states": False}

    def course() -> list["Iteration"]:
        return crfsuite.train(train.dicts(), train.tags, **settings).iterations

    courses = [records.measured(options, f"crfsuite-100-{run}", course) for run in range(options.runs)]
    runs = [in_new_process(_first_fit_by_gini, options) for _ in range(options.runs)]
    times, notes = zip(*runs, strict=True)
    title = "CoNLL-2000, Gini to a gap of 1e-2 against 100 iterations"
    yield row("CRFsuite", title, Timing(times), _after(len(courses[0]), courses), notes[0])


def _first_fit_by_gini(options: argparse.Namespace) -> tuple[Time, str]:
    work = workloads.conll2000(options.data, limit=200 if options.quick else None)
    result, seconds = timed(functools.partial(work.fit, tolerance=0.01, max_epochs=_MOST_EPOCHS))
    gaps = zip(result.history["epoch"], result.history["gap"] / result.history["primal"], strict=True)
    note = f"{result.status} after {result.epochs} epochs of a first call; F1 {work.score(result.model):.4f}"
    return seconds, note + "; gaps " + ", ".join(f"{gap:.2g} at {at}" for at, gap in [*gaps][::-4][::-1])


def _race(name: str, load: Load, options: argparse.Namespace, **settings: float) -> Iterator[Row]:
    from experiments.peers import crfsuite

    prepare, (train, test) = functools.partial(_fit, load, options, settings["c2"]), load(options)
    ours = records.measured(options, f"chains-{name}", lambda: measure(prepare, options.runs))
    theirs = functools.partial(crfsuite.train, train.dicts(), train.tags, **settings)
    peers = [records.measured(options, f"crfsuite-{name}-{run}", theirs) for run in range(options.runs)]
    (model, dual, primal, epochs), courses = ours.result, [peer.iterations for peer in peers]
    objectives = np.array([own.objective for own in courses[0]])
    # This is above the optimum, which favours CRFsuite.
    enough = min(primal, objectives[-1]) * (1 + _NEAR)
    near = objectives <= enough
    counts = {"to within 1e-3 of the optimum": near.argmax() + 1} if near.any() else {}
    last = "its last iteration" if len(near) == settings.get("max_iterations") else "its own stop"

    own = f"dalcrf: {epochs} epochs, {ours.first.cpu:.3g} CPU s, optimum in [{dual:.1f}, {primal:.1f}]"
    for work, count in (counts | {f"to {last}": len(near)}).items():
        note = f"{own}. CRFsuite: {count} iterations, to {objectives[count - 1]:.1f}"
        yield row("CRFsuite", f"{name}, {work}", ours, _after(count, courses), note)

    # CRFsuite was told when it was near. Told likewise, dalcrf may stop at an earlier certificate.
    sooner = functools.partial(prepare, max_epochs=(epochs - 1) // 10 * 10)
    cut = records.measured(options, f"chains-{name}-sooner", lambda: measure(sooner, options.runs))
    if counts and cut.result[2] <= enough:
        note = f"dalcrf: {cut.result[3]} epochs, to {cut.result[2]:.1f}"
        yield row("CRFsuite", f"{name}, both to within 1e-3", cut, _after(near.argmax() + 1, courses), note)

    classes, truth = np.unique(np.concatenate(train.tags)), np.concatenate(test.tags)
    tags, marginals = peers[0].answers(test.dicts(), classes.tolist())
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
    return Timing([Time(*course[count - 1][1:]) for course in courses])


def _fit(load: Load, options: argparse.Namespace, c2: float, **limit: int) -> Job:
    train = next(load(options))
    labels = np.unique(np.concatenate(train.tags), return_inverse=True)[1]
    settings = {"entropy": dalcrf.TreeReweighted(), "regularization": 2 * c2, "tolerance": _NEAR}

    def job() -> tuple[dalcrf.Model, float, float, int]:
        result = dalcrf.fit(train.graph, labels, progress=False, **settings, **limit)
        assert result.converged or limit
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


PARTS = {"crfsuite-ocr": ocr, "crfsuite-conll": conll2000, "crfsuite-gini": conll2000_by_gini}
