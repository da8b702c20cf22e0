"""Mean field and Gibbs sampling. Both visit a colour at a time, and score each label given the other nodes.

Weights are 0 or 1. A forbidden entry counts as a vast penalty, so a node breaks as few cliques as it can.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import Count, Flag, Labels, PerClique, Scalar, Tables, constant, pad_rows
from dalcrf._kernels.platforms import ACCELERATED_ENTRIES, runs_on_accelerator
from dalcrf._kernels.sweeps import in_pieces
from dalcrf._kernels.tables import add_in_lanes, first_largest, lanes, largest, outer, sums, total
from dalcrf._messages.sweep import (
    DEAD,
    Network,
    Potentials,
    Sweeper,
    TemperedCliques,
    Window,
    entropy,
    softmax,
)
from dalcrf._messages.timetable import Timetable
from dalcrf._method.roundoff import accurate_sum, epsilon, exp_log_error

_CACHED_SCORES = 1 << 12  # Chains run side by side on a CPU while their scores are this few.
_MOST_SWEEPS = 300
_SETTLED = 1e-4  # Mean field ends when no probability moves by more.

_Progress = tuple[Tables, Scalar, Count]  # The marginals, how far they last moved, and the sweeps taken.


def mean_field_bound(potentials: Potentials, timetable: Timetable, start: Labels) -> Scalar:
    """Return a lower bound on log Z: ⟨θ, ⊗ μ⟩ + Σ H(μ), at the μ to which a labelling leads."""
    marginals = _mean_field(constant(potentials), timetable, start)

    def expected_score(cliques: TemperedCliques, ends: list[Tables]) -> PerClique:
        return cliques.weight * total(cliques.scores.tables() * outer(*ends))

    terms = [potentials.weight * total(marginals * potentials.scores), potentials.weight * entropy(marginals)]
    for cliques in potentials.groups:
        ends = cliques.lines(marginals, cliques.nodes)
        terms.append(in_pieces(expected_score, cliques.entries, cliques, ends))
    value, rounding = accurate_sum(jnp.concatenate(terms))
    # Each table of μ adds up to 1 only within its rounding.
    rounding += 2 * epsilon(value) * potentials.weight.sum()
    most_ends = max(len(cliques.nodes) for cliques in potentials.groups)
    return jnp.where(value > DEAD, value - (2 + most_ends) * exp_log_error(value) * rounding, -np.inf)


def gibbs(potentials: Potentials, timetable: Timetable, starts: Labels, key: Array, sweeps: Count) -> Labels:
    """Run a chain from each row of `starts`, and return where each ends."""
    sweeper = Sweeper.of(Network.of(potentials, timetable))
    scores = potentials.scores

    def given(labels: Labels, cliques: TemperedCliques) -> Tables:
        row = jnp.ravel_multi_index(
            list(lanes(labels, cliques.nodes)), cliques.scores.table[:-1], mode="clip"
        )
        return jnp.take_along_axis(cliques.matrices(), row[None, None], 0, mode="promise_in_bounds")[0]

    def sweep(key: Array, index: Count, labels: Labels) -> Labels:
        noise = jax.random.gumbel(jax.random.fold_in(key, index), scores.shape[::-1], scores.dtype).T
        return _sweep(sweeper, given, lambda logits: first_largest(logits - largest(logits) + noise), labels)

    def chain(start: tuple[Count, Labels]) -> Labels:
        index, labels = start
        return lax.fori_loop(np.int32(0), sweeps, partial(sweep, jax.random.fold_in(key, index)), labels)

    room = ACCELERATED_ENTRIES if runs_on_accelerator() else _CACHED_SCORES
    together = room // scores.size
    return lax.map(chain, (jnp.arange(len(starts)), starts), batch_size=together if together > 1 else None)


def _mean_field(potentials: Potentials, timetable: Timetable, start: Labels) -> Tables:
    """Improve each node's marginals in turn, from a labelling, until they settle."""
    sweeper = Sweeper.of(Network.of(potentials, timetable))
    scores = potentials.scores

    def given(marginals: Tables, cliques: TemperedCliques) -> Tables:
        matrices = cliques.matrices()
        others = outer(*cliques.lines(marginals, cliques.nodes))
        return sums((matrices * others.reshape(len(matrices), 1, -1),), 0)[0]

    def sweep(state: _Progress) -> _Progress:
        marginals, _, count = state
        moved = _sweep(sweeper, given, lambda logits: softmax(logits).tables, marginals)
        return moved, abs(moved - marginals).max(), count + 1

    def unsettled(state: _Progress) -> Flag:
        _, movement, count = state
        return (movement > _SETTLED) & (count < _MOST_SWEEPS)

    marginals = jax.nn.one_hot(start, len(scores), dtype=scores.dtype, axis=0)
    return lax.while_loop(unsettled, sweep, (marginals, jnp.ones((), scores.dtype), jnp.int32(0)))[0]


def _sweep(
    sweeper: Sweeper,
    given: Callable[[Array, TemperedCliques], Tables],
    choose: Callable[[Tables], Array],
    state: Array,
) -> Array:
    """Renew every node's part of `state`, its label or its marginals, a colour at a time.

    Args:
        given: Scores the labels along some cliques' last axis, given the state of their other nodes.
        choose: Turns the total scores of the nodes' labels into their new state.
    """
    network = sweeper.network

    def take_turn(turn: Count, state: Array) -> Array:
        def add(sent: Window, scores: Tables) -> Tables:
            terms = pad_rows(given(state, sent.cliques), len(scores))
            return add_in_lanes(scores, sent.receivers, jnp.where(sent.wanted, terms, 0))

        scores = sweeper.each_window(add, turn, network.potentials.scores)
        return jnp.where(network.timetable.colour == turn, choose(scores), state)

    return network.timetable.each_turn(take_turn, state)
