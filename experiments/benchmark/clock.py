"""Measuring time and memory, and the rows of the benchmark's table."""

import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax

import dalcrf


class Time(NamedTuple):
    wall: float
    cpu: float

    def __str__(self) -> str:
        return f"{self.wall:.3g} ({self.cpu:.3g})"


def timed(work: Callable[[], Any]) -> tuple[Any, Time]:
    """Run `work` to its end. A solve that was told to stop early need not warn."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dalcrf.ConvergenceWarning)
        wall, cpu = time.perf_counter(), time.process_time()
        result = jax.block_until_ready(work())
        return result, Time(time.perf_counter() - wall, time.process_time() - cpu)


def best_of(repeats: int, work: Callable[[], Any]) -> tuple[Any, Time]:
    """Return the quickest of several runs."""
    return min((timed(work) for _ in range(repeats)), key=lambda run: run[1].wall)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a process that has compiled nothing, and that has no compilation cache."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _without_cache) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes() -> int:
    """Return the most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def row(
    against: str, work: str, first: Any, compiled: Any, peer: Any, ratio: str, note: str = ""
) -> dict[str, Any]:
    """Times are seconds, with CPU seconds in brackets."""
    times = {"dalcrf, first call": first, "dalcrf, compiled": compiled, "other": peer}
    return {"against": against, "work": work, **times, "ratio": ratio, "note": note}


def _without_cache() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
