"""The one loop over a schedule's chunks, on the host and under a trace."""

import itertools
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.arrays import namespace
from dalcrf._data.shapes import Count, Mask, NodeRows, Tables, Tensor
from dalcrf._kernels.fusion import materialised
from dalcrf._kernels.sweeps import window
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._trees.schedule import Schedule

Chunk = TypeVar("Chunk")
Kept: TypeAlias = tuple[Tensor, ...]
Send: TypeAlias = Callable[[Tables, Chunk], tuple[Tables, Kept]]


def propagate(
    schedule: Schedule, scores: NodeRows, send: Send[Chunk], slots: Chunk, *, upward: bool
) -> tuple[NodeRows, Kept]:
    """Send something along every live edge, once its sender has received all that it will.

    Args:
        schedule: The edges.
        scores: [nodes, K], what each node holds at first.
        send: Takes what a chunk's senders hold, [K, edges], and the chunk's part of `slots`. It returns what
            the receivers get, [K, edges], and arrays to keep, with the edge axis last.
        slots: A pytree of arrays with the slot axis last. One that all slots share has length 1 there.
        upward: Whether later nodes send to earlier ones.

    Returns:
        The sum of what each node received, [nodes, K], and what was kept, with zeros in the slots that are
        not live.
    """
    xp = namespace(schedule, scores, slots)
    run = _on_host if xp is np else _along_lanes if schedule.lanes else _by_chunks
    received, kept = run(schedule, xp.asarray(scores), send, slots, upward)
    return received, tuple(xp.where(schedule.live, array, 0) for array in kept)


def _route(schedule: Schedule, upward: bool) -> tuple[Tensor, Tensor]:
    """Return each slot's sender and receiver. Slots that are not live send to a row after the last node."""
    senders, receivers = (schedule.later, schedule.earlier) if upward else (schedule.earlier, schedule.later)
    return senders, namespace(schedule).where(schedule.live, receivers, len(schedule.root))


def _on_host(
    schedule: Schedule, scores: NodeRows, send: Send[Chunk], slots: Chunk, upward: bool
) -> tuple[NodeRows, Kept]:
    nodes, labels = scores.shape
    arrays, structure = jax.tree.flatten(slots)
    starts = schedule.starts[: schedule.chunks + 1].tolist() if schedule.chunks else [0, 1]
    spans = list(itertools.starmap(slice, itertools.pairwise(starts)))
    # A hub may receive so many messages that their sum needs double precision.
    received = np.zeros((nodes + 1, labels))
    entries = np.arange(labels)[:, None]
    senders, receivers = _route(schedule, upward)
    kept: Kept = ()
    for span in reversed(spans) if upward else spans:
        chunk = jax.tree.unflatten(
            structure, [array if array.shape[-1] == 1 else array[..., span] for array in arrays]
        )
        message, keep = send(
            (scores[senders[span]] + received[senders[span]]).T.astype(scores.dtype, "C"), chunk
        )
        np.add.at(
            received.ravel(), (receivers[span] * labels + entries).ravel(), message.astype(float).ravel()
        )
        kept = kept or tuple(np.zeros((*part.shape[:-1], len(senders)), part.dtype) for part in keep)
        for array, part in zip(kept, keep, strict=True):
            array[..., span] = part
    return received[:-1].astype(scores.dtype), kept


def _along_lanes(
    schedule: Schedule, scores: NodeRows, send: Send[Chunk], slots: Chunk, upward: bool
) -> tuple[NodeRows, Kept]:
    """What a chunk receives is what the next one sends, so nothing is looked up."""
    lanes = schedule.width
    labels = scores.shape[1]
    by_position = scores.reshape(lanes, -1, labels).transpose(1, 2, 0)
    steps = len(by_position) - 1

    def step(received: Tables, turn: tuple[Tables, Mask, Count]) -> tuple[Tables, tuple[Tables, Kept]]:
        own, live, first = turn
        message, keep = send(own + received, window(slots, first, lanes))
        message = jnp.where(live, message, 0)
        return message, (message, keep)

    senders = by_position[1:] if upward else by_position[:-1]
    turns = senders, schedule.live.reshape(steps, lanes), schedule.starts[:steps]
    messages, kept = lax.scan(step, jnp.zeros_like(senders[0]), turns, reverse=upward)[1]
    received = jnp.pad(messages, [(0, 1) if upward else (1, 0), (0, 0), (0, 0)])
    kept = tuple(jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], steps * lanes) for array in kept)
    return received.transpose(2, 0, 1).reshape(-1, labels), kept


def _by_chunks(
    schedule: Schedule, scores: NodeRows, send: Send[Chunk], slots: Chunk, upward: bool
) -> tuple[NodeRows, Kept]:
    width = schedule.width
    nodes, labels = scores.shape
    senders, receivers = _route(schedule, upward)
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
        first, own = bounds(turn)
        beliefs = look_up(scores, senders, first) + total(look_up(received, senders, first))
        return first, own, beliefs.T, look_up(received, receivers, first) if schedule.hubs else None

    def step(turn: Count, carry: tuple) -> tuple:
        received, kept, (first, own, beliefs, before) = carry
        messages, keep = send(beliefs, window(slots, first, width))
        rows = jnp.where(own, window(receivers, first, width), nodes)
        terms = messages.T
        if schedule.hubs:
            rows, terms = _compensated(rows, terms, before[:, :labels], spare=nodes)
        received = received.at[rows].add(terms, mode="promise_in_bounds")
        kept = tuple(
            lax.dynamic_update_slice_in_dim(array, part, first, -1, allow_negative_indices=False)
            for array, part in zip(kept, keep, strict=True)
        )
        # Reading before the write, in the next turn, would make XLA copy the array every turn.
        return received, kept, opened(received, turn + 1)

    received = jnp.zeros_like(scores, shape=(nodes + 1, labels * (1 + schedule.hubs)))
    opening = first, _, beliefs, _ = opened(received, jnp.int32(0))
    keep = jax.eval_shape(lambda: send(beliefs, window(slots, first, width))[1])
    kept = tuple(jnp.zeros_like(beliefs, part.dtype, (*part.shape[:-1], len(senders))) for part in keep)
    received, kept, _ = lax.fori_loop(np.int32(0), schedule.chunks, step, (received, kept, opening))
    return total(received[:-1]), kept


def _compensated(rows: Tensor, terms: NodeRows, before: NodeRows, *, spare: int) -> tuple[Tensor, Tensor]:
    """Leave one term for each row, and put beside it what adding it to `before` will round away."""
    same = rows[:, None] == rows
    terms = materialised(jnp.where(same[..., None], terms[:, None], 0).sum(0))
    after = before + terms
    lost = jnp.where(after > FORBIDDEN / 2, (before - after) + terms, 0)
    return jnp.where(jnp.tril(same, -1).any(1), spare, rows), jnp.concatenate([terms, lost], 1)
