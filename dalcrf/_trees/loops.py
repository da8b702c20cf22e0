"""A block of examples with loops, whose marginals come from sweeps of messages."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from dalcrf._data.pytree import Pytree
from dalcrf._data.shapes import EdgeTables, Ends, NodeRows, PerClique, Tables
from dalcrf._kernels.pair_scores import Tabled
from dalcrf._messages.anderson import Kind, Search, accelerated_sweep
from dalcrf._messages.potentials import Cliques, Network, Potentials
from dalcrf._messages.solver import passed_up
from dalcrf._messages.sweep import Sweeper
from dalcrf._messages.timetable import Timetable

_SWEEPS = 3  # In each visit to a block.


class Messages(NamedTuple):
    """What a block keeps of its `Search` between visits."""

    values: Tables
    relaxation: PerClique


class Loops(Pytree):
    """A block's edges.

    Attributes:
        ends: [2, edges], with valid nodes in padding too.
        appearances: Each edge's ρ.
    """

    timetable: Timetable
    ends: Ends
    appearances: PerClique

    def first_messages(self, labels: int) -> Messages:
        """Return the messages with which a block starts."""
        return Messages(
            values=jnp.zeros_like(self.appearances, shape=(labels, len(self.timetable.receivers))),
            relaxation=jnp.ones_like(self.appearances, shape=len(self.timetable.root)),
        )

    def potentials(
        self, scores: NodeRows, tables: EdgeTables, weight: PerClique, edge_weight: PerClique
    ) -> Potentials:
        """Take scores in units of γ. Learning forbids no pair, so every table can be repaired."""
        edges = Cliques(
            nodes=self.ends, scores=Tabled(tables), weight=edge_weight, temperature=self.appearances
        )
        return Potentials(scores=scores.T, weight=weight, temperature=None, groups=(edges,))


def improved(network: Network, messages: Messages) -> Messages:
    """Take a few sweeps, and end where the value is a bound."""
    sweeper = Sweeper.of(network)
    search = lax.fori_loop(
        0,
        _SWEEPS,
        lambda _, search: accelerated_sweep(sweeper, Kind.REWEIGHTED, search),
        Search.at(*messages),
    )
    return Messages(values=passed_up(sweeper, search.messages), relaxation=search.relaxation)
