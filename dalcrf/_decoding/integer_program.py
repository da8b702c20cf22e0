"""The best labelling as an integer program over the local polytope, which HiGHS tightens and branches on."""

import time

import numpy as np
import scipy.sparse

from dalcrf._data.shapes import Labels
from dalcrf._kernels.tables import FORBIDDEN, cliques_first
from dalcrf._method.roundoff import epsilon
from dalcrf._method.task import Task

_LARGEST_COST = 1e3  # Costs are scaled to this, since the solver's tolerances are absolute.
_SLACK = 1e-6  # The gap at which it stops.
_OPTIMAL, _INFEASIBLE = 0, 2


def branch_and_cut(task: Task, labels: Labels, deadline: float) -> tuple[Labels, float, bool]:
    """Beat a labelling of a max-normalised task. Also return a bound, and whether the search ended."""
    from scipy.optimize import milp

    bound, score = 0.0, float(task.score(labels))
    while (seconds := deadline - time.monotonic()) > 0:
        # No score is positive, so a better labelling uses no entry below this one's total.
        allowed, costs, rows = _program(task, max(score * (1 + 1e-5), FORBIDDEN / 2))
        unit, count = (costs.max(initial=0) or 1) / _LARGEST_COST, allowed.sum()
        if not allowed.any(1).all():
            return labels, -np.inf, True
        options = {"time_limit": seconds, "mip_rel_gap": 0}
        found = milp(
            costs / unit,
            integrality=np.arange(len(costs)) < count,
            bounds=(0, 1),
            constraints=rows,
            options=options,
        )
        if found.status == _INFEASIBLE:
            return labels, score, True
        if found.x is None:
            break
        chosen = np.full(allowed.shape, -1.0)
        chosen[allowed] = found.x[:count]
        new, bound = chosen.argmax(1).astype(np.int32), min(bound, (_SLACK - found.mip_dual_bound) * unit)
        if (reached := float(task.score(new))) <= score:
            return labels, bound, found.status == _OPTIMAL and reached > -np.inf
        labels, score = new, reached
        # Beside penalties that are not paid, the other costs were too small to tell apart.
        if found.status != _OPTIMAL or score == 0 or -score > unit:
            return labels, bound, found.status == _OPTIMAL
    return labels, bound, False


def _program(task: Task, floor: float) -> tuple[np.ndarray, np.ndarray, list[tuple]]:
    """Give a variable to each label and each entry that scores `floor` or more, the labels first.

    Return those labels, the variables' costs, and constraints as (matrix, lower, upper).
    """
    nodes = np.asarray(task.graph.node_offsets, float)
    allowed = nodes >= floor
    variable = np.cumsum(allowed).reshape(allowed.shape) - 1
    costs, first = [-nodes[allowed]], len(nodes)
    # Each node has one label, and for each clique, end and label, the entries add up to the node's.
    entries = [(allowed.nonzero()[0], variable[allowed], 1)]
    for scopes, scores in zip(task.graph.scopes, task.offsets, strict=True):
        tables = cliques_first(scores.tables())
        tables = np.broadcast_to(tables, (len(scopes), *tables.shape[1:]))
        clique, *labels = np.nonzero(tables >= floor)
        usable = np.logical_and.reduce(
            [allowed[end[clique], own] for end, own in zip(scopes.T, labels, strict=True)]
        )
        clique, *labels = (own[usable] for own in (clique, *labels))
        columns = sum(map(len, costs)) + np.arange(len(clique))
        costs.append(-tables[clique, *labels])
        for end, own in zip(scopes.T, labels, strict=True):
            rows = first + np.cumsum(live := allowed[end]).reshape(live.shape) - 1
            entries += [(rows[clique, own], columns, 1), (rows[live], variable[end][live], -1)]
            first += live.sum()
    rows, columns, values = map(
        np.concatenate, zip(*(np.broadcast_arrays(*own) for own in entries), strict=True)
    )
    width, sums = sum(map(len, costs)), np.arange(first) < len(nodes)
    constraints = [(_matrix(values, rows, columns, (first, width)), sums, sums)]
    if (counts := task.counts) is not None:
        live = allowed[counts.nodes, counts.labels]
        rows, columns = counts.rows[live], variable[counts.nodes, counts.labels][live]
        # Weights that are not whole numbers were rounded, which must not cut off a labelling.
        rounded = np.bincount(counts.rows, counts.weights % 1 != 0, len(counts.lower)) > 0
        lower, upper = (
            x + sign * rounded * epsilon(x) * abs(x).astype(float)
            for x, sign in ((counts.lower, -1), (counts.upper, 1))
        )
        constraints.append((_matrix(counts.weights[live], rows, columns, (len(lower), width)), lower, upper))
    return allowed, np.concatenate(costs, dtype=float), constraints


def _matrix(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> scipy.sparse.csc_array:
    return scipy.sparse.csc_array(
        (values.astype(float), (rows.astype(np.int32), columns.astype(np.int32))), shape
    )
