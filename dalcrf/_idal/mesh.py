"""IDAL on a mesh. Connected components go to devices whole, so that no edge crosses between two of them."""

import itertools
from collections.abc import Callable

import jax
import numpy as np

from dalcrf._data.shapes import Mask, pad_rows
from dalcrf._idal.base import CliqueSolver
from dalcrf._method.problem import Problem, State
from dalcrf._planning.blocks import Layout, Snapshot, in_blocks, uniform
from dalcrf._planning.task import Task
from dalcrf._runtime.placement import Placement

Placed = tuple[Problem, State | None, Callable[[State], Snapshot]]
"""A problem on its devices, any state to start from, and the function that takes a later state's snapshot."""


def start_on_mesh(solver: CliqueSolver, task: Task, placement: Placement, warm: Snapshot | None) -> Placed:
    """Spread the problem and its first state over the devices."""
    task = placement.alike(task)
    masks = _masks(task, placement.devices)
    members = [task.rows_within(mask) for mask in masks]
    sizes = placement.largest(np.max([[*map(len, rows)] for rows in members], 0).clip(1))
    parts = [task.part(mask, sizes) for mask in masks]
    layout = solver.layout(parts[0], bucketed=True, accelerator=placement.accelerator)
    problems = [in_blocks(part, layout) for part in parts]
    grams = [(problem.gram, problem.raw_gram) for problem in problems]
    gram, raw_gram = placement.add_up(jax.tree.map(lambda *parts: sum(parts), *grams))
    problems = [problem.replace(gram=gram, raw_gram=raw_gram, axis=placement.axis) for problem in problems]

    def share(whole: State, rows: list[np.ndarray]) -> State:
        def cut(array: np.ndarray, side: int) -> np.ndarray:
            return pad_rows(array[rows[side]], sizes[side], uniform(array))

        return layout.partition(whole.map_cliques(cut, itertools.count()))

    def snapshot(state: State) -> Snapshot:
        shares = [layout.collect(placement.fetch(state, device)) for device in range(placement.devices)]

        def gathered(stack: np.ndarray, side: int) -> np.ndarray:
            """A clique that no device holds is masked, and gets a uniform table."""
            whole = np.full((len(task.cliques[side]), *stack.shape[2:]), uniform(stack[0]))
            for array, rows in zip(stack, members, strict=True):
                whole[rows[side]] = array[: len(rows[side])]
            return whole

        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *shares).replace(weights=shares[0].weights)
        in_order = Layout.whole(task)
        return Snapshot(in_order.partition(stacked.map_cliques(gathered, itertools.count())), in_order)

    state = None
    if (weights := placement.warm_weights(warm)) is not None and warm is not None:
        whole = warm.layout.collect(jax.tree.map(np.asarray, warm.state)).replace(weights=weights)
        # Unless all processes hold tables, and in one store, they start from the weights alone.
        stores = placement.gather(np.array(0 if whole.nodes is None else whole.edges.shape[1]))
        if not 0 < stores.min() == stores.max():
            whole = Snapshot.of_weights(task, weights).state
        state = placement.spread([share(whole, rows) for rows in members])
    return placement.spread(problems), state, snapshot


def _masks(task: Task, devices: int) -> list[Mask]:
    """Give each device the nodes of a run of components, of about equal work."""
    task = task.by_component()
    work = task.with_weight((task.weight > 0) * 1.0).per_component(
        (group.entries for group in task.cliques), task.num_nodes
    )
    device = (np.cumsum(work) - work / 2) * devices // (work.sum() + 1)
    return [device[task.components] == index for index in range(devices)]
