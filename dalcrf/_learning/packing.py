"""Cutting a task into blocks of whole connected components, each with its oracle."""

import heapq
import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.pytree import Pytree, static
from dalcrf._data.segments import components
from dalcrf._data.shapes import EdgeList, Mask, Tensor, is_traced, namespace, pad_rows, possibly, take_rows
from dalcrf._forests.schedule import HUB_WIDTH, Schedule, in_lanes, schedule
from dalcrf._learning.oracles import ChainOracle, ForestOracle, LoopOracle, Oracle
from dalcrf._messages.timetable import Scope, appearances, by_levels
from dalcrf._planning.task import Task, are_alike, buckets
from dalcrf._runtime.engine import Backend
from dalcrf._runtime.placement import Placement

_BLOCKS = 64  # More would save epochs, but cost more time than that.
_FEWEST_BLOCKS, _WORTH_A_STEP = 8, 400  # On forests, a step on fewer nodes is mostly NumPy's overhead.
_CACHED_SCORES = 120_000  # More blocks are cut so that each has at most this many node scores.


_FEW_ENTRIES = 1 << 19

Stacked = TypeVar("Stacked")


class Packing(Pytree):
    """Which cliques each block holds.

    Attributes:
        rows: For each of a task's cliques, [blocks, slots]. An index past the last row is padding.
        oracle: Each block's, stacked.
        shared: For each of a task's cliques, whether they are alike, and so share one table of scores.
    """

    rows: tuple[Tensor, ...]
    oracle: Oracle
    shared: tuple[bool, ...] = static()


def in_one_block(task: Task, oracle: Oracle) -> Packing:
    """Keep all cliques together, in their own order."""
    rows = [np.arange(len(group)) for group in task.cliques]
    if isinstance(oracle, ChainOracle):
        rows[1] = _entering_edges(task)
    return Packing(
        tuple(row[None] for row in rows), _stacked([oracle]), (False, *map(are_alike, task.groups))
    )


def pack(
    backend: Backend, task: Task, *, placement: Placement, blocks: int | None, in_numpy: bool
) -> Packing:
    """Give each of this process's devices the same number of blocks, in turn. Traced edges make one block.

    Args:
        blocks: The most blocks to cut.
        in_numpy: Whether the blocks are chains for a `ChainOracle`.
    """
    if is_traced(task.edges):
        ends = jnp.concatenate([task.edges, np.full((1, 2), -1, np.int32)])[None]
        rows = np.arange(max(task.num_nodes, 1))[None], np.arange(ends.shape[1])[None]
        return Packing(rows, _loop_oracles(task, rows, ends, placement), (False, are_alike(task.groups[0])))
    present = possibly(task.weight > 0)
    nodes, edges = task.rows_within(present)
    ends = np.searchsorted(nodes, task.edges[edges])
    component = components(ends, np.ones(len(ends), bool), len(nodes))
    sizes = np.bincount(component)
    work = sizes + np.bincount(component[ends[:, 0]], minlength=len(sizes))
    properties = [len(edges) == len(nodes) - len(sizes), lie_in_chains(task), are_alike(task.groups[0])]
    forest, chains, alike = placement.gather(np.array(properties)).all(0).tolist()
    # Small graphs with loops take longer to compile than to learn, so they are padded to a few shapes.
    bucketed = backend.bucketed and placement.mesh is None and not forest and task.num_entries <= _FEW_ENTRIES
    devices = placement.devices
    number = blocks or _enough_blocks(task, len(nodes) // devices, len(edges) // devices, forest)
    number = max(min(number, int(work.sum() // work.max(initial=1)) // devices), 1)
    number = 1 << (number.bit_length() - 1) if bucketed and not blocks else number
    number = devices * placement.largest(number)
    if chains:
        lanes = 1 if in_numpy else placement.largest(max(len(nodes) // (number * sizes.max()), 1))
        lane = _balance(sizes, number * lanes)[component]
        in_lane = _table(lane, number * lanes, nodes, task.num_nodes, placement, 2)[0]
        return _chains(task, in_lane, lanes, alike, in_numpy)
    block = _balance(work, number)[component]
    node_rows, places = _table(block, number, nodes, task.num_nodes, placement)
    edge_rows, slots = _table(block[ends[:, 0]], number, edges, len(task.edges), placement)
    if bucketed:
        widths = buckets(node_rows.shape[1], edge_rows.shape[1])
        node_rows = pad_rows(node_rows.T, widths[0], task.num_nodes).T
        edge_rows = pad_rows(edge_rows.T, widths[1], len(task.edges)).T
    local_ends = np.full((*edge_rows.shape, 2), -1, np.int32)
    local_ends[block[ends[:, 0]], slots] = places[ends]
    if not forest:
        rows = node_rows, edge_rows
        return Packing(rows, _loop_oracles(task, rows, local_ends, placement), (False, alike))
    plans = _schedules(local_ends, node_rows.shape[1], placement)
    in_slots = np.where(plans.live, np.take_along_axis(edge_rows, plans.edge, 1), len(task.edges))
    return Packing((node_rows, in_slots), ForestOracle(plans), (False, alike))


def lie_in_chains(task: Task) -> bool:
    """Say whether there are edges that may be live, and each joins a node to the next, once."""
    first, second = task.edges[task.rows_within(possibly(task.weight > 0))[1]].T
    return bool(len(first) and (second == first + 1).all() and np.bincount(first).max() == 1)


def _chains(task: Task, nodes: np.ndarray, lanes: int, alike: bool, in_numpy: bool) -> Packing:
    """Give each block so many of the lanes of `nodes`, in each of which some chains lie end to end."""
    blocks = len(nodes) // lanes
    edges = np.append(_entering_edges(task), len(task.edges))[nodes]
    if in_numpy:
        return Packing((nodes, edges), ChainOracle(), (False, alike))
    plan = in_lanes(lanes, nodes.shape[1])
    rows = nodes.reshape(blocks, -1), edges[:, 1:].reshape(blocks, -1)[:, plan.edge]
    return Packing(rows, _stacked([ForestOracle(plan)] * blocks), (False, alike))


def _entering_edges(task: Task) -> np.ndarray:
    """Give each node of some chains the edge from the node before it, or one past the last edge."""
    edges = task.rows_within(possibly(task.weight > 0))[1]
    entering = np.full(task.num_nodes, len(task.edges))
    entering[task.edges[edges, 1]] = edges
    return entering


def _enough_blocks(task: Task, nodes: int, edges: int, forest: bool) -> int:
    """Choose the number of blocks. Each keeps sums in the shape of the edge weights, and updates them all."""
    labels = task.num_labels
    most = np.clip(nodes // _WORTH_A_STEP, _FEWEST_BLOCKS, _BLOCKS).item() if forest else _BLOCKS
    wanted = max(min(most, math.isqrt(nodes) // 2), nodes * labels // _CACHED_SCORES)
    return min(wanted, max(edges * labels**2, 1 << 20) // max(math.prod(task.groups[0].shape), 1))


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
    bins: np.ndarray, count: int, items: np.ndarray, fill: int, placement: Placement, least: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Give each bin a row of its items, in their order. Also return each item's place in its row."""
    order = np.argsort(bins, kind="stable")
    tally = np.bincount(bins, minlength=count)
    places = np.zeros(len(bins), np.int32)
    places[order] = np.arange(len(bins)) - (np.cumsum(tally) - tally)[bins[order]]
    table = np.full((count, placement.largest(max(tally.max(), least))), fill)
    table[bins, places] = items
    return table, places


def _schedules(ends: np.ndarray, nodes: int, placement: Placement) -> Schedule:
    """Schedule each block, in one static form."""

    def plans(width: int | None) -> list[Schedule]:
        return [schedule(edges, edges[:, 0] >= 0, nodes, lanes=False, width=width) for edges in ends]

    forms = [(plan.width, plan.hubs, plan.flipped is not None) for plan in plans(None)]
    width, hubs, flips = placement.largest(np.max(forms, 0))
    alike = [plan.replace(hubs=bool(hubs)) for plan in plans(min(width, HUB_WIDTH) if hubs else width)]
    if flips:
        alike = [
            plan.replace(flipped=plan.live & (plan.flipped is not None and plan.flipped)) for plan in alike
        ]
    return _stacked(alike)


def _loop_oracles(task: Task, rows: tuple[Tensor, Tensor], ends: Tensor, placement: Placement) -> LoopOracle:
    """Order each block's messages, in one static form."""

    def oracle(block: tuple[EdgeList, Mask], width: int | None = None) -> LoopOracle:
        scope = Scope(*block, entries=task.num_labels**2)
        timetable = by_levels(scope, rows[0].shape[1], shared=True, width=width)
        return LoopOracle(timetable, scope.nodes.T, appearances(timetable, task.dtype))

    blocks = ends.clip(0), take_rows(task.groups[0].weight, rows[1], 0) > 0
    if is_traced(blocks):
        return lax.map(oracle, blocks)
    timetables = [oracle(block).timetable for block in zip(*blocks, strict=True)]
    forms = [(route.width, timetable.hubs) for timetable in timetables for route in timetable.routes]
    width, hubs = placement.largest(np.max(forms, 0))
    oracles = (oracle(block, width) for block in zip(*blocks, strict=True))
    return _stacked([each.replace(timetable=each.timetable.replace(hubs=bool(hubs))) for each in oracles])


def _stacked(trees: list[Stacked]) -> Stacked:
    return jax.tree.map(lambda *arrays: namespace(arrays).stack(arrays), *trees)
