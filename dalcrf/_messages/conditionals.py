"""Mean field and Gibbs sampling. Both visit a colour at a time, and score each label given the other nodes.

Weights are 0 or 1. A forbidden entry counts as a vast penalty, so a node breaks as few cliques as it can.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.shapes import Count, Ends, Labels, Mask, PerClique, Scalar, Tables, constant
from dalcrf._kernels.maxima import softmax_and_logs
from dalcrf._kernels.platforms import ACCELERATED_ENTRIES, in_pieces, runs_on_accelerator, window
from dalcrf._kernels.tables import (
    add_in_lanes,
    first_largest,
    lanes,
    largest,
    outer,
    padded_line,
    sums,
    total,
)
from dalcrf._messages.potentials import DEAD, Network, Potentials, TemperedCliques, entropy
from dalcrf._messages.sweep import Sweeper
from dalcrf._messages.timetable import Route, Timetable, each_chunk, each_turn
from dalcrf._method.roundoff import accurate_sum, epsilon, exp_log_error

_CACHED_SCORES = 1 << 12  # Chains run side by side on a CPU while their scores are this few.
_MOST_SWEEPS = 300
_SETTLED = 1e-4  # Mean field ends when no probability moves by more.

Condition = Callable[[Tables, Ends, Sequence[int]], Tables]
"""Takes tables [rows, k, cliques], and the nodes and lengths of the rows' axes. Gives [k, cliques]."""


def mean_field_bound(potentials: Potentials, timetable: Timetable, start: Labels) -> Scalar:
    """Return a lower bound on log Z: ⟨θ, ⊗ μ⟩ + Σ H(μ), at the μ to which a labelling leads."""
    marginals = _mean_field(Sweeper.of(Network.of(constant(potentials), timetable)), start)

    def expected_score(cliques: TemperedCliques, ends: list[Tables]) -> PerClique:
        return cliques.weight * total(cliques.scores.tables() * outer(*ends))

    terms = [potentials.weight * total(marginals * potentials.scores), potentials.weight * entropy(marginals)]
    for cliques in potentials.groups:
        ends = _at_ends(marginals, cliques.nodes, cliques.shape)
        terms.append(in_pieces(expected_score, math.prod(cliques.shape), cliques, ends))
    value, rounding = accurate_sum(jnp.concatenate(terms))
    # Each table of μ adds up to 1 only within its rounding.
    rounding += 2 * epsilon(value) * potentials.weight.sum()
    most_ends = max(len(cliques.nodes) for cliques in potentials.groups)
    return jnp.where(value > DEAD, value - (2 + most_ends) * exp_log_error(value) * rounding, -np.inf)


def gibbs(potentials: Potentials, timetable: Timetable, starts: Labels, key: Array, sweeps: Count) -> Labels:
    """Run a chain from each row of `starts`, and return where each ends."""
    sweeper = Sweeper.of(Network.of(potentials, timetable))

    def scores_at(labels: Labels, tables: Tables, nodes: Ends, lengths: Sequence[int]) -> Tables:
        row = jnp.ravel_multi_index(list(lanes(labels, nodes)), lengths, mode="clip")
        return jnp.take_along_axis(tables, row[None, None], 0, mode="promise_in_bounds")[0]

    def sweep(key: Array, index: Count, labels: Labels) -> Labels:
        scores = potentials.scores
        noise = jax.random.gumbel(jax.random.fold_in(key, index), scores.shape[::-1], scores.dtype).T

        def draw(turn: Count, labels: Labels) -> Labels:
            scores = _conditional_scores(sweeper, turn, partial(scores_at, labels))
            return jnp.where(
                timetable.colour == turn, first_largest(scores - largest(scores) + noise), labels
            )

        return each_turn(timetable, draw, labels)

    def chain(start: tuple[Count, Labels]) -> Labels:
        index, labels = start
        return lax.fori_loop(np.int32(0), sweeps, partial(sweep, jax.random.fold_in(key, index)), labels)

    room = ACCELERATED_ENTRIES if runs_on_accelerator() else _CACHED_SCORES
    together = room // potentials.scores.size
    return lax.map(chain, (jnp.arange(len(starts)), starts), batch_size=together if together > 1 else None)


def _mean_field(sweeper: Sweeper, start: Labels) -> Tables:
    scores = sweeper.network.potentials.scores
    timetable = sweeper.network.timetable

    def expected_scores(marginals: Tables, tables: Tables, nodes: Ends, lengths: Sequence[int]) -> Tables:
        others = outer(*_at_ends(marginals, nodes, lengths))
        return sums((tables * others.reshape(len(tables), 1, -1),), 0)[0]

    def update(turn: Count, marginals: Tables) -> Tables:
        expected = _conditional_scores(sweeper, turn, partial(expected_scores, marginals))
        return jnp.where(timetable.colour == turn, softmax_and_logs(expected)[0], marginals)

    def sweep(state: tuple[Tables, Scalar, Count]) -> tuple[Tables, Scalar, Count]:
        marginals, _, count = state
        moved = each_turn(timetable, update, marginals)
        return moved, jnp.abs(moved - marginals).max(), count + 1

    marginals = jax.nn.one_hot(start, len(scores), dtype=scores.dtype, axis=0)
    state = marginals, jnp.ones((), scores.dtype), jnp.int32(0)
    return lax.while_loop(lambda state: (state[1] > _SETTLED) & (state[2] < _MOST_SWEEPS), sweep, state)[0]


def _conditional_scores(sweeper: Sweeper, turn: Count, condition: Condition) -> Tables:
    """Add to the scores of this turn's nodes what their cliques give each label."""
    network = sweeper.network
    timetable = sweeper.network.timetable

    def add(route: Route, first: Count, wanted: Mask, scores: Tables) -> Tables:
        senders = sweeper.senders_in(route, first)
        receivers, weight = window((timetable.receivers, network.heat), route.offset + first, route.width)
        tables = senders.scores.tables()
        given = condition(tables.reshape(-1, *tables.shape[-2:]), senders.nodes, sweeper.lengths_in(route))
        given = jnp.where(wanted & (weight > 0), padded_line(given, len(scores)), 0)
        return add_in_lanes(scores, receivers, given)

    scores = network.potentials.scores
    for route in timetable.routes:
        scores = each_chunk(route, turn, partial(add, route), scores)
    return scores


def _at_ends(marginals: Tables, nodes: Ends, lengths: Sequence[int]) -> list[Tables]:
    return [lanes(marginals[:length], own) for own, length in zip(nodes, lengths, strict=True)]
