"""The message update, and a sweep of it over a timetable. With x the `cavity` of each of c's other nodes,

    message from c to s = log Σ exp(θ_c / t_c + Σ x), over the labels of those nodes.

Where no temperature is negative, sending all of a node's messages minimises the upper bound over its
multipliers. Messages are [K, slots]. A label past the end of a factor's axis is forbidden at its node.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.shapes import FORBIDDEN, Count, Ends, PerClique, Pytree, Tables
from dalcrf._kernels.maxima import top, unless_forbidden
from dalcrf._kernels.platforms import window
from dalcrf._kernels.tables import (
    add_in_lanes,
    apart,
    fenced,
    lanes,
    materialised,
    outer_sum,
    padded_line,
    unfused,
)
from dalcrf._messages.potentials import DEAD, Network, cavity
from dalcrf._messages.timetable import Route, each_chunk, each_turn
from dalcrf._method.pair_scores import PairScores, Tabled


def message(scores: PairScores, temperature: PerClique | None, cavities: Sequence[Tables]) -> Tables:
    """Return some cliques' messages along their last axis, given the cavities of their other nodes."""
    heat = 1.0 if temperature is None else temperature
    if len(cavities) == 1:
        return scores.cooled_message(cavities[0], heat)
    others = outer_sum(*cavities)
    others = others.reshape(-1, others.shape[-1])
    tables = scores.tables()
    return Tabled(tables.reshape(len(others), *tables.shape[-2:])).cooled_message(others, heat)


class _Senders(NamedTuple):
    """What a route's messages are made from, in its order. `nodes` and `slots` are of the other axes."""

    scores: PairScores
    temperature: PerClique | None
    nodes: Ends
    slots: Ends


class Sweeper(Pytree):
    """A network whose cliques are laid out along each route, so that a turn reads one run of them."""

    network: Network
    senders: tuple[_Senders, ...]

    @classmethod
    def of(cls, network: Network) -> "Sweeper":
        """Lay the cliques out."""

        def arranged(route: Route) -> _Senders:
            group = network.potentials.groups[route.group]
            others = np.delete(np.arange(len(group.nodes)), route.axis)
            senders = _Senders(
                scores=group.scores.with_axis_last(route.axis),
                temperature=group.temperature,
                nodes=group.nodes[others],
                slots=network.timetable.slots[route.group][others],
            )
            return jax.tree.map(lambda own: own if own.shape[-1] == 1 else lanes(own, route.cliques), senders)

        return cls(network=network, senders=tuple(map(arranged, network.timetable.routes)))

    def senders_in(self, route: Route, first: Count) -> _Senders:
        """Return what one window of a route's messages is made from."""
        index = next(index for index, own in enumerate(self.network.timetable.routes) if own is route)
        return window(self.senders[index], first, route.width)

    def lengths_in(self, route: Route) -> tuple[int, ...]:
        """Return the lengths of the axes that a route's messages sum over."""
        shape = self.network.potentials.groups[route.group].shape
        return shape[: route.axis] + shape[route.axis + 1 :]

    def sweep(
        self,
        beliefs: Tables,
        messages: Tables,
        relaxation: PerClique,
        *,
        half: bool = False,
        bias: Tables | None = None,
    ) -> tuple[Tables, Tables]:
        """Send every message once, and return the new beliefs and messages.

        Args:
            relaxation: For each slot, the share of the way to its new message that it goes.
            half: Whether to take only the first half of the turns.
            bias: Something to add to each new message.
        """
        timetable = self.network.timetable
        by_slot = timetable.receivers, self.network.share, relaxation, bias

        def send(route: Route, first: Count, wanted: Array, carry: tuple[Tables, Tables]) -> tuple:
            beliefs, messages = carry
            senders = self.senders_in(route, first)
            lengths = self.lengths_in(route)
            first = route.offset + first
            receivers, share, step, bias = window(by_slot, first, route.width)
            share, step = materialised(jnp.stack([share, jnp.where(wanted & (share > 0), step, 0)]))
            receivers, nodes, slots = map(unfused, (receivers, senders.nodes, senders.slots))
            cavities = [
                fenced(cavity(lanes(beliefs, node), lanes(messages, slot)))[:length]
                for node, slot, length in zip(nodes, slots, lengths, strict=True)
            ]
            new = apart(message(senders.scores, senders.temperature, cavities))
            new = padded_line(new - unless_forbidden(top(new)), len(beliefs))
            # All is read before anything is written, or XLA would copy both arrays.
            old = apart(window(messages, first, route.width))
            new = apart(_relaxed(old, new if bias is None else new + bias, step))
            change = unfused(share * (new - old))
            return (
                add_in_lanes(beliefs, receivers, change),
                lax.dynamic_update_slice_in_dim(messages, new, first, 1),
            )

        def take_turn(turn: Count, carry: tuple[Tables, Tables]) -> tuple[Tables, Tables]:
            for route in timetable.routes:
                carry = each_chunk(route, turn, partial(send, route), carry)
            return carry

        return each_turn(timetable, take_turn, (beliefs, messages), half=half)


def _relaxed(old: Tables, new: Tables, relaxation: PerClique) -> Tables:
    """Go part of the way to the new messages, or beyond them. A label that is dead stays so."""
    moved = jnp.where((old > DEAD) & (new > DEAD), new + (relaxation - 1) * (new - old), FORBIDDEN)
    return jnp.where(relaxation > 0, moved, old)
