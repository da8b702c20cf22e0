"""A fit with whole examples on each device of a mesh."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dalcrf._data.arrays import pad_rows
from dalcrf._data.graph import in_even_rows, map_rows, pad
from dalcrf._data.groups import components
from dalcrf._data.shapes import Count, Seed, Tensor
from dalcrf._kernels.compiling import compiled
from dalcrf._method.layout import Layout, Snapshot
from dalcrf._method.problem import Problem, State
from dalcrf._method.task import Task
from dalcrf._solvers import driver
from dalcrf._solvers.solver import BlockSolver, PlainSolver
from dalcrf._solvers.start import rehouse, start_learning

Tree = TypeVar("Tree")


class OnMesh:
    """Connected components go to devices whole, so that no edge crosses between two of them.

    Each process passes its own examples. Every array gets a first axis with one entry per device, the
    weights too, of which all devices hold equal copies.
    """

    def __init__(self, mesh: Mesh) -> None:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, not a {type(mesh).__name__}.")
        self.mesh = Mesh(mesh.devices.ravel(), "examples")
        self.processes = len({device.process_index for device in mesh.devices.flat})
        if self.processes not in (1, jax.process_count()):
            raise ValueError(
                f"mesh spans {self.processes} of {jax.process_count()} processes: use one or all."
            )
        self._start, self.advance = programs(self.mesh, start_learning)
        self.rehouse = programs(self.mesh, rehouse)[0]

    def gather(self, value: Tensor) -> Tensor:
        """Stack every process's value, bit for bit, float64 included."""
        if self.processes == 1:
            return value[None]
        from jax.experimental import multihost_utils

        stacked = multihost_utils.process_allgather(np.frombuffer(value.tobytes(), np.uint8))
        return np.array(stacked).view(value.dtype).reshape(self.processes, *value.shape)

    def place(self, task: Task, solver: BlockSolver, warm: Snapshot | None) -> tuple[Problem, State]:
        """Return the problem and its starting state, spread over the devices."""
        if isinstance(solver, PlainSolver) and self.mesh.size > 1:
            raise ValueError(
                f"mesh has {self.mesh.size} devices, and only IDAL shares its sums between them. "
                "Use solver=dalcrf.IDAL(), or leave out mesh."
            )
        self.sizes, self.members = task.sizes(), _share_out(task, len(self.mesh.local_devices))
        counts = np.array([[len(nodes), len(edges)] for nodes, edges in self.members]).max(0)
        nodes, edges = (int(count) for count in self.gather(counts).max(0))
        task = widen_sparse_rows(task, self)
        self.layout = solver._layout(task.sizes()._replace(nodes=nodes, edges=edges, shared=True))

        problems = [_part(task, *members, nodes, edges).problem(self.layout) for members in self.members]
        grams = ((p.gram, p.raw_gram) for p in problems)
        gram, raw_gram = jax.tree.map(lambda *parts: self.gather(sum(parts)).sum(0), *grams)
        problem = self._spread([p.replace(gram=gram, raw_gram=raw_gram, axis="examples") for p in problems])
        if not self.gather(np.array(warm is not None)).all() or warm is None:
            return problem, self._start(problem, solver, None)

        # Processes may have been stopped at different epochs. Any tables will do, but the weights must agree.
        whole = warm[1].collect(jax.tree.map(np.asarray, warm[0]))
        weights = jax.tree.map(lambda array: self.gather(array)[0], whole.weights)
        stores = self.gather(np.array(0 if whole.nodes is None else whole.edges.shape[1]))
        if stores.min() == 0 or stores.min() < stores.max():
            shares = [State(None, None, None, weights)] * len(self.members)
            return problem, self._start(problem, solver, self._spread(shares))
        shares = [
            State(
                pad_rows(whole.nodes[own_nodes], nodes, 1 / task.num_labels),
                pad_rows(whole.edges[own_edges], edges, 1 / whole.edges.shape[1] ** 2),
                pad_rows(whole.multipliers[own_edges], edges),
                weights,
                kept=None if whole.kept is None else pad_rows(whole.kept[own_nodes], nodes),
            )
            for own_nodes, own_edges in self.members
        ]
        return problem, self._start(problem, solver, self._spread([self.layout.deal(s) for s in shares]))

    def snapshot(self, state: State) -> Snapshot:
        """Collect this process's part of the solver's state on the host."""
        held = [functools.partial(held_by, device) for device in self.mesh.local_devices]
        labels, kept, dtype = state.nodes.shape[2], state.edges.shape[2], state.nodes.dtype
        whole = State(
            np.empty((self.sizes.nodes, labels), dtype),
            np.full((self.sizes.edges, kept, kept), 1 / kept**2, dtype),
            np.zeros((self.sizes.edges, 2, labels), dtype),
            jax.tree.map(held[0], state.weights),
            kept=None if state.kept is None else np.empty((self.sizes.nodes, kept), np.int32),
        )
        for fetch, (nodes, edges) in zip(held, self.members, strict=True):
            own = self.layout.collect(state.map_tables(fetch))
            for name, rows in {"nodes": nodes, "kept": nodes, "edges": edges, "multipliers": edges}.items():
                if (array := getattr(whole, name)) is not None:
                    array[rows] = getattr(own, name)[: len(rows)]
        layout = Layout.whole(self.sizes.nodes, self.sizes.edges)
        return layout.deal(whole), layout

    def _spread(self, shares: list[Tree]) -> Tree:
        sharding = NamedSharding(self.mesh, PartitionSpec("examples"))

        def assemble(*parts: Tensor) -> jax.Array:
            placed = jax.device_put([np.asarray(part)[None] for part in parts], list(self.mesh.local_devices))
            return jax.make_array_from_single_device_arrays(
                (self.mesh.size, *np.shape(parts[0])), sharding, placed
            )

        return jax.tree.map(assemble, *shares)


def outside_any_mesh() -> AbstractContextManager[object]:
    """Set aside the mesh of `jax.set_mesh`, since a fit on the host places its own arrays."""
    return jax.set_mesh(Mesh(np.empty((), object), ()))  # JAX takes None for this only from 0.10.


@functools.cache
def programs(
    mesh: Mesh, first_state: Callable[..., State]
) -> tuple[Callable[..., State], Callable[..., driver.Run]]:
    """Return `first_state` and `advance`, run on every device of the mesh."""
    split, shared = PartitionSpec("examples"), PartitionSpec()
    runs = driver.Run._make([split] + [shared] * (len(driver.Run._fields) - 1))
    on_mesh = functools.partial(jax.shard_map, mesh=mesh, check_vma=False)

    def own(tree: Tree) -> Tree:
        return jax.tree.map(lambda array: array[0], tree)

    def stacked(tree: Tree) -> Tree:
        return jax.tree.map(lambda array: array[None], tree)

    def start(problem: Problem, solver: BlockSolver, warm: State | None) -> State:
        return stacked(first_state(own(problem), solver, own(warm)))

    def advance(
        problem: Problem, solver: BlockSolver, goal: driver.Goal, seed: Seed, run: driver.Run, *steps: Count
    ) -> driver.Run:
        run = driver.advance(own(problem), solver, goal, seed, run._replace(state=own(run.state)), *steps)
        return run._replace(state=stacked(run.state))

    specs = split, shared, shared, shared, runs, shared, shared
    return (
        compiled(on_mesh(start, in_specs=(split, shared, split), out_specs=split)),
        compiled(on_mesh(advance, in_specs=specs, out_specs=runs), blockwise=True, donate=(4,)),
    )


def _share_out(task: Task, devices: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Give each device a run of components with about the same work. Return its nodes and its live edges."""
    live = np.flatnonzero(task.edge_weight() > 0)
    first = task.graph.edges[live, 0]
    count = task.graph.num_nodes
    component = components(task.graph.edges, task.edge_weight() > 0, count)
    work = np.bincount(component, minlength=count) + task.num_labels * np.bincount(
        component[first], minlength=count
    )
    device = ((np.cumsum(work) - work / 2) * devices // max(work.sum(), 1))[component]
    return [(np.flatnonzero(device == index), live[device[first] == index]) for index in range(devices)]


def _part(task: Task, own_nodes: np.ndarray, own_edges: np.ndarray, nodes: int, edges: int) -> Task:
    """Cut out one device's share, padded to the size of the largest."""
    graph = map_rows(task.graph, lambda rows: rows[own_nodes], lambda rows: rows[own_edges])
    graph = graph.replace(edges=np.searchsorted(own_nodes, graph.edges).astype(np.int32))
    return task.replace(
        graph=pad(graph, nodes=nodes, edges=edges),
        labels=pad_rows(task.labels[own_nodes], nodes, -1),
        weight=pad_rows(task.weight[own_nodes], nodes),
    )


def widen_sparse_rows(task: Task, placement: OnMesh) -> Task:
    """Pad sparse rows to the longest in any process, since all must run one program."""
    graph = in_even_rows(task.graph)
    for name in ("node_features", "edge_features"):
        if hasattr(features := getattr(graph, name), "widened"):
            longest = int(placement.gather(np.array(features.values.shape[1])).max())
            graph = graph.replace(**{name: features.widened(longest)})
    return task.replace(graph=graph)


def held_by(device: jax.Device, array: jax.Array) -> np.ndarray:
    """Fetch one device's part of an array."""
    return next(np.asarray(shard.data)[0] for shard in array.addressable_shards if shard.device == device)
