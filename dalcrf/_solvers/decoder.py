"""The search for the best labelling. Each connected component is a problem of its own.

Those with no loop are solved exactly, by messages. The others go to the relaxation.
"""

from typing import NamedTuple

import numpy as np

from dalcrf._data.arrays import as_array, pad_rows, surely
from dalcrf._data.shapes import Count, Labels, Scalar
from dalcrf._kernels.blocks import bucket
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._messages.passes import best_labels
from dalcrf._messages.rounding import Scores
from dalcrf._messages.schedule import Schedule, schedule
from dalcrf._method.rounding import epsilon
from dalcrf._method.task import Task
from dalcrf._solvers.backend import Backend
from dalcrf._solvers.cooling import Relaxation
from dalcrf._solvers.inference import Request
from dalcrf._solvers.status import RUNNING, Status

# NumPy passes messages sooner than XLA compiles them, up to this many scores. A chunk counts as so many.
_NUMPY_SCORES, _SCORES_PER_CHUNK = 5e7, 2e4


class Best(NamedTuple):
    """A labelling, which may have padding at its end, and a `bound` unless it is `exact`."""

    labels: Labels
    bound: Scalar
    exact: Count
    residual: Scalar
    epochs: Count
    status: Count


def prepare(backend: Backend, task: Task) -> tuple[Scores, Schedule]:
    """Pad and order a lowered task. Concrete edges are ordered on the host, even for a trace."""
    sizes = (bucket(size) if backend.bucketed else max(size, 1) for size in task.sizes()[:2])
    scores = Scores.of(task).padded(*sizes)
    edges = pad_rows(task.graph.edges, len(scores.ends), -1)
    live = edges[:, 0] >= 0 if surely(task.weight.all()) else scores.live
    return scores, schedule(edges, live, len(scores.nodes), shared=backend.bucketed)


def find_best(
    backend: Backend, task: Task, scores: Scores, plan: Schedule, request: Request, verdict: Count
) -> Best:
    """Decode what `prepare` gave."""
    xp, zero = backend.xp, np.zeros((), scores.nodes.dtype)
    looped = xp.zeros(len(scores.nodes), bool) if plan.forest else ~plan.in_trees()
    labels = _on_trees(backend, scores, plan, looped)
    shares = xp.where(looped, 0, scores.shares(labels))
    lost = (shares <= FORBIDDEN).any() & (verdict == RUNNING)
    verdict = xp.where(lost, np.int32(Status.INFEASIBLE), verdict)
    if plan.forest:
        return Best(
            labels,
            zero,
            np.True_,
            zero,
            np.int32(0),
            xp.where(verdict == RUNNING, np.int32(Status.CONVERGED), verdict),
        )

    size = task.graph.num_nodes
    task = task.replace(weight=task.weight * looped[:size], components=plan.root[:size])
    found = Relaxation(backend, task, scores, plan.root, request).search(labels, verdict)
    bounds = xp.where(looped, found.bounds + found.rounding, shares)
    bound = bounds.sum() + 2 * epsilon(bounds) * xp.abs(bounds).sum()
    return Best(found.labels, bound, ~looped.any(), found.residual, found.epochs, found.status)


def _on_trees(backend: Backend, scores: Scores, plan: Schedule, looped: Labels) -> Labels:
    """Return labels that are the best on every component with no loop."""
    if surely(~(scores.live & ~looped[scores.ends[:, 0]]).any()):
        return scores.nodes.argmax(1).astype(np.int32)
    work = len(scores.ends) * scores.nodes.shape[1] ** 2 + _SCORES_PER_CHUNK * plan.chunks
    if surely(work < _NUMPY_SCORES):
        return best_labels(plan, scores.nodes, scores.pairs)
    return as_array(backend.call(best_labels, plan, scores.nodes, scores.pairs))
