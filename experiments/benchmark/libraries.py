"""dalcrf against CRFsuite and pystruct. The ratios include dalcrf's compiling."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

from experiments.benchmark.clock import Time, in_new_process, row, timed
from experiments.common import workloads
from experiments.peers import Outcome

_LADDER = (10, 20, 30, 40, 60, 100, 200)


def against_crfsuite(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """OCR to dalcrf's default gap and to CRFsuite's accuracy, and CoNLL-2000 to CRFsuite's F1."""
    from experiments.peers import crfsuite

    limit = 30 if options.quick else None
    peer = crfsuite.ocr(options.data, limit=limit)
    build = functools.partial(workloads.ocr, options.data, "large", limit=limit)
    yield _race("CRFsuite", "OCR, nine folds", build, peer, "accuracy", (1000,))
    build = functools.partial(build, regularization=0.3)
    yield _race("CRFsuite", "OCR, nine folds, to its accuracy", build, peer, "accuracy", _LADDER)
    peer = crfsuite.conll2000(options.data, limit=limit)
    build = functools.partial(workloads.conll2000, options.data, limit=limit)
    yield _race("CRFsuite", "CoNLL-2000, to its F1", build, peer, "f1", _LADDER)


def against_pystruct(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yeast and Snakes, to pystruct's accuracy."""
    from experiments.peers import pystruct

    if options.pystruct is None:
        raise SystemExit("The pystruct rows need --pystruct, the Python 3.6 that has it installed.")
    limit = 10 if options.quick else None
    for name in ("yeast", "snakes"):
        peer = getattr(pystruct, name)(options.pystruct, options.data, limit=limit)
        build = functools.partial(getattr(workloads, name), options.data, limit=limit)
        yield _race("pystruct", f"{name.title()}, to its accuracy", build, peer, "accuracy", _LADDER)


def _race(
    against: str, name: str, build: Callable[[], workloads.Workload], peer: Outcome, metric: str, ladder: Any
) -> Any:
    """Find the fewest epochs of the ladder that match the peer, then time them in a new process."""
    work = build()
    timed(lambda: work.fit(max_epochs=0))
    for epochs in ladder:
        result, compiled = timed(functools.partial(work.fit, max_epochs=epochs))
        score = work.score(result.model)
        if score >= peer.metrics[metric] or result.converged:
            break
    first, theirs = in_new_process(_first_fit, build, epochs), Time(peer.seconds, peer.cpu_seconds)
    gap = result.gap / result.primal
    note = f"{score:.4f} against {peer.metrics[metric]:.4f}; {result.epochs} epochs, gap {gap:.0e}"
    return row(against, name, first, compiled, theirs, f"{theirs.wall / first.wall:.1f}× faster", note)


def _first_fit(build: Callable[[], workloads.Workload], epochs: int) -> Time:
    work = build()
    return timed(lambda: work.fit(max_epochs=epochs))[1]
