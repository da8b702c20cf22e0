"""Hard constraints: Sudokus beside AD3, and matchings beside SciPy, optax and Clarabel."""

import argparse
import json
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cvxpy as cp
import jax
import numpy as np
from optax.assignment import hungarian_algorithm
from scipy.optimize import linear_sum_assignment

import dalcrf
from experiments.benchmark.clock import Job, Row, Time, Timing, alone, figure, measure, repeated, row
from experiments.common import data

_CELLS = np.arange(81).reshape(9, 9)
UNITS = np.concatenate([_CELLS, _CELLS.T, _CELLS.reshape(3, 3, 3, 3).swapaxes(1, 2).reshape(9, 9)])


def solve_sudokus(puzzles: np.ndarray) -> Job:
    rules = [dalcrf.factors.AllDifferent(UNITS)]
    return lambda: np.array(
        [dalcrf.decode(np.zeros((81, 9)), factors=rules, known=own).labels for own in puzzles]
    )


def sudokus(options: argparse.Namespace) -> Iterator[Row]:
    """Solve one puzzle at a time."""
    for name in ("newspapers", "clues17"):
        puzzles, solutions = (own[: 2 if options.quick else 200] for own in data.sudokus(options.data, name))
        ours, work = measure(partial(solve_sudokus, puzzles), options.runs), f"{len(puzzles)} Sudokus, {name}"
        note = f"{(ours.result == solutions).all(1).sum()} solved"
        if options.pystruct is None:
            yield alone(work, ours, note)
            continue
        command = [options.pystruct, "-I", Path(__file__).parents[1] / "peers" / "ad3_worker.py"]
        given = json.dumps([puzzles.tolist(), UNITS.tolist()])
        runs = [
            json.loads(subprocess.check_output(command, input=given, text=True)) for _ in range(options.runs)
        ]
        note += f", and {(runs[0][0] == solutions).all(1).sum()} by AD3"
        yield row("AD3", work, ours, Timing([Time(*run[1:]) for run in runs]), note)


def match(scores: np.ndarray, solve: str) -> Job:
    rules = [dalcrf.factors.AllDifferent([np.arange(len(scores))])]
    if solve == "decode":
        return lambda: np.asarray(dalcrf.decode(scores, factors=rules).labels)
    return lambda: np.asarray(dalcrf.infer(scores, factors=rules).nodes)


def match_many(peer: bool) -> Job:
    """Solve 16 matchings in one program, and return their scores."""
    scores = jax.device_put(np.random.default_rng(0).normal(size=(16, 30, 30)).astype(np.float32))
    rules = [dalcrf.factors.AllDifferent([np.arange(30)])]

    def best_score(scores: jax.Array) -> jax.Array:
        if peer:
            return scores[hungarian_algorithm(-scores)].sum()
        return dalcrf.decode(scores, factors=rules).score

    program = jax.jit(jax.vmap(best_score))
    return lambda: np.asarray(program(scores))


def assignments(options: argparse.Namespace) -> Iterator[Row]:
    """Find the best matching, on the host and in a trace."""
    rng = np.random.default_rng(0)
    for size in (20,) if options.quick else (20, 100, 200, 500, 1000):
        scores = rng.normal(size=(size, size))
        ours = measure(partial(match, scores, "decode"), options.runs)
        best, theirs = repeated(partial(linear_sum_assignment, scores, maximize=True), options.runs)
        note = "the same" if (ours.result == best[1]).all() else "another"
        yield row("SciPy", f"the best {size}×{size} matching", ours, theirs, note)

    ours, theirs = (measure(partial(match_many, peer), options.runs) for peer in (False, True))
    note = "the same scores" if np.allclose(ours.result, theirs.result) else "other scores"
    yield row("optax", "16 matchings of 30×30, under jit and vmap", ours, theirs, note)


def matchings(options: argparse.Namespace) -> Iterator[Row]:
    """Find the sparse marginals of a matching, and their gradient."""
    rng = np.random.default_rng(0)
    size = 20 if options.quick else 100
    scores, mu = rng.normal(size=(size, size)), cp.Variable((size, size), nonneg=True)
    objective = cp.Maximize(cp.sum(cp.multiply(scores, mu)) - cp.sum_squares(mu))
    problem, times = cp.Problem(objective, [cp.sum(mu, 0) == 1, cp.sum(mu, 1) == 1]), []
    for _ in range(options.runs):
        problem.solve(cp.CLARABEL, warm_start=False)
        times.append(Time(*[problem.solver_stats.solve_time] * 2))
    ours = measure(partial(match, scores, "infer"), options.runs)
    note = f"within {np.abs(ours.result - mu.value).max():.0e}"
    yield row("Clarabel", f"sparse marginals, {size}×{size}", ours, Timing(times), note)

    rules = [dalcrf.factors.AllDifferent([np.arange(size)])]
    weights, direction = rng.normal(size=(2, size, size))

    def output(scores: jax.Array, **options: float) -> jax.Array:
        return (weights * dalcrf.infer(scores, factors=rules, **options).nodes).sum()

    slope = float(np.vdot(jax.jit(jax.grad(output))(scores.astype(np.float32)), direction))
    with jax.enable_x64(True):
        ends = [
            float(output(scores + step * direction, tolerance=1e-11, max_epochs=10_000))
            for step in (1e-5, -1e-5)
        ]
    yield figure(
        "finite differences", "their gradient", f"within {abs(slope * 2e-5 / (ends[0] - ends[1]) - 1):.2%}"
    )


PARTS = {"sudokus": sudokus, "assignments": assignments, "matchings": matchings}
