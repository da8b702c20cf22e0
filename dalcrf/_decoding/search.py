"""The stages of decoding that run in NumPy, on the components that messages leave open."""

import math
import time
from typing import NamedTuple

import numpy as np

from dalcrf._data.environment import memory_limit
from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import FORBIDDEN, Labels, Mask, PerClique, Scalar, Seed
from dalcrf._decoding.integer_program import Result, branch_and_cut
from dalcrf._decoding.neighbourhoods import improve
from dalcrf._elimination.engine import scores_of, structure
from dalcrf._elimination.passes import best_labelling
from dalcrf._elimination.plan import make_plan, whole_plan
from dalcrf._planning.task import Task
from dalcrf._runtime.engine import HOST

_MOST_ENTRIES = 4e6  # Of a component's tables, beyond which setting up a search would use up its time.
_BYTES_PER_ENTRY = 400
_LEAST_SHARE = 0.1  # Of the time limit, for each component that still breaks a constraint.


class Solutions(NamedTuple):
    """What is known at each node.

    Attributes:
        bounds: Its share of its component's bound, which is `FORBIDDEN` or less if that allows nothing.
        solved: Whether its component's labels are proved to be the best.
    """

    labels: Labels
    bounds: PerClique
    solved: Mask


def eliminate(found: Solutions, task: Task, wanted: Mask, seconds: Scalar, whole: bool = False) -> Solutions:
    """Solve those of the wanted components that have no counts and are narrow, or if `whole` all or none."""
    assert task.components is not None
    counted = np.zeros(0, int) if task.counts is None else task.counts.nodes[task.counts.weights != 0]
    usable = wanted & ~np.isin(task.components, task.components[counted]) & _fit(task, wanted, together=True)
    if not usable.any() or (whole and (usable != wanted).any()):
        return found
    part = task.part(usable)
    seconds = float(seconds)
    plan = whole_plan(*structure(part), seconds) if whole else make_plan(*structure(part), seconds=seconds)
    if plan is None or not plan.solved.any():
        return found
    values, labels = best_labelling(plan, scores_of(HOST, part))
    owners = task.components[usable]
    # One piece that allows nothing decides its component.
    done = ~np.isin(owners, owners[~plan.solved]) | np.isin(owners, owners[values < FORBIDDEN / 2])
    return _updated(found, np.flatnonzero(usable)[done], labels[done], values[done], True)


def search(found: Solutions, task: Task, wanted: Mask, seconds: Scalar, seed: Seed) -> Solutions:
    """Improve and bound the wanted components one by one, the smallest first."""
    end = time.monotonic() + float(seconds)
    owners, sizes = np.unique(np.asarray(task.components)[wanted & _fit(task, wanted)], return_counts=True)
    for turn, owner in enumerate(owners[np.argsort(sizes, kind="stable")]):
        share = (end - time.monotonic()) / math.sqrt(len(owners) - turn)
        if share <= 0 and not (task.forbids or task.counts):
            break
        part = task.part(nodes := task.components == owner)
        labels = found.labels[nodes]
        if part.score(labels) == -np.inf:
            share = max(share, _LEAST_SHARE * float(seconds))
        if share > 0:
            labels, bound, solved = _improved(part, labels, seed, share)
            bounds = found.bounds[nodes]
            lower = bound < found.bounds[nodes].sum(dtype=float)
            bounds = np.where(np.arange(len(labels)) == 0, bound, 0) if lower else bounds
            found = _updated(found, nodes, labels, bounds, solved)
    return found


def _improved(part: Task, labels: Labels, seed: Seed, seconds: float) -> Result:
    """Search one component. If the memory runs out, the labelling found so far stays."""
    begun = time.monotonic()
    try:
        labels = labels if part.counts else improve(part, labels, seed, begun + seconds / 2)
        return branch_and_cut(part, labels, begun + seconds)
    except MemoryError:
        return Result(labels, 0.0, False)


def _fit(task: Task, wanted: Mask, *, together: bool = False) -> Mask:
    """Mark the nodes of the wanted components whose tables are small enough, each alone or all together."""
    count = len(wanted)
    room = memory_limit(on_host=True) / _BYTES_PER_ENTRY
    entries = task.per_component((math.prod(shape[2:]) for shape in task.weight_shapes), count)
    entries = entries * (sum_by(task.components, wanted.astype(np.int32), count) > 0)
    if together:
        order = np.argsort(entries, kind="stable")
        entries[order] = np.cumsum(entries[order])
    return (entries <= (room if together else min(room, _MOST_ENTRIES)))[task.components]


def _updated(
    found: Solutions, nodes: np.ndarray, labels: Labels, bounds: PerClique, solved: bool
) -> Solutions:
    found = Solutions(*map(np.array, found))
    # A bound must stay above a score that is summed in shorter floats.
    bounds = np.maximum(bounds, FORBIDDEN) * (1 - 4 * np.finfo(found.bounds.dtype).eps)
    found.labels[nodes] = labels
    found.bounds[nodes] = bounds
    found.solved[nodes] = solved
    return found
