"""Rows of `AllDifferent` that share no node: assignment problems, which SciPy solves, or in a trace optax.

Neither is trusted. Whatever prices of 0 or more the labels have, no assignment scores more than all prices
together and each node's best score less its label's price. The least prices at which no node would change
its label make that bound meet a best assignment's score.
"""

from collections.abc import Sequence

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment

from dalcrf._data.arrays import FORBIDDEN, Count, Mask, Scopes, Tensor, is_traced, pad_axis
from dalcrf._data.factors import AllDifferent, Fixed
from dalcrf._data.memory import require_memory
from dalcrf._data.segments import at_nodes, sum_by
from dalcrf._decoding.decoder import Best
from dalcrf._decoding.rounds import ROUNDING
from dalcrf._method.roundoff import accurate_sum, epsilon
from dalcrf._planning.task import Task
from dalcrf._runtime.driver import Status
from dalcrf._runtime.engine import HOST, Backend

_BYTES_PER_SCORE = 48


def matching_rows(factors: Sequence[Fixed], labels: int) -> Scopes | None:
    """Return the nodes of all factors, if those are known to be such rows, and no longer than the labels."""
    if not factors or not all(isinstance(group, AllDifferent) for group in factors) or is_traced(factors):
        return None
    length = max(group.nodes.shape[1] for group in factors)
    nodes = np.concatenate([group.nodes[group.nodes >= 0] for group in factors])
    if length > labels or np.bincount(nodes).max(initial=0) != 1:
        return None
    entries = sum(len(group.nodes) for group in factors) * length * labels
    require_memory(_BYTES_PER_SCORE * entries, f"Matching by {entries:,} scores", "Pass fewer at a time.")
    return np.vstack([pad_axis(group.nodes, 1, length, -1) for group in factors])


def best_matching(backend: Backend, task: Task, rows: Scopes) -> Best:
    """Decode the nodes of a max-normalised task, with no label twice in a row."""
    xp = backend.xp
    count = task.num_nodes
    nodes = rows.clip(0)
    scores = at_nodes(task.node_scores, nodes).astype(np.float64 if backend is HOST else task.dtype)
    # Padding scores 0, as a masked node does, and takes a label that is left over.
    floors = xp.where(rows < 0, 0, FORBIDDEN).astype(scores.dtype)
    scores = xp.fmax(scores, floors[..., None])  # This also replaces NaN, on which optax may never end.

    labels = _assign(backend, scores)
    reached = xp.take_along_axis(scores, labels[..., None], 2)[..., 0]
    prices = _prices(backend, scores, labels, reached)
    bounds, errors = accurate_sum(xp.hstack([(scores - prices[:, None]).max(2), prices]))
    totals, _ = accurate_sum(reached)
    optimal = (bounds - totals <= -ROUNDING * epsilon(task.weight) * totals).all()
    bounds = xp.minimum(bounds + errors, 0)
    bound, error = accurate_sum(bounds)

    in_row = sum_by(nodes, (rows >= 0).astype(np.int32), count) > 0

    def onto_nodes(values: Tensor, otherwise: Tensor) -> Tensor:
        return xp.where(in_row, sum_by(nodes, xp.where(rows >= 0, values, 0), count), otherwise)

    return Best(
        labels=onto_nodes(labels, task.node_scores.argmax(1)).astype(np.int32),
        bound=((bound + error) * (1 - 4 * epsilon(task.weight))).astype(task.dtype),
        exact=np.False_,
        optimal=optimal,
        components=onto_nodes(rows.max(1, keepdims=True), np.arange(count)),
        infeasible=onto_nodes(bounds[:, None], 0) < FORBIDDEN / 1e6,
        epochs=np.int32(0),
        status=xp.where(optimal, np.int32(Status.CONVERGED), np.int32(Status.STALLED)),
    )


def _assign(backend: Backend, scores: Tensor) -> Tensor:
    """Return labels [rows, n] that differ within each row, given the scores [rows, n, K]."""
    xp = backend.xp
    if backend is HOST:
        labels = np.array([linear_sum_assignment(costs)[1] for costs in -scores])
    else:
        from optax.assignment import hungarian_algorithm  # It is slow to load.

        nodes, labels = jax.vmap(hungarian_algorithm)(-scores)
        labels = xp.take_along_axis(labels, nodes.argsort(1), 1)
    differ = (xp.diff(xp.sort(labels, 1), prepend=-1, append=scores.shape[2]) > 0).all(1, keepdims=True)
    return xp.where(differ, labels, np.arange(labels.shape[1]))


def _prices(backend: Backend, scores: Tensor, labels: Tensor, reached: Tensor) -> Tensor:
    """Raise the prices [rows, K] from 0 until no node would change its label, as in Bellman-Ford."""
    xp = backend.xp
    gains = scores - reached[..., None]
    taken = np.arange(len(labels))[:, None], labels

    def bid(carry: tuple[Tensor, Mask, Count]) -> tuple[Tensor, Mask, Count]:
        prices, bidding, turn = carry
        bidders = backend.positions(bidding)
        paid = prices[taken]
        prices = xp.maximum(prices, (gains[:, bidders] + paid[:, bidders, None]).max(1))
        return prices, (prices[taken] > paid).any(0), turn + 1

    length = labels.shape[1]
    start = xp.zeros_like(scores[:, 0]), np.ones(length, bool), np.int32(0)
    return backend.repeat(lambda carry: carry[1].any() & (carry[2] < length), bid, start)[0]
