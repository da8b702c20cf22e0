"""`IDAL` against other solvers of the same problem, each to the same gap."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import dalcrf
from experiments.benchmark import clarabel, jobs, lbfgs
from experiments.benchmark.clock import Job, Row, Timing, measure, repeated, row, timed, with_baseline
from experiments.common import records, workloads

_SCALAR_PENALTIES = (1.0, 0.3, 0.1)
_SCALAR_GAP = 0.1  # It would take ScalarIDAL minutes a run to go much further on these problems.


def problems(options: argparse.Namespace) -> dict[str, Callable[[], workloads.Workload]]:
    if options.quick:
        return {"Potts": partial(workloads.potts, 2)}
    real = {"OCR, fold 1": workloads.ocr, "Yeast": workloads.yeast, "CamVid, 10 images": workloads.camvid}
    return {"Potts": workloads.potts} | {name: partial(build, options.data) for name, build in real.items()}


def against_lbfgs(options: argparse.Namespace) -> Iterator[Row]:
    """Time IDAL and L-BFGS to a gap of 1e-3."""
    for name, build in problems(options).items():
        ours, rows = with_baseline(f"{name}, gap 1e-3", partial(jobs.fit, build), options)
        theirs = measure(partial(_lbfgs, build), options.runs)
        note = f"{ours.result.epochs} epochs against {theirs.result.epochs} iterations"
        yield from [
            row("L-BFGS", f"{name}, gap 1e-3", ours, theirs, note + _short(theirs.result, 1e-3)),
            *rows,
        ]


def against_scalar(options: argparse.Namespace) -> Iterator[Row]:
    """Time IDAL and ScalarIDAL, both compiled, to a gap that both reach. ScalarIDAL gets its best ρ."""
    for name, build in problems(options).items():
        fit = partial(jobs.fit, build, tolerance=_SCALAR_GAP)
        best = records.measured(options, f"scalar-{name}", partial(_best_penalty, fit))
        timed(fit(solver=dalcrf.ScalarIDAL(best), max_epochs=0))
        slow, theirs = repeated(fit(solver=dalcrf.ScalarIDAL(best)), options.runs)
        timed(job := fit())
        quick, ours = repeated(job, options.runs)
        note = f"{quick.epochs} epochs against {slow.epochs} at ρ = {best}" + _short(slow, _SCALAR_GAP)
        yield row("ScalarIDAL", f"{name}, gap {_SCALAR_GAP}", ours, theirs, note)


def against_clarabel(options: argparse.Namespace) -> Iterator[Row]:
    """Time IDAL and Clarabel to a gap of 1e-4."""
    build = problems(options)["Potts"]
    ours = measure(partial(jobs.fit, build, tolerance=1e-4), options.runs)
    optima, times = zip(*(clarabel.solve(build(), 1e-4) for _ in range(options.runs)), strict=True)
    note = f"{optima[0]:.1f} against [{ours.result.dual:.1f}, {ours.result.primal:.1f}]"
    yield row("Clarabel", "Potts, gap 1e-4", ours, Timing(times), note)


def _best_penalty(fit: Callable[..., Job]) -> float:
    """Return the ρ with which ScalarIDAL needs the fewest epochs, or else comes closest."""
    trials = {}
    for penalty in _SCALAR_PENALTIES:
        fewest = min(trials.values(), default=(1000,))[0]
        result = fit(solver=dalcrf.ScalarIDAL(penalty), max_epochs=fewest)()
        trials[penalty] = result.epochs, result.gap
    return min(trials, key=trials.__getitem__)


def _lbfgs(build: Callable[[], workloads.Workload]) -> Job:
    work = build()

    def job() -> jobs.Fitted:
        bounds, iterations = lbfgs.solve(work)
        return jobs.Fitted(iterations, float(bounds.dual), float(bounds.primal))

    return job


def _short(result: jobs.Fitted, goal: float) -> str:
    return f"; it stopped short, at a gap of {result.gap:.1g}" * (result.gap > 1.01 * goal)


PARTS = {"lbfgs": against_lbfgs, "scalar": against_scalar, "clarabel": against_clarabel}
