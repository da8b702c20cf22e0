"""The best labelling as an integer program over the local polytope, which HiGHS tightens and branches on.

HiGHS works to tolerances. So every row that it gets has small whole coefficients, which no tolerance can
blur, its bound is raised by what it cannot tell apart, and its labelling is scored afresh.
"""

import time
from typing import NamedTuple

import numpy as np

from dalcrf._data.arrays import FORBIDDEN, Labels, cliques_first
from dalcrf._data.memory import memory_limit
from dalcrf._decoding.highs import INFEASIBLE, HighsSolution, Program
from dalcrf._method.counts import Counts
from dalcrf._method.roundoff import epsilon
from dalcrf._planning.task import Task

_PENALTY = 0.05  # An entry that is this share of a labelling's loss may be one that the best does not pay.
_BASE = 1024  # Larger weights of a count are written in digits.
_LONG_ROW, _VERY_LONG_ROW = 1000, 8000
_BYTES_PER_LINE = 2500  # The most that HiGHS was seen to take for each row and column.
_LINES_PER_SECOND = 5e4  # On larger programs, it overruns its time limit before it has any bound.


class SearchResult(NamedTuple):
    """A labelling, a bound on all, and whether they are known to meet."""

    labels: Labels
    bound: float
    solved: bool


def branch_and_cut(task: Task, labels: Labels, deadline: float) -> SearchResult:
    """Beat a labelling of a max-normalised task.

    No score is positive, so a better labelling uses no entry below this one's total. A first try also does
    without the worst penalty that this one pays, which makes the program far smaller.
    """
    score = float(task.score(labels))
    bound = 0.0
    last_floor = 0.0
    worst = float(np.concatenate(task.terms(labels)).min())
    hopeful = -np.inf < worst < _PENALTY * score
    while score < 0 and (seconds := deadline - time.monotonic()) > 0:
        floor = worst * (1 - 1e-5) if hopeful else max(score * (1 + 1e-5), FORBIDDEN / 2)
        if last_floor <= floor < last_floor / 2:  # The program would be much the same as the last.
            break
        seconds = seconds / (1 + hopeful)
        last_floor = 0.0 if hopeful else floor
        answer = solve_above(task, floor, seconds, urgent=score == -np.inf)
        reached = -np.inf if answer.values is None else float(task.score(answer.values))
        if reached > score:
            labels = answer.values
            score = reached
        rounding = -16 * epsilon(task.weight) * score if score > -np.inf else 0
        claimed = max(answer.bound, floor if floor > FORBIDDEN / 2 else -np.inf)
        if claimed + rounding < score:  # The best labelling so far refutes it.
            break
        bound = min(bound, claimed)
        met = bound <= score + rounding + 2 * answer.resolution
        if answer.finished and met and (answer.sharp or answer.resolution <= rounding):
            return SearchResult(labels, max(bound, score), True)
        if not (answer.finished or hopeful):
            break
        hopeful = False
    return SearchResult(labels, max(bound, score), score == 0)


def solve_above(task: Task, floor: float, seconds: float, *, urgent: bool) -> HighsSolution:
    """Solve with only the entries that score `floor` or more, and give labels as the answer's `values`.

    It is `urgent` while no allowed labelling is known.
    """
    end = time.monotonic() + seconds
    nodes = np.asarray(task.node_scores, float)
    allowed = nodes >= floor
    if not allowed.any(1).all():
        return INFEASIBLE
    program = Program()
    variable = np.full(allowed.shape, -1)
    variable[allowed] = program.add_columns(-nodes[allowed], integer=True)
    one_label = program.add_rows(len(nodes), lower=1, upper=1)
    program.add_entries(one_label[allowed.nonzero()[0]], variable[allowed], 1)
    for group in task.groups:
        tables = np.broadcast_to(cliques_first(group.scores.tables()), (len(group), *group.table))
        only_forbid = ((tables == 0) | (tables < floor)).all(tuple(range(1, tables.ndim)))
        _add_conflicts(program, variable, group.nodes[only_forbid], tables[only_forbid] < floor)
        _add_marginals(program, variable, group.nodes[~only_forbid], tables[~only_forbid], floor)
    if task.counts is not None:
        _add_counts(program, variable, task.counts)

    lines = program.width + program.height
    too_slow = lines > _LINES_PER_SECOND * max(seconds, 1) and not urgent
    if too_slow or _BYTES_PER_LINE * lines > memory_limit(on_host=True):
        return HighsSolution()
    presolve = task.counts is None or _suits_presolve(task.counts)
    answer = program.solve(epsilon(task.weight), max(end - time.monotonic(), seconds / 10), presolve=presolve)
    if answer.values is None:
        return answer
    return answer._replace(values=np.where(allowed, answer.values[variable], -1).argmax(1).astype(np.int32))


def _suits_presolve(counts: Counts) -> bool:
    """Say whether HiGHS may presolve, which can use up the time on comparing all pairs in a row.

    On long rows that pays only for budgets whose weights mostly differ.
    """
    lengths = np.bincount(counts.rows, minlength=len(counts.lower))
    for row in np.flatnonzero(lengths >= _LONG_ROW):
        varied = len(np.unique(counts.weights[counts.rows == row])) > lengths[row] / 10
        if not varied or counts.lower[row] == counts.upper[row] or lengths[row] >= _VERY_LONG_ROW:
            return False
    return True


def _add_marginals(
    program: Program, variable: np.ndarray, scopes: np.ndarray, tables: np.ndarray, floor: float
) -> None:
    """Give each entry a variable. Along each axis, the entries add up to the node's."""
    entries = np.argwhere(tables >= floor)
    clique, *labels = entries[(variable[scopes[entries[:, 0]], entries[:, 1:]] >= 0).all(1)].T
    columns = program.add_columns(-tables[clique, *labels], integer=False)
    for nodes, label in zip(scopes.T, labels, strict=True):
        live = variable[nodes] >= 0
        rows = np.zeros(live.shape, int)
        rows[live] = program.add_rows(live.sum(), lower=0, upper=0)
        program.add_entries(rows[clique, label], columns, 1)
        program.add_entries(rows[live], variable[nodes][live], -1)


def _add_conflicts(program: Program, variable: np.ndarray, scopes: np.ndarray, barred: np.ndarray) -> None:
    """Tables that only forbid need no variables: given the other nodes' labels, the last avoids some."""
    entries = np.argwhere(barred)
    columns = variable[scopes[entries[:, 0]], entries[:, 1:]]
    possible = (columns >= 0).all(1)
    entries = entries[possible]
    columns = columns[possible]
    opens_row = np.diff(entries[:, :-1], axis=0, prepend=-1).any(1)
    rows = program.add_rows(int(opens_row.sum()), lower=-np.inf, upper=scopes.shape[1] - 1)
    program.add_entries(rows[np.cumsum(opens_row) - 1], columns[:, -1], 1)
    program.add_entries(rows[:, None], columns[opens_row, :-1], 1)


def _add_counts(program: Program, variable: np.ndarray, counts: Counts) -> None:
    """Add a row for each count whose weights are small, and a long addition for each side of the others."""
    weights, lower, upper = _in_whole_numbers(counts)
    columns = variable[counts.nodes, counts.labels]
    # A label that is ruled out adds nothing, but its row stays.
    rows, weights, columns = (array[columns >= 0] for array in (counts.rows, weights, columns))
    large = np.bincount(rows, abs(weights) > _BASE, len(lower)) > 0
    numbers = np.zeros(len(lower), int)
    numbers[~large] = program.add_rows((~large).sum(), lower=lower[~large], upper=upper[~large])
    small = ~large[rows]
    program.add_entries(numbers[rows[small]], columns[small], weights[small])
    starts = np.searchsorted(rows, np.arange(len(lower) + 1))
    for row in np.flatnonzero(large):
        entries = slice(starts[row], starts[row + 1])
        _add_in_digits(program, columns[entries], weights[entries], int(upper[row]))
        _add_in_digits(program, columns[entries], -weights[entries], -int(lower[row]))


def _in_whole_numbers(counts: Counts) -> tuple[np.ndarray, ...]:
    """Return the least whole weights and bounds that say the same. Fractions get the benefit of the doubt."""
    assert counts.given is not None
    weights, lower, upper = (np.asarray(parts[:-1], float).sum(0) for parts in counts.given)
    rows = counts.rows
    count = len(lower)
    quantum = np.spacing(2 * np.bincount(rows, abs(weights), count) + 1e-200)
    whole = np.round(weights / quantum[rows])
    doubt = np.bincount(rows, counts.given.weights[-1] + abs(weights - whole * quantum[rows]), count)
    lower = np.ceil((lower - doubt - counts.given.lower[-1]) / quantum)
    upper = np.floor((upper + doubt + counts.given.upper[-1]) / quantum)
    whole, lower, upper = (
        numbers.clip(-(2.0**55), 2.0**55).astype(np.int64) for numbers in (whole, lower, upper)
    )
    divisor = np.zeros(count, np.int64)
    np.gcd.at(divisor, rows, whole)
    divisor[divisor == 0] = 2**54
    return whole // divisor[rows], -(-lower // divisor), upper // divisor


def _add_in_digits(program: Program, columns: np.ndarray, weights: np.ndarray, limit: int) -> None:
    """Require Σ weights · x ≤ limit, with a row for each digit that carries a whole number to the next."""
    if weights.clip(min=0).sum() <= limit:
        return
    carried = np.zeros(0, int)
    while True:
        last = abs(weights).max() <= _BASE
        weights, digits = (0 * weights, weights) if last else np.divmod(weights, _BASE)
        limit, digit = (0, limit) if last else divmod(limit, _BASE)
        row = program.add_rows(1, lower=-np.inf, upper=digit)
        program.add_entries(row, columns, digits)
        program.add_entries(row, carried, 1)
        if last:
            return
        carried = program.add_columns(np.zeros(1), integer=True, most=len(columns) + 1)
        program.add_entries(row, carried, -_BASE)
