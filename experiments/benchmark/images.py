"""Full-size images: `decode` beside α-expansion, `refine_dense` beside pydensecrf, `predict` and `refine`.

Pass `--baseline` for the ratios of the last two.
"""

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import dalcrf
from experiments.benchmark.clock import Job, Measured, Row, alone, by_turns, measure, repeated, row
from experiments.common import energies, features, records, workloads
from experiments.common.energies import Energy
from experiments.peers import pydensecrf

_TIGHT = 2e-6


def decoding(build: Callable[[], Energy]) -> Job:
    """The job returns the labels, and how much lower an energy the bound leaves possible."""
    energy = build()

    def job() -> tuple[np.ndarray, float]:
        best = energy.decode(progress=False)
        assert best.converged
        return np.asarray(best.labels), float(best.gap)

    return job


def expansions(energy: Energy, seconds: float) -> tuple[np.ndarray, int]:
    """Run whole cycles of α-expansion until one gains nothing, or for this long. Also count the cycles."""
    from maxflow.fastmin import aexpansion_grid

    costs, labels, cycles, start = energy.costs.astype(float), None, 0, time.perf_counter()
    while time.perf_counter() < start + seconds:
        before = labels
        labels = aexpansion_grid(costs, energy.table(), 1, None if before is None else before.copy())
        cycles += 1
        if before is not None and energy.of(labels) >= energy.of(before):
            break
    return labels, cycles


def _against_cuts(work: str, build: Callable[[], Energy], runs: int, *, slow: bool = False) -> Row:
    """A `slow` peer starts no cycle after it has taken as long as our first call."""
    from maxflow.fastmin import aexpansion_grid

    ours, energy = measure(partial(decoding, build), runs), build()
    if slow:
        (cut, cycles), taken = repeated(partial(expansions, energy, ours.first.wall), runs)
        work += f", against {cycles} cycles"
    else:
        cut, taken = repeated(partial(aexpansion_grid, energy.costs.astype(float), energy.table()), runs)
    (labels, gap), theirs = ours.result, energy.of(cut)
    own = energy.of(labels)
    note = (
        f"energy {own:,.1f} against {theirs:,.1f} ({own / theirs - 1:+.3%}), bound within {gap / own:.3%}; "
        f"quality {energy.quality(labels):.4g} against {energy.quality(cut):.4g}; {ours.peak / 1e9:.3g} GB"
    )
    return row("α-expansion", work, ours, taken, note)


@functools.cache
def _classifier(folder: Path) -> Callable[[np.ndarray], np.ndarray]:
    return energies.pixel_classifier(folder)


def _sample(options: argparse.Namespace, split: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a classifier's probabilities for a sample picture, the picture and its labels."""
    image, mask = (
        part[:: _step(options), :: _step(options)] for part in energies.picture(options.data, split)
    )
    probabilities = records.measured(options, f"sample-{split}", lambda: _classifier(options.data)(image))
    return probabilities, image, mask


def _step(options: argparse.Namespace) -> int:
    return 8 if options.quick else 1


def potts(options: argparse.Namespace) -> Iterator[Row]:
    """Smooth a classifier's scores on CamVid's three full-size pictures."""
    for split, name in energies.PICTURES.items():
        probabilities, _, mask = _sample(options, split)
        build = partial(energies.segmentation, probabilities, mask)
        yield _against_cuts(f"Potts, {name}", build, options.runs)


def stereo(options: argparse.Namespace) -> Iterator[Row]:
    """Match 500×741 pixels, with 64 disparities."""
    yield _against_cuts("stereo", partial(energies.stereo, step=_step(options)), options.runs, slow=True)


def denoising(options: argparse.Namespace) -> Iterator[Row]:
    """Restore 256×256 pixels, with 256 grey levels."""
    yield _against_cuts(
        "denoising", partial(energies.denoising, step=_step(options)), options.runs, slow=True
    )


def refining(name: str, probabilities: np.ndarray, image: np.ndarray) -> Job:
    return lambda: np.asarray(getattr(dalcrf.image, name)(probabilities, image))


def dense(options: argparse.Namespace) -> Iterator[Row]:
    """Clean up the test picture, each with its default settings."""
    probabilities, image, _ = _sample(options, "test")
    ours = measure(partial(refining, "refine_dense", probabilities, image), options.runs)
    taken = repeated(partial(pydensecrf.refine, probabilities, image), options.runs)[1]
    yield row("pydensecrf", "refine_dense", ours, taken)


def refine(options: argparse.Namespace) -> Iterator[Row]:
    """Smooth the test picture's probabilities, with the defaults."""
    prepare = partial(refining, "refine", *_sample(options, "test")[:2])
    ours, *baselines = by_turns(prepare, options)
    yield alone("refine", ours)
    for theirs in baselines:
        distance = ((ours.result - theirs.result) ** 2).sum(2).mean()
        yield row("baseline", "refine", ours, theirs, f"a squared distance of {distance:.1e} a pixel")


def predicting(weights: tuple[np.ndarray, np.ndarray], image: np.ndarray, **options: float) -> Job:
    model, graph = dalcrf.Model(*weights), dalcrf.grid(features.pixels(image), contrast=image)
    return lambda: np.asarray(dalcrf.predict(model, graph, **options))


def predict(options: argparse.Namespace) -> Iterator[Row]:
    """Label the test picture with a model of full tables that depend on direction and contrast."""

    def learn() -> tuple[np.ndarray, np.ndarray]:
        model = workloads.camvid(options.data).fit(regularization=10.0).model
        return np.asarray(model.node_weights), np.asarray(model.edge_weights)

    def scored(run: Measured) -> str:
        graph = dalcrf.grid(features.pixels(image), contrast=image)
        nodes, pairs = map(np.asarray, dalcrf.scores(dalcrf.Model(*weights), graph))
        terms = nodes[range(len(nodes)), run.result], pairs[range(len(pairs)), *run.result[graph.edges].T]
        return f"a score of {sum(part.sum(dtype=float) for part in terms):,.1f}"

    weights, image = records.measured(options, "sample-model", learn), _sample(options, "test")[1]
    ours, *baselines = by_turns(partial(predicting, weights, image), options)
    tight = measure(partial(predicting, weights, image, tolerance=_TIGHT), options.runs)
    for work, own in ("predict", ours), (f"predict, tolerance {_TIGHT:g}", tight):
        yield alone(work, own, scored(own))
        yield from (row("baseline", work, own, theirs, f"against {scored(theirs)}") for theirs in baselines)


PARTS = {
    "potts": potts,
    "stereo": stereo,
    "denoising": denoising,
    "dense": dense,
    "refine": refine,
    "predict_grid": predict,
}
