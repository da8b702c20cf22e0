"""The search for the best labelling. Each connected component is a problem of its own.

Those with no loop are solved exactly, by one pass each way. The others get ordered messages; then, if a gap
remains, the relaxation; and then, if they are small, annealing.
"""

from typing import NamedTuple

import jax
import numpy as np

from dalcrf._data.arrays import namespace, pad_rows, surely
from dalcrf._data.segments import components, sum_by
from dalcrf._data.shapes import Count, Labels, Mask, Scalar
from dalcrf._decoding.annealing import anneal
from dalcrf._decoding.cooling import relax
from dalcrf._decoding.incumbent import Found, Standings
from dalcrf._decoding.sequential import SMALL, Watch, pass_in_order
from dalcrf._decoding.wavefront import Diagonals, diagonals
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._method.roundoff import accurate_sum
from dalcrf._method.scores import Scores
from dalcrf._method.task import Task
from dalcrf._runtime.backends import Backend
from dalcrf._runtime.engine import Request
from dalcrf._runtime.status import RUNNING, Status
from dalcrf._trees.passes import best_labels
from dalcrf._trees.passing import padded_scores, pass_messages, prepare
from dalcrf._trees.schedule import Schedule, schedule

_CONVERGED, _STALLED = np.int32(Status.CONVERGED), np.int32(Status.STALLED)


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
    """A labelling, which may have padding at its end, and a `bound` unless it is `exact`."""

    labels: Labels
    bound: Scalar
    exact: Count
    residual: Scalar
    epochs: Count
    status: Count


def make_plan(backend: Backend, task: Task) -> Plan:
    """Order a max-normalised task. Images are recognised by their edges, if those are concrete."""
    assert task.edge_offsets is not None
    own = [
        array.size // array.shape[-1] for array in jax.tree.leaves(task.edge_offsets) if array.shape[-1] > 1
    ]
    nodes, edges = task.graph.num_nodes, task.graph.edges
    places = diagonals(edges, nodes, max([task.num_labels, *own])) if namespace(edges) is np else None
    if places is None:
        scores, plan = prepare(backend, task)
        return Plan(scores, plan, None, plan.root, None if plan.forest else ~plan.in_trees())
    scores = padded_scores(backend, task)
    size, firsts = len(scores.nodes), scores.ends[:, 0]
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
    verdict: Count,
    *,
    with_tables: bool,
    watch: Watch,
) -> Best:
    """Decode a max-normalised task.

    Args:
        init: Labels to beat, with -1 for any.
        with_tables: Whether there is room for the relaxation.
        watch: Sees what has been found, now and then.
    """
    xp, scores, zero = backend.xp, plan.scores, np.zeros((), plan.scores.nodes.dtype)
    looped = xp.zeros(len(scores.nodes), bool) if plan.looped is None else plan.looped
    labels = _on_trees(backend, scores, plan.schedule, looped)
    if init is not None:
        init = pad_rows(init, len(labels), -1)
        labels = xp.where(looped & (init >= 0), init, labels)
    shares = scores.shares(labels)
    impossible = (~looped & (shares <= FORBIDDEN)).any() & (verdict == RUNNING)
    verdict = xp.where(impossible, np.int32(Status.INFEASIBLE), verdict)
    status = xp.where(verdict == RUNNING, _CONVERGED, verdict)
    if plan.looped is None:
        return Best(labels, zero, np.True_, zero, np.int32(0), status)

    standings = Standings(backend, scores, plan.components, looped, request.tolerance)
    found = _on_loops(
        standings, task, plan, standings.start(labels, shares, status), request, with_tables, watch
    )
    bounds = xp.where(looped, found.bounds, shares)
    bound, error = accurate_sum(bounds)
    return Best(found.labels, bound + error, ~looped.any(), found.residual, found.epochs, found.status)


def _on_trees(backend: Backend, scores: Scores, plan: Schedule | None, looped: Mask) -> Labels:
    """Return labels that are the best on every component with no loop."""
    if plan is None or surely(~(scores.live & ~looped[scores.ends[:, 0]]).any()):
        return scores.nodes.argmax(1).astype(np.int32)
    return pass_messages(backend, best_labels, plan, scores.nodes, scores.pairs)


def _on_loops(
    standings: Standings,
    task: Task,
    plan: Plan,
    found: Found,
    request: Request,
    with_tables: bool,
    watch: Watch,
) -> Found:
    backend, xp, sizes = standings.backend, standings.backend.xp, standings.sizes
    order, wanted = plan.diagonals or plan.schedule, (sizes > 0) & (found.status == _CONVERGED)
    assert order is not None
    found = pass_in_order(standings, plan.scores, order, found, wanted, request.max_epochs, watch)
    empty = (wanted & (standings.total(found.bounds) < FORBIDDEN / 1e6)).any()
    found = found._replace(status=xp.where(empty, np.int32(Status.INFEASIBLE), found.status))

    def unmet(found: Found) -> Mask:
        return wanted & ~empty & ~(standings.gaps(found) <= sizes)

    left = unmet(found) | (wanted & ~empty & standings.open(found) & (sizes <= SMALL))
    spent = found.epochs >= request.max_epochs
    if with_tables:
        found = relax(standings, task, plan.scores, found, left & ~spent, request, watch)
    short = xp.where(spent, np.int32(Status.OUT_OF_EPOCHS), found.status if with_tables else _STALLED)

    nodes = (wanted & ~empty & standings.open(found))[plan.components] & standings.looped
    unit = found.unit[plan.components]
    labels = anneal(backend, plan.scores, plan.components, unit, nodes, found.labels, request.seed)
    found = found._replace(labels=labels, scores=plan.scores.shares(labels))
    short = xp.where((found.scores <= FORBIDDEN).any() & (short == _CONVERGED), _STALLED, short)
    status = xp.where(unmet(found).any(), short, xp.where(left.any(), _CONVERGED, found.status))
    return found._replace(status=status)
