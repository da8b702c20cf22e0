"""The problem that messages solve, in units of γ: the maximum over the local polytope of

    Σ_c a_c [⟨θ_c, μ_c⟩ + t_c H(μ_c)]

over the nodes and the cliques c, with weights a. An entropy is a choice of the temperatures t. Below, a
node's `mass` is the sum of a · t over itself and its cliques.
"""

from typing import NamedTuple

import jax.numpy as jnp

from dalcrf._data.shapes import FORBIDDEN, Ends, PerClique, Pytree, Scalar, Tables, divide, scale
from dalcrf._kernels.maxima import log_alone, softmax_and_logs
from dalcrf._kernels.tables import lanes, largest, total
from dalcrf._messages.timetable import Timetable
from dalcrf._method.pair_scores import PairScores

DEAD = -1e20
"""A logarithm below this is that of a label which no point of the polytope gives any probability."""


class TemperedCliques(Pytree):
    """The edges, or a group of factors, with the clique axis last.

    Attributes:
        nodes: [ends, cliques], with valid nodes in padding too.
        scores: θ, no lower than `FORBIDDEN`.
        weight: a, which is 0 for padding.
        temperature: t, or None if it is 1.
    """

    nodes: Ends
    scores: PairScores
    weight: PerClique
    temperature: PerClique | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a table."""
        return self.scores.table

    @property
    def heat(self) -> PerClique | float:
        """t, as a number."""
        return 1.0 if self.temperature is None else self.temperature


class Potentials(Pytree):
    """Scores, weights and temperatures. The solution has derivatives in the first two.

    Attributes:
        scores: [K, nodes], θ of the nodes, no lower than `FORBIDDEN`.
        weight: a of the nodes.
        temperature: t of the nodes, or None if with those of their cliques it adds up to 1.
        groups: The edges, and then each group of factors.
        forbidden: The score under which a repair must leave an entry no mass, if any is so low.
        lowest: Under belief propagation with forbidden entries, the least that a live message may be.
    """

    scores: Tables
    weight: PerClique
    temperature: PerClique | None
    groups: tuple[TemperedCliques, ...]
    forbidden: Scalar | None = None
    lowest: Scalar | None = None


class Network(Pytree):
    """Potentials on a timetable. A node's belief is `base` + Σ `share` · message, over the messages to it.

    Attributes:
        base: [K, nodes], a θ / mass.
        mass: Each node's.
        heat: For each slot, a · t of its clique.
        share: For each slot, that over its receiver's mass.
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
        heat = timetable.in_slots([[own.weight * own.heat] * len(own.nodes) for own in potentials.groups])
        mass = potentials.weight
        if potentials.temperature is not None:
            mass = mass * potentials.temperature + timetable.onto_nodes(heat)
        return cls(
            potentials=potentials,
            timetable=timetable,
            base=scale(potentials.scores, divide(potentials.weight, mass, 1.0)),
            mass=mass,
            heat=heat,
            share=divide(heat, lanes(mass, timetable.receivers)),
        )

    def beliefs(self, messages: Tables) -> Tables:
        """Return the logarithms of the nodes' marginals, up to a constant for each."""
        return _flushed(self.base + self.timetable.onto_nodes(self.share * messages))


class Marginals(NamedTuple):
    """The nodes' marginals [K, nodes], their logarithms, and the constant that was taken from the beliefs."""

    tables: Tables
    logs: Tables
    normaliser: PerClique

    @classmethod
    def of(cls, beliefs: Tables) -> "Marginals":
        """Normalise beliefs. A node with no label left gets the uniform table, and its labels stay dead."""
        tables, logs = softmax_and_logs(beliefs)
        normaliser = largest(beliefs) - largest(logs)
        return cls(tables=tables, logs=jnp.where(beliefs > DEAD, logs, FORBIDDEN), normaliser=normaliser)


def cavity(beliefs: Tables, messages: Tables) -> Tables:
    """Return what a node tells a clique: its belief, less that clique's own message."""
    return jnp.where(beliefs > DEAD, beliefs - messages, FORBIDDEN)


def entropy(tables: Tables) -> PerClique:
    """Return Shannon's entropy of each table."""
    return -total(tables * log_alone(jnp.maximum(tables, 1e-30)))


def _flushed(logs: Tables) -> Tables:
    return jnp.where(logs > DEAD, logs, FORBIDDEN)
