"""The constraint A, its adjoint, and the repair that moves tables into the local polytope.

Whatever lives at the ends of edges, such as multipliers, is [2, K, edges]: first ends, then second ends.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dalcrf._kernels.fusion import alone, stored
from dalcrf._kernels.tables import divide, sums, total

_IN_BOUNDS: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def edge_marginals(tables: Float[Array, "labels labels edges"]) -> Float[Array, "2 labels edges"]:
    """Take the row sums and the column sums: A on the edges."""
    return jnp.stack(sums((tables,), 1) + sums((tables,), 0))


def spread(values: Float[Array, "2 labels edges"]) -> Float[Array, "labels labels edges"]:
    """Add the first end's values along rows and the second's along columns: Aᵀ on the edges."""
    values = stored(values)
    return values[0][:, None] + values[1][None]


def at_ends(
    rows: Float[Array, "nodes labels"], ends: Int[Array, "2 edges"]
) -> Float[Array, "2 labels edges"]:
    """Look up the nodes at both ends of each edge: -A on the nodes."""
    return alone(rows.at[ends].get(**_IN_BOUNDS).swapaxes(1, 2))


def add_at_ends(
    rows: Float[Array, "nodes labels"], ends: Int[Array, "2 edges"], values: Float[Array, "2 labels edges"]
) -> Float[Array, "nodes labels"]:
    """Add each end's values to its node: -Aᵀ on the nodes."""
    return rows.at[ends].add(alone(values).swapaxes(1, 2), **_IN_BOUNDS)


def repair(
    tables: Float[Array, "labels labels edges"],
    marginals: Float[Array, "2 labels edges"],
    nodes: Float[Array, "2 labels edges"],
) -> Float[Array, "labels labels edges"]:
    """Change edge tables a little, so that their `marginals` become exactly those of their `nodes`.

    This is the rounding of Altschuler, Weed and Rigollet (2017): scale down the rows, then the columns,
    that hold too much, and add the outer product of what rows and columns still lack.
    """
    row_scale = stored(jnp.minimum(divide(nodes[0], marginals[0]), 1))[:, None]
    (columns,) = sums((tables * row_scale,), 0)
    column_scale = jnp.minimum(divide(nodes[1], columns), 1)
    scaled = tables * row_scale * stored(column_scale)
    row_lack = jnp.maximum(nodes[0] - sums((scaled,), 1)[0], 0)
    column_lack = jnp.maximum(nodes[1] - columns, 0)
    return scaled + stored(row_lack)[:, None] * stored(divide(column_lack, total(column_lack)))
