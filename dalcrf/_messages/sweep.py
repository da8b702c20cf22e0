"""The problem that messages solve, the message update, and a sweep of it over a timetable.

In units of γ, the problem is the maximum over the local polytope of

    Σ_c a_c [⟨θ_c, μ_c⟩ + t_c H(μ_c)]

over the nodes and the cliques c. With x the `cavity` of each of c's other nodes, the update is

    message from c to s = log Σ exp(θ_c / t_c + Σ x), over the labels of those nodes.

Where no temperature is negative, sending all of a node's messages minimises the upper bound over its
multipliers. These words are used throughout the folder:

    weight       a, how much a node or a clique counts. It is 0 for padding and under a mask.
    temperature  t, the factor of a node's or a clique's own entropy. An entropy is a choice of these.
    heat         a · t, the factor that this entropy has in the objective.
    mass         A node's own heat, plus the heat of every clique that contains it.
    slot         The column of one message in the [K, slots] array of all. `Timetable` assigns it.

A label past the end of a factor's axis is forbidden at its node.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import (
    FORBIDDEN,
    Count,
    Ends,
    Labels,
    Mask,
    PerClique,
    Scalar,
    Tables,
    divide,
    pad_rows,
    scale,
)
from dalcrf._data.pytree import Pytree
from dalcrf._kernels.fusion import apart, fenced, in_big_loop, materialised, unfused
from dalcrf._kernels.maxima import log_alone, softmax_and_logs, top, unless_forbidden
from dalcrf._kernels.sweeps import window
from dalcrf._kernels.tables import add_in_lanes, lanes, largest, outer_sum, total
from dalcrf._messages.timetable import Route, Timetable, in_slots
from dalcrf._method.pair_scores import PairScores, Tabled

DEAD = -1e20
"""A logarithm below this is that of a label which no point of the polytope gives any probability."""

_WHOLE_WAY = np.ones(1, np.float32)

Carry = TypeVar("Carry")


class TemperedCliques(Pytree):
    """The edges, or a group of factors. The clique axis is last, and has length 1 in what they all share.

    Attributes:
        nodes: [ends, cliques], with valid nodes in padding too.
        scores: θ, no lower than `FORBIDDEN`.
        weight: a.
        temperature: t.
    """

    nodes: Ends
    scores: PairScores
    weight: PerClique
    temperature: PerClique

    @property
    def entries(self) -> int:
        """The number of entries in one table."""
        return math.prod(self.scores.table)

    def lines(self, array: Tables, index: Ends) -> list[Tables]:
        """Look up a [labels, cliques] for each row of `index`, as long as that axis of the tables."""
        return [lanes(array[:length], row) for row, length in zip(index, self.scores.table, strict=False)]

    def matrices(self) -> Tables:
        """Return the tables with all axes but their last flattened into one."""
        tables = self.scores.tables()
        return tables.reshape(-1, *tables.shape[-2:])


class Potentials(Pytree):
    """Scores, weights and temperatures. The solution has derivatives in the first two.

    Attributes:
        scores: [K, nodes], θ of the nodes, no lower than `FORBIDDEN`.
        weight: a of the nodes.
        temperature: t of the nodes, or None if it is whatever makes each node's mass equal its weight.
        groups: The edges, and then each group of factors.
        forbidden: The score under which a repair must leave an entry no probability, if any is so low.
        lowest: Under belief propagation with forbidden entries, the least that a live message may be.
    """

    scores: Tables
    weight: PerClique
    temperature: PerClique | None
    groups: tuple[TemperedCliques, ...]
    forbidden: Scalar | None = None
    lowest: Scalar | None = None


class Softmax(NamedTuple):
    """Probabilities, their logarithms, and the log Z that was taken from each table of logits."""

    tables: Tables
    logs: Tables
    normaliser: PerClique


def softmax(logits: Tables) -> Softmax:
    """Normalise each table."""
    tables, logs = softmax_and_logs(logits)
    return Softmax(tables, logs, normaliser=largest(logits) - largest(logs))


def entropy(tables: Tables) -> PerClique:
    """Return Shannon's entropy of each table."""
    return -total(tables * log_alone(jnp.maximum(tables, 1e-30)))


class Network(Pytree):
    """Potentials on a timetable. A node's belief is `base` + Σ `share` · message, over the messages to it.

    Attributes:
        base: [K, nodes], a θ / mass.
        mass: The mass of each node.
        heat: For each slot, the heat of the clique that sends its message.
        share: For each slot, that heat over the mass of the node that receives the message.
    """

    potentials: Potentials
    timetable: Timetable
    base: Tables
    mass: PerClique
    heat: PerClique
    share: PerClique

    @classmethod
    def of(cls, potentials: Potentials, timetable: Timetable) -> "Network":
        """Weigh the scores and the messages."""
        heats = [[group.weight * group.temperature] * len(group.nodes) for group in potentials.groups]
        heat = in_slots(timetable.routes, heats)
        mass = potentials.weight
        if potentials.temperature is not None:
            mass = mass * potentials.temperature + timetable.onto_nodes(heat)
        base = scale(potentials.scores, divide(potentials.weight, mass, 1.0))
        return cls(
            potentials, timetable, base, mass, heat, share=divide(heat, lanes(mass, timetable.receivers))
        )

    def marginals(self, messages: Tables) -> Softmax:
        """Normalise the beliefs. A node with no label left gets a uniform table, and its labels stay dead."""
        beliefs = self.base + self.timetable.onto_nodes(self.share * messages)
        beliefs = _where_alive(beliefs, beliefs)
        marginals = softmax(beliefs)
        return marginals._replace(logs=_where_alive(beliefs, marginals.logs))


def cavity(beliefs: Tables, messages: Tables) -> Tables:
    """Return what a node tells a clique: its belief, less that clique's own message."""
    return _where_alive(beliefs, beliefs - messages)


def _where_alive(beliefs: Tables, logs: Tables) -> Tables:
    return jnp.where(beliefs > DEAD, logs, FORBIDDEN)


class Window(NamedTuple):
    """Messages in consecutive slots, which are sent at once.

    Attributes:
        cliques: The senders, with the receiver's axis last in their tables, and only their other nodes.
        slots: The slots of those cliques' messages to their other nodes.
        first: The slot of the first message.
        receivers: The node that each message goes to.
        share: As in `Network`.
        wanted: Which messages count. The others are padding, or belong to another turn.
    """

    cliques: TemperedCliques
    slots: Ends
    first: Count
    receivers: Labels
    share: PerClique
    wanted: Mask

    def cut(self, by_slot: Array) -> Array:
        """Take these messages' columns."""
        return window(by_slot, self.first, len(self.wanted))


Senders = tuple[TemperedCliques, Ends]
"""The `cliques` and `slots` of a `Window`, for a whole route."""

State = tuple[Tables, Tables]
"""The beliefs [K, nodes] and the messages [K, slots]."""


def message(cliques: TemperedCliques, cavities: list[Tables]) -> Tables:
    """Return some cliques' messages along their last axis, given the cavities of their other nodes."""
    if len(cavities) == 1:
        return cliques.scores.cooled_message(cavities[0], cliques.temperature)
    matrices = cliques.matrices()
    others = outer_sum(*cavities).reshape(len(matrices), -1)
    return Tabled(matrices).cooled_message(others, cliques.temperature)


def _send(relaxation: PerClique, sent: Window, state: State) -> State:
    """Renew one window of messages, and move their receivers' beliefs by as much."""
    beliefs, messages = state
    new = _normalised(message(sent.cliques, _cavities(sent, beliefs, messages)), len(beliefs))
    # All is read before anything is written, or XLA would copy both arrays.
    new, belief_change = _relaxed(sent, sent.cut(messages), new, sent.cut(relaxation))
    return (
        add_in_lanes(beliefs, unfused(sent.receivers), belief_change),
        lax.dynamic_update_slice_in_dim(messages, new, sent.first, 1),
    )


# The steps of `_send`. Their hints to XLA change no value, and each was placed by a measurement.


def _cavities(sent: Window, beliefs: Tables, messages: Tables) -> list[Tables]:
    """Look up the cavity of each of the senders' other nodes."""
    ends = zip(unfused(sent.cliques.nodes), unfused(sent.slots), sent.cliques.scores.table, strict=False)
    return [
        fenced(cavity(lanes(beliefs, node), lanes(messages, slot)))[:length] for node, slot, length in ends
    ]


def _normalised(messages: Tables, labels: int) -> Tables:
    """Give each message a peak of 0, and so many labels."""
    messages = apart(messages)
    return pad_rows(messages - unless_forbidden(top(messages)), labels)


def _relaxed(sent: Window, old: Tables, new: Tables, relaxation: PerClique) -> tuple[Tables, Tables]:
    """Go part of the way to the new messages, or beyond them. Also return what that adds to the beliefs.

    A label that is dead stays so.
    """
    share, step = materialised(jnp.stack([sent.share, jnp.where(sent.wanted, relaxation, 0)]))
    old = apart(old)
    moved = jnp.where((old > DEAD) & (new > DEAD), new + (step - 1) * (new - old), FORBIDDEN)
    new = apart(jnp.where(step > 0, moved, old))
    return new, unfused(share * (new - old))


class Sweeper(Pytree):
    """A network whose cliques are laid out along each route, so that a turn reads one run of them."""

    network: Network
    senders: tuple[Senders, ...]

    @classmethod
    def of(cls, network: Network) -> "Sweeper":
        """Lay the cliques out."""

        def senders(route: Route) -> Senders:
            group = network.potentials.groups[route.group]
            others = np.delete(np.arange(len(group.nodes)), route.axis)
            cliques = group.replace(
                nodes=group.nodes[others], scores=group.scores.with_axis_last(route.axis), weight=None
            )
            return jax.tree.map(
                lambda array: array if array.shape[-1] == 1 else lanes(array, route.cliques),
                (cliques, network.timetable.slots[route.group][others]),
            )

        return cls(network, tuple(map(senders, network.timetable.routes)))

    def sweep(self, state: State, relaxation: PerClique = _WHOLE_WAY, *, half: bool = False) -> State:
        """Send every message once.

        Args:
            relaxation: For each slot, the share of the way to its new message that it goes.
            half: Whether to take only the first half of the turns.
        """
        take_turn = partial(self.each_window, partial(_send, relaxation))
        return self.network.timetable.each_turn(take_turn, state, half=half)

    def each_window(self, visit: Callable[[Window, Carry], Carry], turn: Count, carry: Carry) -> Carry:
        """Visit the messages of one turn, a window at a time."""
        network = self.network

        def visit_window(route: Route, senders: Senders, bounds: Array, index: Count, carry: Carry) -> Carry:
            start = bounds[0] + in_big_loop(index) * route.width
            first = jnp.minimum(start, len(route.cliques) - route.width)
            places = first + jnp.arange(route.width, dtype=np.int32)
            cliques, slots = window(senders, first, route.width)
            first += route.offset
            receivers, share = window((network.timetable.receivers, network.share), first, route.width)
            wanted = (places >= start) & (places < bounds[1]) & (share > 0)
            return visit(
                Window(
                    cliques=cliques, slots=slots, first=first, receivers=receivers, share=share, wanted=wanted
                ),
                carry,
            )

        for route, senders in zip(network.timetable.routes, self.senders, strict=True):
            bounds = window(route.starts, turn, 2)
            count = route.count_windows(bounds[1] - bounds[0])
            carry = lax.fori_loop(np.int32(0), count, partial(visit_window, route, senders, bounds), carry)
        return carry


def passed_up(sweeper: Sweeper, messages: Tables) -> Tables:
    """Renew the messages up the breadth-first order, after which the value is `TreeReweighted`'s bound."""
    return sweeper.sweep((sweeper.network.marginals(messages).logs, messages), half=True)[1]
