"""Where a fit under `TreeReweighted` runs: in NumPy, on one device, or on a mesh."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from threadpoolctl import ThreadpoolController

from dalcrf._data.arrays import as_array
from dalcrf._method.layout import Layout, Snapshot
from dalcrf._method.problem import State
from dalcrf._method.task import Task
from dalcrf._runtime.mesh import OnMesh, held_by, programs, widen_sparse_rows
from dalcrf._runtime.placement import OneDevice
from dalcrf._solvers import driver
from dalcrf._solvers.trees.packing import Packing, pack
from dalcrf._solvers.trees.problem import TreeProblem, tree_problem
from dalcrf._solvers.trees.sdca import TreeSDCA, start

# NumPy is chosen while what it loses in an epoch is below this share of the time that XLA takes to compile.
_SPARE_SECONDS = 0.08
_PER_POSITION, _PER_CHUNK, _PER_PAIR, _PER_SCORE = 1e-5, 2.5e-4, 2e-8, 4e-8
_THREADED_PRODUCT = 30_000_000  # On fewer multiplications than this, BLAS's threads only spin.

_thread_pools = functools.cache(ThreadpoolController)


class TreesOnOneDevice(OneDevice):
    """The default. It also works under `jit` and `vmap`."""

    def place(self, task: Task, solver: TreeSDCA, warm: Snapshot | None) -> tuple[TreeProblem, State]:  # type: ignore[override]
        packing, weights = solver.packing or pack(task, solver.blocks), warm and warm[0].weights
        self.layout, problem = Layout.whole(*task.sizes()[:2]), tree_problem(task, packing)
        if self.backend.xp is np and _sooner_in_numpy(packing, task.num_labels):
            problem = problem.in_numpy()
            small = problem.blocks[0].nodes.matrix.size * task.num_labels < _THREADED_PRODUCT  # type: ignore[index, union-attr]
            self.advance = functools.partial(_advance_in_numpy, 1 if small else None)  # type: ignore[assignment]
            return problem, start(problem, solver, jax.tree.map(as_array, weights))
        problem = self.backend.put(problem)
        return problem, self.backend.call(start, problem, solver, weights)

    def snapshot(self, state: State) -> Snapshot:
        return State(None, None, None, state.weights), self.layout


class TreesOnMesh(OnMesh):
    """Each device has as many blocks, and a step moves one block of each."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh)
        self._start, self.advance = programs(self.mesh, start)

    def place(self, task: Task, solver: TreeSDCA, warm: Snapshot | None) -> tuple[TreeProblem, State]:  # type: ignore[override]
        devices, task = len(self.mesh.local_devices), widen_sparse_rows(task, self)
        self.layout = Layout.whole(*task.sizes()[:2])
        whole = tree_problem(
            task, pack(task, solver.blocks, devices, lambda numbers: self.gather(numbers).max(0))
        )
        sums = {name: getattr(whole, name) for name in ("gram", "raw_gram", "edge_weight")}
        whole = whole.replace(
            axis="examples", **jax.tree.map(lambda part: self.gather(np.array(part)).sum(0), sums)
        )
        shares = [
            jax.tree.map(lambda array, at=at: array[at::devices], whole.blocks) for at in range(devices)
        ]
        problem, weights = self._spread([whole.replace(blocks=own) for own in shares]), None
        if self.gather(np.array(warm is not None)).all() and warm is not None:
            # Processes may have been stopped at different epochs, and the weights must agree.
            weights = self._spread(
                [jax.tree.map(lambda array: self.gather(np.asarray(array))[0], warm[0].weights)] * devices
            )
        return problem, self._start(problem, solver, weights)

    def snapshot(self, state: State) -> Snapshot:
        weights = jax.tree.map(lambda array: held_by(self.mesh.local_devices[0], array), state.weights)
        return State(None, None, None, weights), self.layout


def _advance_in_numpy(threads: int | None, *arguments: Any) -> driver.Run:
    with _thread_pools().limit(limits=threads, user_api="blas"):
        return driver.advance_in_numpy(*arguments)


def _sooner_in_numpy(packing: Packing, labels: int) -> bool:
    """Say whether NumPy would finish before XLA. On chains with one table it is also the faster per node."""
    plan = packing.schedule
    if plan is None or not plan.forest or jax.default_backend() != "cpu":
        return False
    if plan.lanes and packing.alike:
        return plan.chunks.sum() * _PER_POSITION < _SPARE_SECONDS + packing.nodes.size * labels * _PER_SCORE
    return plan.chunks.sum() * _PER_CHUNK + plan.edge.size * labels**2 * _PER_PAIR < _SPARE_SECONDS
