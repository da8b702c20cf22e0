"""Ordered messages on images, one diagonal of pixels at a time.

A pixel's place is a step, which is its diagonal, and a lane. All edges of one direction join places the same
distance apart. So a step reads its neighbours' messages as slices, and runs four times as fast as one that
looks them up.

Arrays are [steps, ..., lanes], and an edge lies at the place of its earlier pixel. They are sliced flat: what
a shift by one lane brings in from the row before belongs to the last lane, which has no such edge.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.arrays import Count, EdgeList, Labels, Mask, PerClique, Tables, Tensor, finite, pad_rows
from dalcrf._data.pytree import Pytree, static
from dalcrf._decoding.trws import BeliefWeights, MessageHistory, moved_on, outgoing
from dalcrf._kernels.fusion import in_big_loop, materialised, out_of_place
from dalcrf._kernels.maxima import top
from dalcrf._kernels.tables import first_largest
from dalcrf._method.pair_scores import PairScores
from dalcrf._planning.scores import Scores
from dalcrf._planning.task import bucket

_VECTOR = 16  # Lanes come in multiples of this. Narrower images are scheduled like any graph.
_MARGIN = 4  # The spare steps at each end, which is more than an edge spans.
_MOST_PLACES = 4  # For each node.


class Shift(NamedTuple):
    """From an edge's earlier pixel to its later one, which is its first if it is `flipped`."""

    steps: int
    lanes: int
    flipped: bool


_HERE = Shift(0, 0, False)


class Diagonals(Pytree):
    """The places of the pixels and edges of images of one width, with 4 or 8 neighbours.

    Attributes:
        node: [steps, lanes], the node at each place, or -1.
        place: [nodes], step · lanes + lane. Padding is at a spare place.
        edge: [directions, steps, lanes], the edge at each place, or -1.
        end: The step after the last pixel's.
        shifts: For each direction.
    """

    node: Tensor
    place: Tensor
    edge: Tensor
    end: Count
    shifts: tuple[Shift, ...] = static()


def diagonals(edges: EdgeList, num_nodes: int, entries: int) -> Diagonals | None:
    """Place concrete edges, or return None unless they are some of a grid's, each at most once.

    Args:
        edges: In any order. A row of -1 is padding.
        num_nodes: The pixels in rows, and any padding.
        entries: The most numbers that an array will hold for one place.
    """
    real = np.flatnonzero(edges[:, 0] >= 0).astype(np.int32)
    first, second = (ends[real] for ends in edges.T)
    span = second - first
    if len(span) == 0 or span.min() != 1:
        return None
    spans = np.flatnonzero(np.bincount(span)).tolist()
    slope = len(spans) // 2
    width = spans[slope]
    height = int(second.max()) // width + 1
    short, long = sorted((height, width))
    if spans not in ([1, width], [1, width - 1, width, width + 1]) or short < _VECTOR:
        return None

    lanes = math.ceil(short / _VECTOR) * _VECTOR
    end = _MARGIN + long + slope * (short - 1)
    steps = min(bucket(end + _MARGIN), math.ceil((end + _MARGIN) / 64) * 64)
    if steps * lanes > _MOST_PLACES * height * width + 4096 or steps * lanes * entries >= 2**30:
        return None

    def moved(down: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        along, lane = (right, down) if height <= width else (down, right)
        return along + slope * lane, lane

    step, lane = moved(*np.indices((height, width), np.int32))
    pixels = ((step + _MARGIN) * lanes + lane).ravel()[:num_nodes]
    node = np.full(steps * lanes, -1, np.int32)
    edge = np.full((len(spans), steps * lanes), -1, np.int32)
    node[pixels] = np.arange(len(pixels))
    shifts = []
    for distance, edge_at in zip(spans, edge, strict=True):
        ahead, aside = moved(*((0, 1) if distance == 1 else (1, distance - width)))
        shift = Shift(abs(ahead), abs(aside), ahead < 0)
        chosen = span == distance
        ends = pixels[first[chosen]], pixels[second[chosen]]
        if (ends[1] - ends[0] != ahead * lanes + aside).any():
            return None
        edge_at[ends[shift.flipped]] = real[chosen]
        shifts.append(shift)
    if np.count_nonzero(edge >= 0) < len(real):
        return None
    return Diagonals(
        node=node.reshape(steps, lanes),
        place=pad_rows(pixels, num_nodes),
        edge=edge.reshape(-1, steps, lanes),
        end=np.int32(end),
        shifts=tuple(shifts),
    )


class Wavefront(Pytree):
    """The passes of images. The public methods are those of `Chunked`.

    A history is the step at which the last messages start, and a flat array for each direction. That holds
    two sets of messages, one after the other, and a round writes over the older.
    """

    diagonals: Diagonals
    nodes: Tensor
    pairs: list[PairScores]
    live: list[Mask]
    shares: BeliefWeights

    def spread(self, values: PerClique) -> Tensor:
        """Put a value for each node at its place."""
        return values[self.diagonals.node]

    def collect(self, values: Tensor) -> PerClique:
        """Undo `spread`."""
        return values.ravel()[self.diagonals.place]

    def round(self, history: MessageHistory, momentum: Tensor) -> tuple[MessageHistory, Tensor]:
        """Pass messages forward and back."""
        last, *messages = history
        older = len(self.nodes) - last
        end = self.diagonals.end
        shifts = self.diagonals.shifts

        # A turn writes the messages of the step before, and then reads what its own step needs. The other
        # order makes XLA copy all messages every turn.
        def turn(backward: bool, index: Count, carry: tuple[list, list, Tensor]) -> tuple[list, list, Tensor]:
            messages, sent, bounds = carry
            step = in_big_loop(end - index if backward else index)
            at = older + step
            messages = [
                _put(flat, at + 1, new, shift) if backward else _put(flat, at - 1, new)
                for flat, new, shift in zip(messages, sent, shifts, strict=True)
            ]
            earlier = [self._get(flat, at, shift) for flat, shift in zip(messages, shifts, strict=True)]
            later = [self._get(flat, at) for flat in messages]
            if backward:
                incoming, opposite = later, earlier
            else:
                incoming = earlier
                opposite = [
                    moved_on(self._get(flat, last + step), before, _at(momentum, step))
                    for flat, before in zip(messages, later, strict=True)
                ]
            beliefs = materialised(sum(incoming + opposite, _at(self.nodes, step)))

            share = _at(self.shares.sent, step)
            sent = []
            peaks = []
            for (pairs, live, shift), told in zip(
                self._directions(step, incoming=backward), opposite, strict=True
            ):
                scores = outgoing(out_of_place(beliefs), share, out_of_place(told))
                message, peak = pairs.max_message(scores, backward != shift.flipped)
                sent.append(jnp.where(live, message, 0))
                peaks.append(jnp.where(live, peak, 0))
            if backward:
                bounds = _put(bounds, step, sum(peaks) + _at(self.shares.kept, step) * top(beliefs))
            return messages, sent, bounds

        blank = [jnp.zeros_like(self.nodes[0])] * len(shifts)
        messages, _, _ = lax.fori_loop(
            np.int32(_MARGIN), end + 1, partial(turn, False), (messages, blank, None)
        )
        # The first diagonal has no earlier pixels, so the last turn leaves nothing to write.
        start = messages, blank, jnp.zeros_like(momentum).ravel()
        messages, _, bounds = lax.fori_loop(np.int32(1), end - _MARGIN + 1, partial(turn, True), start)
        return (older, *messages), bounds.reshape(momentum.shape)

    def labels(self, history: MessageHistory) -> Labels:
        """Give each diagonal in turn its best labels."""
        last, *messages = history

        def turn(step: Count, carry: tuple[Labels, Labels]) -> tuple[Labels, Labels]:
            labels = _put(carry[0], step - 1, carry[1])
            step = in_big_loop(step)
            totals = sum((self._get(flat, last + step) for flat in messages), _at(self.nodes, step))
            for pairs, live, shift in self._directions(step, incoming=True):
                earlier = _at(labels, step, shift, self.nodes.shape[-1:])
                totals += jnp.where(live, pairs.given(jnp.stack([earlier, earlier]))[1 - shift.flipped], 0)
            return labels, first_largest(materialised(totals))

        blank = jnp.zeros_like(self.diagonals.node)
        labels, _ = lax.fori_loop(np.int32(_MARGIN), self.diagonals.end + 1, turn, (blank.ravel(), blank[0]))
        return self.collect(labels)

    def _directions(self, step: Count, *, incoming: bool) -> Iterator[tuple[PairScores, Mask, Shift]]:
        """Yield the edges from a step's pixels to later ones, or those that come in from earlier ones."""
        for pairs, live, shift in zip(self.pairs, self.live, self.diagonals.shifts, strict=True):
            cut = partial(_at, step=step, shift=shift if incoming else _HERE)
            yield pairs.map_edges(cut), cut(live), shift

    def _get(self, messages: Tensor, step: Count, shift: Shift = _HERE) -> Tables:
        return _at(messages, step, shift, self.nodes.shape[1:])


def lay_out_wavefront(plan: Diagonals, scores: Scores) -> tuple[Wavefront, MessageHistory]:
    """Put the scores at their places, with messages of 0."""
    lanes = plan.node.shape[1]

    def placed(rows: Tensor, index: Tensor) -> Tensor:
        # A step at a time, so that no second copy is made to be transposed.
        return lax.map(lambda step: finite(jnp.moveaxis(rows[step.clip(0)], 0, -1)), index)

    def arranged(edge: Tensor) -> PairScores:
        return pairs.map_edges(lambda array: placed(jnp.moveaxis(array, -1, 0), edge))

    pairs = scores.pairs.finite()
    nodes = placed(scores.nodes, plan.node)
    live = [(edge >= 0) & scores.live[edge] for edge in plan.edge]
    children = [mask.astype(nodes.dtype) for mask in live]
    parents = [
        jnp.roll(count, shift.steps * lanes + shift.lanes)
        for count, shift in zip(children, plan.shifts, strict=True)
    ]
    shares = BeliefWeights.of(sum(parents), sum(children))
    history = jnp.int32(0), *(jnp.zeros_like(nodes, shape=2 * nodes.size) for _ in live)
    return Wavefront(
        diagonals=plan, nodes=nodes, pairs=[*map(arranged, plan.edge)], live=live, shares=shares
    ), history


def _at(array: Tensor, step: Count, shift: Shift = _HERE, shape: tuple[int, ...] = ()) -> Tensor:
    """Read what lies one `shift` before each of a step's places. A flat array needs the `shape` of a step."""
    shape = shape or array.shape[1:]
    size = math.prod(shape)
    first = (step - shift.steps) * size - shift.lanes
    return lax.dynamic_slice_in_dim(array.ravel(), first, size, allow_negative_indices=False).reshape(shape)


def _put(flat: Tensor, step: Count, values: Tensor, shift: Shift = _HERE) -> Tensor:
    """Write where `_at` reads."""
    first = (step - shift.steps) * values.size - shift.lanes
    return lax.dynamic_update_slice_in_dim(flat, values.ravel(), first, 0, allow_negative_indices=False)
