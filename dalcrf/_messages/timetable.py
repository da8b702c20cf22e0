"""When each message is sent, and where it is kept. Concrete cliques are ordered on the host, in NumPy.

Every clique sends one message to each of its nodes. A message's slot is its column in the array of all
messages, which holds one route after another, each in the order of sending. Messages that share a turn go to
nodes that share no clique, so none of them depends on another.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import Count, Ends, Labels, Mask, PerClique, Scopes, Tensor, is_traced, namespace
from dalcrf._data.pytree import Pytree, static
from dalcrf._data.segments import at_nodes, sum_by
from dalcrf._kernels.platforms import ACCELERATED_ENTRIES, by_platform, runs_on_accelerator
from dalcrf._kernels.tables import add_in_lanes
from dalcrf._method.roundoff import HUB_DEGREE, accurate_sums_by
from dalcrf._planning.orders import Order, breadth_first, colouring
from dalcrf._planning.task import bucket

_CACHED_ENTRIES = 1 << 15  # The most entries of tables that a CPU forms at a time.
_NARROWEST = 16  # A CPU sends at least so many messages at a time,
_WIDEST = 1024  # and at most so many.
_USUAL_COLOURS = 8  # A guess for traced graphs.
_NEVER = 2**31 - 1  # The turn of a clique that does not count.

Carry = TypeVar("Carry")


class Scope(NamedTuple):
    """The nodes of a group of cliques, [cliques, ends], which cliques count, and the size of their tables."""

    nodes: Scopes
    live: Mask
    entries: int


class Route(Pytree):
    """The messages from one group's cliques to the nodes on one of their axes, in the order of sending.

    Attributes:
        cliques: The clique that sends each.
        starts: The first message of each turn, and then the end of the last.
        offset: The slot of the first message.
        width: The most messages to send at a time.
        windows: The most times that a turn has to do so, if that is to be compiled in.
    """

    cliques: Tensor
    starts: Tensor
    group: int = static()
    axis: int = static()
    offset: int = static()
    width: int = static()
    windows: int | None = static()

    def count_windows(self, messages: Count) -> Count:
        """Return how many windows send so many messages. An accelerator takes a fixed number if it can."""
        needed = (messages + self.width - 1) // self.width
        return (
            needed if self.windows is None else by_platform(lambda: needed, lambda: jnp.int32(self.windows))
        )


class Timetable(Pytree):
    """The turns of a sweep.

    Attributes:
        routes: One for each axis of each group.
        turns: The number of turns.
        slots: For each group, [ends, cliques], the slot of the message to each end of each clique.
        receivers: The node that each slot's message goes to.
        turn: The turn of each slot's message.
        root: For each node, the first node of its connected component.
        colour: For each node, a number that no two nodes of a clique share.
        hubs: Whether a node may receive so many messages that their sum must be compensated.
    """

    routes: tuple[Route, ...]
    turns: Count
    slots: tuple[Ends, ...]
    receivers: Tensor
    turn: Tensor
    root: Labels
    colour: Labels
    hubs: bool = static()

    def onto_nodes(self, values: Array) -> Array:
        """Sum an array with the slot axis last over the messages to each node."""

        def add_up(values: Array) -> Array:
            zeros = jnp.zeros_like(values, shape=(*values.shape[:-1], len(self.root)))
            return add_in_lanes(zeros, self.receivers, values)

        return accurate_sums_by(add_up, self.receivers, values) if self.hubs else add_up(values)

    def onto_roots(self, values: Array) -> Array:
        """Sum an array with the node axis last over each component, and put the sum at its root."""
        return add_in_lanes(jnp.zeros_like(values), self.root, values)

    def each_turn(self, visit: Callable[[Count, Carry], Carry], carry: Carry, *, half: bool = False) -> Carry:
        """Visit the turns in order, or the first `half` of them."""
        route = self.routes[0]
        turns = self.turns if route.windows is None else len(route.starts) - 1
        return lax.fori_loop(np.int32(0), jnp.int32(turns // 2 if half else turns), visit, carry)


def in_slots(routes: Sequence[Route], values: Sequence[Sequence[Tensor]]) -> Tensor:
    """Put values in the slots' order. They are given for each group and axis, with the clique axis last."""
    xp = namespace(routes, values)
    return xp.concatenate(
        [xp.asarray(values[route.group][route.axis])[..., route.cliques] for route in routes], -1
    )


def has_hubs(ends: Tensor, live: Mask) -> bool:
    """Say whether a node may be at so many of the `live` ends that a sum over them must be compensated."""
    degree = ends.size // 2 if is_traced(ends, live) else np.bincount(ends[live].ravel()).max(initial=0)
    return bool(degree > HUB_DEGREE)


def by_colours(groups: Sequence[Scope], num_nodes: int, *, shared: bool) -> Timetable:
    """Send all messages to the nodes of one colour in each turn.

    Args:
        groups: Each has a clique at least, and valid nodes in its padding too.
        shared: Whether graphs of one size are to share their compiled programs.
    """
    xp = namespace(groups)
    pairs = [
        (group.nodes[:, np.array(ends)], group.live)
        for group in groups
        for ends in itertools.combinations(range(group.nodes.shape[1]), 2)
    ]
    edges, live = (xp.concatenate(arrays) for arrays in zip(*pairs, strict=True))
    order = colouring(edges, live, num_nodes)
    turns = [order.level[group.nodes.T] for group in groups]
    return _timetable(groups, order, turns, shared=shared, usual_turns=_USUAL_COLOURS)


def by_levels(edges: Scope, num_nodes: int, *, shared: bool, width: int | None = None) -> Timetable:
    """Send up the breadth-first order in the first half of the turns, and down it in the second.

    On a forest, one such sweep is exact. `width` is that of the routes, for timetables that must be alike.
    """
    xp = namespace(edges)
    order = breadth_first(edges.nodes, edges.live, num_nodes)
    level = order.level[edges.nodes.T]
    height = order.level.max()
    turns = xp.where(level < level[::-1], height - 1 - level, height - 1 + level)
    return _timetable([edges], order, [turns], shared=shared, usual_turns=num_nodes, width=width)


def appearances(timetable: Timetable, dtype: np.dtype) -> PerClique:
    """Return `TreeReweighted`'s ρ: the edges from a node to earlier ones share 1 equally."""
    xp = namespace(timetable)
    downward = (timetable.turn >= timetable.turns // 2) & (timetable.turn < timetable.turns)
    parents = sum_by(timetable.receivers, downward.astype(dtype), len(timetable.root))
    at_ends = xp.where(downward, at_nodes(parents, timetable.receivers), 1)[timetable.slots[0]]
    return 1 / at_ends.max(0)


def _timetable(
    groups: Sequence[Scope],
    order: Order,
    turns: Sequence[Ends],
    *,
    shared: bool,
    usual_turns: int,
    width: int | None = None,
) -> Timetable:
    """Sort each route by its messages' `turns`. `usual_turns` stands in for a traced number of them."""
    xp = namespace(order, turns)
    turns = [xp.where(group.live, turn, _NEVER) for group, turn in zip(groups, turns, strict=True)]
    count = 1 + xp.stack([turn.max(where=turn < _NEVER, initial=0) for turn in turns]).max()
    compiled_in = xp is np and width is None and (runs_on_accelerator() or not shared)
    every_turn = xp.arange(1 + (count if compiled_in else 2 * len(order.root)), dtype=np.int32)

    routes = []
    slots: list[list[Tensor]] = [[] for _ in groups]
    offset = 0
    for index, group in enumerate(groups):
        size = len(group.nodes)
        for axis, turn in enumerate(turns[index]):
            cliques = xp.argsort(turn, stable=True).astype(np.int32)
            starts = xp.searchsorted(turn[cliques], every_turn).astype(np.int32)
            sizes = np.diff(starts) if xp is np else np.array([size // usual_turns])
            route_width = min(width or _width(sizes, group.entries), size)
            windows = math.ceil(sizes.max() / route_width) if compiled_in else None
            routes.append(
                Route(
                    cliques, starts, group=index, axis=axis, offset=offset, width=route_width, windows=windows
                )
            )
            slots[index].append(sum_by(cliques, offset + xp.arange(size, dtype=np.int32), size))
            offset += size

    receivers = in_slots(routes, [group.nodes.T for group in groups])
    turn = in_slots(routes, turns)
    return Timetable(
        routes=tuple(routes),
        turns=count.astype(np.int32),
        slots=tuple(map(xp.stack, slots)),
        receivers=receivers,
        turn=turn,
        root=order.root,
        colour=order.level,
        hubs=has_hubs(receivers, turn < _NEVER),
    )


def _width(sizes: np.ndarray, entries: int) -> int:
    """Choose a route's width from the sizes of its turns. On a CPU, half a turn leaves few lanes idle."""
    if runs_on_accelerator():
        return max(min(bucket(int(sizes.max())), ACCELERATED_ENTRIES // entries), 1)
    half_a_turn = int(sizes.sum()) // max(2 * int(np.count_nonzero(sizes)), 1)
    width = min(max(half_a_turn, _NARROWEST), _WIDEST, max(_CACHED_ENTRIES // entries, 1))
    return 1 << (width.bit_length() - 1)
