"""log Z and its gradient on chains of one length, in a trace.

If they share one table, each step is a matrix product of exponentials. No step takes an exponential or a
logarithm, which makes it twice as quick as messages on a CPU. If a sum comes near underflow, or each edge has
its own table, the steps are in logarithms. Arrays are [positions, chains, K].

The shared table gets a column of ones. So the product that gives a position's message also gives its total,
which saves each step half of its kernels.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import (
    FORBIDDEN,
    EdgeTables,
    Flag,
    NodeRows,
    PerClique,
    cliques_first,
    cliques_last,
    finite,
)
from dalcrf._forests.schedule import Schedule
from dalcrf._kernels.fusion import materialised, unfused
from dalcrf._kernels.maxima import reciprocal, top
from dalcrf._kernels.platforms import by_platform, if_any

_SAFE = 1e-28  # What underflows is lost in the rounding of a sum this large.

_product = partial(jnp.matmul, precision="highest")


Sums = tuple[Array, Array, Array]
"""The weighted marginals of the nodes and of the edges, shaped as their scores, and the shares of log Z."""


def sum_in_lanes(schedule: Schedule, scores: NodeRows, tables: EdgeTables, weight: PerClique) -> Sums:
    """Solve chains in lanes, whose best scores are near 0. The tables and their marginals are in slots."""
    chains = schedule.width

    def by_position(rows: Array) -> Array:
        return rows.reshape(chains, -1, rows.shape[-1]).swapaxes(0, 1)

    def by_node(rows: Array) -> Array:
        return rows.swapaxes(0, 1).reshape(-1, rows.shape[-1])

    follows = jnp.pad(schedule.live.reshape(-1, chains, 1).astype(scores.dtype), [(1, 0), (0, 0), (0, 0)])
    scores = unfused(by_position(scores))
    weight = by_position(weight[:, None])
    if tables.shape[-1] == 1:
        problem = scores, tables[..., 0], follows, weight
        careful = partial(_in_logarithms, *problem)

        def on_cpu() -> Sums:
            quick, safe = _by_products(*problem)
            return if_any(~safe, careful, lambda: quick)

        nodes, edges, values = by_platform(on_cpu, careful)
    else:
        by_edge = cliques_first(tables).reshape(-1, chains, *tables.shape[:2])
        nodes, edges, values = _in_logarithms(scores, by_edge, follows, weight)
    return by_node(nodes), cliques_last(edges.reshape(-1, *tables.shape[:2])), by_node(values)[:, 0]


def _by_products(scores: Array, table: Array, follows: Array, weight: Array) -> tuple[Sums, Flag]:
    """Also say whether nothing that matters has underflowed. `follows` is 1 where an edge leads in."""
    peaks = top(table)  # A label that is all but forbidden to follow any other then needs no small sum.
    pairs = jnp.pad(jnp.exp(table - peaks), [(0, 0), (0, 1)], constant_values=1)
    factors = unfused(jnp.exp(scores + follows * peaks))
    beliefs, sums = _recurrence(_belief, False, pairs, (factors, follows))
    following = jax.tree.map(lambda rows: jnp.roll(rows, -1, 0), (beliefs, follows))
    ratios, after = _recurrence(_ratio, True, pairs.T, (sums, *following))

    # Rounding lets the marginals' total drift along a chain, so each position is normalised again.
    marginals = beliefs * after
    share = materialised(weight * reciprocal(_product(marginals, jnp.ones_like(pairs[:, :1]))))
    on_edges = pairs * jnp.einsum("tck,tcl->kl", unfused(beliefs), ratios * share, precision="highest")

    safe = _loses_nothing(sums, follows, scores, table) & (scores.max() < 1) & (peaks.max() < 1)
    return (marginals * share, on_edges[:, :-1], jnp.log(sums[..., -1:])), safe


@jax.jit
def _in_logarithms(scores: Array, tables: Array, follows: Array, weight: Array) -> Sums:
    """Differentiate the forward algorithm. `tables` is [K, K], or [positions - 1, chains, K, K]."""

    def normalised(belief: Array) -> tuple[Array, Array]:
        total = jax.nn.logsumexp(belief, 1, keepdims=True)
        return belief - total, total

    def value(scores: Array, tables: Array) -> tuple[Array, Array]:
        is_shared = tables.ndim == 2

        @jax.checkpoint
        def step(last: Array, position: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
            row, joined, table = position
            message = jax.nn.logsumexp(last[..., None] + (tables if table is None else table), 1)
            return normalised(finite(row + jnp.where(joined > 0, message, 0)))

        first, first_total = normalised(scores[0])
        totals = lax.scan(step, first, (scores[1:], follows[1:], None if is_shared else tables))[1]
        totals = jnp.concatenate([first_total[None], totals])
        return (weight * totals).sum(), totals

    (nodes, edges), totals = jax.grad(value, (0, 1), has_aux=True)(scores, tables)
    return nodes, edges, totals


def _belief(sums_before: Array, factors: Array, follows: Array) -> Array:
    """Return a position's factors times the message from the one before."""
    message = sums_before[..., :-1] * reciprocal(sums_before[..., -1:])
    return factors * jnp.where(follows > 0, message, 1)


def _ratio(after_next: Array, sums: Array, next_belief: Array, goes_on: Array) -> Array:
    """Return the next position's marginal over this one's sums. A chain's last position takes its total."""
    marginal = jnp.concatenate([goes_on * next_belief * after_next, 1 - goes_on], -1)
    return marginal * reciprocal(jnp.where(sums > 0, sums, 1))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _recurrence(
    vector_of: Callable[..., Array], reverse: bool, matrix: Array, rows: tuple
) -> tuple[Array, Array]:
    """Return each position's vector, and its product with the matrix.

    The vector is `vector_of` the last product and of the position's own `rows`.
    """

    def step(product: Array, row: tuple) -> tuple[Array, tuple[Array, Array]]:
        vector = vector_of(product, *row)
        product = _product(vector, matrix)
        return product, (vector, product)

    start = jnp.ones_like(rows[0], shape=(rows[0].shape[1], matrix.shape[1]))
    return lax.scan(step, start, rows, reverse=reverse)[1]


@_recurrence.defjvp
def _recurrence_jvp(vector_of: Callable[..., Array], reverse: bool, primals: tuple, tangents: tuple) -> tuple:
    """Keep the matrix's tangent out of the loop. Under `vmap`, each member of the batch has its own."""
    matrix, rows = primals
    matrix_change, row_changes = tangents
    vectors, products = _recurrence(vector_of, reverse, matrix, rows)

    def step(carry: tuple[Array, Array], turn: tuple) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        last, change = carry
        product, source, row, row_change = turn
        vector_change = jax.jvp(vector_of, (last, *row), (change, *row_change))[1]
        change = _product(vector_change, matrix) + source
        return (product, change), (vector_change, change)

    start = jnp.ones_like(products[0]), jnp.zeros_like(products[0])
    turns = products, _product(vectors, matrix_change), rows, row_changes
    return (vectors, products), lax.scan(step, start, turns, reverse=reverse)[1]


def _loses_nothing(sums: Array, follows: Array, scores: Array, table: Array) -> Flag:
    """Say whether each of the sums is large, or has no term that is allowed. Only a total must have one."""

    def are_empty() -> Flag:
        reached = (follows == 0) | (jnp.roll(sums[..., :-1], 1, 0) > 0)
        possible = reached & (scores > FORBIDDEN / 2)
        terms = jnp.matmul(possible.astype(sums.dtype), (table > FORBIDDEN / 2).astype(sums.dtype))
        return ((sums[..., :-1] > _SAFE) | (terms == 0)).all() & (sums[..., -1] > _SAFE).all()

    return if_any(~(sums.min() > _SAFE), are_empty, lambda: np.True_)
