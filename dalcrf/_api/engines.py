"""Which engine answers."""

from typing import Any

from dalcrf._api.checks import as_count
from dalcrf._idal.cliques import CliqueSolver
from dalcrf._idal.engine import CliqueEngine
from dalcrf._idal.plain import UserSolver, plain_solver
from dalcrf._idal.solver import IDAL, BlockIDAL
from dalcrf._idal.stores import given_store
from dalcrf._method.entropies import TreeReweighted
from dalcrf._method.task import Task
from dalcrf._runtime.engine import Engine
from dalcrf._trees.engine import TreeEngine


def choose_engine(task: Task, slots: Any, solver: IDAL | UserSolver = IDAL()) -> Engine:
    """Choose by the task's entropy, and refuse the options that it cannot take."""
    steps: CliqueSolver = BlockIDAL(solver) if isinstance(solver, IDAL) else plain_solver(solver)
    if slots is not None:
        steps = given_store(steps, task.entropy, as_count(slots, "slots", 4), task.num_labels)
    if not isinstance(task.entropy, TreeReweighted):
        return CliqueEngine(steps, may_use_slots=slots is None)
    if not isinstance(solver, IDAL):
        raise ValueError(
            "TreeReweighted is learned by steps on whole examples, which only solver=dalcrf.IDAL() takes."
        )
    return TreeEngine(solver.proximal, solver.blocks)
