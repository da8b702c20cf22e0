"""Implicit derivatives of a fit under `TreeReweighted`."""

from dalcrf._autodiff.unsupported import diagnostic
from dalcrf._data.shapes import Tensor, Weights
from dalcrf._method.problem import State
from dalcrf._method.task import Task
from dalcrf._solvers.trees.sdca import TreeSDCA


def at_optimum(task: Task, solver: TreeSDCA, state: State, values: Tensor) -> tuple[Tensor, Weights]:
    """Return bounds on the optimal value, and the weights. They refuse to be differentiated."""
    return diagnostic((values, state.weights), task)
