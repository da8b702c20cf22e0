"""The JAX that people write by hand. It checks nothing, proves nothing, and takes one table for all edges."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_SWEEPS = 30  # Belief propagation is then within 1e-5 of its fixed point, on the matrix's grids.


def log_partition(nodes: Array, table: Array) -> Array:
    """Sum over a chain's labellings, by a scan of matrix products."""
    return jax.nn.logsumexp(_forward(nodes, table)[-1])


marginals = jax.grad(log_partition)


def edge_marginals(nodes: Array, table: Array) -> Array:
    before = _forward(nodes, table)[:-1, :, None]
    after = _forward(nodes[::-1], table.T)[::-1][1:, None]
    return jax.nn.softmax(before + table + after, (1, 2))


def sample(nodes: Array, table: Array) -> Array:
    """Filter a chain forwards, and sample backwards."""

    def back(scores: Array, filtered: Array) -> tuple[Array, Array]:
        label = (filtered + scores).argmax()
        return table[:, label], label

    noisy = _forward(nodes, table) + jax.random.gumbel(jax.random.key(0), nodes.shape)
    return lax.scan(back, jnp.zeros(len(table)), noisy, reverse=True)[1]


def viterbi(nodes: Array, table: Array) -> Array:
    def step(totals: Array, scores: Array) -> tuple[Array, Array]:
        return (totals[:, None] + table).max(0) + scores, totals

    def back(label: Array, totals: Array) -> tuple[Array, Array]:
        return (totals + table[:, label]).argmax(), label

    last, totals = lax.scan(step, nodes[0], nodes[1:])
    first, rest = lax.scan(back, last.argmax(), totals, reverse=True)
    return jnp.append(first, rest)


def top_scores(nodes: Array, table: Array, k: int) -> Array:
    """Return the k best scores of a chain, without their labellings."""

    def step(totals: Array, scores: Array) -> tuple[Array, None]:
        paths = (totals + table.T[..., None]).reshape(len(table), -1)
        return lax.top_k(paths, k)[0] + scores[:, None], None

    start = jnp.full((len(table), k), -1e30).at[:, 0].set(nodes[0])
    return lax.top_k(lax.scan(step, start, nodes[1:])[0].ravel(), k)[0]


def _forward(nodes: Array, table: Array) -> Array:
    odds = jnp.exp(table)

    def step(totals: Array, scores: Array) -> tuple[Array, Array]:
        peak = lax.stop_gradient(totals.max())
        following = jnp.log(jnp.exp(totals - peak) @ odds) + peak + scores
        return following, following

    return jnp.vstack([nodes[0], lax.scan(step, nodes[0], nodes[1:])[1]])


def segment_total(scores: Array, table: Array, total: Callable[..., Array] = jax.nn.logsumexp) -> Array:
    """Sum over the segmentations of one sequence, or with `jnp.max` find the best score."""

    def step(entering: Array, starting: Array) -> tuple[Array, Array]:
        leaving = total(starting + entering, 0)
        return jnp.vstack([total(table + leaving, 1), entering[:-1]]), leaving

    after_the_end = jnp.full(scores.shape[1:], -1e30).at[0].set(0)
    return total(lax.scan(step, after_the_end, scores, reverse=True)[1][0], 0)


@jax.jit
def belief_propagation(nodes: Array, table: Array, edges: Array) -> Array:
    """Return marginals after a fixed number of parallel sweeps. The table is symmetric."""
    odds = jnp.exp(table)

    def beliefs(messages: Array) -> Array:
        return nodes.at[edges].add(messages)

    def sweep(_: int, messages: Array) -> Array:
        cavities = beliefs(messages)[edges] - messages
        return jnp.log(jax.nn.softmax(cavities) @ odds)[:, ::-1]

    return jax.nn.softmax(beliefs(lax.fori_loop(0, _SWEEPS, sweep, jnp.zeros((*edges.shape, len(table))))))


@partial(jax.jit, static_argnames=("shape", "sweeps"))
def gibbs(nodes: Array, table: Array, shape: tuple[int, int], sweeps: int) -> Array:
    """Sample a grid's black squares and its white ones by turns. The table is symmetric."""
    nodes = nodes.reshape(*shape, -1)
    colours = np.indices(shape).sum(0) % 2

    def sweep(labels: Array, key: Array) -> tuple[Array, None]:
        noisy = nodes + jax.random.gumbel(key, nodes.shape)
        for colour in 0, 1:
            sent = jnp.pad(table[labels], [(1, 1), (1, 1), (0, 0)])
            scores = noisy + sent[:-2, 1:-1] + sent[2:, 1:-1] + sent[1:-1, :-2] + sent[1:-1, 2:]
            labels = jnp.where(colours == colour, scores.argmax(-1), labels)
        return labels, None

    return lax.scan(sweep, nodes.argmax(-1), jax.random.split(jax.random.key(0), sweeps))[0]
