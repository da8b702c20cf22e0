"""Products of features with weights and with tables: the only code that knows dense from sparse, or types."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dalcrf._data.pytree import Pytree, static
from dalcrf._kernels.fusion import materialised
from dalcrf._kernels.tables import contract, sums

_FUSED_COLUMNS = 4  # Up to this many columns, multiply-adds that fuse into their consumer beat a matmul.
_MATMUL_TYPES = 24  # Up to this many types, a matmul over all of them beats looking up each clique's own.


class Features(Pytree):
    """The features of some nodes, or of some edges, with the clique axis last.

    Attributes:
        values: Every feature if dense, or the stored ones if sparse.
        columns: The column of each stored value, or None if dense.
        types: Each clique's type.
        shape: That of the weights: [types, features, K] or [types, features, K, K].
        pieces: What long sparse rows have beyond `values`, as the features of further cliques.
        owners: The clique to which each of those belongs.
    """

    values: Float[Array, "entries cliques"]
    columns: Int[Array, "entries cliques"] | None
    types: Int[Array, " cliques"]
    shape: tuple[int, ...] = static()
    pieces: "Features | None" = None
    owners: Int[Array, " pieces"] | None = None

    @property
    def table(self) -> tuple[int, ...]:
        """The shape of one clique's table."""
        return self.shape[2:]

    def times(self, weights: Array) -> Array:
        """Multiply each clique's features by its type's weights, giving a table per clique."""
        types, width, *table = self.shape
        cliques = len(self.types)
        size = math.prod(table)
        matrix = weights.reshape(types * width, size)
        if self._looks_up():
            flat = self._looked_up(matrix)
            if self.pieces is not None:
                flat = flat.at[self.owners].add(self.pieces._looked_up(matrix), mode="promise_in_bounds")
            flat = flat.T
        elif types * width <= _FUSED_COLUMNS:
            # A reshape after this sum would stop it from vectorising.
            pairs = zip(
                weights.reshape(types * width, *table, 1),
                materialised(self._by_type(self.values)),
                strict=True,
            )
            return sum((row * x for row, x in pairs), jnp.zeros((*table, cliques), weights.dtype))
        elif width <= size:
            flat = contract("fs,fc->sc", matrix, self._by_type(self.values))
        else:
            every_type = contract("tfs,fc->tsc", matrix.reshape(types, width, size), self.values)
            flat = every_type[0] if types == 1 else sums((every_type * self._one_hot()[:, None],), 0)[0]
        return flat.reshape(*table, cliques)

    def outer_sum(self, tables: Array, factors: Array) -> Array:
        """Sum factor · features ⊗ table per type. The factors go on the smaller of the two."""
        if self.pieces is not None or len(self.values) > math.prod(self.table):
            return self.moments(tables * factors)
        return self.replace(values=self.values * factors).moments(tables)

    def moments(self, tables: Array) -> Array:
        """Sum features ⊗ table per type."""
        if self._looks_up():
            return self.add_outer(jnp.zeros(self.shape, tables.dtype), tables)
        types, width, *_ = self.shape
        flat = self._flat(tables)
        if 0 < types * width <= _FUSED_COLUMNS:
            summed = jnp.stack([contract("sc,c->s", flat, x) for x in self._by_type(self.values)])
        elif width <= len(flat):
            summed = contract("sc,fc->sf", flat, self._by_type(self.values)).T
        else:
            summed = contract("sc,fc->sf", self._by_type(flat), self.values)
            summed = summed.reshape(types, len(flat), width).swapaxes(1, 2)
        return summed.reshape(self.shape)

    def add_outer(self, weights: Array, tables: Array) -> Array:
        """Add features ⊗ tables, touching only the weights that these cliques use."""
        if self.pieces is not None:
            weights = self.pieces.add_outer(weights, tables[..., self.owners])
        flat = self._flat(tables)
        matrix = weights.reshape(math.prod(self.shape[:2]), len(flat))
        products = self.values[..., None] * flat.T
        return matrix.at[self.rows()].add(products, mode="promise_in_bounds").reshape(self.shape)

    def _flat(self, tables: Array) -> Array:
        return tables.reshape(math.prod(self.table), len(self.types))

    def _looked_up(self, matrix: Array) -> Array:
        return (matrix.at[self.rows()].get(mode="promise_in_bounds") * self.values[..., None]).sum(0)

    def _looks_up(self) -> bool:
        return self.columns is not None or self.shape[0] > _MATMUL_TYPES or len(self.types) == 1

    def rows(self) -> Array:
        """Give the row of the [types · features, table] weight matrix that each stored value multiplies."""
        width = self.shape[1]
        return self.types * width + (jnp.arange(width)[:, None] if self.columns is None else self.columns)

    def _one_hot(self) -> Array:
        return jax.nn.one_hot(self.types, self.shape[0], dtype=self.values.dtype, axis=0)

    def _by_type(self, rows: Array) -> Array:
        """Repeat the rows once per type, zero but for each clique's type."""
        types = self.shape[0]
        if types == 1:
            return rows
        return (self._one_hot()[:, None] * rows).reshape(types * len(rows), len(self.types))
