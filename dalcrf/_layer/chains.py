"""What only a batch of chains has: two ends, gaps that can be closed, and an order of the tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from dalcrf._api.checks import Checks
from dalcrf._api.pair_arguments import as_pair_scores
from dalcrf._data.shapes import Tensor, as_array, constant, finite, namespace, nan_unless
from dalcrf._layer.padded import Batch, flat
from dalcrf._runtime.engine import backend_for

Live = Bool[Tensor, "batch length"]
Rows = Float[Tensor, "batch length labels"]


class Closing(NamedTuple):
    """Moves the live positions of each chain to its front, in order, so that they become neighbours.

    A new edge stands for the old one into its second node.

    Attributes:
        source: The position that each one comes from.
    """

    source: Int[Tensor, "batch length"]

    @classmethod
    def of(cls, live: Live) -> "Closing":
        """Close the gaps between the positions that are `live`."""
        return cls(namespace(live).argsort(~live, axis=1, stable=True))

    def close(self, batch: Batch) -> Batch:
        """Move all that has a row for each node or edge."""
        logits, per_node = _take((batch.logits, batch.per_node), self.source)
        per_edge = _take(batch.per_edge, (self.source[:, 1:] - 1).clip(0))
        return batch._replace(logits=logits, per_node=per_node, per_edge=per_edge)

    def reopen(self, nodes: Tensor, edges: Tensor = None) -> tuple[Tensor, Tensor]:
        """Put the rows of results back, be they the union's or stacked by example."""
        xp = namespace(self)
        target = xp.argsort(self.source, axis=1)
        # No new edge leads into the first live position. It takes the masked one into the chain's start.
        into = xp.where(target == 0, target[:, :1], target)[:, 1:] - 1
        return _take(nodes, target), _take(edges, into)


def with_boundaries(
    logits: Rows, live: Live, start: Float[Tensor, " labels"], end: Float[Tensor, " labels"]
) -> Rows:
    """Add scores to the first and to the last live position of each chain."""
    xp = namespace(logits, live, start, end)
    length = live.shape[1]
    positions = np.arange(length)
    first = positions == xp.where(live, positions, length).min(1, keepdims=True, initial=length)
    last = positions == xp.where(live, positions, -1).max(1, keepdims=True, initial=-1)
    return logits + xp.where(first[..., None], start, 0) + xp.where(last[..., None], end, 0)


def weighted_losses(batch: Batch, weight: Float[Tensor, "batch length"]) -> Float[Tensor, " batch"]:
    """Return Σ weight · −log p(a token's label | the labels before it) for each chain, under the exact CRF.

    The terms sum to the negative log-likelihood. The scores must be checked elsewhere.
    """
    checks = Checks()
    count, length, labels = batch.logits.shape
    live = batch.mask
    edges = count * batch.edges.shape[1]
    pairs, dtype = as_pair_scores(batch.pairs(flat), edges, labels, batch.logits.dtype)
    weight = checks.weight(flat(weight), flat(live), dtype).reshape(count, length)
    held = batch.per_node.get("allowed", np.True_)
    if "labels" in batch.per_node:
        held = held & (batch.per_node["labels"][..., None] == np.arange(labels))
    arguments = batch.logits.astype(dtype), held, pairs.tables(), live, nan_unless(checks.valid, weight)
    return backend_for(arguments).call(_chain_rule, *arguments)


def _chain_rule(logits: Rows, held: Tensor, tables: Tensor, live: Live, weight: Tensor) -> Tensor:
    free = _max_normalised(finite(jnp.where(live[..., None], logits, 0)))
    held = finite(jnp.where(held | ~live[..., None], free, -np.inf))
    joined = live[:, :-1] & live[:, 1:]
    tables = jnp.moveaxis(finite(tables), 2, 0)
    if len(tables) == 1:
        tables = jnp.broadcast_to(tables, (1, joined.shape[1], *tables.shape[1:]))
    else:
        tables = jnp.where(joined[..., None, None], tables.reshape(*joined.shape, *tables.shape[1:]), 0)
    after = _messages(free[:, ::-1], tables[:, ::-1].swapaxes(2, 3), joined[:, ::-1])[:, ::-1]
    context = _messages(held, tables, joined) + after
    return (weight * (jax.nn.logsumexp(context + free, 2) - jax.nn.logsumexp(context + held, 2))).sum(1)


def _messages(nodes: Rows, tables: Tensor, joined: Live) -> Rows:
    """Return the logarithm of the sum-product message into each position from the one before."""

    def step(received: Tensor, turn: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        own, table, live = turn
        sent = finite(_max_normalised(jax.nn.logsumexp((received + own)[:, :, None] + table, 1)))
        return (jnp.where(live[:, None], sent, 0),) * 2

    first = jnp.zeros_like(nodes, shape=(len(nodes), nodes.shape[2]))
    rest = lax.scan(step, first, tuple(array.swapaxes(0, 1) for array in (nodes[:, :-1], tables, joined)))[1]
    return jnp.concatenate([first[None], rest]).swapaxes(0, 1)


def _max_normalised(scores: Tensor) -> Tensor:
    return scores - constant(scores).max(-1, keepdims=True)


def _take(arrays: Tensor, source: Int[Tensor, "batch count"]) -> Tensor:
    """Pick among each example's own rows, in arrays whose first axes may have been merged."""

    def take(array: Tensor) -> Tensor:
        rows = as_array(array).reshape(*source.shape, array.size // max(source.size, 1))
        return namespace(rows, source).take_along_axis(rows, source[..., None], axis=1).reshape(array.shape)

    return jax.tree.map(take, arrays)
