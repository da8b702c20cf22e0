"""Large neighbourhood search: hold all but a narrow set of nodes, solve that exactly, and repeat."""

import time

import numpy as np
import scipy.sparse

from dalcrf._data.shapes import FORBIDDEN, Labels
from dalcrf._elimination.engine import scores_of, structure
from dalcrf._elimination.passes import best_labelling
from dalcrf._elimination.plan import links_of, make_plan
from dalcrf._planning.task import Task
from dalcrf._runtime.engine import HOST

_STEP = 0.03  # The budget of one solve, in seconds as a plan estimates them.
_GROWTH = 1.15
_PATIENCE = 8  # It stops when each node has been free so many times, on average, since the last gain.


def improve(task: Task, labels: Labels, seed: np.ndarray, deadline: float) -> Labels:
    """Improve a labelling of a max-normalised task that has no counts."""
    allowed, groups = structure(task)
    scores = scores_of(HOST, task)
    chance = np.random.default_rng(seed)
    count = len(labels)
    pairs = links_of(task.scopes).astype(np.int32)
    # A forbidden entry costs more than all others together, so that fewer of them is a gain.
    penalty = 1 - 2 * sum(len(own) * own.min(where=own > FORBIDDEN / 2, initial=0) for own in scores)
    scores = [own.clip(min=-penalty) for own in scores]
    size = 16.0
    idle = 0.0
    best = _total(task, scores, labels)
    while idle < _PATIENCE * count and time.monotonic() < deadline:
        lengths = scipy.sparse.csr_array(
            (chance.exponential(size=len(pairs)), tuple(pairs.T)), (count, count)
        )
        distance = scipy.sparse.csgraph.dijkstra(lengths, directed=False, indices=chance.integers(count))
        # A ball with holes reaches further than a full one of the same width.
        distance[chance.random(count) < chance.choice((0, 0.1, 0.3))] = np.inf
        free = np.isin(np.arange(count), np.argsort(distance)[: int(size)])
        held = labels[:, None] == np.arange(task.num_labels)
        plan = make_plan(np.where(free[:, None], allowed, held), groups, seconds=_STEP + 1e-4 * count)
        # Among equal labellings a random one is taken, so that the search can cross a plateau.
        noise = 1e-9 * abs(best) / count * chance.random(allowed.shape)
        new = np.where(plan.solved, best_labelling(plan, [scores[0] + noise, *scores[1:]])[1], labels)
        size = min(size * _GROWTH, count) if plan.solved[free].all() else max(size / _GROWTH, 1)
        total = _total(task, scores, new)
        idle = 0 if total > best else idle + max(int((plan.solved & free).sum()), 1)
        labels, best = (new, total) if total >= best else (labels, best)
    return labels


def _total(task: Task, scores: list[np.ndarray], labels: Labels) -> float:
    cliques = np.arange(len(labels))[:, None], *task.scopes
    return sum(
        own[np.arange(len(own)), *labels[nodes].T].sum() for own, nodes in zip(scores, cliques, strict=True)
    )
