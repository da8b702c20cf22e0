"""Jobs for `clock.measure`. They use the released API alone, so that a baseline can run them too."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import dalcrf
from experiments.benchmark.clock import Job
from experiments.common.workloads import Workload


class Fitted(NamedTuple):
    epochs: int
    dual: float
    primal: float

    @property
    def gap(self) -> float:
        return 1 - self.dual / self.primal


def fit(build: Callable[[], Workload], **options: Any) -> Job:
    """Fit a workload."""
    work = build()

    def job() -> Fitted:
        result = work.fit(**options)
        return Fitted(int(result.epochs), float(result.dual), float(result.primal))

    return job


def predict(build: Callable[[], Workload], weights: tuple[np.ndarray, np.ndarray]) -> Job:
    """Label a workload's graph with a model's node and edge weights."""
    graph, model = build().graph, dalcrf.Model(*weights)
    return lambda: np.asarray(dalcrf.predict(model, graph))


def training_steps(folder: Path, name: str, *, crf: bool, steps: int = 30) -> Job:
    """Train a small network from scratch, through the layer or under cross-entropy."""
    from experiments.differentiable import networks

    task, settings = getattr(networks, name)(folder, limit=64), networks.Settings(steps, 0.01, 0.1)
    draws = np.random.default_rng(0).integers(64, size=(steps, task.batch))
    batches = [jax.device_put(tuple(array[rows] for array in task.train)) for rows in draws]
    structure, start = networks.start(networks.Labeller(task, crf=crf, seed=0))

    def job() -> None:
        state = start
        for count, batch in enumerate(batches):
            state, _ = networks.step(structure, state, batch, settings, count)
        jax.block_until_ready(state)

    return job
