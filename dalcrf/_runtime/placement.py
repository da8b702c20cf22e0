"""Where a fit runs: on one device, or with whole examples on each device of a mesh."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dalcrf._data.notices import for_caller
from dalcrf._data.shapes import Count, Tensor, Weights
from dalcrf._data.sparse import Rows, SparseRows, without_overflow
from dalcrf._kernels.platforms import compiled, runs_on_accelerator
from dalcrf._planning.blocks import Snapshot
from dalcrf._planning.task import Task
from dalcrf._runtime import driver
from dalcrf._runtime.backends import Backend
from dalcrf._runtime.solver import AnySolver

Tree = TypeVar("Tree")
_AXIS = "examples"
_SPLIT, _SHARED = PartitionSpec(_AXIS), PartitionSpec()


class Placement:
    """Puts a fit on its devices, runs it there, and fetches it back.

    On a mesh, each process passes its own examples. Every array gets a first axis with one entry per device,
    the weights too, of which all devices hold equal copies.

    Attributes:
        accelerator: Whether to shape the fit for a GPU or TPU.
        axis: The name of the mesh's axis, or None on one device.
        devices: How many this process has.
        processes: How many take part.
    """

    def __init__(
        self, backend: Backend, mesh: Mesh | None = None, *, accelerator: bool | None = None
    ) -> None:
        self.accelerator = runs_on_accelerator() if accelerator is None else accelerator
        self.backend = backend
        self.mesh = mesh
        self.axis = None
        self.devices = 1
        self.processes = 1
        if mesh is None:
            return
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, not a {type(mesh).__name__}.")
        self.mesh = Mesh(mesh.devices.ravel(), _AXIS)
        self.axis = _AXIS
        self.devices = len(mesh.local_devices)
        self.processes = len({device.process_index for device in mesh.devices.flat})
        if self.processes not in (1, jax.process_count()):
            raise ValueError(
                f"mesh spans {self.processes} of {jax.process_count()} processes: use one or all."
            )

    def gather(self, value: Tensor) -> Tensor:
        """Stack every process's value, bit for bit, float64 included."""
        if self.processes == 1:
            return value[None]
        from jax.experimental import multihost_utils

        stacked = multihost_utils.process_allgather(np.frombuffer(value.tobytes(), np.uint8))
        return np.array(stacked).view(value.dtype).reshape(self.processes, *value.shape)

    def add_up(self, partial: Tree) -> Tree:
        """Sum over the processes."""
        if self.processes == 1:
            return partial
        return jax.tree.map(lambda part: self.gather(np.array(part)).sum(0), partial)

    def largest(self, numbers: Tensor) -> Any:
        """Take the largest of each integer over the processes, which must all run one program."""
        return self.gather(np.array(numbers, np.int32)).max(0).tolist()

    def alike(self, task: Task) -> Task:
        """On a mesh, pad sparse rows to the longest in any process."""

        def widened(features: Rows) -> Rows:
            if not isinstance(features := without_overflow(features), SparseRows):
                return features
            return features.widened(self.largest(features.values.shape[1]))

        if self.mesh is None:
            return task
        return task.with_cliques(features=(widened(group.features) for group in task.cliques))

    def warm_weights(self, warm: Snapshot | None) -> Weights | None:
        """Return the first process's weights if all have some: they may have stopped at different epochs."""
        if not self.gather(np.array(warm is not None)).all() or warm is None:
            return None
        weights = warm.state.weights
        return weights if self.mesh is None else jax.tree.map(lambda w: self.gather(np.array(w))[0], weights)

    def spread(self, shares: list[Tree]) -> Tree:
        """Put one share on each of this process's devices."""
        if (mesh := self.mesh) is None:
            return self.backend.put(shares[0])

        def assemble(*parts: Tensor) -> jax.Array:
            placed = jax.device_put([np.asarray(part)[None] for part in parts], list(mesh.local_devices))
            shape = mesh.size, *np.shape(parts[0])
            return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, _SPLIT), placed)

        return jax.tree.map(assemble, *shares)

    def fetch(self, tree: Tree, index: int = 0) -> Tree:
        """Undo `spread` for one of this process's devices."""
        if self.mesh is None:
            return tree
        device = self.mesh.local_devices[index]

        def held(array: jax.Array) -> np.ndarray:
            return next(np.asarray(s.data)[0] for s in array.addressable_shards if s.device == device)

        return jax.tree.map(held, tree)

    def call(self, function: Callable[..., Tree], problem: Any, solver: AnySolver, state: Any) -> Tree:
        """Make a solver's state on each device."""
        if self.mesh is None:
            return self.backend.call(function, problem, solver, state)
        return _state_program(self.mesh, function)(problem, solver, state)

    def advance(self, *arguments: Any) -> driver.Run:
        """Run `driver.advance` from the host."""
        return (driver.compiled_advance if self.mesh is None else _advance_program(self.mesh))(*arguments)


def mesh_advice() -> str:
    """Return what to add to the advice on a fit that is too large for one host."""
    return for_caller(" Or spread the examples over several hosts with mesh=.", estimator="")


def outside_any_mesh() -> AbstractContextManager[object]:
    """Set aside the mesh of `jax.set_mesh`, since a fit on the host places its own arrays."""
    return jax.set_mesh(Mesh(np.empty((), object), ()))  # JAX takes None for this only from 0.10.


@functools.cache
def _state_program(mesh: Mesh, function: Callable[..., Tree]) -> Callable[..., Tree]:
    def start(problem: Any, solver: AnySolver, state: Any) -> Tree:
        return _stacked(function(_own(problem), solver, _own(state)))

    specs = _SPLIT, _SHARED, _SPLIT
    return compiled(jax.shard_map(start, mesh=mesh, in_specs=specs, out_specs=_SPLIT, check_vma=False))


@functools.cache
def _advance_program(mesh: Mesh) -> Callable[..., driver.Run]:
    def advance(
        problem: Any, solver: AnySolver, goal: driver.Goal, run: driver.Run, *steps: Count
    ) -> driver.Run:
        run = driver.advance(_own(problem), solver, goal, run._replace(state=_own(run.state)), *steps)
        return run._replace(state=_stacked(run.state))

    runs = driver.Run._make([_SPLIT] + [_SHARED] * (len(driver.Run._fields) - 1))
    specs = _SPLIT, _SHARED, _SHARED, runs, _SHARED, _SHARED
    on_mesh = jax.shard_map(advance, mesh=mesh, in_specs=specs, out_specs=runs, check_vma=False)
    return compiled(on_mesh, blockwise=True, donate=(3,))


def _own(tree: Tree) -> Tree:
    return jax.tree.map(lambda array: array[0], tree)


def _stacked(tree: Tree) -> Tree:
    return jax.tree.map(lambda array: array[None], tree)
