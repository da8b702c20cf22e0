"""Integer programs, and the one call of HiGHS that solves them."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from dalcrf._data.shapes import Tensor
from dalcrf._runtime.host import deferred_interrupt


class HighsSolution(NamedTuple):
    """What HiGHS says of a program, unchecked.

    Attributes:
        values: Those of the variables, if it found any that are feasible.
        least_cost: Its lower bound.
        finished: Whether it closed the gap, or found that nothing is feasible.
    """

    values: np.ndarray | None
    least_cost: float
    finished: bool


class Program:
    """Minimise the cost of x, subject to lower ≤ Mx ≤ upper. It is built a few columns and rows at a time."""

    def __init__(self) -> None:
        self.width = self.height = 0
        self.columns: list[np.ndarray] = []
        self.entries: list[tuple[np.ndarray, ...]] = []
        self.limits: list[np.ndarray] = []

    def add_columns(self, costs: np.ndarray, *, integer: bool, most: int = 1) -> Tensor:
        """Add a variable for each cost, and return their numbers."""
        self.columns.append(np.array(np.broadcast_arrays(costs, integer, most), float))
        self.width += len(costs)
        return np.arange(self.width - len(costs), self.width)

    def add_rows(self, count: int, *, lower: Tensor, upper: Tensor) -> Tensor:
        """Add constraints, and return their numbers."""
        self.limits.append(np.array([np.broadcast_to(lower, count), np.broadcast_to(upper, count)], float))
        self.height += count
        return np.arange(self.height - count, self.height)

    def add_entries(self, rows: np.ndarray, columns: np.ndarray, values: Tensor) -> None:
        """Add to the entries of M."""
        self.entries.append((rows.astype(np.int32), columns.astype(np.int32), values * np.ones(len(rows))))

    def costs(self) -> np.ndarray:
        """Return the cost of each variable."""
        return np.concatenate([columns[0] for columns in self.columns])

    def solve(self, unit: float, seconds: float, *, presolve: bool) -> HighsSolution:
        """Solve with the costs in this unit, since HiGHS's tolerances are absolute. Ctrl-C stops it."""
        import highspy

        rows, columns, values = map(np.concatenate, zip(*self.entries, strict=True))
        matrix = scipy.sparse.csc_array((values, (rows, columns)), (self.height, self.width))
        matrix.eliminate_zeros()
        costs, integer, most = np.hstack(self.columns)
        lower, upper = np.hstack(self.limits)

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

        status = highs.getModelStatus()
        solution = highs.getSolution()
        if status == highspy.HighsModelStatus.kInfeasible:
            return HighsSolution(values=None, least_cost=np.inf, finished=True)
        if status not in (highspy.HighsModelStatus.kOptimal, highspy.HighsModelStatus.kTimeLimit):
            return HighsSolution(values=None, least_cost=0.0, finished=False)
        return HighsSolution(
            values=np.array(solution.col_value) if solution.value_valid else None,
            least_cost=max(highs.getInfo().mip_dual_bound * unit, 0.0),
            finished=status == highspy.HighsModelStatus.kOptimal,
        )
