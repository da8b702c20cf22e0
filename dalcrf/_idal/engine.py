"""IDAL as an engine and as a learner, for the entropies that are sums over cliques.

On a mesh, connected components go to devices whole, so that no edge crosses between two of them.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from dalcrf._data.arrays import Count, Labels, Tensor, Weights, as_array, constant, pad_rows
from dalcrf._data.pytree import static
from dalcrf._data.sparse import SparseRows, without_overflow
from dalcrf._idal.base import CliqueSolver, PlainSolver, multipliers_of
from dalcrf._idal.derivative import optimal_value, optimum
from dalcrf._idal.slots import best_store, numbers_held
from dalcrf._idal.start import start_inference, start_learning
from dalcrf._kernels.slots import SlotTables
from dalcrf._method.problem import Problem, State
from dalcrf._method.repair import feasible_point
from dalcrf._planning.blocks import Blocks, Layout, Snapshot, in_blocks, skeleton, uniform, with_offsets
from dalcrf._planning.task import TABLE_COPIES, Task, bucket
from dalcrf._runtime.driver import Run
from dalcrf._runtime.engine import HOST, Backend, Engine, Request, Solution, Wanted
from dalcrf._runtime.placement import Learner, Placement, Start, mesh_advice


class CliqueEngine(Engine, Learner):
    """Solves the relaxation by IDAL, or by a solver of the user's.

    Attributes:
        may_use_slots: Whether the user left the choice between slots and whole tables open.
        skeleton: For an inference, the problem in blocks, without its scores. NumPy makes it if it can.
        layout: Its blocks.
        components: The number of each node's connected component.
        sizes: The total weight of the cliques in each component, each counted by its share of the entropy.
    """

    solver: CliqueSolver
    may_use_slots: bool = static()
    skeleton: Any = None
    layout: Any = static(default=None)
    components: Labels = None
    sizes: Tensor = None

    @property
    def passes(self) -> float:
        return self.solver.passes

    def plan_fit(self, task: Task, placement: Placement, warm: Snapshot | None, copies: int) -> Self:
        solver = self.solver
        devices = placement.devices * placement.processes
        if isinstance(solver, PlainSolver) and devices > 1:
            raise ValueError(
                f"mesh has {devices} devices, and only IDAL shares its sums between them. "
                "Use solver=dalcrf.IDAL(), or leave out mesh."
            )
        if self.may_use_slots and placement.backend is HOST and placement.processes == 1:
            solver = best_store(solver, task, copies, warm)
        task.require_memory(
            numbers_held(task, copies, solver.kept),
            "Use fewer labels, slots or edges (superpixels, for images), or dalcrf.TreeReweighted(), which "
            "keeps no tables." + mesh_advice(),
        )
        return self.replace(solver=solver)

    def start(self, task: Task, placement: Placement, warm: Snapshot | None) -> Start:
        nodes = task.cliques[0]
        types, width, labels = nodes.shape
        if isinstance(self.solver, PlainSolver):
            task = task.with_cliques(features=(without_overflow(group.features) for group in task.cliques))
        elif placement.backend is HOST and isinstance(nodes.features, SparseRows):
            # Unused columns let vocabularies of nearly equal size share a compiled program.
            wider = bucket(width, bits=4)
            task = task.replace(cliques=(nodes.replace(shape=(types, wider, labels)), *task.groups))
            warm = None if warm is None else _with_width(warm, wider)
        place = _on_one_device if placement.mesh is None else _on_mesh
        problem, state, snapshot = place(self.solver, task, placement, warm)
        return Start(
            solver=self.solver,
            problem=problem,
            state=placement.call(start_learning, problem, self.solver, state),
            snapshot=lambda state: _with_width(snapshot(state.replace(memory=None)), width),
            advance=placement.advance,
        )

    def optimum(
        self, task: Task, state: State, snapshot: Snapshot, bounds: Array, spare_epochs: Count
    ) -> tuple[Array, Weights]:
        solved = snapshot.collected()
        return optimal_value(task, solved, spare_epochs, bounds), optimum(task, solved, spare_epochs).weights

    def plan_inference(self, backend: Backend, task: Task, wanted: Wanted) -> Self:
        solver = self.solver
        if self.may_use_slots and backend is HOST:
            solver = best_store(solver, task, TABLE_COPIES, warm=None)
        task.require_memory(
            numbers_held(task, TABLE_COPIES, solver.kept),
            "Pass fewer examples at a time, or use fewer labels or slots, or smaller tables.",
        )
        return backend.prepare(self.replace(solver=solver)._planned, constant(task))

    def _planned(self, backend: Backend, task: Task) -> Self:
        """Find the components, and cut the task into blocks."""
        task = task.by_component()
        layout = self.solver.layout(task, bucketed=backend.bucketed)
        problem = skeleton(task, layout)
        sizes = task.per_component(task.shares(), problem.nodes.weight.size)
        return self.replace(skeleton=problem, layout=layout, components=task.components, sizes=sizes)

    def _solve(self, backend: Backend, task: Task, request: Request) -> Run:
        """Solve each component. The run's state is feasible. It and `infeasible` are in the graph's order."""
        problem = backend.put(with_offsets(self.skeleton, task, self.layout))
        allowed = request.tolerance * task.entropy.strength * self.sizes
        goal = request.goal(*backend.put((allowed, task.floors(len(allowed)))))
        warm = request.multipliers
        if warm is not None:
            warm = warm._replace(groups=tuple(map(Blocks.partition, self.layout.cliques[1:], warm.groups)))
        run = backend.solve(
            problem, self.solver, goal, backend.call(start_inference, problem, self.solver, warm)
        )
        state = jax.tree.map(as_array, backend.call(feasible_point, problem, run.state))
        return run._replace(state=self.layout.collect(state), infeasible=run.at_nodes(self.components))

    def maximum(self, backend: Backend, task: Task, request: Request) -> Solution:
        task = task.replace(components=self.components)
        run = constant(self)._solve(backend, *constant((task, request)))
        state = run.state
        certificate = run.certificate
        spare_epochs = run.spare_steps(request.max_epochs)
        tables: Sequence[Tensor] = ()
        if request.wanted is not Wanted.VALUE or (backend is HOST and state.kept is not None):
            tables = optimum(task, state, spare_epochs).cliques
            if state.kept is not None:
                tables = tables[0], SlotTables(tables[1], task.groups[0].at_ends(state.kept), task.num_labels)
        return Solution(
            value=optimal_value(task, state, spare_epochs, certificate.primal),
            tables=tables,
            components=task.components,
            infeasible=run.infeasible,
            status=run.status,
            multipliers=multipliers_of(state),
            is_bound=True,
            gap=certificate.primal - certificate.dual,
            residual=certificate.residual,
            unrepaired=certificate.unrepaired,
            epochs=run.steps,
        )


_Placed = tuple[Problem, State | None, Callable[[State], Snapshot]]
"""A problem on its devices, any state to start from, and the function that takes a later state's snapshot."""


def _on_one_device(solver: CliqueSolver, task: Task, placement: Placement, warm: Snapshot | None) -> _Placed:
    layout = solver.layout(task, bucketed=placement.backend.bucketed)
    state = None
    if warm is not None:
        state = warm.state if warm.layout == layout else layout.partition(warm.collected())
    return placement.spread([in_blocks(task, layout)]), state, partial(Snapshot, layout=layout)


def _on_mesh(solver: CliqueSolver, task: Task, placement: Placement, warm: Snapshot | None) -> _Placed:
    """Give each device a run of components, of about equal work, padded to the same size."""
    task = placement.alike(task)
    joined = task.by_component().with_weight((task.weight > 0) * 1.0)
    work = joined.per_component((group.entries for group in task.cliques), task.num_nodes)
    owner = (work.cumsum() - work / 2) * placement.devices // (work.sum() + 1)
    masks = [owner[joined.components] == device for device in range(placement.devices)]
    members = [*map(task.rows_within, masks)]
    sizes = placement.largest(np.max([[*map(len, rows)] for rows in members], 0).clip(1))
    shares = [task.part(mask, sizes) for mask in masks]
    layout = solver.layout(shares[0], bucketed=True)
    problems = [in_blocks(share, layout) for share in shares]
    grams = [(problem.gram, problem.raw_gram) for problem in problems]
    gram, raw_gram = placement.add_up(jax.tree.map(lambda *terms: sum(terms), *grams))
    problems = [problem.replace(gram=gram, raw_gram=raw_gram, axis=placement.axis) for problem in problems]

    def cut(array: np.ndarray, wanted: tuple[np.ndarray, int]) -> np.ndarray:
        rows, size = wanted
        return pad_rows(array[rows], size, uniform(array))

    def gathered(stack: np.ndarray, index: int) -> np.ndarray:
        """Undo `cut`. A clique that no device holds is masked, and gets a uniform table."""
        whole = np.full((len(task.cliques[index]), *stack.shape[2:]), uniform(stack[0]))
        for array, rows in zip(stack, members, strict=True):
            whole[rows[index]] = array[: len(rows[index])]
        return whole

    def snapshot(state: State) -> Snapshot:
        states = [layout.collect(placement.fetch(state, device)) for device in range(placement.devices)]
        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *states).replace(weights=states[0].weights)
        in_order = Layout.whole(task)
        return Snapshot(in_order.partition(stacked.map_cliques(gathered, itertools.count())), in_order)

    weights = placement.warm_weights(warm)
    if weights is None or warm is None:
        return placement.spread(problems), None, snapshot
    whole = warm.layout.collect(jax.tree.map(np.asarray, warm.state)).replace(weights=weights)
    # Unless all processes hold tables, and in one store, they start from the weights alone.
    stores = placement.gather(np.array(0 if whole.nodes is None else whole.edges.shape[1]))
    if not 0 < stores.min() == stores.max():
        whole = State(None, None, None, weights)
    states = [layout.partition(whole.map_cliques(cut, zip(rows, sizes, strict=True))) for rows in members]
    return placement.spread(problems), placement.spread(states), snapshot


def _with_width(snapshot: Snapshot, width: int) -> Snapshot:
    """Give a snapshot's node weights so many features."""
    nodes, *others = snapshot.state.weights
    if nodes.shape[1] != width:
        nodes = pad_rows(np.asarray(nodes).swapaxes(0, 1)[:width], width).swapaxes(0, 1)
    return snapshot.with_weights((nodes, *others))
