"""Simulated annealing near a labelling, in the components where it is not known to be the best."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import (
    FORBIDDEN,
    Count,
    Flag,
    Labels,
    Mask,
    Seed,
    Tensor,
    as_array,
    cliques_first,
    pad_rows,
)
from dalcrf._data.segments import median_by
from dalcrf._decoding.rounds import StoppingRule
from dalcrf._kernels.sweeps import scramble
from dalcrf._planning.scores import Scores
from dalcrf._planning.task import buckets

_WORK, _ROUNDS = 4e7, 20_000  # Annealing reads at most this many scores, in this many rounds.
_FEWEST, _MOST, _LENGTH = 8, 64, 250  # It spreads them over so many attempts, of this length if it can.
_HEAT = 0.5  # Its first temperature, in units of what a typical node would lose by changing.
_PENALTY = 100  # A loss of this many of the component's units is a constraint, and sets no temperature.
_LOW_BARRIER, _HIGH_BARRIER = 10, 1000  # The units that a forbidden pair costs, in alternate attempts.
_MAX_POLISH = 200  # The most rounds at temperature 0.


def anneal(rule: StoppingRule, unit: Tensor, wanted: Mask, labels: Labels, seed: Seed) -> Labels:
    """Improve the labels of the `wanted` nodes, which are whole components. `unit` is each component's."""
    backend = rule.backend
    xp = backend.xp
    scores = rule.scores
    scores = scores.replace(live=scores.live & wanted[scores.ends[:, 0]])
    nodes = backend.positions(wanted)
    edges = backend.positions(scores.live)
    sizes = [len(nodes), len(edges)]
    rounds = int(min(_WORK / max(sum(sizes) * scores.nodes.shape[1], 1), _ROUNDS))
    if rounds < 10 * _FEWEST or not len(nodes):
        return labels
    if backend.bucketed:
        sizes = buckets(*sizes)
    attempts = min(max(rounds // _LENGTH, _FEWEST), _MOST)
    owners = rule.components[nodes]
    # A component takes the number of one of its nodes.
    per_node = xp.searchsorted(nodes, owners), unit[owners], labels[nodes]
    annealed = backend.call(
        _attempts,
        scores.part(nodes, edges).padded(*sizes),
        *(pad_rows(values, sizes[0]) for values in per_node),
        (attempts * wanted.any()).astype(np.int32),
        np.int32(rounds // attempts),
        seed,
    )
    place = np.searchsorted(nodes, np.arange(len(labels))).clip(0, len(nodes) - 1)
    return xp.where(wanted, as_array(annealed)[place], labels)


def _attempts(
    scores: Scores, owners: Array, unit: Array, labels: Array, attempts: Count, rounds: Count, seed: Seed
) -> Array:
    """Heat the labels several times, enough to shake a typical node loose. Keep what gains."""
    local = _local_scores(scores, labels, _LOW_BARRIER * unit)
    losses = local.max(1, keepdims=True) - local
    grip = losses.min(1, where=(losses > 0) & (losses < _PENALTY * unit[:, None]), initial=jnp.inf)
    temperature = _HEAT * jnp.nan_to_num(median_by(owners, grip, len(labels)), posinf=0)[owners, None]
    entries = jnp.arange(local.size, dtype=jnp.uint32).reshape(local.shape)

    def attempt(index: Count, best: Array) -> Array:
        """Cool down to 0 in `rounds` rounds, and then move nodes while any one gains."""
        penalty = jnp.where(index % 2, _HIGH_BARRIER, _LOW_BARRIER) * unit
        first_salt = scramble(seed[1] + index.astype(np.uint32))

        def move(carry: tuple[Array, Count, Flag]) -> tuple[Array, Count, Flag]:
            labels, turn, _ = carry
            heat = temperature * jnp.maximum(rounds - turn, 0) / jnp.maximum(rounds, 1)
            salt = first_salt + turn.astype(jnp.uint32)
            uniform = ((scramble(entries ^ scramble(~salt)) >> 9).astype(unit.dtype) + 0.5) / 2**23
            local = _local_scores(scores, labels, penalty) - heat * jnp.log(-jnp.log(uniform))
            wanting = local.max(1) > jnp.take_along_axis(local, labels[:, None], 1)[:, 0]
            moved = jnp.where(_leaders(scores, wanting, salt), local.argmax(1).astype(jnp.int32), labels)
            return moved, turn + 1, turn < rounds + _MAX_POLISH * wanting.any()

        annealed, _, _ = lax.while_loop(lambda carry: carry[2], move, (best, jnp.int32(0), True))
        return scores.spliced(best, annealed)

    return lax.fori_loop(np.int32(0), attempts, attempt, labels)


def _local_scores(scores: Scores, labels: Array, penalty: Array) -> Array:
    """Score each node's labels against its neighbours'. A forbidden pair costs the node's `penalty`."""
    seen = cliques_first(scores.pairs.given(labels[scores.ends].T))
    seen = jnp.where(seen > FORBIDDEN / 2, seen, -penalty[scores.ends][..., None])
    return scores.nodes.at[scores.ends].add(jnp.where(scores.live[:, None, None], seen, 0))


def _leaders(scores: Scores, wanting: Array, salt: Array) -> Array:
    """Choose at random among the `wanting` nodes a set with no two neighbours, which can all move at once."""
    rank = scramble(jnp.arange(len(wanting), dtype=jnp.uint32) ^ scramble(salt))[scores.ends]
    beaten = (scores.live & wanting[scores.ends].all(1))[:, None] & (rank < rank[:, ::-1])
    return wanting & (jnp.zeros(len(wanting), jnp.int32).at[scores.ends].add(beaten) == 0)
