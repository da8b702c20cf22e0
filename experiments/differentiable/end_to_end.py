"""Train small networks through the CRF layer and under cross-entropy, on OCR and CamVid."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from experiments.common import cli
from experiments.differentiable import networks
from experiments.differentiable.networks import Labeller, Settings, Task

TASKS = {"ocr": networks.ocr, "camvid": networks.camvid}


class Plan(NamedTuple):
    """The settings to choose from, on validation data.

    Attributes:
        plain: For cross-entropy.
        crf: For the layer.
        fine_tune: Whether the layer's training starts from the best plain network. Cross-entropy then gets
            the same further training, and keeps it if it helps.
    """

    plain: Sequence[Settings]
    crf: Sequence[Settings]
    fine_tune: bool


PLANS = {
    "ocr": Plan(
        [
            Settings(steps, rate, decay)
            for steps in (400, 1600)
            for rate in (0.005, 0.02)
            for decay in (0.1, 0.5)
        ],
        [Settings(400, 0.02, decay) for decay in (0.1, 0.5)],
        fine_tune=False,
    ),
    "camvid": Plan(
        [Settings(6000, rate, 0.02) for rate in (0.002, 0.006, 0.018)],
        [Settings(600, rate, 0.02) for rate in (0.0005, 0.002)],
        fine_tune=True,
    ),
}


class Trained(NamedTuple):
    """A model for each seed, and the share of their training solves that converged."""

    models: list[Labeller]
    converged: float


def choose(task: Task, starts: list[Labeller], candidates: Sequence[Settings], title: str) -> Trained:
    """Choose settings by the first seed's validation accuracy, and train every seed's model with them."""
    runs, scores = {}, {}
    for settings in candidates:
        runs[settings] = networks.train(starts[0], task, settings, seed=0)
        scores[settings] = networks.accuracy(runs[settings][0], task.validation, batch=task.batch)
        print(f"{title}, {settings}: validation accuracy {scores[settings]:.4f}", flush=True)
    best = max(candidates, key=scores.get)
    rest = [networks.train(starts[seed], task, best, seed=seed) for seed in range(1, len(starts))]
    models, converged = zip(runs[best], *rest, strict=True)
    return Trained(list(models), float(np.mean(converged)))


def compare(name: str, task: Task, plan: Plan, seeds: int) -> dict[str, object]:
    """Return a row with each loss's test accuracy for every seed."""
    fresh = [Labeller(task, crf=False, seed=seed) for seed in range(seeds)]
    plain = choose(task, fresh, plan.plain, f"{name}, cross-entropy")
    bases = plain.models if plan.fine_tune else fresh
    if plan.fine_tune:
        plain = choose(task, bases, [Settings(0, 0.0, 0.0), *plan.crf], f"{name}, more cross-entropy")
    starts = [Labeller(task, crf=True, seed=seed, network=base.network) for seed, base in enumerate(bases)]
    crf = choose(task, starts, plan.crf, f"{name}, CRF")

    before, after = (
        100 * np.array([networks.accuracy(model, task.test, batch=task.batch) for model in trained.models])
        for trained in (plain, crf)
    )
    return {
        "data": name,
        "cross-entropy, %": " / ".join(f"{value:.1f}" for value in before),
        "CRF layer, %": " / ".join(f"{value:.1f}" for value in after),
        "mean margin": f"{np.mean(after - before):+.1f}",
        "solves converged": f"{crf.converged:.0%}",
    }


def step_cost(folder: Path, name: str, *, steps: int = 100) -> dict[str, object]:
    """Return the median milliseconds of a training step with each loss, over the first steps from scratch."""
    task, settings = TASKS[name](folder, limit=64), Settings(steps, 0.01, 0.1)
    row: dict[str, object] = {"data": name, "labels in a batch": str(list(task.train[1][: task.batch].shape))}
    for title, crf in {"cross-entropy, ms": False, "CRF layer, ms": True}.items():
        (structure, state), seconds = networks.start(Labeller(task, crf=crf, seed=0)), []
        for count, rows in enumerate(np.random.default_rng(0).integers(64, size=(steps + 1, task.batch))):
            batch = jax.device_put(tuple(array[rows] for array in task.train))
            began = time.perf_counter()
            state, _ = jax.block_until_ready(networks.step(structure, state, batch, settings, count))
            seconds.append(time.perf_counter() - began)
        row[title] = round(1000 * float(np.median(seconds[1:])), 2)
    return row


def main(argv: list[str] | None = None) -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--only", choices=TASKS, help="run one data set")
    parser.add_argument("--step-cost", action="store_true", help="only time a training step")
    arguments = parser.parse_args(argv)
    names = [arguments.only] if arguments.only else list(TASKS)
    if arguments.step_cost:
        cli.print_table(
            step_cost(arguments.data, name, steps=3 if arguments.quick else 100) for name in names
        )
        return

    rows = []
    for name in names:
        task, plan = TASKS[name](arguments.data, limit=64 if arguments.quick else None), PLANS[name]
        if arguments.quick:
            plan = plan._replace(plain=[Settings(30, 0.01, 0.1)], crf=[Settings(30, 0.01, 0.1)])
        rows.append(compare(name, task, plan, seeds=1 if arguments.quick else 3))
    print()
    cli.print_table(rows)


if __name__ == "__main__":
    main()
