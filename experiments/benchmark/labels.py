"""Fits with many labels or a slow tail, and the wait for a first fit. Pass `--baseline` for the ratios."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import dalcrf
from experiments.benchmark import jobs
from experiments.benchmark.clock import Measured, Row, alone, by_turns, measure, row
from experiments.common import workloads

_MOST_EPOCHS = 300  # Bounds the wait for a baseline whose gap hardly falls.


def grids(count: int, labels: int, pairwise: str | None = None) -> workloads.Workload:
    """Noisy, strongly coupled 10×10 grids with as many features as labels."""
    images, masks = dalcrf.datasets.make_potts_grids(
        count, num_labels=labels, num_features=labels, noise=0.5, coupling=2.3
    )
    graphs = [dalcrf.Graph(image.reshape(-1, labels), dalcrf.grid_edges(10, 10)) for image in images]
    options = {"num_labels": labels} | ({"pairwise": pairwise} if pairwise else {})
    return workloads.Workload(
        *workloads.joined(graphs, masks), options, lambda model: workloads.accuracy(model, graphs, masks)
    )


def letters(options: argparse.Namespace) -> Iterator[Row]:
    """Fit nine folds of OCR, with 26 labels."""
    build = partial(workloads.ocr, options.data, "large", limit=20 if options.quick else None)
    yield _fit("OCR, nine folds", build, options, regularization=1.0)


def hundred_labels(options: argparse.Namespace) -> Iterator[Row]:
    """Fit 3,600 edges with 100 labels."""
    count, labels = (1, 20) if options.quick else (20, 100)
    for name, pairwise in ("full tables", None), ("Potts ties", "potts"):
        build = partial(grids, count, labels, pairwise)
        yield _fit(f"K = {labels}, {name}", build, options, max_epochs=_MOST_EPOCHS)


def five_hundred_labels(options: argparse.Namespace) -> Iterator[Row]:
    """Fit 20,160 edges with 500 labels. Whole tables would take 20 GB, so no baseline runs."""
    count, labels = (1, 30) if options.quick else (112, 500)
    ours = measure(
        partial(jobs.fit, partial(grids, count, labels, "potts"), tolerance=1e-2, max_epochs=100),
        options.runs,
    )
    yield alone(f"K = {labels}, Potts ties, gap 1e-2", ours, _reached(ours))


def slow_tails(options: argparse.Namespace) -> Iterator[Row]:
    """Fit data that is nearly separable."""
    limit = 10 if options.quick else None
    for name, size in ("fold 1", "small"), ("nine folds", "large"):
        build = partial(workloads.ocr, options.data, size, limit=limit)
        yield _fit(f"OCR, {name}, λ = 0.3", build, options, regularization=0.3)
    yield _fit("Snakes", partial(workloads.snakes, options.data, limit=limit), options)


def _fit(
    work: str, build: Callable[[], workloads.Workload], options: argparse.Namespace, **settings: float
) -> Row:
    ours, *baselines = by_turns(partial(jobs.fit, build, **settings), options)
    if not baselines:
        return alone(work, ours, _reached(ours))
    (theirs,) = baselines
    return row("baseline", work, ours, theirs, f"{_reached(ours)}, against {_reached(theirs)}")


def _reached(fit: Measured) -> str:
    return f"a gap of {fit.result.gap:.2g} in {fit.result.epochs} epochs and {fit.peak / 1e9:.2g} GB"


PARTS = {
    "letters": letters,
    "labels100": hundred_labels,
    "labels500": five_hundred_labels,
    "tails": slow_tails,
}
