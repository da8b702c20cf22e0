"""Probabilities on wide graphs: marginals, the layer, missing labels, and `Bethe` beside PGMax.

Pass `--baseline` for the ratios of all but the last.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import dalcrf
from experiments.benchmark.clock import (
    Job,
    Measured,
    Row,
    Time,
    Timing,
    alone,
    by_turns,
    figure,
    in_new_process,
    measure,
    peak_bytes,
    row,
    timed,
)
from experiments.benchmark.layer import image_batch
from experiments.common import data, features, records, workloads

_PGMAX_WORKER = Path(__file__).parents[1] / "peers" / "pgmax_worker.py"


def pictures(folder: Path, name: str, split: str, **options: int) -> tuple[list[dalcrf.Graph], list]:
    images, masks = getattr(data, name)(folder, split, **options)
    return [dalcrf.grid(features.pixels(image), contrast=image) for image in images], masks


def _compared(work: str, prepare: partial, options: argparse.Namespace) -> Iterator[Row]:
    ours, *baselines = by_turns(prepare, options)
    yield alone(work, ours, f"{ours.result}; {ours.peak / 1e9:.2f} GB")
    for theirs in baselines:
        yield row("baseline", work, ours, theirs, f"{theirs.result}; {theirs.peak / 1e9:.2f} GB")


def marginals_job(folder: Path, name: str, entropy: str, weights: tuple, downscale: int) -> Job:
    (graph,), _ = pictures(folder, name, "test", downscale=downscale, limit=1)
    model = dalcrf.Model(*weights, getattr(dalcrf, entropy)())
    return lambda: f"mean confidence {np.asarray(dalcrf.marginals(model, graph)).max(1).mean():.3f}"


def marginals(options: argparse.Namespace) -> Iterator[Row]:
    """Infer on one test picture with contrast, under a model that learned from 20 small ones."""

    def learn(name: str, entropy: str) -> tuple[np.ndarray, np.ndarray]:
        train = pictures(options.data, name, "train", downscale=4, limit=2 if options.quick else 20)
        labels = 11 if name == "camvid" else 21
        settings = {"num_labels": labels, "regularization": 10.0, "tolerance": 1e-2, "max_epochs": 100}
        result = dalcrf.fit(*workloads.joined(*train), entropy=getattr(dalcrf, entropy)(), **settings)
        return np.asarray(result.model.node_weights), np.asarray(result.model.edge_weights)

    for name, entropy in [
        ("camvid", "Shannon"),
        ("camvid", "TreeReweighted"),
        ("msrc21", "Shannon"),
    ]:
        weights = records.measured(options, f"messages-{name}-{entropy}", partial(learn, name, entropy))
        prepare = partial(marginals_job, options.data, name, entropy, weights, 8 if options.quick else 1)
        yield from _compared(f"marginals, {name}, {entropy}", prepare, options)


def memory_taken(side: int) -> str:
    """Take an epoch under `Shannon` with 21 labels and contrast, and read the peak of memory."""
    rng = np.random.default_rng(0)
    graph = dalcrf.grid(rng.random((side, side, 3), np.float32), contrast=True)
    weights = (rng.standard_normal(shape, np.float32) for shape in [(1, 3, 21), (2, 2, 21, 21)])
    model, before = dalcrf.Model(*weights, dalcrf.Shannon()), peak_bytes()
    timed(partial(dalcrf.marginals, model, graph, max_epochs=1))
    return f"{(peak_bytes() - before) / 1e9:.2f} GB"


def memory(options: argparse.Namespace) -> Iterator[Row]:
    """Measure what `marginals` adds to the memory of a process, the compiler's included."""
    side = 16 if options.quick else 512
    for name, checkout in [("", None)] + [("baseline", options.baseline)] * (options.baseline is not None):
        yield figure(
            name, f"marginals, {side}×{side}×21", in_new_process(memory_taken, side, checkout=checkout)
        )


def probabilities_job(folder: Path, name: str, quick: bool) -> Job:
    graphs, masks = pictures(folder, name, "train", downscale=8, limit=2 if quick else 100)
    crf = dalcrf.CRFClassifier(latent=False).fit(graphs, masks)
    test, _ = pictures(folder, name, "test", downscale=8 if quick else 1, limit=1)
    return lambda: f"mean confidence {crf.predict_proba(test)[0].max(-1).mean():.3f}"


def probabilities(options: argparse.Namespace) -> Iterator[Row]:
    """Ask the default estimator, fitted to 100 tiny pictures, for the probabilities of one test picture."""
    for name in "camvid", "msrc21":
        prepare = partial(probabilities_job, options.data, name, options.quick)
        yield from _compared(f"predict_proba, {name}", prepare, options)


def layer_job(shape: tuple[int, int, int, int]) -> Job:
    """Take the loss and its gradient in the logits and the kernel, with traced labels."""
    logits, labels = (own[:, : shape[1]] for own in image_batch((shape[0], 64, *shape[2:])))
    layer = dalcrf.nn.CRF(shape[3], rngs=nnx.Rngs(0))
    layer.kernel[...] = np.eye(shape[3], dtype=np.float32)[None, None]
    definition, state = nnx.split(layer)

    def loss(state: nnx.State, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return nnx.merge(definition, state).loss(logits, labels, reduction="mean")

    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    arguments = state, *jax.device_put((logits / 5, labels))
    return lambda: f"loss {jax.block_until_ready(step(*arguments))[0]:.3f}"


def layer(options: argparse.Namespace) -> Iterator[Row]:
    """Take a training step through the default layer."""
    shape = (1, 8, 64, 3) if options.quick else (4, 60, 64, 11)
    yield from _compared(f"a step on {'×'.join(map(str, shape))}", partial(layer_job, shape), options)


def few_labels_job(count: int) -> Job:
    (rows, edges), labels = dalcrf.datasets.make_communities(count, degree=8)
    graphs, known = [dalcrf.Graph(rows, edges)], [np.where(np.arange(count) < 100, labels, -1)]

    def job() -> str:
        crf = dalcrf.CRFClassifier(method="marginal").fit(graphs, known)
        accuracy = (crf.predict(graphs, known=known)[0] == labels)[100:].mean()
        return f"{crf.certificate_.status} after {crf.certificate_.epochs} epochs, accuracy {accuracy:.3f}"

    return job


def missing_labels(options: argparse.Namespace) -> Iterator[Row]:
    """Fit the default estimator to one graph with 100 labels, and to pictures with labels missing."""
    count = 500 if options.quick else 20_000
    yield from _compared(f"{count:,} nodes, 100 labels", partial(few_labels_job, count), options)
    for share in 1.0, 0.05:
        prepare = partial(pictures_job, options.data, share, options.quick)
        yield from _compared(f"CamVid, {share:.0%} labelled, void negative", prepare, options)
    yield from _compared(
        "CamVid, void dropped", partial(pictures_job, options.data, None, options.quick), options
    )


def pictures_job(folder: Path, share: float | None, quick: bool) -> Job:
    """Fit to 5 pictures of 40×30, of whose labels a `share` is kept. None drops the void pixels."""
    graphs, masks = pictures(folder, "camvid", "train", downscale=4, limit=1 if quick else 5)
    rng = np.random.default_rng(0)
    masks = [np.where(rng.random(mask.shape) < (share or 1), mask, -1) for mask in masks]
    crf = dalcrf.CRFClassifier(latent=share is not None)
    return lambda: repr(crf.fit(graphs, masks).certificate_)


def grid_problem(side: int, labels: int, scale: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng, edges = np.random.default_rng(0), dalcrf.grid_edges(side, side)
    nodes, tables = rng.normal(size=(side**2, labels)), scale * rng.normal(size=(len(edges), labels, labels))
    return nodes.astype(np.float32), tables.astype(np.float32), edges


def bethe_job(*shape: float) -> Job:
    nodes, tables, edges = grid_problem(*shape)
    solve = jax.jit(lambda nodes, tables: dalcrf.infer(nodes, tables, edges, entropy=dalcrf.Bethe()).nodes)
    arguments = jax.device_put((nodes, tables))
    return lambda: np.asarray(solve(*arguments))


def pgmax(options: argparse.Namespace) -> Iterator[Row]:
    """PGMax gets the damping and the fewest sweeps that come as near to the fixed point as `Bethe` does."""
    for shape in [] if options.pgmax is None else [(40, 2, 1.0), (150, 2, 1.0), (60, 11, 1.0)]:
        (nodes, tables, edges), ours = grid_problem(*shape), measure(partial(bethe_job, *shape), options.runs)
        with jax.enable_x64(True):
            settle = partial(dalcrf.infer, entropy=dalcrf.Bethe(), tolerance=1e-10)
            true = np.asarray(timed(partial(settle, nodes.astype(float), tables, edges))[0].nodes)
        error = max(np.abs(ours.result - true).max(), 1e-5)
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "problem.npz")
            np.savez(path, nodes=nodes, tables=tables, edges=edges, marginals=true, error=error)
            found = json.loads(subprocess.check_output([options.pgmax, "-I", _PGMAX_WORKER, path]))
        first, later = (
            Timing([Time(own, own) for own in part]) for part in ([found["first"]], found["later"])
        )
        work, note = f"Bethe, {shape[0]}×{shape[0]}×{shape[1]}", f"{found['sweeps']} sweeps to {error:.0e}"
        yield row("PGMax", work, ours, Measured(first, later, None, 0), note)


PARTS = {
    "wide_marginals": marginals,
    "wide_probabilities": probabilities,
    "wide_memory": memory,
    "layer_step": layer,
    "missing_labels": missing_labels,
    "pgmax": pgmax,
}
