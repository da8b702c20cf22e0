"""`CRFClassifier`'s predictions on graphs: MSRC-21's pictures, threads, long chains and `score_samples`.

No peer takes these models, so each job stands beside its nearest sibling, and beside any `--baseline`.
"""

import argparse
import copy
import pickle
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import dalcrf
from experiments.benchmark.clock import Job, Row, Timing, alone, by_turns, measure, row, timed
from experiments.common import data, features, records

_SMALL = 6  # The downscaling that gives pictures of about 27×18.


def _pictures(options: argparse.Namespace, split: Any, downscale: int, count: int) -> tuple[list, Any]:
    limit = 2 if options.quick else count
    images, masks = data.msrc21(options.data, split, downscale=downscale, limit=limit)
    return [dalcrf.grid(features.pixels(image), contrast=image) for image in images], masks


def _counted(graphs: list) -> str:
    return "{} of about {}×{}".format(len(graphs), *graphs[0].shape)


def _segmenter(options: argparse.Namespace) -> dalcrf.CRFClassifier:
    def learn() -> dalcrf.CRFClassifier:
        crf = dalcrf.CRFClassifier(classes=range(21), latent=False, regularization=10.0, tolerance=0.03)
        return crf.fit(*_pictures(options, "train", _SMALL, 60))

    return records.measured(options, "msrc21-segmenter", learn)


def calling(pickled: bytes, method: str) -> Job:
    """The job calls a method of a pickled estimator on its pickled examples."""
    crf, examples = pickle.loads(pickled)
    return lambda: [*getattr(crf, method)(examples)]


def pictures(options: argparse.Namespace) -> Iterator[Row]:
    """Label one full-size picture of 21 labels, and 20 small ones."""
    crf = _segmenter(options)
    for downscale, count in (1, 1), (_SMALL, 20):
        graphs, masks = _pictures(options, "test", downscale, count)
        work = f"predict, {_counted(graphs)}"
        ours, *baselines = by_turns(partial(calling, pickle.dumps((crf, graphs)), "predict"), options)
        truth = np.concatenate(masks, axis=None)
        accuracies = [
            f"accuracy {(np.concatenate(run.result, axis=None) == truth)[truth >= 0].mean():.4f}"
            for run in (ours, *baselines)
        ]
        yield alone(work, ours, accuracies[0])
        yield from (row("baseline", work, ours, theirs, accuracies[1]) for theirs in baselines)


def _beside(against: str, work: str, jobs: tuple[Job, Job], runs: int) -> Row:
    """Time two jobs by turns, after a turn that compiles."""
    _, *turns = ([timed(job)[1] for job in jobs] for _ in range(runs + 1))
    return row(against, work, *map(Timing, zip(*turns, strict=True)))


def threads(options: argparse.Namespace) -> Iterator[Row]:
    """Predict pictures on every core, and on one."""
    crf = _segmenter(options)
    serial = copy.copy(crf).set_params(n_jobs=1)
    for method, downscale, count in ("predict", 1, 8), ("predict", _SMALL, 72), ("predict_proba", _SMALL, 72):
        graphs, _ = _pictures(options, "test", downscale, count)
        jobs = partial(getattr(crf, method), graphs), partial(getattr(serial, method), graphs)
        yield _beside("n_jobs=1", f"{method}, {_counted(graphs)}", jobs, options.runs)


def probabilities(options: argparse.Namespace) -> Iterator[Row]:
    """Find the marginals of long chains, and score the labels of narrow grids."""
    rng = np.random.default_rng(0)
    states = rng.integers(5, size=(5, 200)).repeat(50, axis=1)
    readings = np.eye(5)[states] + rng.normal(size=(*states.shape, 5))
    crf = dalcrf.CRFClassifier().fit(readings[:1], states[:1])
    prepare = partial(calling, pickle.dumps((crf, readings)), "predict_proba")
    yield alone("predict_proba, 5 chains of 10,000", measure(prepare, options.runs))

    images, masks = dalcrf.datasets.make_potts_grids(100, shape=(5, 6), num_labels=3)
    grids = [*map(dalcrf.grid, images)]
    crf = dalcrf.CRFClassifier().fit(grids[:10], masks[:10])
    jobs = partial(crf.score_samples, grids, masks), partial(crf.predict_proba, grids)
    yield _beside("predict_proba", "score_samples, 100 grids of 5×6", jobs, options.runs)


PARTS = {"pictures": pictures, "threads": threads, "probabilities": probabilities}
