"""Whether each hint to XLA in `dalcrf/_kernels` still pays. A new XLA may see through one."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np

import dalcrf
from experiments.benchmark.clock import Job, Row, measure, row

_LEAST_GAIN = 1.1
# Each hint, and the entropy of an inference that leans on it.
_HINTS = {"materialised": "Gini", "out_of_place": "Shearer", "fenced": "Shearer", "in_big_loop": "Gini"}


def inference(entropy: str, side: int, without: str | None) -> Job:
    """Take 20 epochs on a grid, perhaps with the identity in the place of one hint."""
    for name, module in list(sys.modules.items()):
        if name.startswith("dalcrf.") and without in vars(module):
            setattr(module, str(without), lambda array: array)
    rng = np.random.default_rng(0)
    edges = dalcrf.grid_edges(side, side)
    nodes = rng.normal(size=(side**2, 11)).astype(np.float32)
    pairs = rng.normal(size=(len(edges), 11, 11)).astype(np.float32)
    options = {"entropy": getattr(dalcrf, entropy)(), "tolerance": 0.0, "max_epochs": 20}
    return lambda: float(dalcrf.infer(nodes, pairs, edges, **options).value)


def hints(options: argparse.Namespace) -> Iterator[Row]:
    """Time an inference with every hint, and without each."""
    side = 8 if options.quick else 96
    for hint, entropy in _HINTS.items():
        ours, plain = (measure(partial(inference, entropy, side, off), options.runs) for off in (None, hint))
        pays = plain.compiled.wall > _LEAST_GAIN * ours.compiled.wall
        yield row(f"no {hint}", f"infer, {entropy}", ours, plain, "" if pays else "FAILED: it gains nothing")


PARTS = {"hints": hints}
