"""The second way to hold edge tables: only the entries between the labels that their two nodes keep.

Each node keeps R of the K labels, so an edge has R² slots, in a small dense table. Every formula runs on
those tables as it would on whole ones. Only Ψ, Ψᵀ and the offsets have to know which labels they stand for.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from dalcrf._data.arrays import Kept, Tables
from dalcrf._data.memory import require_memory
from dalcrf._data.pytree import Pytree, public, static
from dalcrf._kernels.features import Features
from dalcrf._kernels.fusion import unfused
from dalcrf._kernels.tables import IN_BOUNDS, contract, largest, total


def pick(values: Tables, kept: Kept) -> Tables:
    """Take the kept labels' entries from [..., K, cliques]."""
    return unfused(values.ravel().at[_flat(kept, values.shape[-2])].get(**IN_BOUNDS))


def place(values: Tables, kept: Kept, into: Tables) -> Tables:
    """Undo `pick`: write the kept labels' entries into [..., K, cliques]."""
    return into.ravel().at[_flat(kept, into.shape[-2])].set(unfused(values), **IN_BOUNDS).reshape(into.shape)


def widen(values: Tables, kept: Kept, labels: int) -> Tables:
    """Give the labels that are not kept an entry of 0."""
    return place(values, kept, jnp.zeros((*kept.shape[:-2], labels, kept.shape[-1]), values.dtype))


def leading_labels(scores: Tables, count: int) -> Kept:
    """List labels with nearly the highest scores in [K, nodes], the best first.

    `lax.top_k` sorts each node by itself, which is 10 times slower. Here each label replaces the last bits
    of its score's distance from the best, so that one maximum over all nodes finds each next label.
    """
    mask = np.int32(2 ** (len(scores) - 1).bit_length() - 1)
    labels = np.arange(len(scores), dtype=np.int32)
    below = jnp.clip((largest(scores) - scores).astype(np.float32), 1e-30, 1e35)
    bits = lax.bitcast_convert_type(jnp.nan_to_num(below, nan=1e-30), np.int32)
    keys = unfused(-lax.bitcast_convert_type(bits & ~mask | labels[:, None], np.float32))

    def following(last: Array, _: None) -> tuple[Array, Array]:
        key = largest(jnp.where(keys < last, keys, -jnp.inf))
        return key, key

    ordered = lax.scan(following, jnp.zeros_like(keys[0]), length=count)[1]
    return lax.bitcast_convert_type(ordered, np.int32) & mask


def slot_labels(kept: Kept) -> Int[Array, "2 kept kept edges"]:
    """Give each slot of each edge its two labels."""
    return jnp.stack(jnp.broadcast_arrays(kept[0][:, None], kept[1][None]))


@public()
class SlotTables(Pytree):
    """Edge tables in slots, with the edge axis first: `values` [edges, R, R], and `kept` [edges, 2, R]."""

    values: Array
    kept: Array
    labels: int = static()

    def whole(self) -> Array:
        """Return [edges, K, K], with any axes of a batch in front."""
        edges = math.prod(self.values.shape[:-2])
        require_memory(
            edges * self.labels**2 * self.values.dtype.itemsize,
            f"Building the tables of {edges:,} edges with {self.labels:,} labels",
            "Read the nodes' marginals alone, or pass fewer examples at a time.",
        )
        rows, columns = jnp.moveaxis(jax.nn.one_hot(self.kept, self.labels, dtype=self.values.dtype), -3, 0)
        return contract("...ak,...ab,...bl->...kl", rows, self.values, columns)


class SlotFeatures(Pytree):
    """Features whose products with weights and tables cover the kept labels alone.

    Attributes:
        whole: The features themselves.
        kept: The labels of each node, or of both ends of each edge.
        potts: Whether every table of weights is a multiple of the identity. No weight is then looked up.
    """

    whole: Features
    kept: Kept
    potts: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole.shape

    @property
    def table(self) -> tuple[int, ...]:
        return (self.kept.shape[-2],) * len(self.whole.table)

    def times(self, weights: Array) -> Tables:
        if len(self.table) == 1:
            return pick(self.whole.times(weights), self.kept)
        if self.potts:
            return jnp.where(self._equal(), potts_weight(self.whole, weights), 0)
        looked_up = unfused(weights.ravel().at[self._entries()].get(**IN_BOUNDS))
        terms = (table * x for table, x in zip(looked_up, self.whole.values, strict=True))
        scores = sum(terms, jnp.zeros(looked_up.shape[1:], weights.dtype))
        if self.whole.pieces is None:
            return scores
        return scores.at[..., self.whole.owners].add(self._pieces().times(weights))

    def outer_sum(self, tables: Tables, factors: Array) -> Array:
        labels = self.shape[-1]
        if len(self.table) == 1:
            return self.whole.outer_sum(widen(tables, self.kept, labels), factors)
        if self.potts:
            trace = _scalar(self.whole).outer_sum(total(jnp.where(self._equal(), tables, 0))[None], factors)
            return trace[..., None] / labels * jnp.eye(labels, dtype=tables.dtype)
        products = unfused((self.whole.values * factors)[:, None, None] * tables)
        flat = jnp.zeros(math.prod(self.shape), tables.dtype).at[self._entries()].add(products, **IN_BOUNDS)
        moments = flat.reshape(self.shape)
        if (owners := self.whole.owners) is not None:
            moments += self._pieces().outer_sum(tables[..., owners], factors[owners])
        return moments

    def _pieces(self) -> "SlotFeatures":
        assert self.whole.pieces is not None
        return SlotFeatures(self.whole.pieces, self.kept[..., self.whole.owners])

    def _equal(self) -> Array:
        return self.kept[0][:, None] == self.kept[1][None]

    def _entries(self) -> Int[Array, "features kept kept edges"]:
        """Give the position among all weights that each stored feature multiplies in each slot."""
        labels = self.shape[-1]
        starts = unfused((self.whole.rows()[:, None] * labels + self.kept[0]) * labels)
        return unfused(starts[:, :, None] + unfused(self.kept[1]))


def _scalar(features: Features) -> Features:
    """Return the same features for weights with tables of one entry."""
    pieces = None if features.pieces is None else _scalar(features.pieces)
    return features.replace(shape=(*features.shape[:2], 1), pieces=pieces)


def potts_weight(features: Features, weights: Array) -> Array:
    """Return each edge's score for equal labels, under weights that are multiples of the identity."""
    return _scalar(features).times(weights[:, :, 0, :1])[0]


def _flat(kept: Kept, labels: int) -> Kept:
    """Turn labels into positions in a flattened [..., K, cliques]."""
    count = kept.shape[-1]
    ends = jnp.arange(2, dtype=kept.dtype)[:, None, None] * labels if kept.ndim == 3 else 0
    return (ends + kept) * count + jnp.arange(count, dtype=kept.dtype)
