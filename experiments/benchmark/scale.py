"""How an epoch compares with the memory limit, how fits grow, and what predicting costs."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import dalcrf
from experiments.benchmark.clock import Time, best_of, in_new_process, peak_bytes, row, timed
from experiments.common import workloads
from experiments.differentiable import end_to_end


def growth(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Fit 50,000 and 500,000 edges with 11 labels, each in a new process."""
    sizes = (1, 10) if options.quick else (42, 420)
    small, large = (in_new_process(_fit_grids, count) for count in sizes)
    entries, name = large["edges"] * 11**2, f"{large['edges']:,} edges, K = 11"

    in_place = jax.jit(lambda array: 0.5 * array + 1, donate_argnums=0)
    arrays = [jnp.ones(entries)]
    _, one_pass = best_of(20, lambda: arrays.append(in_place(arrays.pop()).block_until_ready()))
    passes = f"{large['epoch'].wall / one_pass.wall:.0f} passes"
    yield row("one pass over memory", f"one epoch, {name}", "", large["epoch"], one_pass, passes)

    ratio, note = large["fit"].wall / small["fit"].wall, f"{large['epochs']} epochs against {small['epochs']}"
    yield row("a tenth of the data", name, "", large["fit"], small["fit"], f"{ratio:.1f}× the time", note)
    allowed = 2 * 4 * entries + 1.5e9
    yield row(
        "2 × tables + 1.5 GB",
        "peak memory of that fit",
        f"{large['peak'] / 1e9:.2f} GB",
        "",
        f"{allowed / 1e9:.2f} GB",
        f"{large['peak'] / allowed:.2f}× the memory",
    )


def predicting(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Time `predict` on chains and on grids, beside the fit of the same graph."""
    chains = workloads.ocr(options.data, limit=20 if options.quick else None)
    for name, work in [("OCR, fold 1", chains)] + [("CamVid, 10 images", workloads.camvid(options.data))] * (
        not options.quick
    ):
        result, fit = best_of(2, work.fit)
        predict = functools.partial(dalcrf.predict, result.model, work.graph)
        first, compiled = timed(predict)[1], best_of(2, predict)[1]
        note = f"{work.graph.num_nodes / compiled.wall:,.0f} nodes a second"
        yield row(
            "fit", f"predict, {name}", first, compiled, fit, f"{compiled.wall / fit.wall:.2f}× the time", note
        )


def training_step(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Time a small network's training step through the layer, beside cross-entropy."""
    for name in end_to_end.TASKS:
        cost = end_to_end.step_cost(options.data, name, steps=3 if options.quick else 30)
        ours, plain = cost["CRF layer, ms"] / 1000, cost["cross-entropy, ms"] / 1000
        yield row(
            "cross-entropy",
            f"a training step, {name}",
            "",
            f"{ours:.3g}",
            f"{plain:.3g}",
            f"{ours / plain:.0f}× the time",
        )


def _fit_grids(count: int) -> dict[str, Any]:
    work = workloads.potts(count, shape=(25, 25), num_labels=11)
    _, setup = best_of(2, lambda: float(work.fit(max_epochs=0).gap))
    result, whole = timed(work.fit)
    epochs = int(result.epochs)
    epoch = Time((whole.wall - setup.wall) / epochs, (whole.cpu - setup.cpu) / epochs)
    return {
        "edges": work.graph.num_edges,
        "epochs": epochs,
        "fit": whole,
        "epoch": epoch,
        "peak": peak_bytes(),
    }
