"""Mean field and Gibbs sampling. Both visit a colour at a time, and score each label given the other nodes.

Weights are 0 or 1. A forbidden entry counts as a vast penalty, so a node breaks as few cliques as it can.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import Count, Flag, Labels, NodeRows, PerClique, Scalar, Tables, constant, pad_lanes
from dalcrf._kernels.fusion import unfused
from dalcrf._kernels.platforms import ACCELERATED_ENTRIES, runs_on_accelerator
from dalcrf._kernels.sweeps import in_pieces
from dalcrf._kernels.tables import IN_BOUNDS, contract, lanes, largest, outer, sums, total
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


def gibbs(starts: Labels, potentials: Potentials, timetable: Timetable, key: Array, sweeps: Count) -> Labels:
    """Run a chain from each row of `starts`, and return where each ends."""
    sweeper = Sweeper.of(Network.of(potentials, timetable))
    scores = potentials.scores

    def given(labels: Labels, cliques: TemperedCliques) -> NodeRows:
        matrices = cliques.matrices()
        row = jnp.ravel_multi_index(
            list(lanes(labels, cliques.nodes)), cliques.scores.table[:-1], mode="clip"
        )
        return matrices.at[row, :, np.arange(len(row)) % matrices.shape[-1]].get(**IN_BOUNDS)

    def sweep(key: Array, index: Count, labels: Labels) -> Labels:
        uniforms = jax.random.uniform(jax.random.fold_in(key, index), labels.shape, scores.dtype)
        return _sweep(sweeper, given, partial(_draw, unfused(uniforms)), labels)

    def chain(start: tuple[Count, Labels]) -> Labels:
        index, labels = start
        return lax.fori_loop(np.int32(0), sweeps, partial(sweep, jax.random.fold_in(key, index)), labels)

    room = ACCELERATED_ENTRIES if runs_on_accelerator() else _CACHED_SCORES
    together = room // scores.size
    return lax.map(chain, (jnp.arange(len(starts)), starts), batch_size=together if together > 1 else None)


def _draw(uniforms: PerClique, logits: Tables) -> Labels:
    """Invert each node's cumulative distribution. Rounding cannot pick a label that has no probability."""
    chances = softmax(logits).tables
    before = contract("kl,ln->kn", jnp.tri(len(chances), k=-1, dtype=chances.dtype), chances)
    places = jnp.arange(len(chances), dtype=chances.dtype)[:, None]
    return largest(jnp.where((before <= uniforms) & (chances > 0), places, 0)).astype(np.int32)


def _mean_field(potentials: Potentials, timetable: Timetable, start: Labels) -> Tables:
    """Improve each node's marginals in turn, from a labelling, until they settle."""
    sweeper = Sweeper.of(Network.of(potentials, timetable))
    scores = potentials.scores

    def given(marginals: Tables, cliques: TemperedCliques) -> NodeRows:
        matrices = cliques.matrices()
        others = outer(*cliques.lines(marginals, cliques.nodes))
        return unfused(sums((matrices * others.reshape(len(matrices), 1, -1),), 0)[0]).T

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
    given: Callable[[Array, TemperedCliques], NodeRows],
    choose: Callable[[Tables], Array],
    state: Array,
) -> Array:
    """Renew every node's part of `state`, its label or its marginals, a colour at a time.

    Args:
        given: Scores the labels of some cliques' last axis, a row each, given the state of their other nodes.
        choose: Turns the total scores of the nodes' labels into their new state.
    """
    network = sweeper.network

    def take_turn(turn: Count, state: Array) -> Array:
        def add(sent: Window, scores: NodeRows) -> NodeRows:
            terms = pad_lanes(given(state, sent.cliques), scores.shape[1])
            receivers = jnp.where(sent.wanted, sent.receivers, len(scores))
            return scores.at[receivers].add(terms, mode="drop", wrap_negative_indices=False)

        scores = sweeper.each_window(add, turn, network.potentials.scores.T).T
        return jnp.where(network.timetable.colour == turn, choose(scores), state)

    return network.timetable.each_turn(take_turn, state)
