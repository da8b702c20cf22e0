"""Where a fit runs, on one device or with whole examples on each of a mesh, and what it asks of a learner."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dalcrf._data.arrays import Count, Tensor, Tree, Weights
from dalcrf._data.environment import for_caller
from dalcrf._data.pytree import Pytree
from dalcrf._data.sparse import Rows, SparseRows, without_overflow
from dalcrf._kernels.platforms import compiled
from dalcrf._planning.blocks import Snapshot
from dalcrf._planning.task import Task
from dalcrf._runtime.driver import AnySolver, Run, advance, compiled_advance
from dalcrf._runtime.engine import Backend

_AXIS = "examples"
_SPLIT = PartitionSpec(_AXIS)
_SHARED = PartitionSpec()


class Placement:
    """Puts a fit on its devices, runs it there, and fetches it back.

    On a mesh, each process passes its own examples. Every array gets a first axis with one entry per device,
    the weights too, of which all devices hold equal copies.

    Attributes:
        axis: The name of the mesh's axis, or None on one device.
        devices: How many this process has.
        processes: How many take part.
    """

    mesh: Mesh | None = None
    axis: str | None = None
    devices = 1
    processes = 1

    def __init__(self, backend: Backend, mesh: Mesh | None = None) -> None:
        self.backend = backend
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

    def add_up(self, summands: Tree) -> Tree:
        """Sum over the processes."""
        if self.processes == 1:
            return summands
        return jax.tree.map(lambda summand: self.gather(np.array(summand)).sum(0), summands)

    def largest(self, numbers: Tensor) -> Any:
        """Take the largest of each integer over the processes, which must all run one program."""
        return self.gather(np.array(numbers, np.int32)).max(0).tolist()

    def alike(self, task: Task) -> Task:
        """On a mesh, pad sparse rows to the longest in any process."""

        def widened(features: Rows) -> Rows:
            if not isinstance(features, SparseRows):
                return features
            features = without_overflow(features)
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

        def assemble(*arrays: Tensor) -> jax.Array:
            placed = jax.device_put([np.asarray(array)[None] for array in arrays], list(mesh.local_devices))
            shape = mesh.size, *np.shape(arrays[0])
            return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, _SPLIT), placed)

        return jax.tree.map(assemble, *shares)

    def fetch(self, tree: Tree, index: int = 0) -> Tree:
        """Undo `spread` for one of this process's devices."""
        if self.mesh is None:
            return tree
        return jax.tree.map(lambda array: np.asarray(array.addressable_data(index))[0], tree)

    def call(self, function: Callable[..., Tree], problem: Any, solver: AnySolver, state: Any) -> Tree:
        """Make a solver's state on each device."""
        if self.mesh is None:
            return self.backend.call(function, problem, solver, state)
        return _on_mesh(self.mesh, function, (_SPLIT, _SHARED, _SPLIT), _SPLIT)(problem, solver, state)

    def advance(self, *arguments: Any) -> Run:
        """Run `driver.advance` from the host."""
        if self.mesh is None:
            return compiled_advance(*arguments)
        run = Run._make([_SHARED] * len(Run._fields))._replace(state=_SPLIT)
        inputs = _SPLIT, _SHARED, _SHARED, run, _SHARED, _SHARED
        return _on_mesh(self.mesh, advance, inputs, run, blockwise=True, donate=(3,))(*arguments)


def mesh_advice() -> str:
    """Return what to add to the advice on a fit that is too large for one host."""
    return for_caller(" Or spread the examples over several hosts with mesh=.", estimator="")


def outside_any_mesh() -> AbstractContextManager[object]:
    """Set aside the mesh of `jax.set_mesh`, since a fit on the host places its own arrays."""
    return jax.set_mesh(Mesh(np.empty((), object), ()))  # JAX takes None for this only from 0.10.


@functools.cache
def _on_mesh(
    mesh: Mesh, function: Callable[..., Tree], inputs: tuple, outputs: Any, **options: Any
) -> Callable[..., Tree]:
    """Compile a function for each device. It sees the arrays that are `_SPLIT` without their first axis."""

    def indexed(specs: Any, trees: Any, index: int | None) -> Any:
        def one(spec: PartitionSpec, tree: Any) -> Any:
            return jax.tree.map(lambda array: array[index], tree) if spec == _SPLIT else tree

        return jax.tree.map(one, specs, trees)

    @functools.wraps(function)
    def on_device(*arguments: object) -> Tree:
        return indexed(outputs, function(*indexed(inputs, arguments, 0)), None)

    return compiled(
        jax.shard_map(on_device, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False), **options
    )


class Start(NamedTuple):
    """A fit that is ready for the driver.

    Attributes:
        snapshot: Gives what a result or a checkpoint keeps of one of the solver's states.
        advance: Runs `driver.advance` from the host, or the same steps in NumPy.
    """

    solver: AnySolver
    problem: Any
    state: Any
    snapshot: Callable[[Any], Snapshot]
    advance: Callable[..., Run]


class Learner(Pytree):
    """Starts a fit, and differentiates its optimum."""

    whitens = True  # Whether dense features are rotated before it starts.

    @property
    def passes(self) -> float:
        """The epochs in one step."""
        return 1

    def plan_fit(self, task: Task, placement: Placement, warm: Snapshot | None, copies: int) -> Self:
        """Prepare a fit that holds so many `copies` of its state, as `Engine.plan_inference` does."""
        raise NotImplementedError

    def start(self, task: Task, placement: Placement, warm: Snapshot | None) -> Start:
        """Put a whitened task and its first state on the devices."""
        raise NotImplementedError

    def optimum(
        self, task: Task, state: Any, snapshot: Snapshot, bounds: Array, spare_epochs: Count
    ) -> tuple[Array, Weights]:
        """Give a traced fit's bounds, and its snapshot's weights, the derivatives of the exact optimum.

        The derivatives may take the `spare_epochs` to come closer to the optimum.
        """
        raise NotImplementedError
