"""Marginal inference by IDAL: the same solver as for learning, with no weights."""

import jax

from dalcrf._data.arrays import as_array
from dalcrf._data.shapes import Count
from dalcrf._idal.cliques import CliqueSolver
from dalcrf._idal.start import start_inference
from dalcrf._method.problem import State
from dalcrf._method.repair import feasible_tables
from dalcrf._method.task import Task
from dalcrf._runtime.backends import Backend
from dalcrf._runtime.driver import Goal, Run
from dalcrf._runtime.engine import Request


def maximise(
    backend: Backend, task: Task, solver: CliqueSolver, request: Request, verdict: Count
) -> tuple[Run, State]:
    """Solve each component of a max-normalised task. Also return the certified state, in graph order."""
    tolerance, max_epochs, seed, warm = request
    layout = solver.layout(task.sizes()._replace(bucketed=backend.bucketed))
    problem, count = backend.put(task.problem(layout)), layout.nodes.number * layout.nodes.size
    allowed = tolerance * task.entropy.strength * task.per_component(1, 1, count)
    goal = Goal(
        0 * tolerance, backend.put(allowed), tolerance, backend.put(task.floors(count)), max_epochs, verdict
    )

    state = backend.call(
        start_inference, problem, solver, None if warm is None else layout.edges.partition(warm)
    )
    run = backend.solve(problem, solver, goal, seed, state)
    nodes, edges = backend.call(feasible_tables, problem, run.state)
    solved = run.state.replace(nodes=nodes, edges=edges, memory=None)
    return run, layout.collect(jax.tree.map(as_array, solved))
