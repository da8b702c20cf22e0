"""Ranking cells by how far they are behind their quickest yardsticks."""

import math

from experiments.benchmark.matrix.catalogue import beside
from experiments.benchmark.matrix.cells import COSTS, Cell
from experiments.benchmark.matrix.worker import Result

_FLOOR = 1e-3  # A yardstick counts as at least so many seconds, or the checks of tiny inputs would lead.


def ranked(chosen: list[Cell], known: dict[str, Cell], results: dict[str, Result]) -> list[dict[str, object]]:
    """Make a row for each chosen cell that has a result. Those with no ratio lead, and then the worst."""
    rows = [_row(cell, known, results) for cell in chosen if cell.name in results]
    return sorted(rows, key=lambda row: math.inf if row["behind"] == "" else row["behind"], reverse=True)


def _row(cell: Cell, known: dict[str, Cell], results: dict[str, Result]) -> dict[str, object]:
    result = results[cell.name]
    allowances = {
        other.name: results[other.name].later * COSTS[cell.door] / COSTS[other.door]
        for other in beside(cell, known)
        if other.name in results and results[other.name].first is not None
    }
    row: dict[str, object] = {"cell": cell.name, "behind": "", "ms": "", "yardstick": "", "its ms": ""}
    if result.later is not None:
        row["ms"] = 1e3 * result.later
    if result.later is not None and allowances:
        quickest = min(allowances, key=allowances.get)
        row["behind"] = round(result.later / max(allowances[quickest], _FLOOR), 2)
        row["yardstick"] = quickest.removesuffix(f", {cell.size}")
        row["its ms"] = 1e3 * allowances[quickest]
    return row | {"first call, s": result.first or "", "peak MB": result.peak // 10**6, "note": result.note}
