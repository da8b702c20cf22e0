"""Solving independent problems in threads. NumPy and compiled programs let go of Python's lock."""

import numbers
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dalcrf._data.environment import held_warnings, warn, with_callers_settings
from dalcrf._runtime.host import one_blas_thread


def checked_jobs(n_jobs: Any) -> int:
    """Return a number of threads as joblib writes it: -1 is every core, and -2 all but one."""
    if n_jobs is None:
        return -1
    if not isinstance(n_jobs, numbers.Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be None or an integer other than 0, not {n_jobs!r}.")
    return int(n_jobs)


def thread_count(n_jobs: int) -> int:
    """Count the threads of `checked_jobs`. A worker of joblib, as in a parallel search, has only one core."""
    if n_jobs > 0:
        return n_jobs
    import joblib  # A fit need not wait for it.

    backend, _ = joblib.parallel.get_active_backend()
    return 1 if backend.nesting_level else joblib.cpu_count() + 1 + n_jobs


def in_threads(solve: Callable[[Any], Any], problems: Sequence[Any], threads: float) -> list[Any]:
    """Return what a loop over the problems would, with its warnings and its first error.

    An error or Ctrl-C is raised at once. Problems that have begun then run to their end, and no others start.
    """
    if threads < 2:
        return [*map(solve, problems)]

    def in_thread(problem: Any) -> tuple[Any, list]:
        with held_warnings() as held:
            return solve(problem), held

    answers = []
    pool = ThreadPoolExecutor(int(threads))
    try:
        with one_blas_thread():
            for answer, held in pool.map(with_callers_settings(in_thread), problems):
                answers.append(answer)
                for warning in held:
                    warn(*warning)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return answers
