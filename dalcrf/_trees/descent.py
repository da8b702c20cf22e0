"""Lowering the tree-reweighted bound on a graph with loops.

Replacing the messages by those of the next pass is a descent direction, but can overshoot for ever where
the scores are frustrated, and crawls where they are strong. So each connected component has a step size of
its own and Nesterov's momentum, and takes back any move that raised its bound.
"""

from typing import NamedTuple

import jax.numpy as jnp

from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import PerClique, Tables
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._method.roundoff import epsilon
from dalcrf._trees.reweighted import Beliefs, Field, sum_product

_SHRINK, _GROW, _LEAST_STEP = 0.6, 1.03, 1e-3


class Descent(NamedTuple):
    """Where the search for the best messages stands. Arrays over nodes hold a component's value at its root.

    Attributes:
        messages: [K, slots], those to try next.
        move: What led to them.
        direction: The change that a plain pass asked of the messages before them.
        step: The share of that change to take.
        since_restart: The moves since momentum was last dropped.
        bound: That of the messages before.
    """

    messages: Tables
    move: Tables
    direction: Tables
    step: PerClique
    since_restart: PerClique
    bound: PerClique

    @classmethod
    def at(cls, messages: Tables, step: PerClique) -> "Descent":
        """Start with no momentum."""
        still = jnp.zeros_like(messages)
        return cls(messages, still, still, step, jnp.zeros_like(step), jnp.full_like(step, jnp.inf))


def descend(field: Field, state: Descent) -> tuple[Descent, Beliefs]:
    """Take one pass each way from the state's messages. Return the next state, and what the passes found."""
    plan, beliefs = field.schedule, sum_product(field, state.messages)
    component, chances = plan.root[plan.later], beliefs.nodes[:, plan.later] * plan.live
    forbidden = beliefs.messages <= FORBIDDEN / 2
    direction = centred(jnp.where(forbidden, 0, beliefs.messages - state.messages), chances)

    def dot(first: Tables, second: Tables) -> PerClique:
        return sum_by(component, (chances * first * second).sum(0) / field.temperature(), len(plan.root))

    bound, size = (
        sum_by(plan.root, terms, len(plan.root)) for terms in (beliefs.bounds, abs(beliefs.bounds))
    )
    rose = bound > state.bound + 3 * epsilon(size) * size
    lengths = dot(direction, direction) * dot(state.direction, state.direction)
    overshot = (rose & (state.since_restart < 2)) | (dot(direction, state.direction) < -jnp.sqrt(lengths) / 2)
    step = jnp.clip(state.step * jnp.where(overshot, _SHRINK, _GROW), _LEAST_STEP, 1)
    since_restart = jnp.where(rose | (dot(direction, state.move) < 0), 0, state.since_restart + 1)

    back, own_step = rose[component], step[component]
    direction = jnp.where(back, state.direction, direction)
    momentum = (since_restart / (since_restart + 3))[component] * (
        state.move + own_step * (direction - state.direction)
    )
    move = own_step * direction + momentum
    # Constants would pile up in the messages, and cost the bound its precision.
    messages = centred(jnp.where(forbidden, 0, state.messages - back * state.move + move), chances)
    messages = jnp.where(forbidden, FORBIDDEN, messages)
    # After taking a move back, the bound is measured afresh, so that rounding cannot refuse every move.
    bound = jnp.where(rose, jnp.where(step > _LEAST_STEP, state.bound, jnp.inf), bound)
    return Descent(messages, move, direction, step, since_restart, bound), beliefs


def centred(messages: Tables, chances: Tables) -> Tables:
    """Take from each message, or its change, its mean, since a constant changes nothing."""
    return messages - (chances * messages).sum(0)
