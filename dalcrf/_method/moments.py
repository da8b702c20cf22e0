"""Ψ and its adjoint: the only code that knows about dense or sparse features, types and tied weights."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dalcrf._data.pytree import Pytree, static
from dalcrf._kernels.fusion import stored
from dalcrf._kernels.tables import sums

TIES = ("full", "symmetric", "antisymmetric", "potts")

_FUSED_COLUMNS = 4  # Up to this many columns, multiply-adds that fuse into their consumer beat a matmul.
_MATMUL_TYPES = 24  # Up to this many types, a matmul over all of them beats looking up each clique's own.


class Features(Pytree):
    """The features of some nodes, or of some edges, with the clique axis last.

    Attributes:
        values: Every feature if dense, or the stored ones if sparse.
        columns: The column of each stored value, or None if dense.
        types: Each clique's type.
        shape: That of the weights: [types, features, K] or [types, features, K, K].
        ties: For edges, one of `TIES` for all features, or one for each.
    """

    values: Float[Array, "entries cliques"]
    columns: Int[Array, "entries cliques"] | None
    types: Int[Array, " cliques"]
    shape: tuple[int, ...] = static()
    ties: tuple[str, ...] = static(default=("full",))

    def scores(self, weights: Array) -> Array:
        """Apply Ψᵀ to weights that satisfy their ties, giving a table of scores per clique."""
        types, width, *table = self.shape
        cliques, size = len(self.types), math.prod(table)
        matrix = weights.reshape(types * width, size)
        if self._looks_up():
            flat = (matrix.at[self._rows()].get(mode="promise_in_bounds") * self.values[..., None]).sum(0).T
        elif types * width <= _FUSED_COLUMNS:
            # A reshape after this sum would stop it from vectorising.
            pairs = zip(
                weights.reshape(types * width, *table, 1), stored(self._by_type(self.values)), strict=True
            )
            return sum((row * x for row, x in pairs), jnp.zeros((*table, cliques), weights.dtype))
        elif width <= size:
            flat = _contract("fs,fc->sc", matrix, self._by_type(self.values))
        else:
            every_type = _contract("tfs,fc->tsc", matrix.reshape(types, width, size), self.values)
            flat = every_type[0] if types == 1 else sums((every_type * self._one_hot()[:, None],), 0)[0]
        return flat.reshape(*table, cliques)

    def weighted_moments(self, factors: Array, tables: Array) -> Array:
        """Apply Ψ with a factor per clique, which goes on its features or its table, whichever is smaller."""
        if len(self.values) > math.prod(self.shape[2:]):
            return self.moments(tables * factors)
        return self.replace(values=self.values * factors).moments(tables)

    def moments(self, tables: Array) -> Array:
        """Apply Ψ: sum features ⊗ tables per type, and project the sum onto the ties."""
        types, width, *table = self.shape
        flat = tables.reshape(math.prod(table), len(self.types))
        if self._looks_up():
            return self.tie(self.add_moments(jnp.zeros(self.shape, tables.dtype), tables))
        if 0 < types * width <= _FUSED_COLUMNS:
            summed = jnp.stack([_contract("sc,c->s", flat, x) for x in self._by_type(self.values)])
        elif width <= len(flat):
            summed = _contract("sc,fc->sf", flat, self._by_type(self.values)).T
        else:
            summed = _contract("fc,sc->fs", self.values, self._by_type(flat))
            summed = summed.reshape(width, types, len(flat)).swapaxes(0, 1)
        return self.tie(summed.reshape(self.shape))

    def add_moments(self, weights: Array, tables: Array) -> Array:
        """Add Ψ of the tables, without the ties, touching only the weights that these cliques use."""
        types, width, *table = self.shape
        flat = tables.reshape(math.prod(table), len(self.types))
        matrix = weights.reshape(types * width, len(flat))
        products = self.values[..., None] * flat.T
        return matrix.at[self._rows()].add(products, mode="promise_in_bounds").reshape(self.shape)

    def tie(self, weights: Array) -> Array:
        """Project weights onto these features' ties."""
        return tie(weights, self.ties)

    def _looks_up(self) -> bool:
        return self.columns is not None or self.shape[0] > _MATMUL_TYPES or len(self.types) == 1

    def _rows(self) -> Array:
        """Give the row of the [types · features, table] weight matrix that each stored value multiplies."""
        width = self.shape[1]
        return self.types * width + (jnp.arange(width)[:, None] if self.columns is None else self.columns)

    def _one_hot(self) -> Array:
        return jax.nn.one_hot(self.types, self.shape[0], dtype=self.values.dtype, axis=0)

    def _by_type(self, rows: Array) -> Array:
        """Repeat the rows once per type, zero but for each clique's own type."""
        types = self.shape[0]
        if types == 1:
            return rows
        return (self._one_hot()[:, None] * rows).reshape(types * len(rows), len(self.types))


def tie(weights: Array, ties: tuple[str, ...]) -> Array:
    """Project edge weights onto the subspace that their ties allow."""
    tied = weights
    for name in sorted(set(ties) - {"full"}):
        if name == "potts":
            labels = weights.shape[-1]
            mean = jnp.trace(weights, axis1=2, axis2=3)[..., None, None] / labels
            projected = mean * jnp.eye(labels, dtype=weights.dtype)
        else:
            projected = (weights + (1 if name == "symmetric" else -1) * weights.swapaxes(2, 3)) / 2
        tied = jnp.where((np.array(ties) == name)[:, None, None], projected, tied)
    return tied


def as_ties(pairwise: Any, width: int) -> tuple[str, ...]:
    """Return one tie for all edge features, or one for each."""
    ties = (pairwise,) if isinstance(pairwise, str) or not np.iterable(pairwise) else tuple(pairwise)
    if unknown := [tie for tie in ties if tie not in TIES]:
        raise ValueError(f"pairwise must be one of {', '.join(map(repr, TIES))}, not {unknown[0]!r}.")
    if not isinstance(pairwise, str) and len(ties) != width:
        raise ValueError(f"pairwise has {len(ties)} entries, but there are {width} edge features.")
    return tuple(map(str, ties if len(set(ties)) > 1 else ties[:1])) or ("full",)


def _contract(subscripts: str, *operands: Any) -> Array:
    return jnp.einsum(subscripts, *operands, precision="highest")
