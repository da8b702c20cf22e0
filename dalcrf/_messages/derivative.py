"""A fixed point of the messages as a function of the potentials: its marginals, tables and value.

The nodes' marginals μ and the cavities x make this function stationary:

    Σ_c a_c t_c log Σ exp(θ_c / t_c + Σ x) + Σ_s [⟨μ_s, a_s θ_s - Σ a_c t_c x⟩ + a_s t_s H(μ_s)]

So they answer a change of its gradient by a symmetric map, and one linear solve serves both modes.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from dalcrf._data.arrays import PerClique, Scalar, Tables, constant, divide, pad_rows
from dalcrf._kernels.fusion import apart, fenced, materialised, unfused
from dalcrf._kernels.tables import add_in_lanes, lanes, total
from dalcrf._messages.certificate import NodeSide, Surroundings, axis_marginals, node_side, over_cliques
from dalcrf._messages.sweep import (
    DEAD,
    Network,
    Potentials,
    State,
    Sweeper,
    TemperedCliques,
    Window,
    entropy,
    message,
)
from dalcrf._messages.timetable import Timetable, in_slots
from dalcrf._method.roundoff import epsilon
from dalcrf._runtime.derivatives import conjugate_residuals, self_adjoint, with_derivative

_MEMORY = 24  # The linear solve keeps so many directions, or a third of them if they are large.
_LARGE = 1 << 18  # With more entries, 24 directions cost more time and memory than the steps that they save.
_MOST_STEPS = 2400
_TINY = 1e-30  # A label with less probability does not move.


def fixed_point(potentials: Potentials, timetable: Timetable, messages: Tables) -> NodeSide:
    """Read the marginals and the cavities from messages that have settled, as functions of the potentials."""
    marginals = Network.of(constant(potentials), timetable).marginals(messages)
    point = node_side(timetable, marginals, messages)
    return with_derivative(point, _fixed_point_tangent, potentials, timetable, messages)


def clique_tables(potentials: Potentials, timetable: Timetable, point: NodeSide) -> list[Tables]:
    """Return each group's tables. They are repaired, and move as they would without that."""
    return over_cliques(partial(_tables, potentials.forbidden), potentials, timetable, point)


def fixed_point_value(
    potentials: Potentials, timetable: Timetable, messages: Tables, value: Scalar
) -> Scalar:
    """Return `value`, with the derivative of the objective at the fixed point, by Danskin's theorem."""
    return with_derivative(value, _value_tangent, potentials, timetable, messages)


def _tables(forbidden: Scalar | None, around: Surroundings) -> Tables:
    tables = around.softmax().tables
    agreeing, _ = Surroundings.repaired(*constant((around, tables, forbidden)))
    return agreeing + (tables - constant(tables))


@jax.jit
def _value_tangent(
    potentials: Potentials, tangent: Potentials, timetable: Timetable, messages: Tables
) -> Scalar:
    point = fixed_point(potentials, timetable, messages)

    def terms(around: Surroundings, moving: TemperedCliques) -> PerClique:
        tables = _tables(potentials.forbidden, around)
        return moving.weight * (
            total(tables * moving.scores.tables()) + around.cliques.temperature * entropy(tables)
        )

    def objective(moving: Potentials) -> Scalar:
        network = Network.of(moving, timetable)
        node_heat = network.mass - timetable.onto_nodes(network.heat)
        on_nodes = moving.weight * total(point.nodes * moving.scores) + node_heat * entropy(point.nodes)
        on_cliques = over_cliques(terms, potentials, timetable, point, moving.groups)
        return sum(map(jnp.sum, on_cliques), on_nodes.sum())

    return jax.jvp(objective, (potentials,), (tangent,))[1]


@jax.jit
def _fixed_point_tangent(
    inputs: Potentials, tangent: Potentials, timetable: Timetable, messages: Tables
) -> NodeSide:
    potentials = constant(inputs)
    network = Network.of(potentials, timetable)
    marginals = network.marginals(messages)
    point = node_side(timetable, marginals, messages)

    def implied(around: Surroundings) -> list[Tables]:
        return [pad_rows(line, len(messages)) for line in axis_marginals(around.softmax().tables)]

    def gradient(moving: Potentials) -> NodeSide:
        """Return the part of the stationary function's gradient that can change, in μ and in x."""
        moved = Network.of(moving, timetable)
        received = timetable.onto_nodes(moved.heat * jnp.where(messages > DEAD, messages, 0))
        on_nodes = moving.weight * moving.scores + received - moved.mass * marginals.logs
        on_slots = in_slots(timetable.routes, over_cliques(implied, moving, timetable, point))
        return NodeSide(jnp.where(point.nodes > _TINY, on_nodes, 0), network.heat * on_slots)

    at_rest, forces = jax.jvp(gradient, (potentials,), (tangent,))
    return self_adjoint(partial(_response, network, point, at_rest.cavities), forces, inputs)


def _response(network: Network, point: NodeSide, sent_mass: Tables, forces: NodeSide) -> NodeSide:
    """Solve for the change that keeps the messages a fixed point. It is NaN if the solve fails.

    Args:
        sent_mass: For each slot, its clique's heat times the marginal that the clique's table implies.
        forces: The change of the stationary function's gradient.
    """
    sweeper = Sweeper.of(network)
    timetable = network.timetable
    probabilities = lanes(point.nodes, timetable.receivers)
    # In these units a message's change counts as much as the probability that it moves.
    unit = jnp.where(probabilities > _TINY, jnp.sqrt(network.heat * probabilities), 0)
    per_unit = divide(1.0, unit)
    base_change = jnp.where(point.nodes > _TINY, forces.nodes * divide(1.0, network.mass), 0)
    bias = forces.cavities * jnp.where(sent_mass > _TINY, divide(1.0, sent_mass), 0)

    def swept(base_change: Tables, bias: Tables | None, change: Tables) -> Tables:
        beliefs = base_change + timetable.onto_nodes(network.share * change)
        take_turn = partial(sweeper.each_window, partial(_send_change, point.cavities, probabilities, bias))
        return timetable.each_turn(take_turn, (beliefs, change))[1]

    def unexplained(scaled_change: Tables) -> Tables:
        return scaled_change - unit * swept(0, None, scaled_change * per_unit)

    direct = unit * swept(base_change, bias, jnp.zeros_like(unit))
    eps = epsilon(unit)
    memory = _MEMORY // 3 if unit.size > _LARGE else _MEMORY
    change = per_unit * conjugate_residuals(
        unexplained, direct, memory=memory, steps=_MOST_STEPS, aim=eps**0.75, limit=eps**0.4
    )
    beliefs = base_change + timetable.onto_nodes(network.share * change)
    beliefs -= total(point.nodes * beliefs)
    cavities = jnp.where(unit > 0, lanes(beliefs, timetable.receivers) - change, 0)
    return NodeSide(point.nodes * beliefs, cavities)


def _send_change(
    cavities: Tables, probabilities: Tables, bias: Tables | None, sent: Window, changes: State
) -> State:
    """Renew the changes of one window of messages, by the derivative of `message` at the given cavities.

    Each has a mean of 0 under the `probabilities` of its receiver, and the `bias` is added to it.
    """
    beliefs, messages = changes
    lines = sent.cliques.lines
    slots = unfused(sent.slots)
    ends = zip(lines(beliefs, unfused(sent.cliques.nodes)), lines(messages, slots), strict=True)
    moves = [fenced(belief - received) for belief, received in ends]
    _, new = jax.jvp(partial(message, sent.cliques), ([*map(fenced, lines(cavities, slots))],), (moves,))
    new = pad_rows(apart(new), len(beliefs)) + (0 if bias is None else sent.cut(bias))
    weights = apart(sent.cut(probabilities))
    new = apart(jnp.where(weights > _TINY, new, 0))
    # All is read before anything is written, or XLA would copy both arrays.
    old = apart(sent.cut(messages))
    new = apart(jnp.where(sent.wanted, new - materialised(total(weights * new)), old))
    return (
        add_in_lanes(beliefs, unfused(sent.receivers), unfused(materialised(sent.share) * (new - old))),
        lax.dynamic_update_slice_in_dim(messages, new, sent.first, 1),
    )
