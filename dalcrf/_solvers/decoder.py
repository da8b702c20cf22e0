"""The search for the best labelling. Each connected component is a problem of its own.

Those with no loop are solved exactly, by messages. The others go to the relaxation.
"""

from typing import NamedTuple

import numpy as np

from dalcrf._data.arrays import surely
from dalcrf._data.shapes import Count, Labels, Scalar
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._messages.passes import best_labels
from dalcrf._messages.rounding import Scores
from dalcrf._messages.schedule import Schedule
from dalcrf._method.rounding import epsilon
from dalcrf._method.task import Task
from dalcrf._solvers.backend import Backend
from dalcrf._solvers.cooling import Relaxation
from dalcrf._solvers.inference import Request
from dalcrf._solvers.passing import pass_messages
from dalcrf._solvers.status import RUNNING, Status


class Best(NamedTuple):
    """A labelling, which may have padding at its end, and a `bound` unless it is `exact`."""

    labels: Labels
    bound: Scalar
    exact: Count
    residual: Scalar
    epochs: Count
    status: Count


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
    return pass_messages(backend, best_labels, plan, scores.nodes, scores.pairs)
