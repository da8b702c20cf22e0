"""One pass of messages along a schedule, with max or log-sum-exp, and the labels that follow from it.

Pair scores and messages are in the schedule's slots.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._data.arrays import FORBIDDEN, Count, Labels, Mask, NodeRows, PerClique, Tables, Tensor
from dalcrf._forests.schedule import Schedule
from dalcrf._kernels.fusion import materialised
from dalcrf._kernels.maxima import max_product, top
from dalcrf._kernels.sweeps import window
from dalcrf._kernels.tables import IN_BOUNDS, first_largest
from dalcrf._method.pair_scores import PairScores, Tabled

Records: TypeAlias = tuple[Array, ...]
Sent: TypeAlias = tuple[Tables, Records]
"""What the receivers of some messages get, [K, edges], and arrays to keep, with the edge axis last."""
Send: TypeAlias = Callable[[Tables, tuple], Sent]
"""Takes what a chunk's senders hold, and the chunk's part of the arrays that have a slot axis."""


class Pass(NamedTuple):
    """The outcome of one pass.

    Attributes:
        received: [nodes, K], the sum of the messages to each node.
        messages: [K, slots]. The highest entry of each is 0.
        offsets: [slots], what was taken from each message to make it so.
        sent: [K, slots], the cavity that each message was made from.
    """

    received: NodeRows
    messages: Tables
    offsets: PerClique
    sent: Tables


def sweep(
    schedule: Schedule,
    scores: NodeRows,
    pairs: PairScores,
    *,
    upward: bool,
    opposite: Tables | None = None,
    soft: bool = False,
) -> Pass:
    """Pass a message along every live edge: that of the sender's belief, less the `opposite` message.

    A belief is a node's scores and all messages to it. On a forest, one pass upward and one back are exact.

    Args:
        scores: [nodes, K], with the `opposite` messages already added.
        upward: Whether later nodes send to earlier ones.
        opposite: The messages of the last pass the other way. The default is zeros.
        soft: Whether to take log Σ exp over the sender's labels, in place of the maximum.
    """

    def send(beliefs: Tables, backward: bool | Mask, pairs: PairScores, opposite: Tables | None) -> Sent:
        taken = top(beliefs)
        cavity = beliefs - taken if opposite is None else beliefs - taken - opposite
        cavity = jnp.where(beliefs > FORBIDDEN / 2, cavity, FORBIDDEN)
        message = pairs.message(cavity, backward, soft=soft)
        peak = top(message)
        message -= peak
        return message, (message, peak + taken, cavity)

    received, kept = propagate(schedule, scores, send, pairs, opposite, upward=upward)
    return Pass(received, *kept)


def backtrack(schedule: Schedule, scores: NodeRows, pairs: PairScores) -> NodeRows:
    """Give each node in turn its best label, given those of the nodes before it.

    Args:
        scores: [nodes, K], with the messages of an upward pass added.

    Returns:
        The scores with those of the pairs that each label would make. `labels_of` reads them.
    """

    def send(totals: Tables, backward: bool | Mask, pairs: PairScores) -> Sent:
        labels = totals.argmax(0).astype(np.int32)
        return jnp.where(backward, *pairs.given(jnp.stack([labels, labels]))), ()

    return scores + propagate(schedule, scores, send, pairs, upward=False)[0]


def labels_of(totals: NodeRows) -> Labels:
    """Return each node's first best label."""
    return first_largest(materialised(totals.T))


def best_labels(schedule: Schedule, scores: NodeRows, pairs: PairScores) -> Labels:
    """Return labels that are the best on every component with no loop. `pairs` is in the edges' order."""
    pairs = schedule.arrange(pairs)
    if schedule.lanes and isinstance(pairs, Tabled) and pairs.values.shape[-1] == 1:
        return _best_in_lanes(schedule, scores, pairs.values[..., 0])
    beliefs = scores + sweep(schedule, scores, pairs, upward=True).received
    return labels_of(backtrack(schedule, beliefs, pairs))


def _best_in_lanes(schedule: Schedule, scores: NodeRows, table: Array) -> Labels:
    """Do the same in steps of at most eight kernels, which XLA runs on a CPU at half the overhead."""
    lanes = schedule.width
    labels = len(table)
    by_position = scores.reshape(lanes, -1, labels).transpose(1, 2, 0)
    live = schedule.live.reshape(-1, lanes)
    with_zeros = jnp.pad(table, [(0, 1), (0, 0)])  # That row gives the sender's peak, or follows no edge.

    def send(message: Tables, turn: tuple[Tables, Mask]) -> tuple[Tables, Tables]:
        row, joined = turn
        belief = row + jnp.where(joined, message[:-1] - message[-1], 0)
        return max_product(belief, with_zeros.T[..., None]), belief

    def choose(before: Labels, turn: tuple[Tables, Mask]) -> tuple[Labels, Labels]:
        belief, joined = turn
        rows = with_zeros.at[jnp.where(joined, before, labels)].get(**IN_BOUNDS)
        chosen = (belief + rows.T).argmax(0).astype(np.int32)
        return chosen, chosen

    goes_on = jnp.pad(live, [(0, 1), (0, 0)])
    follows = jnp.pad(live, [(1, 0), (0, 0)])
    start = jnp.zeros((labels + 1, lanes), scores.dtype)
    _, beliefs = lax.scan(send, start, (by_position, goes_on), reverse=True)
    _, chosen = lax.scan(choose, jnp.zeros(lanes, np.int32), (beliefs, follows))
    return chosen.T.ravel()


def propagate(
    schedule: Schedule, scores: NodeRows, send: Callable[..., Sent], *slots: object, upward: bool
) -> tuple[NodeRows, Records]:
    """Send something along every live edge, once its sender has received all that it will.

    Args:
        scores: [nodes, K], what each node holds at first.
        send: Takes what a chunk's senders hold, [K, edges], whether each is its edge's second node, and the
            chunk's part of each of the `slots`.
        slots: Arrays with the slot axis last. One that all slots share has length 1 there.
        upward: Whether later nodes send to earlier ones.

    Returns:
        The sum of what each node received, [nodes, K], and what was kept, with zeros in the slots that are
        not live.
    """

    def send_chunk(beliefs: Tables, chunk: tuple) -> Sent:
        flipped, *others = chunk
        return send(beliefs, upward if flipped is None else flipped != upward, *others)

    run = _along_lanes if schedule.lanes else _by_chunks
    received, kept = run(schedule, jnp.asarray(scores), send_chunk, (schedule.flipped, *slots), upward)
    return received, tuple(jnp.where(schedule.live, array, 0) for array in kept)


def _along_lanes(
    schedule: Schedule, scores: NodeRows, send: Send, slots: tuple, upward: bool
) -> tuple[NodeRows, Records]:
    """What a chunk receives is what the next one sends, so nothing is looked up."""
    lanes = schedule.width
    labels = scores.shape[1]
    by_position = scores.reshape(lanes, -1, labels).transpose(1, 2, 0)
    steps = len(by_position) - 1

    arrays, structure = jax.tree.flatten(slots)

    def by_step(array: Tensor) -> Tensor | None:
        is_shared = array.shape[-1] == 1
        return None if is_shared else jnp.moveaxis(array.reshape(*array.shape[:-1], steps, lanes), -2, 0)

    def step(received: Tables, turn: tuple[Tables, Mask, list]) -> tuple[Tables, tuple[Tables, Records]]:
        sender_scores, live, parts = turn
        chunk = [array if part is None else part for array, part in zip(arrays, parts, strict=True)]
        message, keep = send(sender_scores + received, jax.tree.unflatten(structure, chunk))
        message = jnp.where(live, message, 0)
        return message, (message, keep)

    senders = by_position[1:] if upward else by_position[:-1]
    turns = senders, schedule.live.reshape(steps, lanes), [*map(by_step, arrays)]
    messages, kept = lax.scan(step, jnp.zeros_like(senders[0]), turns, reverse=upward)[1]
    received = jnp.pad(messages, [(0, 1) if upward else (1, 0), (0, 0), (0, 0)])
    kept = tuple(jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], steps * lanes) for array in kept)
    return received.transpose(2, 0, 1).reshape(-1, labels), kept


def _by_chunks(
    schedule: Schedule, scores: NodeRows, send: Send, slots: tuple, upward: bool
) -> tuple[NodeRows, Records]:
    """Take any schedule a chunk at a time. With hubs, a row of `received` also holds what its sums lost."""
    width = schedule.width
    nodes, labels = scores.shape
    senders, receivers = (schedule.later, schedule.earlier) if upward else (schedule.earlier, schedule.later)
    receivers = jnp.where(schedule.live, receivers, nodes)  # The last row takes what is not live.
    lanes = jnp.arange(width, dtype=np.int32)

    def bounds(turn: Count) -> tuple[Count, Mask]:
        """Place a window on a chunk, so that its other lanes fall on slots that a later turn writes."""
        chunk = jnp.maximum(schedule.chunks - 1 - turn, 0) if upward else turn
        start, end = lax.dynamic_slice_in_dim(schedule.starts, chunk, 2, allow_negative_indices=False)
        return (end - width, lanes >= width - (end - start)) if upward else (start, lanes < end - start)

    def look_up(array: Tensor, nodes: Tensor, first: Count) -> Tensor:
        return array.at[window(nodes, first, width)].get(mode="promise_in_bounds")

    def total(received: Tensor) -> NodeRows:
        return received[:, :labels] + received[:, labels:] if schedule.hubs else received

    def opened(received: Tensor, turn: Count) -> tuple:
        """Return a turn's window, its senders' beliefs, and at hubs the sums that it will add to."""
        first, wanted = bounds(turn)
        beliefs = look_up(scores, senders, first) + total(look_up(received, senders, first))
        return first, wanted, beliefs.T, look_up(received, receivers, first) if schedule.hubs else None

    def step(turn: Count, carry: tuple) -> tuple:
        received, kept, (first, wanted, beliefs, before) = carry
        messages, keep = send(beliefs, window(slots, first, width))
        rows = jnp.where(wanted, window(receivers, first, width), nodes)
        terms = messages.T
        if schedule.hubs:
            rows, terms = _compensated(rows, terms, before[:, :labels], spare=nodes)
        received = received.at[rows].add(terms, mode="promise_in_bounds")
        kept = tuple(
            lax.dynamic_update_slice_in_dim(array, chunk, first, -1, allow_negative_indices=False)
            for array, chunk in zip(kept, keep, strict=True)
        )
        # Reading before the write, in the next turn, would make XLA copy the array every turn.
        return received, kept, opened(received, turn + 1)

    received = jnp.zeros_like(scores, shape=(nodes + 1, labels * (1 + schedule.hubs)))
    opening = opened(received, jnp.int32(0))
    first, _, beliefs, _ = opening
    keep = jax.eval_shape(send, beliefs, window(slots, first, width))[1]
    kept = tuple(jnp.zeros_like(beliefs, chunk.dtype, (*chunk.shape[:-1], len(senders))) for chunk in keep)
    received, kept, _ = lax.fori_loop(np.int32(0), schedule.chunks, step, (received, kept, opening))
    return total(received[:-1]), kept


def _compensated(rows: Tensor, terms: NodeRows, before: NodeRows, *, spare: int) -> tuple[Tensor, Tensor]:
    """Leave one term for each row, and put beside it what adding it to `before` will round away."""
    same = rows[:, None] == rows
    terms = materialised(jnp.where(same[..., None], terms[:, None], 0).sum(0))
    after = before + terms
    lost = jnp.where(after > FORBIDDEN / 2, (before - after) + terms, 0)
    return jnp.where(jnp.tril(same, -1).any(1), spare, rows), jnp.concatenate([terms, lost], 1)
