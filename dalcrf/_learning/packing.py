"""Cutting a task into blocks of whole connected components, each with its oracle."""

import heapq
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from dalcrf._data.arrays import (
    EdgeList,
    Mask,
    Tensor,
    Tree,
    is_traced,
    namespace,
    pad_axis,
    pad_rows,
    possibly,
    take_rows,
)
from dalcrf._data.pytree import Pytree
from dalcrf._data.segments import components
from dalcrf._forests.schedule import HUB_WIDTH, Schedule, in_lanes, schedule
from dalcrf._learning.oracles import ChainOracle, ForestOracle, LaneOracle, LoopOracle, Oracle
from dalcrf._messages.timetable import Scope, Timetable, appearances, by_levels
from dalcrf._planning.task import Task, are_alike, buckets
from dalcrf._runtime.engine import HOST
from dalcrf._runtime.placement import Placement

_BLOCKS = 64  # More would save epochs, but cost more time than that.
_FEWEST_BLOCKS, _WORTH_A_STEP = 8, 400  # On forests, a step on fewer nodes is mostly NumPy's overhead.
_CACHED_SCORES = 120_000  # More blocks are cut so that each has at most this many node scores.


_FEW_ENTRIES = 1 << 19  # Graphs with loops are small if their tables have no more entries than this.


class Packing(Pytree):
    """Which cliques each block holds.

    Attributes:
        rows: For each of a task's cliques, [blocks, slots]. An index past the last row is padding.
        feature_rows: The same, but with one live clique for a group whose cliques are alike. They then share
            one table of scores.
        oracle: The oracle of each block, stacked.
    """

    rows: Sequence[Tensor]
    feature_rows: Sequence[Tensor]
    oracle: Oracle

    @classmethod
    def of(cls, task: Task, rows: Sequence[Tensor], oracle: Oracle, placement: Placement) -> "Packing":
        """Find the groups that are alike in every process."""
        feature_rows = [*rows]
        for place, group in enumerate(task.groups, 1):
            if not placement.largest(not are_alike(group)):
                live = pad_rows(group.weight, len(group) + 1).argmax()
                feature_rows[place] = live + np.zeros((len(rows[0]), 1), np.int32)
        return cls(rows, feature_rows, oracle)


def in_one_block(task: Task, oracle: Oracle) -> Packing:
    """Keep all cliques together, in their own order."""
    rows = [np.arange(len(group))[None] for group in task.cliques]
    return Packing.of(task, rows, _stacked([oracle]), Placement(HOST))


def pack(task: Task, placement: Placement, blocks: int | None, in_chains: bool, in_numpy: bool) -> Packing:
    """Give each of this process's devices the same number of blocks, in turn. Traced edges make one block.

    Args:
        blocks: The most blocks to cut.
        in_chains: Whether each live edge joins a node to the next.
        in_numpy: Whether those chains are for a `ChainOracle`.
    """
    if is_traced(task.edges):
        ends = pad_rows(task.edges, len(task.edges) + 1, -1)[None]
        rows = [np.arange(max(task.num_nodes, 1))[None], np.arange(ends.shape[1])[None]]
        return _with_loops(task, rows, ends, placement)
    nodes, edges = task.rows_within(possibly(task.weight > 0))
    ends = np.searchsorted(nodes, task.edges[edges])
    component = components(ends, np.ones(len(ends), bool), len(nodes))
    edge_component = component[ends[:, 0]]
    sizes = np.bincount(component)
    work = sizes + np.bincount(edge_component, minlength=len(sizes))
    forest = not placement.largest(len(edges) > len(nodes) - len(sizes))
    # Small graphs with loops take longer to compile than to learn, so they are padded to a few shapes.
    is_small = task.num_entries <= _FEW_ENTRIES
    bucketed = placement.backend.bucketed and placement.mesh is None and not forest and is_small

    devices = placement.devices
    number = blocks or _enough_blocks(task, len(nodes) // devices, len(edges) // devices, forest)
    number = max(min(number, int(work.sum() // work.max(initial=1)) // devices), 1)
    if bucketed and not blocks:
        number = 1 << (number.bit_length() - 1)
    number = devices * placement.largest(number)

    if in_chains:
        lanes = 1 if in_numpy else placement.largest(max(len(nodes) // (number * sizes.max()), 1))
        lane = _balance(sizes, number * lanes)[component]
        node_rows = _table(lane, number * lanes, nodes, task.num_nodes, placement, 2)
        entering = np.full(task.num_nodes + 1, len(task.edges))
        entering[nodes[ends[:, 1]]] = edges
        edge_rows = entering[node_rows]
        if in_numpy:
            return Packing.of(task, [node_rows, edge_rows], ChainOracle(), placement)
        plan = in_lanes(lanes, node_rows.shape[1])
        rows = [node_rows.reshape(number, -1), edge_rows[:, 1:].reshape(number, -1)[:, plan.edge]]
        oracle = ForestOracle if placement.largest(not are_alike(task.groups[0])) else LaneOracle
        return Packing.of(task, rows, _stacked([oracle(plan)] * number), placement)

    block = _balance(work, number)
    node_rows = _table(block[component], number, nodes, task.num_nodes, placement)
    edge_rows = _table(block[edge_component], number, edges, len(task.edges), placement)
    if bucketed:
        widths = buckets(node_rows.shape[1], edge_rows.shape[1])
        node_rows = pad_axis(node_rows, 1, widths[0], task.num_nodes)
        edge_rows = pad_axis(edge_rows, 1, widths[1], len(task.edges))
    places = np.zeros(task.num_nodes + 1, np.int32)
    places[node_rows] = np.arange(node_rows.shape[1])
    with_oracles = _with_forests if forest else _with_loops
    return with_oracles(task, [node_rows, edge_rows], take_rows(places[task.edges], edge_rows, -1), placement)


def _enough_blocks(task: Task, nodes: int, edges: int, forest: bool) -> int:
    """Choose the number of blocks. Each keeps sums in the shape of the edge weights, and updates them all."""
    labels = task.num_labels
    most = np.clip(nodes // _WORTH_A_STEP, _FEWEST_BLOCKS, _BLOCKS).item() if forest else _BLOCKS
    wanted = max(min(most, math.isqrt(nodes) // 2), nodes * labels // _CACHED_SCORES)
    return min(wanted, max(edges * labels**2, 1 << 20) // max(math.prod(task.groups[0].shape), 1))


def _balance(sizes: np.ndarray, count: int) -> np.ndarray:
    """Put each item, largest first, in the emptiest of `count` bins. Each run of bins is a fair sample."""
    shuffle = np.random.default_rng(0).permutation
    size = sizes.tolist()
    heap = [(0, index) for index in range(count)]
    bins = [0] * len(size)
    for item in sorted(shuffle(len(size)).tolist(), key=size.__getitem__, reverse=True):
        load, bins[item] = heap[0]
        heapq.heapreplace(heap, (load + size[item], bins[item]))
    return shuffle(count)[bins]


def _table(
    bins: np.ndarray, count: int, items: np.ndarray, fill: int, placement: Placement, least: int = 1
) -> np.ndarray:
    """Give each bin a row of its items, in their order. Rows have at `least` so many slots."""
    tally = np.bincount(bins, minlength=count)
    width = placement.largest(tally.max(initial=least))
    table = np.full((count, width), fill)
    table[np.arange(width) < tally[:, None]] = items[bins.argsort(stable=True)]
    return table


def _with_forests(task: Task, rows: list[Tensor], ends: Tensor, placement: Placement) -> Packing:
    """Schedule each block in one static form, given the `ends` of its edges among its own nodes."""
    nodes, edges = rows

    def schedules(width: int | None) -> list[Schedule]:
        return [schedule(block, block[:, 0] >= 0, nodes.shape[1], lanes=False, width=width) for block in ends]

    forms = [(plan.width, plan.hubs, plan.flipped is not None) for plan in schedules(None)]
    width, hubs, flips = placement.largest(np.max(forms, 0))
    plans = schedules(min(width, HUB_WIDTH) if hubs else width)
    if flips:
        plans = [
            plan.replace(flipped=plan.live & (plan.flipped is not None and plan.flipped)) for plan in plans
        ]
    stack = _stacked([plan.replace(hubs=bool(hubs)) for plan in plans])
    in_slots = np.where(stack.live, np.take_along_axis(edges, stack.edge, 1), len(task.edges))
    return Packing.of(task, [nodes, in_slots], ForestOracle(stack), placement)


def _with_loops(task: Task, rows: list[Tensor], ends: Tensor, placement: Placement) -> Packing:
    """Order each block's messages in one static form, likewise."""

    def timetable(edges: EdgeList, live: Mask, width: int | None = None) -> Timetable:
        return by_levels(
            Scope(edges, live, entries=task.num_labels**2), rows[0].shape[1], shared=True, width=width
        )

    def oracle(edges: EdgeList, order: Timetable) -> LoopOracle:
        return LoopOracle(order, edges.T, appearances(order, task.dtype))

    blocks = ends.clip(0), take_rows(task.groups[0].weight, rows[1], 0) > 0
    if is_traced(blocks):
        oracles = lax.map(lambda block: oracle(block[0], timetable(*block)), blocks)
    else:
        forms = [(route.width, order.hubs) for order in map(timetable, *blocks) for route in order.routes]
        width, hubs = placement.largest(np.max(forms, 0))
        orders = (timetable(*block, width).replace(hubs=bool(hubs)) for block in zip(*blocks, strict=True))
        oracles = _stacked([*map(oracle, blocks[0], orders)])
    return Packing.of(task, rows, oracles, placement)


def _stacked(trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *arrays: namespace(arrays).stack(arrays), *trees)
