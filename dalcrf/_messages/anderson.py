"""Sweeps under Anderson's acceleration, in each connected component by itself.

A sweep starts from the mixture of the last three results whose residuals, mixed alike, are the least. One
that doubles the residual is taken back. Belief propagation only mixes between results, which damps it:
going beyond them would lead it to saddle points.
"""

import enum
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.shapes import PerClique, Tables, Tensor, divide, namespace
from dalcrf._kernels.tables import lanes, materialised, total, totals, unfused
from dalcrf._messages.potentials import DEAD, Marginals
from dalcrf._messages.sweep import Sweeper

_OVER_RELAXATION = 1.6
_LEAST_RELAXATION = 0.01
_SHRINK, _GROW = 0.6, 1.03  # The changes of the relaxation after a plain sweep that failed, and otherwise.
_REACH = 100.0  # About the most by which a move may be multiplied.
_MOST_DAMPING = 0.8
_VAST = 1e15  # Larger changes come from labels that die.


class Kind(enum.Enum):
    """What a sweep is under an entropy."""

    DESCENT = "Block descent on a convex bound, which over-relaxing speeds up."
    REWEIGHTED = (
        "A pass up the breadth-first order, which gives the bound, and a pass down that may overshoot."
    )
    PROPAGATION = "Belief propagation, which bounds nothing."


# Mixing after each sweep of a descent would cost more, and in float32 would mix its rounding errors.
_SWEEPS = {Kind.DESCENT: 3, Kind.REWEIGHTED: 1, Kind.PROPAGATION: 1}


class Search(NamedTuple):
    """Where the search for the messages stands. Arrays over nodes hold a component's value at its root.

    Attributes:
        messages: The last result that was accepted.
        moves: The last two differences between results, the latest first.
        residual: What the last sweep changed, less a constant in each message.
        residual_change: That less the residual before it.
        mixture: [2, nodes], the shares of the `moves` to take back before the next sweep.
        size: The weighted square of the residual.
        age: The sweeps since one was taken back, up to 2.
        relaxation: That of the next sweep, or 0 if the component is solved.
    """

    messages: Tables
    moves: tuple[Tables, Tables]
    residual: Tables
    residual_change: Tables
    mixture: Tensor
    size: PerClique
    age: Tensor
    relaxation: PerClique

    @classmethod
    def at(cls, messages: Tables, relaxation: PerClique) -> "Search":
        """Start with no history."""
        xp = namespace(messages, relaxation)
        return cls(
            messages=messages,
            moves=(xp.zeros_like(messages), xp.zeros_like(messages)),
            residual=xp.zeros_like(messages),
            residual_change=xp.zeros_like(messages),
            mixture=xp.zeros((2, len(relaxation)), relaxation.dtype),
            size=xp.zeros_like(relaxation),
            age=xp.zeros(len(relaxation), np.int32),
            relaxation=relaxation,
        )


def full_relaxation(kind: Kind) -> float:
    """Return the relaxation of sweeps that go well."""
    return _OVER_RELAXATION if kind is Kind.DESCENT else 1.0


def accelerated_sweep(sweeper: Sweeper, kind: Kind, search: Search) -> Search:
    """Mix, sweep, and choose the next mixture."""
    network = sweeper.network
    timetable = network.timetable
    component = lanes(timetable.root, timetable.receivers)
    relaxation = lanes(search.relaxation, component)
    heat = network.heat
    if kind is Kind.REWEIGHTED:  # The messages down decide those up.
        upward = timetable.turn < timetable.turns // 2
        relaxation = jnp.where(upward, 1, relaxation)
        heat = jnp.where(upward, 0, heat)

    latest, earlier = materialised(lanes(search.mixture, component))
    start = search.messages - latest * search.moves[0] - earlier * search.moves[1]
    before = Marginals.of(network.beliefs(start))
    beliefs, messages = lax.fori_loop(
        0, _SWEEPS[kind], lambda _, now: sweeper.sweep(now[0], now[1], relaxation), (before.logs, start)
    )
    if (lowest := network.potentials.lowest) is not None:
        # Around a loop of hard constraints messages can double for ever, and would then pass for dead.
        messages = jnp.where(messages > DEAD, jnp.maximum(messages, lowest), messages)

    probabilities = (before.tables + Marginals.of(beliefs).tables) / 2
    probabilities = unfused(lanes(probabilities, timetable.receivers))
    residual = _change(start, messages)
    residual = residual - materialised(total(probabilities * residual))
    change = residual - search.residual
    pairs = itertools.combinations_with_replacement((residual, change, search.residual_change), 2)
    by_slot = jnp.stack(totals(*(probabilities * first * second for first, second in pairs)))
    products = _Products(*timetable.onto_roots(timetable.onto_nodes(materialised(heat * by_slot))))

    failed = (search.age > 0) & ~(products.size <= 2 * search.size) & (kind is not Kind.PROPAGATION)
    usable = jnp.where(failed, 0, search.age)
    factor = jnp.where(failed, jnp.where(search.age == 1, _SHRINK, 1), _GROW)
    least = 1.0 if kind is Kind.DESCENT else _LEAST_RELAXATION
    next_relaxation = jnp.clip(search.relaxation * factor, least, full_relaxation(kind))
    return Search(
        messages=jnp.where(
            unfused(lanes(failed.astype(heat.dtype), component)) > 0, search.messages, messages
        ),
        moves=(_change(search.messages, messages), search.moves[0]),
        residual=residual,
        residual_change=change,
        mixture=_damping(products, usable) if kind is Kind.PROPAGATION else _mixture(products, usable),
        size=products.size,
        age=jnp.where(failed, 0, jnp.minimum(search.age + 1, 2)),
        relaxation=jnp.where(search.relaxation > 0, next_relaxation, 0),
    )


class _Products(NamedTuple):
    """Each component's inner products of the residual r, its latest change u and the change v before that."""

    size: PerClique
    ru: PerClique
    rv: PerClique
    uu: PerClique
    uv: PerClique
    vv: PerClique


def _mixture(products: _Products, usable: Tensor) -> Tensor:
    """Minimise ‖r - m₁u - m₂v‖² and a small penalty on m, with so many of the changes."""
    ridge = products.size / _REACH**2 + 1e-5 * (products.uu + (usable > 1) * products.vv)
    scale = divide(1.0, products.uu + ridge)
    ru = jnp.where(usable > 0, products.ru * scale, 0)
    rv, uv = (jnp.where(usable > 1, product * scale, 0) for product in (products.rv, products.uv))
    second = divide(rv - uv * ru, (products.vv + ridge) * scale - uv**2)
    return jnp.stack([ru - uv * second, second])


def _damping(products: _Products, usable: Tensor) -> Tensor:
    """Minimise ‖r - m u‖² between the last two results."""
    share = jnp.clip(divide(products.ru, products.uu), 0, _MOST_DAMPING)
    return jnp.stack([jnp.where(usable > 0, share, 0), jnp.zeros_like(share)])


def _change(old: Tables, new: Tables) -> Tables:
    change = new - old
    return jnp.where(jnp.abs(change) < _VAST, change, 0)
