"""Running on the host: the progress bar, Ctrl-C, and BLAS's threads."""

import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from threadpoolctl import ThreadpoolController

from dalcrf._runtime.driver import Run

_pools = functools.cache(ThreadpoolController)
_limiting = threading.Lock()


@contextlib.contextmanager
def progress_bar(wanted: bool | None, max_epochs: int, passes: float) -> Iterator[Callable[[Run], None]]:
    """Give a function that shows a run. By default there is a bar on a terminal or in a notebook."""
    if not is_shown(wanted):
        yield lambda run: None
        return
    from tqdm import tqdm

    # There is no time to completion: a fit ends at its tolerance, mostly long before max_epochs.
    with tqdm(total=max_epochs, bar_format="fit: epoch {n} of at most {total} [{elapsed}{postfix}]") as bar:

        def show(run: Run) -> None:
            gap = float(run.certificate.gap)
            primal = float(run.certificate.primal)
            relative_gap = gap / primal if primal else gap
            bar.set_postfix_str(f"objective {primal:.6g}, relative gap {relative_gap:.1e}", refresh=False)
            bar.update(round(int(run.steps) * passes) - bar.n)

        yield show


def is_shown(wanted: bool | None) -> bool:
    """Say whether to show a bar. By default there is one on a terminal or in a notebook."""
    if wanted is None:
        return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return wanted


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C into an event, and let a second one through.

    A chunk of epochs overwrites its state in place, so an interrupt inside one would lose that state.
    """
    pressed = threading.Event()
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield pressed
        return

    def note(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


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
