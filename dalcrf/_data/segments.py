"""Operations on groups of rows: the cliques of one type, a connected component, or the nodes of a clique.

NumPy and `jax.numpy` share no spelling of these, so most have one for the host and one for a trace.
"""

import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from dalcrf._data.arrays import EdgeList, Flag, Labels, Mask, Scopes, Tensor, is_traced, namespace, pad_rows

_ROWS_AT_ONCE = 1 << 16


def sum_by(index: Tensor, values: Tensor, length: int) -> Tensor:
    """Add up the scalars in `values` that share an index."""
    if is_traced(index, values):
        return jax.ops.segment_sum(values.ravel(), index.ravel(), length)
    return np.bincount(np.ravel(index), np.ravel(values), length)[:length].astype(values.dtype)


def median_by(groups: Tensor, values: Tensor, count: int) -> Tensor:
    """Return the median of each group's finite values, which are not negative, or inf if it has none."""
    xp = namespace(groups, values)
    sizes = sum_by(groups, xp.ones_like(groups), count)
    usable = sum_by(groups, (values < np.inf).astype(np.int32), count)
    ordered = xp.append(values[xp.lexsort((values, groups))], np.array(np.inf, values.dtype))
    return ordered[xp.where(usable > 0, xp.cumsum(sizes) - sizes + usable // 2, len(values))]


def sum_rows_by(groups: Tensor, rows: Tensor, weight: Tensor, count: int) -> Tensor:
    """Return each group's weighted sum of rows."""
    if is_traced(groups, rows, weight):
        return jax.ops.segment_sum(weight[:, None] * rows, groups, count)
    members = scipy.sparse.coo_array((weight, (groups, np.arange(len(groups)))), (count, len(groups)))
    return (members @ rows).reshape(count, rows.shape[1])


def gram_by(groups: Tensor, rows: Tensor, weight: Tensor, count: int) -> Tensor:
    """Return each group's Σ weight · row ⊗ row. On the host it is summed in float64."""
    if is_traced(groups, rows, weight):
        shares = jax.nn.one_hot(groups, count, dtype=rows.dtype) * weight[:, None]
        return jnp.einsum("ct,ci,cj->tij", shares, rows, rows, precision="highest")
    matrices = np.zeros((count, rows.shape[1], rows.shape[1]))
    for group, members in _members(groups):
        chunk = rows[members] * np.sqrt(weight[members, None], dtype=np.float64)
        matrices[group] += chunk.T @ chunk
    return matrices


def multiply_by(groups: Tensor, rows: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each row by its group's matrix."""
    if is_traced(groups, rows, matrices):
        chosen = jax.nn.one_hot(groups, len(matrices), dtype=rows.dtype)
        return jnp.einsum("ct,ci,tij->cj", chosen, rows, matrices.astype(rows.dtype), precision="highest")
    products = np.empty((len(rows), matrices.shape[2]), rows.dtype)
    for group, members in _members(groups):
        products[members] = rows[members] @ matrices[group]
    return products


def multiply_stacks(matrices: Tensor, stacks: Tensor) -> Tensor:
    """Multiply [groups, i, j] by [groups, j, ...], and keep the second's type."""
    with jax.default_matmul_precision("highest"):
        products = matrices @ stacks.reshape(*stacks.shape[:2], math.prod(stacks.shape[2:]))
    return products.reshape(stacks.shape).astype(stacks.dtype)


def components(edges: EdgeList, live: Mask, nodes: int) -> Labels:
    """Give each node the number, below `nodes`, of its connected component under the live edges."""
    if nodes == 0:
        return np.zeros(0, np.int32)
    if not is_traced(edges, live):
        adjacency = scipy.sparse.coo_array((live[live], tuple(edges[live].T)), (nodes, nodes))
        return scipy.sparse.csgraph.connected_components(adjacency, directed=False)[1]
    ends = jnp.where(live[:, None], edges, 0)

    def merge(roots: Array) -> Array:
        """Hang each tree under its lowest neighbour, and flatten the result."""
        pairs = roots[ends]
        return until_unchanged(lambda parents: parents[parents], roots.at[pairs.max(1)].min(pairs.min(1)))

    return until_unchanged(merge, jnp.arange(nodes, dtype=np.int32))


def until_unchanged(update: Callable[[Array], Array], start: Array) -> Array:
    """Update traced integers until they no longer change."""

    def turn(carry: tuple[Array, Flag]) -> tuple[Array, Flag]:
        updated = update(carry[0])
        return updated, (updated != carry[0]).any()

    return lax.while_loop(lambda carry: carry[1], turn, (start, True))[0]


def _members(groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each group with the indices of its rows, a bounded number at a time."""
    order = np.argsort(groups, kind="stable")
    for group, rows in enumerate(np.split(order, np.cumsum(np.bincount(groups))[:-1])):
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            yield group, rows[first : first + _ROWS_AT_ONCE]


def edge_weight(edges: Scopes, node_weight: Tensor) -> Tensor:
    """Give each edge or factor the mean weight of its nodes, or 0 if it is padding or any is masked."""
    xp = namespace(edges, node_weight)
    if xp is np and len(node_weight) and node_weight.min() == node_weight.max():
        return (edges[:, 0] >= 0) * node_weight[0]
    ends = list(at_nodes(node_weight, xp.maximum(edges, 0)).T)
    live = (edges[:, 0] >= 0) & (functools.reduce(xp.minimum, ends) > 0)
    return xp.where(live, functools.reduce(xp.add, ends) / len(ends), 0)


def links(*groups: Scopes) -> EdgeList:
    """Return edges that join each factor's nodes to its first."""
    pairs = [nodes[:, np.array([0, end])] for nodes in groups for end in range(1, nodes.shape[1])]
    return pairs[0] if len(pairs) == 1 else namespace(pairs).concatenate(pairs)


def at_nodes(values: Tensor, ends: Tensor) -> Tensor:
    """Look up a value per node at the ends of edges. A graph with no nodes may still have padding."""
    xp = namespace(values, ends)
    values = pad_rows(values, max(len(values), 1))
    return np.take(values, ends, axis=0) if xp is np else xp.asarray(values)[ends]
