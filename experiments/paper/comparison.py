"""Repeat the comparison of Hu and Obozinski (2018): IDAL against SoftSDCA, SoftBCFW and GDMM."""

import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

import dalcrf
from experiments.common import cli, records
from experiments.paper import baselines
from experiments.paper.comparison_tasks import TASKS, Task

SOLVERS = dalcrf.IDAL, dalcrf.ScalarIDAL, baselines.SoftSDCA, baselines.SoftBCFW, baselines.GDMM
TOLERANCE = 1e-5
FACTOR = 4.0
"""The ratio of neighbouring penalties."""


class Trace(NamedTuple):
    """One solver's progress. `passes` goes with `gap` and `violation`, and `stops` with `accuracy`."""

    penalty: float | None
    seconds_per_pass: float
    passes: np.ndarray
    gap: np.ndarray
    violation: np.ndarray
    stops: np.ndarray
    accuracy: np.ndarray


def fit(task: Task, solver: Any, passes: int) -> tuple[dalcrf.FitResult, float]:
    """Fit from a cold start, and count the CPU seconds."""
    start = time.process_time()
    result = dalcrf.fit(*task.train, solver=solver, tolerance=TOLERANCE, max_epochs=passes, **task.objective)
    return result, time.process_time() - start


def tune(task: Task, family: type, start: float, passes: int, reach: int) -> float:
    """Walk from the penalty `start`, at most `reach` steps, while the fit ends sooner or with less gap."""

    def cost(step: int) -> tuple[int, float]:
        result, _ = _tried(task, family, start * FACTOR**step, passes)
        return int(result.epochs if result.converged else passes), float(result.gap / result.primal)

    best = 0
    for move in (-1, 1):
        while abs(best + move) <= reach and cost(best + move) < cost(best):
            best += move
    return start * FACTOR**best


def trace(task: Task, family: type, penalty: float | None, stops: Sequence[int]) -> Trace:
    """Fit once per stop, with one seed, to test the models along a single trajectory."""
    _, setup = fit(task, family(penalty), 0)
    fits = [_tried(task, family, penalty, passes) for passes in stops]
    epochs = np.array([int(result.epochs) for result, _ in fits])
    history = {name: np.asarray(column[1:]) for name, column in fits[-1][0].history.items()}
    return Trace(
        penalty,
        seconds_per_pass=(fits[-1][1] - setup) / epochs[-1],
        passes=history["epoch"],
        gap=history["gap"] / history["primal"],
        violation=history["violation"],
        stops=epochs,
        accuracy=np.array([task.accuracy(result.model) for result, _ in fits]),
    )


def race(task: Task, family: type, start: float | None, stops: Sequence[int], reach: int) -> Trace:
    """Trace a solver at its own best penalty, or with none if there is no `start`."""
    fit(task, family(start), 0)  # Compiles.
    _tried.cache_clear()
    return trace(task, family, start and tune(task, family, start, stops[-1], reach), stops)


def row(own: Trace) -> dict[str, Any]:
    """Summarise a trace."""
    cells = {"ρ": "adaptive" if own.penalty is None else f"{own.penalty:.2g}"}
    for name, target in {"to 1e-2": 1e-2, "to 1e-4": 1e-4}.items():
        passes = own.passes[own.gap <= target]
        cells[name] = f"{passes[0]} ({passes[0] * own.seconds_per_pass:.2g} s)" if passes.size else "–"
    last = {"last gap": f"{own.gap[-1]:.0e}", "‖Aμ‖²": f"{own.violation[-1]:.0e}"}
    return cells | last | {"accuracy": f"{own.accuracy[-1]:.3f}"}


def plot(races: dict[str, dict[str, Trace]]) -> Figure:
    """Draw a row per task: each measure against passes, and against seconds."""
    figure = Figure(figsize=(14, 0.5 + 2.1 * len(races)), layout="constrained")
    for panels, (title, traces) in zip(
        figure.subplots(len(races), 6, squeeze=False), races.items(), strict=True
    ):
        for name, own in traces.items():
            for axes, unit in ((panels[::2], 1), (panels[1::2], own.seconds_per_pass)):
                axes[0].loglog(own.passes * unit, own.gap, label=name)
                axes[1].loglog(own.passes * unit, own.violation)
                axes[2].semilogx(own.stops * unit, own.accuracy, "o-", ms=3)
        for axes, measure, unit in zip(
            panels,
            np.repeat(["relative gap", "‖Aμ‖²", "test accuracy"], 2),
            3 * ["passes", "CPU seconds"],
            strict=True,
        ):
            axes.set(xlabel=unit, title=measure if title == next(iter(races)) else "")
            axes.xaxis.set_minor_formatter(NullFormatter())
        panels[0].set_ylabel(title)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = records.parser(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = parser.parse_args(argv)
    races = {name: {} for name in arguments.tasks}
    for name, traces in races.items():
        task = TASKS[name](arguments.data, arguments.out, arguments.quick)
        stops, reach = ((10, 20), 1) if arguments.quick else (task.stops, 5)
        for family in SOLVERS:
            nearby = traces.get("ScalarIDAL", task).penalty  # A good start keeps the walk short.
            measure = functools.partial(
                race, task, family, None if family is dalcrf.IDAL else nearby, stops, reach
            )
            traces[family.__name__] = records.measured(arguments, f"{name}-{family.__name__}", measure)
        measure = functools.partial(race, task, baselines.SoftSDCA, task.penalty, stops, 0)
        traces["SoftSDCA, paper's ρ"] = records.measured(arguments, f"{name}-untuned", measure)
    print("Passes (CPU seconds) to a relative gap, then where each solver ends.\n")
    cli.print_table(
        {"task": task, "solver": name} | row(own) for task in races for name, own in races[task].items()
    )
    cli.save_figure(plot(races), arguments.out, "comparison")


@functools.cache
def _tried(task: Task, family: type, penalty: float | None, passes: int) -> tuple[dalcrf.FitResult, float]:
    return fit(task, family(penalty), passes)


if __name__ == "__main__":
    main()
