"""Ordered messages on images, one diagonal of pixels at a time.

A pixel's place is a step, which is its diagonal, and a lane. All edges of one direction join places the same
distance apart. So a step reads its neighbours' messages as slices, and runs four times as fast as one that
looks them up.

Arrays are [steps, ..., lanes], and an edge lies at the place of its earlier pixel. They are sliced flat: what
a shift by one lane brings in from the row before belongs to the last lane, which has no such edge.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dalcrf._data.shapes import (
    Count,
    EdgeList,
    Labels,
    Mask,
    PerClique,
    Pytree,
    Tables,
    Tensor,
    finite,
    static,
)
from dalcrf._decoding.trws import BeliefWeights, MessageHistory, Passes, moved_on, outgoing
from dalcrf._kernels.maxima import top
from dalcrf._kernels.platforms import in_big_loop
from dalcrf._kernels.tables import first_largest, materialised, out_of_place
from dalcrf._method.pair_scores import PairScores
from dalcrf._planning.scores import Scores
from dalcrf._planning.task import bucket

_VECTOR = 16  # Lanes come in multiples of this. Narrower images are scheduled like any graph.
_MARGIN = 4  # The spare steps at each end, which is more than an edge spans.
_MOST_PLACES = 4  # For each node.

Messages = tuple[Tensor, ...]


class Shift(NamedTuple):
    """From an edge's earlier pixel to its later one, which is its first if it is `flipped`."""

    steps: int
    lanes: int
    flipped: bool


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
    first = edges[:, 0][real]
    second = edges[:, 1][real]
    span = second - first
    if len(span) == 0 or span.min() != 1:
        return None
    spans = np.flatnonzero(np.bincount(span)).tolist()
    slope = len(spans) // 2
    width = spans[len(spans) // 2]
    height = int(second.max()) // width + 1
    if spans not in ([1, width], [1, width - 1, width, width + 1]) or min(height, width) < _VECTOR:
        return None

    lanes = -(-min(height, width) // _VECTOR) * _VECTOR
    end = _MARGIN + max(height, width) + slope * (min(height, width) - 1)
    steps = min(bucket(end + _MARGIN), -(-(end + _MARGIN) // 64) * 64)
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
    for own, slots in zip(spans, edge, strict=True):
        ahead, aside = moved(*((0, 1) if own == 1 else (1, own - width)))
        shift = Shift(abs(ahead), abs(aside), ahead < 0)
        chosen = span == own
        ends = pixels[first[chosen]], pixels[second[chosen]]
        if (ends[1] - ends[0] != ahead * lanes + aside).any():
            return None
        slots[ends[shift.flipped]] = real[chosen]
        shifts.append(shift)
    if np.count_nonzero(edge >= 0) < len(real):
        return None
    place = np.pad(pixels, (0, num_nodes - len(pixels)))
    return Diagonals(
        node.reshape(steps, lanes), place, edge.reshape(-1, steps, lanes), np.int32(end), (*shifts,)
    )


class Wavefront(Passes):
    """The passes of images.

    A history is the step at which the last messages start, and a flat array for each direction. That holds
    two sets of messages, one after the other, and a round writes over the older.
    """

    diagonals: Diagonals
    nodes: Tensor
    pairs: tuple[PairScores, ...]
    live: tuple[Mask, ...]
    shares: BeliefWeights

    @classmethod
    def of(cls, plan: Diagonals, scores: Scores) -> "Wavefront":
        """Lay out the scores."""
        dtype = scores.nodes.dtype
        lanes = plan.node.shape[1]

        def placed(rows: Tensor, index: Tensor) -> Tensor:
            # A step at a time, so that no second copy is made to be transposed.
            return lax.map(lambda own: finite(jnp.moveaxis(rows[own.clip(0)], 0, -1)), index)

        shared = scores.pairs.finite()
        live = [(edge >= 0) & scores.live[edge] for edge in plan.edge]

        def arranged(edge: Tensor) -> PairScores:
            return shared.map_edges(lambda array: placed(jnp.moveaxis(array, -1, 0), edge))

        parents: Tensor = sum(
            jnp.roll(own.ravel(), shift.steps * lanes + shift.lanes).astype(dtype)
            for own, shift in zip(live, plan.shifts, strict=True)
        )
        shares = BeliefWeights.of(parents.reshape(-1, lanes), sum(own.astype(dtype) for own in live))
        return cls(plan, placed(scores.nodes, plan.node), (*map(arranged, plan.edge),), (*live,), shares)

    def start(self) -> MessageHistory:
        return jnp.int32(0), *(jnp.zeros_like(self.nodes, shape=2 * self.nodes.size) for _ in self.live)

    def spread(self, values: PerClique) -> Tensor:
        return values[self.diagonals.node]

    def collect(self, values: Tensor) -> PerClique:
        return values.ravel()[self.diagonals.place]

    def round(self, history: MessageHistory, momentum: Tensor) -> tuple[MessageHistory, Tensor]:
        last = history[0]
        own = len(self.nodes) - history[0]
        messages, bounds = self._backward(self._forward(history[1:], last, own, momentum), own)
        return (own, *messages), bounds.reshape(momentum.shape)

    def labels(self, history: MessageHistory) -> Labels:
        def choose(labels: Labels, step: Count) -> Labels:
            totals = sum((self._get(own, history[0] + step) for own in history[1:]), _at(self.nodes, step))
            for pairs, live, shift in self._directions(step, incoming=True):
                earlier = _at(labels, step, shift, self.nodes.shape[-1:])
                totals += jnp.where(live, pairs.given(jnp.stack([earlier, earlier]))[1 - shift.flipped], 0)
            return first_largest(materialised(totals))

        def turn(step: Count, carry: tuple[Labels, Labels]) -> tuple[Labels, Labels]:
            labels = _put(carry[0], step - 1, carry[1])
            return labels, choose(labels, in_big_loop(step))

        blank = jnp.zeros_like(self.diagonals.node)
        labels, _ = lax.fori_loop(np.int32(_MARGIN), self.diagonals.end + 1, turn, (blank.ravel(), blank[0]))
        return self.collect(labels)

    # Each turn below writes the messages of the step before, and then reads what its own step needs. The
    # other order makes XLA copy all messages every turn.

    def _forward(self, messages: Messages, last: Count, own: Count, momentum: Tensor) -> Messages:
        shifts = self.diagonals.shifts

        def turn(step: Count, carry: tuple[Messages, list]) -> tuple[Messages, list]:
            step = in_big_loop(step)
            messages = tuple(_put(flat, own + step - 1, new) for flat, new in zip(*carry, strict=True))
            opposite = [
                moved_on(self._get(flat, last + step), self._get(flat, own + step), _at(momentum, step))
                for flat in messages
            ]
            incoming = [
                self._get(flat, own + step, shift) for flat, shift in zip(messages, shifts, strict=True)
            ]
            beliefs = materialised(sum(incoming + opposite, _at(self.nodes, step)))
            return messages, self._send(step, beliefs, opposite, backward=False)[0]

        blank = [jnp.zeros_like(self.nodes[0])] * len(shifts)
        return lax.fori_loop(np.int32(_MARGIN), self.diagonals.end + 1, turn, (messages, blank))[0]

    def _backward(self, messages: Messages, own: Count) -> tuple[Messages, PerClique]:
        shifts = self.diagonals.shifts
        end = self.diagonals.end

        def turn(index: Count, carry: tuple[Messages, list, PerClique]) -> tuple[Messages, list, PerClique]:
            step = in_big_loop(end - index)
            messages = tuple(
                _put(flat, own + step + 1, new, shift)
                for flat, new, shift in zip(*carry[:2], shifts, strict=True)
            )
            opposite = [
                self._get(flat, own + step, shift) for flat, shift in zip(messages, shifts, strict=True)
            ]
            incoming = [self._get(flat, own + step) for flat in messages]
            beliefs = materialised(sum(incoming + opposite, _at(self.nodes, step)))
            fresh, peaks = self._send(step, beliefs, opposite, backward=True)
            return messages, fresh, _put(carry[2], step, peaks + _at(self.shares.kept, step) * top(beliefs))

        blank = [jnp.zeros_like(self.nodes[0])] * len(shifts)
        start = messages, blank, jnp.zeros_like(self.shares.kept).ravel()
        # The first diagonal has no earlier pixels, so the last turn leaves nothing to write.
        messages, _, bounds = lax.fori_loop(np.int32(1), end - _MARGIN + 1, turn, start)
        return messages, bounds

    def _send(
        self, step: Count, beliefs: Tables, opposite: list[Tables], *, backward: bool
    ) -> tuple[list[Tables], PerClique]:
        """Return a step's messages in each direction, and the sum of the peaks that were taken from them."""
        share = _at(self.shares.sent, step)
        messages = []
        peaks = []
        for (pairs, live, shift), own in zip(
            self._directions(step, incoming=backward), opposite, strict=True
        ):
            message, peak = pairs.max_message(
                outgoing(out_of_place(beliefs), share, out_of_place(own)), backward != shift.flipped
            )
            messages.append(jnp.where(live, message, 0))
            peaks.append(jnp.where(live, peak, 0))
        return messages, sum(peaks)

    def _directions(self, step: Count, *, incoming: bool) -> list[tuple[PairScores, Mask, Shift]]:
        """Return the edges from a step's pixels to later ones, or those that come in from earlier ones."""

        def cut(arrays: tuple[PairScores, Mask], shift: Shift) -> tuple[PairScores, Mask]:
            return jax.tree.map(
                lambda a: a if a.shape[-1] == 1 else _at(a, step, shift if incoming else _HERE), arrays
            )

        edges = zip(self.pairs, self.live, self.diagonals.shifts, strict=True)
        return [(*cut((pairs, live), shift), shift) for pairs, live, shift in edges]

    def _get(self, messages: Tensor, step: Count, shift: Shift | None = None) -> Tables:
        return _at(messages, step, shift or _HERE, self.nodes.shape[1:])


_HERE = Shift(0, 0, False)


def _at(array: Tensor, step: Count, shift: Shift = _HERE, shape: tuple[int, ...] | None = None) -> Tensor:
    """Read what lies one `shift` before each of a step's places. A flat array needs the `shape` of a step."""
    shape = shape or array.shape[1:]
    first = (step - shift.steps) * math.prod(shape) - shift.lanes
    part = lax.dynamic_slice_in_dim(array.ravel(), first, math.prod(shape), allow_negative_indices=False)
    return part.reshape(shape)


def _put(flat: Tensor, step: Count, part: Tensor, shift: Shift = _HERE) -> Tensor:
    """Write where `_at` reads."""
    first = (step - shift.steps) * part.size - shift.lanes
    return lax.dynamic_update_slice_in_dim(flat, part.ravel(), first, 0, allow_negative_indices=False)
