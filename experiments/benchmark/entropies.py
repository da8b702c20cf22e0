"""An epoch under `Shannon` and `Shearer` beside Gini's, and the estimators' default on pictures."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import dalcrf
from experiments.benchmark.clock import Job, Row, Time, Timing, alone, row, timed, with_baseline
from experiments.common import workloads

_SHORT, _LONG = 10, 40


def pictures(labels: int, count: int, triples: bool) -> tuple[dalcrf.Graph, np.ndarray]:
    rng = np.random.default_rng(0)
    masks = np.kron(rng.integers(labels, size=(count, 6, 8)), np.ones((10, 10), int))
    images = (np.eye(labels)[masks] + rng.normal(size=(*masks.shape, labels))).astype(np.float32)
    if not triples:
        return dalcrf.batch(dalcrf.grid(image, contrast=True) for image in images), masks.ravel()
    factors = [dalcrf.factors.Learned(np.arange(masks.size - 2)[:, None] + np.arange(3))]
    return dalcrf.Graph(images.reshape(-1, labels), [], factors=factors), masks.ravel()


def epochs(options: argparse.Namespace) -> Iterator[Row]:
    """Take the difference between a long fit and a short one, with whole tables, by turns."""
    cases = [(2, 40, False), (11, 10, False), (21, 4, False), (2, 40, True), (11, 1, True)]
    for labels, count, triples in [(2, 1, False)] if options.quick else cases:
        graph, truth = pictures(labels, count, triples)
        fit = partial(dalcrf.fit, graph, truth, tolerance=0.0, slots=None if triples else labels**2)
        times: dict[str, list[Time]] = {"Gini": [], "Shannon": [], "Shearer": []}
        for _ in range(1 + options.runs):
            for name, runs in times.items():
                short, long = (
                    timed(partial(fit, entropy=getattr(dalcrf, name)(), max_epochs=own))[1]
                    for own in (_SHORT, _LONG)
                )
                runs.append(Time(*np.subtract(long, short) / (_LONG - _SHORT)))
        gini, *others = (Timing(runs[1:]) for runs in times.values())  # The first turn compiles.
        for name, timing in zip(("Shannon", "Shearer"), others, strict=True):
            yield row("Gini", f"an epoch of {name}, K = {labels}" + ", triples" * triples, timing, gini)


def fit_pictures(folder: Path, quick: bool) -> Job:
    train = workloads.camvid_grids(folder, "train", downscale=8 if quick else 2, limit=2 if quick else 30)
    return lambda: repr(dalcrf.CRFClassifier(ignore_label=-1).fit(*train).certificate_)


def default_fit(options: argparse.Namespace) -> Iterator[Row]:
    """Certify the estimator's default on 30 of CamVid's pictures at 80×60."""
    work = "a default fit to 30 pictures"
    ours, baselines = with_baseline(work, partial(fit_pictures, options.data, options.quick), options)
    yield from [alone(work, ours, ours.result), *baselines]


PARTS = {"epochs": epochs, "default_fit": default_fit}
