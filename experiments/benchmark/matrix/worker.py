"""Timing cells in a second process, which the first watches for its memory and ends if it takes too long."""

import contextlib
import ctypes
import gc
import multiprocessing
import platform
import time
import warnings
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

import jax
import psutil

import dalcrf
from experiments.benchmark.clock import Job, Timing, timed
from experiments.benchmark.matrix import catalogue

_MOST_CALLS = 9
_ENOUGH = 0.3  # A cell's later calls end after so many seconds.
_GLANCE = 0.01  # The seconds between two readings of the memory.


class Result(NamedTuple):
    """A cell's seconds, and the most bytes that it added to its process. One that failed has only a note."""

    name: str
    first: float | None = None
    later: float | None = None
    peak: int = 0
    note: str = ""


def measured(names: Iterable[str], cap: float) -> Iterator[Result]:
    """Time cells one by one. One that takes over `cap` seconds is ended with its process."""
    context = multiprocessing.get_context("spawn")
    process = None
    try:
        for name in names:
            if process is None or not process.is_alive():
                pipe, far_end = context.Pipe()
                process = context.Process(target=_serve, args=(far_end,))
                process.start()
                far_end.close()
            pipe.send(name)
            result = _watched(name, pipe, psutil.Process(process.pid), cap)
            if result.first is None:
                process.kill()
                process.join()
            yield result
    finally:
        if process is not None:
            pipe.close()
            process.join()


def _watched(name: str, pipe: Connection, process: psutil.Process, cap: float) -> Result:
    try:
        if (failure := pipe.recv()) is not None:
            return failure
        deadline = time.monotonic() + cap
        before = peak = process.memory_info().rss
        while not pipe.poll(_GLANCE):
            peak = max(peak, process.memory_info().rss)
            if time.monotonic() > deadline:
                return Result(name, later=cap, peak=peak - before, note=f"stopped after {cap:g} s")
        return pipe.recv()._replace(peak=peak - before)
    except (EOFError, psutil.NoSuchProcess):
        return Result(name, note="its process died")


def _serve(pipe: Connection) -> None:
    """Answer each name with None once its input is made, and then with its result."""
    jax.config.update("jax_enable_compilation_cache", False)
    warnings.simplefilter("ignore", dalcrf.ConvergenceWarning)
    jax.jit(abs)(1.0)  # No cell pays for starting XLA.
    cells = catalogue.cells(every_size=True)
    with contextlib.suppress(EOFError):
        while True:
            name = pipe.recv()
            try:
                job = cells[name].job()
                _forget()
                pipe.send(None)
                pipe.send(_calls(name, job))
            except Exception as error:
                pipe.send(Result(name, note=f"{type(error).__name__}: {error}".splitlines()[0]))


def _forget() -> None:
    """Drop the compiled programs, and hand back free memory, in which a cell could grow unseen."""
    jax.clear_caches()
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _calls(name: str, job: Job) -> Result:
    with warnings.catch_warnings(record=True, action="always", category=dalcrf.ConvergenceWarning) as caught:
        start = time.perf_counter()
        jax.block_until_ready(job())
        first = time.perf_counter() - start
    later = []
    while len(later) < _MOST_CALLS and sum(run.wall for run in later) < _ENOUGH:
        later.append(timed(job)[1])
    warned = any(warning.category is dalcrf.ConvergenceWarning for warning in caught)
    return Result(name, first=first, later=Timing(later).wall, note="not converged" if warned else "")
