"""Marginal inference by IDAL: the same solver as for learning, with no weights."""

import jax

from dalcrf._data.arrays import as_array
from dalcrf._data.pytree import Pytree, static
from dalcrf._data.shapes import Count, Labels, Tensor
from dalcrf._idal.cliques import CliqueSolver
from dalcrf._idal.start import start_inference
from dalcrf._method.layout import Layout
from dalcrf._method.problem import Problem, State
from dalcrf._method.repair import feasible_point
from dalcrf._method.task import Task
from dalcrf._runtime.backends import Backend
from dalcrf._runtime.driver import Goal, Run
from dalcrf._runtime.engine import Request


class Plan(Pytree):
    """All of an inference that its scores do not change. From concrete edges, NumPy makes it.

    Attributes:
        cliques: The weight of each component's cliques, each counted by its share of the entropy.
    """

    skeleton: Problem
    components: Labels
    cliques: Tensor
    layout: Layout = static()


def make_plans(
    backend: Backend, task: Task, solver: CliqueSolver, *, platforms: tuple[bool, ...]
) -> tuple[Plan, ...]:
    """Find the components, and cut the task into blocks for each of the `platforms`."""
    task = task.by_component()
    plans = []
    shares = [task.entropy._share(degrees.T) for degrees in task.degrees()]
    for accelerator in platforms:
        layout = solver.layout(task.sizes()._replace(bucketed=backend.bucketed, accelerator=accelerator))
        skeleton = task.skeleton(layout)
        cliques = task.per_component(shares, skeleton.nodes.weight.size)
        plans.append(Plan(skeleton, task.components, cliques, layout))
    return tuple(plans)


def maximise(
    backend: Backend, task: Task, solver: CliqueSolver, request: Request, verdict: Count, plan: Plan
) -> tuple[Run, State]:
    """Solve each component of a max-normalised task. The state and `infeasible` are in graph order."""
    tolerance = request.tolerance
    warm = request.multipliers
    layout = plan.layout
    problem, floors = backend.put((task.with_offsets(plan.skeleton, layout), task.floors(len(plan.cliques))))
    allowed = backend.put(tolerance * task.entropy.strength * plan.cliques)
    if warm is not None:
        factors = tuple(
            blocks.partition(own) for blocks, own in zip(layout.factors, warm.factors, strict=True)
        )
        warm = warm._replace(edges=layout.edges.partition(warm.edges), factors=factors)
    state = backend.call(start_inference, problem, solver, warm)
    goal = Goal(
        relative=0 * tolerance,
        absolute=allowed,
        residual=tolerance,
        floor=floors,
        max_steps=request.max_epochs,
        verdict=verdict,
    )
    run = backend.solve(problem, solver, goal, request.seed, state)
    solved = layout.collect(jax.tree.map(as_array, backend.call(feasible_point, problem, run.state)))
    return run._replace(state=None, infeasible=run.at_nodes(plan.components)), solved
