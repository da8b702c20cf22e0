"""A fixed point of the messages as a function of the potentials: its marginals, tables and value.

The nodes' marginals μ and the cavities x make this function stationary:

    Σ_c a_c t_c log Σ exp(θ_c / t_c + Σ x) + Σ_s [⟨μ_s, a_s θ_s - Σ a_c t_c x⟩ + a_s t_s H(μ_s)]

So they answer a change of its gradient by a symmetric map, and one linear solve serves both modes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dalcrf._data.shapes import PerClique, Scalar, Tables, constant, divide
from dalcrf._kernels.platforms import in_pieces
from dalcrf._kernels.tables import axis_sums, lanes, padded_line, total
from dalcrf._messages.certificate import Surroundings, cavities_of, repaired, surroundings, table
from dalcrf._messages.potentials import DEAD, Marginals, Network, Potentials, TemperedCliques, entropy
from dalcrf._messages.sweep import Sweeper
from dalcrf._messages.timetable import Timetable
from dalcrf._method.roundoff import epsilon
from dalcrf._runtime.derivatives import conjugate_residuals, self_adjoint, with_derivative

_MEMORY, _MOST_STEPS = 24, 2400  # The directions that the linear solve keeps, and those that it may try.
_TINY = 1e-30  # A label with less probability does not move.


class FixedPoint(NamedTuple):
    """The nodes' marginals [K, nodes], and the cavities [K, slots]."""

    nodes: Tables
    cavities: Tables


def clique_tables(potentials: Potentials, timetable: Timetable, found: FixedPoint) -> list[Tables]:
    """Return each group's tables. They are repaired, and move as they would without that."""
    return _over_cliques(partial(_tables, potentials.forbidden), potentials, timetable, found)


def fixed_point_value(
    potentials: Potentials, timetable: Timetable, messages: Tables, value: Scalar
) -> Scalar:
    """Return `value`, with the derivative of the objective at the fixed point, by Danskin's theorem."""
    return with_derivative(value, _value_tangent, potentials, timetable, messages)


@jax.jit
def _value_tangent(
    potentials: Potentials, tangent: Potentials, timetable: Timetable, messages: Tables
) -> Scalar:
    found = fixed_point(potentials, timetable, messages)

    def terms(moving: TemperedCliques, held: TemperedCliques, ends: Surroundings) -> PerClique:
        tables = _tables(potentials.forbidden, held, ends)
        return moving.weight * (total(tables * moving.scores.tables()) + held.heat * entropy(tables))

    def objective(moving: Potentials) -> Scalar:
        network = Network.of(moving, timetable)
        heat = network.mass - timetable.onto_nodes(network.heat)
        value = (moving.weight * total(found.nodes * moving.scores) + heat * entropy(found.nodes)).sum()
        for own, held, slots in zip(moving.groups, potentials.groups, timetable.slots, strict=True):
            value += in_pieces(
                terms, math.prod(held.shape), own, held, surroundings(held, slots, *found)
            ).sum()
        return value

    return jax.jvp(objective, (potentials,), (tangent,))[1]


@jax.jit
def _fixed_point_tangent(
    inputs: Potentials, tangent: Potentials, timetable: Timetable, messages: Tables
) -> FixedPoint:
    potentials = constant(inputs)
    network = Network.of(potentials, timetable)
    marginals = Marginals.of(network.beliefs(messages))
    found = fixed_point(potentials, timetable, messages)
    alive = marginals.tables > _TINY

    def lines(cliques: TemperedCliques, ends: Surroundings) -> list[Tables]:
        tables = table(cliques, ends.cavities).values
        return [padded_line(axis_sums((tables,), axis)[0], len(messages)) for axis in range(tables.ndim - 1)]

    def gradient(moving: Potentials) -> FixedPoint:
        """Return the part of the stationary function's gradient that can change, in μ and in x."""
        moved = Network.of(moving, timetable)
        received = timetable.onto_nodes(moved.heat * jnp.where(messages > DEAD, messages, 0))
        on_nodes = moving.weight * moving.scores + received - moved.mass * marginals.logs
        on_slots = timetable.in_slots(_over_cliques(lines, moving, timetable, found))
        return FixedPoint(nodes=jnp.where(alive, on_nodes, 0), cavities=network.heat * on_slots)

    held, forces = jax.jvp(gradient, (potentials,), (tangent,))
    return self_adjoint(partial(_response, network, messages, held.cavities), forces, inputs)


def _response(network: Network, messages: Tables, sent_mass: Tables, forces: FixedPoint) -> FixedPoint:
    """Solve for the change that keeps the messages a fixed point. It is NaN if the solve fails."""
    sweeper = Sweeper.of(network)
    marginals = Marginals.of(network.beliefs(messages))
    probabilities = lanes(marginals.tables, network.timetable.receivers)
    # In these units a message's change counts as much as the probability that it moves.
    unit = jnp.where(probabilities > _TINY, jnp.sqrt(network.heat * probabilities), 0)
    base_change = jnp.where(marginals.tables > _TINY, forces.nodes * divide(1.0, network.mass), 0)
    bias = forces.cavities * jnp.where(sent_mass > _TINY, divide(1.0, sent_mass), 0)

    def belief_change(base_change: Tables, change: Tables) -> Tables:
        return base_change + network.timetable.onto_nodes(network.share * change)

    def swept(beliefs: Tables, messages: Tables, bias: Tables) -> Tables:
        return sweeper.sweep(beliefs, messages, jnp.ones_like(network.share), bias=bias)[1]

    def next_change(base_change: Tables, bias: Tables, scaled_change: Tables) -> Tables:
        change = scaled_change * divide(1.0, unit)
        primals = marginals.logs, messages, jnp.zeros_like(messages)
        change = jax.jvp(swept, primals, (belief_change(base_change, change), change, bias))[1]
        return unit * (change - total(probabilities * change))

    def unexplained(scaled_change: Tables) -> Tables:
        return scaled_change - next_change(0 * base_change, 0 * bias, scaled_change)

    direct = next_change(base_change, bias, jnp.zeros_like(messages))
    eps = epsilon(messages)
    found = conjugate_residuals(
        unexplained, direct, memory=_MEMORY, steps=_MOST_STEPS, aim=eps**0.75, limit=eps**0.4
    )
    change = found * divide(1.0, unit)
    beliefs = belief_change(base_change, change)
    beliefs = beliefs - total(marginals.tables * beliefs)
    cavities = jnp.where(unit > 0, lanes(beliefs, network.timetable.receivers) - change, 0)
    return FixedPoint(nodes=marginals.tables * beliefs, cavities=cavities)


def _over_cliques(
    function: Callable[[TemperedCliques, Surroundings], Any],
    potentials: Potentials,
    timetable: Timetable,
    found: FixedPoint,
) -> list[Any]:
    """Apply a function that forms tables to each group, a few cliques at a time."""
    return [
        in_pieces(function, math.prod(own.shape), own, surroundings(own, slots, *found))
        for own, slots in zip(potentials.groups, timetable.slots, strict=True)
    ]


def _tables(forbidden: Scalar | None, cliques: TemperedCliques, ends: Surroundings) -> Tables:
    tables = table(cliques, ends.cavities).values
    agreeing = repaired(*constant((cliques, tables, ends, forbidden)))[0]
    return agreeing + (tables - constant(tables))


def fixed_point(potentials: Potentials, timetable: Timetable, messages: Tables) -> FixedPoint:
    """Read the marginals and the cavities from messages that have settled."""
    marginals = Marginals.of(Network.of(constant(potentials), timetable).beliefs(messages))
    point = FixedPoint(nodes=marginals.tables, cavities=cavities_of(timetable, marginals, messages))
    return with_derivative(point, _fixed_point_tangent, potentials, timetable, messages)
