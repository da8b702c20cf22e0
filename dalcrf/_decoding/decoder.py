"""The search for the best labelling. Each connected component is a problem of its own.

Those with no loop are solved exactly, by one pass each way, and so are narrow ones if that is quick. The
others get ordered messages. Where a gap remains, they get elimination, annealing, and then the `search`.
Messages read nodes and edges alone. Their bound covers other factors too, since no score is positive.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from dalcrf._data.arrays import (
    FORBIDDEN,
    Count,
    Flag,
    Labels,
    Mask,
    Scalar,
    Tensor,
    as_array,
    is_traced,
    namespace,
    pad_rows,
    possibly,
)
from dalcrf._data.segments import at_nodes, sum_by
from dalcrf._decoding.annealing import anneal
from dalcrf._decoding.rounds import SMALL, StoppingRule, Watch, pass_in_order
from dalcrf._decoding.search import Incumbent, eliminate, search
from dalcrf._decoding.wavefront import Diagonals, diagonals
from dalcrf._elimination.engine import is_small, scores_of
from dalcrf._elimination.passes import draw
from dalcrf._elimination.pieces import find_loops
from dalcrf._elimination.plan import plan_elimination
from dalcrf._forests.host_chains import best_on_chains
from dalcrf._forests.passes import best_labels
from dalcrf._forests.schedule import Schedule, ordered_scores, schedule
from dalcrf._method.roundoff import accurate_sum
from dalcrf._planning.scores import Scores
from dalcrf._planning.task import Task
from dalcrf._runtime.driver import Status
from dalcrf._runtime.engine import HOST, Backend, Request

# NumPy decodes chains with one table before XLA would have compiled, up to so many entries and this length.
_FEW_ENTRIES, _LONGEST_CHAIN = 5e7, 1000


class Plan(NamedTuple):
    """A max-normalised task, padded and ordered.

    Attributes:
        schedule: It covers at least the components with no loop. None if those are known to have no edge.
        diagonals: The order of the other components, if they are images.
        components: The number of each node's component.
        looped: Whether each node's component has a loop. None if it is known that none has.
    """

    scores: Scores
    schedule: Schedule | None
    diagonals: Diagonals | None
    components: Labels
    looped: Mask | None


class Best(NamedTuple):
    """What decoding found.

    Attributes:
        bound: No labelling scores more.
        exact: Whether the task is a forest, so that the labelling's own score is the bound.
        optimal: Whether every component's bound proves its labels best.
        components: The number of each node's component.
        infeasible: Marks a node of each component that allows nothing.
    """

    labels: Labels
    bound: Scalar
    exact: Flag
    optimal: Flag
    components: Labels
    infeasible: Mask
    epochs: Count
    status: Count


class Verdict(NamedTuple):
    """What holds for each node's component.

    Attributes:
        converged: Its gap meets the tolerance.
        optimal: Its gap is only rounding.
    """

    converged: Mask
    optimal: Mask
    worth_eliminating: Mask
    worth_searching: Mask


def make_plan(backend: Backend, task: Task) -> Plan:
    """Order a max-normalised task. Images are recognised by their edges, if those are concrete."""
    entries = max([task.num_labels, *_entries_per_edge(task)])
    places = None if is_traced(task.edges) else diagonals(task.edges, task.num_nodes, entries)
    if places is None:
        scores, order = ordered_scores(backend, task)
        looped = None if order.forest else ~order.in_trees()
        return Plan(scores=scores, schedule=order, diagonals=None, components=order.root, looped=looped)
    scores = Scores.of(task).padded(*task.padded_sizes(backend.bucketed)[:2])
    size = len(scores.nodes)
    edges = namespace(scores.live).where(scores.live[:, None], scores.ends, -1)
    component, looped = find_loops([edges], size)
    in_trees = scores.live & ~looped[scores.ends[:, 0]]
    trees = None
    if possibly(in_trees).any():
        trees = schedule(scores.ends, in_trees, size, shared=backend.bucketed)
    return Plan(
        scores=scores,
        schedule=trees,
        diagonals=places.replace(place=pad_rows(places.place, size)),
        components=component,
        looped=looped if possibly(looped).any() else None,
    )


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
        watch: Sees the gaps of messages, now and then.
    """
    xp = backend.xp
    scores = plan.scores
    count = task.num_nodes
    size = len(scores.nodes)
    looped = xp.zeros(size, bool) if plan.looped is None else plan.looped
    factored = pad_rows(_with_factors(task), size)
    hard = looped | factored
    uses_numpy = (backend is HOST or not task.is_pairwise) and seconds is not None and count > 0

    def in_numpy(
        stage: Callable[..., Incumbent], best: Incumbent, wanted: Mask, *options: object
    ) -> Incumbent:
        if uses_numpy:
            wanted = wanted[:count] & (task.weight > 0) & xp.greater(seconds, 0)
            if possibly(wanted).any():
                return backend.in_numpy(stage, best, task, wanted, seconds, *options)
        return best

    # 1. Trees are solved. The other components start from `init`.
    labels = _on_trees(backend, task, plan, looped)
    bounds = xp.where(looped, 0, scores.by_node(labels))
    if init is not None:
        init = pad_rows(init, size, -1)
        labels = xp.where(hard & (init >= 0), init, labels)
    best = Incumbent(labels=labels, bounds=bounds, solved=~hard)

    # 2. So are narrow components, if that is quick.
    if backend is HOST and (plan.diagonals is None or count <= SMALL):
        best = in_numpy(partial(eliminate, quick=True), best, hard)

    # 3. Components with loops get messages.
    rule = unit = None
    epochs = np.int32(0)
    if plan.looped is not None and possibly(~best.solved).any():
        rule = StoppingRule(
            backend=backend,
            scores=scores,
            components=plan.components,
            looped=looped,
            tolerance=request.tolerance,
        )
        order = plan.schedule if plan.diagonals is None else plan.diagonals
        rounds = pass_in_order(rule, order, labels, bounds, request.max_epochs, watch)
        epochs = rounds.epochs
        unit = rounds.unit
        # Messages might give up what `init` gains in the factors.
        labels = xp.where(factored & (init is not None), labels, rounds.labels)
        best = Incumbent(labels=labels, bounds=rounds.bounds, solved=~hard)

    # 4. Where a gap remains, they get elimination and annealing, and at last the search.
    verdict = _verdict(best, factored, rule, unit)
    if possibly(verdict.worth_eliminating).any():
        best = in_numpy(eliminate, best, verdict.worth_eliminating)
        if rule is not None:
            wanted = verdict.worth_searching & ~best.solved & ~factored
            best = best._replace(labels=anneal(rule, unit, wanted, best.labels, request.seed))
        verdict = _verdict(best, factored, rule, unit)
    if uses_numpy and possibly(verdict.worth_searching).any():
        best = in_numpy(search, best, verdict.worth_searching, request.seed)
        verdict = _verdict(best, factored, rule, unit)

    out_of_epochs = (epochs >= request.max_epochs) & ~factored.any()
    shortfall = xp.where(out_of_epochs, np.int32(Status.OUT_OF_EPOCHS), np.int32(Status.STALLED))
    bound, error = accurate_sum(best.bounds[:count])
    return Best(
        labels=best.labels[:count],
        bound=bound + error,
        exact=~hard.any(),
        optimal=verdict.optimal.all(),
        components=task.components,
        infeasible=best.bounds[:count] < FORBIDDEN / 1e6,
        epochs=epochs,
        status=xp.where(verdict.converged.all(), np.int32(Status.CONVERGED), shortfall),
    )


def _verdict(best: Incumbent, factored: Mask, rule: StoppingRule | None, unit: Tensor) -> Verdict:
    """Judge each component by its gap if messages have measured all its scores, and otherwise by a proof."""
    by_proof = Verdict(
        converged=best.solved,
        optimal=best.solved,
        worth_eliminating=~best.solved,
        worth_searching=~best.solved,
    )
    if rule is None:
        return by_proof
    gaps = rule.measure(best.labels, best.bounds, unit, rule.sizes > 0)
    converged = (gaps.tolerances <= rule.sizes) | gaps.proved
    undecided = ~gaps.proved & (gaps.bound > FORBIDDEN / 1e6)
    small = rule.sizes <= SMALL
    loose = gaps.tolerances > rule.sizes**0.5  # A bound's own error grows with the size.
    by_gap = Verdict(
        converged=converged,
        optimal=gaps.proved,
        worth_eliminating=undecided & (~converged | small),
        worth_searching=undecided & (~converged | (small & loose)),
    )
    where = rule.backend.xp.where
    return jax.tree.map(
        lambda proof, gap: where(best.solved | factored, proof, gap[rule.components]), by_proof, by_gap
    )


def _with_factors(task: Task) -> Mask:
    """Mark the nodes of the components that have a live factor or constraint."""
    count = task.num_nodes
    if task.is_pairwise or not count:
        return np.zeros(count, bool)
    is_factor = (number > 1 for number in range(len(task.cliques)))  # The nodes and the edges come first.
    factors = task.per_component(is_factor, count)
    if task.counts is not None:
        factors += sum_by(at_nodes(task.components, task.counts.nodes), abs(task.counts.weights), count)
    return at_nodes(factors > 0, task.components)


def _on_trees(backend: Backend, task: Task, plan: Plan, looped: Mask) -> Labels:
    """Return labels that are the best on every component with no loop. NumPy finds them if that is quick."""
    scores = plan.scores
    in_trees = scores.live & ~looped[scores.ends[:, 0]]
    labels = scores.nodes.argmax(1).astype(np.int32)
    if plan.schedule is None or not possibly(in_trees).any():
        return labels
    if backend is HOST:
        first, second = ends = scores.ends[in_trees].T
        count = task.num_nodes
        is_quick = task.num_entries <= _FEW_ENTRIES and plan.schedule.level[:count].max() < _LONGEST_CHAIN
        if is_quick and (second == first + 1).all() and not _entries_per_edge(task):
            lengths = np.diff(np.delete(np.arange(count + 1), second))
            labels[:count] = best_on_chains(task.node_scores, scores.pairs.tables()[..., 0], lengths)
            return labels
        if len(first) <= SMALL:  # So cutting the trees out costs little.
            joined = np.isin(np.arange(count), ends)
            trees = task.replace(cliques=task.cliques[:2], counts=None).part(joined)
            if is_small(trees):
                labels[:count][joined] = draw(plan_elimination(trees), scores_of(HOST, trees))[1][0]
                return labels
    return as_array(backend.call(best_labels, plan.schedule, scores.nodes, scores.pairs))


def _entries_per_edge(task: Task) -> list[int]:
    """Count an edge's entries in each array of scores that the edges do not share."""
    return [array[..., 0].size for array in jax.tree.leaves(task.groups[0].scores) if array.shape[-1] > 1]
