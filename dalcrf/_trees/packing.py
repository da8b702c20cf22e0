"""Partitioning whole connected components into blocks of one size."""

import heapq
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from dalcrf._data.arrays import namespace, pad_rows, possibly
from dalcrf._data.graph import edge_weight, edges_are_alike
from dalcrf._data.memory import require_memory
from dalcrf._data.pytree import Pytree, static
from dalcrf._data.segments import components
from dalcrf._data.shapes import Tensor
from dalcrf._kernels.blocks import buckets
from dalcrf._messages.timetable import Scope, Timetable, by_levels
from dalcrf._method.task import Task
from dalcrf._trees.passing import quicker_than_compiling
from dalcrf._trees.schedule import Schedule, in_lanes, schedule

_BLOCKS = 64  # More would save epochs, but cost more time than that.
_FEWEST_BLOCKS, _WORTH_A_STEP = 8, 400  # On forests, a step on fewer nodes is mostly NumPy's overhead.
_CACHED_SCORES = 120_000  # More blocks are cut so that each has at most this many node scores.
_TABLES = 6  # The copies of its tables that a step on a block may hold.

Plan = TypeVar("Plan", Schedule, Timetable)

Agree = Callable[[np.ndarray], np.ndarray]
"""Takes the largest of each number over the processes, which must all run one program."""


class Packing(Pytree):
    """Which cliques each block holds. An index past the last clique is padding.

    Attributes:
        nodes: [blocks, nodes].
        edges: [blocks, edges].
        ends: [blocks, edges, 2], each edge's nodes within its block, or -1.
        alike: Whether all edges have the same features and type, and so share one table.
        schedule: If the graph is a forest, each block's, stacked.
        timetable: Likewise if it is not, unless it depends on traced values.
    """

    nodes: Tensor
    edges: Tensor
    ends: Tensor
    alike: bool = static()
    schedule: Schedule | None = None
    timetable: Timetable | None = None


def pack(
    task: Task,
    blocks: int | None,
    devices: int = 1,
    agree: Agree = lambda numbers: numbers,
    shared: bool = False,
) -> Packing:
    """Give each of this process's devices the same number of blocks, in turn. Traced edges make one block.

    If programs are `shared`, small graphs with loops are padded to a few shapes.
    """
    packing = _packed(task, blocks, devices, agree, shared)
    labels = task.num_labels
    count, edges = packing.edges.shape
    if packing.schedule is None or not packing.alike:
        require_memory(
            task.weight.dtype.itemsize * edges * labels * (_TABLES * labels * devices + 4 * count),
            f"Learning {labels:,} labels on examples that need blocks of {edges:,} edges",
            "Use fewer labels, or cut the examples into smaller ones.",
        )
    return packing


def _packed(task: Task, blocks: int | None, devices: int, agree: Agree, shared: bool) -> Packing:
    graph = task.graph
    count = task.graph.num_nodes
    if namespace(graph.edges) is not np:
        ends = namespace(graph.edges).concatenate([graph.edges, np.full((1, 2), -1, np.int32)])
        return Packing(
            nodes=np.arange(max(count, 1))[None],
            edges=np.arange(len(ends))[None],
            ends=ends[None],
            alike=edges_are_alike(graph, np.arange(graph.num_edges)),
        )
    present = possibly(task.weight > 0)
    nodes = np.flatnonzero(present)
    edges = np.flatnonzero(edge_weight(graph.edges, present.astype(np.float32)))
    ends = np.searchsorted(nodes, graph.edges[edges])
    component = components(ends, np.ones(len(ends), bool), len(nodes))
    sizes = np.bincount(component)
    work = sizes + np.bincount(component[ends[:, 0]], minlength=len(sizes))
    forest = len(edges) == len(nodes) - len(sizes)
    chains = forest and len(edges) > 0 and bool((ends[:, 1] == ends[:, 0] + 1).all())
    alike = edges_are_alike(graph, edges)
    forest, chains, alike = (agree(np.array([not forest, not chains, not alike], np.int32)) == 0).tolist()

    most = int(work.sum() // work.max(initial=1)) // devices
    number = min(most, blocks or _enough_blocks(task, len(nodes) // devices, len(edges) // devices, forest))
    shared = shared and not forest and quicker_than_compiling(int(work.sum()), task.num_labels)
    number = 1 << max(number.bit_length() - 1, 0) if shared and not blocks else number
    number = devices * int(agree(np.array([max(number, 1)], np.int32))[0])
    lanes = 1
    if chains:
        lanes = int(agree(np.array([max(len(nodes) // (number * sizes.max()), 1)], np.int32))[0])
    bins = _balance(sizes if chains else work, number * lanes)[component]
    # Chains are runs of nodes, so they lie end to end in a lane.
    in_bins, places = _table(bins, number * lanes, nodes, count, 1 + chains, agree)
    in_blocks = in_bins.reshape(number, -1)
    if chains:
        plan = in_lanes(lanes, in_bins.shape[1])
        length = in_bins.shape[1]
        joining = np.full((number * lanes, length - 1), graph.num_edges)
        joining[bins[ends[:, 0]], places[ends[:, 0]]] = edges
        joining = joining.reshape(number, -1)
        plans = [plan.replace(live=own[plan.edge] < graph.num_edges) for own in joining]
        return Packing(nodes=in_blocks, edges=joining, ends=None, alike=alike, schedule=_stacked(plans))

    joining, slots = _table(bins[ends[:, 0]], number, edges, graph.num_edges, 1, agree)
    if shared:
        widths = buckets(in_blocks.shape[1], joining.shape[1])
        in_blocks = pad_rows(in_blocks.T, widths[0], count).T
        joining = pad_rows(joining.T, widths[1], graph.num_edges).T
    local = np.full((*joining.shape, 2), -1, np.int32)
    local[bins[ends[:, 0]], slots] = places[ends]
    packing = Packing(nodes=in_blocks, edges=joining, ends=local, alike=alike)
    if forest:
        return packing.replace(schedule=_schedules(local, in_blocks.shape[1], agree))
    if namespace(task.weight) is np:
        return packing.replace(timetable=_timetables(local, in_blocks.shape[1], task.num_labels, agree))
    return packing


def _enough_blocks(task: Task, nodes: int, edges: int, forest: bool) -> int:
    """Choose the number of blocks. Each keeps sums in the shape of the edge weights, and updates them all."""
    labels = task.num_labels
    sizes = task.sizes()
    most = np.clip(nodes // _WORTH_A_STEP, _FEWEST_BLOCKS, _BLOCKS).item() if forest else _BLOCKS
    wanted = max(min(most, math.isqrt(nodes) // 2), nodes * labels // _CACHED_SCORES)
    return min(wanted, max(edges * labels**2, 1 << 20) // max(sizes.weights[1], 1))


def _balance(sizes: np.ndarray, count: int) -> np.ndarray:
    """Put each item, largest first, in the emptiest of `count` bins. Each run of bins is a fair sample."""
    shuffle = np.random.default_rng(0).permutation
    order = shuffle(len(sizes))
    heap = [(0, index) for index in range(count)]
    order = order[np.argsort(-sizes[order], kind="stable")]
    chosen = []
    for size in sizes[order].tolist():
        load, index = heap[0]
        heapq.heapreplace(heap, (load + size, index))
        chosen.append(index)
    bins = np.zeros(len(sizes), np.intp)
    bins[order] = shuffle(count)[chosen]
    return bins


def _table(
    bins: np.ndarray, count: int, items: np.ndarray, fill: int, least: int, agree: Agree
) -> tuple[np.ndarray, np.ndarray]:
    """Give each bin a row of its items, in their order. Also return each item's place in its row."""
    order = np.argsort(bins, kind="stable")
    tally = np.bincount(bins, minlength=count)
    places = np.zeros(len(bins), np.int32)
    places[order] = np.arange(len(bins)) - (np.cumsum(tally) - tally)[bins[order]]
    table = np.full((count, agree(np.array([max(tally.max(), least)], np.int32))[0]), fill)
    table[bins, places] = items
    return table, places


def _schedules(ends: np.ndarray, nodes: int, agree: Agree) -> Schedule:
    """Schedule each block, in one static form."""
    plans = [schedule(own, own[:, 0] >= 0, nodes, lanes=False) for own in ends]
    forms = np.array([(plan.width, plan.hubs) for plan in plans], np.int32)
    width, hubs = agree(forms.max(0)).tolist()
    width = min(width, 32) if hubs else width
    plans = [
        schedule(own, own[:, 0] >= 0, nodes, lanes=False, width=width).replace(hubs=bool(hubs))
        for own in ends
    ]
    if agree(np.array([any(plan.flipped is not None for plan in plans)], np.int32))[0]:
        plans = [
            plan.replace(flipped=plan.live & (plan.flipped is not None and plan.flipped)) for plan in plans
        ]
    return _stacked(plans)


def _timetables(ends: np.ndarray, nodes: int, labels: int, agree: Agree) -> Timetable:
    """Order each block's messages, in one static form."""
    scopes = [Scope(nodes=own.clip(0), live=own[:, 0] >= 0, entries=labels**2) for own in ends]
    plans = [by_levels(scope, nodes, shared=True) for scope in scopes]
    forms = [(max(route.width for route in plan.routes), plan.hubs) for plan in plans]
    width, hubs = agree(np.array(forms, np.int32).max(0)).tolist()
    return _stacked(
        [by_levels(scope, nodes, shared=True, width=width).replace(hubs=bool(hubs)) for scope in scopes]
    )


def _stacked(plans: list[Plan]) -> Plan:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *plans)
