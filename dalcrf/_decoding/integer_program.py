"""The best labelling as an integer program over the local polytope, which HiGHS tightens and branches on."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse

from dalcrf._data.shapes import Labels, Tensor
from dalcrf._kernels.tables import FORBIDDEN, cliques_first
from dalcrf._method.counts import Counts
from dalcrf._method.roundoff import epsilon
from dalcrf._method.task import Task

_LARGEST_COST = 1e3  # Costs are scaled to this, since the solver's tolerances are absolute.
_SLACK = 1e-6  # The gap at which it stops.
_PENALTY = 0.05  # An entry that is this share of a labelling's loss may be one that the best does not pay.
_OPTIMAL, _INFEASIBLE = 0, 2


class Result(NamedTuple):
    """A labelling, a bound on all, and whether they are known to meet."""

    labels: Labels
    bound: float
    solved: bool


class _Rows(NamedTuple):
    """Constraints lower ≤ Mx ≤ upper, with M as a list of entries whose rows count from 0."""

    values: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    lower: Tensor
    upper: Tensor


def branch_and_cut(task: Task, labels: Labels, deadline: float) -> Result:
    """Beat a labelling of a max-normalised task.

    No score is positive, so a better labelling uses no entry below this one's total. A first try also does
    without the worst penalty that this one pays, which makes the program far smaller.
    """
    score, bound = float(task.score(labels)), 0.0
    worst = min(float(own.min(initial=0)) for _, own in task.terms(labels))
    hopeful = -np.inf < worst < _PENALTY * score
    while score < 0 and (seconds := deadline - time.monotonic()) > 0:
        floor = worst * (1 - 1e-5) if hopeful else max(score * (1 + 1e-5), FORBIDDEN / 2)
        found, unit = _solve(task, floor, seconds / (1 + hopeful))
        bound = min(bound, max(found.bound, floor if floor > FORBIDDEN / 2 else -np.inf))
        reached = -np.inf if found.labels is None else float(task.score(found.labels))
        labels, score = (found.labels, reached) if reached > score else (labels, score)
        if found.solved and (score >= floor or bound == -np.inf):
            # Beside penalties that are not paid, the other costs may have been too small to tell apart.
            if -score > unit:
                return Result(labels, max(bound, score), True)
        elif not hopeful:
            break
        hopeful = False
    return Result(labels, max(bound, score), score == 0)


def _solve(task: Task, floor: float, seconds: float) -> tuple[Result, float]:
    """Solve with only the entries that score `floor` or more. Also return the unit of the costs."""
    from scipy.optimize import milp

    nodes = np.asarray(task.graph.node_offsets, float)
    allowed = nodes >= floor
    if not allowed.any(1).all():
        return Result(None, -np.inf, True), 0
    variable, costs = np.where(allowed, np.cumsum(allowed).reshape(allowed.shape) - 1, -1), [-nodes[allowed]]
    constraints = [_Rows(np.ones(len(costs[0])), allowed.nonzero()[0], variable[allowed], 1, 1)]
    for scopes, scores in zip(task.graph.scopes, task.offsets, strict=True):
        tables = cliques_first(scores.tables())
        tables = np.broadcast_to(tables, (len(scopes), *tables.shape[1:]))
        axes = tuple(range(1, tables.ndim))
        free = ((tables == 0) | (tables < floor)).all(axes)
        constraints.append(_conflicts(variable, scopes[free], tables[free] < floor))
        constraints += _marginals(variable, scopes[~free], tables[~free], floor, costs)
    constraints += [] if task.counts is None else [_counts(variable, task.counts)]
    cost = np.concatenate(costs, dtype=float)
    unit, integer = (cost.max() or 1) / _LARGEST_COST, np.arange(len(cost)) < len(costs[0])
    matrices = [(_matrix(own, len(cost)), own.lower, own.upper) for own in constraints if own.rows.size]
    options = {"time_limit": seconds, "mip_rel_gap": 0}
    found = milp(cost / unit, integrality=integer, bounds=(0, 1), constraints=matrices, options=options)
    if found.x is None:
        return Result(None, *((-np.inf, True) if found.status == _INFEASIBLE else (0.0, False))), unit
    labels = np.where(allowed, found.x[variable], -1).argmax(1).astype(np.int32)
    return Result(labels, (_SLACK - found.mip_dual_bound) * unit, found.status == _OPTIMAL), unit


def _marginals(
    variable: np.ndarray, scopes: np.ndarray, tables: np.ndarray, floor: float, costs: list[np.ndarray]
) -> Iterator[_Rows]:
    """Give each entry a variable, and append its cost. Along each axis, the entries add up to the node's."""
    entries = np.argwhere(tables >= floor)
    clique, *labels = entries[(variable[scopes[entries[:, 0]], entries[:, 1:]] >= 0).all(1)].T
    columns = sum(map(len, costs)) + np.arange(len(clique))
    costs.append(-tables[clique, *labels])
    for end, own in zip(scopes.T, labels, strict=True):
        rows = np.cumsum(live := variable[end] >= 0).reshape(live.shape) - 1
        values = np.repeat([1.0, -1.0], [len(clique), live.sum()])
        yield _Rows(
            values, np.append(rows[clique, own], rows[live]), np.append(columns, variable[end][live]), 0, 0
        )


def _conflicts(variable: np.ndarray, scopes: np.ndarray, barred: np.ndarray) -> _Rows:
    """Tables that only forbid need no variables: given the other nodes' labels, the last avoids some."""
    entries = np.argwhere(barred)
    columns = variable[scopes[entries[:, 0]], entries[:, 1:]]
    entries, columns = (own[(columns >= 0).all(1)] for own in (entries, columns))
    first = np.diff(entries[:, :-1], axis=0, prepend=-1).any(1)
    rows, others = np.cumsum(first) - 1, scopes.shape[1] - 1
    rows = np.append(rows, rows[first].repeat(others))
    columns = np.append(columns[:, -1], columns[first, :-1])
    return _Rows(np.ones(len(rows)), rows, columns, -np.inf, others)


def _counts(variable: np.ndarray, counts: Counts) -> _Rows:
    # Weights that are not whole numbers were rounded, which must not cut off a labelling.
    slack = epsilon(counts.weights) * (np.bincount(counts.rows, counts.weights % 1, len(counts.lower)) > 0)
    lower, upper = counts.lower.astype(float), counts.upper.astype(float)
    # A label that is ruled out adds nothing, but its row stays.
    columns = variable[counts.nodes, counts.labels]
    values = counts.weights * (columns >= 0)
    return _Rows(values, counts.rows, columns.clip(0), lower - slack * abs(lower), upper + slack * abs(upper))


def _matrix(own: _Rows, width: int) -> scipy.sparse.csc_array:
    places = own.rows.astype(np.int32), own.columns.astype(np.int32)
    return scipy.sparse.csc_array(
        (own.values.astype(float), places), (max(own.rows.max() + 1, np.size(own.lower)), width)
    )
