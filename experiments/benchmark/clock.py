"""Measuring time and memory, and the rows of the benchmark's table."""

import argparse
import os
import pickle
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

import dalcrf

Row = dict[str, str]
Job = Callable[[], Any]


class Time(NamedTuple):
    """One run's seconds, and CPU seconds."""

    wall: float
    cpu: float


class Timing(NamedTuple):
    """Several runs of one job. It prints as their median, with the least and the most in brackets."""

    runs: Sequence[Time]

    @property
    def wall(self) -> float:
        return statistics.median(run.wall for run in self.runs)

    @property
    def cpu(self) -> float:
        return statistics.median(run.cpu for run in self.runs)

    def scaled(self, factor: float) -> "Timing":
        return Timing([Time(factor * run.wall, factor * run.cpu) for run in self.runs])

    def __str__(self) -> str:
        walls = [run.wall for run in self.runs]
        return f"{self.wall:.3g} ({min(walls):.3g}–{max(walls):.3g})"


class Measured(NamedTuple):
    """A job's first call in a new process, its later calls, what it returned, and the peak bytes held."""

    first: Timing
    compiled: Timing
    result: Any
    peak: int


def timed(job: Job) -> tuple[Any, Time]:
    """Run a job to its end. A solve that was told to stop early need not warn."""
    with warnings.catch_warnings(action="ignore", category=dalcrf.ConvergenceWarning):
        wall, cpu = time.perf_counter(), time.process_time()
        result = jax.block_until_ready(job())
        return result, Time(time.perf_counter() - wall, time.process_time() - cpu)


def repeated(job: Job, runs: int = 3) -> tuple[Any, Timing]:
    """Time a job in this process: one that compiles nothing, or has been compiled."""
    times = []
    for _ in range(runs):
        result, seconds = timed(job)
        times.append(seconds)
    return result, Timing(times)


def measure(prepare: Callable[[], Job], runs: int = 3, *, checkout: Path | None = None) -> Measured:
    """Time a job's first call and its later ones, in each of `runs` new processes.

    Args:
        prepare: It loads the data, untimed, and returns the job. It must pickle, and so must the job's
            result: use `functools.partial` on a module's function, and return plain numbers.
        runs: How many processes.
        checkout: The folder of another version of dalcrf, to time in place of this one.
    """
    return _merged([in_new_process(_calls, prepare, checkout=checkout) for _ in range(runs)])


def by_turns(prepare: Callable[[], Job], options: argparse.Namespace) -> list[Measured]:
    """Measure this version and any `--baseline` by turns, so that a drift in speed meets both."""
    versions = [None] if options.baseline is None else [None, options.baseline]
    turns = [[measure(prepare, 1, checkout=own) for own in versions] for _ in range(options.runs)]
    return [_merged(runs) for runs in zip(*turns, strict=True)]


def with_baseline(
    work: str, prepare: Callable[[], Job], options: argparse.Namespace
) -> tuple[Measured, list[Row]]:
    """Measure a job, and give the row that compares it with `--baseline` if there is one."""
    ours, *baselines = by_turns(prepare, options)
    return ours, [row("baseline", work, ours, theirs) for theirs in baselines]


def in_new_process(function: Callable[..., Any], *arguments: Any, checkout: Path | None = None) -> Any:
    """Call a function in a process that has compiled nothing, and that has no compilation cache."""
    root = Path(__file__).parents[2]
    with tempfile.TemporaryDirectory() as scratch:
        call = Path(scratch, "call")
        call.write_bytes(pickle.dumps((function, arguments)))
        Path(scratch, "dalcrf").symlink_to((checkout or root).resolve(strict=True) / "dalcrf")
        settings = {"PYTHONPATH": f"{scratch}{os.pathsep}{root}", "JAX_ENABLE_COMPILATION_CACHE": "0"}
        subprocess.run([sys.executable, "-P", "-c", _CALL, call], check=True, env=os.environ | settings)
        return pickle.loads(call.read_bytes())


def peak_bytes() -> int:
    """Return the most memory that this process has held."""
    if sys.platform == "linux":  # Where `getrusage` would count the peak of this process's parent.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def row(against: str, work: str, ours: Measured | Timing, other: Measured | Timing, note: str = "") -> Row:
    """Compare two times. A `Measured` has a first call of its own; a `Timing` is of a job without one.

    A ratio above 1 means that dalcrf is faster.
    """
    first = other.first if isinstance(other, Measured) else other
    later = other.compiled if isinstance(other, Measured) else other
    own = ours.compiled if isinstance(ours, Measured) else ours
    compiles = isinstance(ours, Measured)
    return {
        "against": against,
        "work": work,
        "dalcrf, first call": str(ours.first) if compiles else "",
        "dalcrf, compiled": str(own),
        "other, first call": str(first) if isinstance(other, Measured) else "",
        "other": str(later),
        "ratio, first call": f"{first.wall / ours.first.wall:.3g}×" if compiles else "",
        "ratio, compiled": f"{later.wall / own.wall:.3g}×",
        "note": note,
    }


def alone(work: str, ours: Measured, note: str = "") -> Row:
    """Report a job that has nothing beside it."""
    times = {"dalcrf, first call": str(ours.first), "dalcrf, compiled": str(ours.compiled)}
    return {"work": work, **times, "note": note}


def figure(against: str, work: str, note: str) -> Row:
    """Report something other than two times, such as memory."""
    return {"against": against, "work": work, "note": note}


_CALL = """
import pathlib, pickle, sys
call = pathlib.Path(sys.argv[1])
function, arguments = pickle.loads(call.read_bytes())
call.write_bytes(pickle.dumps(function(*arguments)))
"""


def _calls(prepare: Callable[[], Job]) -> Measured:
    """Call a job once, and again for a second or up to 20 times. The later calls count by their median."""
    job = prepare()
    (result, first), later = timed(job), []
    while len(later) < 20 and sum(run.wall for run in later) < 1:
        later.append(timed(job)[1])
    compiled = Time(Timing(later).wall, Timing(later).cpu)
    return Measured(Timing([first]), Timing([compiled]), result, peak_bytes())


def _merged(parts: Sequence[Measured]) -> Measured:
    first, compiled = (Timing([run for part in parts for run in part[side].runs]) for side in (0, 1))
    return Measured(first, compiled, parts[-1].result, max(part.peak for part in parts))
