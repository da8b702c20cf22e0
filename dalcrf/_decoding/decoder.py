"""The search for the best labelling. Each connected component is a problem of its own.

Those with no loop are solved exactly, by one pass each way, and so are narrow ones if that is quick. The
others get ordered messages. Where a gap remains, they get elimination, annealing, and then the `search`.
Messages read nodes and edges alone. Their bound covers other factors too, since no score is positive.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from dalcrf._data.segments import at_nodes, components, sum_by
from dalcrf._data.shapes import (
    FORBIDDEN,
    Count,
    Flag,
    Labels,
    Mask,
    Scalar,
    as_array,
    namespace,
    pad_rows,
    surely,
)
from dalcrf._decoding.annealing import anneal
from dalcrf._decoding.incumbent import SMALL, StoppingRule, Verdict
from dalcrf._decoding.search import Solutions, eliminate, search
from dalcrf._decoding.sequential import Watch, pass_in_order
from dalcrf._decoding.wavefront import Diagonals, diagonals
from dalcrf._elimination.engine import ExactEngine, is_small, scores_of
from dalcrf._elimination.passes import best_labelling
from dalcrf._forests.passes import best_labels
from dalcrf._forests.schedule import Schedule, ordered_scores, schedule
from dalcrf._method.roundoff import accurate_sum
from dalcrf._planning.scores import Scores
from dalcrf._planning.task import Task
from dalcrf._runtime.driver import Status
from dalcrf._runtime.engine import HOST, Backend, Request, Wanted

_CONVERGED, _STALLED = np.int32(Status.CONVERGED), np.int32(Status.STALLED)
_BRIEF, _PER_ENTRY = 0.03, 5e-7  # The seconds that messages may take: at least, and for each pair's score.


class Plan(NamedTuple):
    """A max-normalised task, padded and ordered.

    Attributes:
        schedule: It covers at least the components with no loop. None if those are known to have no edge.
        diagonals: The order of the other components, if they are images.
        components: A number for each node's.
        looped: Whether each node's component has a loop. None if it is known that none has.
    """

    scores: Scores
    schedule: Schedule | None
    diagonals: Diagonals | None
    components: Labels
    looped: Mask | None


class Best(NamedTuple):
    """A labelling, and a `bound` unless it is `exact`.

    Attributes:
        optimal: Whether every component's bound proves its labels best.
        infeasible: Marks a node of each component that allows nothing.
    """

    labels: Labels
    bound: Scalar
    exact: Flag
    optimal: Flag
    infeasible: Mask
    epochs: Count
    status: Count


def make_plan(backend: Backend, task: Task) -> Plan:
    """Order a max-normalised task. Images are recognised by their edges, if those are concrete."""
    own = [
        array.size // array.shape[-1]
        for array in jax.tree.leaves(task.groups[0].scores)
        if array.shape[-1] > 1
    ]
    nodes = task.num_nodes
    edges = task.edges
    places = diagonals(edges, nodes, max([task.num_labels, *own])) if namespace(edges) is np else None
    if places is None:
        scores, plan = ordered_scores(backend, task)
        return Plan(scores, plan, None, plan.root, None if plan.forest else ~plan.in_trees())
    scores = Scores.of(task).padded(*task.padded_sizes(backend.bucketed)[:2])
    size = len(scores.nodes)
    firsts = scores.ends[:, 0]
    owner = components(scores.ends, scores.live, size)
    surplus = sum_by(firsts, scores.live.astype(np.int32), size) - 1
    looped = (sum_by(owner, surplus, size) >= 0)[owner]
    in_trees = scores.live & ~looped[firsts]
    trees = (
        None if surely(~in_trees.any()) else schedule(scores.ends, in_trees, size, shared=backend.bucketed)
    )
    places = places.replace(place=pad_rows(places.place, size))
    return Plan(scores, trees, places, owner, None if surely(~looped.any()) else looped)


def find_best(
    backend: Backend,
    task: Task,
    plan: Plan,
    init: Labels | None,
    request: Request,
    seconds: Scalar | None,
    watch: Watch,
) -> Best:
    """Decode a max-normalised task that has its components.

    Args:
        init: Labels to beat, with -1 for any.
        seconds: The time limit of each stage in NumPy, or None to leave them out. A trace runs those only
            if it has factors.
        watch: Sees what messages have found, now and then.
    """
    xp = backend.xp
    scores = plan.scores
    count = task.num_nodes
    live = task.weight > 0
    looped = xp.zeros(len(scores.nodes), bool) if plan.looped is None else plan.looped
    factored = _with_factors(task)
    hard = looped[:count] | factored
    labels = _on_trees(backend, task, scores, plan.schedule, looped)
    bounds = xp.where(looped, 0, scores.by_node(labels))
    if init is not None:
        init = pad_rows(xp.where(hard, init, -1), len(labels), -1)
        labels = xp.where(init >= 0, init, labels)
    best = Solutions(labels[:count], bounds[:count], ~hard)
    epochs = np.int32(0)
    in_numpy = (backend is HOST or not task.is_pairwise) and seconds is not None and count > 0

    def stage(function: Callable[..., Solutions], wanted: Mask, *arguments: object) -> Solutions:
        if not in_numpy or seconds is None:
            return best
        wanted = wanted & live & ~best.solved & (seconds > 0)
        return best if surely(~wanted.any()) else backend.in_numpy(function, best, task, wanted, *arguments)

    if backend is HOST and seconds is not None and (plan.diagonals is None or count <= SMALL):
        brief = _BRIEF + _PER_ENTRY * len(task.edges) * task.num_labels**2
        best = stage(eliminate, hard, min(brief, seconds) if task.is_pairwise else seconds, True)

    def judged() -> Verdict:
        if found is None:
            return Verdict(~hard, ~hard, hard, hard)
        own = [mask[:count] for mask in rule.judge(found, *(pad_rows(x, len(looped)) for x in best[:2]))]
        return Verdict(own[0] & ~factored, own[1] & ~factored, own[2] | factored, own[3] | factored)

    found = None
    if plan.looped is not None and not surely(best.solved.all()):
        rule = StoppingRule(backend, scores, plan.components, looped, request.tolerance)
        order = plan.diagonals or plan.schedule
        start = rule.start(labels, scores.by_node(labels))
        assert order is not None
        found = pass_in_order(rule, scores, order, start, request.max_epochs, watch)
        # Messages might give up what `init` gains in the factors.
        labels = xp.where(factored & (init is not None), best.labels, found.labels[:count])
        epochs = found.epochs
        best = Solutions(labels, xp.where(looped, found.bounds, bounds)[:count], ~hard)
    verdict = judged()
    if not surely((best.solved | ~verdict.unsettled).all()):
        best = stage(eliminate, verdict.unsettled, seconds)
        if found is not None:
            wanted, labels = (
                pad_rows(x, len(looped)) for x in (verdict.open & ~best.solved & ~factored, best.labels)
            )
            units = found.unit[plan.components]
            labels = anneal(backend, scores, plan.components, units, wanted, labels, request.seed)
            best = best._replace(labels=labels[:count])
        verdict = judged()
        if in_numpy and not surely((best.solved | ~verdict.open).all()):
            best = stage(search, verdict.open, seconds, request.seed)
            verdict = judged()

    short = xp.where(
        (epochs >= request.max_epochs) & ~factored.any(), np.int32(Status.OUT_OF_EPOCHS), _STALLED
    )
    status = xp.where((best.solved | verdict.close).all(), _CONVERGED, short)
    bound, error = accurate_sum(best.bounds)
    marks = (~hard).all(), (best.solved | verdict.proved).all(), best.bounds < FORBIDDEN / 1e6
    return Best(best.labels, bound + error, *marks, epochs, status)


def _with_factors(task: Task) -> Mask:
    """Mark the nodes of the components that have a live factor or constraint."""
    count = task.num_nodes
    marks = [(own.nodes[:, 0].clip(0), own.weight > 0) for own in task.groups[1:]]
    marks += [] if task.counts is None else [(task.counts.nodes, task.counts.weights != 0)]
    if not marks or not count:
        return np.zeros(count, bool)
    found = sum(sum_by(at_nodes(task.components, nodes), own.astype(np.int32), count) for nodes, own in marks)
    return at_nodes(found > 0, task.components)


def _on_trees(backend: Backend, task: Task, scores: Scores, plan: Schedule | None, looped: Mask) -> Labels:
    """Return labels that are the best on every component with no loop."""
    if plan is None or surely(~(scores.live & ~looped[scores.ends[:, 0]]).any()):
        return scores.nodes.argmax(1).astype(np.int32)
    if backend is HOST and is_small(task):
        trees = task.replace(cliques=task.cliques[:2]).with_weight(task.weight * ~looped[: task.num_nodes])
        elimination = ExactEngine().plan_inference(backend, trees, Wanted.VALUE).plan
        labels = best_labelling(elimination, scores_of(backend, trees))[1]
        return np.where(looped, scores.nodes.argmax(1), pad_rows(labels, len(looped))).astype(np.int32)
    return as_array(backend.call(best_labels, plan, scores.nodes, scores.pairs))
