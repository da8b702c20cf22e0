"""Where a fit runs, and the default: on one device."""

from typing import Protocol

from dalcrf._data.shapes import Tensor
from dalcrf._method.layout import Snapshot
from dalcrf._method.problem import Problem, State
from dalcrf._method.task import Task
from dalcrf._solvers import driver
from dalcrf._solvers.backend import Backend
from dalcrf._solvers.solver import BlockSolver
from dalcrf._solvers.start import start_learning


class Placement(Protocol):
    """Puts a fit on its devices, and fetches it back."""

    def gather(self, value: Tensor) -> Tensor:
        """Stack every process's value."""

    def place(self, task: Task, solver: BlockSolver, warm: Snapshot | None) -> tuple[Problem, State]:
        """Return the problem and its starting state, on the devices."""

    def advance(self, problem: Problem, /, *arguments: object) -> driver.Run:
        """Run `driver.advance` there."""

    def rehouse(self, *arguments: object) -> State:
        """Run `start.rehouse` there."""

    def snapshot(self, state: State) -> Snapshot:
        """Return this process's part of the solver's state, without its memory."""


class OneDevice:
    """The default placement. It also works under `jit` and `vmap`."""

    advance, rehouse = staticmethod(driver.compiled_advance), staticmethod(driver.compiled_rehouse)

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def gather(self, value: Tensor) -> Tensor:
        return value[None]

    def place(self, task: Task, solver: BlockSolver, warm: Snapshot | None) -> tuple[Problem, State]:
        self.layout = solver._layout(task.sizes()._replace(shared=self.backend.bucketed))
        problem, state = self.backend.put(task.problem(self.layout)), None
        if warm is not None:
            state, layout = warm
            state = state if layout == self.layout else self.layout.deal(layout.collect(state))
        return problem, self.backend.call(start_learning, problem, solver, state)

    def snapshot(self, state: State) -> Snapshot:
        return state.replace(memory=None), self.layout
