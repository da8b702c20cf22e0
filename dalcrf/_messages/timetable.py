"""When each message is sent. Every clique sends one to each of its nodes, and each message has a slot.

Messages that share a turn go to nodes that share no clique, so none of them depends on another.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.segments import at_nodes, sum_by
from dalcrf._data.shapes import (
    Count,
    Ends,
    Labels,
    Mask,
    PerClique,
    Pytree,
    Scopes,
    Tensor,
    is_traced,
    namespace,
    static,
)
from dalcrf._kernels.platforms import ACCELERATED_ENTRIES, by_platform, in_big_loop, runs_on_accelerator
from dalcrf._kernels.tables import add_in_lanes, lanes
from dalcrf._method.roundoff import HUB_DEGREE, accurate_sums_by
from dalcrf._planning.orders import Order, breadth_first, colouring
from dalcrf._planning.task import bucket

_CACHED_ENTRIES = 1 << 15  # The most entries of tables that a CPU forms at a time.
_NARROWEST, _WIDEST = 16, 1024  # On a CPU, the messages to send at a time.
_USUAL_COLOURS = 8  # A guess for traced graphs.
Carry = TypeVar("Carry")

_NEVER = np.iinfo(np.int32).max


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
        chunks: The most times that a turn has to do so, if that is to be compiled in.
    """

    cliques: Tensor
    starts: Tensor
    group: int = static()
    axis: int = static()
    offset: int = static()
    width: int = static()
    chunks: int | None = static()


class Timetable(Pytree):
    """The turns of a sweep.

    Attributes:
        slots: For each group, [ends, cliques].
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

    def in_slots(self, groups: Sequence[Sequence[Array]]) -> Array:
        """Arrange values that are given for each group and axis, with the clique axis last."""
        parts = [lanes(groups[route.group][route.axis], route.cliques) for route in self.routes]
        return jnp.concatenate(parts, -1)


def by_colours(groups: Sequence[Scope], num_nodes: int, *, shared: bool) -> Timetable:
    """Send all messages to the nodes of one colour in each turn.

    Args:
        groups: Each has a clique at least, and valid nodes in its padding too.
        shared: Whether graphs of one size are to share their compiled programs.
    """
    xp = namespace([group[:2] for group in groups])
    pairs = [
        (group.nodes[:, np.array(ends)], group.live)
        for group in groups
        for ends in itertools.combinations(range(group.nodes.shape[1]), 2)
    ]
    edges, live = (xp.concatenate(parts) for parts in zip(*pairs, strict=True))
    order = colouring(edges, live, num_nodes)
    turns = [order.level[group.nodes.T] for group in groups]
    return _timetable(groups, order, turns, shared=shared, usual_turns=_USUAL_COLOURS)


def by_levels(edges: Scope, num_nodes: int, *, shared: bool, width: int | None = None) -> Timetable:
    """Send up the breadth-first order in the first half of the turns, and down it in the second.

    On a forest, one such sweep is exact. `width` is that of the routes, for timetables that must be alike.
    """
    xp = namespace(edges[:2])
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
    turns = [xp.where(group.live, own, _NEVER) for group, own in zip(groups, turns, strict=True)]
    count = 1 + functools.reduce(xp.maximum, [own.max(where=own < _NEVER, initial=0) for own in turns])
    fixed = xp is np and width is None and (runs_on_accelerator() or not shared)
    most_turns = count if fixed else 2 * len(order.root)

    routes: list[Route] = []
    receivers = []
    slot_turns = []
    slots = []
    for index, (group, own) in enumerate(zip(groups, turns, strict=True)):
        places = []
        for axis, turn in enumerate(own):
            cliques = xp.argsort(turn, stable=True).astype(np.int32)
            starts = xp.searchsorted(turn[cliques], xp.arange(most_turns + 1, dtype=np.int32))
            sizes = np.diff(starts) if xp is np else np.array([len(turn) // usual_turns])
            own_width = min(width or _width(sizes, group.entries), len(turn))
            offset = sum(len(route.cliques) for route in routes)
            routes.append(
                Route(
                    cliques=cliques,
                    starts=starts.astype(np.int32),
                    group=index,
                    axis=axis,
                    offset=offset,
                    width=own_width,
                    chunks=math.ceil(sizes.max() / own_width) if fixed else None,
                )
            )
            places.append(offset + _inverse(cliques))
            receivers.append(xp.asarray(group.nodes)[cliques, axis])
            slot_turns.append(turn[cliques])
        slots.append(xp.stack(places))

    receiver = xp.concatenate(receivers)
    turn = xp.concatenate(slot_turns)
    degree = np.bincount(receiver[turn < _NEVER]).max(initial=0) if xp is np else len(receiver) // 2
    return Timetable(
        routes=tuple(routes),
        turns=count.astype(np.int32),
        slots=tuple(slots),
        receivers=receiver,
        turn=turn,
        root=order.root,
        colour=order.level,
        hubs=bool(degree > HUB_DEGREE),
    )


def _width(sizes: np.ndarray, entries: int) -> int:
    """Choose a route's width from the sizes of its turns. On a CPU, half a turn leaves few lanes idle."""
    if runs_on_accelerator():
        return max(min(bucket(int(sizes.max())), ACCELERATED_ENTRIES // entries), 1)
    half_a_turn = int(sizes.sum()) // max(2 * int(np.count_nonzero(sizes)), 1)
    width = min(max(half_a_turn, _NARROWEST), _WIDEST, max(_CACHED_ENTRIES // entries, 1))
    return 1 << (width.bit_length() - 1)


def _inverse(permutation: Tensor) -> Tensor:
    places = np.arange(len(permutation), dtype=np.int32)
    if is_traced(permutation):
        return jnp.zeros_like(permutation).at[permutation].set(jnp.arange(len(places), dtype=np.int32))
    inverse = np.empty_like(permutation)
    inverse[permutation] = places
    return inverse


def each_turn(
    timetable: Timetable, visit: Callable[[Count, Carry], Carry], carry: Carry, *, half: bool = False
) -> Carry:
    """Visit the turns in order, or the first `half` of them."""
    route = timetable.routes[0]
    turns = timetable.turns if route.chunks is None else len(route.starts) - 1
    return lax.fori_loop(np.int32(0), jnp.int32(turns // 2 if half else turns), visit, carry)


def each_chunk(
    route: Route, turn: Count, visit: Callable[[Count, Array, Carry], Carry], carry: Carry
) -> Carry:
    """Visit a turn's messages in windows: `visit(a window's first message, which of them count, carry)`."""
    start, end = lax.dynamic_slice_in_dim(route.starts, turn, 2, allow_negative_indices=False)

    def chunk(index: Count, carry: Carry) -> Carry:
        wanted = start + in_big_loop(index) * route.width
        first = jnp.minimum(wanted, len(route.cliques) - route.width)
        places = first + jnp.arange(route.width, dtype=np.int32)
        return visit(first, (places >= wanted) & (places < end), carry)

    chunks = (end - start + route.width - 1) // route.width
    if route.chunks is not None:
        chunks = by_platform(lambda: chunks, lambda: jnp.int32(route.chunks))
    return lax.fori_loop(np.int32(0), chunks, chunk, carry)
