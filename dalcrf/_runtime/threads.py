"""Threads: BLAS's, whose number is one setting for the whole process, and a second one for a solve."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
from threadpoolctl import ThreadpoolController

from dalcrf._data.devices import current_device
from dalcrf._data.entry import usual_settings

Result = TypeVar("Result")

_pools = functools.cache(ThreadpoolController)
_limiting = threading.Lock()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep BLAS to one thread, unless another Python thread does: only that one can lift its limit."""
    if not _limiting.acquire(blocking=False):
        yield
        return
    try:
        with _pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        _limiting.release()


def side_by_side(first: Callable[[], Result], second: Callable[[], Result]) -> tuple[Result, Result]:
    """Run two solves at once. Each of them keeps to one core, and lets go of Python's lock."""
    device = current_device()

    def in_other_thread() -> Result:
        with jax.default_device(device), usual_settings():
            return second()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(in_other_thread)
        return first(), other.result()
