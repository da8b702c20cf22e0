"""Integer programs, and the one call of HiGHS that solves them."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from dalcrf._data.arrays import Tensor
from dalcrf._runtime.host import deferred_interrupt

_SLACK = 2e-5  # HiGHS stops at a gap of 1e-6 whatever the costs, and its presolve loses a few times that.
_RELATIVE_SLACK = 1e-9  # It takes costs that are this near to whole multiples of one number for such.
_LARGEST_COST = 1e3, 1e6  # Costs are scaled up to the first, or if they must be finer, as far as the second.


class HighsSolution(NamedTuple):
    """What HiGHS says of a program, unchecked. The defaults say nothing.

    Attributes:
        values: The values of the variables, if it found any that are feasible.
        bound: No feasible point scores more. A score is a negated cost.
        finished: Whether it closed the gap, or found that nothing is feasible.
        resolution: It may have missed a point that is better by this much. The bound allows for that.
        sharp: Whether that is too little to matter beside the differences between the costs.
    """

    values: np.ndarray | None = None
    bound: float = 0.0
    finished: bool = False
    resolution: float = 0.0
    sharp: bool = True


INFEASIBLE = HighsSolution(bound=-np.inf, finished=True)


class Program:
    """Minimise the cost of x, subject to lower ≤ Mx ≤ upper. It is built a few columns and rows at a time."""

    def __init__(self) -> None:
        self.width = self.height = 0
        self.columns: list[np.ndarray] = []
        self.entries: list[np.ndarray] = []
        self.limits: list[np.ndarray] = []

    def add_columns(self, costs: np.ndarray, *, integer: bool, most: int = 1) -> Tensor:
        """Add a variable for each cost, and return their numbers."""
        self.columns.append(_stacked(costs, integer, most))
        self.width += len(costs)
        return np.arange(self.width - len(costs), self.width)

    def add_rows(self, count: int, *, lower: Tensor, upper: Tensor) -> Tensor:
        """Add constraints, and return their numbers."""
        self.limits.append(_stacked(np.full(count, lower), upper))
        self.height += count
        return np.arange(self.height - count, self.height)

    def add_entries(self, rows: np.ndarray, columns: np.ndarray, values: Tensor) -> None:
        """Add to the entries of M. The arguments broadcast."""
        self.entries.append(_stacked(rows, columns, values))

    def solve(self, precision: float, seconds: float, *, presolve: bool) -> HighsSolution:
        """Solve with costs that have this relative `precision`. Ctrl-C stops it."""
        import highspy

        entries = np.hstack(self.entries)
        matrix = scipy.sparse.csc_array((entries[2], entries[:2].astype(np.int32)), (self.height, self.width))
        matrix.eliminate_zeros()
        costs, integer, most = np.hstack(self.columns)
        lower, upper = np.hstack(self.limits)
        # HiGHS's tolerances are absolute, so the costs are given in a unit that suits them.
        negligible = _least_difference(costs, precision)
        coarsest, finest = (costs.max() or 1) / np.array(_LARGEST_COST)
        unit = float(np.clip(negligible / _SLACK, finest, coarsest))

        highs = highspy.Highs()
        highs.silent()
        highs.setOptionValue("time_limit", float(seconds))
        highs.setOptionValue("mip_rel_gap", 0.0)
        highs.setOptionValue("presolve", "on" if presolve else "off")
        shape = self.width, self.height, matrix.nnz
        form = int(highspy.MatrixFormat.kColwise), int(highspy.ObjSense.kMinimize), 0.0
        vectors = costs / unit, np.zeros(self.width), most, lower, upper
        highs.passModel(
            *shape, *form, *vectors, matrix.indptr, matrix.indices, matrix.data, integer.astype("i4")
        )
        with deferred_interrupt() as pressed:
            highs.cbMipInterrupt.subscribe(lambda event: event.interrupt(pressed.is_set()))
            highs.run()
        if pressed.is_set():
            raise KeyboardInterrupt

        status = highs.getModelStatus().name
        if status not in ("kOptimal", "kTimeLimit"):
            return INFEASIBLE if status == "kInfeasible" else HighsSolution()
        solution = highs.getSolution()
        least_cost = max(highs.getInfo().mip_dual_bound * unit, 0.0)
        if least_cost == np.inf:
            return INFEASIBLE
        resolution = _SLACK * unit + _RELATIVE_SLACK * least_cost
        return HighsSolution(
            values=np.array(solution.col_value) if solution.value_valid else None,
            bound=resolution - least_cost,
            finished=status == "kOptimal",
            resolution=resolution,
            sharp=finest * _SLACK <= negligible,
        )


def _stacked(*arrays: Tensor) -> np.ndarray:
    """Broadcast some arrays, and flatten each to a row of floats."""
    return np.array(np.broadcast_arrays(*arrays), float).reshape(len(arrays), -1)


def _least_difference(costs: np.ndarray, precision: float) -> float:
    """Return a difference between labellings that is negligible beside the spread of the costs.

    It is measured by the short steps from one cost to the next, which a large common part leaves alone.
    """
    distinct = np.unique(costs)
    steps = np.diff(distinct)
    steps = steps[steps > 4 * precision * distinct[1:]]
    return 1e-5 * len(steps) * float(np.quantile(steps, 0.1, method="lower")) if steps.size else np.inf
