"""How fits grow, how an epoch compares with the speed of memory, and what predicting costs."""

import argparse
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmark import jobs
from experiments.benchmark.clock import Row, alone, figure, measure, repeated, row, timed, with_baseline
from experiments.common import workloads


def growth(options: argparse.Namespace) -> Iterator[Row]:
    """Fit 50,400 and 504,000 edges with 11 labels."""
    counts = (1, 10) if options.quick else (42, 420)
    fits = [partial(jobs.fit, partial(workloads.potts, n, shape=(25, 25), num_labels=11)) for n in counts]
    edges = counts[1] * 2 * 25 * 24
    entries, name = edges * 11**2, f"{edges:,} edges, K = 11"
    small, (large, rows) = measure(fits[0], options.runs), with_baseline(name, fits[1], options)
    note = f"{large.result.epochs} epochs against {small.result.epochs}"
    yield from [row("a tenth of the data", name, large, small, note), *rows]

    in_place, arrays = jax.jit(lambda array: 0.5 * array + 1, donate_argnums=0), [jnp.ones(entries)]
    _, one_pass = repeated(lambda: arrays.append(in_place(arrays.pop()).block_until_ready()), 20)
    epoch = large.compiled.scaled(1 / large.result.epochs)
    note = f"{epoch.wall / one_pass.wall:.0f} passes, with its share of preparation and certificates"
    yield row("one pass over memory", "one epoch of that fit", epoch, one_pass, note)
    yield figure(
        "", "peak memory of that fit", f"{large.peak / 1e9:.2f} GB, with tables of {entries * 4e-9:.2f}"
    )


def predicting(options: argparse.Namespace) -> Iterator[Row]:
    """Time `predict` on chains and on grids."""
    builds = {"OCR, fold 1": partial(workloads.ocr, options.data, limit=20 if options.quick else None)}
    builds["CamVid, 10 images"] = partial(workloads.camvid, options.data, 1 if options.quick else 10)
    for name, build in builds.items():
        model = timed(build().fit)[0].model
        weights = np.asarray(model.node_weights), np.asarray(model.edge_weights)
        ours, rows = with_baseline(f"predict, {name}", partial(jobs.predict, build, weights), options)
        note = f"{len(ours.result) / ours.compiled.wall:,.0f} nodes a second"
        yield (rows[0] if rows else alone(f"predict, {name}", ours)) | {"note": note}


def training_step(options: argparse.Namespace) -> Iterator[Row]:
    """Time a small network's first 30 training steps through the layer, beside cross-entropy."""
    for name in ("ocr", "camvid"):
        steps, work = partial(jobs.training_steps, options.data, name), f"30 training steps, {name}"
        ours, rows = with_baseline(work, partial(steps, crf=True), options)
        yield from [row("cross-entropy", work, ours, measure(partial(steps, crf=False), options.runs)), *rows]


PARTS = {"scale": growth, "predict": predicting, "training": training_step}
