"""The semi-Markov CRF, as a chain that the passes of `_forests` solve.

A position's state is its label, and how many more positions its segment has. States are numbered
remaining · K + label. The chain has one more position than the scores, which is always padding.
"""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dalcrf._api.checks import Checks
from dalcrf._api.inference_task import hold
from dalcrf._api.sampling import TopK, gumbel_noise
from dalcrf._data.arrays import (
    FORBIDDEN,
    AtEnds,
    EdgeTables,
    Ends,
    Flag,
    Labels,
    Mask,
    NodeRows,
    Scalar,
    Seed,
    Tables,
    Tensor,
    as_integers,
    as_signed,
    cliques_last,
    constant,
    finite,
    float_type,
    namespace,
    nan_unless,
    pad_rows,
    refuse,
)
from dalcrf._data.environment import entry_point, usual_settings
from dalcrf._data.missing import as_codes
from dalcrf._data.pytree import public
from dalcrf._distributions.batches import in_batch
from dalcrf._distributions.family import Family, Theta
from dalcrf._forests.labellings import draw_on_forest, k_best
from dalcrf._forests.passes import best_labels
from dalcrf._forests.schedule import in_lanes
from dalcrf._forests.sum_product import Forest, log_marginals
from dalcrf._kernels.maxima import log_sum_exp, log_sum_product, max_product, top
from dalcrf._method.pair_scores import PairScores
from dalcrf._method.roundoff import accurate_sum

Segmentation = tuple[Labels, Mask]
"""Each position's label, and whether a segment starts there."""


class Countdown(PairScores):
    """The scores between two positions' states. A message costs longest · K + K².

    A segment with positions left goes on for nothing. One with none gives way to any new segment, which
    scores then.

    Attributes:
        transitions: [K, K, edges].
        segments: [longest, K, edges], for those that start at the edge's second position.
    """

    transitions: EdgeTables
    segments: Tables

    def message(self, sent: Tables, backward: bool | Mask, *, soft: bool = False) -> Tables:
        product = log_sum_product if soft else max_product
        total = log_sum_exp if soft else top
        states = sent.reshape(*self.segments.shape[:2], -1)
        if backward:
            ending = product(total(states + self.segments), self.transitions.swapaxes(0, 1))
            return jnp.concatenate([ending[None], states[:-1]]).reshape(sent.shape)
        starting = product(states[0], self.transitions) + self.segments
        going_on = pad_rows(states[1:], len(states), FORBIDDEN)
        return total(jnp.stack([starting, going_on])).reshape(sent.shape)

    def given(self, labels: Ends) -> AtEnds:
        states = np.arange(math.prod(self.segments.shape[:2]))[:, None]
        first, second = jnp.where(labels[:, None] == states, 0, FORBIDDEN).astype(self.segments.dtype)
        return jnp.stack([self.message(second, True), self.message(first, False)])


@public()
class SegmentDistribution(Family):
    """A semi-Markov CRF: a distribution over the ways to cut a sequence into labelled segments.

    It has the methods of `Distribution`, whose nodes are the positions here, and whose edges join each to the
    next. A labelling is a tuple (labels, starts), each [..., length], where `starts` marks each segment's
    first position. Two neighbouring segments may have the same label. In `log_prob`, negative entries of
    either are summed over, and `starts` may be None. It is exact, and costs length · (longest · K + K²).

    Args:
        segment_scores: [..., length, longest, K]. The entry [t, d, k] scores one segment with the label k,
            from position t to t + d, both included. -inf forbids it. Those that pass the end are never read.
        transition_scores: [K, K] or [..., K, K], from one segment's label to the next one's.
        lengths: [...], the number of positions of each member. The others are padding.

    Example:
        >>> scores = np.zeros((4, 3, 2))
        >>> scores[1, 2, 1] = 5.0  # The label 1, from position 1 to 3.
        >>> labels, starts = SegmentDistribution(scores, np.eye(2)).argmax()
        >>> labels.tolist(), starts.tolist()
        ([1, 1, 1, 1], [True, True, False, False])
    """

    _segments: Tensor  # [*batch, length, longest, K].
    _transitions: Tensor  # [*batch, length or 1, K, K], from a segment that ends at each position.

    @usual_settings()
    def __init__(self, segment_scores: Any, transition_scores: Any, lengths: Any = None) -> None:
        segments = as_signed(segment_scores, "segment_scores")
        transitions = as_signed(transition_scores, "transition_scores")
        if segments.ndim < 3 or 0 in segments.shape[-3:]:
            raise ValueError(
                f"segment_scores must have shape [..., length, longest, labels], not {list(segments.shape)}."
            )
        batch = segments.shape[:-3]
        length, _, labels = segments.shape[-3:]
        if transitions.shape[-2:] != (labels, labels):
            raise ValueError(
                f"transition_scores has shape {list(transitions.shape)}, but {labels} labels need "
                f"[{labels}, {labels}]."
            )
        dtype = float_type(segments, transitions)
        nodes = np.zeros((*batch, length, labels), dtype)
        mask = None
        if lengths is not None:
            lengths = in_batch(as_integers(lengths, "lengths"), batch, 0, "lengths")[..., None]
            bad = (lengths < 0) | (lengths > length)
            refuse(bad, lambda _: f"lengths must lie between 0 and {length}, but one is {lengths[bad][0]}.")
            nodes = namespace(bad).where(bad[..., None], np.nan, nodes)
            mask = np.arange(length) < lengths
        vars(self).update(
            _nodes=nodes,
            _mask=mask,
            _source=None,
            _shape=(length,),
            _segments=segments.astype(dtype, copy=False),
            _transitions=in_batch(transitions, batch, 2, "transition_scores")[..., None, :, :].astype(dtype),
        )
        self._validity()

    @entry_point
    def segment_marginals(self) -> Array:
        """Return the probability of each segment, in the shape of `segment_scores`."""
        return self._each(SegmentDistribution._segment_marginals)

    def _fits(self) -> Mask:
        """Return [*batch, length, longest, 1], which marks the segments that end before any padding."""
        length, longest, _ = self._segments.shape[-3:]
        last = np.arange(length)[:, None] + np.arange(longest)
        return (last < self._live().sum(-1)[..., None, None])[..., None]

    def _validity(self) -> Flag:
        """Refuse NaN and +inf, or say whether traced scores are free of them."""
        checks = Checks()
        for name, bad in (
            ("segment_scores", self._fits() & ~(self._segments < np.inf)),
            ("transition_scores", ~(self._transitions < np.inf)),
        ):
            checks.refuse(bad, lambda _: f"{name} holds NaN or +inf. Only -inf, which forbids, is allowed.")  # noqa: B023
        return checks.valid & (self._nodes == self._nodes).all()  # Bad traced lengths leave NaN there.

    def _num_states(self) -> int:
        return self._segments.size

    def _graph(self) -> dict[str, Any]:
        return super()._graph() | {"longest segment": self._segments.shape[-2]}

    def _as_labelling(self, checks: Checks, labels: Any) -> Segmentation:
        if not isinstance(labels, tuple) or len(labels) != 2:
            raise TypeError(
                "A labelling of segments is a tuple (labels, starts). To sum over starts, pass None."
            )
        labels, starts = labels
        labels = super()._as_labelling(checks, labels)
        starts = np.full(self._shape, -1) if starts is None else starts
        starts = self._per_node(as_codes(starts, "starts"), "starts")
        checks.refuse(
            (starts > 1) & self._live(),
            lambda _: "starts must hold True or False for each position, not indices.",
        )
        xp = namespace(labels, starts)
        # The first position always starts a segment.
        starts = xp.where(np.arange(starts.shape[-1]) == 0, 1, starts)
        return tuple(xp.broadcast_arrays(labels, starts))

    # These take one member.
    def _theta(self) -> Theta:
        return self._nodes, self._segments, self._transitions

    def _with_theta(self, theta: Theta) -> Self:
        return self.replace(_nodes=theta[0], _segments=theta[1], _transitions=theta[2])

    def _holding(self, labelling: Segmentation) -> Self:
        labels, starts = labelling
        longest = self._segments.shape[1]
        remaining = _remaining((starts == 1) & self._live())
        possible = (starts != 0)[:, None] & (np.arange(longest) <= remaining[:, None])
        segments = jnp.where(possible[..., None], self._segments, self._segments - np.inf)
        return self.replace(_nodes=hold(self._nodes, labels), _segments=segments)

    def _score(self, labelling: Segmentation) -> Scalar:
        live = self._live()
        length, longest, _ = self._segments.shape
        labels = labelling[0].clip(0)
        starts = labelling[1] > 0
        remaining = _remaining(starts | ~live)
        before = jnp.roll(labels, 1)
        positions = np.arange(length)
        entered = self._segments[positions, remaining.clip(max=longest - 1), labels]
        entered += jnp.where(positions > 0, self._transitions[0, before, labels], 0)
        terms = jnp.where(live, self._nodes[positions, labels] + jnp.where(starts, entered, 0), 0)
        broken = live & ((remaining >= longest) | (~starts & (labels != before)))
        return jnp.where(broken.any(), -np.inf, terms.sum())

    def _chain(self) -> Forest:
        """Lay the member out as a chain of states. A position that is padding keeps one state."""
        length, longest, labels = self._segments.shape
        fits = self._fits()
        live = self._live()
        segments = finite(jnp.where(fits, self._segments, 0))
        states = jnp.where(fits, self._nodes[:, None], FORBIDDEN).at[0].add(segments[0])
        states = finite(pad_rows(states.reshape(length, -1), length + 1))
        only_first = np.where(np.arange(longest * labels) == 0, 0, FORBIDDEN).astype(states.dtype)
        return Forest(
            schedule=in_lanes(1, length + 1).replace(live=pad_rows(live[1:], length)),
            nodes=jnp.where(pad_rows(live, length + 1)[:, None], states, only_first),
            pairs=Countdown(
                transitions=finite(cliques_last(self._transitions)),
                segments=cliques_last(pad_rows(segments[1:], length)),
            ),
        )

    def _log_partition(self) -> Scalar:
        """Go back from the end. These are the messages of `_chain`, with fewer copies of the scores."""
        length, longest, labels = self._segments.shape
        live = self._live()
        transitions = finite(self._transitions)
        at_end = np.where(np.arange(longest) == 0, 0, FORBIDDEN).astype(transitions.dtype)[:, None]

        @jax.checkpoint
        def step(later: tuple[Array, Array], position: tuple) -> tuple[tuple[Array, Array], Scalar]:
            """For each state and for each new segment, carry the logarithm of the mass from there on."""
            states, starting = later
            nodes, segments, table, is_live, goes_on = position
            table = transitions[0] if table is None else table
            ending = log_sum_product(starting[:, None], table.T[..., None]).T
            states = jnp.where(goes_on, jnp.concatenate([ending, states[:-1]]), at_end) + nodes
            peak = top(top(states))
            states = jnp.where(states <= FORBIDDEN / 2, FORBIDDEN, states - peak)
            starting = log_sum_exp(states + jnp.where(is_live & (states > FORBIDDEN), segments, 0))
            return (states, starting), peak

        tables = transitions if len(transitions) > 1 else None
        positions = self._nodes, self._segments, tables, live, pad_rows(live[1:], length)
        start = jnp.zeros_like(self._segments[0]), jnp.zeros_like(self._segments[0, 0])
        (_, starting), peaks = lax.scan(step, start, positions, reverse=True)
        terms = jnp.where(live, peaks.at[0].add(log_sum_exp(starting[:, None])[0]), 0)
        value = jnp.where(terms.min() < FORBIDDEN / 2, -np.inf, accurate_sum(terms)[0])
        return nan_unless((self._nodes == self._nodes).all(), value)

    def _moments(self) -> tuple[Scalar, Theta]:
        log_partition, moments = super()._moments()
        return log_partition, tuple(nan_unless(log_partition > -np.inf, mass) for mass in moments)

    def _marginals(self) -> NodeRows:
        return self._moments()[1][0]

    def _segment_marginals(self) -> Tensor:
        return self._moments()[1][1]

    def _log_marginals(self) -> NodeRows:
        length, longest, labels = self._segments.shape
        by_state = log_marginals(self._chain())[:length].reshape(length, longest, labels)
        logs = log_sum_exp(finite(by_state).swapaxes(0, 1))
        logs = jnp.where(self._live()[:, None] & (logs > FORBIDDEN / 2), logs, -np.inf)
        return logs + jnp.where(constant(self)._log_partition() > -np.inf, 0, np.nan)

    def _edge_marginals(self) -> Tensor:
        length, _, labels = self._segments.shape
        by_position = self.replace(_transitions=jnp.broadcast_to(self._transitions, (length, labels, labels)))
        nodes, _, changes = by_position._moments()[1]
        going_on = nodes[1:] - changes[:-1].sum(1)
        going_on -= constant(going_on.clip(max=0))  # Only rounding makes it negative.
        return changes[:-1] + going_on[..., None] * np.eye(labels, dtype=nodes.dtype)

    def _argmax(self) -> Segmentation:
        chain = constant(self._chain())
        return self._read(best_labels(chain.schedule, chain.nodes, chain.pairs))[0]

    def _top_k(self, count: int) -> TopK:
        chain = constant(self._chain())
        states = k_best(chain.schedule, chain.nodes, chain.pairs, jnp.arange(count, dtype=np.int32))
        labellings, scores = jax.vmap(self._read)(states)
        order = jnp.argsort(-scores, stable=True)
        return jax.tree.map(lambda rows: rows[order], TopK(labels=labellings, scores=scores))

    def _sample(self, seed: Seed, count: int) -> Segmentation:
        chain = constant(self._chain())
        noise = gumbel_noise(seed, jnp.arange(count), chain.nodes)
        return jax.vmap(self._read)(draw_on_forest(chain.schedule, chain.nodes, chain.pairs, noise))[0]

    def _read(self, states: Labels) -> tuple[Segmentation, Scalar]:
        """Return the chain's labelling and its score. One that is not allowed has the labels -1."""
        remaining, labels = jnp.divmod(states[:-1], self._nodes.shape[1])
        starts = jnp.append(True, remaining[:-1] == 0)
        score = self._score((labels, starts)) - jnp.where(states[0] < 0, np.inf, 0)
        score = nan_unless(self._validity(), score)
        shown = self._live() & (score > FORBIDDEN)
        return (jnp.where(shown, labels, -1), shown & starts), score


def _remaining(starts: Mask) -> Labels:
    """Count the positions after each one that come before the next start, or before the end."""
    positions = np.arange(len(starts), dtype=np.int32)
    is_last = jnp.append(starts[1:], True)
    return lax.cummin(jnp.where(is_last, positions, len(starts)), reverse=True) - positions
