"""The progress bar of a search."""

import contextlib
from collections.abc import Callable, Iterator

from dalcrf._decoding.incumbent import Incumbents
from dalcrf._runtime.host import is_shown

_LONG = 5  # Seconds.


@contextlib.contextmanager
def decoding_bar(wanted: bool | None) -> Iterator[Callable[[Incumbents], None]]:
    """Give a function that shows a search. By default a bar appears as that of a fit does, but late."""
    if not is_shown(wanted):
        yield ignore
        return
    from tqdm import tqdm

    with tqdm(bar_format="decode: epoch {n} [{elapsed}{postfix}]", delay=0 if wanted else _LONG) as bar:

        def show(found: Incumbents) -> None:
            gap = (found.bounds - found.scores).sum(dtype=float)
            bar.set_postfix_str(f"gap {gap:.4g}", refresh=False)
            bar.update(int(found.epochs) - bar.n)

        yield show


def ignore(found: Incumbents) -> None:
    """Show nothing."""
