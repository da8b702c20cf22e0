"""A labelling that meets the counts, near one that does not, where branching would find none in time."""

import numpy as np

from dalcrf._data.arrays import FORBIDDEN, Labels, NodeRows, finite
from dalcrf._data.segments import sum_by
from dalcrf._decoding.integer_program import solve_above
from dalcrf._method.counts import Counts
from dalcrf._planning.task import Task

_MOST_ROUNDS = 100
_LAST_RESORT = 1e9  # What a change is charged for harming any row.


def meet_counts(task: Task, labels: Labels, seconds: float) -> Labels:
    """Change the cheapest nodes. If that fails, and there are `seconds`, solve for the nodes alone.

    Each node is scored as if its neighbours kept their labels. If both fail, the labels stay.
    """
    assert task.counts is not None
    scores = _given_neighbours(task, labels)
    found = _cheapest_changes(task.counts, finite(scores), labels)
    if seconds and task.score(found) == -np.inf:
        alone = task.replace(cliques=task.cliques[:1]).with_node_scores(scores)
        found = solve_above(alone, FORBIDDEN / 2, seconds, urgent=True).values
    return labels if found is None or task.score(found) == -np.inf else found


def _given_neighbours(task: Task, labels: Labels) -> NodeRows:
    """Score each node's labels, with all other nodes held."""
    scores = np.array(task.node_scores, float)
    for group in task.groups:
        held = np.minimum(labels[group.nodes], np.subtract(group.table, 1)).T
        for end, length in enumerate(group.table):
            for label in range(length):
                changed = np.where(np.arange(len(held))[:, None] == end, label, held)
                scores[:, label] += np.bincount(group.nodes[:, end], group.scores.at(changed), len(labels))
    return scores


def _cheapest_changes(counts: Counts, scores: NodeRows, labels: Labels) -> Labels:
    """Change labels to bring the rows' sums within their bounds.

    A row counts for more with each round that it stays broken, until it is worth breaking another for.
    """
    nodes = np.arange(len(labels))
    places = np.ravel_multi_index((counts.nodes, counts.labels), scores.shape)
    urgency = np.ones(len(counts.lower))

    def harm(rows: np.ndarray, sums: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Say how much further from its bounds each step would take its row."""
        bounds = counts.lower[rows], counts.upper[rows]
        before, after = (abs(at - at.clip(*bounds)) for at in (sums, sums + steps))
        return urgency[rows] * (after - before)

    def by_change(values: np.ndarray) -> NodeRows:
        """Sum over the entries that each new label of each node would turn on or off."""
        sums = sum_by(places, values.astype(float), scores.size).reshape(scores.shape)
        return np.where(labels[:, None] == np.arange(sums.shape[1]), 0, sums + sums[nodes, labels, None])

    for _ in range(_MOST_ROUNDS):
        broken = counts.broken(labels)
        if not broken.any():
            break
        urgency += broken

        # Each node proposes the label that loses the least score for what it mends.
        is_counted = labels[counts.nodes] == counts.labels
        sums = np.bincount(counts.rows, counts.weights * is_counted)[counts.rows]
        steps = np.where(is_counted, -counts.weights, counts.weights)
        harms = harm(counts.rows, sums, steps)
        mended = -by_change(harms)
        helps = (mended > 0) & (scores > FORBIDDEN / 2)
        losses = scores[nodes, labels, None] - scores + _LAST_RESORT * (by_change(harms > 0) > 0)
        prices = np.where(helps, losses / np.where(helps, mended, 1), np.inf)
        proposals = np.where(helps.any(1), prices.argmin(1), labels)

        # A proposal is taken if it would still help after all cheaper ones.
        changed = np.flatnonzero(is_counted != (proposals[counts.nodes] == counts.labels))
        owners = counts.nodes[changed]
        changed = changed[np.lexsort((owners, prices.min(1)[owners], counts.rows[changed]))]
        rows = counts.rows[changed]
        earlier = steps[changed].cumsum(dtype=float) - steps[changed]
        reached = sums[changed] + earlier - earlier[rows.searchsorted(rows)]
        total_harm = np.bincount(counts.nodes[changed], harm(rows, reached, steps[changed]), len(labels))
        labels = np.where(total_harm < 0, proposals, labels).astype(np.int32)
    return labels
