"""`IDAL` against other solvers of the same problem."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import dalcrf
from experiments.benchmark import clarabel, lbfgs
from experiments.benchmark.clock import Time, best_of, in_new_process, row, timed
from experiments.common import workloads

_SCALAR_PENALTIES = (0.1, 0.3, 1.0)
_SCALAR_PATIENCE = 20  # ScalarIDAL gets this many times IDAL's time, for each penalty.


def problems(options: argparse.Namespace) -> dict[str, Callable[[], workloads.Workload]]:
    if options.quick:
        return {"Potts": functools.partial(workloads.potts, 2)}
    real = {"OCR, fold 1": workloads.ocr, "Yeast": workloads.yeast, "CamVid, 10 images": workloads.camvid}
    return {"Potts": workloads.potts} | {
        name: functools.partial(build, options.data) for name, build in real.items()
    }


def same_problem(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Time IDAL, L-BFGS and ScalarIDAL to a gap of 1e-3."""
    for name, build in problems(options).items():
        work = build()
        _, first = timed(work.fit)
        result, ours = best_of(3, work.fit)

        lbfgs.solve(work)
        (bounds, iterations), theirs = best_of(3, functools.partial(lbfgs.solve, work))
        gap = float(bounds.gap / bounds.primal)
        note = f"{result.epochs} epochs against {iterations} iterations"
        yield row("L-BFGS", name, first, ours, theirs, _ratio(theirs, ours, gap), note)

        gap, theirs, penalty = _best_scalar(work, _SCALAR_PATIENCE * ours.wall)
        yield row(
            "ScalarIDAL",
            name,
            first,
            ours,
            theirs,
            _ratio(theirs, ours, gap),
            f"gap {gap:.0e} at ρ = {penalty}",
        )


def conic(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Time IDAL and Clarabel to a gap of 1e-4."""
    work = problems(options)["Potts"]()
    result, ours = best_of(4, lambda: work.fit(tolerance=1e-4))
    optimum, theirs = clarabel.solve(work, 1e-4)
    note = f"{optimum:.1f} against [{result.dual:.1f}, {result.primal:.1f}]"
    yield row("Clarabel", "Potts, gap 1e-4", "", ours, theirs, _ratio(theirs, ours), note)


def compiling(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Time a first small fit, and the first ten iterations of L-BFGS on it, each in a new process."""
    solvers = workloads.Workload.fit, functools.partial(lbfgs.solve, max_iterations=10)
    ours, theirs = (in_new_process(_first_call, solver) for solver in solvers)
    yield row("L-BFGS", "first small fit", ours, "", theirs, f"{ours.wall / theirs.wall:.2f}× the time")


def _first_call(solver: Callable[[workloads.Workload], Any]) -> Time:
    work = workloads.potts(2)
    return timed(lambda: solver(work))[1]


def _best_scalar(work: workloads.Workload, seconds: float) -> tuple[float, Time, float]:
    def fit(penalty: float, epochs: int) -> Any:
        return timed(lambda: work.fit(solver=dalcrf.ScalarIDAL(penalty), max_epochs=epochs))

    fit(1.0, 0)
    per_epoch = max(fit(1.0, 3)[1].wall - fit(1.0, 0)[1].wall, 1e-6) / 3
    runs = [(*fit(penalty, int(seconds / per_epoch) + 1), penalty) for penalty in _SCALAR_PENALTIES]
    gaps = [(float(result.gap / result.primal), time, penalty) for result, time, penalty in runs]
    return min(gaps, key=lambda run: (max(run[0], 1e-3), run[1].wall))


def _ratio(theirs: Time, ours: Time, gap: float = 0.0) -> str:
    """A rival that was stopped short of the gap gives a lower bound."""
    return f"{'over ' * (gap > 1e-3)}{theirs.wall / ours.wall:.1f}× faster"
