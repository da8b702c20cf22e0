"""Whether each hint to XLA in `dalcrf/_kernels` still pays. A new XLA may see through one."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

import dalcrf
from experiments.benchmark.clock import Job, Row, measure, row
from experiments.benchmark.entropies import pictures

_LEAST_GAIN = 1.05
# Each hint, and a solve that leans on it.
_HINTS = {"materialised": "fit", "out_of_place": "infer", "fenced": "infer"}
if jax.__version_info__ >= (0, 12):  # Earlier versions have no need of it.
    _HINTS["in_big_loop"] = "fit"


def job(work: str, quick: bool, without: str | None) -> Job:
    """Take 20 epochs on pictures, perhaps with the identity in the place of one hint."""
    for name, module in list(sys.modules.items()):
        if name.startswith("dalcrf.") and without in vars(module):
            setattr(module, str(without), lambda array: array)
    graph, labels = pictures(11, 1 if quick else 4, False)
    options = {"tolerance": 0.0, "max_epochs": 20}
    if work == "fit":
        return lambda: float(dalcrf.fit(graph, labels, **options).gap)
    count = graph.num_edges
    pairs = np.random.default_rng(0).standard_normal((count, 11, 11), np.float32)
    options["entropy"] = dalcrf.Shearer()
    return lambda: float(dalcrf.infer(graph.node_features, pairs, graph.edges, **options).value)


def hints(options: argparse.Namespace) -> Iterator[Row]:
    """Time a solve with every hint, and without each."""
    for hint, work in _HINTS.items():
        ours, plain = (measure(partial(job, work, options.quick, off), options.runs) for off in (None, hint))
        pays = plain.compiled.wall > _LEAST_GAIN * ours.compiled.wall
        yield row(f"no {hint}", work, ours, plain, "" if pays else "FAILED: it gains nothing")


PARTS = {"hints": hints}
