"""IDAL on a mesh. Connected components go to devices whole, so that no edge crosses between two of them."""

import math
from collections.abc import Iterable

import jax
import numpy as np

from dalcrf._data.arrays import pad_rows
from dalcrf._data.factors import Learned
from dalcrf._data.graph import map_rows, pad
from dalcrf._idal.cliques import CliqueSolver
from dalcrf._idal.start import start_learning
from dalcrf._method.layout import Snapshot
from dalcrf._method.problem import State
from dalcrf._method.task import Task
from dalcrf._runtime.engine import Start
from dalcrf._runtime.placement import Placement


def start_on_mesh(solver: CliqueSolver, task: Task, placement: Placement, warm: Snapshot | None) -> Start:
    """Spread the problem and its first state over the devices."""
    members = _members(task, placement.devices)
    task = placement.alike(task)
    counts = placement.largest(np.array([[*map(len, own)] for own in members]).max(0)).tolist()
    sizes = task.sizes()
    labels = task.num_labels
    factors = tuple((count, table) for count, (_, table) in zip(counts[2:], sizes.factors, strict=True))
    part_sizes = sizes._replace(nodes=counts[0], edges=counts[1], factors=factors)
    layout = solver.layout(part_sizes._replace(bucketed=True, accelerator=placement.accelerator))
    problems = [_part(task, own, counts).problem(layout) for own in members]
    grams = jax.tree.map(lambda *parts: sum(parts), *((p.gram, p.raw_gram) for p in problems))
    gram, raw_gram = placement.add_up(grams)
    problem = placement.spread(
        [p.replace(gram=gram, raw_gram=raw_gram, axis=placement.axis) for p in problems]
    )

    def part(whole: State, own: list[np.ndarray]) -> State:
        state = whole.replace(
            nodes=pad_rows(whole.nodes[own[0]], counts[0], 1 / labels),
            kept=None if whole.kept is None else pad_rows(whole.kept[own[0]], counts[0]),
        ).with_groups(
            (
                pad_rows(tables[rows], count, 1 / math.prod(tables.shape[1:])),
                pad_rows(multipliers[rows], count),
            )
            for (tables, multipliers), rows, count in zip(whole.groups, own[1:], counts[1:], strict=True)
        )
        return layout.partition(state)

    def snapshot(state: State) -> Snapshot:
        parts = [
            layout.collect(placement.fetch(state.replace(memory=None), at)) for at in range(len(members))
        ]
        in_order = sizes.whole()

        def joined(side: int, arrays: Iterable[np.ndarray], *, uniform: bool = False) -> np.ndarray:
            rows = [own[side] for own in members]
            values = np.concatenate([array[: len(own)] for array, own in zip(arrays, rows, strict=True)])
            shape = values.shape[1:]
            whole = np.full((in_order.cliques[side], *shape), uniform / math.prod(shape), values.dtype)
            whole[np.concatenate(rows)] = values
            return whole

        groups = enumerate(zip(*(own.groups for own in parts), strict=True), 1)
        whole = (
            parts[0]
            .replace(
                nodes=joined(0, (own.nodes for own in parts)),
                kept=None if state.kept is None else joined(0, (np.asarray(own.kept) for own in parts)),
            )
            .with_groups(
                (joined(side, (t for t, _ in own), uniform=True), joined(side, (m for _, m in own)))
                for side, own in groups
            )
        )
        return in_order.partition(whole), in_order

    state = None
    if (weights := placement.warm_weights(warm)) is not None and warm is not None:
        whole = warm[1].collect(jax.tree.map(np.asarray, warm[0])).replace(weights=weights)
        stores = placement.gather(np.array(0 if whole.nodes is None else whole.edges.shape[1]))
        alike = 0 < stores.min() == stores.max()
        state = placement.spread(
            [part(whole, own) if alike else State(None, None, None, weights) for own in members]
        )
    state = placement.call(start_learning, problem, solver, state)
    return Start(solver, problem, state, snapshot, placement.advance)


def _members(task: Task, devices: int) -> list[list[np.ndarray]]:
    """Give each device a run of components of about equal work: its nodes, and each group's live rows."""
    component = task.by_component().components
    groups = task.groups()
    assert component is not None
    rows = [np.arange(len(component)), *(np.flatnonzero(group.weight) for group in groups)]
    owners = [
        component,
        *(component[group.nodes[own, 0]] for group, own in zip(groups, rows[1:], strict=True)),
    ]
    tables = (math.prod(shape[3:]) for shape in task.weight_shapes())
    work = sum(
        size * np.bincount(own, minlength=len(component)) for size, own in zip(tables, owners, strict=True)
    )
    device = (np.cumsum(work) - work / 2) * devices // max(int(np.sum(work)), 1)
    return [
        [own[device[at] == index] for own, at in zip(rows, owners, strict=True)] for index in range(devices)
    ]


def _part(task: Task, members: list[np.ndarray], counts: list[int]) -> Task:
    """Cut out one device's part, padded to the size of the largest."""
    nodes, edges, *factors = members
    graph = map_rows(task.graph, lambda rows: rows[nodes], lambda rows: rows[edges])
    graph = graph.replace(
        edges=np.searchsorted(nodes, graph.edges).astype(np.int32),
        factors=tuple(
            Learned(np.searchsorted(nodes, group.nodes[rows]), group.features[rows])
            for group, rows in zip(graph.factors, factors, strict=True)
        ),
    )
    return task.replace(
        graph=pad(graph, nodes=counts[0], edges=counts[1], factors=counts[2:]),
        labels=pad_rows(task.labels[nodes], counts[0], -1),
        weight=pad_rows(task.weight[nodes], counts[0]),
    )
