"""The engine for entropies that are sums over cliques."""

from functools import partial

import numpy as np

from dalcrf._data.arrays import constant, pad_rows
from dalcrf._data.graph import at_nodes, in_even_rows
from dalcrf._data.pytree import static
from dalcrf._data.shapes import Count, Tensor, Weights
from dalcrf._data.sparse import SparseRows
from dalcrf._idal.cliques import CliqueSolver
from dalcrf._idal.derivative import optimal_value, optimum
from dalcrf._idal.inference import Plan, make_plans, maximise
from dalcrf._idal.mesh import start_on_mesh
from dalcrf._idal.plain import PlainSolver
from dalcrf._idal.start import start_learning
from dalcrf._idal.stores import best_store, inference_store
from dalcrf._kernels.blocks import close_bucket
from dalcrf._kernels.platforms import on_its_platform, platforms_to_plan_for, runs_on_accelerator
from dalcrf._kernels.slots import SlotTables
from dalcrf._method.layout import Snapshot, require_factor_room, require_room
from dalcrf._method.problem import State
from dalcrf._method.task import Task
from dalcrf._runtime.backends import HOST, Backend
from dalcrf._runtime.engine import Engine, Maximum, Multipliers, Request, Start, Wanted
from dalcrf._runtime.placement import Placement, mesh_advice


class CliqueEngine(Engine):
    """Solves the relaxation by IDAL, or by a solver of the user's.

    Attributes:
        may_use_slots: Whether the user left the choice between slots and whole tables open.
        plans: Those of an inference, for the devices that it may be compiled for.
    """

    solver: CliqueSolver
    may_use_slots: bool = static()
    plans: tuple[Plan, ...] = ()

    @property
    def passes(self) -> float:
        return self.solver.passes

    def platforms(self, task: Task) -> tuple[bool, ...]:
        return platforms_to_plan_for(sum(task.sizes().whole().cliques))

    def plan_fit(self, task: Task, placement: Placement, warm: Snapshot | None, copies: int) -> Engine:
        solver = self.solver
        sizes = task.sizes()
        devices = placement.devices * placement.processes
        if isinstance(solver, PlainSolver) and devices > 1:
            raise ValueError(
                f"mesh has {devices} devices, and only IDAL shares its sums between them. "
                "Use solver=dalcrf.IDAL(), or leave out mesh."
            )
        if self.may_use_slots and placement.backend is HOST and placement.processes == 1:
            seen = int(np.count_nonzero(np.bincount(task.labels[task.labels >= 0])))
            solver = best_store(solver, task.entropy, sizes, copies, warm and warm[0], seen)
        sizes.require(
            sizes.memory(copies, solver.active),
            "Use fewer labels, slots or edges (superpixels, for images), or dalcrf.TreeReweighted(), which "
            "keeps no tables." + mesh_advice(),
        )
        return self.replace(solver=solver)

    def start(self, task: Task, placement: Placement, warm: Snapshot | None) -> Start:
        width = task.graph.node_features.shape[1]
        if isinstance(self.solver, PlainSolver):
            task = task.replace(graph=in_even_rows(task.graph))
        elif placement.backend is HOST and isinstance(rows := task.graph.node_features, SparseRows):
            # Unused columns let vocabularies of nearly equal size share a compiled program.
            rows = rows.replace(width=close_bucket(width))
            task = task.replace(graph=task.graph.replace(node_features=rows))
            warm = warm and _cut(warm, rows.width)
        start = (_start_on_one_device if placement.mesh is None else start_on_mesh)(
            self.solver, task, placement, warm
        )
        return start._replace(snapshot=lambda state: _cut(start.snapshot(state), width))

    def optimum(
        self, task: Task, state: State, snapshot: Snapshot, bounds: Tensor, spare_epochs: Count
    ) -> tuple[Tensor, Weights]:
        solved = snapshot[1].collect(snapshot[0])
        return optimal_value(task, solved, spare_epochs, bounds), optimum(task, solved, spare_epochs)[1]

    def plan_inference(self, backend: Backend, task: Task, wanted: Wanted) -> Engine:
        solver = inference_store(self.solver, task) if self.may_use_slots and backend is HOST else self.solver
        require_room(task.graph.num_edges, task.num_labels, task.weight.dtype, solver.active)
        require_factor_room(task.sizes())
        platforms = (runs_on_accelerator(),) if backend is HOST else self.platforms(task)
        plans = backend.prepare(partial(make_plans, platforms=platforms), constant(task), solver)
        return self.replace(solver=solver, plans=plans)

    def maximum(
        self, backend: Backend, task: Task, request: Request, verdict: Count, wanted: Wanted
    ) -> Maximum:
        task = task.replace(components=self.plans[0].components)
        solve = partial(maximise, backend, *constant((task, self.solver, request)), verdict)
        run, solved = on_its_platform(solve, constant(self.plans))
        found = run.certificate
        nodes = None
        edges = None
        factors = []
        spare_epochs = run.spare_steps(request.max_epochs)
        value = backend.differentiable(optimal_value)(task, solved, spare_epochs, found.primal)
        if wanted is not Wanted.VALUE or (backend is HOST and solved.kept is not None):
            nodes, edges, *factors = backend.differentiable(optimum)(task, solved, spare_epochs)[0]
            if solved.kept is not None:
                edges = SlotTables(edges, at_nodes(solved.kept, task.graph.edges.clip(0)), task.num_labels)
        multipliers = Multipliers(solved.multipliers, tuple(own for _, own in solved.factors), solved.counts)
        report = found.primal - found.dual, found.residual, found.unrepaired, run.steps, run.status
        marks = task.components, run.infeasible
        return Maximum(nodes, edges, multipliers, value, True, *report, *marks, tuple(factors))


def _start_on_one_device(
    solver: CliqueSolver, task: Task, placement: Placement, warm: Snapshot | None
) -> Start:
    sizes = task.sizes()._replace(bucketed=placement.backend.bucketed, accelerator=placement.accelerator)
    layout = solver.layout(sizes)
    problem = placement.spread([task.problem(layout)])
    state = None
    if warm is not None:
        state = warm[0] if warm[1] == layout else layout.partition(warm[1].collect(warm[0]))
    state = placement.call(start_learning, problem, solver, state)
    return Start(
        solver, problem, state, lambda state: (state.replace(memory=None), layout), placement.advance
    )


def _cut(snapshot: Snapshot, width: int) -> Snapshot:
    """Give a snapshot's node weights so many features."""
    state, layout = snapshot
    nodes, *others = snapshot[0].weights
    if nodes.shape[1] != width:
        nodes = pad_rows(np.asarray(nodes).swapaxes(0, 1)[:width], width).swapaxes(0, 1)
    return state.replace(weights=(nodes, *others)), layout
