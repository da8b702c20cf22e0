"""IDAL on a mesh. Connected components go to devices whole, so that no edge crosses between two of them."""

import jax
import numpy as np

from dalcrf._data.arrays import pad_rows
from dalcrf._data.graph import map_rows, pad
from dalcrf._data.segments import components
from dalcrf._idal.cliques import CliqueSolver
from dalcrf._idal.start import start_learning
from dalcrf._method.layout import Layout, Snapshot
from dalcrf._method.problem import State
from dalcrf._method.task import Task
from dalcrf._runtime.engine import Start
from dalcrf._runtime.placement import Placement


def start_on_mesh(solver: CliqueSolver, task: Task, placement: Placement, warm: Snapshot | None) -> Start:
    """Spread the problem and its first state over the devices."""
    members, task = _share_out(task, placement.devices), placement.alike(task)
    counts = np.array([[len(nodes), len(edges)] for nodes, edges in members]).max(0)
    (nodes, edges), sizes = placement.largest(counts).tolist(), task.sizes()
    layout = solver.layout(sizes._replace(nodes=nodes, edges=edges, shared=True))
    problems = [_part(task, *own, nodes, edges).problem(layout) for own in members]
    grams = jax.tree.map(lambda *parts: sum(parts), *((p.gram, p.raw_gram) for p in problems))
    gram, raw_gram = placement.add_up(grams)
    problem = placement.spread(
        [p.replace(gram=gram, raw_gram=raw_gram, axis=placement.axis) for p in problems]
    )

    def share(whole: State, own_nodes: np.ndarray, own_edges: np.ndarray) -> State:
        state = whole.replace(
            nodes=pad_rows(whole.nodes[own_nodes], nodes, 1 / task.num_labels),
            edges=pad_rows(whole.edges[own_edges], edges, 1 / whole.edges.shape[1] ** 2),
            multipliers=pad_rows(whole.multipliers[own_edges], edges),
            kept=None if whole.kept is None else pad_rows(whole.kept[own_nodes], nodes),
        )
        return layout.partition(state)

    def snapshot(state: State) -> Snapshot:
        labels, kept, dtype = state.nodes.shape[2], state.edges.shape[2], state.nodes.dtype
        whole = State(
            np.empty((sizes.nodes, labels), dtype),
            np.full((sizes.edges, kept, kept), 1 / kept**2, dtype),
            np.zeros((sizes.edges, 2, labels), dtype),
            placement.fetch(state.weights),
            kept=None if state.kept is None else np.empty((sizes.nodes, kept), np.int32),
        )
        for device, (nodes, edges) in enumerate(members):
            own = layout.collect(placement.fetch(state.replace(memory=None), device))
            for name, rows in {"nodes": nodes, "kept": nodes, "edges": edges, "multipliers": edges}.items():
                if (array := getattr(whole, name)) is not None:
                    array[rows] = getattr(own, name)[: len(rows)]
        in_order = Layout.whole(sizes.nodes, sizes.edges)
        return in_order.partition(whole), in_order

    state = None
    if (weights := placement.warm_weights(warm)) is not None and warm is not None:
        whole = warm[1].collect(jax.tree.map(np.asarray, warm[0])).replace(weights=weights)
        stores = placement.gather(np.array(0 if whole.nodes is None else whole.edges.shape[1]))
        alike = 0 < stores.min() == stores.max()
        state = placement.spread(
            [share(whole, *own) if alike else State(None, None, None, weights) for own in members]
        )
    state = placement.call(start_learning, problem, solver, state)
    return Start(solver, problem, state, snapshot, placement.advance)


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
