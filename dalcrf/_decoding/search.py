"""The stages of decoding that run in NumPy: elimination, and a search of what that leaves open.

Each takes a max-normalised task that has its components, and a mask of the nodes of the wanted ones.
"""

import contextlib
import math
import time
from typing import NamedTuple

import numpy as np
import scipy.sparse

from dalcrf._data.arrays import FORBIDDEN, Labels, Mask, PerClique, Scalar, Seed
from dalcrf._data.memory import memory_limit
from dalcrf._decoding.integer_program import SearchResult, branch_and_cut
from dalcrf._decoding.persistency import forbidden_score, possible_labels
from dalcrf._decoding.repair import meet_counts
from dalcrf._elimination.engine import is_small, scores_of
from dalcrf._elimination.passes import draw
from dalcrf._elimination.pieces import all_pairs
from dalcrf._elimination.plan import plan_elimination
from dalcrf._planning.task import Task
from dalcrf._runtime.engine import HOST

_ENTRIES_PER_SECOND = 2.5e8  # This turns the user's time limit into a budget for elimination.
_QUICK, _QUICK_PER_SCORE = 7.5e6, 125  # The work that messages take: at least, and for each pair's score.
_MOST_ENTRIES = 4e6  # In a component with more, setting up a search would use up its time.
_MANY_ENTRIES = 2e4  # With more in its tables, branching may find no labelling that meets the counts.
_BYTES_PER_ENTRY = 400
_LEAST_SHARE = 0.1  # A component that still breaks a constraint gets this share of the time limit.
_STEP, _STEP_PER_NODE = 7.5e6, 25_000  # The budget for solving one neighbourhood.
_GROWTH = 1.15
_PATIENCE = 8  # Neighbourhoods stop when each node has been free so often, on average, since the last gain.


class Incumbent(NamedTuple):
    """What is known so far at each node, padding included.

    Attributes:
        bounds: The node's share of its component's bound, which is `FORBIDDEN` or less if nothing is allowed.
        solved: Whether its component's labels are proved to be the best.
    """

    labels: Labels
    bounds: PerClique
    solved: Mask

    def updated(self, nodes: np.ndarray, labels: Labels, bounds: PerClique, solved: bool) -> "Incumbent":
        """Return a copy with new values at some nodes."""
        new = Incumbent(*map(np.array, self))
        new.labels[nodes] = labels
        # A bound must stay above a score that is summed in shorter floats.
        new.bounds[nodes] = np.maximum(bounds, FORBIDDEN) * (1 - 4 * np.finfo(new.bounds.dtype).eps)
        new.solved[nodes] = solved
        return new


def eliminate(
    best: Incumbent, task: Task, wanted: Mask, seconds: Scalar, *, quick: bool = False
) -> Incumbent:
    """Solve those of the wanted components that have no counts and are narrow, in their `possible_labels`.

    A `quick` try stands in for messages. So it solves all or none, and if messages could read all the
    scores, takes no longer than they would.
    """
    budget = _ENTRIES_PER_SECOND * float(seconds)
    if quick and task.is_pairwise:
        budget = min(budget, _QUICK + _QUICK_PER_SCORE * len(task.edges) * task.num_labels**2)
    owners, entries = _smallest_first(task, wanted)
    owners = owners[entries.cumsum() <= _room()]
    if task.counts is not None:
        owners = np.setdiff1d(owners, task.components[task.counts.nodes[task.counts.weights != 0]])
    if not len(owners) or (quick and len(owners) < len(entries)):
        return best
    usable = np.isin(task.components, owners)
    subtask = task.part(usable)
    if subtask.is_pairwise and is_small(subtask):
        possible = possible_labels(scores_of(HOST, subtask), subtask.edges)
        subtask = subtask.with_node_scores(np.where(possible, subtask.node_scores, -np.inf))
    plan = plan_elimination(subtask, budget=budget, whole=quick)
    if not plan.batches:
        return best
    values, [labels] = draw(plan, scores_of(HOST, subtask))
    owner = task.components[usable]
    # One piece that allows nothing decides its component.
    done = ~np.isin(owner, owner[~plan.solved]) | np.isin(owner, owner[values < FORBIDDEN / 2])
    return best.updated(np.flatnonzero(usable)[done], labels[done], values[done], solved=True)


def search(best: Incumbent, task: Task, wanted: Mask, seconds: Scalar, seed: Seed) -> Incumbent:
    """Improve and bound the wanted components one by one, the smallest first.

    One that is too large for that still gets labels that meet its counts.
    """
    seconds = float(seconds)
    end = time.monotonic() + seconds
    owners, entries = _smallest_first(task, wanted)
    searchable = entries <= min(_room(), _MOST_ENTRIES)
    if task.counts is None:
        owners = owners[searchable]
    for turn, owner in enumerate(owners):
        share = (end - time.monotonic()) / math.sqrt(len(owners) - turn)
        if share <= 0 and not task.forbids and task.counts is None:
            break
        inside = task.components == owner
        nodes = np.flatnonzero(inside)
        subtask = task.part(inside)
        labels = best.labels[nodes]
        if subtask.score(labels) == -np.inf:
            share = max(share, _LEAST_SHARE * seconds)
        if share <= 0:
            continue
        labels, bound, solved = _search_component(subtask, labels, share, seed, searchable=searchable[turn])
        bounds = best.bounds[nodes]
        if bound < bounds.sum(dtype=float):
            bounds = np.where(nodes == nodes[0], bound, 0)
        best = best.updated(nodes, labels, bounds, solved)
    return best


def _search_component(
    task: Task, labels: Labels, seconds: float, seed: Seed, *, searchable: bool
) -> SearchResult:
    """Mend the counts or improve the labels in the first half of the time, and then branch and cut."""
    begun = time.monotonic()
    is_large = not searchable or task.num_entries - task.node_scores.size > _MANY_ENTRIES
    with contextlib.suppress(MemoryError):  # The labelling that was found so far stays.
        if task.counts is None and searchable:
            labels = improve(task, labels, seed, begun + seconds / 2)
        if task.counts is not None and is_large and task.score(labels) == -np.inf:
            labels = meet_counts(task, labels, seconds / 2 if searchable else 0)
        if searchable:
            return branch_and_cut(task, labels, begun + seconds)
    return SearchResult(labels, 0.0, False)


def improve(task: Task, labels: Labels, seed: Seed, deadline: float) -> Labels:
    """Search large neighbourhoods: hold all but a narrow set of nodes, solve that exactly, and repeat."""
    rng = np.random.default_rng(seed)
    count = len(labels)
    ends = tuple(all_pairs(task.scopes).T)
    scores = scores_of(HOST, task)
    floor = forbidden_score(scores)  # So that fewer forbidden entries is a gain.
    nodes, *factors = (tables.clip(floor) for tables in scores)

    def total(labels: Labels) -> float:
        return np.concatenate(task.terms(labels), dtype=float).clip(floor).sum()

    size = 16.0
    idle = 0
    best = total(labels)
    while idle < _PATIENCE * count and time.monotonic() < deadline:
        lengths = scipy.sparse.csr_array((rng.exponential(size=len(ends[0])), ends), (count, count))
        distance = scipy.sparse.csgraph.dijkstra(lengths, directed=False, indices=rng.integers(count))
        # A ball with holes reaches further than a full one of the same width.
        distance[rng.random(count) < rng.choice((0, 0.1, 0.3))] = np.inf
        free = distance.argsort()[: int(size)]
        choices = np.where(labels[:, None] == np.arange(task.num_labels), 0, -np.inf)
        choices[free] = task.node_scores[free]
        plan = plan_elimination(task.with_node_scores(choices), budget=_STEP + _STEP_PER_NODE * count)
        # Among equal labellings a random one is taken, so that the search can cross a plateau.
        noise = 1e-9 * abs(best) / count * rng.random(nodes.shape)
        _, [proposal] = draw(plan, [nodes + noise, *factors])
        proposal = np.where(plan.solved, proposal, labels)
        solved = plan.solved[free]
        size = min(size * _GROWTH, count) if solved.all() else max(size / _GROWTH, 1)
        score = total(proposal)
        idle = 0 if score > best else idle + max(solved.sum(), 1)
        if score >= best:
            labels = proposal
            best = score
    return labels


def _smallest_first(task: Task, wanted: Mask) -> tuple[np.ndarray, np.ndarray]:
    """List the wanted components, and the entries of the tables of each."""
    owners = np.unique(task.components[wanted])
    entries = task.per_component((group.entries for group in task.cliques), len(wanted))[owners]
    order = entries.argsort(stable=True)
    return owners[order], entries[order]


def _room() -> float:
    """Count the entries of tables that the host's memory has room to work on."""
    return memory_limit(on_host=True) / _BYTES_PER_ENTRY
